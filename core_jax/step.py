"""The train step: a pure function of the training state and a batch.

`make_step` builds the step from a model, an `Objective` and an Optax optimizer:

```python
state = initial_state(model.init(key, batch), optimizer, jax.random.PRNGKey(1))
step = jax.jit(make_step(model, supervised(loss), optimizer))
state, metrics = step(state, batch)
```

Under a transformation that binds the axis `mesh.AXIS`, such as `shard_map` or `pmap`, the batch is
one shard, and the step reduces over that axis.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int, UInt32

from core_jax.batch import Batch
from core_jax.errors import UserError
from core_jax.kernels.precision import is_cpu_platform
from core_jax.mesh import AXIS, bind_axis, is_shardable
from core_jax.modeling.contract import AUGMENTATION_CONTRACT, report_contract_errors
from core_jax.modeling.modes import Variables, apply_in_training, get_model_class
from core_jax.training.objectives import (
    LossFunction,
    Objective,
    StepContext,
    sum_over_labels,
    sum_terms,
    supervised,
    takes_context,
    to_named_terms,
)
from core_jax.training.optimizers import RateSchedule, build_frozen_mask, compute_global_norm

__all__ = [
    "UNSUMMED_METRICS",
    "LossFunction",
    "Objective",
    "Recipe",
    "StepContext",
    "TrainState",
    "TrainStep",
    "Variables",
    "initial_state",
    "make_step",
    "supervised",
]

# The metrics that describe one step. All others are sums over its labels.
UNSUMMED_METRICS = ("learning_rate", "grad_norm")
# Any other collection, such as a queue or a counter, is copied into the averaged variables.
AVERAGED_COLLECTIONS = ("params", "stats", "batch_stats")


class TrainState(NamedTuple):
    """The state that the train step carries from one step to the next.

    Checkpoints store the leaves by position, so the order of the fields is part of the file format.
    The length of the stage is data, so that stages of different lengths share one compilation.

    Attributes:
        step: The number of completed steps. Each is one update of the optimizer.
        steps_per_epoch: The number of steps in an epoch.
        epoch_count: The number of epochs in the stage.
        rng_key: The key into which `step` is folded to get each step's keys.
        variables: The model's variables.
        optimizer_state: The Optax state.
        memory: A method's auxiliary state, such as a memory bank: any pytree of arrays, or None.
        averaged_variables: The moving average of `variables`, or None if there is none.
    """

    step: Int[Array, ""]
    steps_per_epoch: Int[Array, ""]
    epoch_count: Int[Array, ""]
    rng_key: UInt32[Array, "2"]
    variables: Variables
    optimizer_state: optax.OptState
    memory: Any
    averaged_variables: Variables | None = None

    @property
    def progress(self) -> Array:
        """The completed fraction of the stage, in the middle of the next step."""
        return (self.step + 0.5) / self.steps_per_epoch / self.epoch_count


TrainStep = Callable[[TrainState, Batch], tuple[TrainState, dict[str, Array]]]


class Recipe(NamedTuple):
    """The optional parts of a train step.

    Attributes:
        schedule: Its value is reported as "learning_rate", and passed under that name to the
            optimizer's `update`. An optimizer that takes no such argument ignores it.
        augment_batch: Called as `augment_batch(key, batch)` before the model.
        ema_decay: The decay rate of `TrainState.averaged_variables`, or 0 for no average.
        accumulation_steps: If it is above 1, the batch has a leading axis of this many
            micro-batches, whose gradients make one update.
        freeze: Comma-separated patterns of the parameters that get no gradient.
        shares_loss_key: Whether all shards and micro-batches get the same `StepContext.key`, as a
            `mesh.shardable` loss needs. A shardable model or augmentation always shares its key.
    """

    schedule: RateSchedule | None = None
    augment_batch: Callable[[Array, Batch], Batch] | None = None
    ema_decay: float = 0.0
    accumulation_steps: int = 1
    freeze: str = ""
    shares_loss_key: bool = False


class _BatchResult(NamedTuple):
    """The gradients and the losses of one batch. They are this shard's part of the global mean."""

    grads: Any
    losses: dict[str, Array]
    label_count: Int[Array, ""]  # In all shards.


def initial_state(
    weights: Variables,
    optimizer: optax.GradientTransformation,
    key: UInt32[Array, "2"],
    *,
    epochs: int = 1,
    steps_per_epoch: int = 1,
    memory: Any = None,
    has_average: bool = False,
) -> TrainState:
    """Returns the state before the first step.

    Args:
        weights: The model's initial variables.
        optimizer: The optimizer that the step will use.
        key: A raw key, as from `jax.random.PRNGKey`, for all randomness in the steps.
        epochs: The number of epochs, for the schedule and for `Objective.update_memory`.
        steps_per_epoch: The number of steps in an epoch.
        memory: The initial auxiliary state of the objective.
        has_average: Whether the state has `averaged_variables`, which `Recipe.ema_decay` needs.
    """
    return TrainState(
        step=jnp.int32(0),
        steps_per_epoch=jnp.int32(steps_per_epoch),
        epoch_count=jnp.int32(epochs),
        rng_key=key,
        variables=weights,
        optimizer_state=optimizer.init(weights["params"]),
        memory=memory,
        averaged_variables=weights if has_average else None,
    )


