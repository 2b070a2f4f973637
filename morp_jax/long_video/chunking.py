"""Splits long videos into overlapping chunks, whose length depends on that of the moments.

A model sees a fixed number of clips, so a short moment in a long video would cover less than one.
The model is therefore trained and run on chunks, each of which it treats as a whole video.
`config.view` overrides the chunk length.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from core_jax.dataset import Split
from core_jax.schema import Moment
from core_jax.splits.chunks import (
    MAX_UNCHUNKED_RATIO,
    ChunkedSplit,
    compute_chunk_ranges,
    compute_duration_limits,
    fit_chunk_seconds,
)
from core_jax.temporal_iou import compute_intersection
from morp_jax.highlights.ratings import compute_clip_grid, is_rated

# The maximum number of clips that a model gets, unless `config.clips` is set.
MAX_DEFAULT_CLIP_COUNT = 128
# A training video of up to this many median moments is not split. With 128 clips, the median moment
# then still covers four.
MAX_UNCHUNKED_MOMENT_RATIO = 32
# The limits on the randomly shifted chunks that augment a small training set.
MAX_TOTAL_SHIFTED_CHUNKS = 600
MAX_SHIFTED_CHUNKS_PER_LABEL = 12
# Times that differ by less than this many seconds are equal up to rounding.
TIME_TOLERANCE_SECONDS = 1e-6


class ChunkingConfig(NamedTuple):
    """Determines which videos are split, and into which chunks.

    Attributes:
        chunk_seconds: The length of a chunk. If it is 0, no video is split.
        max_unchunked_seconds: The duration of the longest video that is not split.
    """

    chunk_seconds: float = 0.0
    max_unchunked_seconds: float = 0.0

    @classmethod
    def from_chunk_seconds(cls, chunk_seconds: float) -> ChunkingConfig:
        """Returns the config that splits videos longer than 1.5 times `chunk_seconds`."""
        return cls(chunk_seconds, MAX_UNCHUNKED_RATIO * chunk_seconds)

    @classmethod
    def from_split(cls, train: Split, chunk_seconds: float = 0.0) -> ChunkingConfig:
        """Returns the config for a training set.

        Args:
            train: The training labels.
            chunk_seconds: The value of `config.view`. A positive value is used as it is, and a
                negative one selects the longest video's duration. At 0, the length is derived from
                quantiles, so that a single long video or moment has no effect.
        """
        if chunk_seconds < 0:
            chunk_seconds = float(train.duration_seconds.max())
        if chunk_seconds:
            return cls.from_chunk_seconds(chunk_seconds)

        durations = train.duration_seconds[train.video_index]
        typical_duration, max_duration = compute_duration_limits(durations)
        moment_lengths = compute_moment_lengths(train.labels)
        if not len(moment_lengths):
            # With only ratings, a chunk is as long as 128 rated clips: one for each model clip.
            clips_per_video = [
                compute_clip_grid(label, duration, row_count=1)[1]
                for label, duration in zip(train.labels, durations)
            ]
            rated_clip_seconds = float(np.median(durations / clips_per_video))
            config = cls.from_chunk_seconds(MAX_DEFAULT_CLIP_COUNT * rated_clip_seconds)
            if np.median(durations) > config.max_unchunked_seconds:
                return config
        if not len(moment_lengths) or any(map(is_rated, train.labels)):
            # Ratings are relative to their whole video, so videos like these are not split.
            max_unchunked_seconds = max(MAX_UNCHUNKED_RATIO * typical_duration, max_duration)
            return cls(typical_duration, float(max_unchunked_seconds))

        chunk_seconds = min(
            fit_chunk_seconds(typical_duration, moment_lengths), MAX_UNCHUNKED_RATIO * max_duration
        )
        median_moment_seconds = float(np.median(moment_lengths))
        duration_limit = min(MAX_UNCHUNKED_MOMENT_RATIO * median_moment_seconds, max_duration)
        max_unchunked_seconds = durations.max(
            initial=MAX_UNCHUNKED_RATIO * min(chunk_seconds, max_duration),
            where=durations <= duration_limit,
        )
        return cls(float(chunk_seconds), float(max_unchunked_seconds))

    def compute_row_ranges(
        self, row_count: int, duration_seconds: float
    ) -> Int[np.ndarray, "chunks 2"]:
        """Returns each chunk's (start, stop) feature rows. Neighbors overlap by at least half.

        Args:
            row_count: The number of feature rows in the video.
            duration_seconds: The video's duration.
        """
        return compute_chunk_ranges(
            row_count, duration_seconds, self.chunk_seconds, self.max_unchunked_seconds
        )

    def compute_video_row_ranges(
        self, split: Split, video_index: int
    ) -> Int[np.ndarray, "chunks 2"]:
        """Returns `compute_row_ranges` for the video of `split` at `video_index`."""
        return self.compute_row_ranges(
            int(split.row_counts[video_index]), float(split.duration_seconds[video_index])
        )

    def compute_split_row_ranges(self, split: Split) -> list[Int[np.ndarray, "chunks 2"]]:
        """Returns `compute_row_ranges` for each video of `split`."""
        video_indices = range(len(split.video_ids))
        return [self.compute_video_row_ranges(split, video_index) for video_index in video_indices]


def build_window_training_chunks(
    train: Split, chunking_config: ChunkingConfig, rng: np.random.Generator
) -> Split:
    """Returns the training labels on chunks, with windows relative to the chunk's start.

    Each window is assigned to one of the chunks that contain the largest part of it. A label whose
    windows lie far apart gets several chunks, starting with that of its first window. In a small
    training set, each label also gets randomly shifted chunks. A rated label keeps its whole video.

    Args:
        train: The training labels. They are returned unchanged if no video is split.
        chunking_config: Defines each video's chunks.
        rng: Selects among equally suitable chunks, and draws the shifts.
    """
    video_ranges = chunking_config.compute_split_row_ranges(train)
    if all(len(row_ranges) == 1 for row_ranges in video_ranges):
        return train

    shifted_count = min(MAX_TOTAL_SHIFTED_CHUNKS // len(train.labels), MAX_SHIFTED_CHUNKS_PER_LABEL)
    label_ranges = []
    for label, video_index in zip(train.labels, train.video_index):
        row_ranges = video_ranges[video_index]
        row_count = train.row_counts[video_index]
        duration = train.duration_seconds[video_index]
        if len(row_ranges) == 1 or is_rated(label):
            label_ranges.append(np.array([[0, row_count]]))
            continue
        chunk_indices = _select_covering_chunks(label, row_ranges / row_count * duration, rng)
        first_window_rows = np.array(label.windows[0]) / duration * row_count
        shifted_ranges = _sample_shifted_ranges(
            first_window_rows, np.ptp(row_ranges[0]), row_count, shifted_count, rng
        )
        label_ranges.append(np.vstack([row_ranges[chunk_indices], shifted_ranges]))

    chunks = ChunkedSplit.from_row_ranges(train, label_ranges)
    starts = chunks.start_seconds[chunks.video_index]
    durations = chunks.duration_seconds[chunks.video_index]
    labels = list(map(_crop_windows, chunks.labels, starts, durations))
    return dataclasses.replace(chunks, labels=labels)


def restore_first_windows(
    chunks: ChunkedSplit, windows: Float[np.ndarray, "labels 2"]
) -> Float[np.ndarray, "labels 2"]:
    """Returns `windows` in seconds from the start of the whole video.

    A boundary that lies outside the chunk keeps its original time, since no method has seen it.

    Args:
        chunks: The result of `build_window_training_chunks`.
        windows: Each label's first window after any correction, in seconds from its chunk's start.
    """
    source_labels = chunks.source_split.labels
    original_windows = np.array(
        [source_labels[index].windows[0] for index in chunks.source_label_indices]
    )
    starts, ends = np.hsplit(chunks.compute_label_bounds(), 2)
    is_before = original_windows < starts - TIME_TOLERANCE_SECONDS
    is_after = original_windows > ends + TIME_TOLERANCE_SECONDS
    return np.where(is_before | is_after, original_windows, starts + windows)


def compute_moment_lengths(labels: Sequence[Moment]) -> Float[np.ndarray, " windows"]:
    """Returns the length of every window of `labels`, in seconds."""
    return np.array([end - start for label in labels for start, end in label.windows])


def _select_covering_chunks(
    label: Moment, chunk_bounds: Float[np.ndarray, "chunks 2"], rng: np.random.Generator
) -> list[int]:
    """Returns chunk indices that include, for each window, a chunk that overlaps it maximally."""
    selected_indices: list[int] = []
    for window in label.windows:
        intersections = compute_intersection(chunk_bounds, np.array(window))
        best_indices = np.flatnonzero(intersections >= intersections.max() - TIME_TOLERANCE_SECONDS)
        if not np.isin(best_indices, selected_indices).any():
            selected_indices.append(int(rng.choice(best_indices)))
    return selected_indices


def _sample_shifted_ranges(
    window_rows: Float[np.ndarray, "2"],
    chunk_row_count: int,
    video_row_count: int,
    sample_count: int,
    rng: np.random.Generator,
) -> Int[np.ndarray, "samples 2"]:
    """Returns random row ranges that contain the window, or lie within it if it is longer."""
    start_limits = [math.ceil(window_rows[1]) - chunk_row_count, math.floor(window_rows[0])]
    min_start, max_start = np.sort(start_limits).clip(0, video_row_count - chunk_row_count)
    starts = rng.integers(min_start, max_start + 1, sample_count)
    return starts[:, None] + [0, chunk_row_count]


def _crop_windows(label: Moment, chunk_start: float, chunk_seconds: float) -> Moment:
    """Returns `label` with the parts of its windows inside a chunk, relative to its start."""
    cropped_windows = (
        (max(start - chunk_start, 0.0), min(end - chunk_start, chunk_seconds))
        for start, end in label.windows
    )
    windows = tuple((start, end) for start, end in cropped_windows if start < end)
    return dataclasses.replace(label, windows=windows)
