"""The LSTM of the paper's four models, with only the recurrence inside its loop.

    i, f, g, o = split(W x_t + b + U r(h_{t-1}))
    c_t = sigmoid(f + 1) ⊙ c_{t-1} + sigmoid(i) ⊙ tanh(g)
    h_t = sigmoid(o) ⊙ tanh(c_t)

r is the identity, except in E-SA, where it appends the attention context. For speed, the caller
computes W x_t + b for all steps in one matrix product before the loop. A custom JVP likewise makes
the gradient of U one matrix product after the backward loop. All sequences are time-major.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from core_jax.kernels.precision import is_cpu_platform
from core_jax.products import Dense, make_loop_matmuls, matmul

# An accelerator launches a kernel to slice or store each array in each iteration of a loop, so the
# loop is unrolled there.
ACCELERATOR_UNROLL_STEPS = 8


class LstmCarry(NamedTuple):
    """The state of an LSTM.

    Attributes:
        hidden: The output h.
        cell: The cell state c.
    """

    hidden: Float[Array, "rows width"]
    cell: Float[Array, "rows width"]


# The function r of the module docstring. It takes h_{t-1} and the LSTM's `context` argument.
RecurrentInputFunction = Callable[[Array, Any], Array]


def _get_hidden_state(hidden: Array, context: None) -> Array:
    """Returns `hidden`, which is the recurrent input of a plain LSTM."""
    return hidden


class LSTM(nn.Module):
    """The recurrence of an LSTM, without its input projection.

    Attributes:
        width: The size of the hidden state.
        compute_recurrent_input: The function r, whose result the recurrent kernel U multiplies.
    """

    width: int
    compute_recurrent_input: RecurrentInputFunction = _get_hidden_state

    @nn.compact
    def __call__(
        self,
        gate_inputs: Float[Array, "steps rows 4*width"],
        valid_mask: Bool[Array, "steps rows"],
        carry: LstmCarry | None = None,
        context: Any = None,
    ) -> tuple[LstmCarry, Float[Array, "steps rows width"]]:
        """Returns the final state and the output of every step.

        Args:
            gate_inputs: The projected inputs W x_t + b.
            valid_mask: False for padding, at which a row's state does not change.
            carry: The initial state, by default zeros.
            context: A pytree of arrays that is passed to `compute_recurrent_input`.
        """
        zeros = jnp.zeros((gate_inputs.shape[1], self.width))
        if carry is None:
            carry = LstmCarry(zeros, zeros)
        recurrent_width = jax.eval_shape(self.compute_recurrent_input, zeros, context).shape[-1]
        kernel_shape = (recurrent_width, 4 * self.width)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), kernel_shape)
        return _run_recurrence(
            self.compute_recurrent_input, kernel, gate_inputs, valid_mask, carry, context
        )


class LstmEncoder(nn.Module):
    """A one-layer LSTM with its input projection.

    Attributes:
        width: The size of the hidden state.
    """

    width: int

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "steps rows features"], valid_mask: Bool[Array, "steps rows"]
    ) -> tuple[LstmCarry, Float[Array, "steps rows width"]]:
        """Returns the final state and all outputs for `inputs`. `valid_mask` excludes padding."""
        gate_inputs = Dense(4 * self.width, name="input")(inputs)
        return LSTM(self.width, name="lstm")(gate_inputs, valid_mask)


def apply_lstm_cell(
    carry: LstmCarry, gates: Float[Array, "rows 4*width"], valid_mask: Bool[Array, " rows"]
) -> LstmCarry:
    """Returns the state after one step.

    Args:
        carry: The state before the step.
        gates: The pre-activations i, f, g and o, concatenated.
        valid_mask: False for the rows that are padding, whose state does not change.
    """
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=-1)
    cell = nn.sigmoid(forget_gate + 1) * carry.cell + nn.sigmoid(input_gate) * jnp.tanh(candidate)
    hidden = nn.sigmoid(output_gate) * jnp.tanh(cell)
    return LstmCarry(
        hidden=jnp.where(valid_mask[:, None], hidden, carry.hidden),
        cell=jnp.where(valid_mask[:, None], cell, carry.cell),
    )


def _scan_steps(apply_step: Callable[..., Any], initial_carry: Any, inputs: Any) -> Any:
    """Runs `jax.lax.scan`, unrolled on an accelerator."""
    unroll = 1 if is_cpu_platform() else ACCELERATOR_UNROLL_STEPS
    return jax.lax.scan(apply_step, initial_carry, inputs, unroll=unroll)


def _run_forward_pass(
    compute_recurrent_input: RecurrentInputFunction,
    kernel: Array,
    gate_inputs: Array,
    valid_mask: Array,
    initial_carry: LstmCarry,
    context: Any,
) -> tuple[tuple[LstmCarry, Array], Any]:
    """Returns (final state, outputs), and the residuals of each step that the JVP requires."""
    multiply_by_kernel, _ = make_loop_matmuls(kernel, valid_mask.shape[1])

    def apply_step(carry: LstmCarry, inputs: tuple[Array, Array]) -> tuple[LstmCarry, Any]:
        step_gate_inputs, step_mask = inputs
        recurrent_input = compute_recurrent_input(carry.hidden, context)
        gates = step_gate_inputs + multiply_by_kernel(recurrent_input)
        next_carry = apply_lstm_cell(carry, gates, step_mask)
        return next_carry, (next_carry.hidden, (carry, gates, recurrent_input))

    final_carry, (outputs, residuals) = _scan_steps(
        apply_step, initial_carry, (gate_inputs, valid_mask)
    )
    return (final_carry, outputs), residuals


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_recurrence(
    compute_recurrent_input: RecurrentInputFunction, *primals: Any
) -> tuple[LstmCarry, Array]:
    """Returns the final state and the outputs. The arguments are those of `_run_forward_pass`."""
    result, _ = _run_forward_pass(compute_recurrent_input, *primals)
    return result


@_run_recurrence.defjvp
def _compute_recurrence_jvp(
    compute_recurrent_input: RecurrentInputFunction, primals: Any, tangents: Any
) -> Any:
    """Returns the result of `_run_recurrence` and its tangent.

    The kernel's tangent dU changes the gates by dU r(h_{t-1}), exactly as a tangent of the gate
    inputs would. It is therefore added to that tangent for all steps at once, outside the loop.
    """
    kernel, _, valid_mask, _, context = primals
    d_kernel, d_gate_inputs, _, d_initial_carry, d_context = tangents
    result, residuals = _run_forward_pass(compute_recurrent_input, *primals)
    carries, all_gates, recurrent_inputs = residuals
    _, multiply_by_kernel = make_loop_matmuls(kernel, valid_mask.shape[1])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def apply_tangent_step(d_carry: LstmCarry, inputs: Any) -> tuple[LstmCarry, Array]:
        d_step_inputs, carry, gates, step_mask = inputs
        _, d_recurrent_input = jax.jvp(
            compute_recurrent_input, (carry.hidden, context), (d_carry.hidden, d_context)
        )
        d_gates = d_step_inputs + multiply_by_kernel(d_recurrent_input)
        apply_cell = functools.partial(apply_lstm_cell, valid_mask=step_mask)
        _, d_next_carry = jax.jvp(apply_cell, (carry, gates), (d_carry, d_gates))
        return d_next_carry, d_next_carry.hidden

    d_inputs = d_gate_inputs + matmul(recurrent_inputs, d_kernel)
    d_result = _scan_steps(
        apply_tangent_step, d_initial_carry, (d_inputs, carries, all_gates, valid_mask)
    )
    return result, d_result
