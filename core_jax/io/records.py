"""Reads the rows of table, JSON and Parquet files as records, which have named fields.

There are two entry points. `read_records` is for a fixed set of columns. `read_record_file` returns
the raw rows, for a caller that inspects the values before it decides which column is which.
"""

import contextlib
import functools
import json
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from core_jax.errors import UserError
from core_jax.io import files, tables, timestamps
from core_jax.io.tables import ColumnAliases

MISSING_TIME_CAUSE = "a time is missing"

# Matches the start of a JSON object or of a list of objects, and an empty list.
_JSON_START_PATTERN = re.compile(r'\s*(\[\s*)?(\{\s*["\'}]|\]\s*$)')
# Matches a number without a leading zero. A text such as 00607 is an id.
_NUMBER_PATTERN = re.compile(r"[+-]?((0|[1-9]\d*)([.,]\d+)?|[.,]\d+)(e[+-]?\d+)?")
# Matches 7.0 and 7,00, but not 1,000, which may be one thousand.
_INTEGER_AS_FLOAT_PATTERN = re.compile(r"(\d+)[.,](?!000$)0+")
_KEYWORD_VALUES = dict.fromkeys(("", "na", "n/a", "nan", "null")) | {"true": True, "false": False}


class InvalidFieldError(ValueError):
    """Raised for a value that invalidates its own record, but not the rest of the file.

    The message has the form `CAUSE` or `CAUSE: DETAIL`. `vidsift prepare` groups rejected rows by
    cause, and writes both parts to `rejected.csv`.
    """


@dataclass(frozen=True, slots=True)
class Record:
    """One table row or JSON object, with its location in the file.

    Attributes:
        fields: The raw values by their names in the code. A table's values are all text.
        source_location: The location for error messages, such as `labels.csv, line 3`.
        decimal_mark: The decimal mark of the file's numbers, or "" if the file has both.
        unmapped_fields: The raw values of all other columns, by their names in the file.
        line_number: The first line of the row, for a record from `parse_table_records`.
    """

    fields: Mapping[str, Any]
    source_location: str
    decimal_mark: str = "."
    unmapped_fields: Mapping[str, Any] = field(default_factory=dict)
    line_number: int | None = None

    def __getitem__(self, name: str) -> Any:
        """Returns the raw value of the field `name`, or None if it is absent or empty."""
        value = self.fields.get(name)
        return None if value == "" else value

    def get_text(self, name: str) -> str:
        """Returns the field `name` as one line of NFC text, with single spaces.

        A missing value or NaN gives "", and a Boolean gives "yes" or "no".

        Raises:
            InvalidFieldError: If the value is a list or an object.
        """
        value = self[name]
        if isinstance(value, list | dict):
            raise InvalidFieldError(f"the {name} is not text")
        if _is_missing(value):
            return ""
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = int(value)  # pandas writes integers as floats in a column with missing values.
        text = " ".join(str(value).replace("\0", " ").split())
        # JSON can contain an unpaired surrogate, which no file encoding or tokenizer accepts.
        return unicodedata.normalize("NFC", text.encode(errors="replace").decode())

    def get_optional_text(self, name: str) -> str:
        """Returns `get_text(name)`, or "" if the value is a list or an object."""
        return "" if isinstance(self[name], list | dict) else self.get_text(name)

    def get_required_text(self, name: str) -> str:
        """Returns `get_text(name)`, or raises `InvalidFieldError` if that is empty."""
        if text := self.get_text(name):
            return text
        raise InvalidFieldError(f"no {name}")

    def get_id(self, name: str) -> str:
        """Returns `get_text(name)` with its inner whitespace intact, as an id may be a filename."""
        text = self.get_text(name)
        return unicodedata.normalize("NFC", self[name].strip()) if " " in text else text

    def get_optional_id(self, name: str) -> str:
        """Returns `get_id(name)`, or "" if the value is a list or an object."""
        return "" if isinstance(self[name], list | dict) else self.get_id(name)

    def get_required_id(self, name: str) -> str:
        """Returns `get_id(name)`, or raises `InvalidFieldError` if that is empty."""
        self.get_required_text(name)
        return self.get_id(name)

    def get_qid(self, name: str = "qid") -> str:
        """Returns the field `name` as a normalized qid, the key on which files are joined."""
        return normalize_qid(self.get_id(name))

    def parse_extra_fields(self) -> dict[str, Any]:
        """Returns the non-missing `unmapped_fields`, parsed by `parse_cell`, in snake case."""
        values = {
            _to_snake_case(name): parse_cell(value, self.decimal_mark)
            for name, value in self.unmapped_fields.items()
        }
        return {name: value for name, value in values.items() if name and not _is_missing(value)}

    def parse_seconds(self, value: Any) -> float:
        """Returns `value`, a number or a text from this record, in seconds.

        Raises:
            InvalidFieldError: If `value` is None or is not a time.
            UserError: If `value` is ambiguous, as `1,234` can be. That affects the whole file.
        """
        if value is None:
            raise InvalidFieldError(MISSING_TIME_CAUSE)
        if type(value) in (int, float) and abs(value) < 1e300:
            return float(value)
        try:
            return timestamps.parse_seconds(str(value), self.decimal_mark)
        except timestamps.AmbiguousTimeError as error:
            raise UserError(f"{self.source_location}: {error}") from None
        except ValueError as error:
            raise InvalidFieldError(str(error)) from None

    def parse_window(
        self, start: Any, end: Any, units_per_second: float = 1.0
    ) -> tuple[float, float]:
        """Returns a window of this record as (start, end) in seconds.

        Args:
            start: The raw start time.
            end: The raw end time.
            units_per_second: The frame rate if the times are frame numbers, and otherwise 1.

        Raises:
            InvalidFieldError: Unless both are times, and 0 <= `start` < `end`.
        """
        start = self.parse_seconds(start) / units_per_second
        end = self.parse_seconds(end) / units_per_second
        if start < 0:
            raise InvalidFieldError(f"starts before the video: {start:g} s")
        if start >= end:
            raise InvalidFieldError(f"does not end after it starts: {start:g} s to {end:g} s")
        return start, end


