"""Generates pseudo-labels by aligning the events of a video's descriptions with its frames.

This method is vidsift's own. A description is a sequence of n steps, each with one or more events.

1. An event is dropped if its presence probability is below 0.25.
2. Each remaining event gets a posterior over spans S from `morp_jax.models.training_free`. For an
   event of step k, in a video of duration D,

       log posterior(S) = log prior(S) + 0.3 log likelihood(S)
                          - log(length(S) / min(D / n, 7 s))²
                          - ((center(S) / D - (k + 0.5) / n) / 0.2)² / 2

   The last term is omitted if n = 1.
3. Each step has a time, which lies in the middle 30% of its events' spans and is not earlier than
   the previous step's. The forward-backward algorithm on this chain gives a density over time for
   each event. Its cost is linear in the number of events and of frames.
4. That density is multiplied by the densities of similar events in the video's other descriptions.
5. The posterior of step 2 is multiplied by the mean density in the middle of each span. The
   event's window is the span with the highest expected IoU under the result.

This module does not import JAX.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from morp_jax.models.training_free import (
    SEARCH_CHUNKING_CONFIG,
    Search,
    compute_motion_scores,
    select_span_by_expected_iou,
)
from morp_jax.retrieval.retriever import (
    Retriever,
    compute_presence_probabilities,
    compute_video_logits,
)
from morp_jax.spans import sum_over_spans

# Densities over time, normalized so that each one's mean over the frames is 1.
TimeDensities = Float[np.ndarray, "events frames"]

# The threshold is below 0.5, since the description is itself evidence that the event is present.
MIN_PRESENCE_PROBABILITY = 0.25
# The exponent that tempers the frames' likelihood, relative to the description's priors.
LIKELIHOOD_EXPONENT = 0.3
MEDIAN_EVENT_SECONDS = 7.0
# The prior of a span is multiplied by this for each end of the video that it touches, since it
# also represents all events that the recording truncated there.
TRUNCATED_SPAN_PRIOR_FACTOR = 4.0
# The standard deviation of an event's center around its step's position, in fractions of the video.
POSITION_PRIOR_STD = 0.2
# The middle fraction of a span, which contains its step's time.
SPAN_CENTER_FRACTION = 0.3
# The probability that a step is described out of order, or that an event is not at its step's time.
ORDER_ERROR_PROBABILITY = 0.02
# Two events are similar if the cosine of their query embeddings exceeds this.
MIN_TEXT_SIMILARITY = 0.4
# The weight of the uniform density in step 4. An event with identical text has the weight 1.
UNIFORM_DENSITY_WEIGHT = 0.25


class DescribedEvents(NamedTuple):
    """The events of all descriptions of one video.

    Attributes:
        query_embeddings: The result of `Retriever.embed_queries` for each event's text.
        description_indices: The description to which each event belongs.
        step_indices: Each event's step in its description, from 0.
    """

    query_embeddings: Float[np.ndarray, "events width"]
    description_indices: Int[np.ndarray, " events"]
    step_indices: Int[np.ndarray, " events"]


class AlignedEvents(NamedTuple):
    """The result of `align_events`.

    Attributes:
        windows: Each event's (start, end) in seconds, or (0, 0) if it was dropped.
        presence_probabilities: The probability that the video contains each event.
        confidences: The presence probability times the window's expected IoU.
    """

    windows: Float[np.ndarray, "events 2"]
    presence_probabilities: Float[np.ndarray, " events"]
    confidences: Float[np.ndarray, " events"]


def align_events(
    frames: Float[np.ndarray, "frames width"],
    duration_seconds: float,
    events: DescribedEvents,
    retriever: Retriever | None,
    min_presence_probability: float = MIN_PRESENCE_PROBABILITY,
) -> AlignedEvents:
    """Returns a window for each event of one video. A dropped event does not affect the others.

    Args:
        frames: The video's features.
        duration_seconds: The video's duration.
        events: The events of its descriptions.
        retriever: Compares the events with the frames. If it is None, no event is dropped, and only
            the order and the motion determine the windows.
        min_presence_probability: The probability below which an event is dropped.
    """
    event_count = len(events.step_indices)
    presence_probabilities = np.ones(event_count)
    curves = np.zeros((event_count, len(frames)))
    if retriever:
        frame_ranges = SEARCH_CHUNKING_CONFIG.compute_row_ranges(len(frames), duration_seconds)
        rows, row_ranges = retriever.build_index_rows(frames, duration_seconds, frame_ranges)
        row_curves = rows @ events.query_embeddings.T
        chunk_logits = retriever.compute_presence_logits(row_curves, row_ranges)
        [presence_probabilities] = compute_presence_probabilities(
            compute_video_logits(chunk_logits)
        )
        curves = events.query_embeddings @ retriever.standardize_frames(frames).T

    is_present = presence_probabilities >= min_presence_probability
    scored_windows = np.zeros((event_count, 3))
    if is_present.any():
        # A description's step count includes the steps of its dropped events.
        step_counts = np.zeros(events.description_indices.max() + 1, int)
        np.maximum.at(step_counts, events.description_indices, events.step_indices + 1)
        present_events = DescribedEvents(*(array[is_present] for array in events))
        scored_windows[is_present] = _align_present_events(
            frames,
            duration_seconds,
            curves[is_present],
            present_events,
            step_counts[present_events.description_indices],
        )
    confidences = presence_probabilities * scored_windows[:, 2]
    return AlignedEvents(scored_windows[:, :2], presence_probabilities, confidences)


def compute_order_messages(
    densities: TimeDensities, step_indices: Int[np.ndarray, " events"]
) -> TimeDensities:
    """Returns each event's density given only the other events of its description and their order.

    Args:
        densities: Each event's density given only its own evidence.
        step_indices: Each event's step in the description.
    """
    _, step_indices = np.unique(step_indices, return_inverse=True)
    event_factors = (1 - ORDER_ERROR_PROBABILITY) * densities + ORDER_ERROR_PROBABILITY
    step_factors = []
    for step_index in range(step_indices.max() + 1):
        log_product = np.log(event_factors[step_indices == step_index]).sum(axis=0)
        step_factors.append(_normalize_density(np.exp(log_product.clip(-600, 600))))

    forward = _compute_forward_messages(step_factors)
    # The backward pass is the forward pass with both the steps and the time reversed.
    reversed_factors = [factor[::-1] for factor in step_factors[::-1]]
    backward = _compute_forward_messages(reversed_factors)[::-1, ::-1]
    step_marginals = forward * backward * step_factors
    return _normalize_density(step_marginals[step_indices] / event_factors)


def compute_cross_description_prior(
    densities: TimeDensities, events: DescribedEvents
) -> TimeDensities:
    """Returns the weighted mean density of each event's similar events in other descriptions.

    The result is uniform for an event without such similar events.

    Args:
        densities: Each event's density given its own description.
        events: The events of all descriptions.
    """
    cosines = events.query_embeddings @ events.query_embeddings.T
    similarities = ((cosines - MIN_TEXT_SIMILARITY) / (1 - MIN_TEXT_SIMILARITY)).clip(0)
    is_other_description = events.description_indices[:, None] != events.description_indices
    weights = similarities * is_other_description
    weight_sums = UNIFORM_DENSITY_WEIGHT + weights.sum(axis=1, keepdims=True)
    return (UNIFORM_DENSITY_WEIGHT + weights @ densities) / weight_sums


def _align_present_events(
    frames: Float[np.ndarray, "frames width"],
    duration_seconds: float,
    curves: Float[np.ndarray, "events frames"],
    events: DescribedEvents,
    step_counts: Int[np.ndarray, " events"],
) -> Float[np.ndarray, "events 3"]:
    """Returns each event's (start, end, expected IoU), by steps 2 to 5 of the module docstring."""
    search = Search(typical=MEDIAN_EVENT_SECONDS)
    frame_count = len(frames)
    frame_seconds = duration_seconds / frame_count
    motion_scores = compute_motion_scores(frames, frame_seconds)
    all_frames_mask = np.ones(frame_count, bool)

    spans, log_prior = search.compute_log_prior(frame_count, frame_seconds)
    touched_end_counts = (spans == [0, frame_count]).sum(axis=1)
    log_prior = log_prior + np.log(TRUNCATED_SPAN_PRIOR_FACTOR) * touched_end_counts
    lengths = spans[:, 1] - spans[:, 0]
    centers = spans.mean(axis=1) / frame_count
    margins = (lengths[:, None] * (1 - SPAN_CENTER_FRACTION) / 2).astype(int)
    middle_spans = spans + margins * [1, -1]
    middle_lengths = middle_spans[:, 1] - middle_spans[:, 0]

    def compute_log_posterior(event_index: int) -> np.ndarray:
        """Returns the result of step 2. It is recomputed, since all would take too much memory."""
        step_count = step_counts[event_index]
        expected_seconds = min(duration_seconds / step_count, MEDIAN_EVENT_SECONDS)
        log_posterior = log_prior - np.log(lengths * frame_seconds / expected_seconds) ** 2
        if step_count > 1:
            expected_center = (events.step_indices[event_index] + 0.5) / step_count
            log_posterior -= ((centers - expected_center) / POSITION_PRIOR_STD) ** 2 / 2
        log_likelihood = search.compute_log_likelihood(
            curves[event_index], motion_scores, frame_seconds, all_frames_mask, spans
        )
        return log_posterior + LIKELIHOOD_EXPONENT * log_likelihood

    # Step 3.
    densities = np.array(
        [
            _compute_time_density(middle_spans, compute_log_posterior(event_index), frame_count)
            for event_index in range(len(curves))
        ]
    )
    order_messages = np.empty_like(densities)
    for description_index in np.unique(events.description_indices):
        mask = events.description_indices == description_index
        order_messages[mask] = compute_order_messages(densities[mask], events.step_indices[mask])

    # Step 4.
    marginals = _normalize_density(densities * order_messages)
    context_densities = order_messages * compute_cross_description_prior(marginals, events)

    # Step 5.
    scored_windows = []
    for event_index, density in enumerate(context_densities):
        mean_densities = sum_over_spans(density, middle_spans).clip(1e-12) / middle_lengths
        log_posterior = compute_log_posterior(event_index) + np.log(mean_densities)
        span, expected_iou = select_span_by_expected_iou(spans, log_posterior)
        scored_windows.append([*(span * frame_seconds), expected_iou])
    return np.array(scored_windows)


