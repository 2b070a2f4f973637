"""Measures the host overhead of feature extraction: `python -m benchmarks.speed.decoding`.

It times 720p H.264 videos from the files to the feature cache, with SigLIP's preprocessing and a
no-op tower. The baseline decodes the same files and discards the frames.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import av
import flax.linen as nn

from benchmarks.common.sample_video import write_sample_video, write_truncated_copies
from benchmarks.common.timing import time_interleaved
from data_prep.encoders.data_parallel import make_data_parallel_apply
from data_prep.encoders.video import FrameEncoder
from data_prep.extraction import extract

FPS = 30
FRAME_COUNT = 10 * FPS


class NoOpTower(nn.Module):
    """An image tower that returns the first pixel of each image."""

    def __call__(self, images: Any) -> Any:
        return images[:, 0, 0]


def decode_video(path: Path) -> None:
    """Decodes and discards every frame of `path`, on one thread."""
    with av.open(str(path)) as container:
        container.streams.video[0].thread_count = 1
        for _ in container.decode(video=0):
            pass


def time_decoding_and_extraction(paths: list[Path], core_count: int) -> tuple[float, float]:
    """Returns the seconds to decode `paths`, and to extract their features, on `core_count` cores.

    Call it before JAX starts in the process, since existing threads keep their CPU affinity.
    """
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    model_directory = paths[0].with_name("model")
    model_directory.mkdir(exist_ok=True)
    (model_directory / "config.json").write_text(json.dumps({"model_type": "siglip"}))
    (model_directory / "model.safetensors").touch()

    def extract_features() -> None:
        with tempfile.TemporaryDirectory() as cache_directory:
            for _, result in extract(paths, str(model_directory), cache=cache_directory):
                if isinstance(result, Exception):
                    raise result

    def load_no_op_tower(encoder: FrameEncoder, tower: Any, preprocess: Any) -> Any:
        return make_data_parallel_apply(NoOpTower(), {}, "", preprocess)

    with (
        mock.patch.object(FrameEncoder, "_load_data_parallel_tower", load_no_op_tower),
        ThreadPoolExecutor(core_count) as pool,
    ):
        implementations = {
            "decoding": lambda: list(pool.map(decode_video, paths)),
            "extraction": extract_features,
        }
        timings = time_interleaved(implementations, round_count=3)
    return timings["decoding"].seconds, timings["extraction"].seconds


def main() -> None:
    """Prints both times and their ratio, on one core and on all cores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=8, help="the number of videos")
    parser.add_argument(
        "--like",
        type=Path,
        help=f"a video of at least {FRAME_COUNT} frames, to use instead of the synthetic one",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        source_path = args.like or write_sample_video(
            directory / "source.mp4", FRAME_COUNT / FPS, height=720, width=1280, fps=FPS
        )
        frame_counts = range(FRAME_COUNT - args.videos, FRAME_COUNT)
        paths = write_truncated_copies(source_path, directory, frame_counts)
        for core_count in sorted({1, len(os.sched_getaffinity(0))}):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                decoding_seconds, extraction_seconds = pool.apply(
                    time_decoding_and_extraction, (paths, core_count)
                )
            print(
                f"{core_count} core(s): decoding {decoding_seconds:.2f} s, "
                f"extraction {extraction_seconds:.2f} s, "
                f"ratio {extraction_seconds / decoding_seconds:.2f}"
            )


if __name__ == "__main__":
    main()
