"""Reads predicted moments and highlights, and converts them to QVHighlights' submission format."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from core_jax.errors import UserError
from core_jax.io.records import Record, parse_cell
from core_jax.schema import SALIENCY_FIELD, Qid
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.annotations.columns import ColumnOverrides
from data_prep.annotations.saliency import parse_numeric_array
from data_prep.predictions.files import read_prediction_file
from data_prep.predictions.matching import UNUSED_COLUMNS_TITLE, match_predictions, summarize_qids
from data_prep.predictions.windows import (
    PREDICTED_WINDOWS_KEY,
    PREDICTION_BOUNDARY_ROLES,
    PREDICTION_END_ROLE,
    PREDICTION_START_ROLE,
    read_predicted_windows,
    require_windows_in_seconds,
)

PREDICTED_SALIENCY_KEY = "pred_saliency_scores"
MOMENT_PREDICTION_ROLES = {
    "prediction": (
        PREDICTED_WINDOWS_KEY,
        "prediction",
        "pred",
        "pred_windows",
        "predicted_windows",
    ),
    **PREDICTION_BOUNDARY_ROLES,
    "prediction_saliency": (PREDICTED_SALIENCY_KEY,),
}

logger = logging.getLogger(__name__)


def read_moment_predictions(
    path: epath.PathLike,
    truth: AnnotationSet,
    normalize_answer: Callable[[str], str] = str.casefold,
    overrides: ColumnOverrides | None = None,
) -> dict[Qid, Any]:
    """Returns the predicted windows and saliency scores of each label that has a row.

    Args:
        path: The prediction file.
        truth: The annotations to join it to.
        normalize_answer: Unused. It is part of the signature of every prediction reader.
        overrides: The user's `--column` options.

    Returns:
        By qid, a dict with `PREDICTED_WINDOWS_KEY` and `PREDICTED_SALIENCY_KEY`. A key whose value
        would be empty is omitted.

    Raises:
        UserError: If the file is unreadable, does not match `truth`, or is not in seconds.
    """
    file, columns = read_prediction_file(path, truth, MOMENT_PREDICTION_ROLES, overrides or {})
    has_boundaries = all(role in columns for role in PREDICTION_BOUNDARY_ROLES)
    has_windows = "prediction" in columns or has_boundaries
    if file.column_names and not has_windows and "prediction_saliency" not in columns:
        raise columns.make_error(
            f"no column {PREDICTED_WINDOWS_KEY}",
            "Select a list of windows with --column prediction=NAME, or one window with "
            f"--column {PREDICTION_START_ROLE}=NAME --column {PREDICTION_END_ROLE}=NAME",
        )
    notes = ["times in seconds"] if has_windows else []
    columns.log_roles(notes, unused_title=UNUSED_COLUMNS_TITLE)

    records = file.to_records(columns.columns_by_role)
    predictions = match_predictions(records, columns, truth, _parse_prediction)
    scorable_qids = {
        PREDICTED_WINDOWS_KEY: [label.qid for label in truth.labels if label.windows],
        PREDICTED_SALIENCY_KEY: [
            label.qid for label in truth.labels if label.fields.get(SALIENCY_FIELD)
        ],
    }
    _require_scorable_key(predictions, scorable_qids, path, truth.path)
    predicted_windows = {
        qid: prediction.get(PREDICTED_WINDOWS_KEY, []) for qid, prediction in predictions.items()
    }
    true_windows = {label.qid: label.windows for label in truth.labels}
    require_windows_in_seconds(predicted_windows, true_windows, truth, columns, "prediction")
    for key, qids in scorable_qids.items():
        _log_unscored_qids(key, qids, predictions)
    return predictions


def _parse_prediction(record: Record) -> dict[str, Any]:
    prediction = {}
    if windows := read_predicted_windows(record, "prediction"):
        prediction[PREDICTED_WINDOWS_KEY] = windows
    scores = parse_cell(record["prediction_saliency"])
    if scores not in (None, []):
        message = f"{PREDICTED_SALIENCY_KEY} must be a list of finite numbers, one for each clip"
        prediction[PREDICTED_SALIENCY_KEY] = parse_numeric_array(scores, (1,), message).tolist()
    return prediction


def _require_scorable_key(
    predictions: Mapping[Qid, Any],
    scorable_qids: Mapping[str, Sequence[Qid]],
    path: epath.PathLike,
    truth_path: epath.PathLike,
) -> None:
    """Raises `UserError` if one file has only windows, and the other has only saliency."""
    predicted_keys = {key for prediction in predictions.values() for key in prediction}
    if not predicted_keys or any(scorable_qids[key] for key in predicted_keys):
        return
    present_key = min(predicted_keys)
    [required_key] = scorable_qids.keys() - {present_key}
    raise UserError(
        f"{path} has only {present_key}, and {truth_path} can score only {required_key}. "
        f"Add {required_key} to the predictions."
    )


def _log_unscored_qids(
    key: str, scorable_qids: Sequence[Qid], predictions: Mapping[Qid, Any]
) -> None:
    """Warns of predictions of `key` that have no ground truth, and of the reverse."""
    predicted_qids = [qid for qid, prediction in predictions.items() if key in prediction]
    scorable_set = set(scorable_qids)
    extra_qids = [qid for qid in predicted_qids if qid not in scorable_set]
    if extra_qids:
        logger.warning(
            "%s is not scored where the truth has none: %s", key, summarize_qids(extra_qids)
        )
    # `match_predictions` has reported the labels that have no prediction at all.
    missing_qids = [
        qid for qid in scorable_qids if predictions.get(qid) and key not in predictions[qid]
    ]
    if scorable_qids and not predicted_qids and any(predictions.values()):
        logger.warning("No prediction has %s, so its metrics are left out", key)
    elif missing_qids:
        logger.warning("Missing %s, so counted as wrong: %s", key, summarize_qids(missing_qids))
