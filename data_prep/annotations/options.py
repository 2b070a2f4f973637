"""Detects and reads the options of multiple-choice questions.

The options are either in one column each (`a0`, `a1`, ... or `A`, `B`, ...), or all in one cell.
That cell contains a list, an object keyed by letter or number, or text with separators.
"""

import ast
import contextlib
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core_jax.io.option_parsing import (
    MAX_OPTIONS,
    OPTION_LETTERS,
    arrange_options_by_letter,
    parse_option_letter,
)
from core_jax.io.records import InvalidFieldError, Record, RecordFile, parse_cell
from core_jax.io.tables import normalize_column_name
from data_prep.annotations.columns import ColumnMap, ColumnOverrides, find_column

OPTION_LIST_ROLES = {"options": ("options", "choices", "candidates")}
OPTION_COLUMN_ROLE = "option"  # `--column option=NAME` is repeated, once for each option.
# If every answer is a letter from this index on, such as x and y, they do not refer to options.
MAX_FIRST_LETTER_INDEX = 10

# The separators of options in a text cell, in order of precedence. The keys appear in messages.
OPTION_SEPARATOR_PATTERNS = {
    "lines": re.compile(r"\s*\n\s*"),
    "bars": re.compile(r"\|"),
    "their letters": re.compile(r"[,;]?\s+(?=[(\[]?[B-Z][.):\]]\s)"),
    "semicolons": re.compile(";"),
}
# Matches the normalized column name or key of one option, such as `a0`, `option1` or `b`.
_OPTION_NAME_PATTERN = re.compile(
    r"(?P<prefix>answer|ans|a|option|opt|choice|candidate)?(?P<suffix>\d{1,4}|[a-z])"
)
_STRING_LITERAL_REGEX = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMPY_ARRAY_PATTERN = re.compile(rf"\[{_STRING_LITERAL_REGEX}(?:\s+{_STRING_LITERAL_REGEX})+\]")
_LITERAL_START_PATTERN = re.compile(r"""[\[{]\s*['"]""")
_TEXT_KEYS = ("text", "choice", "option", "content", "value")
_LABEL_KEYS = ("label", "choice_id", "option_id", "letter", "key", "id")
_LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class OptionLayout:
    """Where and how all rows of a file store their options.

    Attributes:
        column_names: One column for each option. If empty, the role `options` contains them all.
        separator_name: The key in `OPTION_SEPARATOR_PATTERNS` that splits cells of plain text.
        has_letter_prefixes: Whether options start with a prefix such as `A.`, which is stripped.
        is_zero_based: Whether the column names or the keys number the options from 0.
    """

    column_names: tuple[str, ...] = ()
    separator_name: str | None = None
    has_letter_prefixes: bool = False
    is_zero_based: bool = False

    def read_options(self, record: Record) -> tuple[str, ...]:
        """Returns the options of `record`. Only trailing empty options are dropped.

        Raises:
            InvalidFieldError: If the options are malformed, or more than `MAX_OPTIONS`.
        """
        if self.column_names:
            values = [record.unmapped_fields.get(name) for name in self.column_names]
        else:
            values = _split_cell(record["options"], self.separator_name)
        if len(values) > MAX_OPTIONS:
            raise InvalidFieldError(f"more than the limit of {MAX_OPTIONS:,} options")
        options = [
            Record({"option": value}, record.source_location).get_text("option") for value in values
        ]
        while options and not options[-1]:
            options.pop()
        if self.has_letter_prefixes and (stripped_options := arrange_options_by_letter(options)):
            return stripped_options
        return tuple(options)

    def read_all_options(self, records: Iterable[Record]) -> list[tuple[str, ...]]:
        """Returns the options of each of `records`, or () where they are invalid."""
        all_options: list[tuple[str, ...]] = []
        for record in records:
            try:
                all_options.append(self.read_options(record))
            except InvalidFieldError:
                all_options.append(())
        return all_options

    def __str__(self) -> str:
        if self.column_names:
            return f"options in {self.column_names[0]} to {self.column_names[-1]}"
        if self.separator_name:
            return f"options split by {self.separator_name}"
        return "options in lists"


def detect_option_layout(
    records: Sequence[Record],
    columns: ColumnMap,
    overrides: ColumnOverrides,
    answers: Sequence[str],
) -> OptionLayout | None:
    """Returns the layout of a file's options, or None if its questions are open-ended.

    Args:
        records: All rows of the file.
        columns: Their roles.
        overrides: The user's `--column` options.
        answers: Each row's answer as the file spells it, or "".

    Raises:
        UserError: If an override names no column, or most cells of `options` cannot be split.
    """
    cells = [record["options"] for record in records if record["options"] not in (None, [])]
    if OPTION_COLUMN_ROLE in overrides:
        layout = OptionLayout(_find_option_columns(columns, overrides[OPTION_COLUMN_ROLE]))
    elif cells:
        layout = _detect_cell_layout(cells, columns)
    else:
        layout = _detect_column_layout(records, columns.unused_column_names, answers)
    if not cells and not layout.column_names:
        return None
    all_options = [options for options in layout.read_all_options(records) if options]
    if not all_options:
        return layout if cells else None
    lettered_count = sum(bool(arrange_options_by_letter(options)) for options in all_options)
    return dataclasses.replace(layout, has_letter_prefixes=2 * lettered_count >= len(all_options))


