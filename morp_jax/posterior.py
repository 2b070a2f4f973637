"""The posterior over one label's spans, given its inaccurate window and a similarity curve.

This model is vidsift's own, and `sift` uses it to correct windows. The curve x is Gaussian noise
with standard deviation 1, whose mean is d during the event and 0 elsewhere. Then

    log odds(clip c) = independence_factor * d * (x_c - d / 2)
    log posterior(span) = 10 * IoU(span, window) + Σ_{c in span} log odds(c) + constant

Strong evidence in the curve overrules the window, and weak evidence does not.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from core_jax.temporal_iou import compute_iou
from morp_jax.defaults import SoftmaxLossHyperparameters
from morp_jax.refinement import to_frame_span

# The weight of the IoU in the log posterior.
IOU_SHARPNESS = SoftmaxLossHyperparameters.sharpness
# A clip whose log odds are below minus this value is a gap. A window does not grow across a gap.
GAP_LOG_ODDS_THRESHOLD = 3.0


def clip_odds(
    curve: Float[Array, " clips"],
    separation: Float[Array, ""],
    mean_separation: float,
    independence_factor: float,
) -> Float[Array, " clips"]:
    """Returns the log odds that each clip is part of the event.

    The event's level d is the geometric mean of `separation` and `mean_separation`. This shrinks a
    noisy estimate toward the dataset's mean, and gives log odds of 0 if the curve shows no event.

    Args:
        curve: The similarity in standard deviations of its noise, with level 0 outside the window.
        separation: The mean of `curve` inside the labeled window.
        mean_separation: The mean of `separation` over all labels.
        independence_factor: At most 1. It discounts the evidence for the correlation between the
            noise of adjacent clips.
    """
    event_level = jnp.sqrt(jnp.maximum(separation, 0) * mean_separation)
    return independence_factor * event_level * (curve - event_level / 2)


def likeliest(
    clip_log_odds: Float[Array, " clips"], window: Float[Array, "2"]
) -> Float[Array, "2"]:
    """Returns the span with the highest posterior among those that overlap `window`.

    The spans are on the clip grid, but a boundary that does not move keeps its exact time.

    Args:
        clip_log_odds: The result of `clip_odds`.
        window: The labeled window, in fractions of the video. An empty one is returned unchanged.
    """
    clip_count = len(clip_log_odds)
    spans = np.column_stack(np.triu_indices(clip_count + 1, 1))
    labeled_span = to_frame_span(window, clip_count)
    iou = compute_iou(labeled_span, spans)
    prefix_sums = jnp.pad(jnp.cumsum(clip_log_odds), (1, 0))
    log_posterior = IOU_SHARPNESS * iou + prefix_sums[spans[:, 1]] - prefix_sums[spans[:, 0]]

    # Exclude spans that add a gap to the window. They could include a second occurrence of the
    # event, and all clips in between.
    gap_prefix_counts = jnp.pad(jnp.cumsum(clip_log_odds < -GAP_LOG_ODDS_THRESHOLD), (1, 0))
    hull_starts = jnp.minimum(spans[:, 0], labeled_span[0])
    hull_ends = jnp.maximum(spans[:, 1], labeled_span[1])
    hull_gap_counts = gap_prefix_counts[hull_ends] - gap_prefix_counts[hull_starts]
    labeled_gap_count = gap_prefix_counts[labeled_span[1]] - gap_prefix_counts[labeled_span[0]]
    is_allowed = (iou > 0) & (hull_gap_counts <= labeled_gap_count)

    best_span = jnp.asarray(spans)[jnp.argmax(jnp.where(is_allowed, log_posterior, -jnp.inf))]
    corrected = jnp.where(best_span == labeled_span, window, best_span / clip_count)
    is_nonempty = (window[1] > window[0]) & (corrected[1] > corrected[0])
    return jnp.where(is_nonempty, corrected, window)
