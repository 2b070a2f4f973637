"""The task view for highlight detection, whose labels have clip ratings and no windows.

The functions have the signatures that `vidsift.report.moments` documents.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from core_jax.schema import Moment
from morp_jax.highlights.metrics import get_predicted_saliency
from morp_jax.highlights.ratings import get_clip_ratings
from vidsift.report import charts
from vidsift.report.charts import BarCharts, Histogram, TimelineTrack


def build_ground_truth_track(label: Moment, name: str = "saliency") -> TimelineTrack:
    """Returns a track called `name` with a heat map of the mean rating of each clip of `label`."""
    intensities = charts.compute_heatmap_intensities(get_clip_ratings(label).mean(axis=1))
    return TimelineTrack(name, "truth", intensities=intensities)


def build_prediction_track(prediction: Any, score: float) -> tuple[TimelineTrack, str]:
    """Returns a heat map of the saliency in `prediction`, and a tag with `score` as an AP."""
    intensities = charts.compute_heatmap_intensities(get_predicted_saliency(prediction))
    return TimelineTrack("predicted", "model", intensities=intensities), f"AP {score / 100:.2f}"


def compute_score_breakdowns(
    labels: Sequence[Moment], scores: np.ndarray
) -> tuple[BarCharts, Histogram | None]:
    """Returns the mean of `scores` in each domain of `labels`, and no histogram."""
    return {"domain": charts.build_mean_bars(_get_domains(labels), scores)}, None


def format_label_statistics(labels: Sequence[Moment]) -> dict[str, str]:
    """Returns the total number of rated clips in `labels`, under its column heading."""
    return {"Rated clips": f"{_count_rated_clips(labels).sum():,}"}


def compute_label_distributions(
    labels: Sequence[Moment], tokenized_texts: list[list[str]], duration_seconds: np.ndarray
) -> tuple[BarCharts, dict[str, np.ndarray]]:
    """Returns the domain frequencies of `labels`, and their clip counts and mean ratings."""
    bar_charts = {"Domains": charts.build_frequency_bars(_get_domains(labels))}
    distributions = {
        "Rated clips per video": _count_rated_clips(labels),
        "Mean rating per video": np.array([get_clip_ratings(label).mean() for label in labels]),
    }
    return bar_charts, distributions


def _count_rated_clips(labels: Sequence[Moment]) -> np.ndarray:
    return np.array([len(get_clip_ratings(label)) for label in labels])


def _get_domains(labels: Sequence[Moment]) -> list[str]:
    return [str(label.fields.get("domain", "none")) for label in labels]
