"""Evaluates a function together with its gradients, to compare two implementations of it."""

import jax
import jax.numpy as jnp


def evaluate_with_gradients(function, *arrays):
    """Returns `function(*arrays)`, and its vector-Jacobian product with a fixed cotangent."""

    def compute_result_and_gradients(*arrays):
        result, pull_back = jax.vjp(function, *arrays)
        cotangent = jnp.cos(jnp.arange(result.size, dtype=float)).reshape(result.shape)
        return result, pull_back(cotangent)

    return jax.jit(compute_result_and_gradients)(*arrays)
