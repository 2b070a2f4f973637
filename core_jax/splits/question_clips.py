"""Restricts each question to its clip (`Pair.clip`), the only part of the video for the model."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.schema import Pair, WindowSeconds
from core_jax.splits.chunks import ChunkedSplit


def crop_to_clips(split: Split) -> Split:
    """Returns `split` with each question's video cropped to its clip, if any question has one."""
    if not any(isinstance(label, Pair) and label.clip for label in split.labels):
        return split
    row_ranges = []
    for label, video_index in zip(split.labels, split.video_index):
        row_count = int(split.row_counts[video_index])
        row_range = compute_clip_rows(label, row_count, split.duration_seconds[video_index])
        row_ranges.append(np.array([row_range]))
    return crop_split(split, row_ranges)


def validate_clip(clip: WindowSeconds, duration: float) -> WindowSeconds:
    """Returns `clip`, truncated at the video's `duration` in seconds.

    Raises:
        UserError: If `duration` is 0, which means unknown, or `clip` covers none of the video.
    """
    start, end = clip
    description = f"the clip from {start:g} to {end:g} s"
    if not duration:
        raise UserError(f"{description} needs the video's duration: give --duration")
    if not 0 <= start < min(end, duration):
        raise UserError(f"{description} is not an interval of the video's {duration:g} s")
    return start, min(end, duration)


def compute_clip_rows(label: Pair, row_count: int, duration: float) -> tuple[int, int]:
    """Returns the (start, stop) of the rows centered in `label.clip`, or of the nearest row.

    Args:
        label: The question. Without a clip, it gets all rows.
        row_count: The number of feature rows of its video.
        duration: The duration of its video in seconds.
    """
    if label.clip is None:
        return 0, row_count
    edges = np.array(validate_clip(label.clip, duration)) / duration * row_count
    start_row, stop_row = np.ceil(edges - 0.5).astype(int).tolist()
    if start_row == stop_row:
        start_row = int(edges.mean())
        stop_row = start_row + 1
    return start_row, stop_row


def crop_split(split: Split, row_ranges: Sequence[Int[np.ndarray, "chunks 2"]]) -> Split:
    """Returns `ChunkedSplit.from_row_ranges(split, row_ranges)`, unless it would change nothing.

    If every label has one range, which is its whole video, the result is `split` itself.
    """
    ranges = np.concatenate(row_ranges)
    if np.array_equal(ranges[:, 1] - ranges[:, 0], split.row_counts[split.video_index]):
        return split
    return ChunkedSplit.from_row_ranges(split, row_ranges)
