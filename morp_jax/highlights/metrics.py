"""Highlight detection metrics, as QVHighlights, TVSum and YouTube Highlights define them.

| benchmark | a clip is a highlight if | metric |
|---|---|---|
| QVHighlights | its rating is at least 2, 3 or 4 | interpolated mAP and Hit@1 for each level |
| TVSum | its rating is above the rater's median | trapezoidal mAP over the top 5 clips |
| YouTube Highlights | its rating is 1, on a scale of -1, 0 and 1 | trapezoidal mAP over all clips |

This module does not import JAX.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from core_jax.evaluator import Evaluator, PredictionsByQid
from core_jax.schema import SALIENCY_FIELD, Moment
from morp_jax.highlights.ratings import get_clip_ratings, is_rated

PREDICTED_SALIENCY_KEY = "pred_saliency_scores"
# For each of QVHighlights' levels, the minimum rating of a highlight.
MIN_RATING_BY_LEVEL = {"Fair": 2, "Good": 3, "VeryGood": 4}
# The number of top-ranked clips that TVSum scores.
TOP_CLIP_COUNT = 5
# A results table has a column for each domain only if there are at most this many.
MAX_DOMAIN_COLUMNS = 12

logger = logging.getLogger(__name__)


def get_predicted_saliency(prediction: Any) -> Sequence[float]:
    """Returns the score of each clip in `prediction`, or an empty sequence if it has none."""
    return prediction.get(PREDICTED_SALIENCY_KEY, ()) if isinstance(prediction, Mapping) else ()


def count_missing_saliency(labels: Sequence[Moment], predictions: PredictionsByQid) -> int:
    """Returns the number of `labels` for which `predictions` has no saliency scores."""
    return sum(len(get_predicted_saliency(predictions.get(label.qid))) == 0 for label in labels)


def has_rating_levels(labels: Sequence[Moment]) -> bool:
    """Returns whether the highest rating in `labels` is from 2 to 4, as on QVHighlights' scale."""
    label_maxima = (np.max(label.fields[SALIENCY_FIELD]) for label in labels if is_rated(label))
    max_rating = max(label_maxima, default=0)
    return min(MIN_RATING_BY_LEVEL.values()) <= max_rating <= max(MIN_RATING_BY_LEVEL.values())


def score_rated_labels(
    labels: Sequence[Moment], predictions: PredictionsByQid
) -> dict[str, Float[np.ndarray, " labels"]]:
    """Returns the highlight metrics of `predictions` from 0 to 1, for `labels` with windows."""
    if has_rating_levels(labels):
        return compute_rating_level_metrics(labels, predictions)
    return {HighlightEvaluator.headline: compute_highlight_average_precision(labels, predictions)}


def compute_rating_level_metrics(
    labels: Sequence[Moment], predictions: PredictionsByQid
) -> dict[str, Float[np.ndarray, " labels"]]:
    """Returns QVHighlights' mAP and Hit@1 of `predictions` for each of `labels`, from 0 to 1.

    A prediction that has too few scores is padded with zeros.
    """
    min_ratings = np.array(list(MIN_RATING_BY_LEVEL.values()))
    average_precision = np.zeros((len(min_ratings), len(labels)))
    top_clip_hits = np.zeros((len(min_ratings), len(labels)))
    for label_index, label in enumerate(labels):
        scores = np.array(get_predicted_saliency(predictions.get(label.qid)), float)
        if not len(scores) or not is_rated(label):
            continue
        ratings = get_clip_ratings(label, len(scores))
        is_highlight = ratings >= min_ratings[:, None, None]  # [levels, clips, raters]
        rater_precision = _compute_interpolated_average_precision(
            is_highlight.swapaxes(1, 2), _pad_or_truncate(scores, len(ratings), 0)
        )
        average_precision[:, label_index] = rater_precision.mean(axis=1)
        top_clip = scores.argmax()
        if top_clip < len(ratings):
            top_clip_hits[:, label_index] = is_highlight[:, top_clip].any(axis=1)

    metrics = {}
    for level_index, level in enumerate(MIN_RATING_BY_LEVEL):
        metrics[f"HL-min-{level}-mAP"] = average_precision[level_index]
        metrics[f"HL-min-{level}-Hit1"] = top_clip_hits[level_index]
    return metrics


