"""A trainer with a one-parameter model and in-memory data, for tests of the host-side code."""

import flax.linen as nn
import numpy as np
from etils import epath

from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Split
from core_jax.schema import DatasetMetadata, Moment, StreamMetadata
from core_jax.trainer import Trainer
from morp_jax.task import Moments
from vidsift.config import load_config

CLIP_COUNT = 4
FEATURE_WIDTH = 3
LABELS_PER_VIDEO = 4
WINDOW_SECONDS = (1.0, 9.0)


class OneWeightModel(nn.Module):
    """Multiplies one weight by one feature of each label's video and text."""

    @nn.compact
    def __call__(self, batch):
        weight = self.param("weight", nn.initializers.ones, ())
        return weight * batch.clips[batch.video, 0, 0] * batch.sentence[:, 0]


def compute_squared_error(outputs, target):
    return (outputs - target["windows"][:, 0, 0]) ** 2


def load_moments_config(overrides):
    """Returns the default moments config as a dict, with `overrides` applied by dotted name."""
    return load_config("moments", overrides).to_dict()


def make_minimal_trainer(workdir, label_count, model_class=OneWeightModel, **overrides):
    """Returns a trainer for `label_count` moments, which all have the window `WINDOW_SECONDS`."""
    rng = np.random.default_rng(0)
    video_count = label_count // LABELS_PER_VIDEO
    video_indices = np.arange(label_count, dtype=np.int32) % video_count
    frames = rng.standard_normal((CLIP_COUNT, FEATURE_WIDTH)).astype(np.float16)
    split = Split(
        name="train",
        video_ids=[str(index) for index in range(video_count)],
        duration_seconds=np.full(video_count, 30.0),
        row_counts=np.full(video_count, CLIP_COUNT),
        labels=[
            Moment(qid, str(video_index), "a query", (WINDOW_SECONDS,))
            for qid, video_index in enumerate(video_indices)
        ],
        video_index=video_indices,
        sentence_embeddings=rng.standard_normal((label_count, FEATURE_WIDTH)).astype(np.float16),
        frames=lambda video_index: frames,
    )
    config = load_moments_config(overrides)
    config["model"] = {"name": model_class}
    config["loss"] = {"name": compute_squared_error}
    streams = (StreamMetadata("video", FEATURE_WIDTH),)
    return Trainer(
        config,
        Moments(),
        Preprocessor.fit(split, CLIP_COUNT, resample_to_fixed_length=True),
        metadata=DatasetMetadata("moments", streams, "random", FEATURE_WIDTH),
        train_split=split,
        val_split=None,
        workdir=epath.Path(workdir),
    )
