"""Tests `config.trackers` in whole runs, and Weights & Biases in its offline mode."""

import contextlib
import functools
import importlib
import json
import socket
import struct
import sys
import threading

import pytest
from etils import epath

import vidsift
from core_jax.errors import UserError
from core_jax.training.metric_writers import StageMetricWriter
from tests.helpers.tiny_runs import make_tiny_overrides, train_tiny_run
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.tracking import Tracker, WandbTracker, create_tracker
from vidsift.training import train_and_evaluate

WANDB_BLOCK_BYTES = 32768
WANDB_HEADER_BYTES = 7  # Of the file, and of each fragment of a record.
WANDB_LAST_FRAGMENT_TYPES = (1, 4)


class RecordingTracker:
    """Keeps its arguments by method. Its lock, like a connection, cannot be copied."""

    def __init__(self):
        self.lock = threading.Lock()
        self.configs = []
        self.step_rows = []
        self.epoch_rows = []
        self.results = []
        self.log_step = self.step_rows.append
        self.log_epoch = self.epoch_rows.append
        self.finish_run = self.results.append

    def start_run(self, workdir, config):
        self.configs.append(config)


class FailingTracker(Tracker):
    def __init__(self, error_class=ConnectionError):
        self.error_class = error_class

    def log_step(self, row):
        row.clear()
        raise self.error_class


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The `wandb` module, offline, without telemetry or system probes. Its URLs are loopback."""
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
        settings |= {f"_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}
        settings |= {"BASE_URL": url, "_STATS_COREWEAVE_METADATA_BASE_URL": url}
        settings |= {f"{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        module = importlib.import_module("wandb")
        yield module
        module.teardown()


def read_wandb_records(path, record_type):
    """Returns the records of one type in a `.wandb` file, which has LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    records = []
    payload = b""
    offset = WANDB_HEADER_BYTES
    while offset < len(content):
        if -offset % WANDB_BLOCK_BYTES < WANDB_HEADER_BYTES:
            offset += -offset % WANDB_BLOCK_BYTES
        _, length, fragment_type = struct.unpack_from("<IHB", content, offset)
        offset += WANDB_HEADER_BYTES + length
        payload += content[offset - length : offset]
        if fragment_type in WANDB_LAST_FRAGMENT_TYPES:
            records.append(Record.FromString(payload))
            payload = b""
    return [getattr(record, record_type) for record in records if record.HasField(record_type)]


def parse_items(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_wandb_values(path, record_type):
    """Returns the final values of the "config" or the "summary"."""
    records = read_wandb_records(path, record_type)
    return parse_items(item for record in records for item in record.update)


def read_wandb_curve(paths, step_key, value_key):
    rows = [parse_items(row.item) for path in paths for row in read_wandb_records(path, "history")]
    return [(row[step_key], row[value_key]) for row in rows if value_key in row]


def test_trackers_receive_run_without_becoming_part_of_it(datasets, tmp_path, caplog):
    recorder = RecordingTracker()
    trackers = [functools.partial(FailingTracker), recorder]
    metrics = train_tiny_run("qa", datasets["qa"], tmp_path, log_every_steps=2, trackers=trackers)
    run = RunDirectory(tmp_path)
    assert recorder.configs == [run.read_manifest().config]
    assert recorder.step_rows == run.read_step_log()
    assert [row["step"] for row in recorder.step_rows] == [2, 4, 6]
    assert recorder.epoch_rows == run.read_log()
    assert recorder.results == [metrics]
    assert caplog.text.count("FailingTracker.log_step failed") == 1
    assert all(run.read_cost())

    assert run.read_manifest().config["trackers"] == []
    assert not run.list_user_code_files()
    vidsift.load(tmp_path)
    assert train_tiny_run("qa", datasets["qa"], tmp_path, trackers=FailingTracker) == metrics

    with run.acquire_lock(run.read_manifest(), overwrite=True):
        assert [path.name for path in tmp_path.rglob("[!.]*") if path.is_file()] == ["run.json"]


def test_tracker_is_finished_when_run_is_interrupted(datasets, tmp_path):
    recorder = RecordingTracker()
    trackers = (recorder, FailingTracker(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train_tiny_run("qa", datasets["qa"], tmp_path, log_every_steps=1, trackers=trackers)
    assert recorder.results == [None]


@pytest.mark.parametrize(
    ("trackers", "message"),
    [("mlflow", "unknown name 'mlflow'"), (dict, "has a dict"), ("wandb", r"vidsift\[wandb\]")],
)
def test_unusable_tracker_fails_before_training(trackers, message, datasets, tmp_path, monkeypatch):
    overrides = make_tiny_overrides("qa", datasets["qa"], trackers=trackers)
    monkeypatch.setitem(sys.modules, "wandb", None)  # As if it were not installed.
    with pytest.raises(UserError, match=message):
        train_and_evaluate(load_config("qa", overrides), tmp_path)
    assert not any(tmp_path.iterdir())


def test_wandb_run_holds_config_rows_and_metrics_across_resumes(
    wandb, datasets, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_PROJECT", "objects")
    run = RunDirectory(tmp_path / "run")
    for epochs in (2, 3):
        metrics = train_tiny_run(
            "qa", datasets["qa"], run.path, epochs=epochs, log_every_steps=2, trackers="wandb"
        )
        assert wandb.run is None
    paths = sorted(tmp_path.glob("run/wandb/offline-*/*.wandb"), key=lambda p: p.stat().st_mtime)
    first_run, second_run = (read_wandb_records(path, "run")[0] for path in paths)
    assert first_run.run_id == second_run.run_id
    assert second_run.project == "objects"

    assert [row["step"] for row in run.read_step_log()] == [2, 4, 6, 8]
    expected_norms = [(row["step"], row["grad_norm"]) for row in run.read_step_log()]
    assert read_wandb_curve(paths, "train/step", "train/steps/grad_norm") == expected_norms
    expected_losses = [(row["step"], row["loss"]) for row in run.read_log()]
    assert read_wandb_curve(paths, "train/step", "train/loss") == expected_losses
    assert read_wandb_values(paths[1], "config")["epochs"] == 3
    summary = read_wandb_values(paths[1], "summary")
    assert summary["test/accuracy"] == metrics["test"]["accuracy"]
    assert summary["parameter_count"] == run.read_cost().parameter_count


def test_wandb_run_of_user_stays_open_and_syncs_tensorboard(wandb, tmp_path, monkeypatch):
    for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        monkeypatch.setitem(sys.modules, name, None)  # W&B would import PyTorch to patch them.
    workdir = epath.Path(tmp_path)
    with wandb.init(dir=tmp_path, sync_tensorboard=True) as wandb_run:
        tracker = create_tracker(WandbTracker())
        tracker.start_run(workdir, {"seed": 3})
        with contextlib.closing(StageMetricWriter(workdir, "fold1", 0, tracker)) as writer:
            writer.write_steps([{"epoch": 1, "step": 7, "loss": 0.5}])
        tracker.finish_run({})
        assert wandb.run is wandb_run
    paths = list(tmp_path.glob("wandb/offline-*/*.wandb"))
    assert read_wandb_curve(paths, "fold1/step", "fold1/steps/loss") == [(7, 0.5)]
    assert read_wandb_curve(paths, "global_step", "steps/loss") == [(7, 0.5)]
    assert not RunDirectory(workdir).wandb_run_path.exists()
