"""Tests that the datasets and runs of every stored format still open with the same results.

`tests/stored/vN` was written by vidsift when format N was current, and is never regenerated. Its
runs lack `stages` and `tensorboard`, and name their dataset by a relative path. `v3/TASK/models`
has a run of each model that the main runs do not cover.
"""

import json
import shutil
from pathlib import Path

import pytest
import tensorflow_datasets as tfds

from core_jax.audit import is_audit_unedited
from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.schema import FORMAT_VERSION
from tests.helpers.tiny_runs import assert_close, read_test_predictions
from vidsift.config import load_config
from vidsift.report import report
from vidsift.runs import migrations
from vidsift.runs.audit_reader import read_audit_summary
from vidsift.runs.directory import RunDirectory, flatten_config
from vidsift.runs.loading import load_run
from vidsift.training import train_and_evaluate

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def check_stored_predictions(run_path, task, output_directory):
    """Evaluates a run on `./data`, compares with its stored results, and returns its score."""
    output_run = RunDirectory(output_directory)
    metrics = load_run(run_path).evaluate_dataset(Dataset("data"), output_run=output_run)["test"]
    actual_rows = read_test_predictions(output_directory)
    expected_rows = read_test_predictions(run_path)
    if task == "moments":
        actual_windows = [row["pred_relevant_windows"][:3] for row in actual_rows]
        expected_windows = [row["pred_relevant_windows"][:3] for row in expected_rows]
        assert_close(actual_windows, expected_windows, 1e-4)
    else:
        assert actual_rows == expected_rows
    stored_metrics = RunDirectory(run_path).read_metrics()["test"]
    primary_metric = "mIoU" if task == "moments" else "accuracy"
    assert metrics[primary_metric] == pytest.approx(stored_metrics[primary_metric], abs=0.01)
    assert metrics["missing"] == stored_metrics["missing"]
    return stored_metrics[primary_metric]


def copy_stored_run(name, directory):
    """Copies the run and dataset in `tests/stored/NAME` to `directory`, and returns the run."""
    shutil.copytree(STORED_DIRECTORY / name, directory, dirs_exist_ok=True)
    return RunDirectory(directory / "run")


def load_stored_config(run, implicit_defaults=None):
    """Returns the config of a copied `run`, without the values in `implicit_defaults`."""
    stored = json.loads(run.manifest_path.read_text())["config"]
    options = [stored["model"]["name"]]
    if stored["method"]["name"] != "memorise":  # The retrieval model's preset sets this one.
        options.append(stored["method"]["name"])
    config = load_config(f"{stored['task']}:{','.join(options)}")
    fields = flatten_config(stored | {"data": str(run.path.parent / "data")})
    explicit_fields = fields.items() - (implicit_defaults or {}).items()
    config.update_from_flattened_dict(dict(explicit_fields))
    return config


@pytest.mark.parametrize("task", ["moments", "qa"])
@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_stored_run_reproduces_its_results(format_version, task, tmp_path, monkeypatch):
    monkeypatch.chdir(STORED_DIRECTORY / f"v{format_version}" / task)
    assert len(tfds.builder_from_directory("data").as_data_source("train")) == 24
    score = check_stored_predictions(Path("run"), task, tmp_path)
    assert score > 70
    report("run", tmp_path / "report.html")
    assert f"{score:.2f}" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("model", ["simbase", "e_mn", "e_vqa", "e_sa", "e_ss", "retrieval"])
def test_stored_run_of_other_model_reproduces_its_results(model, tmp_path, monkeypatch):
    task = "moments" if model == "simbase" else "qa"
    monkeypatch.chdir(STORED_DIRECTORY / "v3" / task)
    assert check_stored_predictions(Path("models", model), task, tmp_path) > 60


def test_stored_run_without_model_field_loads_with_previous_default(tmp_path, monkeypatch):
    run = copy_stored_run("v4/qa", tmp_path)
    manifest = json.loads(run.manifest_path.read_text())
    assert manifest["config"]["model"].pop("members") != load_config("qa").model.members
    run.manifest_path.write_text(json.dumps(manifest))
    monkeypatch.chdir(tmp_path)
    check_stored_predictions(Path("run"), "qa", tmp_path / "output")


@pytest.mark.parametrize("name", ["v2/moments", "v3/moments", "v3/qa", "v4/moments", "v4/qa"])
def test_stored_audit_is_recognized_as_unedited(name):
    run = RunDirectory(STORED_DIRECTORY / name / "run")
    assert is_audit_unedited(run.audit_csv_path, run.audit_jsonl_path)


