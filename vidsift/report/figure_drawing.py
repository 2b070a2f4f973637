"""Draws a qualitative figure: each label's text and frames, above one line for each track.

All lengths are in points, and y increases downward from the top of the figure.
"""

import itertools
import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from PIL import Image

from core_jax.schema import WindowSeconds
from vidsift.line_plots import MATPLOTLIB_RC_PARAMS, PlotFormat, encode_figure
from vidsift.report.charts import ReportExample, TimelineTrack

FIGURE_CREATOR = "vidsift figure"  # In a file's metadata, it marks a file that may be overwritten.
# Gray for the ground truth. The runs have the color-blind safe palette of Okabe and Ito.
TRUTH_COLOR = "#555555"
RUN_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
BACKGROUND_COLOR = "#f2f2f2"
FILL_ALPHA = 0.4  # Light enough for black text.

POINTS_PER_INCH = 72
FONT_SIZE = 7
LINE_HEIGHT = 9
CURVE_HEIGHT = 18
MARGIN = 1  # At the left and the right, for glyphs that extend beyond their advance width.
GAP = 2
COLUMN_GAP = 4
EXAMPLE_GAP = 7
MIN_TICK_SPACING = 30
MAX_NAME_WIDTH_FRACTION = 0.28


def render_figure(
    examples: Sequence[ReportExample],
    strips: Sequence[Image.Image | None],
    width_inches: float,
    file_format: PlotFormat,
) -> bytes:
    """Returns the bytes of a figure with `examples` from top to bottom.

    Args:
        examples: The labels. Each has the ground truth as its first track, and one tag a track.
        strips: The frames of each example's time range, or None if its video is unavailable.
        width_inches: The figure's width.
        file_format: "svg" or "pdf".
    """
    with matplotlib.rc_context(MATPLOTLIB_RC_PARAMS | {"font.size": FONT_SIZE}):
        canvas = _FigureCanvas(examples, width_inches * POINTS_PER_INCH)
        for example, strip in zip(examples, strips):
            canvas.draw_example(example, strip)
        return encode_figure(canvas.crop_figure(), file_format, FIGURE_CREATOR)


