"""The effect of the amount of training data (Vid-Morp, Figure 5): `data_size[:MODEL]`."""

from collections.abc import Mapping

from vidsift.configs.sweeps._common import (
    DEFAULT_SEEDS,
    format_title,
    make_curve_rows,
    make_zero_shot_rows,
    merge_configs,
    read_task_name,
)
from vidsift.configs.sweeps._options import parse_method_options

from vidsift.sweep import Sweep

TRAINING_VIDEO_PERCENTAGES = (6.25, 12.5, 25, 50, 100)


def get_sweep(
    data: str, options: str = "", pretrain: str = "", extra_configs: Mapping[str, str] = {}
) -> Sweep:
    """Returns a curve for each method over the fraction of the training videos that it uses.

    Args:
        data: A dataset of either task.
        options: A model or a config file, and the methods, as `parse_method_options` reads them.
        pretrain: If set, the rows train on this dataset and are evaluated zero-shot on `data`.
        extra_configs: Further configs by name, each of which gets a curve.
    """
    base_config, configs = parse_method_options(read_task_name(data), options)
    configs = merge_configs(configs, extra_configs)
    rows = make_curve_rows(data, configs, "labels.fraction", TRAINING_VIDEO_PERCENTAGES)
    rows = make_zero_shot_rows(rows, pretrain)
    title = format_title("Data size", base_config, is_zero_shot=bool(pretrain))
    return Sweep(title, rows, DEFAULT_SEEDS, axis="Training videos used (%)", log_axis=True)
