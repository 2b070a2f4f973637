"""Tests of the conditional logit model that weights the consistency features."""

import numpy as np
import pytest

from vqa_jax.methods.consistency import fit_conditional_logit


def test_fit_conditional_logit_recovers_generating_weights():
    rng = np.random.default_rng(0)
    true_weights = np.array([0.5, 2, 0])
    features = rng.normal(size=(5000, 3, 3))
    # With Gumbel noise, the first answer in this order is a sample from the softmax.
    order = np.argsort(-(features @ true_weights + rng.gumbel(size=(5000, 3))))
    sorted_features = np.take_along_axis(features, order[..., None], axis=1)
    weights = fit_conditional_logit(sorted_features, np.ones((5000, 3), bool))
    assert weights == pytest.approx(true_weights, abs=0.1)
