"""Runs the Python examples of docs/guides/recipes.md."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.helpers.minimal_trainer import make_minimal_trainer
from tests.helpers.tiny_runs import assert_close, make_random_batch, make_tiny_overrides
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.training import train_and_evaluate

GUIDE_PATH = Path(__file__).parents[2] / "docs" / "guides" / "recipes.md"
AUGMENTATION_SOURCE, LOSS_SOURCE, STAGES_SOURCE, TEACHER_SOURCE = re.findall(
    r"```python\n(.*?)```", GUIDE_PATH.read_text(), flags=re.DOTALL
)


def run_source(source):
    namespace = {"__name__": "recipe"}
    exec(source, namespace)
    return namespace


def test_reversal_moves_windows_with_their_clips():
    batch = make_random_batch([0, 0, 1, 2, 3, 4, 5])
    windows = np.tile(np.float32([[0.125, 0.5], [0, 0]]), (7, 1, 1))
    augment_batch = run_source(AUGMENTATION_SOURCE)["get_config"]().augment_batch
    augmented = jax.jit(augment_batch)(
        jax.random.key(0), batch._replace(target={"windows": windows})
    )

    is_reversed = np.any(np.asarray(augmented.clips) != batch.clips, axis=(1, 2))
    assert 0 < is_reversed.sum() < len(is_reversed)
    assert_close(np.asarray(augmented.clips)[is_reversed], batch.clips[is_reversed, ::-1])
    windows[is_reversed[batch.video], 0] = [0.5, 0.875]
    assert_close(augmented.target["windows"], windows)


def test_second_stage_continues_from_the_first(tmp_path):
    trainer = make_minimal_trainer(tmp_path, 16, epochs=4, batch_size=8, devices=1)
    outcome = run_source(STAGES_SOURCE)["train_then_refine"](trainer, epochs=1)
    first_row, *_, last_row = RunDirectory(tmp_path).read_log()
    assert (first_row["stage"], last_row["stage"]) == ("all", "easy")
    # Adam moves the weight by at most the learning rate in a step, and the last stage has one.
    assert (
        1 - outcome.weights["params"]["weight"] > 2 * trainer.config["optimizer"]["learning_rate"]
    )


def test_teacher_trains_with_accumulation_augmentation_and_context_loss(datasets, tmp_path):
    config_path = tmp_path / "teacher.py"
    config_path.write_text(AUGMENTATION_SOURCE + LOSS_SOURCE + TEACHER_SOURCE)
    overrides = make_tiny_overrides(
        "moments", datasets["moments"], epochs=20, batch_size=8, accumulation_steps=2
    )
    overrides |= {"method.decay": 0.8, "model.input_dropout": 0.0, "optimizer.learning_rate": 0.02}
    with config_path.open("a") as config_file:
        config_file.write(
            "get_teacher_config = get_config\n"
            "def get_config():\n"
            "    config = get_teacher_config()\n"
            "    config.augment_batch = reverse_videos\n"
            "    config.loss = {'name': compute_annealed_loss}\n"
            "    return config\n"
        )
    metrics = train_and_evaluate(load_config(str(config_path), overrides), tmp_path / "run")
    assert metrics["test"]["mIoU"] > 70
    row = RunDirectory(tmp_path / "run").read_log()[5]
    assert row["loss/consistency"] > 0
    assert row["loss"] == pytest.approx(row["loss/supervised"] + row["loss/consistency"])
