"""Saliency in long videos, for a run that was trained on ratings.

A model learns to rank the clips within its input, so it cannot distinguish a chunk that lies inside
a highlight from one that has no highlight. It is therefore run on several levels of chunks, each
four times as long as the previous one, up to the whole video. The merged saliency at a time is the
mean of the curves that cover it, each weighted by its variance.
"""

import dataclasses
import math

import numpy as np
from jaxtyping import Float, Int

from core_jax.data.clip_features import group_labels_by_video
from core_jax.data.resampling import resample_frames
from core_jax.dataset import Split
from core_jax.schema import SALIENCY_FIELD, Moment
from core_jax.splits.chunks import ChunkedSplit
from morp_jax.highlights.ratings import compute_clip_grid, get_clip_ratings
from morp_jax.long_video.chunking import MAX_DEFAULT_CLIP_COUNT, ChunkingConfig

# The ratio between the chunk lengths of consecutive levels.
LEVEL_LENGTH_RATIO = 4
# Without these label fields, the ratings divide the video evenly.
CLIP_GRID_FIELDS = ("relevant_clip_ids", "clip_seconds", "clip_count")
# Added to each curve's variance, so that constant curves are averaged.
MIN_CURVE_WEIGHT = 1e-12


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiscaleChunks(ChunkedSplit):
    """The chunks of all levels.

    `duration_seconds` is the input to the model, and is not the true duration of a coarse chunk.

    Attributes:
        bounds_seconds: The true (start, end) of each chunk in its video.
        window_chunks: For a run that predicts windows, the chunks in which they are searched. They
            are the first chunks of each label.
    """

    bounds_seconds: Float[np.ndarray, "videos 2"]
    window_chunks: ChunkedSplit | None = None

    def compute_label_bounds(self) -> Float[np.ndarray, "labels 2"]:
        """Returns the true (start, end) of each label's chunk in its video, in seconds."""
        return self.bounds_seconds[self.video_index]


def build_multiscale_chunks(
    split: Split, chunking_config: ChunkingConfig, window_chunks: ChunkedSplit | None = None
) -> MultiscaleChunks:
    """Returns each label on the chunks of every level.

    Args:
        split: The labels, on their whole videos.
        chunking_config: Defines the chunks of the first level.
        window_chunks: A selection of the first level's chunks, to use instead of all of them.
    """
    video_levels = [
        _compute_level_ranges(int(row_count), float(duration), chunking_config)
        for row_count, duration in zip(split.row_counts, split.duration_seconds)
    ]
    label_levels = [list(video_levels[video_index]) for video_index in split.video_index]
    if window_chunks:
        selected_ranges = window_chunks.row_ranges[window_chunks.video_index]
        label_groups = group_labels_by_video(window_chunks.source_label_indices)
        for levels, indices in zip(label_levels, label_groups):
            levels[0] = selected_ranges[indices]
    label_ranges = [np.concatenate(levels) for levels in label_levels]
    chunks = MultiscaleChunks.from_row_ranges(
        split, label_ranges, bounds_seconds=np.zeros((0, 2)), window_chunks=window_chunks
    )
    bounds = np.column_stack([chunks.start_seconds, chunks.start_seconds + chunks.duration_seconds])
    # The duration is an input of the model, and must stay in the range that it was trained on.
    chunk_seconds, max_unchunked_seconds = chunking_config
    is_coarse = (chunks.duration_seconds > max_unchunked_seconds) & (chunk_seconds > 0)
    durations = np.where(is_coarse, chunk_seconds, chunks.duration_seconds)
    return dataclasses.replace(chunks, bounds_seconds=bounds, duration_seconds=durations)


def build_rating_training_chunks(train: Split, chunking_config: ChunkingConfig) -> Split:
    """Returns the training labels on the chunks of every level, each with its chunk's ratings.

    Args:
        train: Rated labels. They are returned unchanged if the median video is not split, since the
            chunks of a few long videos would outnumber the others.
        chunking_config: Defines the chunks of the first level.
    """
    durations = train.duration_seconds[train.video_index]
    is_median_unsplit = np.median(durations) <= chunking_config.max_unchunked_seconds
    if not chunking_config.chunk_seconds or is_median_unsplit:
        return train
    chunks = build_multiscale_chunks(train, chunking_config)
    bounds = chunks.compute_label_bounds()
    label_groups = group_labels_by_video(chunks.source_label_indices)
    labels = []
    for label, duration, indices in zip(train.labels, durations, label_groups):
        labels += _crop_ratings(label, duration, bounds[indices])
    return dataclasses.replace(chunks, labels=labels)