def compute_highlight_average_precision(
    labels: Sequence[Moment], predictions: PredictionsByQid
) -> Float[np.ndarray, " labels"]:
    """Returns the trapezoidal average precision of `predictions` for each of `labels`, from 0 to 1.

    It is the mean over the raters. If all ratings are -1, 0 or 1, the protocol is that of YouTube
    Highlights. Otherwise it is that of TVSum.
    """
    is_youtube_scale = all(
        np.isin(get_clip_ratings(label), (-1, 0, 1)).all() for label in labels if is_rated(label)
    )
    average_precision = np.zeros(len(labels))
    for label_index, label in enumerate(labels):
        scores = np.array(get_predicted_saliency(predictions.get(label.qid)), float)
        if not len(scores) or not is_rated(label):
            continue
        ratings = get_clip_ratings(label, len(scores))
        order = np.argsort(-_pad_or_truncate(scores, len(ratings), -np.inf), kind="stable")
        if is_youtube_scale:
            is_hit = (ratings > 0)[order]
        else:
            is_hit = _mask_above_median(ratings)[order[:TOP_CLIP_COUNT]]
        average_precision[label_index] = _compute_trapezoidal_average_precision(is_hit.T).mean()
    return average_precision


def warn_on_length_mismatch(labels: Sequence[Moment], predictions: PredictionsByQid) -> None:
    """Logs a warning if any of `predictions` has another number of clips than its one of `labels`.

    The official scorers truncate or pad such a prediction silently.
    """
    mismatches = []
    for label in filter(is_rated, labels):
        predicted_count = len(get_predicted_saliency(predictions.get(label.qid)))
        if not predicted_count:
            continue
        expected_count = len(get_clip_ratings(label, predicted_count))
        if predicted_count != expected_count:
            mismatches.append((label.qid, predicted_count, expected_count))
    if mismatches:
        logger.warning(
            "%d of the %s are cut or padded to the ground truth's length: "
            "qid %s has %d for %d clips",
            len(mismatches),
            PREDICTED_SALIENCY_KEY,
            *mismatches[0],
        )


def compute_domain_masks(labels: Sequence[Moment]) -> dict[str, Bool[np.ndarray, " labels"]]:
    """Returns a mask of `labels` for each value of their field `domain`, which defaults to ""."""
    domains = np.array([str(label.fields.get("domain", "")) for label in labels])
    is_valid = np.array([is_rated(label) for label in labels])
    if is_valid.any() and "" not in domains[is_valid]:
        # A rejected label without a domain must not form a new one. It joins the first valid label.
        domains[~is_valid & (domains == "")] = domains[is_valid][0]
    return {str(domain): domains == domain for domain in np.unique(domains)}


