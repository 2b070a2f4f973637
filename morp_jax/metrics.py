"""Moment retrieval metrics: recall, mean IoU and mean average precision (mAP).

They follow the QVHighlights scorer. `R1@m` is the R@m of Vid-Morp (section 5.1), with IoU >= m. The
authors' released scorer adds one second to both the intersection and the union. The metrics whose
names end in `+1s` do the same, for comparison with the published results.

This module does not import JAX.
"""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from core_jax.evaluator import Evaluator, PredictionsByQid
from core_jax.schema import Moment
from core_jax.temporal_iou import compute_iou
from morp_jax.highlights.metrics import (
    HighlightEvaluator,
    count_missing_saliency,
    has_rating_levels,
    score_rated_labels,
    warn_on_length_mismatch,
)
from morp_jax.highlights.ratings import is_rated

PREDICTED_WINDOWS_KEY = "pred_relevant_windows"
# Only this many of a query's predicted windows are scored.
MAX_SCORED_WINDOWS = 10
RECALL_RANKS = (1, 5)
RECALL_THRESHOLDS = (0.3, 0.5, 0.7)
# The IoU thresholds over which mAP is averaged: 0.5, 0.55, ..., 0.95.
AP_THRESHOLDS = np.arange(50, 100, 5) / 100
# A window belongs to the range (low, high) if low < length <= high.
LENGTH_RANGES_SECONDS = {"short": (0, 10), "middle": (10, 30), "long": (30, np.inf)}

logger = logging.getLogger(__name__)


def score(labels: Sequence[Moment], predictions: PredictionsByQid) -> dict[str, float]:
    """Returns the moment and highlight metrics, in percent.

    The moment metrics are omitted if the labels have only ratings, or if only saliency is
    predicted. The highlight metrics are omitted if there are no ratings or no predicted saliency.

    Args:
        labels: The ground truth.
        predictions: For each qid, a list of (start, end, score) in seconds, best first. A value may
            also be a line of a predictions file: a dict with that list under
            `pred_relevant_windows` and each clip's score under `pred_saliency_scores`.

    Returns:
        The metrics by name, with the number of labels under `count`. A label without a prediction
        scores 0, and is counted under `missing`.
    """
    if has_only_ratings(labels):
        return HighlightEvaluator.score(labels, predictions)

    rated_labels = []
    if any(map(is_rated, labels)):
        # A rejected label has no ground truth, and counts as missing in the highlight metrics too.
        rated_labels = [label for label in labels if is_rated(label) or not label.ground_truth]
    missing_saliency_count = count_missing_saliency(rated_labels, predictions)
    highlight_scores = {}
    if missing_saliency_count < len(rated_labels):
        highlight_scores = score_rated_labels(rated_labels, predictions)

    missing_count = sum(
        len(get_predicted_windows(predictions.get(label.qid, ()))) == 0 for label in labels
    )
    if highlight_scores and missing_count == len(labels):
        metrics = _average_as_percent(highlight_scores)
        return {"count": len(rated_labels), "missing": missing_saliency_count, **metrics}
    metrics = _average_as_percent(_compute_moment_scores(labels, predictions) | highlight_scores)
    return {"count": len(labels), "missing": missing_count, **metrics}


def per_label(
    labels: Sequence[Moment], predictions: PredictionsByQid, slack: float = 0.0
) -> Float[np.ndarray, " labels"]:
    """Returns the highest IoU of each label's first predicted window with its true windows.

    Args:
        labels: The ground truth.
        predictions: As for `score`. A label without a prediction gets an IoU of 0.
        slack: The number of seconds that is added to both the intersection and the union.
    """
    top_iou = np.zeros(len(labels))
    for indices, true_windows, predicted_windows in _batch_by_window_count(labels, predictions):
        iou = _compute_pairwise_iou(predicted_windows[:, :1], true_windows, slack)
        top_iou[indices] = iou.max(axis=(1, 2))
    return top_iou


def get_predicted_windows(prediction: Any) -> Sequence[Sequence[float]]:
    """Returns the windows of `prediction`, which is a list or a line of a predictions file."""
    if isinstance(prediction, Mapping):
        return prediction.get(PREDICTED_WINDOWS_KEY, ())
    return prediction


def has_only_ratings(labels: Sequence[Moment]) -> bool:
    """Returns whether some of `labels` have ratings and none has a window."""
    return not any(label.windows for label in labels) and any(map(is_rated, labels))


