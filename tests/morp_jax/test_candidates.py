import jax
import numpy as np
import pytest

from morp_jax.candidates import RANKING_FUNCTIONS, Candidates, compute_expected_iou

ANCHORS = np.array([[0, 0.2], [0.5, 0.9], [0.5, 1]])


def test_compute_expected_iou_can_prefer_less_probable_span():
    scores = jax.jit(compute_expected_iou)(Candidates(ANCHORS, np.log([[0.4, 0.3, 0.3]])))
    assert scores[0].tolist() == pytest.approx([0.4, 0.54, 0.54])


@pytest.mark.parametrize("anchors", [None, np.array([[0, 0.1], [0.4, 0.5], [0.8, 0.9]])])
def test_compute_expected_iou_uses_regressed_spans(anchors):
    candidates = Candidates(anchors, np.log([[0.4, 0.35, 0.25]]), regressed=ANCHORS[None])
    scores = jax.jit(compute_expected_iou)(candidates)
    assert scores[0].tolist() == pytest.approx([0.4, 0.35 + 0.8 * 0.25, 0.25 + 0.8 * 0.35])


def test_tempered_iou_takes_square_root_of_probabilities():
    scores = jax.jit(RANKING_FUNCTIONS["tempered_iou"])(Candidates(ANCHORS, np.log([[16, 9, 9]])))
    assert scores[0].tolist() == pytest.approx([0.4, 0.54, 0.54], abs=1e-5)
