"""Training runs with the methods `sift` and `recorrect`."""

import numpy as np
import pytest

from benchmarks.accuracy import exact_labels
from core_jax.data.sampler import build_batch_indices
from core_jax.io.files import read_jsonl
from core_jax.io.tables import write_table
from core_jax.temporal_iou import compute_iou
from core_jax.trainer import Trainer
from morp_jax.loss import CLIP_LOG_ODDS_KEY
from morp_jax.methods import boundary_errors, window_correction
from tests.helpers.tiny_runs import train_tiny_run
from vidsift.cli import main

# With these overrides, a tiny model fits the tiny dataset.
FITTING_OVERRIDES = {
    "epochs": 60,
    "model__dropout": 0.0,
    "model__input_dropout": 0.0,
    "model__text_dropout": 0.0,
    "optimizer__learning_rate": 0.01,
    "optimizer__weight_decay": 0.0,
}


class TrainingStarted(Exception):
    """Ends a run whose test needs only what the method passes to `Trainer.fit`."""


def read_audit(workdir):
    """Returns the rows of a run's audit, in the order of the labels."""
    return sorted(read_jsonl(workdir / "audit.jsonl"), key=lambda row: int(row["qid"]))


def get_audit_windows(audit_rows):
    """Returns the labels' original windows and their final ones."""
    original_windows = np.array([(row["start"], row["end"]) for row in audit_rows], float)
    final_windows = np.array([(row["new_start"], row["new_end"]) for row in audit_rows], float)
    return original_windows, final_windows


def test_sift_with_detr_learns_and_keeps_clean_windows(datasets, tmp_path):
    metrics = train_tiny_run(
        "moments:detr,sift", datasets["moments"], tmp_path, **FITTING_OVERRIDES
    )
    assert metrics["test"]["mIoU"] > 70
    original_windows, final_windows = get_audit_windows(read_audit(tmp_path))
    # A frame lasts 1 s. A similarity that is fitted to so few labels is wrong for some of them.
    assert np.abs(final_windows - original_windows).mean() < 0.25


def test_recorrect_with_detr_reaches_consensus_on_predicted_spans(datasets, tmp_path):
    overrides = FITTING_OVERRIDES | {"method__clean": False, "method__adjust": False}
    metrics = train_tiny_run("moments:detr,recorrect", datasets["moments"], tmp_path, **overrides)
    assert metrics["test"]["mIoU"] > 70
    original_windows, final_windows = get_audit_windows(read_audit(tmp_path))
    assert 0 < np.abs(final_windows - original_windows)[:, 1].mean() < 0.5


def test_sift_corrects_windows_that_are_all_too_wide(tmp_path):
    rng = np.random.default_rng(0)
    label_rows = []
    true_windows = []
    for video_index in range(40):
        features = 0.1 * rng.normal(size=(32, 8))
        for half_index, concept in enumerate(rng.permutation(4)[:2]):
            start = 16 * half_index + int(rng.integers(4, 9))
            features[start : start + 4, concept] += 1
            label_rows.append((video_index, start - 4, start + 8, f"thing{concept} is seen", 32))
            true_windows.append((start, start + 4))
        np.save(tmp_path / f"{video_index}.npy", features)
    write_table(tmp_path / "train.csv", ("video", "start", "end", "query", "duration"), label_rows)
    flags = [f"--split=train={tmp_path}/train.csv", f"--features={tmp_path}"]
    assert (
        main(["prepare", "moments", *flags, "--text-encoder=words", f"--out={tmp_path}/data"]) == 0
    )

    train_tiny_run("moments:sift", tmp_path / "data", tmp_path / "run", clips=32, epochs=1)

    audit_rows = read_audit(tmp_path / "run")
    _, final_windows = get_audit_windows(audit_rows)
    assert compute_iou(final_windows, np.array(true_windows)).mean() > 0.8  # The labels have 1/3.
    assert all(row["action"] != "query dropped" for row in audit_rows)


def test_sift_drops_mismatched_query_and_keeps_its_window(datasets, tmp_path, monkeypatch):
    batches = []
    original_fit = Trainer.fit

    def record_batch_and_fit(trainer, stage_name, examples):
        batch_indices = build_batch_indices(np.arange(48), examples.video_indices, 48, 1)
        batches.extend(examples.iterate_batches(batch_indices))
        return original_fit(trainer, stage_name, examples)

    monkeypatch.setattr(Trainer, "fit", record_batch_and_fit)
    # 48 labels are too few to show boundary errors, without which there are no clip odds to check.
    monkeypatch.setattr(boundary_errors.Spillover, "is_significant", True)
    monkeypatch.setattr(window_correction, "MAX_GRADUALNESS", np.inf)

    train_tiny_run("moments:sift", datasets["moments"], tmp_path, labels__spoil=0.3)

    [batch] = batches
    valid_mask = np.asarray(batch.mask)
    audit_rows = np.array(read_audit(tmp_path))[np.asarray(batch.label_id)[valid_mask]]
    is_dropped = np.array([row["action"] == "query dropped" for row in audit_rows])
    assert np.mean([row["mismatched"] for row in audit_rows[is_dropped]]) > 0.7
    assert np.array_equal(np.asarray(batch.words)[valid_mask].any(axis=1), ~is_dropped)
    assert np.asarray(batch.target["weight"])[valid_mask][is_dropped].min() > 0.5
    assert not np.asarray(batch.target[CLIP_LOG_ODDS_KEY])[valid_mask][is_dropped].any()


@pytest.mark.parametrize(("model", "event_shape"), [("span", "faint_edges"), ("detr", "repeat")])
def test_sift_leaves_exact_labels_unchanged(model, event_shape, tmp_path, monkeypatch):
    def check_targets(trainer, stage_name, examples, **options):
        assert not options
        assert examples.target.keys() == trainer.train.target.keys()
        for key, expected in trainer.train.target.items():
            np.testing.assert_array_equal(np.asarray(examples.target[key]), np.asarray(expected))
        raise TrainingStarted

    dataset_path = exact_labels.write_dataset(tmp_path, event_shape, train_video_count=48)
    monkeypatch.setattr(Trainer, "fit", check_targets)
    with pytest.raises(TrainingStarted):
        train_tiny_run(f"moments:{model},sift", dataset_path, tmp_path / "run", clips=32)
