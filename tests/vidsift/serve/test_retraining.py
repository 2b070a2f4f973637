"""Tests the command that retrains a run with its verdicts."""

import json
import shlex

import pytest

from core_jax.errors import UserError
from tests.helpers import written_runs
from tests.helpers.serving import write_moment_run
from vidsift.commands.train import parse_config_overrides
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.runs.user_code import serialize_config
from vidsift.serve.retraining import retraining


def test_retraining_reproduces_the_config_with_the_verdicts(moment_run):
    verdicts_path = moment_run / "it's $HOME.csv"
    plan = retraining(moment_run, verdicts_path)
    _, _, config_flag, *override_flags, _ = shlex.split(plan.command)
    assert plan.is_complete_command
    assert config_flag == "--config=moments:recorrect"
    assert len(override_flags) == 3  # `data`, `epochs` and `labels.review`.
    expected_config = RunDirectory(moment_run).read_manifest().config
    expected_config["labels"]["review"] = str(verdicts_path)
    config = load_config("moments:recorrect", parse_config_overrides(override_flags))
    assert serialize_config(config.to_dict()) == expected_config


def test_retraining_selects_an_unused_workdir(moment_run):
    (moment_run.parent / "moments-reviewed").mkdir()
    plan = retraining(moment_run, moment_run / "verdicts.csv")
    assert str(plan.workdir) == f"{moment_run}-reviewed-2"
    assert shlex.split(plan.command)[-1] == f"--workdir={plan.workdir}"


def test_retraining_lists_only_the_changed_flags_for_user_code(moment_run):
    run_directory = RunDirectory(moment_run)
    manifest = run_directory.read_manifest()
    manifest.config["model"]["name"] = "config:CustomModel"
    run_directory.write_manifest(manifest)
    verdicts_path = moment_run / "it's $HOME.csv"
    plan = retraining(moment_run, verdicts_path)
    assert not plan.is_complete_command
    expected_flags = [f"--config.labels.review={verdicts_path}", f"--workdir={moment_run}-reviewed"]
    assert shlex.split(plan.command) == expected_flags


def test_retraining_resolves_a_relative_init_from(moment_run, tmp_path):
    dataset_path = RunDirectory(moment_run).read_manifest().config["data"]
    config = load_config("moments", {"data": dataset_path})
    config.init_from = str(moment_run)
    tuned_run = written_runs.write_finished_run(config, tmp_path / "runs/tuned", lambda _: (0, 1))
    manifest = tuned_run.read_manifest()
    manifest.config["init_from"] = "moments"  # As if it had been trained from within `tmp_path`.
    tuned_run.write_manifest(manifest)
    verdicts_path = moment_run / "verdicts.csv"
    command = retraining(tuned_run.path, verdicts_path).command
    assert f"--config.init_from={moment_run}" in shlex.split(command)
    moment_run.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="weights in moments, which are missing"):
        retraining(tuned_run.path, verdicts_path)


def test_retraining_reports_a_restored_label_that_the_dataset_lacks(tmp_path):
    run = write_moment_run(tmp_path)
    metadata_path = tmp_path / "moment-data/vidsift.json"
    metadata = json.loads(metadata_path.read_text())
    metadata["verdicts"] = {"a0.0": {"verdict": "irrelevant"}}  # As `prepare --review` records it.
    metadata_path.write_text(json.dumps(metadata))
    (run / "verdicts.csv").write_text("qid,verdict\na0.0,correct\n")
    with pytest.raises(UserError, match="Run `vidsift prepare` again with --review="):
        retraining(run, run / "verdicts.csv")


def test_retraining_reports_a_missing_dataset(tmp_path):
    run = write_moment_run(tmp_path)
    (tmp_path / "moment-data").rename(tmp_path / "moved")
    with pytest.raises(UserError, match="dataset is missing or has changed"):
        retraining(run, run / "verdicts.csv")
