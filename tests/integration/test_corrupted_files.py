"""Tests that a truncated file in a run or a dataset gives an error that names it."""

import shutil

import pytest

from core_jax.errors import UserError
from core_jax.training.checkpoints import StageCheckpointer
from tests.helpers.tiny_runs import train_tiny_run
from vidsift.cli import main


class SimulatedCrashError(Exception):
    pass


@pytest.fixture(scope="module")
def run_path(datasets, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    train_tiny_run("qa:self_paced", datasets["qa"], workdir, epochs=1, method__max_rounds=1)
    return workdir


@pytest.mark.parametrize(
    ("command", "relative_path"),
    [
        ("evaluate", "run/weights.msgpack"),
        ("evaluate", "run/inputs.json"),
        ("evaluate", "run/run.json"),
        ("report", "run/metrics.json"),
        ("report", "run/log.jsonl"),
        ("report", "run/audit.jsonl"),
        ("report", "run/predictions/test.jsonl"),
        ("evaluate", "data/test.sentences.npy"),
        ("evaluate", "data/test.index.json"),
        ("evaluate", "data/vidsift.json"),
        ("evaluate", "data/features.json"),
        ("evaluate", "data/dataset_info.json"),
        ("evaluate", "data/vidsift-test.array_record-00000-of-00001"),
    ],
)
def test_command_names_truncated_file(command, relative_path, run_path, datasets, tmp_path, capsys):
    shutil.copytree(run_path, tmp_path / "run")
    shutil.copytree(datasets["qa"], tmp_path / "data")
    path = tmp_path / relative_path
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2 - 3])
    flags = [f"--data={tmp_path / 'data'}"] if command == "evaluate" else []
    assert main([command, str(tmp_path / "run"), *flags]) == 1
    assert f"{path} is damaged" in capsys.readouterr().err


def test_resume_names_truncated_checkpoint(datasets, tmp_path, monkeypatch):
    save_checkpoint = StageCheckpointer.save_checkpoint

    def crash_after_saving(*arguments):
        save_checkpoint(*arguments)
        raise SimulatedCrashError

    with monkeypatch.context() as patch, pytest.raises(SimulatedCrashError):
        patch.setattr(StageCheckpointer, "save_checkpoint", crash_after_saving)
        train_tiny_run("qa", datasets["qa"], tmp_path, checkpoint_seconds=0.0)
    for path in (tmp_path / "stages/train/checkpoints").glob("*/arrays/**/d/*"):
        path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(UserError, match=r"checkpoints is damaged .* Delete that directory"):
        train_tiny_run("qa", datasets["qa"], tmp_path)
