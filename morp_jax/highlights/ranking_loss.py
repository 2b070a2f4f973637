"""The saliency losses of Moment-DETR (Lei et al., 2021) and QD-DETR (Moon et al., 2023).

They rank a video's clips by the targets of `compute_saliency_targets`, which are from 0 to 1.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from core_jax.layers import average_members
from morp_jax.highlights.loss import compute_saliency_targets

SaliencyLogits = Float[Array, "*members labels clips"]

# Moment-DETR sums the hinge losses of two sampled pairs of clips.
HINGE_PAIR_COUNT = 2
# The number of saliency ranks above 0. QVHighlights sums three ratings from 0 to 4.
RANK_COUNT = 12


def compute_hinge_loss(
    logits: SaliencyLogits, target: dict[str, Array], margin: float
) -> Float[Array, " labels"]:
    """Returns the expected sum of max(0, `margin` + low - high) over two random pairs of clips.

    A pair's probability is proportional to the difference between its saliency targets. The loss is
    0 if all of a label's clips have the same target.

    Args:
        logits: The predicted saliency.
        target: A batch's targets, with windows, ratings or both.
        margin: The amount by which the more salient clip's logit should exceed the other's.
    """
    saliency = compute_saliency_targets(target, logits.shape[-1])
    pair_weights = jax.nn.relu(saliency[:, :, None] - saliency[:, None])
    # The floor keeps the rounding errors of equal targets from being normalized to a distribution.
    pair_weights /= jnp.maximum(pair_weights.sum(axis=(1, 2), keepdims=True), 1)
    pair_losses = jax.nn.relu(margin + logits[..., None, :] - logits[..., None])
    return HINGE_PAIR_COUNT * average_members((pair_weights * pair_losses).sum(axis=(-2, -1)), 1)


def compute_rank_contrastive_loss(
    logits: SaliencyLogits,
    target: dict[str, Array],
    temperature: float,
    negative_logits: SaliencyLogits | None = None,
) -> Float[Array, " labels"]:
    """Returns the cross-entropy toward the clips of at least each rank, averaged over the ranks.

    A rank that none of a label's clips reaches contributes 0.

    Args:
        logits: The predicted saliency.
        target: A batch's targets, with windows, ratings or both.
        temperature: The softmax temperature.
        negative_logits: The saliency of each label's negative pair. Its clips join the softmax.
    """
    clip_count = logits.shape[-1]
    ranks = jnp.round(RANK_COUNT * compute_saliency_targets(target, clip_count))
    is_positive = ranks[:, None] > np.arange(RANK_COUNT)[:, None]
    clip_weights = (is_positive / jnp.maximum(is_positive.sum(-1, keepdims=True), 1)).mean(axis=1)
    if negative_logits is not None:
        logits = jnp.concatenate([logits, negative_logits], axis=-1)
    log_probabilities = jax.nn.log_softmax(logits / temperature)[..., :clip_count]
    return average_members(-(clip_weights * log_probabilities).sum(axis=-1), 1)


def compute_negative_pair_loss(negative_logits: SaliencyLogits) -> Float[Array, " labels"]:
    """Returns the mean over the clips of -log(1 - sigmoid(`negative_logits`))."""
    return average_members(jax.nn.softplus(negative_logits).mean(axis=-1), 1)