@pytest.mark.parametrize("name", ["v2/moments", "v3/qa", "v4/moments", "v4/qa"])
def test_run_with_moved_source_files_needs_allow_code_change(name, tmp_path, caplog):
    run = copy_stored_run(name, tmp_path)
    config = load_stored_config(run)
    with pytest.raises(UserError, match=r"trained: vidsift itself \(another version\)\. Train it"):
        train_and_evaluate(config, run.path)
    assert train_and_evaluate(config, run.path, allow_code_change=True) == run.read_metrics()
    caplog.clear()
    load_run(run.path)
    assert caplog.messages[0].endswith("vidsift itself (another version)")


def test_run_with_moved_source_files_resumes_with_current_digests(tmp_path):
    run = copy_stored_run("v3/qa", tmp_path)
    shutil.rmtree(run.path)
    shutil.copytree(tmp_path / "models/retrieval", run.path)
    expected_accuracy = run.read_metrics()["test"]["accuracy"]
    run.metrics_path.unlink()
    config = load_stored_config(run)
    metrics = train_and_evaluate(config, run.path, allow_code_change=True)
    assert metrics["test"]["accuracy"] == expected_accuracy
    assert "core_jax/loop.py" in run.read_manifest().provenance["code_changed_midway"]
    assert train_and_evaluate(config, run.path) == metrics


def test_run_of_format_1_is_finished_for_its_original_command(tmp_path, caplog):
    run = copy_stored_run("v1/moments", tmp_path)
    config = load_stored_config(run, migrations.FORMAT_2_MODEL_DEFAULTS["span"])
    assert config.optimizer.weight_decay != run.read_manifest().config["optimizer"]["weight_decay"]
    assert train_and_evaluate(config, run.path) == run.read_metrics()
    assert "earlier version" in caplog.text
    config.labels.blank = 0.5
    with pytest.raises(UserError, match=r"labels\.blank is 0\.0 in run\.json"):
        train_and_evaluate(config, run.path)


def test_audit_of_format_1_with_deleted_rows_has_no_summary(tmp_path):
    run = copy_stored_run("v1/moments", tmp_path)
    assert read_audit_summary(run).label_count == 48
    lines = run.audit_csv_path.read_text().splitlines(keepends=True)
    run.audit_csv_path.write_text("".join(lines[:21]))
    assert read_audit_summary(run) is None


def test_fine_tuning_run_of_format_1_omits_later_layers(tmp_path):
    stored_directory = STORED_DIRECTORY / "v1/moments"
    model_config = RunDirectory(stored_directory / "run").read_manifest().config["model"]
    overrides = {
        "data": str(stored_directory / "data"),
        "init_from": str(stored_directory / "run"),
        "epochs": 1,
        "devices": 1,
        "model.members": model_config["members"],
        "model.width": model_config["width"],
    }
    metrics = train_and_evaluate(load_config("moments:supervised", overrides), tmp_path / "run")
    assert metrics["test"]["mIoU"] > 70
    assert "pred_saliency_scores" not in read_test_predictions(tmp_path / "run")[0]


SUBCLASS_CONFIG = """
from morp_jax.models.simbase import SimBase
from vidsift.configs import moments

class NarrowSimBase(SimBase):
    width: int = 8

def get_config():
    config = moments.get_config("simbase")
    config.model = {"name": NarrowSimBase, "fusion_width": 8, "levels": 1}
    return config
"""


def test_stored_subclass_of_builtin_model_keeps_the_defaults_it_was_trained_with(
    datasets, tmp_path
):
    config_path = tmp_path / "narrow.py"
    config_path.write_text(SUBCLASS_CONFIG)
    overrides = {"data": str(datasets["moments"]), "epochs": 1, "clips": 8, "devices": 1}
    run = RunDirectory(tmp_path / "run")
    train_and_evaluate(load_config(str(config_path), overrides), run.path)
    assert load_run(run.path, trust_code=True).predictor.model.unit_clips is True

    # Earlier versions did not record the inherited field, whose default was False.
    manifest = json.loads(run.manifest_path.read_text())
    del manifest["config"]["model"]["unit_clips"]
    run.manifest_path.write_text(json.dumps(manifest))
    model = load_run(run.path, trust_code=True).predictor.model
    assert model.unit_clips is False
    assert model.width == 8