@dataclass(frozen=True)
class RecordFile:
    """The rows of a table, JSON or Parquet file, before its columns are mapped to fields.

    Attributes:
        path: The file.
        column_names: The columns, or the keys of all objects, in order of first appearance.
        rows: For each row, its source location and its values by column name.
        default_decimal_mark: For a table, the decimal mark to assume if no number shows one. None
            for JSON and Parquet, where the decimal mark is always a period.
    """

    path: epath.PathLike
    column_names: tuple[str, ...]
    rows: Sequence[tuple[str, Mapping[str, Any]]]
    default_decimal_mark: str | None = None

    @classmethod
    def from_objects(cls, path: epath.PathLike, items: Iterable[tuple[str, Any]]) -> RecordFile:
        """Returns a file with one row for each JSON object.

        Keys such as `Query` in one object and `query` in another become one column, which has the
        first spelling.

        Args:
            path: The file that contains the objects.
            items: The source location and the value of each object.

        Raises:
            UserError: If a value is not an object.
        """
        first_spellings: dict[str, str] = {}

        @functools.cache
        def get_column_names(keys: tuple[str, ...]) -> list[str]:
            normalized_keys = [tables.normalize_column_name(key) for key in keys]
            counts = Counter(normalized_keys)
            # Two keys of the same object remain two columns.
            return [
                first_spellings.setdefault(normalized, key) if counts[normalized] == 1 else key
                for key, normalized in zip(keys, normalized_keys)
            ]

        rows = []
        for source_location, item in items:
            if not isinstance(item, dict):
                raise UserError(
                    f"{source_location}: expected a JSON object, found {str(item)[:40]}. "
                    'Write each row as {"column": value, ...}.'
                )
            rows.append((source_location, dict(zip(get_column_names(tuple(item)), item.values()))))
        column_names = tuple(dict.fromkeys(name for _, row in rows for name in row))
        return cls(path, column_names, rows)

    def get_values(self, name: str) -> list[Any]:
        """Returns each row's value in the column `name`, or None where it is absent or empty."""
        values = (row.get(name) for _, row in self.rows)
        return [None if value in ("", []) else value for value in values]

    def to_records(self, columns: ColumnAliases) -> list[Record]:
        """Returns the rows as records. `columns` maps each field to its exact column names."""
        assignments = [(name, column) for name in columns for column in columns[name]]
        used_columns = {column for _, column in assignments}
        decimal_mark = "."
        if self.default_decimal_mark:
            cells = (row.get(column, "") for _, row in self.rows for column in used_columns)
            decimal_mark = timestamps.detect_decimal_mark(cells, self.default_decimal_mark)
        records = []
        for source_location, row in self.rows:
            fields = {name: row[column] for name, column in assignments if column in row}
            unmapped_fields = {
                column: value for column, value in row.items() if column not in used_columns
            }
            records.append(Record(fields, source_location, decimal_mark, unmapped_fields))
        return records


