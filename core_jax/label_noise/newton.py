"""Newton's method for the small logit models that estimate label noise."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

Coefficients = Float[np.ndarray, " coefficients"]
Hessian = Float[np.ndarray, "coefficients coefficients"]


def minimize_with_newton(
    compute_derivatives: Callable[[Coefficients], tuple[Coefficients, Hessian]],
    prior_mean: Coefficients,
    l2_penalty: float,
    step_count: int,
) -> Coefficients:
    """Returns the w that minimizes loss(w) + `l2_penalty` / 2 · |w - `prior_mean`|².

    The iteration starts at w = 0 and takes full steps, so the loss should be smooth and convex.

    Args:
        compute_derivatives: Returns the gradient and the Hessian of the unpenalized loss at w.
        prior_mean: The mean of the Gaussian prior on w.
        l2_penalty: The precision of that prior. It also keeps the Hessian invertible.
        step_count: The number of Newton steps.
    """
    coefficients = np.zeros(len(prior_mean))
    for _ in range(step_count):
        gradient, hessian = compute_derivatives(coefficients)
        gradient = gradient + l2_penalty * (coefficients - prior_mean)
        hessian = hessian + l2_penalty * np.eye(len(prior_mean))
        coefficients = coefficients - np.linalg.solve(hessian, gradient)
    return coefficients
