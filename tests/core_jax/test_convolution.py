"""Compares the CPU convolutions, direct and Fourier, with XLA's convolution."""

import jax
import numpy as np
import pytest

from core_jax.convolution import convolve_sequence
from core_jax.kernels import fourier_convolution
from tests.helpers.gradients import evaluate_with_gradients
from tests.helpers.tiny_runs import assert_close

TOLERANCE_BY_PRECISION = {"float32": 1e-5, "bfloat16": 0.015}


@pytest.mark.parametrize(
    ("step_count", "kernel_size", "input_width", "output_width", "stride"),
    [
        (8, 3, 4, 4, 1),
        (8, 5, 9, 2, 1),
        (8, 3, 4, 4, 2),
        (7, 3, 9, 2, 2),
        (1, 5, 4, 4, 1),
        (2, 5, 9, 2, 1),
        (64, 3, 4, 4, 1),
        (75, 5, 9, 2, 1),
        (128, 1, 1, 1, 1),
    ],
)
def test_convolve_sequence_matches_xla_with_gradients(
    step_count, kernel_size, input_width, output_width, stride, monkeypatch
):
    monkeypatch.setattr(fourier_convolution, "should_use_fourier", lambda steps, *_: steps >= 64)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, step_count, input_width))
    kernel = rng.normal(size=(kernel_size, input_width, output_width))

    def convolve_with_xla(x, kernel):
        padding = [(kernel_size // 2, kernel_size // 2)]
        return jax.lax.conv_general_dilated(
            x, kernel, (stride,), padding, dimension_numbers=("NWC", "WIO", "NWC")
        )

    expected_arrays = jax.tree.leaves(evaluate_with_gradients(convolve_with_xla, x, kernel))
    for precision, tolerance in TOLERANCE_BY_PRECISION.items():
        with jax.default_matmul_precision(precision):
            results = evaluate_with_gradients(
                lambda x, kernel: convolve_sequence(x, kernel, stride), x, kernel
            )
        for actual, expected in zip(jax.tree.leaves(results), expected_arrays, strict=True):
            scale = np.abs(expected).max()
            assert_close(np.asarray(actual) / scale, np.asarray(expected) / scale, tolerance)


@pytest.mark.parametrize("step_count", [8, 70])
def test_convolve_sequence_gate_equals_scaling_gathered_rows(step_count):
    rng = np.random.default_rng(0)
    row_indices = np.array([2, 0, 0, 2, 2])
    arrays = [rng.normal(size=shape) for shape in [(3, step_count, 6), (5, 6, 2), (5, 6)]]

    def convolve_gated(x, kernel, factors):
        return convolve_sequence(x, kernel, gate=(row_indices, factors))

    def convolve_scaled_rows(x, kernel, factors):
        return convolve_sequence(x[row_indices] * factors[:, None], kernel)

    actual = evaluate_with_gradients(convolve_gated, *arrays)
    assert_close(actual, evaluate_with_gradients(convolve_scaled_rows, *arrays), 2e-4)
