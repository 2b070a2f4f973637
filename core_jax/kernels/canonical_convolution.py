"""Keeps `jax.lax.conv_general_dilated`, and so Flax's `nn.Conv`, fast inside a loop on the CPU.

XLA's CPU kernel needs the axes of a convolution in the order NHWC and HWIO. XLA transposes other
convolutions, such as every gradient's, only outside loops and branches. Inside one it falls back to
scalar code, which makes a step about 40 times as slow. This module adds the transposes itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from jaxtyping import Array

from core_jax.kernels.precision import is_cpu_platform

_CONVOLUTION = jax.lax.conv_general_dilated_p


def canonicalize_convolutions(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` with its convolutions in the CPU kernel's form, when traced for the CPU.

    The result can be jitted, but not differentiated or vmapped.
    """

    @functools.wraps(function)
    def run_canonicalized(*arguments: Any) -> Any:
        if not is_cpu_platform():
            return function(*arguments)
        jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = jaxpr_as_fun(_replace_convolutions(jaxpr))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(output_shapes), outputs)

    return run_canonicalized


def _replace_convolutions(value: Any) -> Any:
    """Returns a jaxpr, or any parameter of an equation, with `_primitive` for each convolution.

    A value with no convolution is returned itself, since JAX lowers a repeated jaxpr only once.
    """
    if not _has_convolution(value):
        return value
    if isinstance(value, tuple):
        return tuple(map(_replace_convolutions, value))
    if not isinstance(value, Jaxpr):
        return value.map_jaxpr(_replace_convolutions)
    equations = []
    for equation in value.eqns:
        params = {name: _replace_convolutions(x) for name, x in equation.params.items()}
        primitive = _primitive if equation.primitive is _CONVOLUTION else equation.primitive
        equations.append(equation.replace(primitive=primitive, params=params))
    return value.replace(eqns=equations)


def _has_convolution(value: Any) -> bool:
    """Returns whether `value` is a jaxpr, or a tuple of them, with a convolution at any depth."""
    if isinstance(value, tuple):
        return any(map(_has_convolution, value))
    return any(
        equation.primitive is _CONVOLUTION or _has_convolution(tuple(equation.params.values()))
        for equation in getattr(value, "eqns", ())
    )


def _convolve_canonically(
    x: Array, kernel: Array, *, dimension_numbers: jax.lax.ConvDimensionNumbers, **params: Any
) -> Array:
    """Evaluates a convolution equation, with its operands transposed to NHWC and HWIO."""
    input_batch, input_feature, *input_spatial = dimension_numbers.lhs_spec
    kernel_output, kernel_input, *kernel_spatial = dimension_numbers.rhs_spec
    output_batch, output_feature, *output_spatial = dimension_numbers.out_spec
    last_axis = x.ndim - 1
    data_spec = (0, last_axis, *range(1, last_axis))
    kernel_spec = (last_axis, last_axis - 1, *range(last_axis - 1))
    output = _CONVOLUTION.bind(
        jnp.transpose(x, (input_batch, *input_spatial, input_feature)),
        jnp.transpose(kernel, (*kernel_spatial, kernel_input, kernel_output)),
        dimension_numbers=jax.lax.ConvDimensionNumbers(data_spec, kernel_spec, data_spec),
        **params,
    )
    return jnp.moveaxis(output, range(x.ndim), (output_batch, *output_spatial, output_feature))


_primitive = Primitive("canonical_convolution")
_primitive.def_effectful_abstract_eval(_CONVOLUTION.abstract_eval)
mlir.register_lowering(_primitive, mlir.lower_fun(_convolve_canonically, multiple_results=False))
