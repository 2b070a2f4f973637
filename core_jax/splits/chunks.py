"""Cuts long videos into overlapping row ranges, called chunks. A model treats a chunk as a video.

This is vidsift's own method for videos that are too long for a model's fixed number of clips.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from core_jax.dataset import Split
from core_jax.splits.subsets import filter_split, select_text_features

MAX_EVENTS_PER_CHUNK = 12  # A chunk lasts at most this many median events.
MAX_UNCHUNKED_RATIO = 1.5  # A video of up to this many chunk lengths is not chunked.
DURATION_OUTLIER_RATIO = 4  # A duration above this multiple of the 90th percentile is an outlier.
MIN_CHUNK_ROWS = 4
MAX_CHUNKS_PER_PARTITION = 2**16  # The number of (label, chunk) pairs that are predicted at once.
CACHED_VIDEO_COUNT = 4  # The cache lets all chunks of a video share one read.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChunkedSplit(Split):
    """A split whose videos are chunks, with a copy of a label for each chunk that it is run on.

    Attributes:
        source_split: The split of whole videos.
        source_label_indices: The index of each label in `source_split`, in ascending order.
        start_seconds: The offset of each chunk in its video.
        row_ranges: The (start, stop) feature rows of each chunk in its video.
    """

    source_split: Split
    source_label_indices: Int[np.ndarray, " labels"]
    start_seconds: Float[np.ndarray, " videos"]
    row_ranges: Int[np.ndarray, "videos 2"]

    @property
    def origin(self) -> tuple[Split, Int[np.ndarray, " labels"]]:
        """The split of whole videos, and each label's index in it."""
        return self.source_split, self.source_label_indices

    def compute_label_bounds(self) -> Float[np.ndarray, "labels 2"]:
        """Returns the (start, end) seconds of each label's chunk in its video."""
        return super().compute_label_bounds() + self.start_seconds[self.video_index, None]

    @classmethod
    def from_row_ranges(
        cls, split: Split, row_ranges: Sequence[Int[np.ndarray, "chunks 2"]], **fields: Any
    ) -> Self:
        """Returns a split of chunks. Labels with the same video and range share a chunk.

        Args:
            split: The split of whole videos.
            row_ranges: For each label, the (start, stop) feature rows of each of its chunks.
            **fields: The additional fields of a subclass.
        """
        label_indices = np.repeat(np.arange(len(row_ranges)), list(map(len, row_ranges)))
        chunks = np.column_stack([split.video_index[label_indices], np.concatenate(row_ranges)])
        chunks, chunk_indices = np.unique(chunks, axis=0, return_inverse=True)
        video_indices, start_rows, stop_rows = chunks.T
        bound_fractions = chunks[:, 1:] / split.row_counts[video_indices, None]
        bound_seconds = bound_fractions * split.duration_seconds[video_indices, None]
        read_video = functools.lru_cache(CACHED_VIDEO_COUNT)(split.frames)

        def read_chunk(index: int) -> np.ndarray:
            return read_video(video_indices[index])[start_rows[index] : stop_rows[index]]

        chunk_split = dataclasses.replace(
            select_text_features(split, label_indices),
            video_ids=[split.video_ids[index] for index in video_indices],
            duration_seconds=bound_seconds[:, 1] - bound_seconds[:, 0],
            row_counts=(stop_rows - start_rows).astype(np.int32),
            labels=[split.labels[index] for index in label_indices],
            video_index=chunk_indices.astype(np.int32),
            frames=read_chunk,
        )
        return cls(
            **{field.name: getattr(chunk_split, field.name) for field in dataclasses.fields(Split)},
            source_split=split,
            source_label_indices=label_indices,
            start_seconds=bound_seconds[:, 0],
            row_ranges=chunks[:, 1:],
            **fields,
        )


def partition_by_chunk_count(split: Split, chunk_counts: Int[np.ndarray, " labels"]) -> list[Split]:
    """Returns parts of consecutive labels, with about `MAX_CHUNKS_PER_PARTITION` chunks each.

    A long video has many labels and many chunks, so their pairs are quadratic in its length.
    Each label's first chunk is not counted, so a split of short videos is one part.

    Args:
        split: The split of whole videos.
        chunk_counts: The number of chunks that each label is run on.
    """
    part_indices = np.cumsum(chunk_counts - 1) // MAX_CHUNKS_PER_PARTITION
    if part_indices[0] == part_indices[-1]:
        return [split]
    return [filter_split(split, part_indices == index) for index in np.unique(part_indices)]


def compute_chunk_ranges(
    row_count: int, duration: float, chunk_seconds: float, max_unchunked_seconds: float
) -> Int[np.ndarray, "chunks 2"]:
    """Returns the (start, stop) rows of a video's chunks, which overlap by at least a half.

    Args:
        row_count: The number of feature rows of the video.
        duration: The duration of the video in seconds.
        chunk_seconds: The duration of a chunk. If it is 0, the whole video is the only chunk.
        max_unchunked_seconds: A video up to this duration is a single chunk too.
    """
    if not chunk_seconds or duration <= max_unchunked_seconds:
        return np.array([[0, row_count]])
    chunk_rows = max(MIN_CHUNK_ROWS, round(row_count * chunk_seconds / duration))
    if row_count <= MAX_UNCHUNKED_RATIO * chunk_rows:
        return np.array([[0, row_count]])
    chunk_count = math.ceil((row_count - chunk_rows) / (chunk_rows // 2)) + 1
    start_rows = np.linspace(0, row_count - chunk_rows, chunk_count).round().astype(int)
    return np.column_stack([start_rows, start_rows + chunk_rows])


def compute_duration_limits(durations: Float[np.ndarray, " labels"]) -> tuple[float, float]:
    """Returns the 90th percentile of `durations`, and the longest one that is not an outlier."""
    upper_decile = float(np.quantile(durations, 0.9, method="lower"))
    is_inlier = durations <= DURATION_OUTLIER_RATIO * upper_decile
    return upper_decile, float(durations.max(initial=0, where=is_inlier))


def fit_chunk_seconds(
    typical_duration: float, event_seconds: Float[np.ndarray, " events"]
) -> float:
    """Returns a chunk duration at which a model resolves the training events.

    It is min(`typical_duration`, 12 × the median event), and at least twice the events' 90th
    percentile, since an event of up to half a chunk lies entirely within one chunk.

    Args:
        typical_duration: The 90th percentile of the video durations, in seconds.
        event_seconds: The duration of each training event.
    """
    median, upper_decile = np.quantile(event_seconds, [0.5, 0.9]).tolist()
    return max(min(typical_duration, MAX_EVENTS_PER_CHUNK * median), 2 * upper_decile)
