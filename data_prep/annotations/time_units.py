"""Detects times that are not in seconds, such as fractions, percentages or frame numbers.

Such a file parses without error and gives meaningless results. The heuristics here are vidsift's
own. Each `diagnose_*` function returns a description of the problem, or None if it finds none.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from core_jax.schema import Label, WindowSeconds
from core_jax.temporal_iou import compute_iou
from data_prep.annotations.windows import get_label_windows

MIN_UNIT_CHECK_SAMPLE_SIZE = 3  # Fewer windows are too little evidence of their unit.
# For n labels, another unit must multiply the error by less than 0.8 * exp(-this constant / n).
ERROR_RATIO_SAMPLE_SIZE = 3
# An end is late if it exceeds LATE_END_FACTOR * duration + LATE_END_MARGIN_SECONDS.
LATE_END_FACTOR = 1.1
LATE_END_MARGIN_SECONDS = 2
MAX_FRACTION = 1.0 + 1e-3
MAX_PERCENT = 100.0 + 0.1
FRACTION_UNIT_MESSAGE = "every window ends by 1, so the times look like fractions of the video"


def diagnose_fraction_unit(labels: Sequence[Label], durations: Sequence[float]) -> str | None:
    """Returns why the times of `labels` look like fractions of their videos, or None.

    Args:
        labels: The labels of one file.
        durations: The known video durations, in seconds and in any order.
    """
    times = [time for label in labels for window in get_label_windows(label) for time in window]
    if len(times) < 2 * MIN_UNIT_CHECK_SAMPLE_SIZE or max(times) > MAX_FRACTION:
        return None
    has_only_short_videos = bool(durations) and max(durations) <= 2 * MAX_FRACTION
    if has_only_short_videos or all(time in (0, 1) for time in times):
        return None
    return FRACTION_UNIT_MESSAGE


def diagnose_percent_unit(ends_and_durations: Sequence[tuple[float, float]]) -> str | None:
    """Returns why the labels' times look like percentages of their videos, or None.

    Args:
        ends_and_durations: For each label, its latest end time and its video's duration.
    """
    if len(ends_and_durations) < MIN_UNIT_CHECK_SAMPLE_SIZE:
        return None
    ends, durations = np.transpose(ends_and_durations)
    if ends.max() > MAX_PERCENT:
        return None
    # In videos shorter than 100 s, percentages overshoot the end.
    late_count = int(np.sum(_mask_late_ends(ends, durations)))
    if late_count >= max(MIN_UNIT_CHECK_SAMPLE_SIZE, len(ends) / 10):
        return (
            f"every window ends by 100, and {late_count:,} of {len(ends):,} end well after their "
            "video, so the times look like percent"
        )
    # In longer videos, percentages approach 100 and never exceed it.
    if len(ends) >= 20 and ends.max() >= 90 and np.median(durations) >= 125:
        return (
            f"every window ends by 100, in videos of {np.median(durations):.0f} s (median), so "
            "the times look like percent"
        )
    return None


def diagnose_prediction_unit(
    predicted_windows: Sequence[Sequence[Sequence[float]]],
    true_windows: Sequence[Sequence[WindowSeconds]],
    durations: Sequence[float | None],
) -> str | None:
    """Returns why predicted windows do not look like `[start, end, score]` in seconds, or None.

    Args:
        predicted_windows: For each label, at least one window with its score, best first.
        true_windows: For each label, at least one true window.
        durations: For each label, its video's duration in seconds, or None if that is unknown.
    """
    if not predicted_windows:
        return None
    comparison = _WindowComparison(predicted_windows, true_windows, durations)
    if 0 < comparison.max_predicted_end <= MAX_FRACTION < np.median(comparison.true_ends):
        return FRACTION_UNIT_MESSAGE
    if problem := _diagnose_percent_predictions(comparison):
        return problem
    if len(predicted_windows) < MIN_UNIT_CHECK_SAMPLE_SIZE:
        return None

    starts, ends = comparison.top_windows.T
    if np.mean(starts > ends) > 0.5:
        return "most windows end before they start"
    if all(0 < start <= 1 and end < score for (start, end, score), *_ in predicted_windows):
        return "the windows look like [score, start, end]"
    # An unknown duration is bounded by a multiple of the latest true end. The fewer the labels,
    # the further that end may be from the end of a video.
    max_duration = (2 + 20 / len(starts)) * comparison.true_ends.max()
    video_ends = np.where(np.isfinite(comparison.durations), comparison.durations, max_duration)
    if np.mean(starts > video_ends) > 0.5:
        return "most windows start after their video ends, as times in frames or milliseconds do"
    if _are_multiples_of_truth(comparison):
        return "the windows are multiples of the true ones, as times in percent or frames are"
    return None


class _WindowComparison:
    """Each label's best predicted window, and its true windows, as arrays."""

    def __init__(
        self,
        predicted_windows: Sequence[Sequence[Sequence[float]]],
        true_windows: Sequence[Sequence[WindowSeconds]],
        durations: Sequence[float | None],
    ) -> None:
        self.max_predicted_end = max(
            window[1] for windows in predicted_windows for window in windows
        )
        # These have one row for each label. An unknown duration is NaN.
        self.top_windows = np.array([windows[0][:2] for windows in predicted_windows], float)
        self.true_ends = np.array([max(end for _, end in windows) for windows in true_windows])
        self.durations = np.array([duration or np.nan for duration in durations], float)
        # These have one row for each true window.
        self.true_windows = np.array(
            [window for windows in true_windows for window in windows], float
        )
        window_counts = [len(windows) for windows in true_windows]
        self.label_indices = np.repeat(np.arange(len(true_windows)), window_counts)

    def compute_error(
        self,
        label_mask: Bool[np.ndarray, " labels"],
        scales: Float[np.ndarray, " true_windows"] | None = None,
    ) -> float:
        """Returns 1 - mIoU over `label_mask`, after multiplying the predictions by `scales`."""
        windows = self.top_windows[self.label_indices]
        if scales is not None:
            windows = windows * scales[:, None]
        best_iou = np.zeros(len(self.top_windows))
        np.fmax.at(best_iou, self.label_indices, compute_iou(windows, self.true_windows))
        return 1 - float(best_iou[label_mask].mean())


