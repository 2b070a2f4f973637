"""Estimates the fraction of wrong labels, with an interval, as a mixture proportion."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

# Caps the estimate, so that uninformative features cannot mark every label as wrong.
MAX_NOISE_RATE = 0.5
POSTERIOR_SAMPLE_COUNT = 4000


class NoiseRateEstimate(NamedTuple):
    """The estimated fraction of wrong labels.

    Attributes:
        estimate: The point estimate, from 0 to 1.
        lower_bound: The lower end of its 95% interval.
        upper_bound: The upper end of its 95% interval.
    """

    estimate: float
    lower_bound: float
    upper_bound: float

    @classmethod
    def from_ranks(cls, ranks: Float[np.ndarray, " labels"]) -> NoiseRateEstimate:
        """Estimates the rate from the density of `ranks` in three equal bins, d1, d2 and d3.

        Wrong labels have uniform ranks, and so add the noise rate to each density. Clean labels
        become rarer from each bin to the next.

        - The upper bound is d3, as if no clean label were in the last bin (Storey's estimator).
        - The estimate assumes that the clean density shrinks by the same factor from bin to bin. It
          is d3 - k (d2 - d3)² / (d1 - d2 - k (d2 - d3)), with k = 1.
        - The lower bound uses k = 2, for a clean density that decays half as fast at the end.

        The densities are sampled from their Dirichlet posterior to account for sampling error. The
        results are the median and the 2.5% and 97.5% quantiles. The extrapolation is vidsift's own.

        Args:
            ranks: The quantile of each label's noise score among those of negative samples, from 0
                to 1.
        """
        bin_counts, _ = np.histogram(ranks, 3, (0, 1))
        rng = np.random.default_rng(0)
        bin_probabilities = rng.dirichlet(bin_counts + 0.5, POSTERIOR_SAMPLE_COUNT)
        first_density, middle_density, last_density = 3 * bin_probabilities.T
        last_decrease = np.maximum(middle_density - last_density, 0)

        def extrapolate_rates(slowdown: float) -> np.ndarray:
            denominator = first_density - middle_density - slowdown * last_decrease
            rates = last_density - slowdown * last_decrease**2 / denominator
            return np.where(denominator > 0, rates, 0).clip(0, MAX_NOISE_RATE)

        return cls.from_bounds(
            np.median(extrapolate_rates(slowdown=1)),
            np.quantile(extrapolate_rates(slowdown=2), 0.025),
            np.quantile(last_density, 0.975),
        )

    @classmethod
    def from_bounds(cls, estimate: Any, lower_bound: Any, upper_bound: Any) -> NoiseRateEstimate:
        """Returns `estimate` with `lower_bound` and `upper_bound` rounded outward to 0.01."""
        return cls(
            estimate=float(estimate),
            lower_bound=math.floor(100 * lower_bound) / 100,
            upper_bound=min(math.ceil(100 * upper_bound) / 100, 1),
        )

    def __str__(self) -> str:
        return f"{self.estimate:.0%}, between {self.lower_bound:.0%} and {self.upper_bound:.0%}"
