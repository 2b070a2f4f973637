"""A label's rated clips, and the conversion of a model's saliency curve to those clips.

The rated clips differ in general from the clips that a model sees. A label's clip grid is a pair
(`clip_count`, `clips_per_video`), where the second is the video's duration in rated clips and may
be fractional. `data_prep.annotations.saliency` describes the label fields that are read here. This
module does not import JAX.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from core_jax.data.extra_fields import INTERNAL_TARGET_PREFIX
from core_jax.data.ragged import Ragged
from core_jax.schema import DEFAULT_RATED_CLIP_SECONDS, SALIENCY_FIELD, Label
from morp_jax.spans import sum_over_spans

# The target with each rated clip's mean rating, from 0 for the split's lowest to 1 for its highest.
CLIP_RATING_KEY = f"{INTERNAL_TARGET_PREFIX}clip_rating"
# The target with each label's `clips_per_video`, which is 0 for a label without ratings.
CLIPS_PER_VIDEO_KEY = f"{INTERNAL_TARGET_PREFIX}clips_per_video"


def is_rated(label: Label) -> bool:
    """Returns whether `label` has saliency ratings."""
    return bool(label.fields.get(SALIENCY_FIELD))


def get_clip_ratings(
    label: Label, default_clip_count: int = 0
) -> Float[np.ndarray, "clips raters"]:
    """Returns each rater's rating of each clip.

    Args:
        label: A rated label. If it lists `relevant_clip_ids`, all other clips are rated 0.
        default_clip_count: The minimum number of clips, for such a label without a `clip_count`.
    """
    ratings = np.array(label.fields[SALIENCY_FIELD], float)
    ratings = ratings.reshape(len(ratings), -1)
    clip_ids = label.fields.get("relevant_clip_ids")
    if clip_ids is None:
        return ratings
    clip_count = label.fields.get("clip_count") or max(default_clip_count, max(clip_ids) + 1)
    dense_ratings = np.zeros((clip_count, ratings.shape[1]))
    dense_ratings[clip_ids] = ratings
    return dense_ratings


def get_rated_clip_seconds(label: Label) -> float:
    """Returns the length of the rated clips of `label`, or 0 if they divide its video evenly."""
    default_seconds = DEFAULT_RATED_CLIP_SECONDS if "relevant_clip_ids" in label.fields else 0.0
    return label.fields.get("clip_seconds", default_seconds)


def compute_clip_grid(
    label: Label, duration_seconds: float, default_clip_seconds: float = 0.0, row_count: int = 0
) -> tuple[int, float]:
    """Returns the `clip_count` and `clips_per_video` of `label`.

    Args:
        label: A label with or without ratings.
        duration_seconds: The duration of its video.
        default_clip_seconds: The clip length for a label without ratings.
        row_count: The number of feature rows in the video. If the clip length is 0, a label without
            ratings has one clip for each row.
    """
    clip_seconds = get_rated_clip_seconds(label) if is_rated(label) else default_clip_seconds
    clip_count = max(int(duration_seconds / clip_seconds), 1) if clip_seconds else row_count
    if is_rated(label):
        clip_count = len(get_clip_ratings(label, clip_count))
    clips_per_video = duration_seconds / clip_seconds if clip_seconds else clip_count
    return clip_count, clips_per_video


def resample_to_clip_grid(
    curve: Float[np.ndarray, " model_clips"], clip_count: int, clips_per_video: float
) -> Float[np.ndarray, " clips"]:
    """Returns `curve` on a clip grid: averaged within longer clips, interpolated for shorter ones.

    Args:
        curve: A value for each of equally long clips that cover the video.
        clip_count: The number of clips in the result.
        clips_per_video: The video's duration, in clips of the result.
    """
    samples_per_clip = int(np.ceil(len(curve) / max(clips_per_video, 1)))
    times = (np.arange(clip_count * samples_per_clip) + 0.5) / samples_per_clip / clips_per_video
    curve_times = (np.arange(len(curve)) + 0.5) / len(curve)
    samples = np.interp(times, curve_times, curve)
    return samples.reshape(clip_count, samples_per_clip).mean(axis=1)


def build_rating_targets(
    labels: Sequence[Label], duration_seconds: Float[np.ndarray, " labels"]
) -> dict[str, Any]:
    """Returns the targets `CLIP_RATING_KEY` and `CLIPS_PER_VIDEO_KEY`, if any label has ratings.

    Args:
        labels: All labels of a split.
        duration_seconds: The duration of each label's video.
    """
    if not any(map(is_rated, labels)):
        return {}
    rows = [get_clip_ratings(label).mean(axis=1) if is_rated(label) else () for label in labels]
    ratings = Ragged.from_rows(rows, np.float32)
    # Clips that are absent from `relevant_clip_ids` have an implicit rating of 0.
    has_implicit_zeros = any("relevant_clip_ids" in label.fields for label in labels)
    min_rating = ratings.values.min(initial=0 if has_implicit_zeros else np.inf)
    rating_range = ratings.values.max() - min_rating
    scaled_ratings = (ratings.values - min_rating) / (rating_range or 1)
    clips_per_video = [
        compute_clip_grid(label, duration)[1] for label, duration in zip(labels, duration_seconds)
    ]
    return {
        CLIP_RATING_KEY: ratings.with_flat_values(scaled_ratings),
        CLIPS_PER_VIDEO_KEY: np.array(clips_per_video, np.float32),
    }


def find_salient_spans(
    curve: Float[np.ndarray, " clips"], max_count: int
) -> Float[np.ndarray, "spans 3"]:
    """Returns up to `max_count` runs of clips in which `curve` is at least its mean.

    Each row is (start, end, mean saliency), with times in fractions of the video. The most salient
    run is first.
    """
    # Rounding can put the mean of a constant curve above its maximum.
    is_salient = curve >= min(curve.mean(), curve.max())
    runs = np.flatnonzero(np.diff(is_salient, prepend=False, append=False)).reshape(-1, 2)
    means = sum_over_spans(curve, runs) / (runs[:, 1] - runs[:, 0])
    scored_spans = np.column_stack([runs / len(curve), means])
    return scored_spans[np.argsort(-means, kind="stable")[:max_count]]
