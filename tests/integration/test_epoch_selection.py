"""Tests extending a run, early stopping, and selecting an epoch or a setting on `val`."""

import csv
import shutil

import numpy as np
import pytest

from core_jax.errors import UserError
from core_jax.trainer import Trainer
from core_jax.training.checkpoints import load_weights
from tests.helpers.tiny_runs import assert_close, train_tiny_run, write_learnable_dataset
from tests.helpers.written_runs import (
    make_moment_labels,
    make_predictor_with_iou,
    write_finished_run,
    write_random_dataset,
)
from vidsift import training
from vidsift.cli import main
from vidsift.report import report
from vidsift.runs.directory import RunDirectory
from vidsift.sweep import Results


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    """A moment retrieval dataset that has a `val` split."""
    return write_learnable_dataset(tmp_path_factory.mktemp("data"), "moments", val_fraction=0.25)


@pytest.fixture(scope="module")
def two_epoch_run(dataset_path, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    train_at_constant_rate(dataset_path, workdir, epochs=2)
    return workdir


def train_at_constant_rate(dataset_path, workdir, **overrides):
    return train_tiny_run("moments", dataset_path, workdir, schedule__name="constant", **overrides)


def replace_validation_scores(monkeypatch, scripted_scores):
    """Makes validation return `scripted_scores`. Returns a list that receives the true scores."""
    compute_score = Trainer._compute_validation_score
    remaining_scores = iter(scripted_scores)
    true_scores = []

    def get_scripted_score(self, variables):
        true_scores.append(compute_score(self, variables))
        return next(remaining_scores)

    monkeypatch.setattr(Trainer, "_compute_validation_score", get_scripted_score)
    return true_scores


def test_extended_run_equals_longer_run_at_constant_rate(dataset_path, two_epoch_run, tmp_path):
    longer_run = RunDirectory(tmp_path / "longer")
    extended_run = RunDirectory(shutil.copytree(two_epoch_run, tmp_path / "extended"))
    expected_metrics = train_at_constant_rate(dataset_path, longer_run.path, epochs=4)
    assert train_at_constant_rate(dataset_path, extended_run.path, epochs=4) == expected_metrics
    assert_close(load_weights(extended_run.weights_path), load_weights(longer_run.weights_path), 0)
    assert extended_run.read_log() == longer_run.read_log()
    archived_run = RunDirectory(extended_run.path / "after_2_epochs")
    assert archived_run.read_metrics() == RunDirectory(two_epoch_run).read_metrics()
    with pytest.raises(UserError, match=r"epochs is 4 in run\.json, but 3 was requested"):
        train_at_constant_rate(dataset_path, extended_run.path, epochs=3)


def test_extended_run_grows_memory_bank(datasets, tmp_path):
    for epochs in (2, 3):
        train_tiny_run(
            "moments:recorrect", datasets["moments"], tmp_path, epochs=epochs, method__warm_up=0.0
        )
    [memory_banks] = load_weights(tmp_path / "stages/train/weights.msgpack")["memory"]
    filled_mask = memory_banks[..., 1] > memory_banks[..., 0]
    assert filled_mask.sum(axis=-1).max() == 4


def test_val_selects_epoch(dataset_path, tmp_path, monkeypatch):
    true_scores = replace_validation_scores(monkeypatch, [0, 1] + [0] * 11)
    metrics = train_tiny_run(
        "moments",
        dataset_path,
        tmp_path,
        epochs=12,
        model__input_dropout=0.0,
        model__dropout=0.0,
        model__text_dropout=0.0,
        optimizer__learning_rate=0.02,
    )
    assert metrics["val"]["mIoU"] == pytest.approx(true_scores[1])
    assert true_scores[-1] > true_scores[1]


def test_patience_stops_on_selected_metric(dataset_path, tmp_path, monkeypatch):
    true_scores = replace_validation_scores(monkeypatch, [0, 1, 5, 2, 5, 9])
    metrics = train_at_constant_rate(dataset_path, tmp_path, epochs=9, patience=2, metric="mAP")
    assert [row["val"] for row in RunDirectory(tmp_path).read_log()] == [1, 5, 2, 5]
    assert metrics["val"]["mAP"] == true_scores[4]
    assert metrics["val"]["mIoU"] != true_scores[4]


def test_train_rejects_unknown_metric(dataset_path, tmp_path):
    with pytest.raises(UserError, match=r"config.metric must be one of .*R1@0.7"):
        train_at_constant_rate(dataset_path, tmp_path, metric="R1")


def test_patience_requires_val_split(datasets, tmp_path):
    with pytest.raises(UserError, match="need a val split"):
        train_tiny_run("qa", datasets["qa"], tmp_path, patience=2)


def test_sweep_shows_test_score_only_for_setting_selected_on_val(tmp_path, monkeypatch, capsys):
    dataset_path = write_random_dataset(
        tmp_path / "data",
        train=make_moment_labels("a"),
        val=make_moment_labels("v"),
        test=make_moment_labels("t"),
    )

    def write_run_with_reversed_test_score(config, workdir, **_):
        """Writes a run whose IoU is the learning rate on `val`, and 1 minus that on `test`."""

        def predict(label):
            rate = config.optimizer.learning_rate
            iou = rate if label.video.startswith("v") else 1 - rate
            return make_predictor_with_iou(iou)(label)

        write_finished_run(config, workdir, predict)

    monkeypatch.setattr(training, "train_and_evaluate", write_run_with_reversed_test_score)
    monkeypatch.setattr(
        "core_jax.distributed.initialization.enable_compilation_cache", lambda: None
    )
    workdir = tmp_path / "sweep"
    arguments = ["sweep", "--config=moments", f"--data={dataset_path}", f"--workdir={workdir}"]
    assert main([*arguments, "--vary", "optimizer.learning_rate=0.27,0.6, 0.43"]) == 0
    val_table, test_table = Results.from_directory(workdir).tables
    assert [row.compute_mean("mIoU") for row in val_table.rows] == pytest.approx([27, 60, 43])
    [selected_row] = test_table.rows
    assert selected_row.name == "optimizer.learning_rate=0.6"
    assert round(selected_row.compute_mean("mIoU")) == 40
    for output in (capsys.readouterr().out, report(workdir).read_text()):
        assert "40.00" in output
        assert "73.00" not in output
        assert "57.00" not in output


def test_run_writes_label_scores_in_ascending_order(two_epoch_run):
    with (two_epoch_run / "scores/test.csv").open() as file:
        scores = [float(row["mIoU"]) for row in csv.DictReader(file)]
    assert len(scores) == 18
    assert scores == sorted(scores)
    expected_mean = RunDirectory(two_epoch_run).read_metrics()["test"]["mIoU"]
    assert np.mean(scores) == pytest.approx(expected_mean, abs=0.01)


def test_score_command_reproduces_label_scores(dataset_path, two_epoch_run, tmp_path):
    annotations_path = dataset_path.parent / "test.csv"
    predictions_path = two_epoch_run / "predictions/test.jsonl"
    output_path = tmp_path / "scores.csv"
    arguments = [str(annotations_path), str(predictions_path), f"--per-label={output_path}"]
    assert main(["score", "moments", *arguments]) == 0
    assert output_path.read_text() == (two_epoch_run / "scores/test.csv").read_text()
