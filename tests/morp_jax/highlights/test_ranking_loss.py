import jax
import numpy as np
import pytest

from morp_jax.highlights.ranking_loss import (
    compute_hinge_loss,
    compute_negative_pair_loss,
    compute_rank_contrastive_loss,
)
from morp_jax.highlights.ratings import CLIP_RATING_KEY, CLIPS_PER_VIDEO_KEY
from morp_jax.models.detr_layers import MASKED_LOGIT


def make_rating_target(ratings):
    return {CLIP_RATING_KEY: np.float32([ratings]), CLIPS_PER_VIDEO_KEY: np.float32([len(ratings)])}


def test_hinge_loss_weights_pairs_by_target_difference():
    loss = jax.jit(compute_hinge_loss)(
        np.float32([[0.0, 0.5, -0.1]]), make_rating_target([1, 0.5, 0]), 0.2
    )
    # The pairs (0, 1), (0, 2) and (1, 2) have the probabilities 1/4, 1/2 and 1/4.
    assert loss[0] == pytest.approx(2 * (0.7 / 4 + 0.1 / 2 + 0))


def test_hinge_loss_is_zero_for_equal_targets():
    loss = jax.jit(compute_hinge_loss)(np.float32([[0, 1, 2]]), make_rating_target([0.7] * 3), 0.2)
    assert loss[0] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("negative_logit", "denominator"), [(0, 17), (MASKED_LOGIT, 14)])
def test_rank_contrastive_loss_matches_worked_example(negative_logit, denominator):
    logits = np.log(np.float32([[3, 2, 1]]))  # At the temperature 0.5, the odds are 9:4:1.
    negative_logits = np.full((1, 3), negative_logit, np.float32)
    loss = jax.jit(compute_rank_contrastive_loss)(
        logits, make_rating_target([0.75, 0.5, 0]), 0.5, negative_logits
    )
    first_loss, second_loss = -np.log(np.array([9, 4]) / denominator)
    # Six ranks have both clips as positives, three have only the first, and three have none.
    expected = (6 * (first_loss + second_loss) / 2 + 3 * first_loss) / 12
    assert loss[0] == pytest.approx(expected, rel=1e-5)


def test_negative_pair_loss_is_zero_without_negative():
    losses = jax.jit(compute_negative_pair_loss)(np.float32([[0, 0], [MASKED_LOGIT] * 2]))
    assert losses.tolist() == pytest.approx([np.log(2), 0])
