"""Trains tiny runs to check that a control differs from its treatment in only one respect."""

import numpy as np
import pytest

from core_jax.data.sampler import PaddingBuckets
from core_jax.dataset import Dataset
from core_jax.trainer import Trainer
from core_jax.training.checkpoints import load_weights
from tests.helpers.tiny_runs import (
    TINY_MODEL_OPTIONS,
    assert_close,
    make_tiny_overrides,
    train_tiny_run,
    write_learnable_dataset,
)
from vidsift.config import load_config
from vidsift.label_transforms import transform_labels
from vidsift.runs.directory import RunDirectory
from vidsift.sweep import Row, Sweep, controls, run_sweep


@pytest.fixture(scope="module")
def data_with_val(tmp_path_factory):
    return write_learnable_dataset(tmp_path_factory.mktemp("qa"), "qa", val_fraction=0.25)


def test_random_drop_matches_batch_size_and_steps_of_cleaning(datasets, tmp_path, caplog):
    caplog.set_level("INFO", "vidsift")
    common_overrides = {"batch_size": 0, "min_steps_per_epoch": 3, "method__correct": False}
    control_overrides = common_overrides | {"method__clean": False, "labels__drop": 0.4}
    treatment = RunDirectory(tmp_path / "treatment")
    control = RunDirectory(tmp_path / "control")
    train_tiny_run("moments:recorrect", datasets["moments"], treatment.path, **common_overrides)
    train_tiny_run("moments:recorrect", datasets["moments"], control.path, **control_overrides)
    assert caplog.text.count("in batches of 16") == 2
    assert [run.read_log()[-1]["step"] for run in (treatment, control)] == [4, 4]
    assert treatment.inputs_path.read_text() == control.inputs_path.read_text()


def test_self_paced_control_matches_last_stage(datasets, tmp_path, monkeypatch):
    original_fit = Trainer.fit
    masked_video_counts = []

    def count_masked_videos(trainer, stage_name, examples, **options):
        masked_video_counts.append(int((examples.video_indices < 0).sum()))
        return original_fit(trainer, stage_name, examples, **options)

    monkeypatch.setattr(Trainer, "fit", count_masked_videos)
    method_overrides = {"epochs": 3, "method.share": 0.25, "method.max_rounds": 2}
    treatment_row = Row("Paced", "qa:self_paced", datasets["qa"], method_overrides)
    _, control_row = controls(Row("Plain", "qa", datasets["qa"]), treatment_row)
    overrides = {f"model.{name}": value for name, value in TINY_MODEL_OPTIONS["attend"].items()}
    sweep = Sweep("", [treatment_row, control_row], overrides=overrides | {"devices": 1})
    [table] = run_sweep(sweep, tmp_path).tables
    assert masked_video_counts == [0, 12, 12]
    assert [row.compute_mean("removed") for row in table.rows] == [25, 25]
    treatment, control = (RunDirectory(tmp_path / row.run_paths[0]) for row in table.rows)
    assert control.read_log()[-1]["step"] == treatment.read_log()[-1]["step"]
    assert control.read_manifest().config["seeds_of"] == "round2"


def test_seeds_of_reproduces_weights_of_named_stage(datasets, tmp_path, monkeypatch):
    # A stage that is not the last pads its batches more, which would change the rounding of sums.
    monkeypatch.setattr(
        PaddingBuckets, "select_video_count", lambda _, required_count, *__, **___: required_count
    )
    train_tiny_run("qa:self_paced", datasets["qa"], tmp_path / "staged", method__share=0.0)
    train_tiny_run("qa", datasets["qa"], tmp_path / "plain", seeds_of="round1")
    staged_weights = load_weights(tmp_path / "staged/weights.msgpack")
    assert_close(staged_weights, load_weights(tmp_path / "plain/weights.msgpack"), 0)


def test_synthetic_noise_applies_to_val_unless_disabled(data_with_val):
    def make_val_labels(**changes):
        overrides = make_tiny_overrides("qa", data_with_val, labels__spoil=0.5, **changes)
        config = load_config("qa", overrides)
        return transform_labels(Dataset(data_with_val), config.to_dict()).val_split.labels

    clean_labels = Dataset(data_with_val).split("val").labels
    assert make_val_labels(labels__spoil_val=False) == clean_labels
    is_changed = [noisy != clean for noisy, clean in zip(make_val_labels(), clean_labels)]
    assert 0.2 < np.mean(is_changed) < 0.8


def test_training_selects_epoch_on_noisy_val(data_with_val, tmp_path):
    metrics = train_tiny_run("qa", data_with_val, tmp_path, labels__spoil=0.5)
    best_score = max(row["val"] for row in RunDirectory(tmp_path).read_log())
    assert metrics["noisy_val"]["accuracy"] == pytest.approx(best_score)
