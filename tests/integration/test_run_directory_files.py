"""Tests that training again keeps the files that the user added to a run or edited in it."""

import os
import shutil
from pathlib import Path

import pytest

from core_jax.errors import UserError
from core_jax.io import files
from tests.helpers.tiny_runs import make_tiny_overrides
from vidsift import training
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory

USER_FILE_NAMES = [
    "predictions/submission.jsonl",
    "predictions/val.jsonl",
    "scores/notes.txt",
    "stages/train/best.msgpack",
    "tensorboard/train/curve.png",
]


def list_files(directory):
    paths = filter(Path.is_file, directory.rglob("[!.]*"))
    return {str(path.relative_to(directory)) for path in paths}


@pytest.fixture
def config(datasets):
    return load_config("qa:retrieval", make_tiny_overrides("qa:retrieval", datasets["qa"]))


def test_fresh_removes_only_unedited_outputs(config, tmp_path):
    config.labels.spoil = 0.2
    training.train_and_evaluate(config, tmp_path)
    stage_file_names = ["stages/train/end.msgpack", "tensorboard/train/events.out.tfevents.17"]
    for name in [*USER_FILE_NAMES, *stage_file_names, "scores/test.csv"]:
        files.write_text(tmp_path / name, "notes")
    run = RunDirectory(tmp_path)
    with run.acquire_lock(run.read_manifest(), overwrite=True):
        assert list_files(tmp_path) == {"run.json", "scores/test.csv", *USER_FILE_NAMES}
        assert not run.is_started


def test_training_backs_up_edited_outputs(config, tmp_path):
    config.labels.spoil = 0.2
    training.train_and_evaluate(config, tmp_path)
    original_names = list_files(tmp_path)
    for name in ("scores/test.csv", "key.csv"):
        (tmp_path / name).write_text("notes")
    config.seed = 1
    training.train_and_evaluate(config, tmp_path, fresh=True)
    backup_names = list_files(tmp_path) - original_names
    assert backup_names == {"scores/test.1.csv", "key.1.csv"}
    assert {(tmp_path / name).read_text() for name in backup_names} == {"notes"}


def test_fresh_keeps_user_files_of_format_3_run(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored/v3/qa/run", tmp_path, dirs_exist_ok=True)
    for name in [*USER_FILE_NAMES, "scores/test.csv"]:
        files.write_text(tmp_path / name, "notes")
    for name in ("predictions/test.jsonl", "metrics.json"):
        os.utime(tmp_path / name, (1e9, 1e9))
    run = RunDirectory(tmp_path)
    with run.acquire_lock(run.read_manifest(), overwrite=True):
        assert list_files(tmp_path) >= {"scores/test.csv", *USER_FILE_NAMES}
        assert not run.get_predictions_path("test").exists()


def test_unfinished_run_resumes_with_its_review_snapshot(config, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "core_jax")
    review_path = tmp_path / "verdicts.csv"
    review_path.write_text("qid,verdict\n0,irrelevant\n")
    config.labels.review = review_path.name
    run = RunDirectory("run")
    training.train_and_evaluate(config, run.path)
    assert run.read_manifest().config["labels"]["review"] == str(review_path)
    original_weights = run.weights_path.read_bytes()

    review_path.write_text("qid,verdict\n0,irrelevant\n1,irrelevant\n")
    with pytest.raises(UserError, match="the review differs"):
        training.train_and_evaluate(config, run.path)
    run.metrics_path.unlink()
    training.train_and_evaluate(config, run.path)
    assert run.weights_path.read_bytes() == original_weights
    assert "resumes with its copy" in caplog.text
    assert f"{review_path}: 0 correct, 1 irrelevant" in caplog.text

    review_path.write_text("qid,verdict\n0,unsure\n")
    with pytest.raises(UserError, match=str(review_path)):
        training.train_and_evaluate(config, run.path, fresh=True)