class _FigureCanvas:
    """A figure with three columns: the tracks' names, their timelines or answers, and their tags.

    Args:
        examples: All examples to be drawn, which determine the widths of the columns.
        width: The figure's width.
    """

    def __init__(self, examples: Sequence[ReportExample], width: float) -> None:
        self.figure = Figure()
        self.axes = self.figure.add_axes((0, 0, 1, 1))
        self.axes.set_axis_off()
        self.width = width - 2 * MARGIN
        self.top = 0.0  # The y of the next line.
        self.max_name_width = MAX_NAME_WIDTH_FRACTION * width
        name_width = max(
            _measure_text(line)
            for track in examples[0].tracks
            for line in _wrap_text(track.name, self.max_name_width)
        )
        tag_width = max(_measure_text(tag) for example in examples for tag, _ in example.tags)
        self.left = name_width + COLUMN_GAP
        self.right = self.width - tag_width - COLUMN_GAP

    def draw_example(self, example: ReportExample, strip: Image.Image | None) -> None:
        """Draws `example` below the earlier ones, with `strip` aligned to its timeline."""
        self.top += self._draw_paragraph(example.text, 0, self.width, style="italic") + GAP
        if strip:
            height = (self.right - self.left) * strip.height / strip.width
            extent = (self.left, self.right, self.top + height, self.top)
            self.axes.imshow(strip, extent=extent, aspect="auto", interpolation="none")
            self.top += height + GAP
        time_range = example.time_range or (0.0, example.duration_seconds)
        colors = itertools.chain([TRUTH_COLOR], itertools.cycle(RUN_COLORS))
        for track, (tag, _), color in zip(example.tracks, example.tags, colors):
            self._draw_track(track, tag, color, time_range)
        if any(track.timeline_windows or track.intensities for track in example.tracks):
            self._draw_time_axis(time_range)
        self.top += EXAMPLE_GAP

    def crop_figure(self) -> Figure:
        """Returns the figure, with the height of what has been drawn."""
        height = self.top - EXAMPLE_GAP
        self.axes.set(xlim=(-MARGIN, self.width + MARGIN), ylim=(height, 0))
        width = self.width + 2 * MARGIN
        self.figure.set_size_inches(width / POINTS_PER_INCH, height / POINTS_PER_INCH)
        return self.figure

    def _draw_track(
        self, track: TimelineTrack, tag: str, color: str, time_range: WindowSeconds
    ) -> None:
        """Draws the name and `tag` of `track`, beside its answer, its windows and its curve."""
        name_bottom = self.top + self._draw_paragraph(track.name, 0, self.max_name_width)
        self._draw_text(tag, self.width, self.top, ha="right")
        if track.text:
            self.top += self._draw_paragraph(track.text, self.left, self.right - self.left)
        if track.timeline_windows:
            # The text of an answer includes the times of its evidence.
            self._draw_windows(track.timeline_windows, color, time_range, not track.text)
        if track.intensities:
            self._draw_curve(track.intensities, color)
        self.top = max(self.top, name_bottom) + GAP

    def _draw_windows(
        self,
        windows: Sequence[WindowSeconds],
        color: str,
        time_range: WindowSeconds,
        show_times: bool,
    ) -> None:
        """Draws a bar for each window. Its times are inside it if they fit, or else beside it."""
        height = LINE_HEIGHT if show_times else LINE_HEIGHT / 2
        self._draw_background(height)
        for start, end in windows:
            left, right = self._convert_to_x([start, end], time_range)
            bar = Rectangle((left, self.top), right - left, height, edgecolor=color, linewidth=0.5)
            bar.set_facecolor(to_rgba(color, FILL_ALPHA))
            self.axes.add_patch(bar)
            if not show_times:
                continue
            times = f"{start:.1f}–{end:.1f} s"
            if _measure_text(times) + GAP < right - left:
                self._draw_text(times, (left + right) / 2, self.top, ha="center")
            elif len(windows) > 1:
                continue  # The text could cover another bar.
            elif self.right - right > left - self.left:
                self._draw_text(times, right + GAP, self.top)
            else:
                self._draw_text(times, left - GAP, self.top, ha="right")
        self.top += height

    def _draw_curve(self, intensities: Sequence[float], color: str) -> None:
        """Draws `intensities`, which range from 0 to 1, over equal segments of the timeline."""
        self._draw_background(CURVE_HEIGHT)
        self.top += CURVE_HEIGHT
        self.axes.stairs(
            self.top - (CURVE_HEIGHT - GAP) * np.array(intensities),
            np.linspace(self.left, self.right, len(intensities) + 1),
            baseline=self.top,
            fill=True,
            facecolor=to_rgba(color, FILL_ALPHA),
            edgecolor=color,
            linewidth=0.5,
        )

    def _draw_time_axis(self, time_range: WindowSeconds) -> None:
        start, end = time_range
        interval_count = max(int((self.right - self.left) / MIN_TICK_SPACING), 2)
        ticks = np.array(MaxNLocator(interval_count, steps=(1, 2, 5, 10)).tick_values(start, end))
        ticks = ticks[(start <= ticks) & (ticks <= end)]
        positions = self._convert_to_x(ticks.tolist(), time_range)
        self.axes.hlines(self.top, self.left, self.right, color="black", linewidth=0.5)
        self.axes.vlines(positions, self.top, self.top + GAP, color="black", linewidth=0.5)
        self.top += GAP
        for seconds, x in zip(ticks, positions):
            self._draw_text(f"{seconds:g}", x, self.top, ha="center")
        self._draw_text("Time (s)", 0, self.top)
        self.top += LINE_HEIGHT

    def _draw_background(self, height: float) -> None:
        width = self.right - self.left
        corner = (self.left, self.top)
        self.axes.add_patch(Rectangle(corner, width, height, facecolor=BACKGROUND_COLOR))

    def _draw_paragraph(self, text: str, left: float, width: float, **properties: str) -> float:
        """Draws `text` at the current y, wrapped to `width`. Returns its height."""
        lines = _wrap_text(text, width)
        for index, line in enumerate(lines):
            self._draw_text(line, left, self.top + index * LINE_HEIGHT, **properties)
        return len(lines) * LINE_HEIGHT

    def _draw_text(self, text: str, x: float, top: float, **properties: str) -> None:
        """Draws one line of `text` whose top is at the y `top`."""
        self.axes.text(x, top + FONT_SIZE, text, va="baseline").set(**properties)

    def _convert_to_x(self, seconds: Sequence[float], time_range: WindowSeconds) -> np.ndarray:
        """Returns the x of each time in `seconds`, clipped to the timeline."""
        return np.interp(seconds, time_range, (self.left, self.right))


def _measure_text(text: str) -> float:
    """Returns the width of `text` on one line."""
    width, _, _ = text_to_path.get_text_width_height_descent(
        _normalize_text(text), FontProperties(), ismath=False
    )
    return width


def _normalize_text(text: str) -> str:
    """Returns `text` on one line, without the control characters that XML forbids."""
    return " ".join("".join(char if char >= " " else " " for char in text).split())


def _wrap_text(text: str, max_width: float) -> list[str]:
    """Splits `text` into lines that are at most `max_width` wide, between words if possible."""
    text = _normalize_text(text)
    text_width = _measure_text(text)
    if text_width <= max_width:
        return [text]
    mean_character_count = int(len(text) * max_width / text_width)
    for character_count in range(mean_character_count + 1, 1, -1):
        lines = textwrap.wrap(text, character_count)
        if all(_measure_text(line) <= max_width for line in lines):
            return lines
    return list(text)
