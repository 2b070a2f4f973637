"""Tests of the distribution over grid classes that `mean_teacher` and `elr` use for moments."""

import jax
import numpy as np

from morp_jax.candidates import Candidates
from morp_jax.methods.span_classes import GRID_POINT_COUNT, compute_span_class_probabilities
from tests.helpers.tiny_runs import assert_close

GRID_POINTS = np.linspace(0, 1, GRID_POINT_COUNT)
compute_probabilities = jax.jit(compute_span_class_probabilities, static_argnums=1)


def compute_mean_spans(probabilities):
    grid = np.reshape(probabilities, (*probabilities.shape[:-1], GRID_POINT_COUNT, -1))
    return np.stack([grid.sum(axis=-1) @ GRID_POINTS, grid.sum(axis=-2) @ GRID_POINTS], axis=-1)


def test_class_probabilities_keep_each_members_mean_span():
    anchors = np.float32([[0, 0.3], [0.25, 1], [0.5, 0.6]])
    weights = np.random.default_rng(0).dirichlet(np.ones(3), size=(2, 4))
    probabilities = compute_probabilities(Candidates(anchors, np.log(weights)), True)
    assert_close(probabilities.sum(axis=-1), np.ones((2, 4)))
    assert_close(compute_mean_spans(probabilities), weights @ anchors)


def test_class_probabilities_ignore_the_order_of_queries():
    spans = np.float32([[0.1, 0.4], [0.5, 1.2]])
    logits = np.log(np.float32([0.25, 0.75]))
    candidates = Candidates.of(np.stack([spans, spans[::-1]]), np.stack([logits, logits[::-1]]))
    probabilities = compute_probabilities(candidates, True)
    assert_close(probabilities[0], probabilities[1])
    assert_close(compute_mean_spans(probabilities)[0], np.float32([0.4, 0.85]))


def test_class_probabilities_follow_saliency_without_windows():
    saliency = np.float32([[0, 0, 50, 0]])
    candidates = Candidates(np.float32([[0, 1]]), np.zeros((1, 1)), saliency=saliency)
    mean_spans = compute_mean_spans(compute_probabilities(candidates, False))
    assert_close(mean_spans, np.float32([[0.5, 0.75]]))
