"""Systematic offsets of an annotator's boundaries, such as windows that are all too wide or late.

One label's similarity curve may be mostly noise. The mean of all curves, each aligned with its own
window, shows which part of a window the event typically occupies. That part is the extent: a
(start, end) pair in which 0 is the window's start and 1 its end.

A boundary is biased if the mean curve stays below 0.5 of its peak for more than 0.12 window lengths
inside it, or above 0.8 of its peak for that far outside it, by a margin of two standard errors.
"""

import numpy as np
from jaxtyping import Bool, Float

Windows = Float[np.ndarray, "windows 2"]

# The positions at which the curves are averaged, where 0 is a window's start and 1 its end.
RELATIVE_POSITIONS = np.linspace(-1, 2, 61)
INSIDE_WINDOW_MASK = (RELATIVE_POSITIONS > 0) & (RELATIVE_POSITIONS < 1)
UNBIASED_EXTENT = (0.0, 1.0)
# With unbiased errors, the mean curve at a boundary lies between these fractions of its peak.
MIN_BOUNDARY_LEVEL = 0.5
MAX_BOUNDARY_LEVEL = 0.8
# Smaller offsets, in window lengths, are ignored. People's windows extend about this far beyond
# the visible event.
MIN_BIAS_FRACTION = 0.12
STANDARD_ERROR_MULTIPLIER = 2.0
# A boundary within this fraction of the video from either end counts as being at that end.
VIDEO_END_TOLERANCE = 1e-3


def estimate_boundary_bias(
    curves: Float[np.ndarray, "windows clips"], windows: Windows
) -> Float[np.ndarray, "2"]:
    """Returns the extent of the typical event, or `UNBIASED_EXTENT` if no bias is significant.

    Args:
        curves: Each window's similarity curve, with mean 0 where the event is absent.
        windows: As (start, end), in fractions of the video.
    """
    clip_count = curves.shape[1]
    times = windows[:, :1] + RELATIVE_POSITIONS * np.diff(windows)
    clip_indices = (times * clip_count).astype(int).clip(0, clip_count - 1)
    is_outside_video = (times < 0) | (times >= 1)
    aligned = np.ma.array(np.take_along_axis(curves, clip_indices, 1), mask=is_outside_video)
    mean = aligned.mean(axis=0)
    margin = STANDARD_ERROR_MULTIPLIER * aligned.std(axis=0) / np.sqrt(aligned.count(axis=0))
    peak_index = np.where(INSIDE_WINDOW_MASK, mean.filled(0), -np.inf).argmax()
    peak = mean[peak_index]
    is_peak_significant = peak > 2 * margin[peak_index]
    if not is_peak_significant:
        return np.array(UNBIASED_EXTENT)

    # Each boundary moves as little as is needed to lie between the widest and narrowest estimates.
    may_be_event = (mean + margin >= MIN_BOUNDARY_LEVEL * peak).filled(True)
    must_be_event = (mean - margin >= MAX_BOUNDARY_LEVEL * peak).filled(False)
    widest = _find_extent(may_be_event, peak_index)
    narrowest = _find_extent(must_be_event, peak_index)
    extent = np.clip(UNBIASED_EXTENT, [widest[0], narrowest[1]], [narrowest[0], widest[1]])
    return np.where(abs(extent - UNBIASED_EXTENT) > MIN_BIAS_FRACTION, extent, UNBIASED_EXTENT)


def correct_boundary_bias(windows: Windows, extent: Float[np.ndarray, "2"]) -> Windows:
    """Returns the part of each window that `extent` describes.

    A boundary at an end of the video does not move, since the video may have truncated the window.
    A window that would become empty is not changed.

    Args:
        windows: As (start, end), in fractions of the video.
        extent: The result of `estimate_boundary_bias`.
    """
    is_movable = (windows > VIDEO_END_TOLERANCE) & (windows < 1 - VIDEO_END_TOLERANCE)
    corrected = windows + is_movable * np.diff(windows) * (extent - UNBIASED_EXTENT)
    corrected = corrected.clip(0, 1).astype(windows.dtype)
    return np.where(np.diff(corrected) > 0, corrected, windows)


def _find_extent(
    is_event: Bool[np.ndarray, " positions"], peak_index: np.intp
) -> Float[np.ndarray, "2"]:
    """Returns the first and last position of the event. It may have gaps inside the window."""
    inside_indices = np.append(np.flatnonzero(is_event & INSIDE_WINDOW_MASK), peak_index)
    is_event = is_event.copy()
    is_event[inside_indices.min() : inside_indices.max() + 1] = True
    run_ids = np.cumsum(~is_event)
    run_indices = np.flatnonzero((run_ids == run_ids[peak_index]) & is_event)
    return RELATIVE_POSITIONS[run_indices[[0, -1]]]
