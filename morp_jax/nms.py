"""Greedy non-maximum suppression (NMS) of time spans.

NMS selects the highest-scoring span, removes the spans that overlap it by more than an IoU
threshold, and repeats. Empty spans are never selected.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from core_jax.temporal_iou import compute_iou

# `select_nms_indices` pads its input to a power of two of at least this size.
MIN_PADDED_SPAN_COUNT = 4096


def apply_nms(
    spans: Float[Array, "spans 2"],
    scores: Float[Array, " spans"],
    max_count: int,
    iou_threshold: float,
) -> Float[Array, "max_count 3"]:
    """Returns the spans that NMS selects as (start, end, score), in descending order of score.

    Args:
        spans: As (start, end), in any unit.
        scores: The score of each span.
        max_count: The number of rows to return. If fewer spans remain, the extra rows score -inf.
        iou_threshold: The IoU with a selected span above which a span is removed.
    """
    indices, selected_scores = _run_greedy_nms(spans, scores, max_count, iou_threshold)
    return jnp.column_stack([spans[indices], selected_scores])


def select_nms_indices(
    spans: Float[np.ndarray, "spans 2"],
    scores: Float[np.ndarray, " spans"],
    max_count: int,
    iou_threshold: float,
) -> Int[np.ndarray, " selected"]:
    """Returns the indices of the spans that NMS selects, for NumPy arrays of any length.

    The input is padded with empty spans, so that few distinct shapes are compiled.

    Args:
        spans: As (start, end), in any unit.
        scores: The score of each span.
        max_count: The maximum number of indices to return.
        iou_threshold: The IoU with a selected span above which a span is removed.
    """
    padded_count = max(MIN_PADDED_SPAN_COUNT, 1 << (len(spans) - 1).bit_length())
    padding = (0, padded_count - len(spans))
    padded_spans = np.pad(spans, (padding, (0, 0))).astype(np.float32)
    padded_scores = np.pad(scores, padding).astype(np.float32)
    indices, selected_scores = jax.device_get(
        _run_greedy_nms(padded_spans, padded_scores, max_count, iou_threshold)
    )
    return indices[selected_scores > -np.inf]


@functools.partial(jax.jit, static_argnames="max_count")
def _run_greedy_nms(
    spans: Float[Array, "spans 2"],
    scores: Float[Array, " spans"],
    max_count: int,
    iou_threshold: float,
) -> tuple[Int[Array, " max_count"], Float[Array, " max_count"]]:
    """Returns the indices and scores of the selected spans. The score is -inf once none remain."""

    def select_next_span(scores: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best_index = jnp.argmax(scores)
        is_suppressed = compute_iou(spans, spans[best_index]) > iou_threshold
        remaining_scores = jnp.where(is_suppressed, -jnp.inf, scores.at[best_index].set(-jnp.inf))
        return remaining_scores, (best_index, scores[best_index])

    scores = jnp.where(spans[:, 1] > spans[:, 0], scores, -jnp.inf)
    _, selection = jax.lax.scan(select_next_span, scores, length=max_count)
    return selection
