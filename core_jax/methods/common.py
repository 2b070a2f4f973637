"""The parts that `mean_teacher`, `co_teaching` and `elr` have in common."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from core_jax.audit import Audit
from core_jax.batch import Batch
from core_jax.mesh import AXIS
from core_jax.step import Variables
from core_jax.trainer import Outcome, Trainer
from core_jax.training.objectives import to_named_terms


def compute_ramp(progress: Array, ramp_up: float) -> Float[Array, ""]:
    """Returns a factor that rises linearly from 0 to 1 as `progress` goes from 0 to `ramp_up`."""
    return jnp.minimum(progress / ramp_up, 1) if ramp_up else jnp.ones(())


def add_regularizer(terms: Any, name: str, regularizer: Array, batch: Batch) -> dict[str, Array]:
    """Returns a loss's terms together with a regularizer, which is 0 for trusted labels.

    Args:
        terms: The result of `LossFunction.compute_terms`. If it is one array or has a total named
            `loss`, that value is logged as `supervised`.
        name: The name under which the regularizer is logged.
        regularizer: A weighted value for each label.
        batch: Supplies the target `trusted`.
    """
    regularizer = jnp.where(batch.target["trusted"], 0, regularizer)
    terms = to_named_terms(terms)
    if "loss" in terms:
        terms = {"supervised": terms["loss"], **terms, "loss": terms["loss"] + regularizer}
    return terms | {name: terms.get(name, 0) + regularizer}


def write_label_rows(memory: Array, batch: Batch, values: Array) -> Array:
    """Returns `memory`, which has a row for each training label, with the rows of `batch` set.

    The memory is replicated, so every shard applies the updates of all shards.

    Args:
        memory: The auxiliary state of an objective.
        batch: This shard. Its padding labels are not written.
        values: The new row of each label of `batch`.
    """
    rows = jnp.where(batch.mask, batch.label_id, len(memory))
    rows, values = jax.lax.all_gather((rows, values), AXIS, tiled=True)
    return memory.at[rows].set(values, mode="drop")


def audit_by_loss(
    trainer: Trainer, weights: Variables, is_kept: np.ndarray | bool = True
) -> Outcome:
    """Returns `weights` with an audit whose noise score is each training label's loss under them.

    Args:
        trainer: Supplies the model, the loss and the training labels.
        weights: The trained variables.
        is_kept: False for the labels whose action is `dropped`.
    """
    losses = trainer.per_label(trainer.compute_label_losses, weights, trainer.train)
    actions = np.where(np.broadcast_to(is_kept, losses.shape), "kept", "dropped")
    return Outcome(weights, Audit(losses, actions))
