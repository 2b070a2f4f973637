"""Selects the precision of the operands of matrix products.

Weights, accumulators, normalizations and losses are float32 in every precision.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

AUTO_PRECISION = "auto"
# On a GPU, JAX's precision "bfloat16" means TensorFloat-32. This algorithm uses bfloat16 operands.
GPU_BFLOAT16_ALGORITHM = "BF16_BF16_F32"
# Maps JAX's other names of a precision to the values of `config.precision`.
PRECISION_ALIASES = {
    "highest": "float32",
    "high": "tensorfloat32",
    GPU_BFLOAT16_ALGORITHM: "bfloat16",
}
BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}
MIN_BFLOAT16_COMPUTE_CAPABILITY = 8  # NVIDIA's A100 and later.


def resolve_precision(precision: str = AUTO_PRECISION, device: Any = None) -> str:
    """Returns `precision` with "auto" resolved.

    Args:
        precision: The value of `config.precision`. "auto" is JAX's default matmul precision if the
            user has set it, and otherwise the device's fastest: "bfloat16" or "float32".
        device: The target device. By default, the first local device.
    """
    if precision != AUTO_PRECISION:
        return precision
    if jax_precision := _get_jax_precision():
        return PRECISION_ALIASES.get(jax_precision, jax_precision)
    return "bfloat16" if has_bfloat16(device or jax.local_devices()[0]) else "float32"


def has_bfloat16(device: Any) -> bool:
    """Returns whether `device` has instructions for bfloat16 products."""
    if device.platform == "cpu":
        return bool(BFLOAT16_CPU_FLAGS & _read_cpu_flags())
    major_version = getattr(device, "compute_capability", "").partition(".")[0]
    if not major_version.isdigit():  # Not an NVIDIA GPU, such as a TPU.
        return True
    return int(major_version) >= MIN_BFLOAT16_COMPUTE_CAPABILITY


def use_matmul_precision(
    precision: str, device: Any = None
) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which matrix products are traced in the given precision.

    Args:
        precision: The value of `config.precision`.
        device: The target device. By default, the first local device.
    """
    device = device or jax.local_devices()[0]
    precision = resolve_precision(precision, device)
    if precision == "bfloat16" and device.platform == "gpu" and has_bfloat16(device):
        precision = GPU_BFLOAT16_ALGORITHM
    return jax.default_matmul_precision(precision)


def get_compute_dtype() -> Any:
    """Returns the dtype to which layers cast the operands of a product that is being traced.

    It is float32 on a TPU, which rounds the operands in hardware.
    """
    bfloat16_precision = "bfloat16" if is_cpu_platform() else GPU_BFLOAT16_ALGORITHM
    return jnp.bfloat16 if _get_jax_precision() == bfloat16_precision else jnp.float32


def get_platform() -> str:
    """Returns the platform of the mesh that is being traced, or JAX's default outside a mesh."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()


def is_cpu_platform() -> bool:
    """Returns whether the code that is being traced will run on the CPU."""
    return get_platform() == "cpu"


def _get_jax_precision() -> str | None:
    """Returns JAX's current default matmul precision, or None if it is not set."""
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


@functools.cache
def _read_cpu_flags() -> set[str]:
    """Returns the words of `/proc/cpuinfo`, which include the processor's feature flags."""
    path = Path("/proc/cpuinfo")
    return set(path.read_text().split()) if path.exists() else set()
