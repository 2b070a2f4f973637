"""Convolution in a real Fourier basis, for the CPU.

A direct convolution needs `kernel_size` channel-mixing products for each step. This one needs 1.5 ×
(1 + (`kernel_size` - 1) / `TILE_LENGTH`), which is below 2 up to a kernel size of 5. The sequence
is cut into overlapping tiles, and each tile is projected on cosines. Each frequency has three
cosines, 60° apart, whose three real products replace one complex product. Unlike Winograd's
polynomial basis, this basis hardly amplifies rounding errors, so it also works in bfloat16.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from core_jax.products import matmul

# The output steps in a tile. Longer tiles overlap less, but need more transformed kernels.
TILE_LENGTH = 16

# For each label, the row of the input that it reads, and its factor for each channel.
ChannelGate = tuple[Int[Array, " labels"], Float[Array, "labels inputs"]]


class FourierBasis(NamedTuple):
    """The three linear transforms of the convolution.

    Attributes:
        analysis: Maps a sequence to the coefficient of each basis function in each tile.
        filters: Maps a kernel to its coefficient for each basis function.
        synthesis: Maps the products of those coefficients to the output sequence.
    """

    analysis: Float[Array, "functions*tiles steps"]
    filters: Float[Array, "functions kernel_size"]
    synthesis: Float[Array, "steps functions*tiles"]


def should_use_fourier(step_count: int, width: int, is_gated: bool) -> bool:
    """Returns whether this is faster than the direct convolution.

    The thresholds come from `benchmarks.speed.convolution`. A short sequence does not amortize the
    kernel's transform. The input's transform is quadratic in `step_count`, which a narrow layer
    does not amortize, unless a gate shares it among several labels.

    Args:
        step_count: The length of the sequence.
        width: The smaller of the input and output widths.
        is_gated: Whether the convolution has a `ChannelGate`.
    """
    if is_gated:
        return 16 <= step_count <= 500
    return 64 <= step_count <= min(1.5 * width, 448)


def build_fourier_basis(step_count: int, kernel_size: int) -> FourierBasis:
    """Returns the transforms for sequences of `step_count` steps and a kernel of `kernel_size`."""
    size = TILE_LENGTH + kernel_size - 1  # The number of input steps that a tile reads.
    # Odd multiples of π / size exclude the frequencies 0 and π, which would be special cases.
    frequency = np.pi * np.arange(1, size, 2).repeat(3)[:, None, None] / size
    phase = np.pi * np.resize(np.arange(3), frequency.shape) / 3
    # The position of each step relative to each tile's outputs and inputs, as [tiles, steps].
    output_position = np.arange(step_count) - np.arange(0, step_count, TILE_LENGTH)[:, None]
    input_position = output_position + kernel_size // 2
    is_tile_input = (input_position >= 0) & (input_position < size)
    is_tile_output = (output_position >= 0) & (output_position < TILE_LENGTH)
    analysis = np.cos(frequency * input_position + phase) * is_tile_input
    filters = np.cos(phase - frequency * np.arange(kernel_size))[:, 0] * 8 / (3 * size)
    synthesis = np.cos(frequency * output_position + 2 * phase) * is_tile_output
    return FourierBasis(
        analysis=jnp.asarray(analysis.reshape(-1, step_count), jnp.float32),
        filters=jnp.asarray(filters, jnp.float32),
        synthesis=jnp.asarray(synthesis.reshape(-1, step_count).T, jnp.float32),
    )


def convolve_in_fourier_basis(
    x: Float[Array, "rows steps inputs"],
    kernel: Float[Array, "kernel_size inputs outputs"],
    gate: ChannelGate | None = None,
) -> Float[Array, "_ steps outputs"]:
    """Returns `convolution.convolve_sequence(x, kernel, 1, gate)`.

    A row of `x` is transformed once for all its labels. The gate is applied to one basis function
    at a time, so that its result stays in the processor's cache.
    """
    row_count, step_count, input_width = x.shape
    analysis, filters, synthesis = build_fourier_basis(step_count, len(kernel))
    coefficients = matmul(analysis, x.swapaxes(0, 1).reshape(step_count, -1))
    kernels = (filters @ kernel.reshape(len(kernel), -1)).reshape(-1, *kernel.shape[1:])

    @jax.checkpoint
    def mix_channels(operands: tuple[Array, Array]) -> Array:
        inputs, weights = operands
        return matmul(_apply_gate(inputs, *gate) if gate else inputs, weights)

    coefficients = coefficients.reshape(len(filters), -1, row_count, input_width)
    products = jax.lax.map(mix_channels, (coefficients, kernels))
    outputs = matmul(synthesis, products.reshape(len(analysis), -1))
    return outputs.reshape(step_count, -1, kernel.shape[-1]).swapaxes(0, 1)


@jax.custom_jvp
def _apply_gate(x: Float[Array, "tiles rows inputs"], row_indices: Array, factors: Array) -> Array:
    """Returns `x[:, row_indices] * factors`, as a gather of whole rows that needs no transpose."""
    flat_rows = x.reshape(-1, x.shape[-1])
    flat_indices = x.shape[1] * jnp.arange(len(x))[:, None] + row_indices
    return flat_rows[flat_indices] * factors


@_apply_gate.defjvp
def _differentiate_gate(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Returns the result and the tangent of `_apply_gate`."""
    x, row_indices, factors = primals
    x_tangent, _, factors_tangent = tangents
    # The loop over tiles avoids a sum over a leading axis in the gradient, which takes XLA longer
    # than the products.
    factors_term = jnp.stack([tile[row_indices] * factors_tangent for tile in x])
    return _apply_gate(*primals), _apply_gate.fun(x_tangent, row_indices, factors) + factors_term
