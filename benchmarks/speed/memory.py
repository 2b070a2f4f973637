"""Measures each training method's peak memory: `python -m benchmarks.speed.memory`.

Each method is one `vidsift train` process of one epoch. The model and the features are narrow, so
that they do not hide the memory that a method allocates for each label.
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common.processes import measure_process
from core_jax.schema import DEFAULT_STREAM_NAME, DatasetMetadata, Moment, StreamMetadata
from data_prep.dataset import builder

LABELS_PER_VIDEO = 4
VIDEO_SECONDS = 30.0
TEST_VIDEO_COUNT = 16
CONFIG_OVERRIDES = {"epochs": 1, "model.members": 1, "model.width": 8}


def write_dataset(
    directory: Path, label_count: int, frame_count: int, feature_width: int, is_aligned: bool
) -> None:
    """Writes a moment dataset with random features.

    Args:
        directory: The dataset directory.
        label_count: The number of training labels.
        frame_count: The number of feature rows in each video.
        feature_width: The width of the video and text features.
        is_aligned: Whether the videos and texts have one encoder, as with the default SigLIP.
    """
    rng = np.random.default_rng(0)

    def make_example(video_index: int) -> builder.VideoExample:
        video_id = str(video_index)
        qids = list(range(video_index * LABELS_PER_VIDEO, (video_index + 1) * LABELS_PER_VIDEO))
        starts = rng.uniform(0, VIDEO_SECONDS - 10, LABELS_PER_VIDEO).round(1).tolist()
        labels = [
            Moment(qid, video_id, f"query {qid}", ((start, start + 8),))
            for qid, start in zip(qids, starts)
        ]
        shape = (frame_count + LABELS_PER_VIDEO, feature_width)
        rows = rng.standard_normal(shape, np.float32) / feature_width**0.5
        features, sentences = np.split(rows.astype(np.float16), [frame_count])
        return builder.VideoExample(video_id, VIDEO_SECONDS, [features], labels, qids, sentences)

    stream = StreamMetadata(DEFAULT_STREAM_NAME, feature_width, "random" if is_aligned else None)
    metadata = DatasetMetadata("moments", (stream,), "random", feature_width)
    video_count = label_count // LABELS_PER_VIDEO
    splits = {
        "train": map(make_example, range(video_count)),
        "test": map(make_example, range(video_count, video_count + TEST_VIDEO_COUNT)),
    }
    field_spec = builder.LabelFieldSpec.from_labels([Moment(0, "", "")])
    with builder.stage_output_directory(directory) as staging_directory:
        builder.write_dataset(staging_directory, metadata, splits, field_spec)


def main() -> None:
    """Prints each method's time and peak memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["plain", "recorrect", "sift"])
    parser.add_argument("--labels", type=int, default=200_000)
    parser.add_argument("--frames", type=int, default=64)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--aligned", action="store_true")
    parser.add_argument("--data", type=Path, help="a dataset directory to create, or to reuse")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        dataset_path = (args.data or directory / "data").absolute()
        if not dataset_path.exists():
            # A subprocess inherits its parent's peak memory, so a worker writes the dataset.
            with multiprocessing.Pool(1) as pool:
                options = (args.labels, args.frames, args.width, args.aligned)
                pool.apply(write_dataset, (dataset_path, *options))
        overrides = CONFIG_OVERRIDES | {"data": dataset_path}
        flags = [f"--config.{name}={value}" for name, value in overrides.items()]
        for method in args.methods:
            command = ["train", f"--config=moments:{method}", f"--workdir={method}", *flags]
            usage = measure_process(["-m", "vidsift", *command], directory)
            print(f"{method:10}", usage, flush=True)


if __name__ == "__main__":
    main()
