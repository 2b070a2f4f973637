"""Evidence: the window of a video that shows an answer. This method is vidsift's own.

A video is divided into a grid of G = 32 equal steps, whatever its number of clips. The candidate
spans are all G (G + 1) / 2 = 528 runs of consecutive steps. For each answer, a model outputs its
attention α over the steps and, if it has a span head, a logit z_s for each span s.

**Training.** If a label has true windows W, the outputs for its true answer have the loss

    L = -Σ_t c_t log α_t - Σ_s y_s log softmax(z)_s
    c_t ∝ max over w in W of |t ∩ w| / |t|
    y = softmax over s of (10 · max over w in W of IoU(s, w))

where t is a step and Σ_t c_t = 1. A model without a span head has only the first term.

**Prediction.** The predicted window has the highest expected IoU, which is also its score:

    argmax over s of Σ_s' softmax(z)_s' · IoU(s, s')

Without a span head, z_s = -KL(uniform over s ‖ α) = log |s| + mean over t in s of log α_t.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from core_jax.batch import Batch
from core_jax.data.extra_fields import INTERNAL_TARGET_PREFIX
from core_jax.layers import average_members
from core_jax.products import matmul
from core_jax.temporal_iou import compute_iop, compute_iou, compute_weighted_iou

# The key in `batch.target` of the true windows, in fractions of the video. Padding has length 0.
EVIDENCE_TARGET_KEY = f"{INTERNAL_TARGET_PREFIX}evidence_windows"
GRID_STEP_COUNT = 32
# The first and the last step of each candidate span. Both are inside the span.
SPAN_FIRST_STEPS, SPAN_LAST_STEPS = np.triu_indices(GRID_STEP_COUNT)
SPAN_STEP_COUNTS = SPAN_LAST_STEPS - SPAN_FIRST_STEPS + 1
# The (start, end) of each candidate span, in fractions of the video.
CANDIDATE_SPANS = (
    np.stack([SPAN_FIRST_STEPS, SPAN_LAST_STEPS + 1], axis=1).astype(np.float32) / GRID_STEP_COUNT
)
SPAN_TARGET_SHARPNESS = 10.0  # The factor on the IoU in the soft target y.
ATTENTION_EPSILON = 1e-9  # Added to the attention before its logarithm.


class GroundedOutputs(NamedTuple):
    """The outputs of a model that locates its answers in the video.

    The `answers` axis of `attention` and `span_logits` has size 1 if all answers use the same row.

    Attributes:
        prediction: The answer logits.
        attention: The attention α over the grid. Each row sums to 1.
        span_logits: The logits z of `CANDIDATE_SPANS`, or None if the model has no span head.
    """

    prediction: Float[Array, "*members labels answers"]
    attention: Float[Array, "*members labels answers steps"]
    span_logits: Float[Array, "*members labels answers spans"] | None = None


QAOutputs = GroundedOutputs | Float[Array, "*members labels answers"]


def with_attention(
    logits: Float[Array, "*members labels answers"],
    attention: Float[Array, "*members labels answers clips"],
    batch: Batch,
    spans: Float[Array, "*members labels answers spans"] | None = None,
) -> QAOutputs:
    """Returns a model's outputs in the form from which vidsift derives each answer's evidence.

    Args:
        logits: The answer logits.
        attention: Each answer's attention over the clips of its video. The `answers` axis may
            have size 1.
        batch: The model's input.
        spans: The logits of `CANDIDATE_SPANS`, if the model has a span head.

    Returns:
        `GroundedOutputs`. In training on labels without evidence, nothing uses the attention, so
        the result is `logits` alone.
    """
    if "answer" in batch.target and EVIDENCE_TARGET_KEY not in batch.target:
        return logits
    grid_attention = resample_to_grid(attention, batch)
    grid_attention = grid_attention / grid_attention.sum(axis=-1, keepdims=True)
    return GroundedOutputs(logits, grid_attention, spans)


def resample_to_grid(
    values: Float[Array, "... labels rows clips"], batch: Batch
) -> Float[Array, "... labels rows steps"]:
    """Returns the mean of `values` in each grid step, with each clip weighted by its overlap.

    Args:
        values: A value for each clip of each label's video.
        batch: Supplies the clip mask. A video's valid clips cover the whole grid.
    """
    clip_counts = batch.clip_mask.sum(axis=1)[:, None, None]
    clip_spans = _make_unit_intervals(values.shape[-1]) / clip_counts
    step_spans = _make_unit_intervals(GRID_STEP_COUNT) / GRID_STEP_COUNT
    overlap_fractions = compute_iop(step_spans, clip_spans[:, :, None])  # [videos, clips, steps]
    return values @ overlap_fractions[batch.video]


def compute_span_logits(
    inside_scores: Float[Array, "... steps"],
    start_scores: Float[Array, "... steps"],
    end_scores: Float[Array, "... steps"],
) -> Float[Array, "... spans"]:
    """Returns the logit of each of `CANDIDATE_SPANS` as a sum of three terms.

    Args:
        inside_scores: Averaged over the span's steps.
        start_scores: Read at the span's first step.
        end_scores: Read at the span's last step.
    """
    identity = np.eye(GRID_STEP_COUNT, dtype=np.float32)
    weights = jnp.concatenate(
        [_make_span_mean_matrix(), identity[:, SPAN_FIRST_STEPS], identity[:, SPAN_LAST_STEPS]]
    )
    scores = jnp.concatenate([inside_scores, start_scores, end_scores], axis=-1)
    return matmul(scores, weights)


def compute_evidence_loss(
    outputs: GroundedOutputs,
    answer_ids: Int[Array, " labels"],
    windows: Float[Array, "labels windows 2"],
) -> Float[Array, " labels"]:
    """Returns the loss L of the module docstring, which is 0 for a label without evidence.

    Args:
        outputs: The model's outputs. The loss is the mean over an ensemble's members.
        answer_ids: The true answer of each label.
        windows: The true windows, in fractions of the video. Padding has length 0.
    """

    def compute_cross_entropy(targets: Array, log_probabilities: Array) -> Array:
        return -average_members((targets * log_probabilities[..., 0, :]).sum(axis=-1), 1)

    step_spans = _make_unit_intervals(GRID_STEP_COUNT)[:, None] / GRID_STEP_COUNT
    coverage = compute_iop(step_spans, windows[:, None]).max(axis=-1)
    total_coverage = coverage.sum(axis=-1, keepdims=True)
    attention = _gather_answer_rows(outputs.attention, answer_ids[:, None])
    log_attention = jnp.log(attention + ATTENTION_EPSILON)
    attention_targets = coverage / jnp.where(total_coverage > 0, total_coverage, 1)
    loss = compute_cross_entropy(attention_targets, log_attention)

    if outputs.span_logits is not None:
        iou = compute_iou(CANDIDATE_SPANS[:, None], windows[:, None]).max(axis=-1)
        span_logits = _gather_answer_rows(outputs.span_logits, answer_ids[:, None])
        span_log_probabilities = jax.nn.log_softmax(span_logits)
        span_targets = jax.nn.softmax(SPAN_TARGET_SHARPNESS * iou)
        loss += compute_cross_entropy(span_targets, span_log_probabilities)
    return jnp.where(total_coverage[:, 0] > 0, loss, 0)


def select_evidence_windows(
    outputs: GroundedOutputs, answer_ids: Int[Array, "labels ranks"]
) -> Float[Array, "labels ranks 3"]:
    """Returns the candidate span with the highest expected IoU for each of `answer_ids`.

    Args:
        outputs: The model's outputs. Span probabilities are averaged over an ensemble's members.
        answer_ids: The answers to locate, for each label.

    Returns:
        (start, end, expected IoU), with start and end in fractions of the video.
    """
    if outputs.span_logits is None:
        attention = _gather_answer_rows(outputs.attention, answer_ids)
        span_logits = jnp.log(attention + ATTENTION_EPSILON) @ _make_span_mean_matrix()
        span_logits += np.log(SPAN_STEP_COUNTS)
    else:
        span_logits = _gather_answer_rows(outputs.span_logits, answer_ids)
    spans = jnp.asarray(CANDIDATE_SPANS)
    span_probabilities = average_members(jax.nn.softmax(span_logits), 3)
    expected_iou = compute_weighted_iou(spans, span_probabilities)
    best_spans = spans[expected_iou.argmax(axis=-1)]
    return jnp.concatenate([best_spans, expected_iou.max(axis=-1, keepdims=True)], axis=-1)


def _gather_answer_rows(
    values: Float[Array, "*members labels answers columns"], answer_ids: Int[Array, "labels ranks"]
) -> Float[Array, "*members labels ranks columns"]:
    """Returns the rows of `values` at `answer_ids`, or its only row if the axis has size 1."""
    label_indices = jnp.arange(len(answer_ids))[:, None]
    row_indices = answer_ids.clip(0, values.shape[-2] - 1)
    return values[..., label_indices, row_indices, :]


def _make_unit_intervals(count: int) -> Float[Array, "count 2"]:
    """Returns the intervals (0, 1), (1, 2), ..., (`count` - 1, `count`)."""
    return jnp.arange(count)[:, None] + jnp.array([0.0, 1.0])


def _make_span_mean_matrix() -> Float[np.ndarray, "steps spans"]:
    """Returns the matrix that maps a value for each step to its mean over each candidate span."""
    steps = np.arange(GRID_STEP_COUNT)[:, None]
    is_inside = (steps >= SPAN_FIRST_STEPS) & (steps <= SPAN_LAST_STEPS)
    return (is_inside / SPAN_STEP_COUNTS).astype(np.float32)