class MomentEvaluator(Evaluator):
    """Gives the trainer, the sweeps and `vidsift score` access to this module's metrics."""

    headline = "mIoU"
    table_metrics = ("R1@0.3", "R1@0.5", "R1@0.7", "mAP")
    comparable_metrics = table_metrics
    prediction_key = PREDICTED_WINDOWS_KEY

    @classmethod
    def select_evaluator(cls, labels: Sequence[Moment]) -> type[Evaluator]:
        """Returns `HighlightEvaluator` if `labels` have only ratings, and this class otherwise."""
        return HighlightEvaluator if has_only_ratings(labels) else cls

    @classmethod
    def get_table_metrics(cls, labels: Sequence[Moment]) -> Sequence[str]:
        """Returns a table's metrics. For rated `labels`, they are those used on QVHighlights."""
        if not any(map(is_rated, labels)):
            return super().get_table_metrics(labels)
        moment_metrics = ("R1@0.5", "R1@0.7", "mAP@0.5", "mAP@0.75", "mAP")
        if not has_rating_levels(labels):
            return (*moment_metrics, HighlightEvaluator.headline, cls.headline)
        return (*moment_metrics, "HL-min-VeryGood-mAP", "HL-min-VeryGood-Hit1", cls.headline)

    @classmethod
    def extract_prediction(cls, record: Mapping[str, Any]) -> Any:
        """Returns the whole `record`, since the metrics read both its windows and its saliency."""
        return record

    @classmethod
    def summarize_prediction(cls, label: Moment, prediction: Any) -> tuple[Any, Any]:
        """Returns the windows of `label` and the first window of `prediction`, or "" for none."""
        return super().summarize_prediction(label, get_predicted_windows(prediction) or "")

    @classmethod
    def per_label(cls, labels: Sequence[Moment], predictions: PredictionsByQid) -> np.ndarray:
        """Returns the primary metric of `predictions` for each of `labels`, in percent."""
        if has_only_ratings(labels):
            return HighlightEvaluator.per_label(labels, predictions)
        return 100 * per_label(labels, predictions)

    @classmethod
    def score(
        cls, labels: Sequence[Moment], predictions: PredictionsByQid, quick: bool = False
    ) -> dict[str, float]:
        """Returns this module's `score(labels, predictions)`. It ignores `quick`."""
        return score(labels, predictions)

    @classmethod
    def compute_detailed_metrics(
        cls, labels: Sequence[Moment], predictions: PredictionsByQid
    ) -> dict[str, float]:
        """Returns R1 and mAP of `predictions` on `labels` for each IoU threshold and length range.

        QVHighlights' scorer writes the same metrics. The result is empty if there are no windows.
        """
        if has_only_ratings(labels) or not any(map(get_predicted_windows, predictions.values())):
            return {}
        scores: dict[str, np.ndarray] = {}
        for range_name, range_labels in {"full": labels, **_group_by_length(labels)}.items():
            ranked_iou, average_precision = _match_predictions(range_labels, predictions)
            for threshold in AP_THRESHOLDS:
                scores[f"MR-{range_name}-R1@{threshold}"] = ranked_iou[:, 0] >= threshold
            for threshold, threshold_scores in zip(AP_THRESHOLDS, average_precision.T):
                scores[f"MR-{range_name}-mAP@{threshold}"] = threshold_scores
            scores[f"MR-{range_name}-mAP"] = average_precision.mean(axis=1)
        return _average_as_percent(scores)

    @classmethod
    def log_warnings(cls, labels: Sequence[Moment], predictions: PredictionsByQid) -> None:
        """Logs a warning for each part of `predictions` that the metrics on `labels` ignore."""
        warn_on_length_mismatch(labels, predictions)
        truncated_count = sum(
            len(get_predicted_windows(prediction)) > MAX_SCORED_WINDOWS
            for prediction in predictions.values()
        )
        if truncated_count:
            logger.warning(
                "Only the first %d windows count, and %d qids have more",
                MAX_SCORED_WINDOWS,
                truncated_count,
            )

    @classmethod
    def compute_grouped_scores(
        cls, metric: str, labels: Sequence[Moment], predictions: PredictionsByQid
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `metric` of `predictions` for each of `labels`, and one group of all of them."""
        scores, group_masks = super().compute_grouped_scores(metric, labels, predictions)
        if metric.startswith("R1@"):
            threshold = float(metric.removeprefix("R1@"))
            scores = 100.0 * (per_label(labels, predictions) >= threshold)
        elif metric == "mAP":
            _, average_precision = _match_predictions(labels, predictions)
            scores = 100 * average_precision.mean(axis=1)
        return scores, group_masks


def _compute_moment_scores(
    labels: Sequence[Moment], predictions: PredictionsByQid
) -> dict[str, np.ndarray]:
    """Returns the value of each moment metric for each label that it applies to, from 0 to 1."""
    ranked_iou, average_precision = _match_predictions(labels, predictions)
    scores = {}
    for rank in RECALL_RANKS:
        for threshold in RECALL_THRESHOLDS:
            scores[f"R{rank}@{threshold}"] = ranked_iou[:, :rank].max(axis=1) >= threshold
    scores["mIoU"] = ranked_iou[:, 0]
    scores["mAP"] = average_precision.mean(axis=1)
    for threshold in (0.5, 0.75):
        scores[f"mAP@{threshold}"] = average_precision[:, AP_THRESHOLDS.tolist().index(threshold)]

    iou_with_slack = per_label(labels, predictions, slack=1.0)
    for threshold in RECALL_THRESHOLDS:
        scores[f"R1@{threshold}+1s"] = iou_with_slack >= threshold
    scores["mIoU+1s"] = iou_with_slack

    for range_name, range_labels in _group_by_length(labels).items():
        _, range_precision = _match_predictions(range_labels, predictions)
        scores[f"MR-{range_name}-mAP"] = range_precision.mean(axis=1)
    return scores


def _average_as_percent(scores: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Returns 100 times the mean of each array in `scores`, or 0 for an empty one."""
    return {
        name: 100 * float(values.sum()) / max(len(values), 1) for name, values in scores.items()
    }


def _group_by_length(labels: Sequence[Moment]) -> dict[str, list[Moment]]:
    """Returns copies of the labels for each nonempty length range, with only its windows."""
    groups = {}
    for range_name, (low, high) in LENGTH_RANGES_SECONDS.items():
        range_labels = []
        for label in labels:
            windows = tuple(
                (start, end) for start, end in label.windows if low < end - start <= high
            )
            if windows:
                range_labels.append(dataclasses.replace(label, windows=windows))
        if range_labels:
            groups[range_name] = range_labels
    return groups


def _match_predictions(
    labels: Sequence[Moment], predictions: PredictionsByQid
) -> tuple[Float[np.ndarray, "labels ranks"], Float[np.ndarray, "labels thresholds"]]:
    """Returns each predicted window's highest IoU, and each label's average precision."""
    ranked_iou = np.zeros((len(labels), MAX_SCORED_WINDOWS))
    average_precision = np.zeros((len(labels), len(AP_THRESHOLDS)))
    for indices, true_windows, predicted_windows in _batch_by_window_count(labels, predictions):
        iou = _compute_pairwise_iou(predicted_windows, true_windows)
        ranked_iou[indices] = iou.max(axis=2)
        # Recall uses the order of the list, and average precision the order of the scores.
        score_order = np.argsort(-predicted_windows[..., 2], axis=1, kind="stable")
        sorted_iou = np.take_along_axis(iou, score_order[..., None], axis=1)
        average_precision[indices] = _compute_average_precision(sorted_iou)
    return ranked_iou, average_precision


def _batch_by_window_count(
    labels: Sequence[Moment], predictions: PredictionsByQid
) -> Iterator[
    tuple[list[int], Float[np.ndarray, "labels windows 2"], Float[np.ndarray, "labels ranks 3"]]
]:
    """Yields the indices, true windows and predicted windows of labels with equally many windows.

    Predictions are padded with NaN. A rejected label without windows is skipped, and so scores 0.
    """
    indices_by_count = defaultdict(list)
    for index, label in enumerate(labels):
        if label.windows:
            indices_by_count[len(label.windows)].append(index)
    for indices in indices_by_count.values():
        true_windows = np.array([labels[index].windows for index in indices], float)
        predicted_windows = np.full((len(indices), MAX_SCORED_WINDOWS, 3), np.nan)
        for row, index in enumerate(indices):
            prediction = predictions.get(labels[index].qid, ())
            windows = get_predicted_windows(prediction)[:MAX_SCORED_WINDOWS]
            if len(windows):
                predicted_windows[row, : len(windows)] = windows
        yield indices, true_windows, predicted_windows


def _compute_pairwise_iou(
    predicted_windows: Float[np.ndarray, "labels ranks 3"],
    true_windows: Float[np.ndarray, "labels windows 2"],
    slack: float = 0.0,
) -> Float[np.ndarray, "labels ranks windows"]:
    """Returns the IoU of each predicted window with each true one, or 0 for a NaN prediction."""
    iou = compute_iou(predicted_windows[:, :, None, :2], true_windows[:, None], slack)
    return np.nan_to_num(iou)


def _compute_average_precision(
    iou: Float[np.ndarray, "labels ranks windows"],
) -> Float[np.ndarray, "labels thresholds"]:
    """Returns the interpolated average precision at each of `AP_THRESHOLDS`.

    In order of rank, each prediction is matched with the unmatched true window of highest IoU.
    """
    label_count, _, window_count = iou.shape
    is_matched = np.zeros((label_count, len(AP_THRESHOLDS), window_count), bool)
    is_hit = np.zeros((label_count, len(AP_THRESHOLDS), MAX_SCORED_WINDOWS), bool)
    for rank in range(MAX_SCORED_WINDOWS):
        unmatched_iou = np.where(is_matched, -1.0, iou[:, None, rank])
        is_hit[..., rank] = unmatched_iou.max(axis=2) >= AP_THRESHOLDS
        is_nearest = np.arange(window_count) == unmatched_iou.argmax(axis=2)[..., None]
        is_matched |= is_hit[..., rank, None] & is_nearest
    precision = is_hit.cumsum(axis=2) / np.arange(1, MAX_SCORED_WINDOWS + 1)
    interpolated = np.maximum.accumulate(precision[..., ::-1], axis=2)[..., ::-1]
    return (interpolated * is_hit).sum(axis=2) / window_count
