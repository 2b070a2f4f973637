"""Builds Optax optimizers and schedules from `config.optimizer` and `config.schedule`.

In both sections, `name` selects a function of Optax or is the user's own function. Fields that this
module does not interpret are passed to that function as keyword arguments.
"""

import fnmatch
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from core_jax.errors import UserError
from core_jax.kernels.precision import is_cpu_platform

# Maps (step, steps in an epoch, epoch count) to the learning rate.
RateSchedule = Callable[[Array, Array, Array], Any]
MAX_LISTED_PATHS = 12

# The first two take the completed fraction of the stage. The warm-up lasts for 5% of it.
_WARM_UP = optax.linear_schedule(0.0, 1.0, 0.05)  # type: ignore[arg-type]
_COSINE_DECAY = optax.cosine_decay_schedule(1.0, 1)
# Halves the rate every 25 epochs, as in MemN2N.
_STEP_DECAY = optax.exponential_decay(1.0, 25, 0.5, staircase=True)
# Factors of the learning rate. They count epochs, so stages of any length share one compiled step.
EPOCH_SCHEDULES: dict[str, Any] = {
    "constant": lambda epoch, epochs: 1.0,
    "cosine": lambda epoch, epochs: _WARM_UP(epoch / epochs) * _COSINE_DECAY(epoch / epochs),
    "halving": lambda epoch, epochs: _STEP_DECAY(epoch),
}


def _build_kernel_mask(params: Any) -> Any:
    """Selects the kernels by name. Their rank would not do, as an ensemble's biases are 2-D too."""
    return jax.tree.map_with_path(
        lambda path, _: jax.tree_util.keystr(path[-1:], simple=True).endswith("kernel"), params
    )


WEIGHT_DECAY_MASKS = {"kernels": _build_kernel_mask}


class ScheduledOptimizer(NamedTuple):
    """An optimizer, and the `Recipe.schedule` with which the train step must run it."""

    optimizer: optax.GradientTransformation
    schedule: RateSchedule


def make_scheduled_optimizer(
    config: Mapping[str, Any], batch_size: int, step_count: int
) -> ScheduledOptimizer:
    """Returns the optimizer that `optimizer`, `schedule` and `freeze` in `config` describe.

    The schedule is always the optimizer's own `learning_rate`. An Optax schedule is passed as a
    function. One of `EPOCH_SCHEDULES` is passed as its value in each step, as by
    `optax.inject_hyperparams`, because it depends on the training state.

    Args:
        config: The run's config.
        batch_size: The number of labels in a step.
        step_count: The number of steps in the stage, which is an Optax schedule's default length.

    Raises:
        UserError: If a name or an argument is invalid.
    """
    settings = config["optimizer"]
    peak_rate = settings["learning_rate"]
    arguments = dict(config["schedule"])
    name = arguments.pop("name")

    def build_optimizer(learning_rate: Any) -> optax.GradientTransformationExtraArgs:
        optimizer = make_optimizer({**settings, "learning_rate": learning_rate}, batch_size)
        if not config["freeze"]:
            return optimizer
        return optax.partition(
            {False: optimizer, True: optax.set_to_zero()},
            lambda params: build_frozen_mask(params, config["freeze"]),
        )

    if name not in EPOCH_SCHEDULES:
        step_schedule = _make_optax_schedule(name, arguments, peak_rate, step_count)
        return ScheduledOptimizer(
            build_optimizer(step_schedule), lambda step, *_: step_schedule(step)
        )
    # The call rejects any arguments, which these schedules do not have.
    compute_factor = _call_factory("schedule", lambda: EPOCH_SCHEDULES[name], arguments)

    def compute_rate(step: Array, steps_per_epoch: Array, epoch_count: Array) -> Array:
        return peak_rate * compute_factor((step + 0.5) / steps_per_epoch, epoch_count)

    def update_at_rate(*inputs: Any, learning_rate: Array, **extra_inputs: Any) -> Any:
        return build_optimizer(learning_rate).update(*inputs, **extra_inputs)

    optimizer = build_optimizer(peak_rate)
    if name != "constant":
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, update_at_rate)  # type: ignore[arg-type]
    return ScheduledOptimizer(optimizer, compute_rate)


