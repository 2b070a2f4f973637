"""Merges pretrained variables into those of a newly initialized model, by path and shape."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from core_jax.step import Variables


class MergedVariables(NamedTuple):
    """The result of `merge_variables`. A path is joined by `/`, as in `params/head/kernel`.

    Attributes:
        variables: The model's variables, as NumPy arrays.
        loaded: The paths of the arrays that have the pretrained values.
        extended: Those that have the pretrained values, and initial ones for new words or answers.
        initialized: Those that have only initial values.
        unused: The paths of the pretrained arrays that were not loaded.
        loaded_fraction: The fraction of the model's scalar values that are pretrained.
    """

    variables: Variables
    loaded: list[str]
    extended: list[str]
    initialized: list[str]
    unused: list[str]
    loaded_fraction: float


def merge_variables(
    pretrained: Variables, initial: Variables, size_changes: Collection[tuple[int, int]] = ()
) -> MergedVariables:
    """Returns `initial` with the values of each array of `pretrained` that fits.

    An array fits if it has the same path, and each axis has the same size or has grown as in
    `size_changes`. Its values then fill the start of each axis. The kernel of `Dense(2 * answers)`
    does not fit after `answers` has grown, because its layout is unknown.

    Args:
        pretrained: The variables of a trained model.
        initial: Newly initialized variables, which give the result its structure and dtypes.
        size_changes: The (previous, new) size of the vocabulary and of the answer set.
    """
    sources = {_format_path(path): array for path, array in jax.tree.leaves_with_path(pretrained)}
    loaded: list[str] = []
    extended: list[str] = []
    initialized: list[str] = []

    def merge_array(key_path: Any, initial_array: Any) -> np.ndarray:
        path = _format_path(key_path)
        array = np.array(initial_array)
        if path in sources and _can_load(np.shape(sources[path]), array.shape, size_changes):
            source_shape = np.shape(sources[path])
            array[tuple(map(slice, source_shape))] = sources[path]
            (loaded if source_shape == array.shape else extended).append(path)
        else:
            initialized.append(path)
        return array

    variables = jax.tree.map_with_path(merge_array, initial)
    unused = sorted(sources.keys() - {*loaded, *extended})
    loaded_size = sum(np.size(sources[path]) for path in (*loaded, *extended))
    total_size = sum(array.size for array in jax.tree.leaves(variables))
    loaded_fraction = loaded_size / max(total_size, 1)
    return MergedVariables(variables, loaded, extended, initialized, unused, loaded_fraction)


def _can_load(
    source_shape: tuple[int, ...], shape: tuple[int, ...], size_changes: Collection[tuple[int, int]]
) -> bool:
    return len(source_shape) == len(shape) and all(
        previous_size == size or (previous_size < size and (previous_size, size) in size_changes)
        for previous_size, size in zip(source_shape, shape)
    )


def _format_path(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator="/")
