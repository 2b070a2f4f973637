import functools

import jax
import numpy as np
import pytest

from core_jax.errors import UserError
from morp_jax.boundary_loss import compute_boundary_loss_terms
from morp_jax.candidates import Candidates
from morp_jax.highlights.ratings import CLIP_RATING_KEY, CLIPS_PER_VIDEO_KEY

HIGHLIGHTS = np.array([0.9, 0.8, 0.4, 0.1])
CANDIDATES = Candidates(
    np.array([[0, 1.0]]), np.zeros((1, 1)), saliency=np.log(HIGHLIGHTS / (1 - HIGHLIGHTS))[None]
)
OUTPUTS = {
    "prediction": CANDIDATES,
    "start_logits": np.log([[0.4, 0.3, 0.2, 0.1]]),
    "end_logits": np.log([[0.1, 0.5, 0.15, 0.25]]),
}
# The windows extend by one clip of four at each end if they cover two.
compute_terms = jax.jit(functools.partial(compute_boundary_loss_terms, extension=0.5, saliency=2))


@pytest.mark.parametrize(
    ("windows", "expected_loss"),
    [
        ([[0, 0.5], [0, 0]], -np.log(0.4 * 0.5)),
        ([[0, 0.5], [0.7, 1]], -np.log(0.4 * 0.5 * 0.1 * 0.25) / 2),
        ([[0.3, 0.35], [0, 0]], -np.log(0.3 * 0.5)),
        ([[0.45, 0.49], [0, 0]], -np.log(0.3 * 0.5)),
        ([[0, 0], [0, 0]], 0),
    ],
    ids=["one window", "two windows", "early in a clip", "late in a clip", "padding label"],
)
def test_boundary_loss_matches_worked_example(windows, expected_loss):
    terms = compute_terms(OUTPUTS, {"windows": np.float32([windows])})
    assert terms["moment"] == pytest.approx(expected_loss)


def test_boundary_loss_highlights_extended_window():
    terms = compute_terms(OUTPUTS, {"windows": np.float32([[[0, 0.5], [0, 0]]])})
    assert terms["saliency"] == pytest.approx(-2 * np.log([0.9, 0.8, 0.4, 0.9]).mean())


def test_boundary_loss_trains_highlighting_on_ratings():
    target = {CLIP_RATING_KEY: np.float32([[1, 0, 0, 1]]), CLIPS_PER_VIDEO_KEY: np.float32([4])}
    expected_loss = -2 * np.log([0.9, 0.2, 0.6, 0.1]).mean()
    assert compute_terms(OUTPUTS, target) == {"loss": pytest.approx(expected_loss)}


def test_boundary_loss_rejects_model_without_boundary_logits():
    with pytest.raises(UserError, match="start_logits"):
        compute_boundary_loss_terms(CANDIDATES, {"windows": np.zeros((1, 1, 2))})
