"""Presents an NNX model as a Linen module, so that training and storage handle one kind of model.

`nnx.bridge.ToLinen` is not used: it neither sets the mode nor stores plain array attributes, and it
keeps the integer keys of an `nnx.List`, which a weights file cannot hold.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
from flax import nnx, traverse_util

from core_jax.batch import Batch
from core_jax.modeling.modes import Variables, select_mode_values

# Any other `nnx.Variable` is stored in a collection that is named after its class.
COLLECTION_NAMES = {
    nnx.Param: "params",
    nnx.BatchStat: "batch_stats",
    nnx.Intermediate: "intermediates",
}
ARRAY_COLLECTION_NAME = "arrays"  # Holds the attributes that are arrays and not variables.


class NnxAdapter(nn.Module):
    """Builds an NNX module at each call, with this module's variables as its state.

    The call is traced once, so building the module costs nothing at run time. Its RNG streams are
    seeded with the step's key, and are therefore not part of the state.

    Attributes:
        factory: A `functools.partial` of the NNX class with its arguments, except `rngs`.
    """

    factory: Any

    @property
    def nnx_class(self) -> Any:
        """The class of the NNX module."""
        return self.factory.func

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> Any:
        """Returns the outputs for `batch`, under the module's `train()` or `eval()`."""
        if self.is_initializing():
            rngs = nnx.Rngs(self.make_rng("params"))
            module = _construct_module(self.factory, rngs)
            self._store_state(module)
        else:
            rngs = nnx.Rngs(self.make_rng("dropout") if self.has_rng("dropout") else 0)
            module = _restore_module(self.factory, rngs, dict(self.variables))
        if train:
            module.train()
        else:
            module.eval()
        parameters = inspect.signature(type(module).__call__).parameters
        arguments = select_mode_values(parameters, train)
        if "rngs" in parameters:
            arguments["rngs"] = rngs
        outputs = module(batch, **arguments)
        if not self.is_initializing():
            self._store_state(module)
        return outputs

    @nn.nowrap
    def build_module(self, variables: Variables) -> Any:
        """Returns an instance of the NNX class that holds `variables`, in evaluation mode."""
        module = _restore_module(self.factory, nnx.Rngs(0), variables)
        module.eval()
        return module

    @nn.nowrap
    def _store_state(self, module: nnx.Module) -> None:
        """Copies the state of `module` to the collections that are mutable."""
        values = {
            key: leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
            for key, _, leaf in _iterate_state(module)
        }
        for collection, entries in traverse_util.unflatten_dict(values).items():
            if self.is_mutable_collection(collection):
                for name, value in entries.items():
                    self.put_variable(collection, name, value)


def _construct_module(factory: functools.partial[nnx.Module], rngs: nnx.Rngs) -> Any:
    """Returns a newly initialized module. It gets `rngs` if its class has that parameter."""
    if "rngs" in inspect.signature(factory.func.__init__).parameters:  # type: ignore[misc]
        return factory(rngs=rngs)
    return factory()


def _restore_module(
    factory: functools.partial[nnx.Module], rngs: nnx.Rngs, variables: Variables
) -> Any:
    """Returns a module with the RNG streams `rngs`, and with `variables` as its other state."""
    module = _construct_module(factory, rngs)
    values = {
        path: functools.reduce(lambda node, name: node[name], key, variables)
        for key, path, _ in _iterate_state(module)
    }
    nnx.update(module, traverse_util.unflatten_dict(jax.tree.map(jax.numpy.asarray, values)))
    return module


def _iterate_state(module: nnx.Module) -> Iterator[tuple[tuple[str, ...], tuple[Any, ...], Any]]:
    """Yields the Linen key, the NNX path and the leaf of all state except the RNG streams."""
    for path, leaf in nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.RngState))):
        yield (_get_collection_name(leaf), *map(str, path)), path, leaf


def _get_collection_name(leaf: Any) -> str:
    """Returns the name of the Linen collection that holds `leaf`."""
    for variable_type, name in COLLECTION_NAMES.items():
        if isinstance(leaf, variable_type):
            return name
    return type(leaf).__name__ if isinstance(leaf, nnx.Variable) else ARRAY_COLLECTION_NAME
