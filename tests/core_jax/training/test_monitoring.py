"""Tests the step rows, the timer and the profiler in the loop of a one-parameter model."""

import gzip
import json

import jax
import numpy as np
import pytest

from core_jax.training import loop, timing
from core_jax.training.stage_files import read_epoch_log, read_run_cost, read_step_log
from tests.helpers.minimal_trainer import make_minimal_trainer

STEPS_PER_EPOCH = 10


def fit_stage(workdir, **overrides):
    """Trains three epochs with SGD, and returns the trainer and the stage's result."""
    overrides |= {"optimizer.name": "sgd", "optimizer.learning_rate": 0.01}
    overrides["schedule.name"] = "constant"
    trainer = make_minimal_trainer(
        workdir, 8 * STEPS_PER_EPOCH, batch_size=8, devices=1, epochs=3, **overrides
    )
    return trainer, trainer.fit("train", trainer.train)


@pytest.fixture
def clock(monkeypatch):
    """A list whose only item is the time that the timer reads."""
    seconds = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: seconds[0])
    return seconds


def test_step_rows_hold_each_steps_values_for_any_dispatch_size(tmp_path, monkeypatch):
    trainer, _ = fit_stage(tmp_path / "all", log_every_steps=1)
    rows = read_step_log(trainer.workdir / "steps.jsonl")
    assert all(row.pop("steps_per_second") > 0 for row in rows)

    batch = jax.device_get(trainer.get_batch(0))
    inputs = batch.clips[batch.video, 0, 0] * batch.sentence[:, 0]
    errors = inputs - batch.target["windows"][:, 0, 0]  # The weight starts at 1.
    assert rows[0] == {
        "stage": "train",
        "epoch": 1,
        "step": 1,
        "loss": pytest.approx(np.mean(errors**2), rel=1e-4),
        "learning_rate": pytest.approx(0.01),
        "grad_norm": pytest.approx(abs(np.mean(2 * errors * inputs)), rel=1e-4),
    }
    for epoch_row in read_epoch_log(trainer.workdir / "log.jsonl"):
        losses = [row["loss"] for row in rows if row["epoch"] == epoch_row["epoch"]]
        assert epoch_row["loss"] == pytest.approx(np.mean(losses))
        assert epoch_row.keys() == {"stage", "epoch", "step", "loss"}
    assert read_run_cost(trainer.workdir).training_seconds > 0

    monkeypatch.setattr(loop, "TARGET_DISPATCH_SECONDS", 1e9)
    trainer, _ = fit_stage(tmp_path / "some", log_every_steps=4)
    sparse_rows = read_step_log(trainer.workdir / "steps.jsonl")
    assert all(row.pop("steps_per_second") > 0 for row in sparse_rows)
    assert sparse_rows == rows[3::4]


def test_profiler_records_requested_steps_once_after_compilation(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "TARGET_DISPATCH_SECONDS", 0)  # One step in each dispatch.
    trainer, _ = fit_stage(tmp_path, profile_steps=3, log_every_steps=0)
    trainer.fit("second", trainer.train)
    [trace_path] = tmp_path.glob("tensorboard/*/plugins/profile/*/*.trace.json.gz")
    events = json.loads(gzip.decompress(trace_path.read_bytes()))["traceEvents"]
    names = [event.get("name", "") for event in events]
    assert sum(name.endswith("::ExecutePrepare") for name in names) == 3
    assert not any("backend_compile" in name for name in names)
    assert not (tmp_path / "steps.jsonl").exists()


def test_profiler_stops_at_end_of_shorter_stage(tmp_path):
    trainer, _ = fit_stage(tmp_path, profile_steps=1000)
    assert not trainer.monitor.profiler.is_recording
    assert len(list(tmp_path.glob("tensorboard/train/plugins/profile/*/*.xplane.pb"))) == 1


def test_timer_excludes_compilation_and_validation(clock):
    timer = timing.StepTimer(start_step=100)
    function = jax.jit(lambda x: x + 1)
    for seconds in (60, 2):  # Only the first call compiles.
        with timer.exclude_compilation():
            function(0.0)
            clock[0] += seconds
    with timer.exclude_time():
        clock[0] += 30
    assert timer.measure_speed(110) == 5
    assert timer.elapsed_seconds == 2


def test_timer_measures_speed_over_minimum_interval(clock):
    timer = timing.StepTimer(start_step=0)
    speeds = []
    for clock[0], step in [(0.5, 10), (1.0, 30), (1.001, 40), (3.0, 50)]:
        speeds.append(timer.measure_speed(step))
    assert speeds == [20, 30, 30, 10]
