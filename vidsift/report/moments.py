"""The task view for moment retrieval: converts its labels and predictions to chart data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from core_jax.schema import Moment
from core_jax.temporal_iou import compute_iou
from morp_jax.highlights.ratings import is_rated
from morp_jax.metrics import get_predicted_windows
from vidsift.report import charts, highlights
from vidsift.report.charts import BarCharts, Histogram, TimelineTrack
from vidsift.runs.audit_reader import AuditRow

# A window counts as corrected if its IoU with the annotated window is below this.
CORRECTION_IOU_THRESHOLD = 0.9


def build_ground_truth_track(label: Moment, name: str = "moment") -> TimelineTrack:
    """Returns a track called `name` with the windows of `label`, and its ratings if it has any."""
    intensities = highlights.build_ground_truth_track(label).intensities if is_rated(label) else ()
    return TimelineTrack(name, "truth", label.windows, intensities=intensities)


def build_prediction_track(prediction: Any, score: float) -> tuple[TimelineTrack, str]:
    """Returns a track with the top predicted window and any saliency, and a tag with its IoU.

    Args:
        prediction: One label's prediction, as `read_predictions` returns it.
        score: That label's score on the primary metric, in percent.
    """
    top_windows = [(start, end) for start, end, *_ in get_predicted_windows(prediction)[:1]]
    saliency_track, _ = highlights.build_prediction_track(prediction, score)
    return saliency_track._replace(windows=top_windows), f"IoU {score / 100:.2f}"


def compute_score_breakdowns(
    labels: Sequence[Moment], scores: np.ndarray
) -> tuple[BarCharts, Histogram | None]:
    """Returns the mean score by moment length, and a histogram of the IoUs.

    Args:
        labels: The scored labels, including those that `prepare` rejected.
        scores: Each label's score on the primary metric, in percent.
    """
    # A rejected label may have no windows.
    indices = [index for index, label in enumerate(labels) if label.windows]
    bars = charts.build_mean_bars_by_length([labels[index] for index in indices], scores[indices])
    return {"moment length": bars}, charts.build_histogram(scores / 100)


def format_label_statistics(labels: Sequence[Moment]) -> dict[str, str]:
    """Returns the mean moment length of `labels`, under its heading in the table of splits."""
    return {"Mean moment length": f"{charts.compute_moment_lengths(labels).mean():.1f} s"}


def compute_label_distributions(
    labels: Sequence[Moment], tokenized_texts: list[list[str]], duration_seconds: np.ndarray
) -> tuple[BarCharts, dict[str, np.ndarray]]:
    """Returns the task's charts for a dataset's report.

    Args:
        labels: The labels of one split.
        tokenized_texts: The words of each label's text.
        duration_seconds: The duration of each label's video.

    Returns:
        The bar charts, and the values for each histogram, both by title.
    """
    lengths = charts.compute_moment_lengths(labels)
    centers = np.array([sum(label.windows[0]) / 2 for label in labels])
    query_bars = charts.build_frequency_bars(" ".join(words) for words in tokenized_texts)
    distributions = {
        "Moment length (s)": lengths,
        "Moment length (% of the video)": 100 * lengths / duration_seconds,
        "Moment center (% of the video)": 100 * centers / duration_seconds,
    }
    return {"Most frequent queries": query_bars}, distributions


def build_audit_tracks(
    row: AuditRow, is_removed: bool, original_label: Moment | None
) -> list[TimelineTrack]:
    """Returns tracks that show a training label before and after the method.

    Args:
        row: The label's row in the audit.
        is_removed: Whether the method removed the label.
        original_label: The label before synthetic noise was injected, if any was.
    """
    if row.window is None:  # The label has only saliency ratings.
        return []
    tracks = [TimelineTrack("before", "given", [row.window])]
    if is_removed or row.new_window is None:
        tracks.append(TimelineTrack("after", "gone", text=row.action))
    else:
        tracks.append(TimelineTrack("after", "model", [row.new_window]))
    if original_label is None:
        return tracks
    if original_label.text != row.text:  # The noise replaced the query, so show the original one.
        return [*tracks, TimelineTrack("original", "truth", text=original_label.text)]
    return [*tracks, build_ground_truth_track(original_label, "original")]


def is_corrected(row: AuditRow) -> bool:
    """Returns whether the method moved the window of `row` by a visible amount."""
    if row.window is None or row.new_window is None:
        return False
    iou = compute_iou(np.array(row.window), np.array(row.new_window))
    return bool(iou < CORRECTION_IOU_THRESHOLD)