def may_reference_undetected_options(
    answers: Sequence[str], file: RecordFile, columns: ColumnMap
) -> bool:
    """Returns whether 90% of the answers are letters, or are indices into unused columns.

    Args:
        answers: The non-empty answers of a file in which no options were detected.
        file: The rows of that file.
        columns: Its roles.
    """
    min_count = 0.9 * len(answers)
    letter_indices = [index for index in map(parse_option_letter, answers) if index is not None]
    if len(letter_indices) >= min_count:
        return min(letter_indices) < MAX_FIRST_LETTER_INDEX
    numbers = [float(answer) for answer in answers if answer.isdecimal()]
    if len(numbers) < min_count:
        return False
    option_count = _estimate_option_count(file, columns)
    return option_count > 1 and sum(number <= option_count for number in numbers) >= min_count


def _estimate_option_count(file: RecordFile, columns: ColumnMap) -> int:
    """Returns how many options the first row's unused columns could hold, as texts or in a list."""
    _, first_row = file.rows[0]
    values = [parse_cell(first_row.get(name)) for name in columns.unused_column_names]
    list_lengths = [len(value) for value in values if isinstance(value, list | dict)]
    questions = file.get_values(columns.get_column_name("question"))
    counting_count = sum("how many" in str(question).casefold() for question in questions)
    if 2 * counting_count > len(questions):  # Numbers are expected, so text columns prove nothing.
        return max(list_lengths, default=0)
    text_count = sum(isinstance(value, str) for value in values)
    return max([text_count, *list_lengths])


def _find_option_columns(columns: ColumnMap, requested_names: Sequence[str]) -> tuple[str, ...]:
    """Returns the columns that `--column option=NAME` selects, in the order of the options."""
    column_names = []
    for requested_name in dict.fromkeys(filter(None, requested_names)):
        column_name = find_column(columns.unused_column_names, requested_name)
        if not column_name:
            raise columns.make_error(
                f"no unused column {requested_name}",
                f"Correct --column {OPTION_COLUMN_ROLE}={requested_name}",
            )
        column_names.append(column_name)
    return tuple(column_names)


def _detect_cell_layout(cells: Sequence[Any], columns: ColumnMap) -> OptionLayout:
    """Returns the layout with the first separator that splits the most `cells`."""

    def count_split_cells(separator_name: str | None) -> int:
        split_count = 0
        for cell in cells:
            with contextlib.suppress(InvalidFieldError):
                if len(_split_cell(cell, separator_name)) > 1:
                    split_count += 1
        return split_count

    split_counts = {name: count_split_cells(name) for name in (None, *OPTION_SEPARATOR_PATTERNS)}
    separator_name = max(split_counts, key=split_counts.__getitem__)
    if 2 * split_counts[separator_name] < len(cells):
        raise columns.make_error(
            f"most values of {columns.get_column_name('options')}, such as {str(cells[0])[:60]!r}, "
            f"are neither a list of options nor split by {', '.join(OPTION_SEPARATOR_PATTERNS)}",
            "Select another column with --column options=NAME, or none with --column options=",
        )
    all_keyed_options = (_get_keyed_options(_parse_literal(cell)) or {} for cell in cells)
    is_zero_based = any("0" in keyed_options for keyed_options in all_keyed_options)
    return OptionLayout(separator_name=separator_name, is_zero_based=is_zero_based)


def _detect_column_layout(
    records: Sequence[Record], column_names: Sequence[str], answers: Sequence[str]
) -> OptionLayout:
    """Returns the first series of two or more columns that count up from 0, 1 or A."""
    series_by_prefix: dict[str, dict[str, str]] = {}
    for name in column_names:
        match = _OPTION_NAME_PATTERN.fullmatch(normalize_column_name(name))
        if match and (match["prefix"] or match["suffix"].isalpha()):
            suffix = match["suffix"].lstrip("0") or "0"
            series_by_prefix.setdefault(match["prefix"] or "", {})[suffix] = name

    numbers = [str(number) for number in range(MAX_OPTIONS + 2)]
    for prefix, names_by_suffix in series_by_prefix.items():
        for suffixes in (numbers, numbers[1:], OPTION_LETTERS.lower()):
            present_suffixes = itertools.takewhile(names_by_suffix.__contains__, suffixes)
            names = tuple(names_by_suffix[suffix] for suffix in present_suffixes)
            if len(names) < 2:
                continue
            layout = OptionLayout(names, is_zero_based=suffixes[0] == "0")
            # `answer1` and `answer2` may be several correct answers to an open-ended question.
            may_be_correct_answers = prefix.startswith("ans") and suffixes[0].isdigit()
            if not may_be_correct_answers or _are_option_references(answers, records, layout):
                return layout
    return OptionLayout()


