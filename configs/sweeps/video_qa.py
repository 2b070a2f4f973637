"""Table 1 of Zeng et al. (2017), transposed: `video_qa[:MODEL,MODEL,...]`."""

from vidsift.configs.sweeps._common import DEFAULT_SEEDS
from vidsift.configs.sweeps._options import BaseConfig, split_options

from vidsift.sweep import Row, Sweep
from vidsift.sweep.grid import derive_row_name

MODEL_DISPLAY_NAMES = {"e_mn": "E-MN", "e_vqa": "E-VQA", "e_sa": "E-SA", "e_ss": "E-SS"}
TABLE_METRICS = (
    "WUPS@0.0",
    "WUPS@0.9",
    "others",
    "acc_dagger_yes",
    "acc_dagger_no",
    "yes_no",
    "mean",
)
BASELINE_ROW_NAME = "Question retrieval"
# The config option of each group of rows. "Random drop" is vidsift's control for "Self-paced".
OPTION_BY_SETTING = {
    "Train-all": "plain",
    "Non-visual": "non_visual",
    "Self-paced": "self_paced",
    "Random drop": "plain",
}


def get_sweep(data: str, options: str = "") -> Sweep:
    """Returns the question retrieval baseline, and a row for each model in each setting.

    Args:
        data: A QA dataset.
        options: Model names or config files, separated by commas. The default is the paper's four
            models.
    """
    models = split_options(options) or list(MODEL_DISPLAY_NAMES)
    display_names = {
        model: MODEL_DISPLAY_NAMES.get(model) or derive_row_name(model) for model in models
    }
    rows = [Row(BASELINE_ROW_NAME, "qa:retrieval", data)]
    for setting, option in OPTION_BY_SETTING.items():
        rows += [
            Row(
                f"{setting} {name}",
                BaseConfig.from_options("qa", [model]).format_spec(option),
                data,
                baseline=BASELINE_ROW_NAME if setting == "Train-all" else f"Train-all {name}",
                drop_like=f"Self-paced {name}" if setting == "Random drop" else "",
            )
            for model, name in display_names.items()
        ]
    return Sweep("Video-QA", rows, DEFAULT_SEEDS, metrics=TABLE_METRICS, headline="mean")
