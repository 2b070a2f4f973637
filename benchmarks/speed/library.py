"""Times a query on an encoded library of 2,000 videos (100 hours), with the default encoder.

    python -m benchmarks.speed.library DIRECTORY [--videos N]

The video files are placeholders whose cache entries hold random features. Encoding 100 hours takes
days on a CPU, and the cost of a search does not depend on the feature values.
"""

import argparse
import functools
import json
import resource
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import vidsift
from benchmarks.common.timing import measure_seconds
from core_jax.kernels.normalization import normalize_l2
from data_prep.extraction import Extractor
from data_prep.features.cache import FeatureCacheEntry

DEFAULT_VIDEO_COUNT = 2000
VIDEO_SECONDS = 180
FEATURE_WIDTH = 768
QUERIES = ("a red car", "a dog runs", "someone opens a door", "a bowl of soup", "a child sings")


def write_library(directory: Path, video_count: int) -> tuple[Path, Path]:
    """Writes `video_count` placeholder videos and their cached features under `directory`.

    Returns:
        The video directory and the cache directory.
    """
    video_directory = directory / "videos"
    cache_directory = directory / "cache"
    video_directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)

    def make_random_walk_entry(extractor: Extractor, *_: object) -> FeatureCacheEntry:
        row_count = round(VIDEO_SECONDS * extractor.fps)
        increments = rng.standard_normal((row_count, FEATURE_WIDTH), np.float32)
        features = normalize_l2(increments.cumsum(axis=0) + 10 * increments[0])
        return FeatureCacheEntry(np.asarray(features), VIDEO_SECONDS, "")

    for index in range(video_count):
        path = video_directory / f"{index:04}.mp4"
        if not path.exists():
            path.write_text(path.name)
    with mock.patch.object(Extractor, "_compute_cache_entry", make_random_walk_entry):
        vidsift.load(cache=cache_directory).library(video_directory).update()
    return video_directory, cache_directory


def measure_search(video_directory: Path, cache_directory: Path) -> dict[str, float]:
    """Searches `video_directory`, using `cache_directory`, for each of `QUERIES` once.

    Returns:
        The median seconds and the peak memory of `vidsift find`, and the median seconds of
        `Library.find`.
    """
    run_command = functools.partial(subprocess.run, check=True, capture_output=True)
    command = [sys.executable, "-m", "vidsift", "find", str(video_directory)]
    command_seconds = [
        measure_seconds(run_command, [*command, query, "--cache", str(cache_directory)])
        for query in QUERIES
    ]
    library = vidsift.load(cache=cache_directory).library(video_directory)
    library.find("a first query, which loads the encoder")
    call_seconds = [measure_seconds(library.find, query) for query in QUERIES]
    return {
        "command_s": statistics.median(command_seconds),
        "command_gb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9,
        "python_s": statistics.median(call_seconds),
    }


def main() -> None:
    """Prints the measurements as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the library for later runs")
    parser.add_argument("--videos", type=int, default=DEFAULT_VIDEO_COUNT, help="the library size")
    args = parser.parse_args()
    results = measure_search(*write_library(args.directory, args.videos))
    print(json.dumps({name: round(value, 2) for name, value in results.items()}))


if __name__ == "__main__":
    main()
