"""AUROC, and a paired bootstrap interval that resamples whole videos. It needs only NumPy."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

BOOTSTRAP_RESAMPLE_COUNT = 2000


class ConfidenceInterval(NamedTuple):
    """An estimate `value` with its 95% confidence interval from `low` to `high`."""

    value: float
    low: float
    high: float


def compute_auroc(scores: ArrayLike, positive_mask: ArrayLike) -> float | None:
    """Returns the probability that a positive example scores above a negative one.

    Args:
        scores: A score for each example. A tie counts as one half.
        positive_mask: True for each positive example.

    Returns:
        The area under the ROC curve, or None if either class is empty.
    """
    scores = np.asarray(scores, float)
    positive_mask = np.asarray(positive_mask, bool)
    if positive_mask.all() or not positive_mask.any():
        return None
    negative_scores = np.sort(scores[~positive_mask])
    lower_counts = np.searchsorted(negative_scores, scores[positive_mask], "left")
    lower_or_equal_counts = np.searchsorted(negative_scores, scores[positive_mask], "right")
    return float((lower_counts + lower_or_equal_counts).mean() / 2 / len(negative_scores))


def compute_paired_bootstrap_interval(
    differences: Float[np.ndarray, " labels"],
    video_index: Int[np.ndarray, " labels"],
    group_masks: Bool[np.ndarray, "groups labels"],
) -> ConfidenceInterval:
    """Returns the macro-average over groups of the mean difference, with a percentile interval.

    The scores of one video's labels are correlated, so the bootstrap resamples whole videos.

    Args:
        differences: Each label's score under one system minus its score under the baseline.
        video_index: The video of each label.
        group_masks: The labels in each group. A group that is empty in a resample is skipped.
    """
    _, dense_video_index = np.unique(video_index, return_inverse=True)
    # Both have the shape [groups, videos].
    sums = np.array([np.bincount(dense_video_index, differences * mask) for mask in group_masks])
    counts = np.array([np.bincount(dense_video_index, mask) for mask in group_masks])
    video_count = sums.shape[1]

    def compute_macro_average(video_weights: Float[np.ndarray, " videos"]) -> float:
        group_sums = sums @ video_weights
        group_counts = counts @ video_weights
        is_present = group_counts > 0
        if not is_present.any():
            return np.nan
        return float((group_sums[is_present] / group_counts[is_present]).mean())

    rng = np.random.default_rng(0)
    resampled_averages = []
    for _ in range(BOOTSTRAP_RESAMPLE_COUNT):
        sampled_videos = rng.integers(video_count, size=video_count)
        video_weights = np.bincount(sampled_videos, minlength=video_count)
        resampled_averages.append(compute_macro_average(video_weights))
    low, high = np.nanquantile(resampled_averages, [0.025, 0.975]).tolist()
    return ConfidenceInterval(compute_macro_average(np.ones(video_count)), low, high)