def _compute_forward_messages(
    step_factors: Sequence[Float[np.ndarray, " frames"]],
) -> Float[np.ndarray, "steps frames"]:
    """Returns, for each step and time, the probability that the previous step is not later."""
    frame_count = len(step_factors[0])
    messages = [np.ones(frame_count)]
    for factor in step_factors[:-1]:
        probabilities = _normalize_density(messages[-1] * factor) / frame_count
        # Two steps in the same frame are in order with probability 1/2.
        messages.append(np.cumsum(probabilities) - probabilities / 2 + ORDER_ERROR_PROBABILITY)
    return np.array(messages)


def _compute_time_density(
    spans: Int[np.ndarray, "spans 2"], log_posterior: Float[np.ndarray, " spans"], frame_count: int
) -> Float[np.ndarray, " frames"]:
    """Returns the density of a time that is uniform within a span drawn from the posterior."""
    span_densities = np.exp(log_posterior - log_posterior.max()) / (spans[:, 1] - spans[:, 0])
    increases = np.bincount(spans[:, 0], span_densities, frame_count + 1)
    decreases = np.bincount(spans[:, 1], span_densities, frame_count + 1)
    return _normalize_density(np.cumsum(increases - decreases)[:-1].clip(0))


def _normalize_density(density: np.ndarray) -> np.ndarray:
    """Returns `density` scaled to a mean of 1 over its last axis."""
    return density / density.mean(axis=-1, keepdims=True)
