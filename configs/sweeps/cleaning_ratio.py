"""The effect of ReCorrect's cleaning ratio (Vid-Morp, Figure 6): `cleaning_ratio[:MODEL]`."""

from collections.abc import Mapping

from vidsift.configs.sweeps._common import DEFAULT_SEEDS, format_title, make_zero_shot_rows
from vidsift.configs.sweeps._options import parse_moment_options

from vidsift.sweep import Row, Sweep
from vidsift.sweep.grid import make_rows

DROPPED_LABEL_PERCENTAGES = (0, 10, 20, 30, 40, 50, 60, 70)


def get_sweep(
    data: str, options: str = "", pretrain: str = "", extra_configs: Mapping[str, str] = {}
) -> Sweep:
    """Returns two curves: ReCorrect at each ratio, and a control that drops labels at random.

    Args:
        data: A moment dataset.
        options: The options of the `moments` config, such as a model's name, or a config file.
        pretrain: If set, the rows train on this dataset and are evaluated zero-shot on `data`.
        extra_configs: Further configs by row name, which `pretrain` applies to as well.
    """
    base_config = parse_moment_options(options)
    config = base_config.format_spec("recorrect")
    rows = []
    for percentage in DROPPED_LABEL_PERCENTAGES:
        ratio = percentage / 100
        recorrect_row = Row(
            f"ReCorrect, {percentage}%",
            config,
            data,
            {"method.ratio": ratio},
            point=("ReCorrect", percentage),
        )
        rows.append(recorrect_row)
        if percentage:
            # The other two modules stay on, so only the choice of the dropped labels differs.
            control_row = Row(
                f"Random drop, {percentage}%",
                config,
                data,
                {"method.clean": False, "labels.drop": ratio},
                baseline=recorrect_row.name,
                point=("Random drop", percentage),
            )
            rows.append(control_row)
    rows += make_rows(extra_configs, data)
    title = format_title("Cleaning ratio", base_config, is_zero_shot=bool(pretrain))
    rows = make_zero_shot_rows(rows, pretrain)
    return Sweep(title, rows, DEFAULT_SEEDS, axis="Labels dropped (%)")
