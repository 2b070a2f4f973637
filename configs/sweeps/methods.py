"""A comparison of the methods for noisy labels, for either task: `methods[:MODEL,METHOD,...]`."""

from collections.abc import Mapping

from vidsift.configs.sweeps._common import (
    DEFAULT_SEEDS,
    format_title,
    merge_configs,
    read_task_name,
)
from vidsift.configs.sweeps._options import (
    METHOD_ROW_NAMES,
    PAPER_METHOD_BY_TASK,
    parse_method_options,
)

from vidsift.sweep import Sweep, controls
from vidsift.sweep.grid import make_no_video_control, make_rows


def get_sweep(data: str, options: str = "", extra_configs: Mapping[str, str] = {}) -> Sweep:
    """Returns rows for plain training and each method, followed by the controls.

    The control that drops labels at random is included only with the paper's method.

    Args:
        data: A dataset of either task.
        options: A model or a config file, and the methods, as `parse_method_options` reads them.
        extra_configs: Further configs by row name.
    """
    task = read_task_name(data)
    base_config, configs = parse_method_options(task, options)
    rows = make_rows(merge_configs(configs, extra_configs), data)
    paper_method_name = METHOD_ROW_NAMES[PAPER_METHOD_BY_TASK[task]]
    if paper_method_name in configs:
        cleaner = next(row for row in rows if row.name == paper_method_name)
        rows += controls(plain=rows[0], cleaner=cleaner)
    else:
        rows.append(make_no_video_control(rows[0]))
    return Sweep(format_title("Methods", base_config), rows, DEFAULT_SEEDS)
