"""Tests the step log, and the TensorBoard events with TensorBoard's own reader."""

import contextlib
import errno
import json
import math

import pytest
from etils import epath
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from core_jax.io import files
from core_jax.training.metric_writers import StageMetricWriter
from core_jax.training.stage_files import read_step_log
from core_jax.training.trackers import Tracker


def open_writer(workdir, stage_name="train", start_step=0):
    writer = StageMetricWriter(epath.Path(workdir), stage_name, start_step, Tracker())
    return contextlib.closing(writer)


def make_rows(*steps, loss=1.0):
    return [{"epoch": 1, "step": step, "loss": loss} for step in steps]


def read_step_losses(workdir):
    rows = read_step_log(workdir / "steps.jsonl")
    return [(row["stage"], row["step"], row["loss"]) for row in rows]


def read_scalars(reader, tag):
    return [(event.step, event.value) for event in reader.Reload().Scalars(tag)]


def test_metric_writer_supersedes_events_after_resumed_step(tmp_path):
    with open_writer(tmp_path) as writer:
        reader = EventAccumulator(str(tmp_path / "tensorboard/train"))
        for step, loss in [(10, 3.0), (20, 2.0)]:
            writer.write_steps(make_rows(step - 5, loss=loss))
            writer.write_epochs(make_rows(step, loss=loss))
        assert read_scalars(reader, "loss") == [(10, 3), (20, 2)]

    with open_writer(tmp_path, start_step=10) as writer:
        writer.write_steps(make_rows(15))
        writer.write_epochs(make_rows(20))
        assert read_scalars(reader, "loss") == [(10, 3), (20, 1)]
        assert read_scalars(reader, "steps/loss") == [(5, 3), (15, 1)]


def test_step_log_drops_later_and_partial_rows_on_resume(tmp_path):
    for stage_name in ("first", "train"):
        with open_writer(tmp_path, stage_name) as writer:
            writer.write_steps(make_rows(10, 20))
            assert read_step_losses(tmp_path)[-1] == (stage_name, 20, 1)
    with (tmp_path / "steps.jsonl").open("a") as file:
        file.write('{"stage": "train", "ep')

    with open_writer(tmp_path, start_step=10) as writer:
        writer.write_steps(make_rows(20, loss=2.0))
    expected = [("first", 10, 1), ("first", 20, 1), ("train", 10, 1), ("train", 20, 2)]
    assert read_step_losses(tmp_path) == expected


def test_step_log_stores_non_finite_values_as_null(tmp_path):
    with open_writer(tmp_path) as writer:
        writer.write_steps(make_rows(1, loss=math.nan))
    assert json.loads((tmp_path / "steps.jsonl").read_text())["loss"] is None


def test_metric_writer_uploads_whole_files_to_bucket(tmp_path, monkeypatch):
    def is_bucket_path(path):
        return epath.Path(path) == epath.Path(tmp_path)

    monkeypatch.setattr(files, "is_bucket_path", is_bucket_path)
    with open_writer(tmp_path) as writer:
        writer.write_steps(make_rows(10, 20))
        assert not any(tmp_path.iterdir())
        writer.flush_files()
        assert read_step_losses(tmp_path) == [("train", 10, 1), ("train", 20, 1)]
    with open_writer(tmp_path, start_step=10) as writer:
        writer.write_steps(make_rows(20, loss=2.0))
    assert read_step_losses(tmp_path) == [("train", 10, 1), ("train", 20, 2)]
    reader = EventAccumulator(str(tmp_path / "tensorboard/train"))
    assert read_scalars(reader, "steps/loss") == [(10, 1), (20, 2)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_metric_writer_reports_full_disk_of_event_thread(tmp_path):
    with pytest.raises(OSError, match="tensorboard/train") as raised, open_writer(tmp_path) as log:
        log.flush_files()
        [event_path] = (tmp_path / "tensorboard/train").iterdir()
        event_path.unlink()
        event_path.symlink_to("/dev/full")
        log.write_epochs(make_rows(10))
    assert raised.value.errno == errno.ENOSPC
