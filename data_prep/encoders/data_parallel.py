"""Runs a frozen tower on all of this process's devices, with a batch size that suits them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from core_jax.mesh import Devices
from data_prep.encoders.weights import TowerParams, make_jitted_apply

# A batch of the CPU's size needs up to 0.3 GiB of scratch memory. An accelerator gets one such
# batch for each `DEVICE_BYTES_PER_BATCH` of its memory, up to `MAX_BATCHES_PER_DEVICE`.
DEVICE_BYTES_PER_BATCH = 2**31
MAX_BATCHES_PER_DEVICE = 16


def compute_batch_multiplier() -> int:
    """Returns the batch size of all local devices together, as a multiple of the CPU's.

    Each accelerator's part of the multiple is a power of two.
    """
    devices = jax.local_devices()
    memory_stats = devices[0].memory_stats()
    if not memory_stats:  # A CPU reports none.
        return 1
    batch_count = memory_stats["bytes_limit"] // DEVICE_BYTES_PER_BATCH
    batch_count = min(max(batch_count, 1), MAX_BATCHES_PER_DEVICE)
    batches_per_device = 2 ** (batch_count.bit_length() - 1)
    return len(devices) * batches_per_device


def make_data_parallel_apply(
    tower: nn.Module,
    params: TowerParams,
    model_name: str | Path,
    preprocess: Callable[[jax.Array], jax.Array] | None = None,
) -> Callable[..., Any]:
    """Returns `tower` as a compiled function of its inputs that shards them over the devices.

    A batch whose size is not a multiple of the number of devices runs on one device.

    Args:
        tower: The module to apply.
        params: Its parameters. They are replicated when the first batch is sharded.
        model_name: The origin of `params`, for error messages.
        preprocess: Applied to the first input on the devices, so that frames are transferred as
            uint8.
    """
    devices = Devices(available_devices=jax.local_devices())
    apply_on_one_device = make_jitted_apply(tower, params, model_name)
    jitted_preprocess = jax.jit(preprocess) if preprocess else None

    @functools.cache
    def get_sharded_apply() -> Callable[..., Any]:
        return make_jitted_apply(tower, devices.replicate_arrays(params), model_name)

    def apply_batch(*inputs: np.ndarray) -> Any:
        is_sharded = devices.device_count > 1 and len(inputs[0]) % devices.device_count == 0
        sharding = devices.batch_sharding if is_sharded else None
        first_input, *other_inputs = jax.device_put(inputs, sharding)
        if jitted_preprocess:
            first_input = jitted_preprocess(first_input)
        apply_function = get_sharded_apply() if is_sharded else apply_on_one_device
        return apply_function(first_input, *other_inputs)

    return apply_batch
