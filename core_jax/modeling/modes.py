"""Initializes and applies a Linen module, in training or in evaluation mode.

A model selects its mode with a parameter of `__call__`, or a field, that is named as in
`TRAINING_MODE_VALUES`. It may use any variable collection and any RNG stream.
"""

import dataclasses
import inspect
import re
import zlib
from collections.abc import Container, Sequence
from typing import Any

import flax.linen as nn
import jax
from flax.core import DenyList
from flax.errors import InvalidRngError
from jaxtyping import Array

from core_jax.batch import Batch
from core_jax.modeling.contract import MODEL_CONTRACT, report_contract_errors

# Flax variables by collection: "params", and any others, such as "batch_stats".
Variables = dict[str, Any]
# These collections are for inspection, so training neither fills nor stores them.
INSPECTION_COLLECTIONS = ("intermediates", "perturbations")

# The conventional names of the mode, each with its value in training.
TRAINING_MODE_VALUES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
}


def select_mode_values(names: Container[str], training: bool) -> dict[str, Any]:
    """Returns the value of each mode name among `names`, for training or for evaluation."""
    return {
        name: value == training for name, value in TRAINING_MODE_VALUES.items() if name in names
    }


def get_mode_fields(model_class: Any, training: bool) -> dict[str, Any]:
    """Returns the value of each mode field of `model_class`, for training or for evaluation.

    A name that is also a parameter of `__call__` is omitted, as `nn.merge_param` allows only one.
    """
    field_names = {field.name for field in dataclasses.fields(model_class)}
    parameters = inspect.signature(model_class.__call__).parameters
    return select_mode_values(field_names - parameters.keys(), training)


def set_mode(model: nn.Module, training: bool) -> tuple[nn.Module, dict[str, Any]]:
    """Returns `model` with its mode fields set for `training`, and the mode's call arguments."""
    fields = get_mode_fields(type(model), training)
    parameters = inspect.signature(type(model).__call__).parameters
    return model.clone(**fields), select_mode_values(parameters, training)


def get_model_class(model: nn.Module) -> type:
    """Returns the class of `model`, or the NNX class if `model` is an `NnxAdapter`."""
    return getattr(model, "nnx_class", type(model))


def initialize_model(model: nn.Module, key: Array, batch: Batch) -> Variables:
    """Returns the initial variables of `model`, without the values that it sows.

    The model runs on `batch` in training mode, in which any training-only parameters exist.
    """
    description = f"{get_model_class(model).__name__}, in training"
    with report_contract_errors(description, MODEL_CONTRACT):
        model, mode_arguments = set_mode(model, training=True)
        variables = nn.meta.unbox(model.init(key, batch, **mode_arguments))
    return {"params": {}} | {
        name: collection
        for name, collection in variables.items()
        if name == "params" or not _is_sown(name, collection)
    }


def apply_model(
    model: nn.Module,
    weights: Variables,
    batch: Batch,
    *,
    training: bool = False,
    key: Array | None = None,
    **options: Any,
) -> Any:
    """Returns `model.apply(weights, batch, **options)`, with the mode and the RNG streams set.

    Args:
        model: The module.
        weights: Its variables.
        batch: Its input.
        training: Whether to apply it in training mode.
        key: The key of the stream "dropout", from which any other stream is derived. Without it,
            there is no "dropout" stream, and the others have fixed keys.
        **options: Arguments of Flax's `apply`, such as `mutable`.

    Raises:
        UserError: If the model raises an exception.
    """
    rngs = {} if key is None else {"dropout": key}
    rngs |= options.pop("rngs", {})
    mode_name = "training" if training else "evaluation"
    description = f"{get_model_class(model).__name__}, in {mode_name}"
    with report_contract_errors(description, MODEL_CONTRACT):
        model, mode_arguments = set_mode(model, training)
        # Flax has no list of a module's streams, so each is added when the module asks for it.
        while True:
            try:
                return model.apply(weights, batch, rngs=rngs, **mode_arguments, **options)
            except InvalidRngError as error:
                match = re.search(r'needs PRNG for "(.+?)"', str(error))
                if not match or match[1] in (*rngs, "dropout"):
                    raise
                root_key = jax.random.PRNGKey(0) if key is None else key
                rngs[match[1]] = jax.random.fold_in(root_key, zlib.crc32(match[1].encode()))


def apply_in_training(
    model: nn.Module, variables: Variables, batch: Batch, key: Array
) -> tuple[Any, Variables]:
    """Returns the outputs of `model` in training mode, and the collections that it may update.

    If each collection of `variables` is a tuple, its entries belong to separate networks. The
    outputs and each returned collection are then tuples too.
    """
    if not isinstance(variables["params"], tuple):
        mutable = DenyList(("params", *INSPECTION_COLLECTIONS))
        return apply_model(model, variables, batch, training=True, key=key, mutable=mutable)
    results = [
        apply_in_training(model, select_network(variables, index), batch, network_key)
        for index, network_key in enumerate(jax.random.split(key, len(variables["params"])))
    ]
    outputs, collections = zip(*results)
    return outputs, combine_networks(collections)


def combine_networks(networks: Sequence[Variables]) -> Variables:
    """Returns variables in which each collection is a tuple, with an entry for each network."""
    return {name: tuple(network[name] for network in networks) for name in networks[0]}


def select_network(variables: Variables, index: int) -> Variables:
    """Returns the variables of network `index` from a result of `combine_networks`."""
    return {name: collections[index] for name, collections in variables.items()}


def _is_sown(name: str, collection: Any) -> bool:
    """Returns whether a collection holds the results of one call, which `sow` appends to tuples."""
    if name in ("losses", *INSPECTION_COLLECTIONS):
        return True
    leaves = jax.tree.leaves(collection, is_leaf=lambda node: type(node) is tuple)
    return all(type(leaf) is tuple for leaf in leaves)
