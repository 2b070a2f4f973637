"""Joins the rows of a prediction file to the labels of an annotation file, by qid and video."""

import itertools
import logging
from collections.abc import Callable, Collection, Sequence

from core_jax.errors import UserError
from core_jax.io.records import InvalidFieldError, Record, normalize_qid
from core_jax.io.video_ids import is_same_video, strip_video_extension
from core_jax.schema import Label, Pair, Qid
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.annotations.columns import ColumnMap

PREDICTION_QID_ROLE = "prediction_qid"
PREDICTION_VIDEO_ROLE = "prediction_video"
UNUSED_COLUMNS_TITLE = "Unused: no metric reads"
MAX_LISTED_QIDS = 5

logger = logging.getLogger(__name__)


def match_predictions[T](
    records: Sequence[Record],
    columns: ColumnMap,
    truth: AnnotationSet,
    parse_prediction: Callable[[Record], T],
) -> dict[Qid, T]:
    """Returns the parsed prediction of each accepted label that has one, by qid.

    Rows for rejected labels are skipped. Invalid rows, unknown qids and labels without a prediction
    are logged as warnings.

    Args:
        records: The rows of the prediction file.
        columns: Their roles.
        truth: The annotations.
        parse_prediction: Returns the prediction in a row, or raises `InvalidFieldError`.

    Raises:
        UserError: If the file is empty, most rows are invalid, no qid is in `truth`, a qid is
            repeated, or a row has another video than its label.
    """
    if not records:
        raise UserError(f"{columns.path}: it has no predictions")
    accepted_qids = {label.qid for label in truth.labels}
    predictions: dict[Qid, T] = {}
    unknown_qids = []
    row_errors = []
    for record, label in zip(records, _join_labels(records, truth)):
        qid = _get_qid(record)
        if not qid:
            row_errors.append(f"{record.source_location}: no qid")
        elif label is None:
            unknown_qids.append(qid)
        elif label.qid not in accepted_qids:
            continue
        elif not _has_same_video(record, label):
            raise UserError(
                f"{record.source_location}: qid {qid} is about video "
                f"{record.get_id(PREDICTION_VIDEO_ROLE)} here, and {label.video} in {truth.path}. "
                "Score these predictions against the annotation file that they were made for, "
                "with its rows in the same order."
            )
        elif label.qid not in predictions:
            try:
                predictions[label.qid] = parse_prediction(record)
            except InvalidFieldError as error:
                row_errors.append(f"{record.source_location}: {error}")
        elif label.qid not in truth.duplicate_qids:
            raise UserError(
                f"{record.source_location}: a second prediction for qid {qid}. "
                "Write one row for each qid."
            )

    if len(row_errors) > len(predictions):
        raise UserError(
            f"{row_errors[0]}. {len(row_errors):,} of {len(records):,} rows are unreadable. "
            "Correct them, or select other columns with --column."
        )
    if row_errors:
        logger.warning("Skipped %d unreadable row(s), such as %s", len(row_errors), row_errors[0])
    if unknown_qids and not predictions:
        raise columns.make_error(
            f"none of its qids ({summarize_qids(unknown_qids)}) is in {truth.path} "
            f"({summarize_qids([label.qid for label in truth.labels])})",
            f"Select the columns to join with --column {PREDICTION_QID_ROLE}=NAME and "
            "--column qid=NAME",
        )
    if unknown_qids:
        logger.warning("Ignored, as not in the truth: %s", summarize_qids(unknown_qids))
    missing_qids = [label.qid for label in truth.labels if not predictions.get(label.qid)]
    if missing_qids:
        logger.warning(
            "Missing a prediction, so counted as wrong: %s", summarize_qids(missing_qids)
        )
    return predictions


def summarize_qids(qids: Collection[Qid]) -> str:
    """Returns the number of `qids` and the first `MAX_LISTED_QIDS`, for a message."""
    listed_qids = [str(qid) for qid in itertools.islice(qids, MAX_LISTED_QIDS)]
    if len(qids) > MAX_LISTED_QIDS:
        listed_qids.append("...")
    return f"{len(qids):,} in all: {', '.join(listed_qids)}"


def _join_labels(records: Sequence[Record], truth: AnnotationSet) -> list[Label | None]:
    """Returns each row's label, accepted or rejected, or None if `truth` lacks its qid.

    A row identifies its label by the video and the qid in the annotation file, or by the qid alone.
    A run on a dataset of formats 1 to 3 wrote the keys of `truth.legacy_qids`. The rows are joined
    on those if that makes more of their videos match.
    """
    labels = [*truth.rejected_labels, *truth.labels]
    labels_by_key: dict[str, Label] = {
        label.submission_key: label for label in labels if isinstance(label, Pair)
    }
    labels_by_key |= {str(label.qid): label for label in labels}
    labels_by_video_and_qid = {
        (strip_video_extension(label.video), key.removeprefix(f"{label.video}_")): label
        for key, label in labels_by_key.items()
    }
    current_join: list[Label | None] = []
    legacy_join: list[Label | None] = []
    for record in records:
        qid = _get_qid(record)
        video = strip_video_extension(record.get_optional_id(PREDICTION_VIDEO_ROLE))
        current_join.append(labels_by_video_and_qid.get((video, qid)) or labels_by_key.get(qid))
        legacy_join.append(labels_by_key.get(str(truth.legacy_qids.get(qid))) if video else None)
    if not truth.legacy_qids:
        return current_join

    def count_matching_videos(joined_labels: Sequence[Label | None]) -> int:
        return sum(
            label is not None and _has_same_video(record, label)
            for record, label in zip(records, joined_labels)
        )

    return max(current_join, legacy_join, key=count_matching_videos)


def _get_qid(record: Record) -> str:
    return normalize_qid(record.get_optional_id(PREDICTION_QID_ROLE))


def _has_same_video(record: Record, label: Label) -> bool:
    """Returns whether `record` has the video of `label`, or no video."""
    video = record.get_optional_id(PREDICTION_VIDEO_ROLE)
    return not video or is_same_video(video, label.video)
