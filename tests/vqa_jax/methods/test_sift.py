"""Tests of the Bayesian steps of `sift` for QA."""

import numpy as np
import pytest

from vqa_jax.methods.sift import compute_answer_posterior, estimate_noise_odds


def test_estimate_noise_odds_matches_analytic_solution():
    # The model gives 0.98 to the true one of five answers, and 20% of the labels are wrong.
    calibrated = np.where(np.arange(100) < 20, 0.005, 0.98)[:, None]
    uninformative = np.full_like(calibrated, 0.2)
    probability = np.hstack([uninformative, calibrated])
    odds, (rate, lower_bound, upper_bound) = estimate_noise_odds(
        probability, np.full_like(probability, 0.2)
    )
    assert rate == pytest.approx(0.1846, abs=0.005)  # The root of the log likelihood's derivative.
    # The interval is about ±2 sqrt(0.2 × 0.8 / 100).
    assert 0.1 < lower_bound < 0.15
    assert 0.25 < upper_bound < 0.3
    # A wrong label is one of the four answers that are not true.
    expected_odds = [rate * (1 - p) / 4 / ((1 - rate) * p) for p in (0.005, 0.98)]
    assert odds[[0, -1]] == pytest.approx(expected_odds, rel=0.03)


def test_compute_answer_posterior_divides_remainder_among_alternatives():
    logits = np.array([[0, np.log(3), 0, -np.inf], [0, -np.inf, -np.inf, -np.inf]])
    posterior = compute_answer_posterior(np.array([0.2, 0.2]), logits)
    assert posterior == pytest.approx(np.array([[0.2, 0.6, 0.2, 0], [1, 0, 0, 0]]))
