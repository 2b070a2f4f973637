"""Splits delimited tables into cells, and writes CSV files.

The reader accepts what spreadsheets save: any of `DELIMITERS`, title lines above the header, a line
of units below it, and empty rows. Cells remain text, so that ids such as 00607 and 1E234 are not
converted to numbers. `core_jax.io.records` maps the cells to named fields.
"""

import contextlib
import csv
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from core_jax.errors import UserError
from core_jax.io import files

# Maps a column's name in the code to the other names that it may have in a file.
ColumnAliases = Mapping[str, Sequence[str]]

DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 100

# Matches text that a spreadsheet would evaluate. Leading apostrophes match too, so that escaping
# with one more apostrophe is reversible.
_FORMULA_PATTERN = re.compile(r"'*[=+\-@]")
_SIGNED_NUMBER_PATTERN = re.compile(r"[+-]\d+(\.\d+)?(e[+-]?\d+)?")
# Matches a cell of a second header line: a unit or a row of dashes.
_UNIT_CELL_PATTERN = re.compile(r"-*|[(\[]?(s|secs?|seconds)[)\]]?")
# Matches the insignificant parts of a column name. `%` is significant: `start (%)` is not `start`.
_IGNORED_NAME_PARTS_PATTERN = re.compile(r"[(\[](s|secs?|seconds)[)\]]|[^\w%]|_")


class TableCells(NamedTuple):
    """The cells of a table, before its columns are mapped to fields.

    Attributes:
        header_line_number: The line of the header, counted from 1.
        header: The column names, as the file spells them.
        rows: For each row, its first line number and one cell for each column.
        default_decimal_mark: "," if the delimiter is a semicolon, and otherwise ".".
    """

    header_line_number: int
    header: list[str]
    rows: list[tuple[int, list[str]]]
    default_decimal_mark: str


def split_table(text: str, path: epath.PathLike, columns: ColumnAliases) -> TableCells:
    """Returns the header and the non-empty rows of a delimited table.

    Args:
        text: The content of the file.
        path: The file, for error messages.
        columns: The columns that identify the header, which is the first line with all of them. If
            there is no such line, the result has the line with the most of them, and no rows.

    Raises:
        UserError: If `text` is empty, a row has more cells than the header, or a quote is invalid.
    """
    lines = io.StringIO(text).readlines()
    header_line_number, delimiter, header = _find_header(lines, path, columns)
    default_decimal_mark = "," if delimiter == ";" else "."
    table = TableCells(header_line_number, header, [], default_decimal_mark)
    if find_missing_columns(header, columns):
        return table

    reader = csv.reader(
        lines[header_line_number:], delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line_number = header_line_number + 1
    try:
        for raw_cells in reader:
            cells = [_decode_cell(cell) for cell in raw_cells]
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {line_number}: {len(cells)} cells under a header of "
                    f"{len(header)}. Put text that contains a {delimiter!r} in double quotes."
                )
            is_unit_line = not table.rows and all(map(_UNIT_CELL_PATTERN.fullmatch, cells))
            is_repeated_header = cells == header  # As in concatenated files.
            if any(cells) and not is_unit_line and not is_repeated_header:
                padding = [""] * (len(header) - len(cells))
                table.rows.append((line_number, cells + padding))
            line_number = header_line_number + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: a double quote is unmatched, or a cell is too long "
            f'({error}). Close every quoted cell, and write a quote inside one as "".'
        ) from None
    return table


def write_table(path: epath.PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Writes `header` and `rows` to `path` atomically, as formatted by `format_csv`."""
    files.write_text(path, format_csv(header, rows))


def format_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Returns `header` and `rows` as CSV that is safe to open in a spreadsheet.

    None becomes an empty cell. Text that a spreadsheet would evaluate as a formula gets a leading
    apostrophe, which `split_table` removes. CSV with non-ASCII text starts with a byte-order mark,
    which Excel requires to detect UTF-8.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in itertools.chain([header], rows):
        writer.writerow([_encode_cell(value) for value in row])
    text = buffer.getvalue()
    return text if text.isascii() else "\ufeff" + text


def find_column_indices(header: Sequence[str], columns: ColumnAliases) -> dict[str, int]:
    """Returns the index in `header` of each of `columns` that is present.

    A column's own name takes precedence over its aliases, which are tried in order.

    Raises:
        ValueError: If `header` has a matching name twice.
    """
    header_keys = [normalize_column_name(name) for name in header]
    indices = {}
    for column, aliases in columns.items():
        for key in map(normalize_column_name, [column, *aliases]):
            if key not in header_keys:
                continue
            index = header_keys.index(key)
            if header_keys.count(key) > 1:
                raise ValueError(f"two columns are called {header[index]!r}. Rename one of them.")
            indices[column] = index
            break
    return indices


def find_missing_columns(header: Sequence[str], columns: ColumnAliases) -> list[str]:
    """Returns those of `columns` for which `header` has neither the name nor an alias."""
    header_keys = set(map(normalize_column_name, header))
    return [
        column
        for column, aliases in columns.items()
        if header_keys.isdisjoint(map(normalize_column_name, [column, *aliases]))
    ]


@functools.lru_cache(maxsize=4096)
def normalize_column_name(name: str) -> str:
    """Returns the key by which `name` is compared, so that `Start time (s)` equals `start_time`."""
    return _IGNORED_NAME_PARTS_PATTERN.sub("", name.casefold())


def _find_header(
    lines: Sequence[str], path: epath.PathLike, columns: ColumnAliases
) -> tuple[int, str, list[str]]:
    """Returns the line number, delimiter and cells of the first line with the most `columns`."""
    if not any(map(str.strip, lines)):
        raise UserError(f"{path}: the file is empty")
    best_match: tuple[int, str, list[str]] = (0, ",", [])
    min_missing_count = len(columns) + 1
    for line_number, line in enumerate(lines[: MAX_TITLE_LINES + 1], 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            with contextlib.suppress(csv.Error):
                [raw_cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                header = [_decode_cell(cell) for cell in raw_cells]
                missing_count = len(find_missing_columns(header, columns))
                if not missing_count:
                    return line_number, delimiter, header
                if missing_count < min_missing_count and any(header):
                    best_match = (line_number, delimiter, header)
                    min_missing_count = missing_count
    return best_match


def _decode_cell(cell: str) -> str:
    """Returns `cell` in NFC, without outer whitespace or the apostrophe that escapes a formula."""
    text = unicodedata.normalize("NFC", cell.strip().lstrip("\ufeff"))
    is_escaped = text.startswith("'") and _FORMULA_PATTERN.match(text)
    return text[1:] if is_escaped else text


def _encode_cell(value: Any) -> str:
    """Returns `value` as text, with a leading apostrophe if it looks like a formula."""
    if value is None:
        return ""
    text = str(value).strip().replace("\r\n", "\n").replace("\r", "\n")
    is_formula = _FORMULA_PATTERN.match(text) and not _SIGNED_NUMBER_PATTERN.fullmatch(text)
    return "'" + text if is_formula else text
