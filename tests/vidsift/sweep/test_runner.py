"""Tests of running a sweep's trials, with a mock of training."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from core_jax.errors import UserError
from vidsift.report import report
from vidsift.sweep import Row, Sweep, controls, run_sweep
from vidsift.sweep.runner import prepare_sweep_directory, run_trials


def test_run_trials_trains_shared_dependency_once(moment_data, trained_configs, tmp_path):
    rows = [Row("A", "moments", moment_data)]
    rows += [Row(name, "moments", moment_data, start="A") for name in "BC"]
    sweep = Sweep("", rows)
    workdir = prepare_sweep_directory(sweep, tmp_path)
    barrier = threading.Barrier(2)

    def run_worker(trial):
        barrier.wait()
        run_trials(sweep, [trial], workdir)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run_worker, sweep.trials[1:]))
    assert len(trained_configs) == 3
    assert {trial.get_status(workdir) for trial in sweep.trials} == {"finished"}


def test_run_sweep_rejects_directory_with_other_files(moment_data, tmp_path):
    (tmp_path / "table.md").write_text("a user's file")
    with pytest.raises(UserError, match="holds no sweep"):
        run_sweep(Sweep("", [Row("A", "moments", moment_data)]), tmp_path)


def test_run_sweep_configures_controls_from_audit(moment_data, trained_configs, tmp_path):
    rows = [Row("Plain", "moments", moment_data), Row("Cleaned", "moments:recorrect", moment_data)]
    for _ in range(2):
        assert not run_sweep(Sweep("", rows + controls(*rows)), tmp_path).failures
    control_settings = [(config.visual, config.labels.drop) for config in trained_configs[2:]]
    assert control_settings == [(False, 0), (True, 0.3)]


def test_run_sweep_writes_results_if_every_trial_fails(moment_data, tmp_path, monkeypatch):
    monkeypatch.setattr("vidsift.training.train_and_evaluate", lambda *_, **__: 1 / 0)
    run_sweep(Sweep("", [Row("A", "moments", moment_data, point=("A", 1))]), tmp_path)
    assert "Traceback" in (tmp_path / "runs/a/seed0.failed.txt").read_text()
    assert "A, seed 0: ZeroDivisionError" in report(tmp_path).read_text()


def test_importing_sweep_and_report_does_not_import_jax():
    program = "import sys, vidsift.sweep, vidsift.report; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