def _diagnose_percent_predictions(comparison: _WindowComparison) -> str | None:
    """Tests whether the error is much lower if either file's times are read as percentages."""
    ends = comparison.top_windows[:, 1]
    durations = comparison.durations
    # A window that ends where its video does is in seconds, whatever else it matches.
    is_testable = np.isfinite(durations) & ~np.isclose(ends, durations, rtol=0.01)
    sample_size = int(is_testable.sum())
    if not sample_size:
        return None

    # The fewer the labels, the more another unit can reduce the error by coincidence. If the ends
    # vary and a third of them are late, that is evidence in itself, and any reduction suffices.
    is_late = _mask_late_ends(ends[is_testable], durations[is_testable])
    if is_late.mean() >= 1 / 3 and np.ptp(ends) > 0:
        max_error_ratio = 1.0
    else:
        max_error_ratio = 0.8 * np.exp(-ERROR_RATIO_SAMPLE_SIZE / sample_size)
    max_error = max_error_ratio * comparison.compute_error(is_testable) - 1e-6

    seconds_per_percent = durations[comparison.label_indices] / 100
    if (
        comparison.max_predicted_end <= MAX_PERCENT
        and comparison.compute_error(is_testable, seconds_per_percent) < max_error
    ):
        return "the windows match the truth better as percent of the video than as seconds"
    if (
        sample_size >= MIN_UNIT_CHECK_SAMPLE_SIZE
        and comparison.true_ends.max() <= MAX_PERCENT
        and comparison.compute_error(is_testable, 1 / seconds_per_percent) < max_error / 4
    ):
        return "the windows match far better if the truth's times are percent of the video"
    return None


def _are_multiples_of_truth(comparison: _WindowComparison) -> bool:
    """Returns whether scaling each window to end with a true one makes their starts equal too.

    This detects any unit, and needs no durations.
    """
    starts, ends = comparison.top_windows.T
    is_testable = (starts > 0) & (ends > starts)
    if is_testable.sum() < MIN_UNIT_CHECK_SAMPLE_SIZE:
        return False
    scales = comparison.true_windows[:, 1] / np.maximum(ends[comparison.label_indices], 1e-9)
    max_error = min(0.02, comparison.compute_error(is_testable) / 20)
    return comparison.compute_error(is_testable, scales) < max_error


def _mask_late_ends(ends: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """Returns which of `ends` are well after the end of their video."""
    return ends > LATE_END_FACTOR * durations + LATE_END_MARGIN_SECONDS
