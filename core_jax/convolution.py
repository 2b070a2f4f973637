"""Temporal convolution in the run's precision, with the fastest implementation for each platform.

An accelerator uses XLA's convolution. The CPU uses matrix products, either directly
(`kernels.cpu_matmul`) or in a Fourier basis (`kernels.fourier_convolution`).
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from core_jax.kernels import cpu_matmul, fourier_convolution
from core_jax.kernels.bilinear_primitive import apply_bilinear
from core_jax.kernels.fourier_convolution import ChannelGate
from core_jax.kernels.fused_pyramid import (
    LevelLengths,
    broadcast_levels_to_steps,
    get_stacked_shape,
)
from core_jax.kernels.precision import get_compute_dtype, is_cpu_platform


class Conv(nn.Module):
    """A 1-D convolution with a bias, and `kernel_size // 2` zeros of padding at each end.

    Attributes:
        width: The number of output channels.
        kernel_size: The number of steps that the kernel covers. It must be odd.
        stride: The distance between consecutive outputs, in steps.
        level_lengths: The lengths of the pyramid levels that are concatenated in the input, each
            with its own weights. See `kernels.fused_pyramid`. Empty for an ordinary sequence.
    """

    width: int
    kernel_size: int
    stride: int = 1
    level_lengths: LevelLengths = ()

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows steps inputs"], gate: ChannelGate | None = None
    ) -> Float[Array, "_ _ width"]:
        """Returns the convolution of `x`. `convolve_sequence` describes `gate`."""
        lengths = self.level_lengths
        kernel_shape = get_stacked_shape(lengths, self.kernel_size, x.shape[-1], self.width)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), kernel_shape)
        bias = self.param("bias", nn.initializers.zeros, get_stacked_shape(lengths, self.width))
        if lengths:
            return _convolve_levels(x, kernel, lengths) + broadcast_levels_to_steps(bias, lengths)
        return convolve_sequence(x, kernel, self.stride, gate) + bias


def convolve_sequence(
    x: Float[Array, "rows steps inputs"],
    kernel: Float[Array, "kernel_size inputs outputs"],
    stride: int = 1,
    gate: ChannelGate | None = None,
) -> Float[Array, "_ _ outputs"]:
    """Returns the convolution of `x`, with `kernel_size // 2` zeros of padding at each end.

    Args:
        x: The input sequences.
        kernel: The weights. `kernel_size` must be odd.
        stride: The distance between consecutive outputs, in steps.
        gate: `(row_indices, factors)`. If it is set, the input is
            `x[row_indices] * factors[:, None]`, and the result has one row for each index.
    """
    step_count = x.shape[1]
    kernel_size = len(kernel)
    if (
        is_cpu_platform()
        and stride == 1
        and fourier_convolution.should_use_fourier(step_count, min(kernel.shape[1:]), bool(gate))
    ):
        return fourier_convolution.convolve_in_fourier_basis(x, kernel, gate)
    if gate:
        row_indices, factors = gate
        x = x[row_indices] * factors[:, None]
    dtype = get_compute_dtype()
    if is_cpu_platform():
        rules = cpu_matmul.make_convolution_rules(step_count, kernel_size, stride, dtype)
        return apply_bilinear(rules, x, kernel)
    outputs = jax.lax.conv_general_dilated(
        x.astype(dtype),
        kernel.astype(dtype),
        window_strides=(stride,),
        padding=[(kernel_size // 2, kernel_size // 2)],
        dimension_numbers=("NWC", "WIO", "NWC"),
    )
    return outputs.astype(x.dtype)


def _convolve_levels(
    x: Float[Array, "rows steps inputs"],
    kernels: Float[Array, "levels kernel_size inputs outputs"],
    lengths: LevelLengths,
) -> Float[Array, "rows steps outputs"]:
    """Convolves each concatenated level with its own kernel, in one batched matrix product."""
    step_count = x.shape[1]
    kernel_size = kernels.shape[1]
    padding = kernel_size // 2
    level_ids = np.repeat(np.arange(len(lengths)), lengths)
    padded_level_ids = np.pad(level_ids, padding, constant_values=-1)
    padded = jnp.pad(x, ((0, 0), (padding, padding), (0, 0)))
    neighbors = []
    for offset in range(kernel_size):
        steps = slice(offset, offset + step_count)
        is_same_level = padded_level_ids[steps] == level_ids
        neighbors.append(padded[:, steps] * is_same_level[:, None])
    flat_kernels = kernels.reshape(len(lengths), -1, kernels.shape[-1])
    step_kernels = broadcast_levels_to_steps(flat_kernels, lengths)
    return jnp.einsum("rsi,sio->rso", jnp.concatenate(neighbors, axis=-1), step_kernels)
