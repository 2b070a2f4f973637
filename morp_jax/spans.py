"""Conversions between spans and frames, and the grid of candidate spans.

The coverage functions accept NumPy and JAX arrays. This module does not import JAX.
"""

from typing import Any

import numpy as np
from jaxtyping import Float, Int


def compute_span_coverage(spans: Any, frame_count: int) -> Any:
    """Returns the fraction of each frame that each span covers, with shape `[..., frame_count]`.

    Args:
        spans: An array of shape `[..., 2]`, in fractions of the video.
        frame_count: The number of equally long frames or clips in the video.
    """
    frame_indices = spans.__array_namespace__().arange(frame_count)
    starts = spans[..., 0, None] * frame_count - frame_indices
    ends = spans[..., 1, None] * frame_count - frame_indices
    return ends.clip(0, 1) - starts.clip(0, 1)


def compute_union_coverage(windows: Any, frame_count: int) -> Any:
    """Returns the fraction of each frame that a label's windows cover together, at most 1.

    Args:
        windows: An array of shape `[..., windows, 2]`, in fractions of the video.
        frame_count: The number of equally long frames or clips in the video.
    """
    return compute_span_coverage(windows, frame_count).sum(axis=-2).clip(0, 1)


def sum_over_spans(
    values: Float[np.ndarray, " frames"], spans: Int[np.ndarray, "spans 2"]
) -> Float[np.ndarray, " spans"]:
    """Returns the sum of `values[start:end]` for each (start, end) in `spans`, in float64."""
    prefix_sums = np.append(0, np.cumsum(values, dtype=float))
    return prefix_sums[spans[:, 1]] - prefix_sums[spans[:, 0]]


def build_span_grid(clip_count: int, max_dense_length: int) -> Int[np.ndarray, "spans 2"]:
    """Returns candidate spans as (start, end) in clips, sorted by start and then by end.

    Each doubling of the length beyond `max_dense_length` doubles the stride of the boundaries. The
    number of spans is therefore linear in `clip_count`, not quadratic.

    Args:
        clip_count: The number of clips in the video.
        max_dense_length: The length in clips up to which every span is included.
    """
    levels: list[np.ndarray] = []
    stride = 1
    while not levels or max_dense_length * stride // 2 < clip_count:
        # Lengths are in strides. A finer level already has those up to `max_dense_length // 2`.
        min_length = max_dense_length // 2 + 1 if levels else 1
        starts, lengths = np.meshgrid(
            np.arange(0, clip_count, stride), np.arange(min_length, max_dense_length + 1)
        )
        ends = starts + lengths * stride
        # The end of the video may truncate a span's last stride.
        is_valid = ends - stride < clip_count
        levels.append(np.stack([starts[is_valid], np.minimum(ends[is_valid], clip_count)], axis=1))
        stride *= 2
    spans = np.concatenate(levels)
    return spans[np.lexsort(spans.T[::-1])]
