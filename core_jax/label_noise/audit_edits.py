"""Detects audit cells that a reviewer edited directly instead of using a `corrected_` column.

A review reads only `verdict` and the `corrected_` columns, so such an edit would be lost.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from core_jax.errors import UserError
from core_jax.io import files
from core_jax.io.records import InvalidFieldError, Record, normalize_qid, read_records
from core_jax.label_noise.review import IRRELEVANT_VERDICT, is_row_for_label
from core_jax.schema import Label, Moment, Pair, VerdictsByQid

TIME_COLUMNS = ("start", "end", "new_start", "new_end")
TEXT_COLUMNS = (Moment.TEXT_COLUMN, Pair.TEXT_COLUMN, "answer", "new_answer")
TIME_TOLERANCE_SECONDS = 0.02  # An audit rounds times to 0.01 s.

_INTEGER = re.compile(r"\d{1,9}")


class OverwrittenCell(NamedTuple):
    """A cell of a review file that differs from the value that the audit had.

    Attributes:
        location: The file and line.
        qid: The normalized qid of the row.
        column: The name of the column.
        expected_value: The value that the audit had.
        actual_text: The text that the cell has now.
    """

    location: str
    qid: str
    column: str
    expected_value: Any
    actual_text: str


def require_no_overwritten_cells(
    path: epath.PathLike, labels: Sequence[Label] = (), verdicts: VerdictsByQid | None = None
) -> None:
    """Checks that no cell of a review file was edited outside the reviewer's columns.

    Args:
        path: The review file. If the run's unedited `.jsonl` of the same name is beside it, that
            is the reference.
        labels: The reference for rows that are not in such a file: the labels after the review,
            clipped to the durations of their videos.
        verdicts: The verdicts that were applied to `labels`.

    Raises:
        UserError: For the first cell that differs from the reference.
    """
    jsonl_path = epath.Path(path).with_suffix(".jsonl")
    has_jsonl = jsonl_path != epath.Path(path) and jsonl_path.exists()
    recorded_rows = files.read_jsonl(jsonl_path) if has_jsonl else []
    recorded_cells = {normalize_qid(str(row.get("qid"))): row for row in recorded_rows}
    labels_by_qid = {normalize_qid(str(label.qid)): label for label in labels}

    def get_expected_cells(row: Record) -> Mapping[str, Any]:
        if row.get_qid() in recorded_cells:
            return recorded_cells[row.get_qid()]
        if label := labels_by_qid.get(row.get_qid()):
            return _get_label_cells(row, label, (verdicts or {}).get(str(label.qid), {}))
        return {}

    if edit := next(find_overwritten_cells(path, get_expected_cells), None):
        raise UserError(
            f"{edit.location}: `{edit.column}` is {edit.actual_text!r}, but qid {edit.qid} has "
            f"{edit.expected_value!r}. An edit in that column is not applied: put the new value in "
            f"`corrected_{edit.column.removeprefix('new_')}` with the verdict `corrected`, or "
            "clear the cell."
        )


def find_overwritten_cells(
    path: epath.PathLike, get_expected_cells: Callable[[Record], Mapping[str, Any]]
) -> Iterator[OverwrittenCell]:
    """Yields the edited cells of a review file, skipping rows with the verdict `irrelevant`.

    Args:
        path: The review file.
        get_expected_cells: Returns the values that the audit had in a row, by column name.
    """
    columns = (*TIME_COLUMNS, *TEXT_COLUMNS)
    correction_columns = (*Moment.CORRECTION_COLUMNS, *Pair.CORRECTION_COLUMNS)
    optional_columns = dict.fromkeys(("video", "verdict", *columns, *correction_columns), ())
    for row in read_records(path, {"qid": ()}, optional_columns):
        if str(row["verdict"]).casefold().startswith(IRRELEVANT_VERDICT):
            continue
        expected = get_expected_cells(row)
        for column in columns:
            if column in expected and _is_lost_edit(row, column, expected):
                yield OverwrittenCell(
                    row.source_location, row.get_qid(), column, expected[column], str(row[column])
                )


def _get_label_cells(row: Record, label: Label, verdict: Mapping[str, str]) -> dict[str, Any]:
    """Returns the times or the answer of `label`, except those that `verdict` has corrected.

    The result is empty if `row` describes another label, as after the annotation file has changed.
    """
    if not is_row_for_label(row, label, verdict.get(label.TEXT_COLUMN, label.text)):
        return {}
    cells: dict[str, Any] = {}
    if isinstance(label, Pair):
        cells["answer"] = label.answer
    elif isinstance(label, Moment) and label.windows:
        cells["start"], cells["end"] = label.windows[0]
    return {name: value for name, value in cells.items() if f"corrected_{name}" not in verdict}


def _is_lost_edit(row: Record, column: str, expected: Mapping[str, Any]) -> bool:
    """Returns whether `column` was edited, and no new correction in `row` supersedes the edit."""
    correction_column = f"corrected_{column.removeprefix('new_')}"
    if row[column] is None or not _has_changed(row, column, expected[column]):
        return False
    earlier_correction = expected.get(correction_column)  # From an earlier round of review.
    has_new_correction = row[correction_column] is not None and (
        not earlier_correction or _has_changed(row, correction_column, earlier_correction)
    )
    return not has_new_correction


def _has_changed(row: Record, column: str, expected: Any) -> bool:
    """Returns whether a cell differs from `expected` by more than a spreadsheet's reformatting."""
    with contextlib.suppress(InvalidFieldError):  # A spreadsheet may turn 12.5 into a date.
        if column.removeprefix("corrected_") in TIME_COLUMNS:
            return abs(row.parse_seconds(row[column]) - float(expected)) > TIME_TOLERANCE_SECONDS
        actual_text = row.get_text(column).casefold()
        expected_text = " ".join(str(expected).split()).casefold()
        if _INTEGER.fullmatch(actual_text) and _INTEGER.fullmatch(expected_text):
            return int(actual_text) != int(expected_text)
        if _is_numeric(actual_text) and _is_numeric(expected_text):
            return False  # A spreadsheet rewrites 1/2 as 2-Jan, and 3.50 as 3,5.
        return actual_text not in (expected_text, "#name?")  # Excel's result for a formula.
    return False


def _is_numeric(text: str) -> bool:
    """Returns whether `text` could be a number, date or time in some spreadsheet's format."""
    return any(map(str.isdigit, text)) and sum(map(str.isalpha, text)) <= 3