def make_optimizer(
    settings: Mapping[str, Any], batch_size: int
) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer that `config.optimizer` describes.

    It scales the gradients by `batch_size` if `summed_loss` is set, clips their global norm to
    `clip_norm` unless that is 0, and then applies the named optimizer. `weight_decay` and its
    `mask` are passed to an optimizer that has such parameters. For any other, decoupled weight
    decay is added after its update.

    Args:
        settings: The config section. Its `learning_rate` may be an Optax schedule.
        batch_size: The number of labels in a step.

    Raises:
        UserError: If the name, the mask or an argument is invalid.
    """
    arguments = dict(settings)
    factory = _get_optax_function("optimizer", arguments.pop("name"))
    learning_rate = arguments["learning_rate"]
    weight_decay = arguments.pop("weight_decay")
    clip_norm = arguments.pop("clip_norm")
    is_summed_loss = arguments.pop("summed_loss")
    mask = _resolve_weight_decay_mask(arguments.pop("mask", ""))

    parameters = inspect.signature(factory).parameters
    decay_names = [name for name in ("weight_decay", "weight_decay_rate") if name in parameters]
    if decay_names:
        arguments.setdefault(decay_names[0], weight_decay)
        if mask:
            arguments["weight_decay_mask" if "weight_decay_mask" in parameters else "mask"] = mask
    optimizer = _call_factory("optimizer", factory, arguments)

    transformations = []
    if is_summed_loss:
        transformations.append(optax.scale(batch_size))
    if clip_norm:
        transformations.append(_clip_by_global_norm(clip_norm))
    if weight_decay and not decay_names:
        transformations.append(_reject_accumulation(optimizer))
        transformations.append(_decay_weights(weight_decay, learning_rate, mask))
    else:
        transformations.append(optimizer)
    return optax.chain(*transformations)


def is_frozen(path: str, patterns: str) -> bool:
    """Returns whether `path` or a parent of it matches one of the comma-separated `patterns`.

    They are glob patterns, in which `*` also matches "/".
    """
    return any(fnmatch.fnmatchcase(f"{path}/", f"{part}/*") for part in _split_patterns(patterns))


def _split_patterns(patterns: str) -> list[str]:
    """Returns the non-empty entries of the comma-separated `patterns`."""
    return list(filter(None, (part.strip(" /") for part in patterns.split(","))))


def build_frozen_mask(params: Any, patterns: str) -> Any:
    """Returns `is_frozen` for each leaf of `params`.

    Args:
        params: The parameters. A path is their keys joined by "/", such as `video/kernel`.
        patterns: The value of `config.freeze`.

    Raises:
        UserError: If a pattern matches no parameter, or if all parameters match.
    """
    if isinstance(params, tuple):  # Several networks.
        return tuple(build_frozen_mask(network, patterns) for network in params)
    leaves, structure = jax.tree.flatten_with_path(params)
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
    frozen_paths: set[str] = set()
    for pattern in _split_patterns(patterns):
        matches = [path for path in paths if is_frozen(path, pattern)]
        if not matches:
            modules = list(dict.fromkeys(path.rpartition("/")[0] or path for path in paths))
            raise UserError(
                f"config.freeze: {pattern!r} matches no parameter. The paths start with "
                f"{', '.join(modules[:MAX_LISTED_PATHS])}"
                f"{', ...' if len(modules) > MAX_LISTED_PATHS else ''}"
            )
        frozen_paths.update(matches)
    if len(frozen_paths) == len(paths):
        raise UserError(f"config.freeze: {patterns!r} leaves no parameter to train")
    return jax.tree.unflatten(structure, [path in frozen_paths for path in paths])


def compute_global_norm(tree: Any) -> Array:
    """Returns the L2 norm of all leaves of `tree`, which is flattened only on an accelerator.

    There, a norm over the pytree would launch one reduction for each array. On the CPU, the copy
    that flattening needs is the larger cost.
    """
    return jnp.asarray(optax.tree.norm(tree if is_cpu_platform() else ravel_pytree(tree)[0]))


def _make_optax_schedule(
    name: Any, arguments: Mapping[str, Any], learning_rate: float, step_count: int
) -> optax.Schedule:
    """Returns the Optax schedule `name`, by default with this peak value and this length."""
    factory = _get_optax_function("schedule", name)
    parameters = inspect.signature(factory).parameters
    defaults = {
        "value": learning_rate,
        "peak_value": learning_rate,
        "init_value": 0.0 if "peak_value" in parameters else learning_rate,
        "decay_steps": step_count,
        "transition_steps": step_count,
    }
    defaults = {key: value for key, value in defaults.items() if key in parameters}
    return _call_factory("schedule", factory, defaults | dict(arguments))


def _resolve_weight_decay_mask(mask: Any) -> Any:
    """Returns the function that the string `mask` names, None for "", or else `mask` itself."""
    if not isinstance(mask, str):
        return mask
    if mask and mask not in WEIGHT_DECAY_MASKS:
        raise UserError(
            f"config.optimizer.mask must be a function, or one of {', '.join(WEIGHT_DECAY_MASKS)}"
        )
    return WEIGHT_DECAY_MASKS.get(mask)


def _decay_weights(
    weight_decay: float, learning_rate: float | optax.Schedule, mask: Any
) -> optax.GradientTransformation:
    """Adds -`weight_decay` × `learning_rate` × params to updates that are already scaled."""
    if callable(learning_rate):
        return optax.add_decayed_weights(lambda step: -weight_decay * learning_rate(step), mask)
    return optax.add_decayed_weights(-weight_decay * learning_rate, mask)


def _reject_accumulation(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Returns `optimizer` with an `init` that fails if any part of it accumulates gradients."""

    def is_accumulator(state: Any) -> bool:
        return isinstance(state, optax.MultiStepsState | optax.ApplyEvery)

    def initialize_state(params: Any) -> optax.OptState:
        state = optimizer.init(params)
        if any(map(is_accumulator, jax.tree.leaves(state, is_leaf=is_accumulator))):
            raise UserError(
                "config.optimizer.weight_decay would apply at every micro-step of optax.MultiSteps "
                "or optax.apply_every. Use config.accumulation_steps instead of those."
            )
        return state

    update = optax.with_extra_args_support(optimizer).update
    return optax.GradientTransformationExtraArgs(initialize_state, update)


