"""Tests the host side of the training loop with a one-parameter model."""

import jax
import numpy as np

from core_jax.data.examples import MAX_STEPS_PER_CHUNK
from core_jax.training import loop
from tests.helpers.minimal_trainer import make_minimal_trainer


def record_dispatch_sizes(trainer):
    """Returns a list to which each of the trainer's dispatches appends its number of steps."""
    dispatch_sizes = []
    compile_step = trainer.compile_step

    def compile_recording_step(function, **options):
        compiled = compile_step(function, **options)

        def run_steps(state, indices, device_dataset, start_step, stop_step):
            dispatch_sizes.append(stop_step - start_step)
            return compiled(state, indices, device_dataset, start_step, stop_step)

        return run_steps

    trainer.compile_step = compile_recording_step
    return dispatch_sizes


def test_dispatch_size_does_not_change_results(tmp_path, monkeypatch):
    results = []
    for target_seconds, expected_max_size in [(0, 1), (1e9, MAX_STEPS_PER_CHUNK)]:
        monkeypatch.setattr(loop, "TARGET_DISPATCH_SECONDS", target_seconds)
        workdir = tmp_path / str(target_seconds)
        trainer = make_minimal_trainer(workdir, 1200, batch_size=8, devices=2)
        dispatch_sizes = record_dispatch_sizes(trainer)
        weights = trainer.fit("train", trainer.train, epochs=2).weights
        results.append((jax.device_get(weights), (workdir / "log.jsonl").read_text()))
        assert sum(dispatch_sizes) == 300
        assert max(dispatch_sizes) == expected_max_size
    assert results[0] == results[1]


def test_early_stopping_ranks_nan_score_last(tmp_path):
    trainer = make_minimal_trainer(tmp_path, 16, devices=1)
    trainer.config = trainer.config | {"patience": 2}
    scores = [np.nan, 1.0, 2.0, np.nan, 0.0, 9.0]
    epoch_weights = []

    def get_next_score(weights):
        epoch_weights.append(jax.device_get(weights))
        return scores[len(epoch_weights) - 1]

    trainer.val_split = trainer.train_split
    trainer._compute_validation_score = get_next_score
    weights = jax.device_get(trainer.fit("train", trainer.train, epochs=6).weights)
    assert len(epoch_weights) == 5
    assert weights == epoch_weights[2]
    assert weights != epoch_weights[0]