def read_records(
    path: epath.PathLike, columns: ColumnAliases, optional_columns: ColumnAliases | None = None
) -> list[Record]:
    """Returns the records of a table, a JSON list or a JSON Lines file.

    Args:
        path: The file.
        columns: The required fields, with their aliases.
        optional_columns: The fields that the file may lack, with their aliases.

    Raises:
        UserError: If the file is unreadable, lacks one of `columns`, or has a column twice.
    """
    return parse_records(files.read_text(path), path, columns, optional_columns)


def parse_records(
    text: str,
    path: epath.PathLike,
    columns: ColumnAliases,
    optional_columns: ColumnAliases | None = None,
) -> list[Record]:
    """Returns the records in `text`, the content of `path`. See `read_records`."""
    if not is_json(text, path):
        return parse_table_records(text, path, columns, optional_columns)
    file = RecordFile.from_objects(path, iterate_json_items(text, path))
    all_columns = {**columns, **(optional_columns or {})}
    indices = _find_column_indices(file.column_names, all_columns, str(path))
    for name, aliases in columns.items():
        if file.rows and name not in indices:
            first_location, _ = file.rows[0]
            accepted_keys = " or ".join([name, *aliases])
            raise UserError(f"{first_location}: no key {accepted_keys}. Add it to every object.")
    return file.to_records({name: [file.column_names[index]] for name, index in indices.items()})


def parse_table_records(
    text: str,
    path: epath.PathLike,
    columns: ColumnAliases,
    optional_columns: ColumnAliases | None = None,
) -> list[Record]:
    """Returns the records in `text`, the content of `path`, which must be a delimited table.

    The parameters are those of `read_records`. Each record's `fields` has a text for each of
    `columns` and `optional_columns`, which is "" if the table lacks the column.
    """
    table = tables.split_table(text, path, columns)
    _require_columns(table.header, columns, path)
    all_columns = {**columns, **(optional_columns or {})}
    header_location = f"{path}, line {table.header_line_number}"
    indices = _find_column_indices(table.header, all_columns, header_location)
    unmapped_indices = {
        name: index
        for index, name in enumerate(table.header)
        if name and index not in indices.values()
    }
    mapped_cells = (cells[index] for _, cells in table.rows for index in indices.values())
    decimal_mark = timestamps.detect_decimal_mark(mapped_cells, table.default_decimal_mark)
    return [
        Record(
            fields={name: cells[indices[name]] if name in indices else "" for name in all_columns},
            source_location=f"{path}, line {line_number}",
            decimal_mark=decimal_mark,
            unmapped_fields={name: cells[index] for name, index in unmapped_indices.items()},
            line_number=line_number,
        )
        for line_number, cells in table.rows
    ]


def read_record_file(path: epath.PathLike, header_columns: ColumnAliases) -> RecordFile:
    """Returns the raw rows of a table, JSON or Parquet file.

    Args:
        path: The file.
        header_columns: The columns that distinguish a table's header from title lines above it.

    Raises:
        UserError: If the file is unreadable.
    """
    if is_parquet(path):
        return read_parquet_file(path)
    text = files.read_text(path)
    if is_json(text, path):
        return RecordFile.from_objects(path, iterate_json_items(text, path))
    return parse_table_file(text, path, header_columns)


def read_parquet_file(path: epath.PathLike) -> RecordFile:
    """Returns the raw rows of the Parquet file at `path`, with JSON-compatible values."""
    import pyarrow.parquet

    with files.report_corruption(path, "A Parquet file is expected"):
        buffer = pyarrow.BufferReader(epath.Path(path).read_bytes())
        rows = pyarrow.parquet.ParquetFile(buffer).read().to_pylist()
    # Dates, decimals and bytes become text, because a label's extra fields are stored as JSON.
    rows = json.loads(json.dumps(rows, default=str))
    items = ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    return RecordFile.from_objects(path, items)


