"""Matrix products in the run's precision, with the fastest implementation for each platform.

The CPU implementations exist for processors with bfloat16 instructions. XLA uses those only for a
plain product of two row-major matrices, which neither `jnp.matmul` nor its gradients guarantee.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from core_jax.kernels import cpu_matmul
from core_jax.kernels.bilinear_primitive import apply_bilinear
from core_jax.kernels.precision import get_compute_dtype, is_cpu_platform

# Up to this many rows, the CPU takes longer to repack a bfloat16 matrix than bfloat16 saves.
MAX_FLOAT32_ROW_COUNT = 16
# This algorithm casts the operands, also those of the gradients, which halves the memory traffic.
BFLOAT16_DOT_ALGORITHM = jax.lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32)

LinearMap = Callable[[Array], Array]


def matmul(x: Float[Array, "... inner"], kernel: Float[Array, "inner columns"]) -> Array:
    """Returns `x @ kernel`, multiplied in the run's precision and accumulated in float32."""
    dtype = get_compute_dtype()
    if is_cpu_platform():
        rules = cpu_matmul.make_matmul_rules(dtype)
        return apply_bilinear(rules, jnp.asarray(x), jnp.asarray(kernel))
    precision = BFLOAT16_DOT_ALGORITHM if dtype == jnp.bfloat16 else None
    return jnp.matmul(x, kernel, precision=precision, preferred_element_type=jnp.float32)


Dense = functools.partial(nn.Dense, dot_general=lambda x, kernel, *_, **__: matmul(x, kernel))
"""`flax.linen.Dense` with the same arguments and parameters, which multiplies with `matmul`."""


def make_loop_matmuls(
    kernel: Float[Array, "inner columns"], row_count: int
) -> tuple[LinearMap, LinearMap]:
    """Returns two functions that compute `x @ kernel`, for use inside a loop such as a scan.

    The kernel is cast and transposed here, once, instead of in every iteration.

    Args:
        kernel: The weights.
        row_count: The number of rows of `x`.

    Returns:
        A function with a fast forward pass, and a function with a fast gradient for `x`. They are
        the same on an accelerator.
    """
    if not is_cpu_platform():
        multiply = functools.partial(matmul, kernel=kernel.astype(get_compute_dtype()))
        return multiply, multiply
    dtype = jnp.float32 if row_count <= MAX_FLOAT32_ROW_COUNT else get_compute_dtype()
    rules = cpu_matmul.make_matmul_rules(dtype)
    cast_kernel = kernel.astype(dtype)
    transposed_kernel = cpu_matmul.transpose_matrix(kernel, dtype)

    def multiply_forward(x: Array) -> Array:
        return apply_bilinear(rules, x, cast_kernel)

    def multiply_transposed(x: Array) -> Array:
        return apply_bilinear(rules, transposed_kernel, x, output_name="x")

    return multiply_forward, multiply_transposed