def make_step(
    model: nn.Module,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    recipe: Recipe = Recipe(),  # noqa: B008
) -> TrainStep:
    """Returns the train step, for `jit`, or to be mapped over `AXIS` by `shard_map` or `pmap`.

    The step minimizes the mean loss over the non-padding labels of all shards. Each label's loss is
    multiplied by `batch.target["weight"]`, if that is set.

    Args:
        model: A Linen module that takes a `Batch`. It may update any of its collections.
        objective: The loss and the update of the memory.
        optimizer: The Optax optimizer. If it takes `value`, it gets the loss.
        recipe: The optional parts of the step.

    Returns:
        A function from `(state, batch)` to `(state, metrics)`. The metrics "loss", "loss/NAME" for
        each named term, and "count" are sums over the labels of all shards. "grad_norm" is the norm
        before clipping, and "learning_rate" is the value of `recipe.schedule`, if there is one.
    """
    process_batch = functools.partial(_process_batch, model, objective, recipe)
    if recipe.accumulation_steps > 1:
        process_batch = functools.partial(_accumulate_micro_batches, process_batch)
    update_optimizer = optax.with_extra_args_support(optimizer).update

    @bind_axis
    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        state, result = process_batch(state, batch)
        losses, grads = _sum_over_shards((result.losses, result.grads))

        rates = {}
        if recipe.schedule:
            rate = recipe.schedule(state.step, state.steps_per_epoch, state.epoch_count)
            rates["learning_rate"] = jnp.asarray(rate, jnp.float32)
        params = state.variables["params"]
        updates, optimizer_state = update_optimizer(
            grads, state.optimizer_state, params, value=losses["loss"], **rates
        )
        params = optax.apply_updates(params, _group_update_kernels(updates))
        state = state._replace(
            step=state.step + 1,
            variables={**state.variables, "params": params},
            optimizer_state=optimizer_state,
        )
        if recipe.ema_decay:
            state = state._replace(averaged_variables=_update_average(state, recipe.ema_decay))
        metrics = {name: mean * result.label_count for name, mean in losses.items()}
        metrics |= {"count": result.label_count, "grad_norm": compute_global_norm(grads)}
        return state, metrics | rates

    return train_step


def _process_batch(
    model: nn.Module,
    objective: Objective,
    recipe: Recipe,
    state: TrainState,
    batch: Batch,
    micro_batch_index: Array | int = 0,
) -> tuple[TrainState, _BatchResult]:
    """Differentiates the loss of `batch`, and updates the memory and all but the parameters."""
    step_key = jax.random.fold_in(state.rng_key, state.step)

    def get_key(is_shared: bool) -> Array:
        """Returns the step's key if `is_shared`, and otherwise a key for this shard alone."""
        if is_shared or jax.lax.axis_size(AXIS) * recipe.accumulation_steps == 1:
            return step_key
        shard_index = jax.lax.axis_index(AXIS) * recipe.accumulation_steps + micro_batch_index
        return jax.random.fold_in(step_key, shard_index)

    model_key = get_key(is_shardable(get_model_class(model)))
    loss_key, _ = jax.random.split(get_key(recipe.shares_loss_key))
    if recipe.augment_batch:
        _, augmentation_key = jax.random.split(get_key(is_shardable(recipe.augment_batch)))
        batch = _augment_batch(recipe.augment_batch, augmentation_key, batch)
    label_count = jax.lax.psum(batch.mask.sum(), AXIS)

    context = StepContext(
        params=state.variables["params"],
        averaged_variables=state.averaged_variables,
        step=state.step,
        progress=state.progress,
        key=loss_key,
        batch=batch,
        sown={},
    )

    def compute_local_loss(params: Any) -> tuple[Array, Any]:
        if recipe.freeze:
            params = jax.tree.map(
                lambda frozen, x: jax.lax.stop_gradient(x) if frozen else x,
                build_frozen_mask(params, recipe.freeze),
                params,
            )
        variables = {**state.variables, "params": params}
        outputs, collections = apply_in_training(model, variables, batch, model_key)
        sown = {name: value for name, value in collections.items() if name not in variables}
        with jax.default_matmul_precision("float32"):
            terms = LossFunction(objective.loss).compute_terms(
                outputs, batch, state.memory, context=context._replace(params=params, sown=sown)
            )
        local_terms = {
            name: sum_over_labels(name, term, batch) / label_count
            for name, term in to_named_terms(terms).items()
        }
        return sum_terms(local_terms), (outputs, collections, sown, local_terms)

    compute_gradients = jax.value_and_grad(compute_local_loss, has_aux=True)
    (loss, (outputs, collections, sown, local_terms)), grads = compute_gradients(context.params)
    losses = {f"loss/{name}": term for name, term in local_terms.items() if name != "loss"}
    update_memory = objective.update_memory
    if takes_context(update_memory):
        update_memory = functools.partial(update_memory, context=context._replace(sown=sown))
    state = state._replace(
        variables={name: collections.get(name, old) for name, old in state.variables.items()},
        memory=update_memory(outputs, batch, state.memory, state.progress),
    )
    return state, _BatchResult(grads, {"loss": loss, **losses}, label_count)


