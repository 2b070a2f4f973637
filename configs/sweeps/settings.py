"""The supervised, unsupervised and zero-shot settings (Vid-Morp, Table 2): `settings[:MODEL]`."""

from vidsift.configs.sweeps._common import (
    DEFAULT_SEEDS,
    SYNTHETIC_NOISE_OVERRIDES,
    format_title,
    make_module_overrides,
    make_pretraining_rows,
)
from vidsift.configs.sweeps._options import parse_moment_options

from vidsift.sweep import Row, Sweep

TABLE_METRICS = ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU", "mIoU+1s")


def get_sweep(data: str, options: str = "", pretrain: str = "", pseudo: str = "") -> Sweep:
    """Returns rows for each setting, with no pretraining, plain pretraining and ReCorrect's.

    Args:
        data: The target moment dataset, with its ground-truth labels.
        options: The options of the `moments` config, such as a model's name, or a config file.
        pretrain: A dataset of other videos with pseudo-labels. The default is `data` with
            synthetic noise.
        pseudo: A dataset with pseudo-labels of the target's training videos, and the target's test
            split. The default is `data` with synthetic noise.
    """
    base_config = parse_moment_options(options)
    rows, notes = make_pretraining_rows(data, pretrain, base_config)
    plain_start, recorrect_start = (row.name for row in rows)
    config = base_config.format_spec()
    noise_overrides = {} if pseudo else SYNTHETIC_NOISE_OVERRIDES
    if not pseudo:
        notes.append(
            "With no pseudo dataset, the unsupervised rows train on the ground-truth labels with "
            "synthetic noise."
        )
    pseudo_data = pseudo or data
    supervised_config = base_config.format_spec("supervised")
    unsupervised_config = base_config.format_spec("unsupervised")
    unsupervised_baseline = "Unsupervised, plain"
    zero_shot_baseline = "Zero-shot, plain"
    rows += [
        Row("Supervised", config, data),
        Row("Supervised, pretrained plain", supervised_config, data, start=plain_start),
        Row("Supervised, pretrained ReCorrect", supervised_config, data, start=recorrect_start),
        Row(unsupervised_baseline, config, pseudo_data, noise_overrides, group="Unsupervised"),
        Row(
            "Unsupervised, ReCorrect",
            base_config.format_spec("recorrect"),
            pseudo_data,
            noise_overrides,
            baseline=unsupervised_baseline,
            group="Unsupervised",
        ),
        Row(
            "Unsupervised, pretrained plain",
            unsupervised_config,
            pseudo_data,
            make_module_overrides() | noise_overrides,
            start=plain_start,
            baseline=unsupervised_baseline,
            group="Unsupervised",
        ),
        Row(
            "Unsupervised, pretrained ReCorrect",
            unsupervised_config,
            pseudo_data,
            noise_overrides,
            start=recorrect_start,
            baseline=unsupervised_baseline,
            group="Unsupervised",
        ),
        Row(zero_shot_baseline, None, data, start=plain_start, group="Zero-shot"),
        Row(
            "Zero-shot, ReCorrect",
            None,
            data,
            start=recorrect_start,
            baseline=zero_shot_baseline,
            group="Zero-shot",
        ),
        Row("Control: no video", config, data, {"visual": False}),
    ]
    title = format_title("Settings", base_config)
    return Sweep(title, rows, DEFAULT_SEEDS, metrics=TABLE_METRICS, notes=notes)
