"""The config for video question answering: `--config=qa[:MODEL,METHOD]`.

    vidsift train --config=qa --config.data=DATASET --workdir=RUN

`vqa_jax.defaults` documents the fields of each model and method, and the manual's results pages
give the expected scores. The optimizers of `e_mn`, `e_vqa`, `e_sa` and `e_ss` follow "Training
details" in Zeng et al., which gives no numbers of epochs. This module does not import JAX.
"""

from dataclasses import asdict

from ml_collections import ConfigDict
from vidsift.configs.common import ConfigValues, build_config
from vidsift.configs.shared_methods import SHARED_METHOD_PRESETS

from core_jax.errors import UserError
from vqa_jax import defaults

TASK_DEFAULTS: ConfigValues = {
    "task": "qa",
    "method": {"name": "plain"},
    "loss": {"name": "cross_entropy"},
    # K, the number of most frequent training answers among which open questions are classified.
    "answers": 1000,
    "max_batch_size": 100,
    "group_size": 10,
    "epochs": 10,
}

# The paper replaces every number in a question with one token ("QA pairs data preprocessing").
_PAPER_TOKENIZER = "one_number"

MODEL_PRESETS: dict[str, ConfigValues] = {
    "attend": {
        "model": {"name": "attend", **asdict(defaults.AttendHyperparameters())},
        "clips": 32,
        "group_size": 20,
        "epochs": 24,
        "max_batch_size": 256,
        "optimizer": {"learning_rate": 4e-3, "weight_decay": 1.5, "clip_norm": 1.0},
        "schedule": {"name": "cosine"},
        # A small last batch is harmless, since the learning rate decays to 0.
        "drop_remainder": False,
    },
    "e_mn": {
        "model": {"name": "e_mn", **asdict(defaults.EMNHyperparameters())},
        "optimizer": {"name": "sgd", "learning_rate": 1e-3, "clip_norm": 40.0, "summed_loss": True},
        "schedule": {"name": "halving"},
        "epochs": 55,  # The learning rate halves for the second time after epoch 50.
        "tokenizer": _PAPER_TOKENIZER,
    },
    "e_vqa": {
        "model": {"name": "e_vqa", **asdict(defaults.EVQAHyperparameters())},
        "optimizer": {"name": "rmsprop", "learning_rate": 3e-4},
        "tokenizer": _PAPER_TOKENIZER,
    },
    "e_sa": {
        "model": {"name": "e_sa", **asdict(defaults.ESAHyperparameters())},
        "optimizer": {"learning_rate": 1e-4},
        "tokenizer": _PAPER_TOKENIZER,
    },
    "e_ss": {
        "model": {"name": "e_ss", **asdict(defaults.ESSHyperparameters())},
        "epochs": 6,
        "optimizer": {"learning_rate": 1e-4},
        "tokenizer": _PAPER_TOKENIZER,
    },
    "retrieval": {
        "model": {"name": "retrieval", **asdict(defaults.RetrievalHyperparameters())},
        "method": {"name": "memorise"},
        "visual": False,
        "tokenizer": _PAPER_TOKENIZER,
    },
}

# The first three are the columns "Train-all", "Non-visual" and "Self-paced" of the paper's Table 1.
METHOD_PRESETS: dict[str, ConfigValues] = {
    "plain": {},
    "non_visual": {"visual": False},
    "self_paced": {"method": {"name": "self_paced", **asdict(defaults.SelfPacedHyperparameters())}},
    "sift": {"method": {"name": "sift", **asdict(defaults.QASiftHyperparameters())}},
    **SHARED_METHOD_PRESETS,
}


def get_config(options: str = "") -> ConfigDict:
    """Returns the config for video question answering.

    Args:
        options: Comma-separated preset names, with at most one model and one method. The defaults
            are `attend` and `plain`.

    Raises:
        UserError: If an option is unknown, if two options select the same component, or if
            `retrieval` is combined with a training method.
    """
    config = build_config(TASK_DEFAULTS, options, models=MODEL_PRESETS, methods=METHOD_PRESETS)
    if config.model.name == "retrieval" and config.method.name != "memorise":
        raise UserError("retrieval is not trained, so it takes no method: use qa:retrieval")
    return config
