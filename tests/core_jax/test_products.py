"""Compares the CPU matrix product and its derivatives with `jnp.matmul`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from core_jax.products import matmul
from tests.helpers.gradients import evaluate_with_gradients
from tests.helpers.tiny_runs import assert_close


def test_matmul_in_bfloat16_is_rounded_but_close():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(3, 5, 7), (7, 4)]]
    expected = evaluate_with_gradients(jnp.matmul, *arrays)
    with jax.default_matmul_precision("bfloat16"):
        actual = evaluate_with_gradients(matmul, *arrays)
    assert_close(actual, expected, 0.04)
    assert np.abs(actual[0] - expected[0]).max() > 1e-4


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (1, 0)])
def test_matmul_has_second_derivatives_in_both_modes_under_vmap(in_axes):
    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(size=shape if axis is None else (3, *shape))
        for axis, shape in zip(in_axes, [(3, 3, 4), (4, 4)])
    ]

    def compute_hessians(multiply):
        def compute_scalar(*arrays):
            return jnp.sin(jax.vmap(multiply, in_axes)(*arrays)).sum()

        def differentiate_twice(*arrays):
            return [
                jacobian(jacobian(compute_scalar, (0, 1)), (0, 1))(*arrays)
                for jacobian in (jax.jacfwd, jax.jacrev)
            ]

        return jax.jit(differentiate_twice)(*arrays)

    assert_close(compute_hessians(matmul), compute_hessians(jnp.matmul), 1e-4)
