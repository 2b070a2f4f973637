"""Plots the results of `vidsift find`: a timeline for each query, above thumbnails of windows."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from data_prep.video.decoding import VideoReader
from data_prep.video.discovery import normalize_file_name
from morp_jax.predictions import Window
from vidsift.inference.model import Model
from vidsift.inference.video_encoding import Video, is_feature_file

MAX_THUMBNAILS = 5
THUMBNAIL_SIZE_PIXELS = 320  # Of the longer side.
WINDOW_COLOR = "tab:orange"


class TimelinePanel(NamedTuple):
    """The result of one query in one video.

    Attributes:
        query: The query, for the title.
        video_name: The video's path relative to the searched directory, for the title.
        video: The encoded video.
        windows: The predicted windows, best first.
        saliency_clips: The video's clips with their saliency as the score, if that is plotted.
    """

    query: str
    video_name: str
    video: Video
    windows: Sequence[Window]
    saliency_clips: Sequence[Window] = ()


def save_timeline(path: Path, model: Model, panels: Sequence[TimelinePanel]) -> None:
    """Writes one image with a timeline and thumbnails for each panel.

    Args:
        path: The image file. Its suffix selects the format.
        model: The model that predicted the windows, for its similarity curve.
        panels: The results to plot, from top to bottom. A feature file gets no thumbnails.
    """
    figure = Figure(figsize=(11, 3.2 * len(panels)), layout="constrained")
    grid = figure.add_gridspec(2 * len(panels), MAX_THUMBNAILS)
    for panel_index, panel in enumerate(panels):
        _draw_timeline(figure.add_subplot(grid[2 * panel_index, :]), model, panel)
        if is_feature_file(panel.video.path):
            continue
        windows = panel.windows[:MAX_THUMBNAILS]
        center_times = [(window.start + window.end) / 2 for window in windows]
        frames = VideoReader(panel.video.path).read_frames(center_times)
        for column, (window, frame) in enumerate(zip(windows, frames)):
            axes = figure.add_subplot(grid[2 * panel_index + 1, column])
            _draw_thumbnail(axes, frame, f"{column + 1}: {window.start:.1f}–{window.end:.1f} s")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def _draw_thumbnail(axes: Axes, frame: np.ndarray, title: str) -> None:
    thumbnail = Image.fromarray(frame)
    thumbnail.thumbnail((THUMBNAIL_SIZE_PIXELS, THUMBNAIL_SIZE_PIXELS))
    axes.imshow(thumbnail)
    axes.set_title(title, fontsize=9)
    axes.set_axis_off()


def _draw_timeline(axes: Axes, model: Model, panel: TimelinePanel) -> None:
    """Draws the panel's curve, with each window as a shaded span labeled by its rank."""
    title = f"“{panel.query}” in {normalize_file_name(panel.video_name)}"
    axes.set_title(title, loc="left", parse_math=False)
    axes.set(xlim=(0, panel.video.duration), xlabel="seconds")
    _draw_curve(axes, model, panel)
    axes.margins(y=0.3)
    for rank, (start, end, _) in enumerate(panel.windows, start=1):
        axes.axvspan(start, end, color=WINDOW_COLOR, alpha=0.45 if rank == 1 else 0.15)
        center = (start + end) / 2
        transform = axes.get_xaxis_transform()  # x in seconds, y as a fraction of the height.
        axes.text(center, 0.96, str(rank), ha="center", va="top", transform=transform)


def _draw_curve(axes: Axes, model: Model, panel: TimelinePanel) -> None:
    """Draws the first that is available of the saliency, the similarity and the window scores."""
    if panel.saliency_clips:
        edges = [0, *(clip.end for clip in panel.saliency_clips)]
        axes.stairs([clip.score for clip in panel.saliency_clips], edges, fill=True, alpha=0.6)
        axes.set_ylabel("saliency")
    elif model.aligned_columns:
        similarity = model.similarity(panel.video, panel.query)
        axes.stairs(similarity, np.linspace(*axes.get_xlim(), len(similarity) + 1), baseline=None)
        axes.set_ylabel("cosine")
    else:
        starts, ends, scores = np.reshape(panel.windows, (-1, 3)).T
        axes.hlines(scores, starts, ends)
        axes.set_ylabel("score")
