"""Detects wrong labels by comparing them with negative samples, which are wrong by construction.

The training labels are a mixture of clean labels and of wrong ones that are distributed like the
negative samples. A classifier of negative samples against labels estimates the ratio of their
densities. That gives the noise rate and each label's probability of being clean, without any clean
data. The method is vidsift's own, and is in neither paper.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from core_jax.label_noise.newton import minimize_with_newton
from core_jax.label_noise.noise_rate import NoiseRateEstimate

NEWTON_STEP_COUNT = 12
MAX_LOG_RATIO = 50  # Prevents overflow in exp.


class NoiseEstimate(NamedTuple):
    """The estimated noise in a set of labels.

    Attributes:
        noise_scores: log(density of negative samples / density of labels) at each label.
        noise_rate: The fraction of the labels that are wrong.
    """

    noise_scores: Float[np.ndarray, " labels"]
    noise_rate: NoiseRateEstimate

    @property
    def clean_probability(self) -> Float[np.ndarray, " labels"]:
        """Each label's probability of being clean, by Bayes' rule: max(1 - rate · e^score, 0)."""
        density_ratios = np.exp(np.minimum(self.noise_scores, MAX_LOG_RATIO))
        return np.maximum(1 - self.noise_rate.estimate * density_ratios, 0)


def estimate_density_ratio(
    label_features: Float[np.ndarray, "labels features"],
    negative_features: Float[np.ndarray, "negatives features"],
    sample_indices: Int[np.ndarray, " sample"] | slice = slice(None),
) -> NoiseEstimate:
    """Returns the noise estimate from a logistic regression of negative samples against labels.

    Args:
        label_features: Features that indicate whether each label is correct.
        negative_features: The same features of the negative samples.
        sample_indices: The labels from which the negative samples were derived. The regression and
            the noise rate use only these, but every label is scored.
    """
    coefficients = fit_logistic_regression(negative_features, label_features[sample_indices])
    slopes = coefficients[:-1]
    intercept = coefficients[-1]
    noise_scores = label_features @ slopes + intercept
    negative_scores = np.sort(negative_features @ slopes + intercept)
    # Ties are broken at random, so that constant features give uniform ranks.
    lowest_ranks = np.searchsorted(negative_scores, noise_scores[sample_indices], "left")
    highest_ranks = np.searchsorted(negative_scores, noise_scores[sample_indices], "right")
    ranks = np.random.default_rng(0).uniform(lowest_ranks, highest_ranks) / len(negative_features)
    return NoiseEstimate(noise_scores, NoiseRateEstimate.from_ranks(ranks))


def fit_logistic_regression(
    positives: Float[np.ndarray, "positives features"],
    negatives: Float[np.ndarray, "negatives features"],
    l2_penalty: float = 1.0,
) -> Float[np.ndarray, " features+1"]:
    """Fits the log odds of `positives` against `negatives`, with the classes weighted equally.

    Args:
        positives: The features of the examples of class 1.
        negatives: The features of the examples of class 0.
        l2_penalty: The precision of a zero-mean Gaussian prior on the standardized coefficients.

    Returns:
        The slope for each original feature, followed by the intercept.
    """
    features = np.concatenate([positives, negatives]).astype(float)
    mean = features.mean(axis=0)
    std = features.std(axis=0) + 1e-9
    design = np.column_stack([(features - mean) / std, np.ones(len(features))])
    is_positive = np.arange(len(design)) < len(positives)
    class_sizes = np.where(is_positive, len(positives), len(negatives))
    weights = min(len(positives), len(negatives)) / class_sizes

    def compute_derivatives(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities = (1 + np.tanh(design @ coefficients / 2)) / 2  # A sigmoid without overflow.
        gradient = design.T @ (weights * (probabilities - is_positive))
        hessian = design.T * (weights * probabilities * (1 - probabilities)) @ design
        return gradient, hessian

    prior_mean = np.zeros(design.shape[1])
    coefficients = minimize_with_newton(
        compute_derivatives, prior_mean, l2_penalty, NEWTON_STEP_COUNT
    )
    slopes = coefficients[:-1] / std
    return np.append(slopes, coefficients[-1] - slopes @ mean)
