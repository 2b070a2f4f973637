import jax
import numpy as np
import pytest

from core_jax.data.resampling import resample_frames
from core_jax.schema import Moment
from morp_jax.highlights.loss import compute_saliency_loss, compute_saliency_targets
from morp_jax.highlights.ratings import build_rating_targets
from tests.helpers.synthetic_moments import make_rated_label


@pytest.mark.parametrize("clip_count", [2, 5, 7])
def test_compute_saliency_targets_resamples_ratings_or_windows(clip_count):
    # The three rated clips cover 6 of the video's 7 seconds.
    rated_label = make_rated_label([[4, 4], [2, 0]], relevant_clip_ids=[1, 2], clip_count=3)
    unrated_label = Moment(1, "v", "a query")
    target = build_rating_targets([rated_label, unrated_label], np.array([7.0, 7.0]))
    target = {name: np.asarray(values) for name, values in target.items()}
    target["windows"] = np.array([[[0, 1]], [[0, 3 / 7]]])

    actual = jax.jit(compute_saliency_targets, static_argnums=1)(target, clip_count)

    saliency_per_second = np.array([[0, 0, 1, 1, 0.25, 0.25, 0], [1, 1, 1, 0, 0, 0, 0]])
    expected = resample_frames(saliency_per_second.T, clip_count).T
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_compute_saliency_loss_matches_worked_example():
    target = {"windows": np.array([[[0.0, 0.5], [0, 0]]])}
    loss = jax.jit(compute_saliency_loss)(np.array([[30.0, 0, -30]]), target)
    assert loss.item() == pytest.approx(np.log(2) / 3)
