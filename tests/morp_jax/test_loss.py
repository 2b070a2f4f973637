import functools

import jax
import numpy as np
import pytest

from core_jax.errors import UserError
from core_jax.step import LossFunction
from morp_jax.candidates import Candidates
from morp_jax.loss import (
    BOOTSTRAP_WEIGHT,
    BOUNDARY_ACCURACY_KEY,
    CLIP_LOG_ODDS_KEY,
    UNVERIFIED_WINDOW_KEY,
    compute_iou_loss_terms,
    compute_scaled_iou_loss_terms,
    softmax_loss,
)
from tests.helpers.tiny_runs import assert_close

HALVES = np.array([[0, 0.5], [0.5, 1]])
# The softmax probabilities are 0.75 and 0.25, and each regressed span has an L1 error of 0.2.
CANDIDATES = Candidates(HALVES, np.log([[3.0, 1.0]]), regressed=(HALVES + 0.1)[None])
FIRST_HALF_TARGET = {"windows": np.array([[[0, 0.5], [0, 0]]])}

compute_sharp_softmax_loss = jax.jit(functools.partial(softmax_loss, sharpness=50))


def test_softmax_loss_matches_worked_example():
    loss = compute_sharp_softmax_loss(CANDIDATES, FIRST_HALF_TARGET)
    assert loss == pytest.approx(-np.log(0.75) + 0.2)


def test_softmax_loss_averages_over_windows():
    loss = compute_sharp_softmax_loss(CANDIDATES, {"windows": HALVES[None]})
    assert loss == pytest.approx(-np.log(0.75 * 0.25) / 2 + 0.2)


def test_iou_loss_matches_worked_example():
    terms = jax.jit(compute_iou_loss_terms)(CANDIDATES, FIRST_HALF_TARGET)
    assert terms["loss"] == pytest.approx(-np.log(0.75 * 0.5) / 2 + 0.2)


def test_scaled_iou_loss_matches_worked_example():
    # The IoU values 0.8 and 1/6 give the targets 0.6 and 0.
    target = {"windows": np.array([[[0, 0.4], [0.5, 7 / 12]]])}
    terms = jax.jit(compute_scaled_iou_loss_terms)(CANDIDATES._replace(regressed=None), target)
    assert terms["loss"] == pytest.approx(-np.log(0.75**0.6 * 0.25**0.4 * 0.5) / 2)


def test_scaled_iou_loss_rejects_empty_range():
    with pytest.raises(UserError, match=r"min_iou is 1.*max_iou"):
        compute_scaled_iou_loss_terms(CANDIDATES, FIRST_HALF_TARGET, min_iou=1)


def test_softmax_loss_regresses_nearest_span_if_none_overlaps():
    def compute_loss(spans):
        target = {"windows": np.array([[[0.8, 0.9]]])}
        return softmax_loss(Candidates.of(spans, np.zeros((1, 2))), target)[0]

    gradient = jax.jit(jax.grad(compute_loss))(np.array([[[0.1, 0.2], [0.4, 0.5]]]))
    assert gradient.tolist() == [[[0, 0], [-1, -1]]]


def test_soft_target_applies_only_to_unverified_labels():
    target = {
        "windows": np.tile([0.25, 0.75], (2, 1, 1)),
        CLIP_LOG_ODDS_KEY: np.array([[np.log(3), 0]] * 2),
        UNVERIFIED_WINDOW_KEY: np.array([1.0, 0]),
    }
    probabilities = np.array([0.2, 0.8])
    loss = jax.jit(softmax_loss)(Candidates(HALVES, np.log([probabilities] * 2)), target)

    soft_weights = [3, 1] * probabilities**BOOTSTRAP_WEIGHT
    expected_targets = np.array([soft_weights / soft_weights.sum(), [0.5, 0.5]])
    assert_close(loss, -expected_targets @ np.log(probabilities))


def test_soft_target_has_quartic_term():
    anchors = np.array([[0, 1], [0, 0.5]])
    target = {
        "windows": np.array([[[0.0, 1.0]]]),
        CLIP_LOG_ODDS_KEY: np.zeros((1, 2)),
        UNVERIFIED_WINDOW_KEY: np.ones(1),
        BOUNDARY_ACCURACY_KEY: np.full(1, 0.625),
    }

    def compute_loss(logits, anchors, target):
        return softmax_loss(Candidates(anchors, logits), target)[0]

    # The gradient is the model's probability, which is 0.5, minus the target's.
    gradient = jax.jit(jax.grad(compute_loss))(np.zeros((1, 2)), anchors, target)
    expected_probability = 1 / (1 + np.exp((3 * 0.5 + 5 * 0.5**4) - (3 + 5)))
    assert_close(0.5 - np.asarray(gradient)[0, 0], expected_probability)


@pytest.mark.parametrize("loss_function", [softmax_loss, compute_iou_loss_terms])
def test_loss_and_gradient_are_independent_of_window_batch_size(loss_function, monkeypatch):
    rng = np.random.default_rng(0)
    anchors = np.sort(rng.random((9, 2)))
    windows = np.sort(rng.random((3, 70, 2)))
    windows[1, 2:] = 0
    logits = rng.normal(size=(3, 9))
    regressed_spans = anchors + 0.1 * rng.normal(size=(3, 9, 2))

    def compute_total_loss(logits, regressed_spans):
        candidates = Candidates(anchors, logits, regressed_spans)
        return LossFunction(loss_function)(candidates, {"windows": windows}).sum()

    batched = jax.jit(jax.value_and_grad(compute_total_loss, (0, 1)))(logits, regressed_spans)
    monkeypatch.setattr("morp_jax.loss.WINDOW_BATCH_SIZE", 70)
    unbatched = jax.jit(jax.value_and_grad(compute_total_loss, (0, 1)))(logits, regressed_spans)
    assert_close(batched, unbatched)
