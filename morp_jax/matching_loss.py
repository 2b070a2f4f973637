"""DETR's set loss, as Moment-DETR (Lei et al., 2021) applies it to moments.

Each window is matched with one predicted span, and all other spans are background. The matching
minimizes the sum over the matched pairs of

    l1 * L1(center and length) + giou * (1 - generalized IoU) - score * sigmoid(logit)

vidsift adds the softmax loss over the final spans as the term `ranking`. The set loss alone does
not order the spans that nearly match a window.

The three losses of this module differ mainly in their saliency terms. `matching` has a binary
cross-entropy, and `hinge_matching` has Moment-DETR's hinge loss. `contrastive_matching` adds
QD-DETR's (Moon et al., 2023) rank-aware contrastive loss and negative pairs to the hinge loss.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from core_jax.mesh import shardable
from core_jax.task import get_prediction
from core_jax.temporal_iou import compute_iou
from morp_jax.candidates import Candidates
from morp_jax.defaults import (
    ContrastiveMatchingLossHyperparameters,
    HingeMatchingLossHyperparameters,
    MatchingLossHyperparameters,
)
from morp_jax.highlights.loss import LossTerms, add_auxiliary_loss_terms
from morp_jax.highlights.ranking_loss import (
    compute_hinge_loss,
    compute_negative_pair_loss,
    compute_rank_contrastive_loss,
)
from morp_jax.loss import BatchWindows, softmax_loss

# An optional key of a model's outputs: the saliency logits of each label's video with another text.
NEGATIVE_SALIENCY_KEY = "negative_saliency"


@shardable
def compute_matching_loss_terms(
    outputs: Any,
    target: dict[str, Array],
    l1: float = MatchingLossHyperparameters.l1,
    giou: float = MatchingLossHyperparameters.giou,
    score: float = MatchingLossHyperparameters.score,
    background: float = MatchingLossHyperparameters.background,
    saliency: float = MatchingLossHyperparameters.saliency,
    ranking: float = MatchingLossHyperparameters.ranking,
) -> LossTerms:
    """Returns the weighted terms of the config's `matching` loss.

    Args:
        outputs: A model's outputs, whose prediction is a `Candidates`. If they are a dict with a
            list of `Candidates` under `layers`, the set loss is averaged over those.
        target: The batch's targets. They have no `windows` if the labels have only ratings.
        l1: The weight of the L1 loss on a matched span's center and length.
        giou: The weight of a matched span's generalized IoU loss.
        score: The weight of the binary cross-entropy between matched and unmatched spans.
        background: The relative weight of an unmatched span in that cross-entropy.
        saliency: The weight of the saliency loss.
        ranking: The weight of the softmax loss over the final spans.
    """
    terms = {}
    if "windows" in target:
        terms = _compute_set_loss_terms(outputs, target["windows"], l1, giou, score, background)
        terms["ranking"] = ranking * softmax_loss(outputs, target, regression=0.0)
    return add_auxiliary_loss_terms(terms, outputs, target, saliency)


@shardable
def compute_hinge_matching_loss_terms(
    outputs: Any,
    target: dict[str, Array],
    l1: float = HingeMatchingLossHyperparameters.l1,
    giou: float = HingeMatchingLossHyperparameters.giou,
    score: float = HingeMatchingLossHyperparameters.score,
    background: float = HingeMatchingLossHyperparameters.background,
    ranking: float = HingeMatchingLossHyperparameters.ranking,
    saliency: float = HingeMatchingLossHyperparameters.saliency,
    margin: float = HingeMatchingLossHyperparameters.margin,
) -> LossTerms:
    """Returns the weighted terms of the config's `hinge_matching` loss.

    Args:
        outputs: As in `compute_matching_loss_terms`. The set loss is summed over the `layers`.
        target: The batch's targets. They have no `windows` if the labels have only ratings.
        l1: The weight of the L1 loss on a matched span's center and length.
        giou: The weight of a matched span's generalized IoU loss.
        score: The weight of the binary cross-entropy between matched and unmatched spans.
        background: The relative weight of an unmatched span in that cross-entropy.
        ranking: The weight of the softmax loss over the final spans.
        saliency: The weight of the hinge loss on pairs of clips.
        margin: The margin of that hinge loss.
    """
    terms = {}
    if "windows" in target:
        # Moment-DETR's matching cost sums the L1 errors of center and length. Its loss averages.
        mean_terms = _compute_set_loss_terms(
            outputs, target["windows"], l1, giou, score, background, l1_cost_factor=2
        )
        terms = {name: len(_get_layers(outputs)) * term for name, term in mean_terms.items()}
        terms["ranking"] = ranking * softmax_loss(outputs, target, regression=0.0)
    hinge_loss = functools.partial(compute_hinge_loss, margin=margin)
    return add_auxiliary_loss_terms(terms, outputs, target, saliency, hinge_loss)


@shardable
def compute_contrastive_matching_loss_terms(
    outputs: Any,
    target: dict[str, Array],
    l1: float = ContrastiveMatchingLossHyperparameters.l1,
    giou: float = ContrastiveMatchingLossHyperparameters.giou,
    score: float = ContrastiveMatchingLossHyperparameters.score,
    background: float = ContrastiveMatchingLossHyperparameters.background,
    ranking: float = ContrastiveMatchingLossHyperparameters.ranking,
    saliency: float = ContrastiveMatchingLossHyperparameters.saliency,
    margin: float = ContrastiveMatchingLossHyperparameters.margin,
    contrastive: float = ContrastiveMatchingLossHyperparameters.contrastive,
    temperature: float = ContrastiveMatchingLossHyperparameters.temperature,
    negative: float = ContrastiveMatchingLossHyperparameters.negative,
) -> LossTerms:
    """Returns the weighted terms of the config's `contrastive_matching` loss.

    The arguments from `target` to `margin` are those of `compute_hinge_matching_loss_terms`.

    Args:
        outputs: A model's outputs. Without `negative_saliency`, as in evaluation, there is no term
            `negative`, and only the clips of a label's own pair are contrasted.
        contrastive: The weight of the rank-aware contrastive loss on the saliency.
        temperature: The softmax temperature of that loss.
        negative: The weight of the loss that lowers the saliency of negative pairs.
    """
    terms = compute_hinge_matching_loss_terms(
        outputs, target, l1, giou, score, background, ranking, saliency, margin
    )
    if "loss" in terms:
        # The hinge loss was the only term. Under the name `loss`, it would count as the total.
        terms = {"saliency": terms["loss"]}
    logits = get_prediction(outputs).saliency
    if logits is None:
        return terms
    negative_logits = outputs.get(NEGATIVE_SALIENCY_KEY) if isinstance(outputs, dict) else None
    terms["contrastive"] = contrastive * compute_rank_contrastive_loss(
        logits, target, temperature, negative_logits
    )
    if negative_logits is not None:
        terms["negative"] = negative * compute_negative_pair_loss(negative_logits)
    return terms


# Declares to `sift` that the set loss cannot use a soft target.
compute_matching_loss_terms.needs_hard_targets = True  # type: ignore[attr-defined]
compute_hinge_matching_loss_terms.needs_hard_targets = True  # type: ignore[attr-defined]
compute_contrastive_matching_loss_terms.needs_hard_targets = True  # type: ignore[attr-defined]


def match_windows_to_spans(
    costs: Float[Array, "windows spans"], valid_mask: Bool[Array, " windows"]
) -> Bool[Array, "windows spans"]:
    """Returns True for the pairs of the one-to-one assignment with the lowest total cost.

    Args:
        costs: The cost of assigning each span to each window.
        valid_mask: False for padding windows, which are not matched and displace no valid window.
    """
    if len(costs) == 1:
        is_cheapest = jax.nn.one_hot(costs.argmin(axis=1), costs.shape[1], dtype=bool)
        return is_cheapest & valid_mask[:, None]
    padded_costs = jnp.where(valid_mask[:, None], costs, costs.max() + 1)
    rows, columns = optax.assignment.hungarian_algorithm(padded_costs)
    return jnp.zeros(costs.shape, bool).at[rows, columns].set(valid_mask[rows])


def compute_generalized_iou(
    spans: Float[Array, "... 2"], other_spans: Float[Array, "... 2"]
) -> Float[Array, "..."]:
    """Returns the IoU of `spans` and `other_spans`, minus their gap as a fraction of their hull."""
    starts, ends = spans[..., 0], spans[..., 1]
    other_starts, other_ends = other_spans[..., 0], other_spans[..., 1]
    gap = jnp.maximum(starts, other_starts) - jnp.minimum(ends, other_ends)
    hull = jnp.maximum(ends, other_ends) - jnp.minimum(starts, other_starts)
    return compute_iou(spans, other_spans) - jnp.maximum(gap, 0) / jnp.maximum(hull, 1e-6)


def _compute_set_loss_terms(
    outputs: Any,
    windows: BatchWindows,
    l1_weight: float,
    giou_weight: float,
    score_weight: float,
    background_weight: float,
    l1_cost_factor: float = 1,
) -> LossTerms:
    """Returns the terms `l1`, `giou` and `score`, averaged over the layers and ensemble members.

    `l1_cost_factor` scales the L1 term in the matching cost, and not in the loss.
    """

    def compute_label_terms(spans: Array, logits: Array, windows: Array) -> dict[str, Array]:
        valid_mask = windows[:, 1] > windows[:, 0]
        differences = _convert_to_center_and_length(windows[:, None] - spans)
        errors = {
            "l1": l1_weight * jnp.abs(differences).mean(axis=-1),
            "giou": giou_weight * (1 - compute_generalized_iou(windows[:, None], spans)),
        }
        costs = l1_cost_factor * errors["l1"] + errors["giou"]
        costs -= score_weight * jax.nn.sigmoid(logits)
        assignment = match_windows_to_spans(jax.lax.stop_gradient(costs), valid_mask)
        is_matched = assignment.any(axis=0)
        span_weights = jnp.where(is_matched, 1, background_weight)
        cross_entropy = optax.sigmoid_binary_cross_entropy(logits, is_matched.astype(logits.dtype))
        terms = {
            name: (error * assignment).sum() / jnp.maximum(is_matched.sum(), 1)
            for name, error in errors.items()
        }
        terms["score"] = score_weight * (span_weights * cross_entropy).mean()
        return terms

    spans, logits = _stack_layers(outputs)
    terms = jax.vmap(jax.vmap(compute_label_terms), in_axes=(0, 0, None))(spans, logits, windows)
    return {name: term.mean(axis=0) for name, term in terms.items()}


def _get_layers(outputs: Any) -> list[Candidates]:
    """Returns the candidates of each decoder layer, or the prediction if `outputs` lists none."""
    layers = [get_prediction(outputs)]
    return outputs.get("layers", layers) if isinstance(outputs, dict) else layers


def _stack_layers(
    outputs: Any,
) -> tuple[Float[Array, "layers labels spans 2"], Float[Array, "layers labels spans"]]:
    """Returns each layer's unclipped spans and logits. An ensemble member counts as a layer."""
    layers = _get_layers(outputs)
    spans = jnp.stack(
        [
            layer.get_predicted_spans() if layer.regressed is None else layer.regressed
            for layer in layers
        ]
    )
    logits = jnp.stack([layer.logits for layer in layers])
    if logits.ndim == 4:
        spans = jnp.repeat(spans, logits.shape[1], axis=0)
        logits = logits.reshape(-1, *logits.shape[2:])
    return spans, logits


def _convert_to_center_and_length(spans: Float[Array, "... 2"]) -> Float[Array, "... 2"]:
    """Returns (center, length) for each (start, end) in `spans`."""
    return jnp.stack([spans.mean(axis=-1), spans[..., 1] - spans[..., 0]], axis=-1)
