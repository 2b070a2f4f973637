"""Trains a user's NNX model and loss with the presets `mean_teacher`, `co_teaching` and `elr`."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from core_jax.io.files import read_jsonl
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.training import train_and_evaluate
from vqa_jax.loss import cross_entropy


class EndpointClassifier(nnx.Module):
    """Classifies a video's first clip for "what comes first", and otherwise its last clip."""

    def __init__(self, answers, clip_width, rngs):
        self.classifier = nnx.Linear(clip_width, answers, rngs=rngs)

    def __call__(self, batch):
        last_indices = batch.clip_mask.sum(axis=1)[batch.video] - 1
        clip_indices = jnp.where(jnp.count_nonzero(batch.words, axis=1) == 3, 0, last_indices)
        return self.classifier(batch.clips[batch.video, clip_indices])


def compute_losses(outputs, target, context):
    kernel = context.params["classifier"]["kernel"]
    return {"answer": cross_entropy(outputs, target), "size": 0.01 * jnp.square(kernel).sum()}


@pytest.mark.parametrize(
    ("method", "overrides", "dropped_count"),
    [
        ("mean_teacher", {"ema_decay": 0.8}, 0),
        ("co_teaching", {"method.forget_rate": 0.25, "devices": 4}, 12),
        ("elr", {}, 0),
    ],
)
def test_method_ranks_wrong_answers_first(datasets, tmp_path, method, overrides, dropped_count):
    settings = {"data": str(datasets["qa"]), "labels.spoil": 0.2, "batch_size": 16, "devices": 1}
    config = load_config(f"qa:e_sa,{method}", settings | overrides)
    config.optimizer.learning_rate = 0.1
    config.model = {"name": EndpointClassifier}
    config.loss = {"name": compute_losses}
    assert train_and_evaluate(config, tmp_path)["test"]["accuracy"] > 80

    run = RunDirectory(tmp_path)
    assert {"loss/answer", "loss/size"} <= run.read_log()[-1].keys()
    rows = read_jsonl(run.audit_jsonl_path)
    assert sum(row["action"] == "dropped" for row in rows) == dropped_count
    mismatched_ranks = np.flatnonzero([row["mismatched"] for row in rows])
    assert np.mean(mismatched_ranks) < len(rows) / 6
