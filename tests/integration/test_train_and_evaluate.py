"""Tests that whole runs learn, fine-tune, apply their methods and protect their directory."""

import csv

import numpy as np
import pytest

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.step import Objective
from core_jax.trainer import Outcome
from core_jax.training.checkpoints import StageCheckpointer, load_weights
from tests.helpers.tiny_runs import (
    assert_close,
    make_tiny_overrides,
    read_test_predictions,
    train_tiny_run,
    write_learnable_dataset,
)
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.runs.loading import load_run
from vidsift.scoring import score_files
from vidsift.training import train_and_evaluate

# With these overrides, a tiny model fits the tiny datasets.
CONVERGENT_OVERRIDES = {
    "epochs": 40,
    "model__input_dropout": 0.0,
    "model__dropout": 0.0,
    "model__text_dropout": 0.0,
    "optimizer__learning_rate": 0.02,
}
FINE_TUNING_OVERRIDES = {"epochs": 1, "optimizer__learning_rate": 1e-4}


@pytest.fixture(scope="module")
def converged_run(datasets, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("converged")
    train_to_convergence("moments", datasets["moments"], workdir)
    return workdir


@pytest.fixture(scope="module")
def other_dataset(tmp_path_factory):
    return write_learnable_dataset(tmp_path_factory.mktemp("other"), "moments", seed=1)


def train_to_convergence(spec, dataset_path, workdir, **overrides):
    return train_tiny_run(spec, dataset_path, workdir, **CONVERGENT_OVERRIDES, **overrides)


def read_column(path, name):
    with path.open() as file:
        return [row[name] for row in csv.DictReader(file)]


def read_top_windows(workdir):
    return [row["pred_relevant_windows"][0] for row in read_test_predictions(workdir)]


def test_moment_model_learns(converged_run):
    assert RunDirectory(converged_run).read_metrics()["test"]["mIoU"] > 70


def test_run_metrics_match_score_files(converged_run, datasets):
    metrics = RunDirectory(converged_run).read_metrics()["test"]
    assert metrics.pop("seen_in_training") == 0
    annotations_path = datasets["moments"].parent / "test.csv"
    predictions_path = converged_run / "predictions/test.jsonl"
    assert score_files("moments", annotations_path, predictions_path) == metrics


def test_qa_model_learns(datasets, tmp_path):
    assert train_to_convergence("qa", datasets["qa"], tmp_path)["test"]["accuracy"] > 85


def test_non_visual_model_gives_one_answer_per_question(datasets, tmp_path):
    train_to_convergence("qa:non_visual", datasets["qa"], tmp_path)
    assert len({(row["question"], row["answer"]) for row in read_test_predictions(tmp_path)}) == 2


def test_predictions_are_independent_of_execution_fields(converged_run, datasets, tmp_path):
    trained_run = load_run(converged_run, eval_batch_size=7, devices=3, resident_gb=0)
    trained_run.evaluate_dataset(Dataset(datasets["moments"]), output_run=RunDirectory(tmp_path))
    assert_close(read_top_windows(tmp_path), read_top_windows(converged_run))


def test_train_rejects_workdir_of_different_run(converged_run, datasets, other_dataset):
    original_weights = (converged_run / "weights.msgpack").read_bytes()
    with pytest.raises(UserError, match=r"config\.seed is 0 in run\.json, but 1 was requested"):
        train_to_convergence("moments", datasets["moments"], converged_run, seed=1)
    with pytest.raises(UserError, match="the dataset differs"):
        train_to_convergence("moments", other_dataset, converged_run)
    assert (converged_run / "weights.msgpack").read_bytes() == original_weights


def test_train_rejects_workdir_with_other_files(datasets, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="not empty and holds no run"):
        train_tiny_run("moments", datasets["moments"], tmp_path)


def test_acquire_lock_rejects_second_holder(converged_run):
    run = RunDirectory(converged_run)
    manifest = run.read_manifest()
    original_weights = run.weights_path.read_bytes()
    with run.acquire_lock(manifest), pytest.raises(UserError, match="another process"):
        RunDirectory(converged_run).acquire_lock(manifest).__enter__()
    assert run.weights_path.read_bytes() == original_weights


def test_train_reuses_workdir_of_run_that_failed_before_first_step(datasets, tmp_path):
    with pytest.raises(UserError, match="at least 2"):
        train_tiny_run("qa:sift", datasets["qa"], tmp_path, method__folds=1)
    assert "test" in train_tiny_run("qa:retrieval", datasets["qa"], tmp_path)


@pytest.mark.parametrize(
    ("feature_options", "message"), [({"encoder": "i3d"}, "video encoder"), ({"fps": 1.0}, "fps")]
)
def test_run_rejects_other_features_of_same_width(
    feature_options, message, converged_run, tmp_path
):
    dataset_path = write_learnable_dataset(tmp_path, "moments", **feature_options)
    with pytest.raises(UserError, match=f"run's {message} is not stated"):
        load_run(converged_run).evaluate_dataset(Dataset(dataset_path))
    with pytest.raises(UserError, match=message):
        train_tiny_run("moments", dataset_path, tmp_path / "run", init_from=str(converged_run))


def test_fine_tuning_inherits_pretrained_run(
    converged_run, datasets, other_dataset, tmp_path, caplog
):
    overrides = FINE_TUNING_OVERRIDES | {"init_from": str(converged_run)}
    metrics = train_tiny_run("moments:supervised", other_dataset, tmp_path, **overrides)
    assert metrics["test"]["mIoU"] > 70
    metrics = load_run(tmp_path).evaluate_dataset(Dataset(datasets["moments"]), ["train"])
    assert metrics["train"]["seen_in_training"] == 100
    assert "were trained on" in caplog.text


def test_divergence_keeps_last_finite_checkpoint(datasets, tmp_path):
    # This weight decay multiplies the weights by -79 at each step.
    overrides = {"optimizer__weight_decay": 2e4, "schedule__name": "constant", "epochs": 50}
    with pytest.raises(UserError, match="stopped being finite"):
        train_tiny_run("qa", datasets["qa"], tmp_path, **overrides, checkpoint_seconds=0.0)
    manager = StageCheckpointer(tmp_path / "stages/train/checkpoints")._manager
    checkpoint = manager.restore(manager.latest_step())
    assert np.isfinite(checkpoint.progress["loss"])
    assert all(np.isfinite(array).all() for array in checkpoint.arrays)
    float_arrays = [array for array in checkpoint.arrays if array.dtype == np.float32]
    max_magnitude = max(np.abs(array).max() for array in float_arrays)
    # The largest weight is a normalization scale, which starts at 1.
    assert max_magnitude == pytest.approx(79.0 ** checkpoint.progress["step"], rel=0.05)
    assert not (tmp_path / "metrics.json").exists()


def test_user_method_repeats_stage_name_with_pytree_memory(datasets, tmp_path):
    stage_results = []

    def count_steps(outputs, batch, memory, progress):
        return memory[0] + 1, [memory[1][0], None]

    def train_twice(trainer):
        objective = Objective(trainer.objective.loss, count_steps)
        for epochs in (1, 2):
            memory = (np.int32(0), [np.ones(2), None])
            options = {"objective": objective, "memory": memory, "epochs": epochs}
            stage_results.append(trainer.fit("same", trainer.train, **options))
        return Outcome(stage_results[-1].weights)

    config = load_config("qa", make_tiny_overrides("qa", datasets["qa"]))
    config.method = {"name": train_twice}
    train_and_evaluate(config, tmp_path)
    expected_memories = [(step_count, [np.ones(2), None]) for step_count in (3, 6)]
    assert_close([result.memory for result in stage_results], expected_memories)


def test_self_paced_masks_configured_fraction(datasets, tmp_path):
    overrides = {"method__share": 0.25, "method__max_rounds": 2}
    train_tiny_run("qa:self_paced", datasets["qa"], tmp_path, **overrides)
    assert read_column(tmp_path / "audit.csv", "action") == ["blanked"] * 12 + ["kept"] * 36


def test_self_paced_stops_when_no_label_is_masked(datasets, tmp_path):
    train_tiny_run("qa:self_paced", datasets["qa"], tmp_path, method__share=0.0)
    assert [stage.name for stage in (tmp_path / "stages").iterdir()] == ["round1"]


def test_recorrect_without_modules_equals_plain_training(converged_run, datasets, tmp_path):
    overrides = {f"method__{name}": False for name in ("clean", "adjust", "correct")}
    train_to_convergence("moments:recorrect", datasets["moments"], tmp_path, **overrides)
    expected_weights = load_weights(converged_run / "weights.msgpack")
    assert_close(load_weights(tmp_path / "weights.msgpack"), expected_weights, 0)
    assert set(read_column(tmp_path / "audit.csv", "action")) == {"kept"}


@pytest.mark.parametrize("spec", ["moments:recorrect", "moments:sift", "qa:sift"])
def test_audit_ranks_mismatched_labels_first(spec, datasets, tmp_path):
    task, _, _ = spec.partition(":")
    train_to_convergence(spec, datasets[task], tmp_path, labels__spoil=0.2)
    key_path = tmp_path / "key.csv"
    key = dict(zip(read_column(key_path, "qid"), read_column(key_path, "mismatched")))
    audit_qids = read_column(tmp_path / "audit.csv", "qid")
    ranks = [rank for rank, qid in enumerate(audit_qids) if key[qid] == "1"]
    assert len(ranks) >= 5
    assert np.mean(ranks) < 15  # There are 48 labels.


def test_review_changes_training_labels(datasets, tmp_path):
    review_path = tmp_path / "review.csv"
    review_path.write_text("qid,verdict,corrected_answer\n0,irrelevant,\n1,corrected,yak\n")
    workdir = tmp_path / "run"
    train_tiny_run("qa:retrieval", datasets["qa"], workdir, labels__review=str(review_path))
    trained_run = load_run(workdir)
    assert "yak" in trained_run.predictor.task.answers
    assert len(trained_run.variables["pairs"]["answers"]) == 47


def test_subsampling_reduces_training_labels(datasets, tmp_path):
    overrides = {"labels__fraction": 0.5, "labels__drop": 0.25}
    train_tiny_run("qa:retrieval", datasets["qa"], tmp_path, **overrides)
    assert len(load_run(tmp_path).variables["pairs"]["answers"]) == 18
