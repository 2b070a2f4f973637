"""The hyperparameters of the methods that both tasks share, with their defaults.

The attribute names are config fields, and are stored in `run.json`. This module does not import
JAX.
"""

import dataclasses

# The value of `config.ema_decay` for `mean_teacher`. It averages over about 100 updates.
TEACHER_EMA_DECAY = 0.99


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeanTeacherHyperparameters:
    """The fields of `config.method` for `mean_teacher`, whose teacher `config.ema_decay` defines.

    Attributes:
        consistency: The weight of the squared distance between the student's and the teacher's
            class probabilities.
        ramp_up: The fraction of training during which that weight rises to its full value.
    """

    consistency: float = 1.0
    ramp_up: float = 0.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoTeachingHyperparameters:
    """The fields of `config.method` for `co_teaching`. The symbols are those of Han et al.

    Attributes:
        forget_rate: τ, the fraction of each batch that a network does not train on. The paper sets
            it to the known noise rate.
        ramp_up: The fraction of training during which that rate rises from 0 to τ. It is T_k
            divided by the number of epochs.
    """

    forget_rate: float = 0.1
    ramp_up: float = 0.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class ELRHyperparameters:
    """The fields of `config.method` for `elr`. The symbols are those of Liu et al.

    Attributes:
        regularization: λ, the weight of the regularizer.
        momentum: β, the decay rate per epoch of each label's running prediction.
        max_memory_gb: The limit on the running predictions, which take 4 bytes for each label and
            class, on every device and in every checkpoint.
    """

    regularization: float = 1.0
    momentum: float = 0.7
    max_memory_gb: float = 2.0