def _accumulate_micro_batches(
    process_batch: Callable[..., tuple[TrainState, _BatchResult]], state: TrainState, batches: Batch
) -> tuple[TrainState, _BatchResult]:
    """Processes the micro-batches in turn, and averages their results by their label counts."""
    process_batch = jax.jit(process_batch)  # `eval_shape` and the loop then share one trace.
    first_batch = jax.tree.map(lambda x: x[0], batches)
    state_shapes, result_shapes = jax.eval_shape(process_batch, state, first_batch, jnp.int32(0))
    state = jax.tree.map(lambda x, shape: jnp.asarray(x, shape.dtype), state, state_shapes)

    def add_result(carry: Any, batch: Batch, index: Array) -> Any:
        state, sums = carry
        state, result = process_batch(state, batch, index)
        weighted = optax.tree.scale(result.label_count, result)
        return state, optax.tree.add(sums, weighted._replace(label_count=result.label_count))

    def process_unless_empty(carry: Any, inputs: tuple[Batch, Array]) -> tuple[Any, None]:
        # An epoch's last update may have empty micro-batches, whose means would be 0 / 0.
        has_labels = jax.lax.psum(inputs[0].mask.sum(), AXIS) > 0
        return jax.lax.cond(has_labels, add_result, lambda carry, *_: carry, carry, *inputs), None

    carry = (state, jax.tree.map(jnp.zeros_like, result_shapes))
    indices = jnp.arange(len(batches.mask))
    (state, sums), _ = jax.lax.scan(process_unless_empty, carry, (batches, indices))
    means = optax.tree.scale(1 / sums.label_count, sums)
    return state, means._replace(label_count=sums.label_count)


def _augment_batch(function: Callable[[Array, Batch], Batch], key: Array, batch: Batch) -> Batch:
    """Returns `function(key, batch)`, which must be a `Batch`."""
    with report_contract_errors("config.augment_batch", AUGMENTATION_CONTRACT):
        augmented = function(key, batch._replace(target=dict(batch.target)))
    if not isinstance(augmented, Batch):
        raise UserError(
            f"config.augment_batch returned a {type(augmented).__name__}.\n{AUGMENTATION_CONTRACT}"
        )
    return augmented


def _update_average(state: TrainState, decay: float) -> Variables:
    """Returns the exponential moving average of the variables after each of `state.step` steps.

    It is debiased like Adam's moments, so the initial weights have no part in it.
    """
    assert state.averaged_variables is not None, "call initial_state with has_average=True"
    weight = (1 - decay) / -jnp.expm1(state.step * math.log(decay))
    averages = {
        name: jax.tree.map(
            lambda old, new: (old + weight * (new - old)).astype(new.dtype),
            state.averaged_variables[name],
            collection,
        )
        for name, collection in state.variables.items()
        if name in AVERAGED_COLLECTIONS
    }
    return state.variables | averages


def _sum_over_shards(tree: Any) -> Any:
    """Sums `tree` over `AXIS` as one flat buffer.

    On an accelerator, the flat buffer also avoids a transpose in each convolution's update.
    """
    if is_cpu_platform() and jax.sharding.get_abstract_mesh().shape.get(AXIS) == 1:
        return tree  # The sum would only copy it.
    flat, unravel = ravel_pytree(tree)
    return unravel(jax.lax.optimization_barrier(jax.lax.psum(flat, AXIS)))


def _group_update_kernels(updates: Any) -> Any:
    """Returns `updates` with unchanged values, in a form that needs fewer kernel launches.

    On an accelerator, each update is multiplied by one vector of ones for each distinct last
    dimension. XLA fuses kernels that read the same array, so one launch then updates about a dozen
    arrays.
    """
    if is_cpu_platform():
        return updates
    shapes = sorted({update.shape[-1:] for update in jax.tree.leaves(updates)})
    vectors = {shape: jax.lax.optimization_barrier(jnp.ones(shape)) for shape in shapes}
    return jax.tree.map(lambda x: x * vectors[x.shape[-1:]].astype(x.dtype), updates)
