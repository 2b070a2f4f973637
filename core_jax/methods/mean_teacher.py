"""Mean teacher (Tarvainen and Valpola, 2017).

The teacher is the moving average of the student's weights. With their class probabilities p' and p,

    L = L_supervised + consistency · exp(-5 (1 - ramp)²) · ‖p - p'‖²
"""

from typing import Any

import jax.numpy as jnp

from core_jax.batch import Batch
from core_jax.layers import average_members
from core_jax.mesh import shardable
from core_jax.methods.common import add_regularizer, audit_by_loss, compute_ramp
from core_jax.methods.defaults import TEACHER_EMA_DECAY, MeanTeacherHyperparameters
from core_jax.step import Objective, StepContext
from core_jax.trainer import Outcome, Trainer


@shardable
def train_with_mean_teacher(
    trainer: Trainer,
    consistency: float = MeanTeacherHyperparameters.consistency,
    ramp_up: float = MeanTeacherHyperparameters.ramp_up,
) -> Outcome:
    """Trains a student, and returns its teacher with an audit of the teacher's losses.

    Args:
        trainer: Supplies the model, the loss, the labels and `config.ema_decay`, where 0 means
            `TEACHER_EMA_DECAY`.
        consistency: The weight of the consistency term.
        ramp_up: The fraction of training during which that weight rises to its full value.
    """

    def compute_loss(outputs: Any, batch: Batch, memory: None, context: StepContext) -> Any:
        assert context.averaged_variables is not None
        teacher_outputs = trainer.apply(context.averaged_variables, batch)
        student = trainer.task.compute_class_probabilities(outputs)
        teacher = trainer.task.compute_class_probabilities(teacher_outputs)
        distances = average_members(jnp.square(student - teacher).sum(axis=-1), 1)
        weight = consistency * jnp.exp(-5 * (1 - compute_ramp(context.progress, ramp_up)) ** 2)
        terms = trainer.loss.compute_terms(outputs, batch.target, context=context)
        return add_regularizer(terms, "consistency", weight * distances, batch)

    decay = trainer.config["ema_decay"] or TEACHER_EMA_DECAY
    result = trainer.fit("train", trainer.train, objective=Objective(compute_loss), ema_decay=decay)
    return audit_by_loss(trainer, result.weights)
