"""Selects the precisions in which the PyTorch baselines are timed."""

import functools

import torch

from benchmarks.common.timing import time_interleaved

# A precision is skipped if its matrix product takes this many times as long as float32's.
MAX_SLOWDOWN = 2


@functools.cache
def select_torch_precisions(device: str) -> tuple[str, ...]:
    """Returns "float32", and also "bfloat16" unless `device` ("cpu" or "cuda") emulates it.

    Emulated bfloat16 takes minutes for one step, so it is detected by timing one matrix product.
    """
    precisions = ("float32", "bfloat16")
    if device == "cuda":
        return precisions
    products = {}
    for precision in precisions:
        matrix = torch.ones(512, 512, dtype=getattr(torch, precision))
        products[precision] = functools.partial(torch.mm, matrix, matrix)
    timings = time_interleaved(products, round_count=3)
    max_seconds = MAX_SLOWDOWN * timings["float32"].seconds
    return tuple(name for name in precisions if timings[name].seconds < max_seconds)