def parse_table_file(text: str, path: epath.PathLike, header_columns: ColumnAliases) -> RecordFile:
    """Returns the raw rows of the table `text`, the content of `path`. See `read_record_file`."""
    table = tables.split_table(text, path, header_columns)
    indices: dict[str, int] = {}
    for index, name in enumerate(table.header):
        while name in indices:  # Keep a repeated column, under a name that normalizes identically.
            name += " "
        if name:
            indices[name] = index
    rows = [
        (f"{path}, line {line_number}", {name: cells[index] for name, index in indices.items()})
        for line_number, cells in table.rows
    ]
    return RecordFile(path, tuple(indices), rows, table.default_decimal_mark)


def is_json(text: str, path: epath.PathLike) -> bool:
    """Returns whether `path` has a JSON extension, or its `text` starts like JSON records."""
    has_json_extension = os.fspath(path).lower().endswith((".json", ".jsonl"))
    return has_json_extension or bool(_JSON_START_PATTERN.match(text))


def is_parquet(path: epath.PathLike) -> bool:
    """Returns whether `path` has the extension `.parquet`."""
    return os.fspath(path).lower().endswith(".parquet")


def iterate_json_items(text: str, path: epath.PathLike) -> Iterator[tuple[str, Any]]:
    """Yields the source location and value of each list item or JSON line in `text` of `path`."""
    return flatten_json_values(files.iterate_json_values(text, path), path)


def flatten_json_values(
    values: Iterable[tuple[int, Any]], path: epath.PathLike
) -> Iterator[tuple[str, Any]]:
    """Yields each top-level JSON value, or each of its items if it is a list, with its location.

    Args:
        values: Line numbers and values, from `files.iterate_json_values`.
        path: The file that contains them.
    """
    for line_number, value in values:
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield f"{path}, item {number}", item
        else:
            yield f"{path}, line {line_number}", value


def normalize_qid(qid: str) -> str:
    """Returns `qid` without the `.0` that pandas and spreadsheets append to an integer."""
    if qid.isdecimal():
        qid = unicodedata.normalize("NFKC", qid)  # Converts full-width digits.
    match = _INTEGER_AS_FLOAT_PATTERN.fullmatch(qid)
    return match[1] if match else qid


def parse_cell(value: Any, decimal_mark: str = ".") -> Any:
    """Returns the number, Boolean, JSON list or None that a text represents, or else `value`.

    Args:
        value: A raw value. Anything but text is returned unchanged.
        decimal_mark: The decimal mark of the file's numbers. "" counts as a period.
    """
    if not isinstance(value, str):
        return value
    text = value.strip().casefold()
    if text in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text]
    with contextlib.suppress(ValueError, RecursionError):
        if _NUMBER_PATTERN.fullmatch(text):
            if text.lstrip("+-").isdigit():
                return int(text)
            return timestamps.parse_seconds(text, decimal_mark or ".")
        if text.startswith("["):
            return json.loads(value)
    return value


def _require_columns(header: Sequence[str], columns: ColumnAliases, path: epath.PathLike) -> None:
    """Raises a `UserError` that lists up to three names for each column that `header` lacks."""
    descriptions = []
    for column in tables.find_missing_columns(header, columns):
        accepted_names = list(dict.fromkeys([column, *columns[column]]))
        descriptions.append(" or ".join(accepted_names[:3]))
    if descriptions:
        raise UserError(
            f"{path}: no header line with these columns: {', '.join(descriptions)}. "
            f"The nearest has {', '.join(header)[:200]!r}. Add or rename the columns."
        )


def _find_column_indices(
    header: Sequence[str], columns: ColumnAliases, source_location: str
) -> dict[str, int]:
    try:
        return tables.find_column_indices(header, columns)
    except ValueError as error:
        raise UserError(f"{source_location}: {error}") from None


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


@functools.lru_cache(maxsize=1024)
def _to_snake_case(name: str) -> str:
    return re.sub(r"\W+", "_", name.casefold()).strip("_")
