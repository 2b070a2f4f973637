"""The saliency loss, which the built-in moment losses include by default.

A clip's target is its mean rating, from 0 to 1. For a label without ratings, it is the fraction of
the clip that the label's windows cover.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from core_jax.errors import UserError
from core_jax.layers import average_members
from core_jax.task import get_prediction
from morp_jax.highlights.ratings import CLIP_RATING_KEY, CLIPS_PER_VIDEO_KEY
from morp_jax.spans import compute_union_coverage

LossTerms = dict[str, Float[Array, " labels"]]


def add_auxiliary_loss_terms(
    moment_terms: LossTerms,
    outputs: Any,
    target: dict[str, Array],
    saliency_weight: float,
    saliency_loss: Callable[[Array, dict[str, Array]], Array] | None = None,
) -> LossTerms:
    """Returns `moment_terms` with the terms `saliency` and `penalty`, if the model has those.

    If there is only one term, it is named `loss`, so that it is not logged twice.

    Args:
        moment_terms: The losses on the windows. Empty if the labels have only ratings.
        outputs: A model's outputs, whose prediction is a `Candidates`.
        target: The batch's targets.
        saliency_weight: The weight of the saliency loss.
        saliency_loss: A function of the logits and `target` that replaces `compute_saliency_loss`.

    Raises:
        UserError: If the labels have no windows and the model predicts no saliency.
    """
    terms = dict(moment_terms)
    candidates = get_prediction(outputs)
    if candidates.saliency is not None:
        saliency_loss = saliency_loss or compute_saliency_loss
        terms["saliency"] = saliency_weight * saliency_loss(candidates.saliency, target)
    if not terms:
        raise UserError(
            "the labels have saliency and no windows, and this model gives no saliency. "
            "Use a model that predicts saliency, such as span."
        )
    if candidates.penalty is not None:
        terms["penalty"] = average_members(candidates.penalty, 1)
    if len(terms) == 1:
        [only_term] = terms.values()
        return {"loss": only_term}
    return terms


def compute_saliency_loss(
    logits: Float[Array, "*members labels clips"], target: dict[str, Array]
) -> Float[Array, " labels"]:
    """Returns the mean binary cross-entropy between `logits` and the saliency of `target`."""
    saliency_targets = compute_saliency_targets(target, logits.shape[-1])
    cross_entropy = optax.sigmoid_binary_cross_entropy(logits, saliency_targets)
    return average_members(cross_entropy.mean(axis=-1), 1)


def has_saliency_targets(target: dict[str, Array]) -> bool:
    """Returns whether `target` has windows or ratings, as it does during training."""
    return "windows" in target or CLIP_RATING_KEY in target


def compute_saliency_targets(
    target: dict[str, Array], clip_count: int
) -> Float[Array, "labels clips"]:
    """Returns the saliency target of each of a model's clips, from 0 to 1.

    Args:
        target: A batch's targets, with windows, ratings or both.
        clip_count: The number of clips that the model sees.
    """
    coverage = compute_union_coverage(target["windows"], clip_count) if "windows" in target else 0
    if CLIP_RATING_KEY not in target:
        return jnp.asarray(coverage)
    clips_per_video = target[CLIPS_PER_VIDEO_KEY]
    ratings = jax.vmap(_resample_ratings, (0, 0, None))(
        target[CLIP_RATING_KEY], clips_per_video, clip_count
    )
    is_rated = clips_per_video[:, None] > 0
    return jnp.where(is_rated, ratings, coverage)


def _resample_ratings(
    ratings: Float[Array, " rated_clips"], clips_per_video: Float[Array, ""], clip_count: int
) -> Float[Array, " clips"]:
    """Returns the mean of `ratings` in each of `clip_count` equal parts of the video."""
    prefix_sums = jnp.pad(jnp.cumsum(ratings), (1, 0))
    boundaries = jnp.linspace(0, clips_per_video, clip_count + 1)
    positions = jnp.arange(len(prefix_sums), dtype=prefix_sums.dtype)
    sums = jnp.diff(jnp.interp(boundaries, positions, prefix_sums))
    return (sums * clip_count / jnp.maximum(clips_per_video, 1e-6)).clip(0, 1)
