"""Reads a run's predictions, and finds the dataset and the other runs that it refers to.

Reports, sweeps and the app read runs through this module and `audit_reader`. It does not import
JAX.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from core_jax.dataset import Dataset, Split
from core_jax.errors import UserError
from core_jax.evaluator import Evaluator
from core_jax.io import files
from core_jax.schema import Qid
from vidsift.runs.directory import (
    DATASET_INPUT_KEY,
    EVALUATED_RUN_KEY,
    NOISY_VAL_KEY,
    PRETRAINED_RUN_KEY,
    RunDirectory,
)
from vidsift.sharing.directory import open_model_directory


def read_predictions(
    run: RunDirectory, split: Split, evaluator_class: type[Evaluator]
) -> dict[Qid, Any]:
    """Returns the predictions of `run` for `split` by qid, as `evaluator_class` scores them.

    Raises:
        UserError: If the file is missing or damaged, or has fewer rows than `split` has labels.
    """
    path = run.get_predictions_path(split.name)
    recovery_hint = f"Delete {run.metrics_path.name}, and repeat the run's command to write both"
    with files.report_corruption(path, recovery_hint):
        predictions = {
            row["qid"]: evaluator_class.extract_prediction(row) for row in files.read_jsonl(path)
        }
        if len(predictions) < len(split.labels):
            raise ValueError(f"{len(predictions):,} lines for {len(split.labels):,} labels")
    return predictions


def open_run_dataset(run: RunDirectory) -> Dataset:
    """Returns the dataset that the config of `run` names.

    Raises:
        UserError: If the dataset is missing, or its fingerprint differs from the recorded one.
    """
    manifest = run.read_manifest()
    dataset = Dataset(manifest.config["data"])
    if dataset.fingerprint != manifest.inputs[DATASET_INPUT_KEY]:
        raise UserError(f"{dataset.path} has changed since the run was trained")
    return dataset


def list_scored_splits(run: RunDirectory) -> list[str]:
    """Returns the names of the dataset's splits for which `run` has metrics, with `val` last.

    Raises:
        UserError: If `run` is unfinished or has no such split, or its dataset cannot be opened.
    """
    if not run.is_finished:
        raise UserError(f"{run.path} has not finished training, so it has no predictions yet")
    split_names = list(run.read_metrics())
    if split_names:
        dataset_split_names = open_run_dataset(run).split_names
        split_names = [name for name in split_names if name in dataset_split_names]
    if not split_names:
        raise UserError(f"{run.path} was scored on nothing. Prepare its dataset with a test split.")
    return sorted(split_names, key=lambda name: name == "val")


def select_reported_splits(split_names: Sequence[str]) -> list[str]:
    """Returns the test splits among `split_names`, or `val` if there is none.

    The scores on `val` are biased upward, because that split selects the epoch.
    """
    test_names = [name for name in split_names if name not in ("train", "val", NOISY_VAL_KEY)]
    return test_names or [name for name in split_names if name == "val"]


def find_trained_run(run: RunDirectory) -> RunDirectory:
    """Returns the run that `run` only evaluated, if there is one and it exists, or else `run`."""
    manifest = run.read_manifest()
    if EVALUATED_RUN_KEY in manifest.inputs:
        evaluated_run = RunDirectory(manifest.config["init_from"])
        if evaluated_run.has_manifest:
            return evaluated_run
    return run


def find_pretrained_run(run: RunDirectory) -> RunDirectory | None:
    """Returns the `init_from` run of `run`, or None if its weights are missing or have changed.

    Runs before format 4 may record a relative path. It is tried against each parent directory of
    `run` and the working directory, and the digest of the weights identifies the match.
    """
    manifest = run.read_manifest()
    recorded_path = Path(manifest.config["init_from"]).expanduser()
    for directory in (*Path(run.path).parents, Path.cwd()):
        candidate = open_model_directory(directory / recorded_path)
        with contextlib.suppress(OSError):
            if candidate.compute_weights_digest() == manifest.inputs.get(PRETRAINED_RUN_KEY):
                return candidate
    return None