def _clip_by_global_norm(max_norm: float) -> optax.GradientTransformation:
    """Equals `optax.clip_by_global_norm`, but uses `compute_global_norm`."""

    def clip_updates(updates: Any, params: Any) -> Any:
        norm = compute_global_norm(updates)
        return optax.tree.scale(max_norm / jnp.maximum(norm, max_norm), updates)

    return optax.stateless(clip_updates)


def _get_optax_function(section: str, name: Any) -> Callable[..., Any]:
    """Returns the Optax function with the dotted `name`, or `name` itself if it is callable."""
    if not (callable(name) or isinstance(name, str)):
        raise UserError(
            f"config.{section}.name must be the name of an Optax function, or a function that "
            f"returns the {section}, not a {type(name).__name__}"
        )
    try:
        return name if callable(name) else operator.attrgetter(name)(optax)
    except AttributeError:
        raise UserError(f"config.{section}.name: Optax has no {section} called {name!r}") from None


def _call_factory(section: str, factory: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Returns `factory(**arguments)`, and reports invalid arguments as errors in `section`."""
    try:
        return factory(**arguments)
    except (TypeError, ValueError) as error:
        parameter_names = ", ".join(inspect.signature(factory).parameters) or "no arguments"
        raise UserError(
            f"config.{section}: {str(error).rpartition('() ')[2]}. It takes {parameter_names}."
        ) from None
