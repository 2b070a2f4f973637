"""The `softmax`, `iou` and `scaled_iou` losses on scored candidate spans.

Each adds an L1 loss on the regressed boundaries to a loss on the scores. `iou` has the form of
L_SimBase in Vid-Morp (section 4.1.2), whose code is not released: each anchor's score is trained
toward its IoU with the label. `scaled_iou`, from 2D-TAN, first rescales that IoU. `softmax` is
vidsift's own. Its target distribution over the candidates is

    softmax(sharpness * IoU)

For an unverified label whose window `sift` may have corrected, the target is instead

    softmax(sharpness * (0.3 IoU + 0.8 accuracy IoU⁴) + span log odds + 0.8 log p)

where `accuracy` is the estimated accuracy of the dataset's boundaries, the span log odds are the
sum of its clips' log odds, and p is the model's own probability, with no gradient.

`target["windows"]` has shape `[labels, windows, 2]`, in fractions of the video. It is padded with
empty windows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from core_jax.data.extra_fields import INTERNAL_TARGET_PREFIX
from core_jax.errors import UserError
from core_jax.layers import average_members
from core_jax.mesh import shardable
from core_jax.task import get_prediction
from core_jax.temporal_iou import compute_iou
from morp_jax.candidates import Candidates
from morp_jax.defaults import (
    IouLossHyperparameters,
    ScaledIouLossHyperparameters,
    SoftmaxLossHyperparameters,
)
from morp_jax.highlights.loss import LossTerms, add_auxiliary_loss_terms
from morp_jax.spans import compute_span_coverage

BatchWindows = Float[Array, "labels windows 2"]

# The boundaries of a candidate are regressed to a window if their IoU exceeds this.
POSITIVE_IOU_THRESHOLD = 0.5
# The maximum number of a label's windows that are compared with all candidates together.
WINDOW_BATCH_SIZE = 32

# A method sets these three targets to obtain the soft target.
# The log odds that each clip is part of the moment.
CLIP_LOG_ODDS_KEY = "clip_odds"
# For each label, from 0 for the plain target to 1 for the soft target.
UNVERIFIED_WINDOW_KEY = f"{INTERNAL_TARGET_PREFIX}unverified_window"
# For each label, from 0 for uninformative boundaries to 1 for exact ones. It defaults to 0.
BOUNDARY_ACCURACY_KEY = f"{INTERNAL_TARGET_PREFIX}boundary_accuracy"

# The weight of the model's log probabilities in the soft target. It is below 1 to limit
# confirmation bias.
BOOTSTRAP_WEIGHT = 0.8
# The weights of IoU and IoU⁴ in the soft target. The linear term tolerates an inaccurate window,
# and the quartic term keeps a peak at an accurate one.
LINEAR_WEIGHT = 0.3
QUARTIC_WEIGHT = 0.8


@shardable
def softmax_loss(
    outputs: Any,
    target: dict[str, Array],
    sharpness: float = SoftmaxLossHyperparameters.sharpness,
    regression: float = SoftmaxLossHyperparameters.regression,
) -> Float[Array, " labels"]:
    """Returns each label's cross-entropy toward softmax(`sharpness` * IoU), plus its boundary loss.

    The target of a label with several windows is the mean of their distributions.

    Args:
        outputs: A model's outputs, whose prediction is a `Candidates`.
        target: The batch's targets. If they include `clip_odds`, the soft target is used.
        sharpness: The inverse temperature of the target distribution.
        regression: The weight of the L1 loss on the regressed boundaries, if there are any.
    """
    candidates: Candidates = get_prediction(outputs)
    log_prior = None
    if CLIP_LOG_ODDS_KEY in target:
        log_prior = _compute_log_prior(candidates, target[CLIP_LOG_ODDS_KEY])

    def compute_window_distributions(windows: BatchWindows) -> tuple[Array, Array]:
        valid_mask = windows[..., 1:] > windows[..., :1]
        iou = _compute_window_iou(windows, candidates)
        logits = sharpness * iou
        if log_prior is not None:
            accuracy = jnp.reshape(target.get(BOUNDARY_ACCURACY_KEY, 0.0), (-1, 1, 1))
            kernel = LINEAR_WEIGHT * iou + QUARTIC_WEIGHT * accuracy * iou**4
            soft_logits = sharpness * kernel + log_prior
            logits += target[UNVERIFIED_WINDOW_KEY][:, None, None] * (soft_logits - logits)
        return jax.nn.softmax(logits) * valid_mask, valid_mask

    distribution_sums, window_counts = _reduce_over_windows(
        jnp.sum, compute_window_distributions, target["windows"]
    )
    target_distribution = distribution_sums / jnp.maximum(window_counts, 1)
    cross_entropy = -(target_distribution * jax.nn.log_softmax(candidates.logits)).sum(-1)
    score_loss = average_members(cross_entropy, 1)
    return score_loss + regression * _compute_boundary_loss(candidates, target["windows"])


@shardable
def compute_softmax_loss_terms(
    outputs: Any,
    target: dict[str, Array],
    sharpness: float = SoftmaxLossHyperparameters.sharpness,
    regression: float = SoftmaxLossHyperparameters.regression,
    saliency: float = SoftmaxLossHyperparameters.saliency,
) -> LossTerms:
    """Returns the terms of the config's `softmax` loss: `softmax_loss` and the auxiliary terms.

    Args:
        outputs: A model's outputs, whose prediction is a `Candidates`.
        target: The batch's targets. They have no `windows` if the labels have only ratings.
        sharpness: The inverse temperature of the target distribution.
        regression: The weight of the L1 loss on the regressed boundaries.
        saliency: The weight of the saliency loss.
    """
    terms = {}
    if "windows" in target:
        terms["moment"] = softmax_loss(outputs, target, sharpness, regression)
    return add_auxiliary_loss_terms(terms, outputs, target, saliency)


@shardable
def compute_iou_loss_terms(
    outputs: Any,
    target: dict[str, Array],
    regression: float = IouLossHyperparameters.regression,
    saliency: float = IouLossHyperparameters.saliency,
) -> LossTerms:
    """Returns the terms of the config's `iou` loss.

    The moment term is the binary cross-entropy between each candidate's score and its highest IoU
    with the label's windows, plus the boundary loss.

    Args:
        outputs: A model's outputs, whose prediction is a `Candidates`.
        target: The batch's targets. They have no `windows` if the labels have only ratings.
        regression: The weight of the L1 loss on the regressed boundaries.
        saliency: The weight of the saliency loss.
    """
    return compute_scaled_iou_loss_terms(outputs, target, 0.0, 1.0, regression, saliency)


@shardable
def compute_scaled_iou_loss_terms(
    outputs: Any,
    target: dict[str, Array],
    min_iou: float = ScaledIouLossHyperparameters.min_iou,
    max_iou: float = ScaledIouLossHyperparameters.max_iou,
    regression: float = ScaledIouLossHyperparameters.regression,
    saliency: float = ScaledIouLossHyperparameters.saliency,
) -> LossTerms:
    """Returns the terms of the config's `scaled_iou` loss, which is `iou` with a rescaled target.

    Args:
        outputs: A model's outputs, whose prediction is a `Candidates`.
        target: The batch's targets. They have no `windows` if the labels have only ratings.
        min_iou: The IoU up to which a candidate's target is 0.
        max_iou: The IoU from which a candidate's target is 1. The target is linear in between.
        regression: The weight of the L1 loss on the regressed boundaries.
        saliency: The weight of the saliency loss.

    Raises:
        UserError: If `min_iou` is not less than `max_iou`.
    """
    if min_iou >= max_iou:
        raise UserError(
            f"config.loss.min_iou is {min_iou}, and must be less than config.loss.max_iou, "
            f"which is {max_iou}"
        )
    terms = {}
    if "windows" in target:
        candidates: Candidates = get_prediction(outputs)
        iou = _reduce_over_windows(
            jnp.max, lambda windows: _compute_window_iou(windows, candidates), target["windows"]
        )
        scaled_iou = ((iou - min_iou) / (max_iou - min_iou)).clip(0, 1)
        cross_entropy = optax.sigmoid_binary_cross_entropy(candidates.logits, scaled_iou).mean(-1)
        score_loss = average_members(cross_entropy, 1)
        boundary_loss = _compute_boundary_loss(candidates, target["windows"])
        terms["moment"] = score_loss + regression * boundary_loss
    return add_auxiliary_loss_terms(terms, outputs, target, saliency)


def _compute_log_prior(
    candidates: Candidates, clip_log_odds: Float[Array, "labels clips"]
) -> Float[Array, "labels 1 candidates"]:
    """Returns the terms of the soft target's logits that do not depend on the labeled window."""
    coverage = compute_span_coverage(candidates.get_reference_spans(), clip_log_odds.shape[1])
    span_log_odds = jnp.einsum("...sc,...c->...s", coverage, clip_log_odds)
    log_probabilities = jax.nn.log_softmax(jax.lax.stop_gradient(candidates.logits))
    return (span_log_odds + BOOTSTRAP_WEIGHT * average_members(log_probabilities, 2))[:, None]


