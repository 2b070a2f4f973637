"""Loads PyTorch checkpoints as the parameters of the Flax towers, and compiles a tower with them.

It reads safetensors files and the msgpack files of transformers 4's Flax models, but never pickles.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.errors import FlaxError
from flax.serialization import msgpack_restore
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from core_jax.errors import UserError
from core_jax.io.files import report_corruption
from core_jax.kernels.precision import AUTO_PRECISION, resolve_precision, use_matmul_precision

TowerParams = dict[str, Any]
# Each tensor's PyTorch name, with a function that reads it, so that unused tensors are not read.
LazyTensors = Iterator[tuple[str, Callable[[], np.ndarray]]]


def read_tower_params(
    paths: Iterable[Path], name_map: Mapping[str, str], precision: str = AUTO_PRECISION
) -> TowerParams:
    """Returns a checkpoint's tensors as nested Flax parameters.

    Args:
        paths: The checkpoint's files.
        name_map: Maps a regular expression for the start of a tensor's name to its replacement.
            Tensors that match no expression are skipped.
        precision: Determines the dtype of the linear layers' kernels, by `get_kernel_dtype`. All
            other parameters are float32.

    Raises:
        UserError: If a file is corrupt, or is not a safetensors or msgpack file.
    """
    kernel_dtype = get_kernel_dtype(precision)
    flat_params = {}
    for path in paths:
        iterate_tensors = _iterate_msgpack if path.suffix == ".msgpack" else _iterate_safetensors
        for tensor_name, read_tensor in iterate_tensors(path):
            mapped_name = _map_tensor_name(tensor_name, name_map)
            if mapped_name:
                param_path, param = _convert_tensor(mapped_name, read_tensor(), kernel_dtype)
                flat_params[param_path] = param
    return unflatten_dict(flat_params)


def get_kernel_dtype(precision: str, device: Any = None) -> str:
    """Returns "bfloat16" if `precision` resolves to that on `device`, and otherwise "float32"."""
    return "bfloat16" if resolve_precision(precision, device) == "bfloat16" else "float32"


def apply_tower(
    tower: nn.Module, variables: TowerParams, *inputs: jax.Array, device: Any = None
) -> Any:
    """Applies `tower` with matrix products in the precision of its kernels.

    Args:
        tower: The module.
        variables: Its variables.
        *inputs: Its inputs.
        device: The device for which the precision is resolved, by default the first one.
    """
    has_bfloat16 = any(leaf.dtype == "bfloat16" for leaf in jax.tree.leaves(variables))
    with use_matmul_precision("bfloat16" if has_bfloat16 else "float32", device):
        return tower.apply(variables, *inputs)


def make_jitted_apply(
    tower: nn.Module, params: TowerParams, model_name: str | Path
) -> Callable[..., jax.Array]:
    """Returns `tower` with `params` as a compiled function of its inputs.

    If `params` do not fit `tower`, that function raises a `UserError` that names `model_name`.
    """
    jitted_apply = jax.jit(functools.partial(apply_tower, tower))

    def apply_with_params(*inputs: np.ndarray | jax.Array) -> jax.Array:
        try:
            return jitted_apply({"params": params}, *inputs)
        except FlaxError as error:
            raise UserError(
                f"the weights of {model_name} do not fit {type(tower).__name__}: {error}"
            ) from error

    return apply_with_params


def _iterate_safetensors(path: Path) -> LazyTensors:
    """Yields the tensors of a safetensors file."""
    try:
        with safe_open(path, framework="numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                yield name, functools.partial(tensors.get_tensor, name)
    except SafetensorError as error:
        raise UserError(
            f"{path} is not a safetensors file ({error}); pickled weights are never loaded"
        ) from error


def _iterate_msgpack(path: Path) -> LazyTensors:
    """Yields the tensors of a transformers Flax checkpoint, with PyTorch's names and layouts."""
    with report_corruption(path, "Download it again"):
        tensors = flatten_dict(msgpack_restore(path.read_bytes()), sep=".")
    for flax_name, tensor in tensors.items():
        if flax_name.endswith(".kernel"):
            tensor = tensor.transpose(-1, -2, *range(tensor.ndim - 2))
        pytorch_name = re.sub(r"\.(kernel|scale|embedding)$", ".weight", flax_name)
        yield pytorch_name, functools.partial(np.asarray, tensor)


def _map_tensor_name(name: str, name_map: Mapping[str, str]) -> str | None:
    """Returns `name` with its prefix replaced by the first match in `name_map`, or None."""
    # `MultiheadAttention` stores this layer as `in_proj_weight` and `in_proj_bias`.
    name = name.replace("in_proj_", "in_proj.")
    for pattern, replacement in name_map.items():
        if match := re.match(rf"(?:{pattern})(?=\.|$)", name):
            return match.expand(replacement) + name[match.end() :]
    return None


def _convert_tensor(
    name: str, tensor: np.ndarray, kernel_dtype: str
) -> tuple[tuple[str, ...], jax.Array]:
    """Returns the path and the value of the Flax parameter for a PyTorch tensor.

    PyTorch's `weight` may be a normalization scale, an embedding table, a convolution kernel or a
    linear kernel. Older BERT checkpoints call a scale `gamma` and its bias `beta`.
    """
    *module_path, param_name = name.split(".")
    if param_name == "beta":
        param_name = "bias"
    elif param_name in ("weight", "gamma"):
        if tensor.ndim == 1:
            param_name = "scale"
        elif module_path[-1].endswith("embed"):
            param_name = "embedding"
        elif module_path[-1].startswith("conv"):
            param_name = "kernel"
            # From [outputs, inputs, *window] to [*window, inputs, outputs].
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        else:
            return (*module_path, "kernel"), _convert_linear_kernel(tensor, kernel_dtype)
    return (*module_path, param_name), jax.device_put(tensor.astype(np.float32, copy=False))


@functools.partial(jax.jit, static_argnames="dtype")
def _convert_linear_kernel(weight: jax.Array, dtype: str) -> jax.Array:
    """Returns `weight`, of shape `[outputs, ...]`, as an `[inputs, outputs]` matrix of `dtype`."""
    return weight.reshape(len(weight), -1).T.astype(dtype)
