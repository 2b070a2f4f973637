"""The config for moment retrieval: `--config=moments[:MODEL,METHOD,LOSS,highlights]`.

    vidsift train --config=moments --config.data=DATASET --workdir=RUN

`morp_jax.defaults` documents the fields of each model, loss and method, and the manual's results
pages give the expected scores. This module does not import JAX.
"""

import re
from dataclasses import asdict

from ml_collections import ConfigDict
from vidsift.configs.common import REQUIRED_PLACEHOLDER, ConfigValues, build_config
from vidsift.configs.shared_methods import SHARED_METHOD_PRESETS

from morp_jax import defaults
from vidsift.label_defaults import declare_ratings_defaults

TASK_DEFAULTS: ConfigValues = {
    "task": "moments",
    "method": {"name": "plain"},
    "decode": asdict(defaults.DecodeHyperparameters()),
    # The length in seconds of the chunks into which a long video is split. 0 selects about 12 times
    # the median moment. -1 selects the longest training video, so that none of those is split.
    "view": 0.0,
    # If `clips` is 0, the minimum number of clips that the median moment should cover.
    "clips_per_moment": 5.0,
}

# The papers' batch size and gradient clipping, with a rate and decay for 15 epochs instead of 200.
_DETR_BASELINE_RECIPE: ConfigValues = {
    "batch_size": 32,
    "optimizer": {"learning_rate": 5e-4, "weight_decay": 1.0, "clip_norm": 0.1},
    "schedule": {"name": "cosine"},
    "drop_remainder": False,
}

# A preset's `loss` names the entry of `LOSS_PRESETS` that applies if the options name none.
MODEL_PRESETS: dict[str, ConfigValues] = {
    "span": {
        "model": {"name": "span", **asdict(defaults.SpanHyperparameters())},
        "epochs": 40,
        "optimizer": {"learning_rate": 6e-3, "weight_decay": 0.7},
        "schedule": {"name": "cosine"},
        # A small last batch is harmless, since the learning rate decays to 0.
        "drop_remainder": False,
    },
    "simbase": {
        "model": {"name": "simbase", **asdict(defaults.SimBaseHyperparameters())},
        "clips": 128,
        "optimizer": {"learning_rate": 8e-4, "clip_norm": 5.0},
        "decode": {"ranking": "tempered_iou"},
    },
    "detr": {
        "model": {"name": "detr", **asdict(defaults.DetrHyperparameters())},
        "loss": {"name": "matching"},
        "epochs": 30,
        "optimizer": {"learning_rate": 2e-3, "weight_decay": 1.0, "clip_norm": 1.0},
        "schedule": {"name": "cosine"},
        "drop_remainder": False,
    },
    "moment_detr": {
        "model": {"name": "moment_detr", **asdict(defaults.MomentDetrHyperparameters())},
        "loss": {"name": "hinge_matching"},
        **_DETR_BASELINE_RECIPE,
    },
    "qd_detr": {
        "model": {"name": "qd_detr", **asdict(defaults.QdDetrHyperparameters())},
        "loss": {"name": "contrastive_matching"},
        **_DETR_BASELINE_RECIPE,
    },
    "tan2d": {
        "model": {"name": "tan2d", **asdict(defaults.Tan2dHyperparameters())},
        "loss": {"name": "scaled_iou"},
        "optimizer": {"learning_rate": 4e-3, "weight_decay": 0.5},
        "schedule": {"name": "cosine"},
        "drop_remainder": False,
    },
    "vslnet": {
        "model": {"name": "vslnet", **asdict(defaults.VslNetHyperparameters())},
        "loss": {"name": "boundary"},
        "decode": {"ranking": "tempered_iou"},
        "optimizer": {"learning_rate": 5e-3, "weight_decay": 1.0, "clip_norm": 1.0},
        "schedule": {"name": "cosine"},
        "drop_remainder": False,
    },
    # Trains nothing. It evaluates what `vidsift find` does without a run.
    "search": {"model": {"name": "search", **asdict(defaults.SearchHyperparameters())}},
}

LOSS_PRESETS: dict[str, ConfigValues] = {
    "softmax": {"loss": {"name": "softmax", **asdict(defaults.SoftmaxLossHyperparameters())}},
    "iou": {"loss": {"name": "iou", **asdict(defaults.IouLossHyperparameters())}},
    "scaled_iou": {
        "loss": {"name": "scaled_iou", **asdict(defaults.ScaledIouLossHyperparameters())}
    },
    "boundary": {"loss": {"name": "boundary", **asdict(defaults.BoundaryLossHyperparameters())}},
    "matching": {"loss": {"name": "matching", **asdict(defaults.MatchingLossHyperparameters())}},
    "hinge_matching": {
        "loss": {"name": "hinge_matching", **asdict(defaults.HingeMatchingLossHyperparameters())}
    },
    "contrastive_matching": {
        "loss": {
            "name": "contrastive_matching",
            **asdict(defaults.ContrastiveMatchingLossHyperparameters()),
        }
    },
}

# If neither option is named, `highlights` applies when the training labels have only ratings.
LABEL_TYPE_PRESETS: dict[str, ConfigValues] = {
    "windows": {},
    # Tuned for a few hundred videos. The metrics depend only on the order of a video's clips.
    "highlights": {"model": {"relative": True, "input_dropout": 0.8}, "epochs": 8},
}

_RECORRECT_PRESET: ConfigValues = {
    "method": {"name": "recorrect", **asdict(defaults.ReCorrectHyperparameters())}
}
METHOD_PRESETS: dict[str, ConfigValues] = {
    "plain": {},
    "recorrect": _RECORRECT_PRESET,
    "sift": {"method": {"name": "sift"}},
    **SHARED_METHOD_PRESETS,
    # The settings of Vid-Morp, sections 4.1 and 4.2. Zero-shot is `vidsift evaluate --data`.
    "pretrain": _RECORRECT_PRESET | {"epochs": 15},
    "unsupervised": _RECORRECT_PRESET | {"init_from": REQUIRED_PLACEHOLDER},
    "supervised": {"init_from": REQUIRED_PLACEHOLDER},
}


def get_config(options: str = "") -> ConfigDict:
    """Returns the config for moment retrieval.

    Args:
        options: Comma-separated preset names, with at most one model, method, loss and label type.
            The default of each is its first preset, unless the model's preset names its own loss.

    Raises:
        UserError: If an option is unknown, or if two options select the same component.
    """
    option_names = set(re.split(r"[\s,]+", options.lower()))
    loss_presets = LOSS_PRESETS
    for model_name, preset in MODEL_PRESETS.items():
        if model_name in option_names and "loss" in preset:
            # Move the model's loss to the front, since the first preset is the default.
            loss_name = preset["loss"]["name"]
            loss_presets = {loss_name: LOSS_PRESETS[loss_name]} | LOSS_PRESETS
    config = build_config(
        TASK_DEFAULTS,
        options,
        models=MODEL_PRESETS,
        methods=METHOD_PRESETS,
        losses=loss_presets,
        labels=LABEL_TYPE_PRESETS,
    )
    if "relative" in config.model and option_names.isdisjoint(LABEL_TYPE_PRESETS):
        declare_ratings_defaults(config, LABEL_TYPE_PRESETS["highlights"])
    if config.model.name == "simbase" and "pretrain" in option_names:
        # Vid-Morp, section 5.2.
        config.optimizer.learning_rate = 4e-4
        config.batch_size = 256
    if config.model.name == "span" and "supervised" in option_names:
        # At the default learning rate and epochs, a few labels overwrite the pretrained weights.
        config.optimizer.learning_rate = 6e-4
        config.epochs = 10
    return config
