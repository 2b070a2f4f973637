"""Counts a model's parameters and FLOPs from its trace, without compiling or running it.

XLA's cost analysis is not used. It counts the body of a scan once, and its result depends on the
platform's kernels.
"""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import AbstractDevice, AbstractMesh

from core_jax.batch import Batch
from core_jax.data.collation import collate_batch
from core_jax.data.examples import Examples
from core_jax.data.sampler import build_batch_indices
from core_jax.distributed.initialization import is_primary_host
from core_jax.kernels.bilinear_primitive import get_equation_rule
from core_jax.mesh import AXIS
from core_jax.step import Variables
from core_jax.trainer import Trainer
from core_jax.training.stage_files import record_model_size

logger = logging.getLogger(__name__)

# Under this mesh, the layers trace plain products and convolutions instead of their CPU kernels.
_REFERENCE_MESH = AbstractMesh((), (), abstract_device=AbstractDevice("reference", None, "gpu"))


def record_model_cost(trainer: Trainer, variables: Variables) -> None:
    """Stores the parameter count of `variables`, and the FLOPs of one label, in the trainer's run.

    A model that cannot be traced for a single label gets a warning and no FLOP count.
    """
    flop_count = None
    try:
        flop_count = count_flops(trainer.apply, variables, _get_single_label_batch(trainer.train))
    except Exception as error:  # The model is the user's code, and its run is already trained.
        cause = str(error).partition("\n")[0]
        logger.warning("Warning: the FLOPs of a batch of one label cannot be counted: %s", cause)
    if is_primary_host():
        record_model_size(trainer.workdir, count_parameters(variables), flop_count)


def count_parameters(variables: Variables) -> int:
    """Returns the number of values in the "params" collection of `variables`, frozen or not."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(variables.get("params")))


def count_flops(function: Callable[..., Any], *arguments: Any) -> int:
    """Returns the FLOPs of `function(*arguments)`, by the rules of `iterate_products`.

    The result is the same on every platform. The arguments may be `jax.ShapeDtypeStruct`s.
    """
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    with jax.sharding.use_abstract_mesh(_REFERENCE_MESH):
        closed_jaxpr = jax.make_jaxpr(function, axis_env=[(AXIS, 1)])(*shapes)
    return sum(flop_count for _, flop_count in iterate_products(closed_jaxpr.jaxpr))


def iterate_products(jaxpr: Any) -> Iterator[tuple[Any, int]]:
    """Yields each matrix product and convolution that `jaxpr`'s outputs need, with its FLOPs.

    A multiply-add is two FLOPs. A scan's body counts once per iteration, a conditional counts as
    its costliest branch, and the body of a `while_loop` counts once.
    """
    live_jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return _iterate_nested_products(live_jaxpr)


def _iterate_nested_products(jaxpr: Any) -> Iterator[tuple[Any, int]]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation, 2 * equation.outvars[0].aval.size * _get_contracted_size(equation)
        iteration_count = equation.params.get("length", 1)
        for nested_jaxpr in _list_nested_jaxprs(equation):
            for product, flop_count in _iterate_nested_products(nested_jaxpr):
                yield product, iteration_count * flop_count


def _list_nested_jaxprs(equation: Any) -> list[Any]:
    """Returns the jaxprs that `equation` evaluates."""
    if equation.primitive.name == "bilinear":
        trace_rule = jax.make_jaxpr(get_equation_rule(equation.params))
        return [trace_rule(*(operand.aval for operand in equation.invars))]
    if equation.primitive.name == "cond":
        branches = equation.params["branches"]
        flop_counts = [sum(count for _, count in _iterate_nested_products(x)) for x in branches]
        return [branches[np.argmax(flop_counts)]]
    return [value for value in equation.params.values() if hasattr(value, "eqns")]


def _get_contracted_size(equation: Any) -> int:
    """Returns the multiplications for each output element of a product or convolution."""
    dimension_numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        (contracted_axes, _), _ = dimension_numbers
        return math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
    kernel = equation.invars[1].aval
    return kernel.size // kernel.shape[dimension_numbers.rhs_spec[0]]


def _get_single_label_batch(examples: Examples) -> Batch:
    """Returns the shapes of a batch of the first label of `examples`, and its video."""
    shard_count = examples.clip_loader.devices.shard_count
    batch_indices = build_batch_indices(np.arange(1), examples.video_indices, 1, shard_count)
    chunk = next(examples.iterate_step_chunks(batch_indices, max_steps=1))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), chunk[:2])
    indices, device_dataset = shapes
    return jax.eval_shape(collate_batch, device_dataset, indices)