class HighlightEvaluator(Evaluator):
    """Scores labels that have ratings and no windows. `HL-mAP` is the mean of the domains' mAP."""

    headline = "HL-mAP"
    prediction_key = PREDICTED_SALIENCY_KEY

    @classmethod
    def extract_prediction(cls, record: Mapping[str, Any]) -> Any:
        """Returns the whole `record`, from which the metrics read the saliency scores."""
        return record

    @classmethod
    def summarize_prediction(cls, label: Moment, prediction: Any) -> tuple[Any, Any]:
        """Returns the indices of the top 5 clips by the ratings of `label` and by `prediction`."""
        mean_ratings = get_clip_ratings(label).mean(axis=1) if is_rated(label) else np.zeros(0)
        scores = np.array(get_predicted_saliency(prediction))
        return _find_top_clips(mean_ratings), _find_top_clips(scores)

    @classmethod
    def per_label(cls, labels: Sequence[Moment], predictions: PredictionsByQid) -> np.ndarray:
        """Returns the average precision of `predictions` for each of `labels`, in percent."""
        return 100 * compute_highlight_average_precision(labels, predictions)

    @classmethod
    def score(
        cls, labels: Sequence[Moment], predictions: PredictionsByQid, quick: bool = False
    ) -> dict[str, float]:
        """Returns the mAP of `predictions` on `labels`, overall and by domain. Ignores `quick`."""
        label_scores = cls.per_label(labels, predictions)
        domain_means = {
            domain: float(label_scores[mask].mean())
            for domain, mask in compute_domain_masks(labels).items()
        }
        return {
            "count": len(labels),
            "missing": count_missing_saliency(labels, predictions),
            cls.headline: float(np.mean(list(domain_means.values()))),
            **{f"domain/{domain}": mean for domain, mean in domain_means.items() if domain},
        }

    @classmethod
    def compute_grouped_scores(
        cls, metric: str, labels: Sequence[Moment], predictions: PredictionsByQid
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns `per_label(labels, predictions)` and the domains' masks, for any `metric`."""
        domain_masks = np.array(list(compute_domain_masks(labels).values()))
        return cls.per_label(labels, predictions), domain_masks

    @classmethod
    def get_table_metrics(cls, labels: Sequence[Moment]) -> Sequence[str]:
        """Returns the metrics of the domains of `labels`, if there are few, and then `HL-mAP`."""
        domain_metrics = [f"domain/{domain}" for domain in compute_domain_masks(labels) if domain]
        if len(domain_metrics) > MAX_DOMAIN_COLUMNS:
            return (cls.headline,)
        return (*domain_metrics, cls.headline)


def _find_top_clips(scores: Float[np.ndarray, " clips"]) -> list[int]:
    """Returns the indices of the `TOP_CLIP_COUNT` highest `scores`, best first."""
    return np.argsort(-scores, kind="stable")[:TOP_CLIP_COUNT].tolist()


def _mask_above_median(
    ratings: Float[np.ndarray, "clips raters"],
) -> Bool[np.ndarray, "clips raters"]:
    """Returns the clips above their rater's median or, if it is also the maximum, those at it."""
    medians = np.quantile(ratings, 0.5, axis=0, method="lower")
    is_best = (ratings == ratings.max(axis=0)) & (ratings > ratings.min(axis=0))
    return (ratings > medians) | is_best


def _pad_or_truncate(
    scores: np.ndarray, clip_count: int, fill_value: float
) -> Float[np.ndarray, " clips"]:
    """Returns exactly `clip_count` scores."""
    padding = np.full(max(clip_count - len(scores), 0), fill_value)
    return np.append(scores, padding)[:clip_count]


def _compute_interpolated_average_precision(
    is_highlight: Bool[np.ndarray, "... clips"], scores: Float[np.ndarray, " clips"]
) -> Float[np.ndarray, "..."]:
    """Returns the mean interpolated precision over the score thresholds that increase recall."""
    order = np.argsort(-scores)
    # Tied clips pass a threshold together, so only the last rank of each distinct score counts.
    last_ranks = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    hit_counts = is_highlight[..., order].cumsum(axis=-1)[..., last_ranks]
    precision = hit_counts / (last_ranks + 1)
    interpolated = np.maximum.accumulate(precision[..., ::-1], axis=-1)[..., ::-1]
    increases_recall = np.diff(hit_counts, prepend=0) > 0
    threshold_counts = increases_recall.sum(axis=-1)
    return (interpolated * increases_recall).sum(axis=-1) / np.maximum(threshold_counts, 1)


def _compute_trapezoidal_average_precision(
    is_hit: Bool[np.ndarray, "raters ranks"],
) -> Float[np.ndarray, " raters"]:
    """Returns the area under each rater's precision-recall curve, by the trapezoidal rule."""
    precision = is_hit.cumsum(axis=1) / np.arange(1, is_hit.shape[1] + 1)
    previous_precision = np.column_stack([np.ones(len(is_hit)), precision[:, :-1]])
    areas = (previous_precision + precision) / 2 * is_hit
    return areas.sum(axis=1) / np.maximum(is_hit.sum(axis=1), 1)
