"""Renders line plots with Matplotlib, for a sweep's curves and a report's training curves."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

CurvePoint = tuple[float, float, float]  # x, y, and the standard deviation of y.
PlotFormat = Literal["svg", "pdf"]

LINE_COLORS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#64748b", "#ca8a04")
LINE_STYLES = ("-", "--", ":")
MAX_MARKER_COUNT = 12  # With more points, a curve has no markers and the ticks are automatic.
MAX_LEGEND_NAME_LENGTH = 40
MATPLOTLIB_RC_PARAMS: dict[Any, Any] = {
    "axes.edgecolor": "#cbd5e1",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#eef2f6",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3 fonts.
    "svg.fonttype": "none",
    "svg.hashsalt": "vidsift",  # Makes the SVG's element ids deterministic.
    "text.parse_math": False,  # A dollar sign in a curve's name does not start math mode.
    "text.usetex": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
# Metadata that is omitted, so that the same plot always gives the same file.
OMITTED_METADATA_KEYS = {"svg": ("Creator", "Date", "Format", "Type"), "pdf": ("CreationDate",)}


def render_line_plot(
    curves: Mapping[str, Sequence[CurvePoint]],
    x_label: str,
    y_label: str,
    log_x_axis: bool = False,
    file_format: PlotFormat = "svg",
) -> bytes:
    """Returns the bytes of a plot in which each curve has a band of one standard deviation.

    Args:
        curves: The points of each curve, in any order, by the curve's name in the legend.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        log_x_axis: Whether the x axis is logarithmic.
        file_format: "svg" or "pdf".
    """
    with matplotlib.rc_context(MATPLOTLIB_RC_PARAMS):
        figure = Figure(figsize=(5.2, 2.9), layout="constrained")
        axes = figure.subplots()
        lines = [_draw_curve(axes, points, index) for index, points in enumerate(curves.values())]
        axes.set(xlabel=x_label, ylabel=y_label, xscale="log" if log_x_axis else "linear")
        x_values = sorted({point[0] for points in curves.values() for point in points})
        _set_x_ticks(axes, x_values, log_x_axis)
        axes.legend(lines, [name[:MAX_LEGEND_NAME_LENGTH] for name in curves], fontsize=8)
        return encode_figure(figure, file_format)


def encode_figure(figure: Figure, file_format: PlotFormat, creator: str = "") -> bytes:
    """Returns `figure` as a reproducible file. Call it with `MATPLOTLIB_RC_PARAMS` in effect.

    Args:
        figure: The figure.
        file_format: "svg" or "pdf".
        creator: The program to name in the file's metadata, if any.
    """
    metadata: dict[str, str | None] = dict.fromkeys(OMITTED_METADATA_KEYS[file_format])
    if creator:
        metadata["Creator"] = creator
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, metadata=metadata)
    return buffer.getvalue()


def _draw_curve(axes: Axes, points: Sequence[CurvePoint], curve_index: int) -> Line2D:
    """Draws one curve. The line style changes each time that the colors are used up."""
    x, y, std = np.array(sorted(points), float).T
    style_index, color_index = divmod(curve_index, len(LINE_COLORS))
    color = LINE_COLORS[color_index]
    [line] = axes.plot(
        x,
        y,
        color=color,
        linestyle=LINE_STYLES[style_index % len(LINE_STYLES)],
        linewidth=1.6,
        marker="o" if len(x) <= MAX_MARKER_COUNT else "",
        markersize=3.5,
    )
    if std.any():
        axes.fill_between(x, y - std, y + std, color=color, alpha=0.12, linewidth=0)
    return line


def _set_x_ticks(axes: Axes, x_values: Sequence[float], log_x_axis: bool) -> None:
    """Puts a tick at each of a few `x_values`. For many integers, keeps the ticks integral."""
    axes.minorticks_off()
    if len(x_values) <= MAX_MARKER_COUNT:
        axes.set_xticks(x_values, [f"{x:g}" for x in x_values])
    elif not log_x_axis and all(float(x).is_integer() for x in x_values):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
