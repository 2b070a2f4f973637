"""Measures retrieval of unambiguous three-second moments in videos of any length.

    python -m benchmarks.accuracy.lengths DIRECTORY [SECONDS[,SECONDS] ...] [--videos N]

Each query activates one feature channel for three seconds. Each argument is one experiment, and
comma-separated durations are mixed in one dataset.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import vidsift
from core_jax.dataset import Dataset
from core_jax.io.files import read_jsonl
from core_jax.io.tables import write_table
from core_jax.temporal_iou import compute_iou
from data_prep.dataset.sources import FeatureFileSource
from data_prep.label_readers import MOMENT_READER
from data_prep.prepare import prepare_dataset
from vidsift.config import load_config
from vidsift.training import train_and_evaluate

OBJECT_NAMES = ("cat", "dog", "owl", "fox", "bee", "cow", "elk", "hen", "pig", "rat", "yak", "eel")
FEATURE_WIDTH = 32
FPS = 2
MOMENT_SECONDS = 3
NOISE_STD = 0.1
MAX_EVENTS_PER_VIDEO = 4
MATCH_THRESHOLD = 0.5
DEFAULT_DURATIONS = ("60", "600", "3600", "5,7200")
DEFAULT_TRAIN_VIDEO_COUNT = 60


def write_dataset(
    directory: Path,
    durations: Sequence[int],
    train_video_count: int = DEFAULT_TRAIN_VIDEO_COUNT,
    test_video_count: int = 20,
) -> Path:
    """Writes features, labels and their prepared dataset, and returns the dataset's path.

    Args:
        directory: The output directory.
        durations: Video durations in seconds, each at least 5. The videos cycle through them.
        train_video_count: The number of training videos.
        test_video_count: The number of test videos.
    """
    rng = np.random.default_rng(0)
    (directory / "features").mkdir(parents=True)
    label_paths = {}
    for split, video_count in (("train", train_video_count), ("test", test_video_count)):
        rows = []
        for video_index in range(video_count):
            video_id = f"{split}{video_index}"
            duration = durations[video_index % len(durations)]
            features, starts_by_query = _sample_video(duration, rng)
            np.save(directory / "features" / video_id, features.astype(np.float16))
            for query, start in starts_by_query.items():
                rows.append((video_id, duration, start, start + MOMENT_SECONDS, query))
        label_paths[split] = directory / f"{split}.csv"
        write_table(label_paths[split], ("video", "duration", "start", "end", "query"), rows)
    sources = {"video": FeatureFileSource(directory / "features", None, FPS)}
    dataset = prepare_dataset(
        MOMENT_READER, label_paths, sources, directory / "data", text_encoder="words"
    )
    return Path(dataset.path)


def _sample_video(duration: int, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, float]]:
    """Returns one video's features, and the start in seconds of each query's event.

    Each event starts at a random row of a separate segment, so events never overlap.
    """
    features = rng.normal(0, NOISE_STD, (duration * FPS, FEATURE_WIDTH))
    features[:, -1] += 1
    event_count = min(MAX_EVENTS_PER_VIDEO, duration // (MOMENT_SECONDS + 2))
    segment_rows = len(features) // event_count
    event_rows = MOMENT_SECONDS * FPS
    starts_by_query = {}
    for segment_index, channel in enumerate(rng.permutation(len(OBJECT_NAMES))[:event_count]):
        start_row = segment_index * segment_rows + rng.integers(segment_rows - event_rows + 1)
        features[start_row : start_row + event_rows, channel] += 1
        starts_by_query[f"a {OBJECT_NAMES[channel]}"] = float(start_row / FPS)
    return features, starts_by_query


def run_experiment(
    directory: Path, durations: Sequence[int], train_video_count: int
) -> dict[str, float]:
    """Trains the default model on a new dataset, and returns its test scores in percent.

    Args:
        directory: The output directory for the dataset and the run.
        durations: Video durations in seconds.
        train_video_count: The number of training videos. The test split has a third as many.

    Returns:
        "mIoU" of the run; "whole video", the mIoU of predicting the whole video; "find agrees",
        the mean IoU of a search's top window with the stored prediction; and "present" and
        "absent", the accuracy of `match` on true and on absent queries.
    """
    dataset_path = write_dataset(directory, durations, train_video_count, train_video_count // 3)
    workdir = directory / "run"
    metrics = train_and_evaluate(load_config("moments", {"data": str(dataset_path)}), workdir)
    model = vidsift.load(workdir)
    labels = Dataset(dataset_path).split("test").labels
    predictions = read_jsonl(workdir / "predictions/test.jsonl")
    scores = defaultdict[str, list](list)
    for index, (label, prediction) in enumerate(zip(labels, predictions)):
        video = model.encode(directory / "features" / f"{label.video}.npy")
        [result] = model.search([video], label.text)
        whole_video = np.array([0, video.duration])
        stored_window = np.array(prediction["pred_relevant_windows"][0][:2])
        present_queries = {other.text for other in labels if other.video == label.video}
        absent_query = _select_absent_query(present_queries, index)
        scores["whole video"].append(compute_iou(whole_video, np.array(label.windows[0])))
        scores["find agrees"].append(compute_iou(np.array(result.windows[0][:2]), stored_window))
        scores["present"].append(model.match(video, label.text) > MATCH_THRESHOLD)
        scores["absent"].append(model.match(video, absent_query) < MATCH_THRESHOLD)
    percentages = {name: 100 * float(np.mean(values)) for name, values in scores.items()}
    return {"mIoU": metrics["test"]["mIoU"], **percentages}


def _select_absent_query(present_queries: set[str], rotation: int) -> str:
    """Returns the first query outside `present_queries`, with the objects rotated by `rotation`."""
    queries = [f"a {name}" for name in np.roll(np.array(OBJECT_NAMES), rotation)]
    return next(query for query in queries if query not in present_queries)


def main() -> None:
    """Prints one JSON line of scores for each experiment."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("seconds", nargs="*", default=DEFAULT_DURATIONS)
    parser.add_argument(
        "--videos",
        type=int,
        default=DEFAULT_TRAIN_VIDEO_COUNT,
        help="training videos: enough for every object to occur, since a query needs a known word",
    )
    args = parser.parse_args()
    for experiment in args.seconds:
        durations = [int(seconds) for seconds in experiment.split(",")]
        scores = run_experiment(args.directory / experiment, durations, args.videos)
        rounded_scores = {name: round(score, 1) for name, score in scores.items()}
        print(json.dumps({"seconds": experiment, **rounded_scores}), flush=True)


if __name__ == "__main__":
    main()
