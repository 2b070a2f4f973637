"""The `boundary` loss of VSLNet (Zhang et al., ACL 2020).

The start and the end are each classified among the clips with a cross-entropy. The highlighting is
trained by the saliency loss, toward the windows extended at both ends.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from core_jax.errors import UserError
from core_jax.layers import average_members
from core_jax.mesh import shardable
from morp_jax.defaults import BoundaryLossHyperparameters
from morp_jax.highlights.loss import LossTerms, add_auxiliary_loss_terms


@shardable
def compute_boundary_loss_terms(
    outputs: Any,
    target: dict[str, Array],
    extension: float = BoundaryLossHyperparameters.extension,
    saliency: float = BoundaryLossHyperparameters.saliency,
) -> LossTerms:
    """Returns the terms of the config's `boundary` loss.

    The moment term is the sum of the start's and the end's cross-entropy, averaged over the
    label's windows.

    Args:
        outputs: A dict with `Candidates` under `prediction`, and with `start_logits` and
            `end_logits` of shape `[labels, clips]`.
        target: The batch's targets. They have no `windows` if the labels have only ratings.
        extension: The fraction of a window's length that the saliency target adds at each end.
        saliency: The weight of the saliency loss.

    Raises:
        UserError: If `outputs` has no boundary logits.
    """
    if not (isinstance(outputs, Mapping) and {"start_logits", "end_logits"} <= outputs.keys()):
        raise UserError(
            "the loss boundary needs a model that returns a dict with `start_logits` and "
            "`end_logits`, as vslnet does. Use another loss, such as softmax."
        )
    terms = {}
    if "windows" in target:
        starts, ends = jnp.moveaxis(target["windows"], -1, 0)
        valid_mask = ends > starts
        clip_count = outputs["start_logits"].shape[-1]
        # Boundaries are rounded to those of the clips, and a window keeps its center's clip.
        center_clips = jnp.floor((starts + ends) / 2 * clip_count)
        first_clips = jnp.minimum(jnp.round(starts * clip_count), center_clips)
        last_clips = jnp.maximum(jnp.round(ends * clip_count) - 1, center_clips)
        start_loss = _compute_cross_entropy(outputs["start_logits"], first_clips, valid_mask)
        end_loss = _compute_cross_entropy(outputs["end_logits"], last_clips, valid_mask)
        terms["moment"] = start_loss + end_loss
        margins = extension * (ends - starts)
        target = {**target, "windows": jnp.stack([starts - margins, ends + margins], axis=-1)}
    return add_auxiliary_loss_terms(terms, outputs, target, saliency)


def _compute_cross_entropy(
    logits: Float[Array, "*members labels clips"],
    clip_indices: Float[Array, "labels windows"],
    valid_mask: Bool[Array, "labels windows"],
) -> Float[Array, " labels"]:
    """Returns the mean negative log probability of the `clip_indices` in `valid_mask`."""
    indices = clip_indices.astype(int).clip(0, logits.shape[-1] - 1)
    log_probabilities = average_members(jax.nn.log_softmax(logits), 2)
    window_losses = -jnp.take_along_axis(log_probabilities, indices, axis=1)
    return (window_losses * valid_mask).sum(axis=1) / jnp.maximum(valid_mask.sum(axis=1), 1)


# Declares to `sift` that this loss cannot use a soft target.
compute_boundary_loss_terms.needs_hard_targets = True  # type: ignore[attr-defined]
