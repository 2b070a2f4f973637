"""Constants and row builders that several built-in sweeps use."""

import dataclasses
from collections.abc import Mapping, Sequence

from vidsift.configs.sweeps._options import BaseConfig

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from vidsift.runs.directory import to_absolute_path
from vidsift.sweep import Row

DEFAULT_SEEDS = (0, 1, 2)
RECORRECT_MODULES = ("clean", "adjust", "correct")
# Simulates pseudo-labels when the user has no dataset of them.
SYNTHETIC_NOISE_OVERRIDES = {"labels.spoil": 0.3}


def read_task_name(data: str) -> str:
    """Returns the task of the dataset in the directory `data`."""
    return Dataset(to_absolute_path(data)).metadata.task


def format_title(sweep_name: str, base_config: BaseConfig, is_zero_shot: bool = False) -> str:
    """Returns a title such as "Modules (simbase, zero-shot)".

    Args:
        sweep_name: The start of the title.
        base_config: The config that the sweep varies.
        is_zero_shot: Whether the rows are trained on another dataset.
    """
    suffix = ", zero-shot" if is_zero_shot else ""
    return f"{sweep_name} ({base_config.model_name}{suffix})"


def make_module_overrides(*enabled_modules: str) -> dict[str, bool]:
    """Returns overrides that turn on ReCorrect's `enabled_modules` and turn off the others."""
    return {f"method.{name}": name in enabled_modules for name in RECORRECT_MODULES}


def make_zero_shot_rows(rows: Sequence[Row], pretrain: str) -> list[Row]:
    """Splits each row into a hidden row that trains on `pretrain`, and one that only evaluates it.

    Args:
        rows: Rows that train and evaluate on their own dataset.
        pretrain: The pretraining dataset. If it is "", `rows` are returned unchanged.
    """
    if not pretrain:
        return list(rows)
    pretraining_names = {row.name: f"{row.name}, pretraining" for row in rows}
    zero_shot_rows = []
    for row in rows:
        pretraining_row = Row(
            pretraining_names[row.name],
            row.config,
            pretrain,
            row.overrides,
            drop_like=pretraining_names.get(row.drop_like, ""),
            shown=False,
        )
        evaluation_row = dataclasses.replace(
            row, config=None, overrides={}, start=pretraining_row.name, drop_like=""
        )
        zero_shot_rows += [pretraining_row, evaluation_row]
    return zero_shot_rows


def make_pretraining_rows(
    data: str, pretrain: str, base_config: BaseConfig
) -> tuple[list[Row], list[str]]:
    """Builds the two hidden rows that pretrain a moment model, without and with ReCorrect.

    The first is ReCorrect with all modules off, so that the two differ in nothing else.

    Args:
        data: The target dataset.
        pretrain: The pretraining dataset. If it is "", `data` with synthetic noise is used.
        base_config: The config of the model.

    Returns:
        The two rows, and the notes for the table: a warning if `pretrain` is "".
    """
    config = base_config.format_spec("pretrain")
    pretraining_data = pretrain or data
    noise_overrides = {} if pretrain else SYNTHETIC_NOISE_OVERRIDES
    plain_overrides = make_module_overrides() | noise_overrides
    rows = [
        Row("Plain pretraining", config, pretraining_data, plain_overrides, shown=False),
        Row("ReCorrect pretraining", config, pretraining_data, noise_overrides, shown=False),
    ]
    if pretrain:
        return rows, []
    note = (
        "With no pretrain dataset, pretraining used the target's own training videos with "
        "synthetic label noise, so no row is truly zero-shot."
    )
    return rows, [note]


def make_curve_rows(
    data: str, configs_by_name: Mapping[str, str], field: str, percentages: Sequence[float]
) -> list[Row]:
    """Returns a curve for each config, with plain training at the same x as each row's baseline.

    Args:
        data: The dataset, of either task.
        configs_by_name: The config of each curve, by its name. One is called "Plain".
        field: The config field to vary, which takes a fraction.
        percentages: The values of `field`, in percent.
    """
    return [
        Row(
            f"{name}, {percentage:g}%",
            config,
            data,
            {field: percentage / 100},
            baseline=f"Plain, {percentage:g}%",
            point=(name, percentage),
            group=f"{percentage:g}%",
        )
        for percentage in percentages
        for name, config in configs_by_name.items()
    ]


def merge_configs(
    configs_by_name: Mapping[str, str], extra_configs: Mapping[str, str]
) -> dict[str, str]:
    """Returns `configs_by_name` followed by `extra_configs`.

    Raises:
        UserError: If both have the same name.
    """
    for name in configs_by_name.keys() & extra_configs.keys():
        raise UserError(f"--row: this sweep already has {name!r}. Choose another NAME.")
    return {**configs_by_name, **extra_configs}
