"""Synthetic video files for the benchmarks of decoding and feature extraction."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import av
import numpy as np


def write_sample_video(
    path: Path, seconds: float, height: int = 432, width: int = 768, fps: int = 25
) -> Path:
    """Writes an H.264 video that pans across a fixed random texture, and returns `path`.

    Args:
        path: The output file.
        seconds: The duration.
        height: The frame height in pixels, a multiple of 8.
        width: The frame width in pixels, a multiple of 8.
        fps: The frame rate.
    """
    blocks = np.random.default_rng(0).integers(256, size=(height // 8, width // 8, 3), dtype="u1")
    texture = blocks.repeat(8, axis=0).repeat(8, axis=1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", fps, {"preset": "ultrafast"})
        stream.cctx.height = height
        stream.cctx.width = width
        for frame_index in range(round(seconds * fps)):
            pixels = np.roll(texture, frame_index, axis=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def write_truncated_copies(
    source_path: Path, output_directory: Path, frame_counts: Iterable[int]
) -> list[Path]:
    """Copies the first N frames of `source_path` to `output_directory`, for N in `frame_counts`.

    The copies are not re-encoded. Their contents differ, so none is a cache hit for another.

    Returns:
        The paths of the copies.
    """
    output_directory.mkdir(exist_ok=True)
    paths = []
    for frame_count in frame_counts:
        path = output_directory / f"{frame_count}.mp4"
        with av.open(str(source_path)) as source, av.open(str(path), "w") as container:
            stream = container.add_stream_from_template(source.streams.video[0])
            for packet in itertools.islice(source.demux(video=0), frame_count):
                packet.stream = stream
                container.mux(packet)
        paths.append(path)
    return paths
