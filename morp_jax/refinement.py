"""Semantics-guided refinement (Vid-Morp, section 4.1.1), as functions of one label.

`jax.vmap` adds the batch axis. A span in this module is a half-open pair of frame indices.

| paper | here |
|---|---|
| s_t, the similarity of frame t to the query | `similarity`, from `methods.similarity` |
| (τ_s, τ_e), the pseudo boundary | `span` |
| γ(τ_s, τ_e), the moment contrastive score | `compute_sum_contrast` |
| dropping the R percent with the lowest γ | `compute_keep_mask` |
| moving τ_s and τ_e by δ, with α₁ and α₂ | `adjust_boundaries` |

This module departs from the paper in two ways:

1. The paper's γ is a ratio of sums. Cosines lie in a narrow band, so it is close to
   length / (T - length) and mostly measures the length. `compute_mean_contrast` and
   `compute_inside_mean` do not, and the default is one of those.
2. The paper's boundary update has its result τ' in its own condition. `adjust_boundaries` states
   the interpretation that is implemented.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from core_jax.audit import convert_fraction_to_count
from morp_jax.defaults import ReCorrectHyperparameters

SimilarityCurve = Float[Array, " frames"]
FrameSpan = Int[Array, "2"]

EPSILON = 1e-6


def to_frame_span(span: Float[Array, "... 2"], frame_count: int) -> Int[Array, "... 2"]:
    """Returns `span` rounded to frame boundaries. The result has at least one frame.

    Args:
        span: As (start, end), in fractions of the video.
        frame_count: T, the number of frames in the video.
    """
    start, end = jnp.moveaxis(jnp.round(span * frame_count).astype(int), -1, 0)
    start = jnp.clip(start, 0, frame_count - 1)
    end = jnp.clip(end, start + 1, frame_count)
    return jnp.stack([start, end], axis=-1)


def rescale_similarity(similarity: SimilarityCurve) -> SimilarityCurve:
    """Returns `similarity` scaled to [0, 1], since cosines lie in a narrow band of either sign."""
    return (similarity - similarity.min()) / jnp.maximum(jnp.ptp(similarity), EPSILON)


def compute_sum_contrast(similarity: SimilarityCurve, span: FrameSpan) -> Float[Array, ""]:
    """Returns the paper's γ: the sum of `similarity` inside `span` over its sum outside.

    The ratio is meaningless if a sum is negative, so a curve with negative values is first shifted
    to have a minimum of 0.
    """
    similarity = similarity - jnp.minimum(similarity.min(), 0)
    is_inside = _compute_inside_mask(span, len(similarity))
    inside_sum = similarity.sum(where=is_inside)
    outside_sum = similarity.sum(where=~is_inside)
    return inside_sum / jnp.maximum(outside_sum, EPSILON)


def compute_mean_contrast(similarity: SimilarityCurve, span: FrameSpan) -> Float[Array, ""]:
    """Returns γ with means: the mean of `similarity` inside `span` over its mean outside.

    The result is 1 if `span` covers the whole video.
    """
    is_outside = ~_compute_inside_mask(span, len(similarity))
    inside_mean = compute_inside_mean(similarity, span)
    outside_mean = similarity.mean(where=is_outside)
    return jnp.where(is_outside.any(), inside_mean / jnp.maximum(outside_mean, EPSILON), 1.0)


def compute_inside_mean(similarity: SimilarityCurve, span: FrameSpan) -> Float[Array, ""]:
    """Returns the mean of `similarity` over the frames of `span`."""
    return similarity.mean(where=_compute_inside_mask(span, len(similarity)))


def compute_keep_mask(
    contrast_scores: Float[Array, " labels"], drop_fraction: float
) -> Bool[Array, " labels"]:
    """Returns False for the labels that label cleaning drops.

    Args:
        contrast_scores: Each label's γ.
        drop_fraction: R, the fraction of the labels to drop, starting from the lowest score.
    """
    ranks = jnp.argsort(jnp.argsort(contrast_scores))
    return ranks >= convert_fraction_to_count(drop_fraction, len(contrast_scores))


def adjust_boundaries(
    similarity: SimilarityCurve,
    span: FrameSpan,
    step: int = ReCorrectHyperparameters.step,
    shrink: float = ReCorrectHyperparameters.shrink,
    grow: float = ReCorrectHyperparameters.grow,
) -> FrameSpan:
    """Returns the paper's b̂: `span` after its start and then its end have been adjusted.

    With μ the span's current mean similarity, a boundary moves inward by δ frames while the δ
    frames just inside it average below α₁ μ. If it did not move inward, it moves outward while the
    δ frames just outside it average above α₂ μ. It never reverses, so the iteration terminates.

    Args:
        similarity: s_t, scaled to [0, 1] by `rescale_similarity`.
        span: (τ_s, τ_e).
        step: δ, in frames.
        shrink: α₁.
        grow: α₂.
    """
    frame_count = len(similarity)
    prefix_sums = jnp.concatenate([jnp.zeros(1), jnp.cumsum(similarity)])

    def compute_mean(first: Array, second: Array) -> Array:
        """Returns the mean similarity between two boundaries, which may be in either order."""
        length = jnp.where(first == second, 1, second - first)
        return (prefix_sums[second] - prefix_sums[first]) / length

    def adjust_boundary(boundary: Array, opposite: Array, inward_step: int) -> Array:
        def move_inward(boundary: Array) -> Array:
            moved = boundary + inward_step
            is_dissimilar = compute_mean(boundary, moved) < shrink * compute_mean(
                boundary, opposite
            )
            stays_nonempty = abs(opposite - boundary) > step
            return jnp.where(is_dissimilar & stays_nonempty, moved, boundary)

        def move_outward(boundary: Array) -> Array:
            moved = jnp.clip(boundary - inward_step, 0, frame_count)
            is_similar = compute_mean(boundary, moved) > grow * compute_mean(boundary, opposite)
            return jnp.where(is_similar, moved, boundary)

        shrunk = _iterate_to_fixed_point(move_inward, boundary)
        grown = _iterate_to_fixed_point(move_outward, boundary)
        return jnp.where(shrunk != boundary, shrunk, grown)

    start = adjust_boundary(span[0], span[1], step)
    end = adjust_boundary(span[1], start, -step)
    return jnp.stack([start, end])


def _iterate_to_fixed_point(update: Callable[[Array], Array], initial_value: Array) -> Array:
    """Applies `update` repeatedly, and returns the first value that it does not change."""

    def has_changed(state: tuple[Array, Array]) -> Array:
        previous, current = state
        return previous != current

    def apply_update(state: tuple[Array, Array]) -> tuple[Array, Array]:
        _, current = state
        return current, update(current)

    _, value = jax.lax.while_loop(has_changed, apply_update, (initial_value, update(initial_value)))
    return value


def _compute_inside_mask(span: FrameSpan, frame_count: int) -> Bool[Array, " frames"]:
    """Returns True for the frames of `span`."""
    frame_indices = jnp.arange(frame_count)
    return (span[0] <= frame_indices) & (frame_indices < span[1])
