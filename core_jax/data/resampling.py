"""Resamples feature rows over time. Each row represents an equal interval of its video."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float


def resample_frames(
    frames: Float[np.ndarray, "frames width"], count: int
) -> Float[np.ndarray, "count width"]:
    """Returns the mean of `frames` over each of `count` equal intervals.

    A frame that crosses the edge of an interval is weighted by its overlap with it.
    """
    if len(frames) == count:
        return frames
    if len(frames) % count == 0:
        return frames.astype(np.float32).reshape(count, -1, frames.shape[1]).mean(axis=1)
    # Evaluate the integral of the piecewise-constant signal at the edges, and take differences.
    edges = np.arange(count + 1) * len(frames) / count
    frame_indices = np.minimum(edges.astype(int), len(frames) - 1)
    integral = np.cumsum(frames, axis=0, dtype=np.float64)[frame_indices]
    integral -= (frame_indices + 1 - edges)[:, None] * frames[frame_indices]
    return np.diff(integral, axis=0) * count / len(frames)


def concatenate_streams(streams: Sequence[np.ndarray]) -> Float[np.ndarray, "rows width"]:
    """Returns a video's `streams` concatenated by columns, at the highest of their rates."""
    if len(streams) == 1:
        return streams[0]
    row_count = max(map(len, streams))
    resampled = [resample_frames(stream, row_count) for stream in streams]
    return np.hstack(resampled, dtype=streams[0].dtype)
