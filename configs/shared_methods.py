"""The presets of the methods that both tasks have. This module does not import JAX."""

from dataclasses import asdict

from vidsift.configs.common import ConfigValues

from core_jax.methods import defaults

SHARED_METHOD_PRESETS: dict[str, ConfigValues] = {
    "mean_teacher": {
        "method": {"name": "mean_teacher", **asdict(defaults.MeanTeacherHyperparameters())},
        "ema_decay": defaults.TEACHER_EMA_DECAY,
    },
    "co_teaching": {
        "method": {"name": "co_teaching", **asdict(defaults.CoTeachingHyperparameters())}
    },
    "elr": {"method": {"name": "elr", **asdict(defaults.ELRHyperparameters())}},
}
