"""Calibrates similarity curves, so that `sift` can convert them to log odds for each clip.

Each curve is first centered on its median outside the label's windows. With μ the mean of the
centered curves inside the windows and Σ their noise covariance outside, Fisher's linear
discriminant combines the cosine and the fitted similarity with the weights

    w = max(Σ⁻¹ μ, 0), scaled so that wᵀ Σ w = 1

The combined curve is in standard deviations of its noise, as `morp_jax.posterior` assumes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from core_jax.batch import Batch
from morp_jax.methods.similarity import SimilarityCurves, compute_weighted_clip_mean
from morp_jax.posterior import clip_odds
from morp_jax.spans import compute_union_coverage

# The minimum standard deviation of the noise, as a fraction of μ. Without it, rounding errors in
# noise-free curves would count as evidence.
MIN_NOISE_FRACTION = 0.05
MIN_INDEPENDENCE_FACTOR = 0.1
# A clip is outside the windows if they cover less than this fraction of it.
MAX_OUTSIDE_COVERAGE = 1e-3
EPSILON = 1e-12


class CurveStatistics(NamedTuple):
    """The sufficient statistics of each label's centered curves.

    The noise is the curves' values on the clips outside the label's windows.

    Attributes:
        inside_mean: The mean of each curve inside the windows.
        outside_clip_count: The number of clips outside the windows.
        positive_noise_products: The summed outer products of the noise's positive part. Only a
            positive deviation can be mistaken for the event.
        noise_products: The summed outer products of the noise.
        lagged_noise_products: The summed outer products of the noise of adjacent clips.
    """

    inside_mean: Float[Array, "labels curves"]
    outside_clip_count: Float[Array, " labels"]
    positive_noise_products: Float[Array, "labels curves curves"]
    noise_products: Float[Array, "labels curves curves"]
    lagged_noise_products: Float[Array, "labels curves curves"]


class SimilarityCalibration(NamedTuple):
    """The dataset-wide parameters that convert similarity curves to log odds.

    Attributes:
        curve_weights: w, which combines the curves into one whose noise has standard deviation 1.
        separation: wᵀμ, the combined curve's mean inside a window.
        independence_factor: 1 minus the lag-one autocorrelation of the combined curve's noise.
    """

    curve_weights: Float[np.ndarray, " curves"]
    separation: float
    independence_factor: float

    @classmethod
    def from_statistics(
        cls, statistics: CurveStatistics, label_weights: Float[np.ndarray, " labels"]
    ) -> SimilarityCalibration:
        """Returns the calibration for the mean of `statistics` with `label_weights`."""
        normalized_weights = label_weights / (label_weights.sum() + EPSILON)
        mean = jax.tree.map(lambda array: np.tensordot(normalized_weights, array, 1), statistics)

        # The positive part of symmetric noise has half of its second moment.
        covariance = 2 * mean.positive_noise_products / (mean.outside_clip_count + EPSILON)
        covariance += np.diag((MIN_NOISE_FRACTION * mean.inside_mean) ** 2 + EPSILON)
        weights = np.linalg.solve(covariance, mean.inside_mean).clip(0)
        weights /= np.sqrt(weights @ covariance @ weights) + EPSILON
        separation = max(float(weights @ mean.inside_mean), 0.0)

        squared_sum = weights @ mean.noise_products @ weights
        lagged_sum = weights @ mean.lagged_noise_products @ weights
        autocorrelation = lagged_sum / (squared_sum + EPSILON)
        independence_factor = np.clip(1 - autocorrelation, MIN_INDEPENDENCE_FACTOR, 1)
        return cls(weights, separation, float(independence_factor))


def compute_curve_statistics(curves: SimilarityCurves, batch: Batch) -> CurveStatistics:
    """Returns the statistics of `curves` inside and outside the windows of `batch`."""

    def sum_outer_products(first: Array, second: Array) -> Array:
        return jnp.einsum("lci,lcj->lij", first, second)

    centered_curves, inside_mean, is_outside = _center_curves(curves, batch)
    noise = centered_curves * is_outside[..., None]
    positive_noise = noise.clip(0)
    return CurveStatistics(
        inside_mean=inside_mean,
        outside_clip_count=is_outside.sum(axis=1),
        positive_noise_products=sum_outer_products(positive_noise, positive_noise),
        noise_products=sum_outer_products(noise, noise),
        lagged_noise_products=sum_outer_products(noise[:, 1:], noise[:, :-1]),
    )


def mix_curves(
    curves: SimilarityCurves, batch: Batch, calibration: SimilarityCalibration
) -> tuple[Float[Array, "labels clips"], Bool[Array, "labels clips"]]:
    """Returns `curves` combined by `calibration`, and the clips outside the windows of `batch`."""
    centered_curves, _, is_outside = _center_curves(curves, batch)
    return centered_curves @ calibration.curve_weights, is_outside


def compute_clip_log_odds(
    curves: SimilarityCurves, batch: Batch, calibration: SimilarityCalibration
) -> Float[Array, "labels clips"]:
    """Returns `clip_odds` for each label of `batch`, from its `curves` and the `calibration`."""
    centered_curves, inside_mean, _ = _center_curves(curves, batch)
    return jax.vmap(clip_odds, (0, 0, None, None))(
        centered_curves @ calibration.curve_weights,
        inside_mean @ calibration.curve_weights,
        calibration.separation,
        calibration.independence_factor,
    )


def _center_curves(
    curves: SimilarityCurves, batch: Batch
) -> tuple[SimilarityCurves, Float[Array, "labels curves"], Bool[Array, "labels clips"]]:
    """Returns the centered curves, their mean inside the windows, and the mask of outside clips.

    If the windows cover the whole video, there is no reference level, and the curves are set to 0.
    """
    coverage = compute_union_coverage(batch.target["windows"], curves.shape[1])
    is_outside = coverage < MAX_OUTSIDE_COVERAGE
    outside_values = jnp.where(is_outside[..., None], curves, jnp.nan)
    centered_curves = jnp.nan_to_num(curves - jnp.nanmedian(outside_values, axis=1, keepdims=True))
    return centered_curves, compute_weighted_clip_mean(coverage, centered_curves), is_outside
