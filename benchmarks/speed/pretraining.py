"""Times ReCorrect's pretraining at Vid-Morp's scale: `python -m benchmarks.speed.pretraining`.

The features are random. It also times single epochs, to show the cost of memory consensus and of
streaming the clips.
"""

import argparse
import dataclasses
import functools
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from benchmarks.common.timing import measure_seconds, time_interleaved
from core_jax.allocator import keep_freed_memory
from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Dataset, Split
from core_jax.schema import DEFAULT_STREAM_NAME, DatasetMetadata, Moment, StreamMetadata
from core_jax.task import resolve_component
from core_jax.trainer import Trainer
from data_prep.dataset import builder
from morp_jax.consensus import FIRST_BANK_KEY, allocate_memory_banks, make_consensus_objective
from morp_jax.task import Moments
from vidsift.config import load_config

FRAME_COUNT = 256
FEATURE_WIDTH = 768
LABELS_PER_VIDEO = 4
VIDEO_SECONDS = 30.0
STORED_VIDEO_COUNT = 512  # The other videos repeat these, which saves 20 GB of disk space.
METADATA = DatasetMetadata(
    "moments",
    (StreamMetadata(DEFAULT_STREAM_NAME, FEATURE_WIDTH, "random"),),
    "random",
    FEATURE_WIDTH,
)


def make_random_split(directory: Path, video_count: int) -> Split:
    """Writes a random dataset to `directory`, and returns it repeated to `video_count` videos."""
    rng = np.random.default_rng(0)

    def make_example(video_index: int) -> builder.VideoExample:
        video_id = str(video_index)
        qids = list(range(video_index * LABELS_PER_VIDEO, (video_index + 1) * LABELS_PER_VIDEO))
        windows = np.sort(VIDEO_SECONDS * rng.random((LABELS_PER_VIDEO, 2))).tolist()
        labels = [
            Moment(qid, video_id, "a query", ((start, end),))
            for qid, (start, end) in zip(qids, windows)
        ]
        shape = (FRAME_COUNT + LABELS_PER_VIDEO, FEATURE_WIDTH)
        rows = rng.standard_normal(shape) / FEATURE_WIDTH**0.5
        features, sentences = np.split(rows.astype(np.float16), [FRAME_COUNT])
        return builder.VideoExample(video_id, VIDEO_SECONDS, [features], labels, qids, sentences)

    splits = {"train": map(make_example, range(STORED_VIDEO_COUNT))}
    field_spec = builder.LabelFieldSpec.from_labels([Moment(0, "", "")])
    with builder.stage_output_directory(directory) as staging_directory:
        builder.write_dataset(staging_directory, METADATA, splits, field_spec)
    stored_split = Dataset(directory).split("train")
    label_indices = np.arange(video_count * LABELS_PER_VIDEO) % len(stored_split.labels)
    return dataclasses.replace(
        stored_split,
        video_ids=[str(index) for index in range(video_count)],
        duration_seconds=np.full(video_count, VIDEO_SECONDS),
        row_counts=np.full(video_count, FRAME_COUNT),
        labels=[stored_split.labels[index] for index in label_indices],
        video_index=np.arange(video_count, dtype=np.int32).repeat(LABELS_PER_VIDEO),
        sentence_embeddings=stored_split.sentence_embeddings[label_indices],
        frames=lambda video_index: stored_split.frames(video_index % STORED_VIDEO_COUNT),
    )


def time_pretraining(workdir: Path, video_count: int, model_name: str) -> dict[str, float]:
    """Returns the seconds of three variants of one epoch, and of the whole pretraining.

    Args:
        workdir: The directory for the dataset, logs and checkpoints.
        video_count: The number of training videos.
        model_name: The name of a moment model.
    """
    split = make_random_split(workdir / "data", video_count)
    config = load_config(f"moments:{model_name},pretrain").to_dict()
    task = Moments.fit(split, config)
    preprocessor = Preprocessor.fit(split, config["clips"] or 32, task.resample_to_fixed_length)
    trainer = Trainer(
        config,
        task,
        preprocessor,
        metadata=METADATA,
        train_split=split,
        val_split=None,
        workdir=epath.Path(workdir),
    )
    stage_indices = itertools.count()

    def train_epoch(examples: Any, **options: Any) -> None:
        trainer.fit(f"epoch{next(stage_indices)}", examples, epochs=1, **options)

    trainer.config = {**config, "resident_gb": 0}
    streamed_examples = trainer.build_examples(split, trainer.train.target, use_disk_cache=True)
    banks, first_bank_indices = allocate_memory_banks(
        trainer.train.target["windows"], config["epochs"]
    )
    implementations = {
        "epoch": functools.partial(train_epoch, trainer.train),
        "epoch with consensus": functools.partial(
            train_epoch,
            trainer.train.with_target(**{FIRST_BANK_KEY: first_bank_indices}),
            objective=make_consensus_objective(trainer.loss),
            memory=banks,
        ),
        "epoch, streamed": functools.partial(train_epoch, streamed_examples),
    }
    timings = time_interleaved(implementations, round_count=3)
    method, method_options = resolve_component("method", config["method"], task.methods)
    total_seconds = measure_seconds(lambda: method(trainer, **method_options))
    compile_seconds = timings["epoch with consensus"].compile_seconds
    return {
        **{name: timing.seconds for name, timing in timings.items()},
        "pretraining minus compilation": total_seconds - compile_seconds,
    }


def main() -> None:
    """Prints the four times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--videos", type=int, default=50_000)
    parser.add_argument("--model", default="simbase")
    args = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as workdir:
        for name, seconds in time_pretraining(Path(workdir), args.videos, args.model).items():
            print(f"{name:30}{seconds:8.2f} s")


if __name__ == "__main__":
    main()
