"""Matrix products, convolutions and their gradients for the CPU, each as one plain 2-D product.

A product of two row-major matrices is the only form for which XLA has a fast CPU kernel, in
bfloat16 above all. In every function, `dtype` is the type to which the operands are cast.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from core_jax.kernels.bilinear_primitive import BilinearRules


def multiply_matrices(
    x: Float[Array, "... inner"], y: Float[Array, "inner columns"], dtype: Any
) -> Array:
    """Returns `x @ y`, with operands of `dtype` and a float32 accumulator."""
    rows = _flatten_rows(x.astype(dtype))
    product = jnp.dot(rows, y.astype(dtype), preferred_element_type=jnp.float32)
    return product.reshape(*x.shape[:-1], y.shape[-1])


def transpose_matrix(x: Float[Array, "rows columns"], dtype: Any) -> Float[Array, "columns rows"]:
    """Returns the transpose of `x` as a row-major matrix of `dtype`."""
    return _force_row_major(x.astype(dtype).T)


def compute_kernel_gradient(
    x: Float[Array, "... inputs"], cotangent: Float[Array, "... outputs"], dtype: Any
) -> Float[Array, "inputs outputs"]:
    """Returns `x.T @ cotangent` with operands of `dtype`: the gradient of a weight matrix."""
    x = _flatten_rows(x)
    cotangent = _flatten_rows(cotangent)
    # Transposing a wide `x` takes longer than the product, so the other operand and the result are
    # transposed instead.
    if x.size > cotangent.size + 2 * x.shape[1] * cotangent.shape[1]:
        return _force_row_major(multiply_matrices(transpose_matrix(cotangent, dtype), x, dtype)).T
    return multiply_matrices(transpose_matrix(x, dtype), cotangent, dtype)


@functools.cache
def make_matmul_rules(dtype: Any) -> BilinearRules:
    """Returns the rules of `z = x @ y`, with operands of `dtype`."""
    return BilinearRules(
        x=lambda y, z: multiply_matrices(z, transpose_matrix(y, dtype), dtype),
        y=lambda x, z: compute_kernel_gradient(x, z, dtype),
        z=lambda x, y: multiply_matrices(x, y, dtype),
    )


@functools.cache
def make_convolution_rules(
    step_count: int, kernel_size: int, stride: int, dtype: Any
) -> BilinearRules:
    """Returns the rules of z, the zero-padded convolution of the sequences x with the kernel y.

    Args:
        step_count: The length of x.
        kernel_size: The length of the kernel, which must be odd.
        stride: The distance between consecutive outputs, in steps.
        dtype: The type to which the operands are cast.
    """

    def extract_cotangent_windows(cotangent: Array) -> Array:
        """Returns, for each step of x, the cotangents of the outputs that it contributes to."""
        if stride > 1:
            dilated = jnp.zeros((len(cotangent), step_count, cotangent.shape[-1]))
            cotangent = dilated.at[:, ::stride].set(cotangent)
        return _extract_windows(cotangent.astype(dtype), kernel_size)

    def compute_input_gradient(kernel: Array, cotangent: Array) -> Array:
        windows = extract_cotangent_windows(cotangent)
        flipped_kernel = transpose_matrix(jnp.concatenate(kernel[::-1], axis=1), dtype)
        return multiply_matrices(windows, flipped_kernel, dtype)

    def compute_weight_gradient(x: Array, cotangent: Array) -> Array:
        gradient = compute_kernel_gradient(x, extract_cotangent_windows(cotangent), dtype)
        return gradient.reshape(x.shape[-1], kernel_size, -1).swapaxes(0, 1)[::-1]

    def compute_outputs(x: Array, kernel: Array) -> Array:
        windows = _extract_windows(x.astype(dtype), kernel_size, stride)
        return multiply_matrices(windows, _flatten_rows(kernel), dtype)

    return BilinearRules(compute_input_gradient, compute_weight_gradient, compute_outputs)


def _extract_windows(
    x: Float[Array, "rows steps width"], kernel_size: int, stride: int = 1
) -> Array:
    """Returns the `kernel_size` steps around each output step, concatenated by channel (im2col)."""
    # The data is moved as integers, since XLA converts bfloat16 to float32 even to copy it.
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    padded = jnp.pad(bits, ((0, 0), (kernel_size // 2, kernel_size // 2), (0, 0)))
    shifted = [
        jax.lax.slice_in_dim(padded, offset, offset + x.shape[1], stride, axis=1)
        for offset in range(kernel_size)
    ]
    return jax.lax.bitcast_convert_type(jnp.concatenate(shifted, axis=-1), x.dtype)


def _force_row_major(x: Array) -> Array:
    """Materializes `x`, so that XLA cannot fold a transpose into a slower form of product."""
    return with_layout_constraint(x, Layout((0, 1)))


def _flatten_rows(x: Array) -> Array:
    """Merges all axes of `x` except the last."""
    return x.reshape(-1, x.shape[-1])
