"""Trains a sweep with one row that evaluates another row's model on a second dataset."""

import dataclasses

import pytest

from core_jax.errors import UserError
from core_jax.io import files
from tests.helpers.mock_sweeps import write_moment_dataset
from tests.helpers.written_runs import make_moment_labels, write_random_dataset
from vidsift.report import report
from vidsift.sweep import Row, Sweep, run_sweep

ZERO_SHOT_RUN_PATH = "runs/zero-shot/seed0"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The second dataset has the same test split, and the training videos as the split `seen`."""
    directory = tmp_path_factory.mktemp("data")
    other_data = write_random_dataset(
        directory / "other", test=make_moment_labels("b"), seen=make_moment_labels("a")
    )
    rows = [
        Row("Trained", "moments", write_moment_dataset(directory / "moments")),
        Row("Zero-shot", None, other_data, start="Trained"),
    ]
    overrides = {"epochs": 1, "model.members": 1, "model.width": 8, "devices": 1}
    return Sweep("Zero-shot", rows, overrides=overrides)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("sweep")


@pytest.fixture(scope="module")
def results(sweep, workdir):
    return run_sweep(sweep, workdir)


def test_zero_shot_row_is_compared_with_trained_row(results, workdir):
    assert not results.failures
    trained_row, zero_shot_row = results.tables[0].rows
    score = files.read_json(workdir / ZERO_SHOT_RUN_PATH / "metrics.json")["test"]["mIoU"]
    assert zero_shot_row.compute_mean("mIoU") == score
    assert zero_shot_row.difference.value == pytest.approx(score - trained_row.compute_mean("mIoU"))


def test_notes_warn_of_evaluation_on_training_videos(results):
    _, seen_table = results.tables
    assert [row.name for row in seen_table.rows] == ["Zero-shot"]
    assert "Zero-shot (100% of the labels)" in results.notes[-1]


def test_rerun_returns_same_results(sweep, results, workdir):
    assert run_sweep(sweep, workdir) == results


def test_zero_shot_report_shows_curves_of_trained_run(results, workdir):
    assert "Training loss" in report(workdir / ZERO_SHOT_RUN_PATH).read_text()


def test_rerun_rejects_changed_dataset(sweep, results, workdir):
    trained_row, zero_shot_row = sweep.rows
    rows = [trained_row, dataclasses.replace(zero_shot_row, data=trained_row.data)]
    with pytest.raises(UserError, match="the dataset differs"):
        run_sweep(dataclasses.replace(sweep, rows=rows), workdir)
