"""The robustness of each method to synthetic label noise, for either task: `noise_rate[:MODEL]`."""

from collections.abc import Mapping

from vidsift.configs.sweeps._common import (
    DEFAULT_SEEDS,
    format_title,
    make_curve_rows,
    merge_configs,
    read_task_name,
)
from vidsift.configs.sweeps._options import parse_method_options

from vidsift.sweep import Sweep

NOISE_RATE_PERCENTAGES = (0, 15, 30, 45, 60)


def get_sweep(data: str, options: str = "", extra_configs: Mapping[str, str] = {}) -> Sweep:
    """Returns a curve for each method over the noise rate, `labels.spoil`.

    Args:
        data: A dataset of either task, with clean labels.
        options: A model or a config file, and the methods, as `parse_method_options` reads them.
        extra_configs: Further configs by name, each of which gets a curve.
    """
    base_config, configs = parse_method_options(read_task_name(data), options)
    configs = merge_configs(configs, extra_configs)
    rows = make_curve_rows(data, configs, "labels.spoil", NOISE_RATE_PERCENTAGES)
    title = format_title("Noise rate", base_config)
    return Sweep(title, rows, DEFAULT_SEEDS, axis="Noise rate (%)")
