"""Compares `sift` with `plain` on synthetic events of several shapes, all with exact labels.

python -m benchmarks.accuracy.exact_labels DIRECTORY [--models MODEL ...] [--shapes SHAPE ...]
"""

import argparse
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from core_jax.dataset import Dataset
from core_jax.io.files import write_jsonl
from core_jax.temporal_iou import compute_iou
from data_prep.dataset.sources import FeatureFileSource
from data_prep.label_readers import MOMENT_READER
from data_prep.prepare import prepare_dataset
from vidsift.config import load_config
from vidsift.training import train_and_evaluate

# An event's amplitude at each relative position in its window, from 0 to 1.
EVENT_PROFILES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "flat": np.ones_like,
    "fade": lambda position: 1 - abs(2 * position - 1),
    "faint_edges": lambda position: np.where(abs(position - 0.5) < 0.25, 1, 0.4),
    "ramp": lambda position: position,
    "pulses": lambda position: (5 * position).astype(int) % 2 == 0,
}
# `mixed` samples a profile for each event. `repeat` has 1, 2 or 7 flat events for each query.
SHAPES = (*EVENT_PROFILES, "mixed", "repeat")
DEFAULT_TRAIN_VIDEO_COUNT = 200
QUERY_COUNT = 8
FEATURE_WIDTH = 16
VIDEO_SECONDS = 64  # With one feature row per second.
NOISE_STD = 0.15
# The default dropout is tuned for wide features, and would erase these one-channel events.
MODEL_OVERRIDES = {"model.input_dropout": 0.1, "model.text_dropout": 0.1}

Window = tuple[int, int]


def write_dataset(
    directory: Path, shape: str, train_video_count: int = DEFAULT_TRAIN_VIDEO_COUNT
) -> Path:
    """Writes features, labels and their prepared dataset, and returns the dataset's path.

    Args:
        directory: The output directory.
        shape: One of `SHAPES`.
        train_video_count: The number of training videos. The test split has a quarter as many.
    """
    rng = np.random.default_rng(0)
    (directory / "features").mkdir(parents=True)
    label_paths = {}
    for split, video_count in (("train", train_video_count), ("test", train_video_count // 4)):
        records = []
        for video_index in range(video_count):
            video_id = f"{split}{video_index}"
            features, windows_by_query = _sample_video(shape, rng)
            np.save(directory / "features" / video_id, features.astype(np.float16))
            for query, windows in windows_by_query.items():
                label = {"query": query, "relevant_windows": windows}
                records.append({"vid": video_id, "duration": VIDEO_SECONDS, **label})
        label_paths[split] = directory / f"{split}.jsonl"
        write_jsonl(label_paths[split], records)
    sources = {"video": FeatureFileSource(directory / "features")}
    dataset = prepare_dataset(
        MOMENT_READER, label_paths, sources, directory / "data", text_encoder="words"
    )
    return Path(dataset.path)


def _sample_video(
    shape: str, rng: np.random.Generator
) -> tuple[np.ndarray, dict[str, list[Window]]]:
    """Returns one video's features and each query's windows. A query activates one channel."""
    features = rng.normal(0, NOISE_STD, (VIDEO_SECONDS, FEATURE_WIDTH))
    features[:, -1] += 1
    windows_by_query = {}
    for channel, windows in zip(rng.permutation(QUERY_COUNT), _sample_windows(shape, rng)):
        windows_by_query[f"event{channel}"] = windows
        for start, end in windows:
            # This is sampled for every shape, so that the shapes have the same random sequence.
            random_profile = rng.choice(list(EVENT_PROFILES))
            profile = {"mixed": random_profile, "repeat": "flat"}.get(shape, shape)
            positions = (np.arange(end - start) + 0.5) / (end - start)
            features[start:end, channel] += EVENT_PROFILES[profile](positions)
    return features, windows_by_query


def _sample_windows(shape: str, rng: np.random.Generator) -> list[list[Window]]:
    """Returns the windows of each query of one video, in seconds."""
    if shape == "repeat":
        slots = np.sort(rng.choice(VIDEO_SECONDS // 8, rng.choice([1, 2, 7]), replace=False))
        return [[(8 * slot + 1, 8 * slot + 6) for slot in slots.tolist()]]
    midpoint = VIDEO_SECONDS // 2
    lengths = rng.integers(8, 23, size=2)
    starts = np.array([0, midpoint]) + rng.integers(midpoint - lengths + 1)
    return [[window] for window in zip(starts.tolist(), (starts + lengths).tolist())]


def evaluate_methods(dataset_path: Path, directory: Path, models: list[str]) -> dict[str, float]:
    """Trains `models` on `dataset_path` with both methods, in `directory`.

    Returns:
        The test mIoU of each run, and under "constant" that of predicting the whole video.
    """
    whole_video = np.array([0, VIDEO_SECONDS])
    constant_ious = [
        compute_iou(whole_video, np.array(label.windows)).max()
        for label in Dataset(dataset_path).split("test").labels
    ]
    scores = {"constant": 100 * np.mean(constant_ious)}
    for model, method in itertools.product(models, ("plain", "sift")):
        options = f"{model},{method}"
        config = load_config(f"moments:{options}", {"data": str(dataset_path), **MODEL_OVERRIDES})
        scores[options] = train_and_evaluate(config, directory / options)["test"]["mIoU"]
    return {name: round(float(score), 1) for name, score in scores.items()}


def main() -> None:
    """Prints one JSON line of scores for each shape."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--models", nargs="+", default=["span", "detr"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument(
        "--videos", type=int, default=DEFAULT_TRAIN_VIDEO_COUNT, help="training videos, at least 4"
    )
    args = parser.parse_args()
    for shape in args.shapes:
        dataset_path = write_dataset(args.directory / shape, shape, args.videos)
        scores = evaluate_methods(dataset_path, args.directory / shape, args.models)
        print(json.dumps({"shape": shape, **scores}), flush=True)


if __name__ == "__main__":
    main()
