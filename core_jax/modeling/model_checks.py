"""Traces a user's model in evaluation mode before training, so that a mistake costs no run."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from core_jax.data.collation import ChunkIndices, DeviceDataset, StepChunk, collate_batch
from core_jax.errors import UserError
from core_jax.modeling.contract import report_contract_errors
from core_jax.modeling.modes import Variables
from core_jax.training.predictor import Predictor


def check_evaluation_outputs(
    predictor: Predictor,
    variables: Variables,
    chunk: StepChunk,
    training_target_names: Collection[str],
) -> None:
    """Raises `UserError` unless the task can decode the model's outputs. Nothing is computed.

    Args:
        predictor: Holds the model and the task.
        variables: The model's variables, or only their shapes.
        chunk: A step of training labels.
        training_target_names: The targets that a batch does not have in evaluation.
    """
    name = predictor.model_class.__name__
    contract = predictor.task.output_contract

    def check_outputs(weights: Variables, indices: ChunkIndices, dataset: DeviceDataset) -> None:
        batch = collate_batch(dataset, indices)
        # With one more video, an output for each video cannot pass as one for each label.
        if len(batch.video_id) == len(batch.mask):
            video_fields: dict[str, Any] = {
                field: jnp.concatenate([getattr(batch, field), getattr(batch, field)[:1]])
                for field in ("clips", "clip_mask", "seconds", "video_id")
            }
            batch = batch._replace(**video_fields)
        target = {key: x for key, x in batch.target.items() if key not in training_target_names}
        outputs = predictor.apply(weights, batch._replace(target=target))
        description = (
            f"{name} returns {_describe_shapes(outputs)} for {len(batch.mask)} labels of "
            f"{len(batch.video_id)} videos"
        )
        with report_contract_errors(description, contract):
            decoded = predictor.task.decode(outputs)
            predictor.task.validate_outputs(outputs, batch)
        if any(leaf.shape[:1] != batch.mask.shape for leaf in jax.tree.leaves(decoded)):
            raise UserError(
                f"{description}. Gather a result for each video with `[batch.video]`.\n{contract}"
            )

    predictor.compile_step(check_outputs).eval_shape(variables, chunk.indices, chunk.device_dataset)


def _describe_shapes(outputs: Any) -> str:
    """Returns the structure of `outputs` as text, with each array as its shape."""
    return str(jax.tree.map(lambda x: list(getattr(x, "shape", ())), outputs))
