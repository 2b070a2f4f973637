"""Converts scored spans to a distribution over fixed classes, for `mean_teacher` and `elr`.

Those methods compare two predictions class by class. A model's candidates cannot be the classes: a
DETR query has another span in every prediction, and hundreds of overlapping anchors divide the
probability so finely that any two predictions are nearly orthogonal. A class is instead a pair of
points on a coarse grid, one for the start and one for the end.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from morp_jax.candidates import Candidates

# The number of evenly spaced points from the start of a video to its end.
GRID_POINT_COUNT = 8


def compute_span_class_probabilities(
    candidates: Candidates, has_windows: bool = True
) -> Float[Array, "*members labels classes"]:
    """Returns the probability of each (start, end) pair of grid points.

    A span divides its probability among the four nearest pairs by bilinear interpolation, so the
    result is differentiable in regressed boundaries too.

    Args:
        candidates: A model's prediction.
        has_windows: False if the labels have only ratings, so that the spans are not trained. Each
            clip then counts as a span, with its saliency as the logit.
    """
    if not has_windows and candidates.saliency is not None:
        boundaries = jnp.linspace(0, 1, candidates.saliency.shape[-1] + 1)
        clip_spans = jnp.stack([boundaries[:-1], boundaries[1:]], axis=1)
        candidates = Candidates(clip_spans, candidates.saliency)
    spans = candidates.get_predicted_spans()
    if candidates.has_shared_spans:
        spans = spans[:1]
    positions = spans[..., None].clip(0, 1) * (GRID_POINT_COUNT - 1)
    weights = jax.nn.relu(1 - jnp.abs(positions - jnp.arange(GRID_POINT_COUNT)))
    class_weights = weights[..., 0, :, None] * weights[..., 1, None, :]
    class_weights = class_weights.reshape(*spans.shape[:2], GRID_POINT_COUNT**2)
    return jnp.einsum("...ls,lsc->...lc", jax.nn.softmax(candidates.logits), class_weights)
