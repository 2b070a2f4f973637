"""Tests runs that are killed, run out of disk space, or are distributed over two processes."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time

import pytest

from core_jax.errors import UserError
from core_jax.training.checkpoints import StageCheckpointer, load_weights
from tests.helpers.tiny_runs import (
    assert_close,
    make_tiny_overrides,
    read_test_predictions,
    train_tiny_run,
)
from vidsift.runs.directory import RunDirectory

# Adam would amplify the rounding errors of a gradient that is exactly zero into full steps.
SGD_OVERRIDES = {"optimizer__name": "sgd", "optimizer__learning_rate": 0.05}
RESULT_FILENAMES = (
    "weights.msgpack",
    "predictions/test.jsonl",
    "audit.csv",
    "log.jsonl",
    "metrics.json",
)
TIMEOUT_SECONDS = 300


def start_training_process(spec, dataset_path, workdir, *flags, environment=None, **overrides):
    """Starts `vidsift train`. With this process's environment, it shares the compilation cache."""
    config_flags = [
        f"--config.{name}={value}"
        for name, value in make_tiny_overrides(spec, dataset_path, **overrides).items()
    ]
    command = [sys.executable, "-m", "vidsift", "train", f"--config={spec}", f"--workdir={workdir}"]
    return subprocess.Popen(
        [*command, *config_flags, *flags],
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_until_file_exists(process, directory, pattern):
    """Polls `directory` for a match of `pattern`, and fails if `process` exits first."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not any(directory.glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def read_result_files(workdir):
    paths = {name: workdir / name for name in RESULT_FILENAMES}
    return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


def read_steps_without_speed(workdir):
    rows = RunDirectory(workdir).read_step_log()
    return [row | {"steps_per_second": None} for row in rows]


def get_task_name(spec):
    return spec.partition(":")[0]


@pytest.mark.parametrize(
    ("spec", "stage_name"),
    [
        ("moments:recorrect", "train"),
        ("moments:sift", "train"),
        ("qa:self_paced", "round2"),
        ("qa:sift", "fold2"),
    ],
)
def test_run_killed_during_checkpoint_resumes_bit_identically(spec, stage_name, datasets, tmp_path):
    dataset_path = datasets[get_task_name(spec)]
    overrides = {"epochs": 3, "log_every_steps": 1}
    train_tiny_run(spec, dataset_path, tmp_path / "reference", **overrides)
    workdir = tmp_path / "killed"
    with start_training_process(
        spec, dataset_path, workdir, **overrides, checkpoint_seconds=0
    ) as process:
        wait_until_file_exists(process, workdir, f"stages/{stage_name}/checkpoints/[4-9].*tmp*")
        process.kill()
    assert not (workdir / "metrics.json").exists()
    train_tiny_run(spec, dataset_path, workdir, **overrides)
    assert read_result_files(workdir) == read_result_files(tmp_path / "reference")
    expected_steps = read_steps_without_speed(tmp_path / "reference")
    assert expected_steps and read_steps_without_speed(workdir) == expected_steps


def test_run_stopped_by_sigterm_resumes_on_other_devices(datasets, tmp_path, caplog):
    dataset_path = datasets["moments"]
    overrides = {**SGD_OVERRIDES, "epochs": 150, "optimizer__learning_rate": 1e-3}
    train_tiny_run("moments", dataset_path, tmp_path / "reference", **overrides)
    workdir = tmp_path / "stopped"
    with start_training_process("moments", dataset_path, workdir, **overrides) as process:
        wait_until_file_exists(process, workdir, "log.jsonl")
        process.terminate()
        assert "the same command resumes" in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM

    caplog.set_level("INFO", "core_jax")
    train_tiny_run("moments", dataset_path, workdir, **overrides, devices=2, resident_gb=0.0)
    assert "resuming at step" in caplog.text
    expected_weights = load_weights(tmp_path / "reference/weights.msgpack")
    assert_close(load_weights(workdir / "weights.msgpack"), expected_weights, 1e-3)


def test_run_on_full_disk_keeps_last_checkpoint(datasets, tmp_path, monkeypatch, caplog):
    train_tiny_run("qa", datasets["qa"], tmp_path / "reference")
    save_checkpoint = StageCheckpointer.save_checkpoint

    def save_with_file_size_limit(self, arrays, loop_state):
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        if loop_state.step > 3:  # After the first epoch, large writes fail as on a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, hard_limit))
        try:
            save_checkpoint(self, arrays, loop_state)
            self.wait_until_finished()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))

    workdir = tmp_path / "full"
    with monkeypatch.context() as patch:
        patch.setattr(StageCheckpointer, "save_checkpoint", save_with_file_size_limit)
        with pytest.raises(UserError, match="could not write a checkpoint"):
            train_tiny_run("qa", datasets["qa"], workdir, checkpoint_seconds=0.0)
    assert "Traceback" not in caplog.text
    assert (workdir / "stages/train/checkpoints/3").is_dir()
    train_tiny_run("qa", datasets["qa"], workdir)
    assert read_result_files(workdir) == read_result_files(tmp_path / "reference")


def train_on_two_hosts(spec, dataset_path, workdir):
    """Trains with two local processes of one device each, which connect over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--hosts=2"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    overrides = {**SGD_OVERRIDES, "devices": 0, "checkpoint_seconds": 0.5}
    processes = [
        start_training_process(
            spec, dataset_path, workdir, *flags, host_flag, environment=environment, **overrides
        )
        for host_flag in ("--host=0", "--host=1")
    ]
    try:
        for process in processes:
            _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
            assert process.returncode == 0, stderr
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("spec", ["moments:simbase,recorrect", "qa:self_paced", "qa:co_teaching"])
def test_run_on_two_hosts_matches_one_host(spec, datasets, tmp_path):
    dataset_path = datasets[get_task_name(spec)]
    reference_workdir = tmp_path / "reference"
    train_tiny_run(spec, dataset_path, reference_workdir, **SGD_OVERRIDES)
    workdir = tmp_path / "distributed"
    train_on_two_hosts(spec, dataset_path, workdir)

    manifest = json.loads((workdir / "run.json").read_text())
    assert manifest["provenance"]["hardware"]["hosts"] == 2
    for stage_directory in (reference_workdir / "stages").iterdir():
        # A stage's file holds its weights and its memory banks.
        stage_result = load_weights(workdir / "stages" / stage_directory.name / "weights.msgpack")
        assert_close(stage_result, load_weights(stage_directory / "weights.msgpack"), 1e-4)
    predictions = read_test_predictions(workdir)
    expected_predictions = read_test_predictions(reference_workdir)
    if get_task_name(spec) == "qa":
        assert predictions == expected_predictions
    else:
        top_windows = [row["pred_relevant_windows"][0] for row in predictions]
        expected_windows = [row["pred_relevant_windows"][0] for row in expected_predictions]
        assert_close(top_windows, expected_windows, 2e-3)
