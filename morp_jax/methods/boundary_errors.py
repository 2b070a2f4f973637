"""Statistical tests on held-out similarity curves that decide whether `sift` may move windows.

`sift` models an event as a step function in its curve. It moves windows under two conditions:

1. The labels disagree with the curves in a way that exact labels cannot. `measure_spillover` tests
   this, and so does `boundary_bias`.
2. The events do have the shape of a step. `measure_gradualness` tests this.

Curves are in standard deviations of their noise, with mean 0 where the event is absent. Windows are
in fractions of the video.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

StandardizedCurves = Float[np.ndarray, "labels clips"]
Windows = Float[np.ndarray, "labels 2"]

# Spillover is significant if it exceeds both of these.
MIN_SPILLOVER_Z_SCORE = 3.0
MIN_SPILLOVER_LEVEL = 0.02
# The gradualness of a step is 0. That of an event which fades linearly in and out is 0.08.
MAX_GRADUALNESS = 0.02
# The mean of x (1 - x) over a clip that an event covers by a uniformly distributed fraction x.
PARTIAL_CLIP_GRADUALNESS = 1 / 6
# The number of equal parts of a window in which the event's level is estimated.
LEVEL_BIN_COUNT = 5
# A margin is empty below this fraction of the event's level. The outer quarters of a linear fade
# have 0.25.
MAX_EMPTY_MARGIN_LEVEL = 0.1


class Spillover(NamedTuple):
    """How much of the event continues past the labeled boundaries.

    Attributes:
        relative_level: The curves' mean excess next to a boundary, as a fraction of the event's
            level.
        z_score: The mean excess in units of its standard error.
    """

    relative_level: float
    z_score: float

    @property
    def boundary_accuracy(self) -> float:
        """1 for exact boundaries, and 0 if the event continues past half of them."""
        return float(np.clip(1 - 2 * self.relative_level, 0, 1))

    @property
    def is_significant(self) -> bool:
        """Whether the spillover shows that the boundaries have errors."""
        return self.relative_level > MIN_SPILLOVER_LEVEL and self.z_score > MIN_SPILLOVER_Z_SCORE


def measure_spillover(
    curves: StandardizedCurves, windows: Windows, is_outside: Bool[np.ndarray, "labels clips"]
) -> Spillover:
    """Returns the curves' excess just outside the boundaries, over the other unlabeled clips.

    Just outside an exact boundary there is only background, whatever the event's shape. The
    statistic is the minimum of two adjacent clips, so that a single blurred clip has no effect. A
    second occurrence of the event does not count either.

    Args:
        curves: Each label's similarity curve.
        windows: One window of each label.
        is_outside: True for the clips that overlap none of the label's windows.
    """
    pair_levels = np.minimum(curves[:, :-1], curves[:, 1:])
    is_outside_pair = is_outside[:, :-1] & is_outside[:, 1:]
    boundaries = (windows * curves.shape[1]).round(3)
    pair_indices = np.arange(pair_levels.shape[1])
    is_adjacent = pair_indices == np.floor(boundaries[:, :1]) - 2
    is_adjacent |= pair_indices == np.ceil(boundaries[:, 1:])
    adjacent = np.ma.array(pair_levels, mask=~(is_outside_pair & is_adjacent)).mean(axis=1)
    background = np.ma.array(pair_levels, mask=~(is_outside_pair & ~is_adjacent)).mean(axis=1)
    excess = (adjacent - background).compressed()
    event_level = _estimate_event_level(curves, windows)
    if len(excess) < 2 or event_level <= 0 or excess.std() == 0:
        return Spillover(0.0, 0.0)
    z_score = excess.mean() / excess.std() * np.sqrt(len(excess))
    return Spillover(excess.mean() / event_level, z_score)


def measure_gradualness(
    curves: StandardizedCurves, windows: Windows, original_windows: Windows
) -> float:
    """Returns how much of a window's length the curves spend between background and full level.

    With x the curve divided by the event's level, x (1 - x) is 0 at both levels and positive
    between them. It is summed around each boundary, corrected for noise, and divided by the mean
    window length in clips. The result is the larger of the values for the start and for the end.

    Args:
        curves: Each label's similarity curve.
        windows: One window of each label, fitted to its curve as a step function.
        original_windows: The same windows as labeled. Their clips are always included in the sums.
    """
    event_level = _estimate_event_level(curves, windows)
    if event_level <= 0:
        return np.inf
    positions = _compute_relative_positions(curves, windows)
    is_near = (abs(positions - 0.5) < 1) | _compute_inside_mask(curves, original_windows)
    # Noise of variance 1 lowers the expectation of curve * (event_level - curve) by 1.
    intermediate = is_near * (curves * (event_level - curves) + 1) / event_level**2
    start_sum = intermediate.sum(axis=1, where=positions < 0.5).mean()
    end_sum = intermediate.sum(axis=1, where=positions >= 0.5).mean()
    mean_window_clips = np.diff(windows).mean() * curves.shape[1]
    return float((max(start_sum, end_sum) - PARTIAL_CLIP_GRADUALNESS) / mean_window_clips)


def has_empty_margins(
    curves: StandardizedCurves, windows: Windows, original_windows: Windows
) -> bool:
    """Returns whether the parts that were removed from the windows show nothing of the event.

    With weak curves, this can be measured more precisely than the event's shape. The result is
    False if at most a quarter of the labeled clips were removed.

    Args:
        curves: Each label's similarity curve.
        windows: One window of each label, after the removal.
        original_windows: The same windows as labeled.
    """
    is_labeled = _compute_inside_mask(curves, original_windows)
    is_margin = is_labeled & (abs(_compute_relative_positions(curves, windows) - 0.5) > 0.5)
    if 4 * is_margin.sum() <= is_labeled.sum():
        return False
    event_level = _estimate_event_level(curves, windows)
    return bool(curves[is_margin].mean() < MAX_EMPTY_MARGIN_LEVEL * event_level)


def _estimate_event_level(curves: StandardizedCurves, windows: Windows) -> float:
    """Returns the curves' highest mean in any of `LEVEL_BIN_COUNT` equal parts of a window."""
    bin_indices = np.floor(_compute_relative_positions(curves, windows) * LEVEL_BIN_COUNT)
    bins = (curves[bin_indices == index] for index in range(LEVEL_BIN_COUNT))
    return max((float(values.mean()) for values in bins if values.size), default=0.0)


def _compute_inside_mask(
    curves: StandardizedCurves, windows: Windows
) -> Bool[np.ndarray, "labels clips"]:
    """Returns True for the clips whose center lies inside their label's window."""
    return abs(_compute_relative_positions(curves, windows) - 0.5) < 0.5


def _compute_relative_positions(
    curves: StandardizedCurves, windows: Windows
) -> Float[np.ndarray, "labels clips"]:
    """Returns each clip's center, where 0 is the start of its label's window and 1 the end."""
    centers = (np.arange(curves.shape[1]) + 0.5) / curves.shape[1]
    return (centers - windows[:, :1]) / np.diff(windows)
