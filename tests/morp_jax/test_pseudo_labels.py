"""Event alignment on features in which each concept is one basis vector."""

import itertools

import numpy as np
import pytest

from core_jax.temporal_iou import compute_iou
from morp_jax.pseudo_labels import (
    ORDER_ERROR_PROBABILITY,
    DescribedEvents,
    align_events,
    compute_order_messages,
)
from morp_jax.retrieval.retriever import Retriever

FEATURE_WIDTH = 24
RETRIEVER = Retriever.from_reference_embeddings(np.eye(FEATURE_WIDTH))
CAT, DOG, OWL, ABSENT_CONCEPT = 0, 1, 2, 5


def make_frames(duration, *events):
    """Returns one frame for each second. An event is (concept, start, end)."""
    frames = np.random.default_rng(0).normal(0, 0.02, (duration, FEATURE_WIDTH))
    frames[:, -4:] += 0.5
    for concept, start, end in events:
        frames[start:end, concept] += 1
    return frames


def align_descriptions(frames, *descriptions):
    """Returns the aligned events. A description is a list of (concept, step index)."""
    rows = [(index, *event) for index, events in enumerate(descriptions) for event in events]
    description_indices, concepts, step_indices = np.array(rows).T
    embeddings = RETRIEVER.embed_queries(np.eye(FEATURE_WIDTH)[concepts])
    events = DescribedEvents(embeddings, description_indices, step_indices)
    return align_events(frames, len(frames), events, RETRIEVER)


def compute_min_iou(windows, expected_windows):
    return compute_iou(windows, np.array(expected_windows, float)).min()


@pytest.mark.parametrize(
    ("description", "expected_windows"),
    [([(CAT, 0), (DOG, 1)], [[4, 10], [17, 23]]), ([(DOG, 0), (CAT, 1)], [[17, 23], [30, 36]])],
)
def test_align_events_selects_occurrence_by_order(description, expected_windows):
    frames = make_frames(40, (CAT, 4, 10), (DOG, 17, 23), (CAT, 30, 36))
    assert compute_min_iou(align_descriptions(frames, description).windows, expected_windows) > 0.8


@pytest.mark.parametrize(("other_concept", "expected_window"), [(DOG, [4, 10]), (OWL, [50, 56])])
def test_align_events_gives_same_step_same_time(other_concept, expected_window):
    frames = make_frames(60, (CAT, 4, 10), (DOG, 4, 10), (CAT, 50, 56), (OWL, 50, 56))
    windows = align_descriptions(frames, [(CAT, 0), (other_concept, 0)]).windows
    assert compute_min_iou(windows, [expected_window] * 2) > 0.8


@pytest.mark.parametrize(("cat_step", "expected_window"), [(0, [4, 10]), (1, [30, 36])])
def test_align_events_resolves_ambiguity_with_other_description(cat_step, expected_window):
    frames = make_frames(40, (CAT, 4, 10), (DOG, 17, 23), (CAT, 30, 36))
    windows = align_descriptions(frames, [(CAT, 0)], [(CAT, cat_step), (DOG, 1 - cat_step)]).windows
    assert compute_min_iou(windows[:1], [expected_window]) > 0.8


def test_align_events_prefers_strong_evidence_to_wrong_order():
    frames = make_frames(3000, (CAT, 2500, 2560), (DOG, 100, 104))
    windows = align_descriptions(frames, [(CAT, 0), (DOG, 1)]).windows
    assert compute_min_iou(windows, [[2500, 2560], [100, 104]]) > 0.7


def test_align_events_drops_absent_event():
    aligned = align_descriptions(make_frames(30, (CAT, 4, 10)), [(ABSENT_CONCEPT, 0), (CAT, 1)])
    assert aligned.presence_probabilities[0] < 0.25
    assert aligned.windows[0].tolist() == [0, 0]
    assert aligned.confidences[0] == 0
    assert aligned.presence_probabilities[1] > 0.9
    assert aligned.confidences[1] > 0.5


def test_align_events_without_retriever_uses_order():
    events = DescribedEvents(np.zeros((3, 0)), np.zeros(3, int), np.array([2, 0, 1]))
    aligned = align_events(make_frames(30), 30, events, retriever=None)
    assert aligned.presence_probabilities.tolist() == [1, 1, 1]
    assert compute_min_iou(aligned.windows, [[20, 30], [0, 10], [10, 20]]) > 0.5


def test_compute_order_messages_matches_exhaustive_sum():
    step_count = 3
    frame_count = 5
    densities = np.random.default_rng(0).dirichlet(np.ones(frame_count), step_count) * frame_count
    factors = (1 - ORDER_ERROR_PROBABILITY) * densities + ORDER_ERROR_PROBABILITY
    step_indices = np.arange(step_count)

    expected = np.zeros((step_count, frame_count))
    for times in itertools.product(range(frame_count), repeat=step_count):
        order_weight = np.prod((np.sign(np.diff(times)) + 1) / 2 + ORDER_ERROR_PROBABILITY)
        step_factors = factors[step_indices, times]
        expected[step_indices, times] += order_weight * step_factors.prod() / step_factors
    expected /= expected.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(compute_order_messages(densities, step_indices), expected)
