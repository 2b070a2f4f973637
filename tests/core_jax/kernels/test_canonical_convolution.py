"""Compares canonicalized convolutions with JAX's own, inside a loop and a branch."""

import re

import flax.linen as nn
import jax
import numpy as np
import pytest

from core_jax.kernels.canonical_convolution import canonicalize_convolutions
from tests.helpers.tiny_runs import assert_close


@pytest.mark.parametrize(
    ("layer", "input_shape"),
    [
        (nn.Conv(4, 3, kernel_dilation=2, feature_group_count=2), (3, 9, 6)),
        (nn.Conv(4, (3, 2), strides=2), (3, 7, 5, 6)),
        (nn.ConvTranspose(4, 3, strides=2), (3, 5, 6)),
    ],
)
def test_canonicalized_gradients_are_equal_and_in_kernel_order(layer, input_shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(input_shape, np.float32)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), shapes)
    compute_gradients = jax.grad(lambda inputs: (layer.apply(*inputs) ** 2).mean())

    def run_loop(inputs, step_count):
        def run_step(index, inputs):
            return jax.lax.cond(index < 1, compute_gradients, lambda inputs: inputs, inputs)

        return jax.lax.fori_loop(0, step_count, run_step, inputs)

    canonical = jax.jit(canonicalize_convolutions(run_loop))
    assert_close(canonical((variables, x), 2), jax.jit(compute_gradients)((variables, x)))
    text = canonical.lower((variables, x), 2).as_text()
    orders = re.findall(r"dim_numbers = (\S.*?), window", text)
    spatial = ", ".join(map(str, range(x.ndim - 2)))
    assert set(orders) == {f"[b, {spatial}, f]x[{spatial}, i, o]->[b, {spatial}, f]"}
