"""Builds the manifest that a resolved config requests, to compare with a stored run's.

It does not import JAX, so a sweep can check all of its runs before it trains any.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.label_noise.review import read_reviewer_cells
from vidsift.runs import migrations
from vidsift.runs.code_changes import compute_user_code_digests
from vidsift.runs.directory import (
    DATASET_INPUT_KEY,
    EVALUATED_RUN_KEY,
    PRETRAINED_RUN_KEY,
    REVIEW_INPUT_KEY,
    RunManifest,
)
from vidsift.runs.user_code import collect_user_sources, serialize_config
from vidsift.sharing.directory import open_model_directory
from vidsift.task_registry import TASK_REGISTRY, get_task_name


def build_manifest(
    config: Mapping[str, Any],
    dataset: Dataset,
    format_version: int,
    review_path: epath.PathLike = "",
) -> RunManifest:
    """Returns the manifest of a run of `config`, without provenance or vidsift's code digests.

    Args:
        config: The config's values, as from `resolve_config`.
        dataset: The dataset at `config["data"]`.
        format_version: The format of the run that `config` starts or resumes.
        review_path: A file to read in place of `config.labels.review`.

    Raises:
        UserError: If `dataset` is for another task than `config`.
    """
    require_same_task(config, dataset)
    inputs = {DATASET_INPUT_KEY: dataset.fingerprint}
    if config["init_from"]:
        pretrained_run = open_model_directory(config["init_from"])
        if pretrained_run.is_finished:
            inputs[PRETRAINED_RUN_KEY] = pretrained_run.compute_weights_digest()
    review_path = review_path or config["labels"]["review"]
    if review_path:
        inputs[REVIEW_INPUT_KEY] = _compute_review_digest(review_path, dataset, format_version)
    return RunManifest(
        config=migrations.migrate_config(serialize_config(config), format_version),
        dataset_metadata=dataset.metadata,
        inputs=inputs,
        provenance={},
        code=compute_user_code_digests(collect_user_sources(config), format_version),
        format_version=format_version,
    )


def require_same_task(config: Mapping[str, Any], dataset: Dataset) -> None:
    """Raises `UserError` if `dataset` was prepared for another task than that of `config`."""
    task_name = dataset.metadata.task
    if task_name != get_task_name(config["task"]):
        raise UserError(f"{dataset.path} is a {task_name} dataset: use --config={task_name}")


def to_evaluation_manifest(manifest: RunManifest) -> RunManifest:
    """Returns `manifest` for a run that evaluates its `init_from` run and does not train."""
    inputs = {
        DATASET_INPUT_KEY: manifest.inputs[DATASET_INPUT_KEY],
        EVALUATED_RUN_KEY: manifest.inputs.get(PRETRAINED_RUN_KEY, ""),
    }
    return dataclasses.replace(manifest, inputs=inputs)


def copy_stored_inputs(requested: RunManifest, stored: RunManifest) -> RunManifest:
    """Returns `requested` with every input digest of `stored` except that of the dataset.

    Use it while the `init_from` run is unfinished, and so has no weights to compare yet.
    """
    inputs = stored.inputs | {DATASET_INPUT_KEY: requested.inputs[DATASET_INPUT_KEY]}
    return dataclasses.replace(requested, inputs=inputs)


def _compute_review_digest(path: epath.PathLike, dataset: Dataset, format_version: int) -> str:
    """Returns a digest of the verdicts in `path`. Sorting or resaving the file leaves it equal."""
    if migrations.get_format_features(format_version).hashes_review_verdicts:
        label_type = TASK_REGISTRY[dataset.metadata.task].annotation_reader.label_type
        cells = read_reviewer_cells(path, label_type, dataset.verdicts)
        content = json.dumps(cells, sort_keys=True)
    else:
        content = files.read_text(path)
    return hashlib.sha256(content.encode()).hexdigest()
