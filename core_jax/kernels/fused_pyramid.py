"""Runs the levels of a feature pyramid, each with its own weights, as one sequence.

On an accelerator, launching a small level's kernels takes longer than running them. The levels are
therefore concatenated in time and their weights are stacked. `BatchNorm` and `Conv` support this
through their field `level_lengths`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from core_jax.kernels.precision import is_cpu_platform

LevelLengths = tuple[int, ...]  # The length of each concatenated level. Empty for one sequence.


def apply_per_level(
    make_module: Callable[..., nn.Module],
    name: str,
    levels: Sequence[Float[Array, "rows _ width"]],
    *arguments: Any,
) -> Float[Array, "rows steps outputs"]:
    """Applies a separate module to each level, and concatenates the results in time.

    The variables have the same layout on every platform, whether or not the levels are fused.

    Args:
        make_module: A module class with a field `lengths`, which it must pass to its layers as
            `level_lengths`.
        name: The modules are named `name` followed by the index of the level.
        levels: The input of each module.
        *arguments: Further arguments for every module.
    """
    modules = [make_module(name=f"{name}{index}") for index in range(len(levels))]
    if is_cpu_platform() or modules[0].is_initializing():
        level_outputs = [module(level, *arguments) for module, level in zip(modules, levels)]
        return jnp.concatenate(level_outputs, axis=1)

    level_variables = [module.variables for module in modules]
    stacked_variables = jax.tree.map(lambda *arrays: jnp.stack(arrays), *level_variables)
    fused_module = make_module(lengths=tuple(level.shape[1] for level in levels), parent=None)
    mutable = ["stats"] if modules[0].is_mutable_collection("stats") else []
    outputs, updates = fused_module.apply(
        stacked_variables, jnp.concatenate(levels, axis=1), *arguments, mutable=mutable
    )
    for index, module in enumerate(modules):
        level_stats = jax.tree.map(operator.itemgetter(index), updates.get("stats", {}))
        for layer_name, stats in level_stats.items():
            module.put_variable("stats", layer_name, stats)
    return outputs


def get_stacked_shape(lengths: LevelLengths, *shape: int) -> tuple[int, ...]:
    """Returns a variable's `shape`, with a leading axis for the levels if `lengths` has any."""
    return (len(lengths), *shape) if lengths else shape


def compute_level_sums(
    x: Float[Array, "rows steps width"], lengths: LevelLengths
) -> Float[Array, "... width"]:
    """Returns the sum of `x` over rows and steps, separately for each level of `lengths`."""
    if not lengths:
        return x.sum((0, 1))
    return (_build_level_mask(lengths)[..., None] * x.sum(0)[:, None]).sum(0)


def broadcast_levels_to_steps(
    x: Float[Array, "levels ..."], lengths: LevelLengths
) -> Float[Array, "steps ..."]:
    """Repeats each level's entry of `x` for all its steps, or returns `x` if `lengths` is empty.

    It multiplies by a mask, since the gradient of a gather would need atomic additions.
    """
    if not lengths:
        return x
    repeated = (_build_level_mask(lengths)[..., None] * x.reshape(len(x), -1)).sum(1)
    return repeated.reshape(-1, *x.shape[1:])


def _build_level_mask(lengths: LevelLengths) -> Bool[np.ndarray, "steps levels"]:
    """Returns the one-hot level of each step."""
    return np.eye(len(lengths), dtype=bool).repeat(lengths, axis=0)
