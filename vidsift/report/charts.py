"""The data of the bar charts, histograms and example timelines that `charts.html` draws."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from core_jax.data.resampling import resample_frames
from core_jax.data.tokenizers import tokenize_words
from core_jax.schema import Moment, WindowSeconds

MAX_BARS = 12
MAX_HISTOGRAM_BINS = 24
MAX_HEATMAP_SEGMENTS = 100
LENGTH_BIN_EDGES_SECONDS = (2, 5, 10, 20, 40, 80, 160, 320)


class ChartBar(NamedTuple):
    """One bar: a group's `name`, its `percentage` or mean score, and its `label_count`."""

    name: str
    percentage: float
    label_count: int


class Histogram(NamedTuple):
    """A histogram with bins of equal width.

    Attributes:
        counts: The number of values in each bin.
        highlighted_counts: How many of each bin's values are drawn in a second color.
        minimum: The value at the left end of the axis.
        maximum: The value at the right end of the axis.
    """

    counts: list[int]
    highlighted_counts: list[int]
    minimum: float
    maximum: float


class TimelineTrack(NamedTuple):
    """One line of an example: windows on the video's timeline, a saliency heat map, or a text.

    Attributes:
        name: The caption, such as "predicted".
        style: The CSS class that sets the color: "truth" for the ground truth, "model" for a
            prediction or a correction, "given" for a training label, or "gone" for a removed one.
        windows: The (start, end) of each window, in seconds.
        text: A text, such as an answer, that is shown if there are no windows and no heat map.
        intensities: The heat map: an intensity from 0 to 1 for each equal segment of the video.
        evidence: The windows that support the answer in `text`. Only a figure draws them.
    """

    name: str
    style: str
    windows: Sequence[WindowSeconds] = ()
    text: str = ""
    intensities: Sequence[float] = ()
    evidence: Sequence[WindowSeconds] = ()

    @property
    def timeline_windows(self) -> Sequence[WindowSeconds]:
        """The windows or, for an answer, its evidence."""
        return self.windows or self.evidence


@dataclass
class ReportExample:
    """One label, as a report shows it.

    Attributes:
        video_id: The label's video.
        text: The query or the question.
        duration_seconds: The length of the timeline, or 0 if it is unknown.
        tracks: The lines under the thumbnails.
        tags: The text and CSS class of each tag.
        time_range: The part of the video that a figure shows, or None for all of it.
        thumbnail_uri: A data URI of a strip of frames, or "" if the video is unavailable.
    """

    video_id: str
    text: str
    duration_seconds: float
    tracks: list[TimelineTrack]
    tags: list[tuple[str, str]] = field(default_factory=list)
    time_range: WindowSeconds | None = None
    thumbnail_uri: str = ""


BarCharts = dict[str, list[ChartBar]]  # The bars of each chart, by its title.


def build_frequency_bars(names: Iterable[str]) -> list[ChartBar]:
    """Returns the relative frequency of each of the `MAX_BARS` most common `names`."""
    counts = Counter(names)
    return [
        ChartBar(name, 100 * count / counts.total(), count)
        for name, count in counts.most_common(MAX_BARS)
    ]


def build_mean_bars(group_names: Sequence[str], scores: np.ndarray) -> list[ChartBar]:
    """Returns the mean score in each of the `MAX_BARS` largest groups.

    Args:
        group_names: The group of each label.
        scores: The score of each label, in percent.
    """
    name_array = np.array(group_names, object)
    return [
        bar._replace(percentage=scores[name_array == bar.name].mean())
        for bar in build_frequency_bars(group_names)
    ]


def build_mean_bars_by_length(labels: Sequence[Moment], scores: np.ndarray) -> list[ChartBar]:
    """Returns the mean of `scores` in each bin of the moment length of `labels`, shortest first."""
    edges = LENGTH_BIN_EDGES_SECONDS
    bin_names = [
        f"under {edges[0]} s",
        *(f"{lower} to {upper} s" for lower, upper in itertools.pairwise(edges)),
        f"{edges[-1]} s or more",
    ]
    bin_indices = np.digitize(compute_moment_lengths(labels), edges)
    bars = []
    for bin_index in np.unique(bin_indices):
        bin_scores = scores[bin_indices == bin_index]
        bars.append(ChartBar(bin_names[bin_index], bin_scores.mean(), len(bin_scores)))
    return bars


def compute_moment_lengths(labels: Sequence[Moment]) -> np.ndarray:
    """Returns the mean length of the windows of each of `labels`, in seconds."""
    return np.array(
        [sum(end - start for start, end in label.windows) / len(label.windows) for label in labels]
    )


def compute_heatmap_intensities(clip_scores: ArrayLike) -> list[float]:
    """Returns `clip_scores` resampled to at most 100 segments, and rescaled to span 0 to 1."""
    scores = np.array(clip_scores, float)
    if not len(scores):
        return []
    scores = resample_frames(scores[:, None], min(len(scores), MAX_HEATMAP_SEGMENTS))[:, 0]
    return ((scores - scores.min()) / (np.ptp(scores) or 1)).round(2).tolist()


def get_leading_words(text: str, word_count: int) -> str:
    """Returns the first `word_count` tokens of `text`, joined by spaces."""
    return " ".join(tokenize_words(text)[:word_count])


def build_histogram(values: np.ndarray, highlight_mask: np.ndarray | None = None) -> Histogram:
    """Returns a histogram from the 1st to the 99th percentile, so that outliers do not stretch it.

    Args:
        values: The values, of shape `[n]`. Those outside that range are counted in the end bins.
        highlight_mask: Which values to draw in a second color, if any.
    """
    finite_values = values[np.isfinite(values)]
    minimum = maximum = 0
    if len(finite_values):
        minimum, maximum = np.quantile(finite_values, [0.01, 0.99], method="nearest")
    if values.dtype.kind == "i":
        # Every bin must cover the same number of integers, or the bars would alternate in height.
        bin_width = math.ceil((maximum - minimum + 1) / MAX_HISTOGRAM_BINS)
        edges = np.arange(minimum, maximum + bin_width + 1, bin_width) - 0.5
    else:
        bin_count = 1 if np.isclose(minimum, maximum, atol=0) else MAX_HISTOGRAM_BINS
        edges = np.linspace(minimum, maximum, bin_count + 1)
    clipped_values = np.clip(values, minimum, maximum)
    if highlight_mask is None:
        highlight_mask = np.zeros(len(values), bool)
    counts, _ = np.histogram(clipped_values, edges)
    highlighted_counts, _ = np.histogram(clipped_values[highlight_mask], edges)
    return Histogram(counts.tolist(), highlighted_counts.tolist(), float(minimum), float(maximum))


def select_evenly_spaced(indices: np.ndarray, max_count: int) -> list[int]:
    """Divides `indices` into up to `max_count` equal parts, and returns the middle of each."""
    count = min(max_count, len(indices))
    return [int(indices[(2 * part + 1) * len(indices) // (2 * count)]) for part in range(count)]


def to_inline_svg(svg: bytes) -> Markup:
    """Returns Matplotlib's `svg` without its XML prologue. Its text is already escaped."""
    text = svg.decode()
    return Markup(text[text.index("<svg") :])
