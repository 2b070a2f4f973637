"""Tests the estimation of label noise from negative samples."""

import numpy as np
import pytest

from core_jax.label_noise.density_ratio import estimate_density_ratio

TRUE_RATE = 0.125


def simulate_estimates(label_count, separation):
    """Returns 40 rate estimates, with clean labels `separation` standard deviations from noise."""
    rng = np.random.default_rng(0)
    estimates = []
    for _ in range(40):
        features = rng.normal(size=(label_count, 1))
        features += separation * (rng.random((label_count, 1)) > TRUE_RATE)
        negative_features = rng.normal(size=(8 * label_count, 1))
        estimates.append(estimate_density_ratio(features, negative_features).noise_rate)
    return estimates


def compute_mean_interval_width(label_count, separation):
    estimates = simulate_estimates(label_count, separation)
    return np.mean([estimate.upper_bound - estimate.lower_bound for estimate in estimates])


@pytest.mark.parametrize("noise_rate", [0.0, 0.1, 0.3])
def test_estimate_density_ratio_recovers_noise(noise_rate):
    rng = np.random.default_rng(0)
    is_wrong = rng.random(4000) < noise_rate
    features = rng.normal(size=(4000, 2)) + np.outer(~is_wrong, [2.5, 0])
    estimate = estimate_density_ratio(features, rng.normal(size=(9000, 2)))
    assert estimate.noise_rate.estimate == pytest.approx(noise_rate, abs=0.03)
    assert estimate.clean_probability[~is_wrong].mean() > 0.85
    assert (1 - estimate.clean_probability[is_wrong]).sum() >= 0.55 * is_wrong.sum()


@pytest.mark.parametrize("feature_std", [1.0, 0.0])
def test_estimate_density_ratio_is_uncertain_with_uninformative_features(feature_std):
    negative_features, features = feature_std * np.random.default_rng(0).normal(size=(2, 2000, 2))
    estimate = estimate_density_ratio(features, negative_features)
    assert estimate.clean_probability.min() > 0.35
    assert np.ptp(estimate.clean_probability) < 0.3
    assert estimate.noise_rate.lower_bound == 0
    assert estimate.noise_rate.upper_bound > 0.9


@pytest.mark.parametrize(
    ("label_count", "separation"), [(32, 1.0), (32, 3.0), (500, 1.0), (500, 2.0)]
)
def test_noise_rate_interval_covers_true_rate(label_count, separation):
    estimates = simulate_estimates(label_count, separation)
    assert sum(rate.lower_bound <= TRUE_RATE <= rate.upper_bound for rate in estimates) >= 36


def test_noise_rate_interval_is_narrow_for_many_separable_labels():
    assert compute_mean_interval_width(500, 2.0) < 0.2


def test_noise_rate_interval_narrows_with_label_count():
    assert compute_mean_interval_width(500, 1.0) < 0.8 * compute_mean_interval_width(32, 1.0)


def test_noise_rate_interval_narrows_with_separation():
    assert compute_mean_interval_width(32, 3.0) < 0.8 * compute_mean_interval_width(32, 1.0)
