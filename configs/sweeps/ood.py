"""Evaluation on out-of-distribution splits (Vid-Morp, Tables 3 and 4): `ood[:MODEL]`."""

from vidsift.configs.sweeps._common import DEFAULT_SEEDS, format_title, make_pretraining_rows
from vidsift.configs.sweeps._options import parse_moment_options

from vidsift.sweep import Row, Sweep


def get_sweep(data: str, options: str = "", pretrain: str = "") -> Sweep:
    """Returns a supervised row, two zero-shot rows and a control without the video.

    Args:
        data: A moment dataset with a split for each distribution, such as `novel_word` or
            `test_ood`. Each of these splits gets a table.
        options: The options of the `moments` config, such as a model's name, or a config file.
        pretrain: A dataset of other videos with pseudo-labels. The default is `data` with
            synthetic noise.
    """
    base_config = parse_moment_options(options)
    (plain_pretraining, recorrect_pretraining), notes = make_pretraining_rows(
        data, pretrain, base_config
    )
    rows = [
        plain_pretraining,
        recorrect_pretraining,
        Row("Supervised", base_config.format_spec(), data),
        Row("Zero-shot, plain", None, data, start=plain_pretraining.name, group="Zero-shot"),
        Row(
            "Zero-shot, ReCorrect", None, data, start=recorrect_pretraining.name, group="Zero-shot"
        ),
        Row("Control: no video", base_config.format_spec(), data, {"visual": False}),
    ]
    title = format_title("Out of distribution", base_config)
    return Sweep(title, rows, DEFAULT_SEEDS, notes=notes)
