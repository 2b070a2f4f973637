"""Co-teaching (Han et al., 2018): each of two networks selects the other's small-loss labels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from core_jax.batch import Batch
from core_jax.methods.common import audit_by_loss, compute_ramp, write_label_rows
from core_jax.methods.defaults import CoTeachingHyperparameters
from core_jax.step import Objective, StepContext
from core_jax.trainer import Outcome, Trainer


def train_with_co_teaching(
    trainer: Trainer,
    forget_rate: float = CoTeachingHyperparameters.forget_rate,
    ramp_up: float = CoTeachingHyperparameters.ramp_up,
) -> Outcome:
    """Trains two networks, and returns the first with an audit of its losses and last selections.

    Args:
        trainer: Supplies the model, the loss and the labels.
        forget_rate: τ, the fraction of a batch's untrusted labels that a network does not train on.
        ramp_up: The fraction of training during which the rate rises from 0 to τ.
    """

    def select_labels(outputs: tuple, batch: Batch, context: StepContext, peer: int) -> Array:
        losses = trainer.loss(outputs[peer], batch.target, context=context.select_network(peer))
        is_candidate = batch.mask & ~batch.target["trusted"]
        ranks = jnp.where(is_candidate, -losses, jnp.inf).argsort().argsort()  # Highest loss first.
        rate = forget_rate * compute_ramp(context.progress, ramp_up)
        return batch.mask & (ranks >= jnp.round(rate * is_candidate.sum()))

    def compute_loss(outputs: tuple, batch: Batch, memory: Array, context: StepContext) -> Any:
        def compute_terms(index: int) -> Any:
            is_selected = select_labels(outputs, batch, context, peer=1 - index)
            weights = is_selected * batch.mask.sum() / jnp.maximum(is_selected.sum(), 1)
            subcontext = context.select_network(index)
            terms = trainer.loss.compute_terms(outputs[index], batch.target, context=subcontext)
            return jax.tree.map(lambda term: term * weights if jnp.ndim(term) else term, terms)

        return jax.tree.map(jnp.add, compute_terms(0), compute_terms(1))

    def record_selection(
        outputs: tuple, batch: Batch, memory: Array, progress: Array, context: StepContext
    ) -> Array:
        return write_label_rows(memory, batch, select_labels(outputs, batch, context, peer=1))

    objective = Objective(compute_loss, record_selection)
    is_kept = np.ones(len(trainer.train), bool)
    weights, is_kept = trainer.fit(
        "train", trainer.train, objective=objective, memory=is_kept, network_count=2
    )
    return audit_by_loss(trainer, weights, is_kept)
