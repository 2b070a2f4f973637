import functools
import itertools

import jax
import numpy as np
import pytest

from core_jax.step import LossFunction
from morp_jax.candidates import Candidates
from morp_jax.highlights.ratings import CLIP_RATING_KEY, CLIPS_PER_VIDEO_KEY
from morp_jax.matching_loss import (
    NEGATIVE_SALIENCY_KEY,
    compute_contrastive_matching_loss_terms,
    compute_generalized_iou,
    compute_hinge_matching_loss_terms,
    compute_matching_loss_terms,
    match_windows_to_spans,
)
from tests.helpers.tiny_runs import assert_close


@pytest.mark.parametrize(
    ("window_count", "valid_count", "span_count"),
    [(1, 1, 4), (3, 3, 4), (3, 2, 4), (5, 4, 3), (5, 2, 3)],
)
def test_match_windows_to_spans_minimizes_total_cost(window_count, valid_count, span_count):
    rng = np.random.default_rng(window_count + valid_count)
    costs = rng.random((window_count, span_count), np.float32)
    valid_mask = np.arange(window_count) < valid_count
    assignment = np.asarray(jax.jit(match_windows_to_spans)(costs, valid_mask))

    # Orient the valid costs so that every row is matched, and try all assignments.
    valid_costs = costs[valid_mask] if valid_count <= span_count else costs[valid_mask].T
    row_count, column_count = valid_costs.shape
    expected_cost = min(
        valid_costs[range(row_count), columns].sum()
        for columns in itertools.permutations(range(column_count), row_count)
    )
    assert assignment.sum() == row_count
    assert not assignment[~valid_mask].any()
    assert costs[assignment].sum() == pytest.approx(expected_cost)


def test_compute_generalized_iou_is_negative_for_disjoint_spans():
    iou = jax.jit(compute_generalized_iou)(np.array([0.0, 1]), np.array([3.0, 4]))
    assert iou == pytest.approx(-0.5)


def test_matching_loss_matches_worked_example():
    candidates = Candidates.of(np.array([[[0.0, 0.4], [0.8, 1.0]]]), np.zeros((1, 2)))
    target = {"windows": np.array([[[0.0, 0.5], [0, 0]]])}
    compute_terms = functools.partial(
        compute_matching_loss_terms, l1=1, giou=1, score=1, background=0.1
    )
    terms = jax.jit(compute_terms)(candidates, target)
    expected = {
        "l1": (0.05 + 0.1) / 2,
        "giou": 0.2,
        "score": 1.1 * np.log(2) / 2,
        "ranking": np.log(2),
    }
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected)


def test_matching_loss_averages_ensemble_members():
    rng = np.random.default_rng(0)
    anchors = np.sort(rng.random((5, 2), np.float32))
    member_logits = rng.standard_normal((2, 3, 5), np.float32)
    target = {"windows": np.sort(rng.random((3, 1, 2), np.float32))}

    @jax.jit
    def compute_loss(logits):
        return LossFunction(compute_matching_loss_terms)(Candidates(anchors, logits), target)

    expected = np.mean([compute_loss(logits) for logits in member_logits], axis=0)
    assert_close(compute_loss(member_logits), expected)


def test_hinge_matching_loss_matches_worked_example():
    spans = np.float32([[[0.0, 0.4], [0.8, 1.0]]])
    candidates = Candidates.of(spans, np.zeros((1, 2)), np.zeros((1, 2)))
    outputs = {"prediction": candidates, "layers": [candidates] * 2}
    target = {"windows": np.float32([[[0, 0.5]]])}
    terms = jax.jit(compute_hinge_matching_loss_terms)(outputs, target, score=4, background=0.1)
    expected = {
        "l1": 2 * 10 * (0.05 + 0.1) / 2,
        "giou": 2 * (1 - 0.8),
        "score": 2 * 4 * (1 + 0.1) / 2 * np.log(2),
        "ranking": 2 * np.log(2),
        "saliency": 2 * 0.2,
    }
    assert_close(terms, expected)


@pytest.mark.parametrize("has_negatives", [False, True])
def test_contrastive_matching_loss_sums_saliency_terms_for_ratings(has_negatives):
    logits = np.zeros((1, 2), np.float32)
    outputs = {"prediction": Candidates.of(np.zeros((1, 2, 2)), logits, logits)}
    if has_negatives:
        outputs[NEGATIVE_SALIENCY_KEY] = logits
    target = {CLIP_RATING_KEY: np.float32([[1, 0]]), CLIPS_PER_VIDEO_KEY: np.float32([2])}
    loss = jax.jit(LossFunction(compute_contrastive_matching_loss_terms))(outputs, target)
    assert_close(loss, 0.4 + (np.log(4) + np.log(2) if has_negatives else np.log(2)))