def merge_multiscale_saliency(
    saliency: Float[np.ndarray, "chunk_labels clips"], chunks: MultiscaleChunks
) -> list[Float[np.ndarray, " video_clips"]]:
    """Returns one curve for each source label of `chunks`, from the model's `saliency` on them."""
    bounds = chunks.compute_label_bounds()
    return [
        merge_curves(bounds[indices], saliency[indices])
        for indices in group_labels_by_video(chunks.source_label_indices)
    ]


def find_window_chunk_indices(chunks: MultiscaleChunks) -> Int[np.ndarray, " window_labels"]:
    """Returns the index in `chunks.labels` of each label of `chunks.window_chunks`."""
    assert chunks.window_chunks
    chunk_counts = np.bincount(chunks.window_chunks.source_label_indices)
    label_groups = group_labels_by_video(chunks.source_label_indices)
    return np.concatenate([indices[:count] for indices, count in zip(label_groups, chunk_counts)])


def merge_into_window_chunks(
    saliency: Float[np.ndarray, "chunk_labels clips"], chunks: MultiscaleChunks
) -> Float[np.ndarray, "window_labels clips"]:
    """Merges the levels of `saliency`, and returns the part in each of `chunks.window_chunks`."""
    merged_curves = merge_multiscale_saliency(saliency, chunks)
    bounds = chunks.compute_label_bounds()
    durations = chunks.source_split.duration_seconds[chunks.source_split.video_index]
    chunk_curves = []
    for index in find_window_chunk_indices(chunks):
        label_index = chunks.source_label_indices[index]
        curve = merged_curves[label_index]
        start, stop = (bounds[index] / durations[label_index] * len(curve)).round().astype(int)
        chunk_curves.append(resample_frames(curve[start:stop, None], saliency.shape[1])[:, 0])
    return np.array(chunk_curves)


def merge_curves(
    bounds: Float[np.ndarray, "chunks 2"], curves: Float[np.ndarray, "chunks clips"]
) -> Float[np.ndarray, " video_clips"]:
    """Returns the weighted mean of `curves` at each time, at the shortest chunk's resolution.

    A curve's weight is its variance. A constant curve has no information on the order of its clips,
    so the longer chunks determine the result there.

    Args:
        bounds: Each chunk's (start, end) in seconds. Together they cover the video.
        curves: Each chunk's saliency, for clips of equal length.
    """
    if len(curves) == 1:
        return curves[0]
    duration = bounds.max()
    clip_count = round(curves.shape[1] * duration / np.diff(bounds).min())
    clip_ranges = (bounds / duration * clip_count).round().astype(int)
    weighted_sums = np.zeros(clip_count)
    weight_sums = np.zeros(clip_count)
    for (start, stop), curve in zip(clip_ranges, curves):
        weight = curve.var() + MIN_CURVE_WEIGHT
        weighted_sums[start:stop] += weight * resample_frames(curve[:, None], stop - start)[:, 0]
        weight_sums[start:stop] += weight
    return weighted_sums / weight_sums


def _crop_ratings(
    label: Moment, duration_seconds: float, bounds: Float[np.ndarray, "chunks 2"]
) -> list[Moment]:
    """Returns a copy of `label` for each chunk, with the ratings resampled to at most 128 clips."""
    clip_count, clips_per_video = compute_clip_grid(label, duration_seconds)
    ratings = get_clip_ratings(label, clip_count)
    unrated_clip_count = max(math.ceil(clips_per_video) - len(ratings), 0)
    ratings = np.pad(ratings, ((0, unrated_clip_count), (0, 0)))
    fields = {name: value for name, value in label.fields.items() if name not in CLIP_GRID_FIELDS}
    chunk_labels = []
    for start, stop in (bounds / duration_seconds * clips_per_video).round().astype(int):
        start = min(start, len(ratings) - 1)
        cropped = ratings[start : max(stop, start + 1)]
        cropped = resample_frames(cropped, min(len(cropped), MAX_DEFAULT_CLIP_COUNT))
        chunk_fields = fields | {SALIENCY_FIELD: cropped.tolist()}
        chunk_labels.append(dataclasses.replace(label, fields=chunk_fields))
    return chunk_labels


def _compute_level_ranges(
    row_count: int, duration_seconds: float, chunking_config: ChunkingConfig
) -> list[Int[np.ndarray, "chunks 2"]]:
    """Returns the row ranges of each level. The last level is the whole video."""
    levels = [chunking_config.compute_row_ranges(row_count, duration_seconds)]
    while len(levels[-1]) > 1:
        chunk_seconds = LEVEL_LENGTH_RATIO * chunking_config.chunk_seconds
        chunking_config = ChunkingConfig.from_chunk_seconds(chunk_seconds)
        levels.append(chunking_config.compute_row_ranges(row_count, duration_seconds))
    return levels
