"""Builds the config of each trial, and validates a sweep before anything is trained."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.schema import require_same_inputs
from vidsift.config import OPEN_GROUP_PREFIXES, load_config, validate_config
from vidsift.label_defaults import apply_label_defaults
from vidsift.runs.directory import flatten_config, to_absolute_path
from vidsift.sweep.grid import Row, Sweep, Trial
from vidsift.task_registry import get_evaluator_class, get_task_name

# A random-drop control copies these fields from its treatment, the row that `drop_like` names.
BATCHING_CONFIG_KEYS = (
    "epochs",
    "batch_size",
    "max_batch_size",
    "min_steps_per_epoch",
    "drop_remainder",
    "accumulation_steps",
)


def build_trial_config(sweep: Sweep, trial: Trial, workdir: Path) -> ConfigDict:
    """Returns the config of a trial, with the overrides of the sweep and of its row applied.

    A trial that only evaluates gets the config of the run that it evaluates, with its own `data`.

    Args:
        sweep: The sweep.
        trial: One of `sweep.trials`.
        workdir: The sweep's directory, which contains the run that the trial starts from.
    """
    row = trial.row
    training_row = row if row.config else sweep.get_trial(row.start, trial.seed).row
    assert training_row.config
    field_names = _list_config_fields(training_row.config)
    overrides = {
        name: value
        for name, value in sweep.overrides.items()
        if name in field_names or name.startswith(OPEN_GROUP_PREFIXES)
    }
    overrides |= {**training_row.overrides, "data": to_absolute_path(row.data), "seed": trial.seed}
    if row.drop_like:
        treatment_trial = sweep.get_trial(row.drop_like, trial.seed)
        treatment_config = apply_label_defaults(build_trial_config(sweep, treatment_trial, workdir))
        for name in BATCHING_CONFIG_KEYS:
            if name not in row.overrides:
                overrides[name] = treatment_config[name]
    if row.start:
        start_trial = sweep.get_trial(row.start, trial.seed)
        overrides["init_from"] = to_absolute_path(workdir / start_trial.relative_path)
    return load_config(training_row.config, overrides)


def validate_sweep(sweep: Sweep, workdir: Path) -> None:
    """Checks the config and the dataset of every row of `sweep`, whose directory is `workdir`.

    Raises:
        UserError: If a row cannot be run, or no row has a field that `sweep.overrides` names.
    """
    config_specs = [row.config for row in sweep.rows if row.config]
    for name, value in sweep.overrides.items():
        if not any(name in _list_config_fields(spec) for spec in config_specs):
            # For an unknown field, this raises an error that suggests the closest name.
            load_config(config_specs[0], {name: value})
    for row in sweep.rows:
        try:
            _validate_row(sweep, row, workdir)
        except UserError as error:
            raise UserError(f"row {row.name!r}: {error}") from None


def _validate_row(sweep: Sweep, row: Row, workdir: Path) -> None:
    """Checks that the config of `row` is valid, and that its dataset suits it and the sweep."""
    config = build_trial_config(sweep, Trial(row, sweep.seeds[0]), workdir).to_dict()
    validate_config(config)
    dataset = Dataset(to_absolute_path(row.data))
    task_name = get_task_name(config["task"])
    if task_name != dataset.metadata.task:
        raise UserError(
            f"{row.data} is a {dataset.metadata.task} dataset, but the config is for {task_name}"
        )
    if sweep.choose and "val" not in dataset.split_names:
        raise UserError(
            f"{row.data} has no val split to select a row on. Prepare it with --val-fraction."
        )
    if row.config and "train" not in dataset.split_names and _requires_training(config):
        raise UserError(f"{row.data} has no train split")
    if row.shown and dataset.split_names == ["train"]:
        raise UserError(f"{row.data} has only a train split, so there is nothing to score")
    if sweep.headline:
        _validate_primary_metric(sweep.headline, config, dataset)
    # A row that only evaluates cannot initialize layers for new inputs.
    if row.start and not (row.config and config["allow_new_inputs"]):
        start_dataset = Dataset(to_absolute_path(sweep.get_trial(row.start, 0).row.data))
        context = f"cannot start from {row.start!r}"
        require_same_inputs(start_dataset.metadata, dataset.metadata, context)


def _validate_primary_metric(metric: str, config: dict[str, Any], dataset: Dataset) -> None:
    """Checks that `metric` has per-label scores, which the comparison between rows needs."""
    labels = dataset.split(dataset.split_names[0]).labels
    evaluator_class = get_evaluator_class(config["task"]).select_evaluator(labels)
    valid_metrics = dict.fromkeys((*evaluator_class.comparable_metrics, evaluator_class.headline))
    if metric not in valid_metrics:
        raise UserError(f"headline must be one of {', '.join(valid_metrics)}, but is {metric!r}")


def _requires_training(config: dict[str, Any]) -> bool:
    from vidsift.runs.model_adapters import is_training_free  # Imports JAX, so it is deferred.

    return not is_training_free(config)


def _list_config_fields(config_spec: str) -> set[str]:
    """Returns the dotted names of all fields of the config `config_spec`."""
    return set(flatten_config(load_config(config_spec).to_dict()))
