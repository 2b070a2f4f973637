"""Measures the host overhead of training: `python -m benchmarks.speed.loop`.

It times whole stages of a model with one weight, including shuffling, logging and checkpointing.
"""

import argparse
import math
import tempfile
from typing import Any

import flax.linen as nn
import numpy as np
from etils import epath

from benchmarks.common.timing import time_interleaved
from core_jax.allocator import keep_freed_memory
from core_jax.batch import Batch
from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Split
from core_jax.schema import DEFAULT_STREAM_NAME, DatasetMetadata, Moment, StreamMetadata
from core_jax.trainer import Trainer
from morp_jax.task import Moments
from vidsift.config import load_config

CLIP_COUNT = 32
FEATURE_WIDTH = 16
LABELS_PER_VIDEO = 4


class SingleWeightModel(nn.Module):
    """Multiplies one weight by one value of each label's clips and one of its sentence."""

    @nn.compact
    def __call__(self, batch: Batch) -> Any:
        weight = self.param("weight", nn.initializers.ones, ())
        return weight * batch.clips[batch.video, 0, 0] * batch.sentence[:, 0]


def compute_squared_error(outputs: Any, target: Any) -> Any:
    """Returns the squared difference between `outputs` and the start of each `target` window."""
    return (outputs - target["windows"][:, 0, 0]) ** 2


def make_minimal_trainer(workdir: epath.PathLike, label_count: int, **overrides: Any) -> Trainer:
    """Returns a trainer in `workdir` for `label_count` random labels, with config `overrides`."""
    rng = np.random.default_rng(0)
    video_count = label_count // LABELS_PER_VIDEO
    features = rng.standard_normal((CLIP_COUNT, FEATURE_WIDTH)).astype(np.float16)
    labels = [
        Moment(qid, str(qid % video_count), "a query", ((1.0, 9.0),)) for qid in range(label_count)
    ]
    split = Split(
        "train",
        video_ids=[str(index) for index in range(video_count)],
        duration_seconds=np.full(video_count, 30.0),
        row_counts=np.full(video_count, CLIP_COUNT),
        labels=labels,
        video_index=np.arange(label_count, dtype=np.int32) % video_count,
        sentence_embeddings=rng.standard_normal((label_count, FEATURE_WIDTH)).astype(np.float16),
        frames=lambda video_index: features,
    )
    config = load_config("moments", overrides).to_dict()
    config |= {"model": {"name": SingleWeightModel}, "loss": {"name": compute_squared_error}}
    streams = (StreamMetadata(DEFAULT_STREAM_NAME, FEATURE_WIDTH),)
    return Trainer(
        config,
        Moments(),
        Preprocessor.fit(split, CLIP_COUNT, True),
        metadata=DatasetMetadata("moments", streams, "random", FEATURE_WIDTH),
        train_split=split,
        val_split=None,
        workdir=epath.Path(workdir),
    )


def measure_steps_per_second(workdir: str, label_count: int, is_resident: bool) -> float:
    """Returns the training speed, excluding the first stage and its compilation.

    Args:
        workdir: The directory for the logs and checkpoints.
        label_count: The number of training labels.
        is_resident: Whether the clips stay on the device, or are streamed from disk.
    """
    trainer = make_minimal_trainer(workdir, label_count, resident_gb=-1.0 if is_resident else 0.0)
    epoch_count = trainer.config["epochs"] if is_resident else 2
    timings = time_interleaved(
        {"stage": lambda: trainer.fit("stage", trainer.train, epochs=epoch_count)}, round_count=3
    )
    return epoch_count * math.ceil(label_count / trainer.batch_size) / timings["stage"].seconds


def main() -> None:
    """Prints the training speed for each number of labels, with resident and streamed clips."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, nargs="+", default=[12_000, 200_000])
    keep_freed_memory()
    for label_count in parser.parse_args().labels:
        for mode in ("resident", "streamed"):
            with tempfile.TemporaryDirectory() as workdir:
                rate = measure_steps_per_second(workdir, label_count, mode == "resident")
            print(f"{label_count:9,} labels, {mode}: {rate:7,.0f} steps/s")


if __name__ == "__main__":
    main()
