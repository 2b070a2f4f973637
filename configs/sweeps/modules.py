"""An ablation of ReCorrect's three modules (Vid-Morp, Tables 5 and 6): `modules[:MODEL]`."""

from collections.abc import Mapping

from vidsift.configs.sweeps._common import (
    DEFAULT_SEEDS,
    RECORRECT_MODULES,
    format_title,
    make_module_overrides,
    make_zero_shot_rows,
)
from vidsift.configs.sweeps._options import parse_moment_options

from core_jax.errors import UserError
from vidsift.sweep import Row, Sweep, controls
from vidsift.sweep.grid import make_rows

MODULE_COMBINATIONS = [
    ("clean",),
    ("adjust",),
    ("correct",),
    ("clean", "adjust"),
    RECORRECT_MODULES,
]


def get_sweep(
    data: str,
    options: str = "",
    pretrain: str = "",
    pseudo: str = "",
    extra_configs: Mapping[str, str] = {},
) -> Sweep:
    """Returns rows for plain training, each combination of modules, and the controls of `clean`.

    Args:
        data: A moment dataset. Without `pretrain`, the rows train on its labels.
        options: The options of the `moments` config, such as a model's name, or a config file.
        pretrain: If set, the rows train on this dataset and are evaluated zero-shot on `data`.
        pseudo: If set, further rows fine-tune the model that was pretrained with all modules on
            this dataset of pseudo-labels, with each combination of modules.
        extra_configs: Further configs by row name, which `pretrain` applies to as well.

    Raises:
        UserError: If `pseudo` is set without `pretrain`.
    """
    if pseudo and not pretrain:
        raise UserError("the rows on pseudo=DIR fine-tune a model, so they need pretrain=DIR too")
    base_config = parse_moment_options(options)
    overrides_by_name = {
        _format_row_name(modules): make_module_overrides(*modules)
        for modules in MODULE_COMBINATIONS
    }
    rows = [Row("Plain", base_config.format_spec(), data)]
    for name, overrides in overrides_by_name.items():
        rows.append(Row(name, base_config.format_spec("recorrect"), data, overrides))
    rows += controls(plain=rows[0], cleaner=rows[1])
    rows += make_rows(extra_configs, data)
    rows = make_zero_shot_rows(rows, pretrain)
    if pseudo:
        all_modules_name = _format_row_name(RECORRECT_MODULES)
        pretraining_name = next(row.start for row in rows if row.name == all_modules_name)
        rows += [
            Row(
                f"Unsupervised: {name}",
                base_config.format_spec("unsupervised"),
                pseudo,
                overrides,
                start=pretraining_name,
                baseline="Unsupervised: Plain",
                group="Unsupervised",
            )
            for name, overrides in {"Plain": make_module_overrides(), **overrides_by_name}.items()
        ]
    title = format_title("Modules", base_config, is_zero_shot=bool(pretrain))
    return Sweep(title, rows, DEFAULT_SEEDS)


def _format_row_name(modules: tuple[str, ...]) -> str:
    return " + ".join(modules).capitalize()
