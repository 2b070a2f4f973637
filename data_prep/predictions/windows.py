"""Reads predicted windows, which are moments or the evidence for answers, and checks their unit."""

from collections.abc import Mapping, Sequence
from typing import Any

from core_jax.io.records import InvalidFieldError, Record, parse_cell
from core_jax.schema import Qid, WindowSeconds
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.annotations.columns import ColumnMap
from data_prep.annotations.time_units import diagnose_prediction_unit

PREDICTED_WINDOWS_KEY = "pred_relevant_windows"
PREDICTION_START_ROLE = "prediction_start"
PREDICTION_END_ROLE = "prediction_end"
# Columns named `start` and `end` require `--column`, because they may be a copy of the truth.
PREDICTION_BOUNDARY_ROLES = {
    PREDICTION_START_ROLE: ("pred_start", "predicted_start", "pred_start_time"),
    PREDICTION_END_ROLE: ("pred_end", "predicted_end", "pred_end_time"),
}


def read_predicted_windows(record: Record, role: str) -> list[list[float]]:
    """Returns the predicted windows of a row as `[start, end, score]`, in file order.

    A missing score is 0, so the order ranks the windows. If every window ends before 0, as in
    `[-1, -1]`, the row has no prediction and the result is empty.

    Args:
        record: A row of a prediction file.
        role: The field with a list of windows. If it is empty, the boundary roles are read.

    Raises:
        InvalidFieldError: If a window is not two or three numbers.
    """
    cell = record[role]
    if isinstance(cell, str):  # Python prints tuples with parentheses.
        cell = cell.replace("(", "[").replace(")", "]")
    raw_windows = parse_cell(cell)
    if not raw_windows:
        boundaries = [record[PREDICTION_START_ROLE], record[PREDICTION_END_ROLE]]
        raw_windows = [] if boundaries == [None, None] else [boundaries]
    if not isinstance(raw_windows, list) or not all(map(_has_window_shape, raw_windows)):
        raise InvalidFieldError(f"{PREDICTED_WINDOWS_KEY} must be a list of [start, end, score]")
    windows = [[record.parse_seconds(value) for value in window] for window in raw_windows]
    for window in windows:
        if len(window) == 2:
            window.append(0.0)
    return windows if any(end >= 0 for _, end, _ in windows) else []


def require_windows_in_seconds(
    predicted_windows: Mapping[Qid, Sequence[Sequence[float]]],
    true_windows: Mapping[Qid, Sequence[WindowSeconds]],
    truth: AnnotationSet,
    columns: ColumnMap,
    role: str,
) -> None:
    """Checks the unit of predicted windows, unless `--column` selected their column.

    Args:
        predicted_windows: The predicted `[start, end, score]` windows, by qid.
        true_windows: The true windows of every label in `truth`, by qid.
        truth: The annotations, with the durations of their videos.
        columns: The roles of the prediction file.
        role: The role for a list of windows. If it has no column, the boundary roles apply.

    Raises:
        UserError: If the windows do not seem to be in seconds.
    """
    if role not in columns:
        role = PREDICTION_END_ROLE
    if role in columns.explicit_roles:
        return
    labels = [
        label
        for label in truth.labels
        if predicted_windows.get(label.qid) and true_windows[label.qid]
    ]
    problem = diagnose_prediction_unit(
        [predicted_windows[label.qid] for label in labels],
        [true_windows[label.qid] for label in labels],
        [truth.durations.get(label.video) for label in labels],
    )
    if problem:
        raise columns.make_error(
            problem,
            "Write [start, end, score] in seconds. If they are, confirm it with "
            f"--column {role}={columns.get_column_name(role)}",
        )


def _has_window_shape(value: Any) -> bool:
    return isinstance(value, list) and len(value) in (2, 3)
