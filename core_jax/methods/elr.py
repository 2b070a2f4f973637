"""Early-learning regularization (Liu et al., 2020, section 4).

A model fits the correct labels before it memorizes the wrong ones. Each label therefore keeps a
running average t of the model's class probabilities p, and a regularizer pulls p toward it:

    t ← β t + (1 - β) p
    L = L_supervised + λ log(1 - ⟨p, t⟩)

t starts at 0, so the regularizer grows over the first epochs. An ensemble's members share one t.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from core_jax.batch import Batch
from core_jax.errors import UserError
from core_jax.layers import average_members
from core_jax.mesh import bind_axis, shardable
from core_jax.methods.common import add_regularizer, audit_by_loss, write_label_rows
from core_jax.methods.defaults import ELRHyperparameters
from core_jax.step import Objective, StepContext, Variables
from core_jax.trainer import Outcome, Trainer

# The running prediction t of every training label.
RunningPredictions = Float[Array, "all_labels classes"]

# Scales ⟨p, t⟩, so that the logarithm is finite for a model that is certain.
MAX_AGREEMENT = 1 - 1e-4


@shardable
def train_with_elr(
    trainer: Trainer,
    regularization: float = ELRHyperparameters.regularization,
    momentum: float = ELRHyperparameters.momentum,
    max_memory_gb: float = ELRHyperparameters.max_memory_gb,
) -> Outcome:
    """Trains a model with ELR, and returns it with an audit of its losses.

    Args:
        trainer: Supplies the model, the loss and the labels.
        regularization: λ.
        momentum: β.
        max_memory_gb: The limit on the size of the running predictions.

    Raises:
        UserError: If the running predictions exceed `max_memory_gb`.
    """
    objective = make_elr_objective(trainer, regularization, momentum)
    memory = allocate_running_predictions(trainer, max_memory_gb)
    result = trainer.fit("train", trainer.train, objective=objective, memory=memory)
    return audit_by_loss(trainer, result.weights)


def make_elr_objective(trainer: Trainer, regularization: float, momentum: float) -> Objective:
    """Returns the objective of ELR, whose memory is the `RunningPredictions`.

    Args:
        trainer: Supplies the task and the supervised loss.
        regularization: λ.
        momentum: β.
    """

    def compute_predictions(
        outputs: Any, batch: Batch, memory: RunningPredictions
    ) -> tuple[Float[Array, "*members labels classes"], Float[Array, "labels classes"]]:
        """Returns p and the updated t."""
        probabilities = trainer.task.compute_class_probabilities(outputs)
        # A batch of multiple-choice questions may have fewer options than `memory` has columns.
        padding = [(0, 0)] * (probabilities.ndim - 1)
        padding.append((0, memory.shape[1] - probabilities.shape[-1]))
        probabilities = jnp.pad(probabilities, padding)
        current = average_members(jax.lax.stop_gradient(probabilities), 2)
        return probabilities, momentum * memory[batch.label_id] + (1 - momentum) * current

    def compute_loss(
        outputs: Any, batch: Batch, memory: RunningPredictions, context: StepContext
    ) -> dict[str, Array]:
        probabilities, targets = compute_predictions(outputs, batch, memory)
        agreement = (probabilities * targets).sum(axis=-1)
        regularizer = average_members(jnp.log1p(-MAX_AGREEMENT * agreement), 1)
        terms = trainer.loss.compute_terms(outputs, batch.target, context=context)
        return add_regularizer(terms, "elr", regularization * regularizer, batch)

    def update_memory(
        outputs: Any, batch: Batch, memory: RunningPredictions, progress: Array
    ) -> RunningPredictions:
        _, targets = compute_predictions(outputs, batch, memory)
        return write_label_rows(memory, batch, targets)

    return Objective(compute_loss, update_memory)


def allocate_running_predictions(
    trainer: Trainer, max_memory_gb: float
) -> Float[np.ndarray, "all_labels classes"]:
    """Returns zeros with a row for each label of `trainer.train` and a column for each class.

    Raises:
        UserError: If they would take more than `max_memory_gb`.
    """

    @bind_axis
    def predict_probabilities(weights: Variables, batch: Batch) -> Array:
        return trainer.task.compute_class_probabilities(trainer.apply(weights, batch))

    train = trainer.train
    weights = trainer.initialize_variables(jax.random.PRNGKey(0))
    class_count = jax.eval_shape(predict_probabilities, weights, trainer.get_batch()).shape[-1]
    if train.options is not None:
        class_count = max(class_count, train.options.mask.shape[1])
    size_gb = 4 * len(train) * class_count / 1e9
    if size_gb > max_memory_gb:
        raise UserError(
            f"elr needs {size_gb:.3g} GB for the running predictions of {len(train):,} labels and "
            f"{class_count:,} classes, but config.method.max_memory_gb is {max_memory_gb:g}. "
            "Raise it, or use mean_teacher, which stores nothing for a label."
        )
    return np.zeros((len(train), class_count), np.float32)
