"""A JAX primitive for a bilinear function z = f(x, y) with hand-written gradients.

`jax.custom_vjp` would rule out forward-mode differentiation. The two gradients of a bilinear
function are bilinear too, and each of the three functions has the other two as its transposes. One
primitive that can evaluate any of them therefore has derivatives of every order, in both modes.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

BilinearFunction = Callable[[Array, Array], Array]


class BilinearRules(NamedTuple):
    """The three functions of a bilinear map. Each takes its two operands in the order x, y, z.

    Attributes:
        x: Returns the cotangent of x, from y and the cotangent of z.
        y: Returns the cotangent of y, from x and the cotangent of z.
        z: Returns f(x, y).
    """

    x: BilinearFunction
    y: BilinearFunction
    z: BilinearFunction


def apply_bilinear(
    rules: BilinearRules, first: Array, second: Array, output_name: str = "z"
) -> Array:
    """Evaluates the rule `output_name` of `rules` on `first` and `second`, differentiably."""
    output_index = BilinearRules._fields.index(output_name)
    return _primitive.bind(first, second, rules=rules, output_index=output_index)


def get_equation_rule(params: Mapping[str, Any]) -> BilinearFunction:
    """Returns the function that a "bilinear" equation with these `params` evaluates in a jaxpr."""
    return params["rules"][params["output_index"]]


def _evaluate_rule(
    first: Array, second: Array, *, rules: BilinearRules, output_index: int
) -> Array:
    """Implements the primitive."""
    return rules[output_index](first, second)


def _infer_output_type(*operands: Any, rules: BilinearRules, output_index: int) -> Any:
    """Returns the abstract value of the primitive's result."""
    return jax.make_jaxpr(rules[output_index])(*operands).out_avals[0]


def _transpose_primitive(
    cotangent: Any, first: Any, second: Any, *, rules: BilinearRules, output_index: int
) -> list[Any]:
    """Returns the cotangent of the linear operand, by binding that operand's rule."""
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    arrays = _insert_item([first, second], output_index, cotangent)  # In the order x, y, z.
    [linear_index] = (index for index, x in enumerate(arrays) if ad.is_undefined_primal(x))
    operands = _remove_item(arrays, linear_index)
    gradient = _primitive.bind(*operands, rules=rules, output_index=linear_index)
    gradient = gradient.astype(arrays[linear_index].aval.dtype)
    return [gradient if ad.is_undefined_primal(x) else None for x in (first, second)]


def _batch_primitive(
    operands: Any, batch_axes: Any, *, rules: BilinearRules, output_index: int
) -> tuple[Array, int]:
    """Binds the primitive with vmapped rules. An unbatched operand's cotangent is summed."""
    operands = [
        x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, batch_axes)
    ]
    operand_axes = [None if axis is None else 0 for axis in batch_axes]
    axes = _insert_item(operand_axes, output_index, 0)  # In the order x, y, z.

    def apply_batched_rule(index: int, first: Array, second: Array) -> Array:
        result = jax.vmap(rules[index], tuple(_remove_item(axes, index)))(first, second)
        return result.sum(axis=0) if axes[index] is None else result

    batched = BilinearRules(*(functools.partial(apply_batched_rule, index) for index in range(3)))
    return _primitive.bind(*operands, rules=batched, output_index=output_index), 0


def _insert_item(items: list[Any], index: int, item: Any) -> list[Any]:
    """Returns a copy of `items` with `item` inserted at `index`."""
    return [*items[:index], item, *items[index:]]


def _remove_item(items: list[Any], index: int) -> list[Any]:
    """Returns a copy of `items` without the entry at `index`."""
    return items[:index] + items[index + 1 :]


_primitive = Primitive("bilinear")
_primitive.def_impl(_evaluate_rule)
_primitive.def_abstract_eval(_infer_output_type)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate_rule, multiple_results=False))
ad.defjvp(
    _primitive,
    lambda tangent, _, second, **params: _primitive.bind(tangent, second, **params),
    lambda tangent, first, _, **params: _primitive.bind(first, tangent, **params),
)
ad.primitive_transposes[_primitive] = _transpose_primitive
batching.primitive_batchers[_primitive] = _batch_primitive
