"""Reads a strip of video frames for each example whose video file is available."""

import base64
import functools
import io
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.schema import WindowSeconds
from vidsift.report.charts import ReportExample

STRIP_FRAME_COUNT = 6
STRIP_HEIGHT_PIXELS = 96
TILE_HEIGHT_TO_GAP_RATIO = 48

logger = logging.getLogger(__name__)


def add_thumbnail_strips(
    examples: Sequence[ReportExample],
    dataset: Dataset | None,
    video_directory: epath.PathLike | None,
) -> None:
    """Sets the `thumbnail_uri` of each of `examples` for which `read_thumbnail_strips` has one."""
    strips = read_thumbnail_strips(examples, dataset, video_directory, STRIP_HEIGHT_PIXELS)
    for example, strip in zip(examples, strips):
        example.thumbnail_uri = _encode_data_uri(strip) if strip else ""


def read_thumbnail_strips(
    examples: Sequence[ReportExample],
    dataset: Dataset | None,
    video_directory: epath.PathLike | None,
    height_pixels: int,
) -> list[Image.Image | None]:
    """Returns the frames of each example side by side, or None for a missing or unreadable video.

    Args:
        examples: The examples. The frames are evenly spaced over the `time_range` of each.
        dataset: The examples' dataset, or None if it is unavailable.
        video_directory: The directory of the video files. If None, the directory from which
            `dataset` was prepared is used, provided that it still exists.
        height_pixels: The height of each strip.

    Raises:
        UserError: If an explicit `video_directory` cannot be searched.
    """
    video_paths = _find_video_paths(examples, dataset, video_directory)
    # Only a dataset that was prepared from videos has exact durations.
    has_exact_durations = bool(dataset and dataset.video_directory)

    @functools.cache
    def read_strip(
        video_id: str, duration_seconds: float, time_range: WindowSeconds | None
    ) -> Image.Image | None:
        if video_id not in video_paths:
            return None
        expected_seconds = duration_seconds if has_exact_durations else None
        try:
            frames = _read_strip_frames(video_paths[video_id], expected_seconds, time_range)
        except UserError as error:
            logger.warning("No thumbnail: %s", error)
            return None
        return _join_frames(frames, height_pixels)

    return [read_strip(item.video_id, item.duration_seconds, item.time_range) for item in examples]


def _find_video_paths(
    examples: Sequence[ReportExample],
    dataset: Dataset | None,
    video_directory: epath.PathLike | None,
) -> dict[str, Path]:
    """Returns the files of the videos of `examples` that can be found, by video id."""
    dataset_directory = dataset.video_directory if dataset else None
    search_directory = video_directory
    if not search_directory and dataset_directory and os.path.isdir(dataset_directory):
        search_directory = dataset_directory
    if not search_directory or not examples:
        return {}
    from data_prep.video.discovery import find_videos

    try:
        video_paths = find_videos(Path(search_directory), (item.video_id for item in examples))
    except UserError as error:
        if video_directory:
            raise
        logger.warning("No thumbnails: %s", error)
        return {}
    if not video_paths:
        logger.warning(
            "No thumbnails: %s has no video such as %s", search_directory, examples[0].video_id
        )
    return video_paths


def _read_strip_frames(
    path: Path, expected_seconds: float | None, time_range: WindowSeconds | None
) -> list[np.ndarray]:
    """Returns the middle frames of `STRIP_FRAME_COUNT` equal parts of `time_range` or the video."""
    from data_prep.video.decoding import VideoReader, log_damage_warning
    from data_prep.video.timeline import AUDIO_PADDING_TOLERANCE_SECONDS

    video = VideoReader(path)
    seconds = video.duration_seconds
    if expected_seconds and abs(seconds - expected_seconds) > AUDIO_PADDING_TOLERANCE_SECONDS:
        raise UserError(
            f"{path} lasts {seconds:.1f} s, and {expected_seconds:.1f} s in the dataset. The file "
            "has changed, or an earlier version of vidsift measured it: prepare the dataset again."
        )
    start, end = time_range or (0.0, seconds)
    step_seconds = (end - start) / STRIP_FRAME_COUNT
    times = [start + (index + 0.5) * step_seconds for index in range(STRIP_FRAME_COUNT)]
    frames = list(video.read_frames(times))
    log_damage_warning(path, video.damage_description)
    return frames


def _join_frames(frames: Sequence[np.ndarray], height_pixels: int) -> Image.Image:
    """Returns `frames` side by side, each padded to an aspect ratio from 1 to 2."""
    frame_height, frame_width = frames[0].shape[:2]
    tile_width = round(height_pixels * min(max(frame_width / frame_height, 1), 2))
    gap_width = height_pixels // TILE_HEIGHT_TO_GAP_RATIO
    stride = tile_width + gap_width
    strip = Image.new("RGB", (STRIP_FRAME_COUNT * stride - gap_width, height_pixels), "white")
    for index, frame in enumerate(frames):
        tile = ImageOps.pad(Image.fromarray(frame), (tile_width, height_pixels))
        strip.paste(tile, (index * stride, 0))
    return strip


def _encode_data_uri(strip: Image.Image) -> str:
    buffer = io.BytesIO()
    strip.save(buffer, "JPEG", quality=75, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