def _are_option_references(
    answers: Sequence[str], records: Sequence[Record], layout: OptionLayout
) -> bool:
    """Returns whether most `answers` are indices or letters, and not the text of an option."""
    reference_count = 0
    for answer, options in zip(answers, layout.read_all_options(records)):
        is_index_or_letter = answer.isdigit() or parse_option_letter(answer) is not None
        if is_index_or_letter and answer not in options:
            reference_count += 1
    return 2 * reference_count > sum(map(bool, answers))


def _split_cell(cell: Any, separator_name: str | None) -> list[Any]:
    """Returns the raw options in `cell`, or raises `InvalidFieldError`."""
    value = _parse_literal(cell)
    if value is None:
        return []
    keyed_options = _get_keyed_options(value)
    if keyed_options is not None:
        return _order_by_key(keyed_options)
    if isinstance(value, list):
        return [
            _get_first_value(item, _TEXT_KEYS) if isinstance(item, dict) else item for item in value
        ]
    # Text that starts like a list and did not parse as one is malformed, so it is not split.
    if isinstance(value, str) and separator_name and not _LITERAL_START_PATTERN.match(value):
        return OPTION_SEPARATOR_PATTERNS[separator_name].split(value.strip())
    raise InvalidFieldError('the options are not a list such as ["one", "two"] or one | two')


def _parse_literal(cell: Any) -> Any:
    is_literal = isinstance(cell, str) and cell.startswith(("[", "{", "("))
    return _parse_literal_text(cell) if is_literal else cell


@functools.lru_cache(maxsize=1 << 14)  # A cell is parsed once for each separator that is tried.
def _parse_literal_text(text: str) -> Any:
    """Returns the list or object that JSON, Python or NumPy printed as `text`, or else `text`."""
    with contextlib.suppress(*_LITERAL_ERRORS):
        return json.loads(text)
    with contextlib.suppress(*_LITERAL_ERRORS):
        # NumPy prints no commas, so `literal_eval` would concatenate the strings.
        if _NUMPY_ARRAY_PATTERN.fullmatch(text):
            literals = re.findall(_STRING_LITERAL_REGEX, text)
            return [ast.literal_eval(literal) for literal in literals]
        value = ast.literal_eval(text)
        return list(value) if isinstance(value, tuple) else value
    return text


def _get_keyed_options(value: Any) -> dict[str, Any] | None:
    """Returns the options in `value` by their letters or numbers, or None if they have no keys.

    The layouts are `{"A": "dog"}`, `{"label": ["A"], "text": ["dog"]}` and, as in STAR,
    `[{"choice_id": 0, "choice": "dog"}]`.
    """
    if isinstance(value, dict):
        texts = _get_first_value(value, _TEXT_KEYS)
        if not isinstance(texts, list):
            return {str(key): text for key, text in value.items()}
        keys = _get_first_value(value, _LABEL_KEYS)
        if not isinstance(keys, list) or len(keys) != len(texts):
            keys = list(range(1, len(texts) + 1))
    elif isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        texts = [_get_first_value(item, _TEXT_KEYS) for item in value]
        keys = [_get_first_value(item, _LABEL_KEYS) for item in value]
    else:
        return None
    keyed_options = dict(zip(map(str, keys), texts))
    return keyed_options if len(keyed_options) == len(texts) else None


def _order_by_key(keyed_options: Mapping[str, Any]) -> list[Any]:
    """Returns the options at the indices that their keys specify, with None for a skipped key."""
    matches = [_OPTION_NAME_PATTERN.fullmatch(normalize_column_name(key)) for key in keyed_options]
    suffixes = [match["suffix"] for match in matches if match]
    if len(set(suffixes)) < len(keyed_options):
        raise InvalidFieldError("the options' keys are not distinct letters or numbers")
    first_number = 0 if "0" in suffixes else 1
    indices = [
        int(suffix) - first_number if suffix.isdigit() else ord(suffix) - ord("a")
        for suffix in suffixes
    ]
    options_by_index = dict(zip(indices, keyed_options.values()))
    return [options_by_index.get(index) for index in range(max(indices, default=-1) + 1)]


def _get_first_value(item: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Returns the value of the first of `keys` that `item` has, or None."""
    return next((item[key] for key in keys if key in item), None)