def _compute_boundary_loss(
    candidates: Candidates, windows: BatchWindows
) -> Float[Array, " labels"] | float:
    """Returns the mean L1 distance between each window and its positive candidates' spans."""
    regressed_spans = candidates.regressed
    if regressed_spans is None:
        return 0.0

    def sum_positive_errors(windows: BatchWindows) -> tuple[Array, Array]:
        errors = jnp.abs(regressed_spans[:, None] - windows[:, :, None]).sum(-1)
        is_positive = _compute_window_iou(windows, candidates) > POSITIVE_IOU_THRESHOLD
        if candidates.anchors is None:
            # Without anchors, a window may have no span above the threshold, and so no gradient.
            is_nearest = errors == errors.min(axis=-1, keepdims=True)
            is_positive |= is_nearest & (windows[..., 1:] > windows[..., :1])
        return (errors * is_positive).sum(-1), is_positive.sum(-1)

    error_sums, positive_counts = _reduce_over_windows(jnp.sum, sum_positive_errors, windows)
    return error_sums / jnp.maximum(positive_counts, 1)


def _compute_window_iou(
    windows: BatchWindows, candidates: Candidates
) -> Float[Array, "labels windows candidates"]:
    """Returns the IoU of each window with each of its label's reference spans."""
    return compute_iou(windows[:, :, None], jnp.expand_dims(candidates.get_reference_spans(), -3))


def _reduce_over_windows(
    reduction: Callable[..., Array], function: Callable[[Array], Any], windows: BatchWindows
) -> Any:
    """Returns each array of `function(windows)` reduced over its window axis, axis 1.

    To bound the memory, more than `WINDOW_BATCH_SIZE` windows are processed in sequential groups.
    """

    def reduce_group(group: BatchWindows) -> Any:
        return jax.tree.map(lambda array: reduction(array, axis=1), function(group))

    label_count, window_count, _ = windows.shape
    if window_count <= WINDOW_BATCH_SIZE:
        return reduce_group(windows)
    padded = jnp.pad(windows, ((0, 0), (0, -window_count % WINDOW_BATCH_SIZE), (0, 0)))
    groups = padded.reshape(label_count, -1, WINDOW_BATCH_SIZE, 2).swapaxes(0, 1)
    group_results = jax.lax.map(jax.checkpoint(reduce_group), groups)
    return jax.tree.map(lambda array: reduction(array, axis=0), group_results)
