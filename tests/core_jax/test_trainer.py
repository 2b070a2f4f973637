"""Tests `Trainer` with a one-parameter model."""

import dataclasses
import logging

import flax.linen as nn
import jax
import pytest

from tests.helpers.minimal_trainer import WINDOW_SECONDS, make_minimal_trainer
from tests.helpers.tiny_runs import make_random_batch


def test_fold_models_share_one_compilation_with_final_stage(tmp_path, caplog):
    trainer = make_minimal_trainer(tmp_path, 400, epochs=2, devices=1)
    fold_ids = trainer.assign_folds(3, group_by_video=False)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for fold_index in range(3):
            trainer.fit_fold_model(fold_index, fold_ids, trainer.train, 0.5)
        trainer.fit("train", trainer.train)
    assert caplog.text.count("Compiling jit(run_steps)") == 1


def test_fold_model_weights_stay_on_devices(tmp_path):
    trainer = make_minimal_trainer(tmp_path, 16, epochs=2, devices=1)
    fold_ids = trainer.assign_folds(2, group_by_video=False)
    variables = trainer.fit_fold_model(0, fold_ids, trainer.train, 0.5)
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        weight = trainer.devices.replicate_arrays(variables)["params"]["weight"]
    assert weight.unsafe_buffer_pointer() == variables["params"]["weight"].unsafe_buffer_pointer()


def test_validation_counts_rejected_labels_as_missing(tmp_path):
    trainer = make_minimal_trainer(tmp_path, 16, devices=1)
    split = trainer.train_split
    rejected_labels = [dataclasses.replace(label, qid=-1 - label.qid) for label in split.labels]
    trainer.val_split = dataclasses.replace(split, rejected_labels=rejected_labels)
    trainer._val_examples = [trainer.train]
    correct_prediction = {trainer.task.prediction_key: [[*WINDOW_SECONDS, 1.0]]}
    trainer.predict_examples = lambda weights, examples: [correct_prediction] * 16
    assert trainer._compute_validation_score({}) == pytest.approx(50)


class FullDropoutModel(nn.Module):
    """Dropout at rate 1 blocks the gradient of `weight`. `bias` exists only in training."""

    @nn.compact
    def __call__(self, batch, train):
        weight = self.param("weight", nn.initializers.ones, ())
        output = nn.Dropout(1.0, deterministic=not train)(weight + 0 * batch.sentence[:, 0])
        return output + self.param("bias", nn.initializers.zeros, ()) if train else output


def test_trainer_enables_dropout_only_in_training(tmp_path):
    overrides = {"devices": 1, "optimizer.weight_decay": 0.0}
    trainer = make_minimal_trainer(tmp_path, 8, FullDropoutModel, **overrides)
    weights = trainer.fit("train", trainer.train, epochs=1).weights
    assert weights["params"]["weight"] == 1
    assert weights["params"]["bias"] > 0
    assert trainer.apply(weights, make_random_batch([0, 0])).tolist() == [1, 1]
