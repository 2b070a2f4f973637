"""Compares optimizers that are built from config overrides with Optax's own."""

import numpy as np
import optax
import pytest

from core_jax.errors import UserError
from core_jax.training.optimizers import (
    EPOCH_SCHEDULES,
    build_frozen_mask,
    make_scheduled_optimizer,
)
from tests.helpers.minimal_trainer import load_moments_config
from tests.helpers.tiny_runs import assert_close

PARAMS = {"dense": {"kernel": np.float32([1, -2]), "bias": np.float32([3, 4])}}
KERNEL_MASK = {"dense": {"kernel": True, "bias": False}}


def run_three_steps(optimizer):
    """Returns `PARAMS` after three steps in which the gradient equals the parameters."""
    params = PARAMS
    state = optimizer.init(params)
    for _ in range(3):
        updates, state = optimizer.update(params, state, params)
        params = optax.apply_updates(params, updates)
    return params


def build_optimizer(**overrides):
    return build_scheduled_optimizer(**overrides).optimizer


def build_scheduled_optimizer(**overrides):
    """Returns the optimizer and schedule for 10 steps at a rate of 0.1. `a__b` is `a.b`."""
    config = load_moments_config(
        {
            "optimizer.learning_rate": "0.1",
            "optimizer.weight_decay": "0",
            "schedule.name": "constant",
            **{name.replace("__", "."): value for name, value in overrides.items()},
        }
    )
    return make_scheduled_optimizer(config, 1, 10)


@pytest.mark.parametrize("name", ["adam", "adamw"])
@pytest.mark.parametrize("weight_decay", [0, 0.5])
def test_make_optimizer_applies_masked_scheduled_decay_once(name, weight_decay):
    optimizer = build_optimizer(
        optimizer__name=name,
        optimizer__weight_decay=str(weight_decay),
        optimizer__b1="0.5",
        optimizer__mask="kernels",
        schedule__name="warmup_cosine_decay_schedule",
        schedule__warmup_steps="1",
    )
    schedule = optax.warmup_cosine_decay_schedule(0, 0.1, 1, 10)
    reference = optax.adamw(schedule, b1=0.5, weight_decay=weight_decay, mask=KERNEL_MASK)
    assert_close(run_three_steps(optimizer), run_three_steps(reference), 1e-7)


def test_make_optimizer_passes_extra_fields_as_arguments():
    optimizer = build_optimizer(
        optimizer__name="sgd", optimizer__momentum="0.9", optimizer__nesterov="true"
    )
    reference = optax.sgd(0.1, 0.9, nesterov=True)
    assert_close(run_three_steps(optimizer), run_three_steps(reference), 0)


def test_make_optimizer_rejects_unknown_argument():
    with pytest.raises(UserError, match=r"'beta1'.* It takes learning_rate, b1"):
        build_optimizer(optimizer__beta1="0.5")


def test_make_schedule_rejects_argument_for_epoch_schedule():
    with pytest.raises(UserError, match="warmup_steps"):
        build_optimizer(schedule__warmup_steps="5")


def test_epoch_schedule_is_the_learning_rate_of_the_optimizer():
    """Momentum follows the rate here, so scaling the updates afterwards would differ."""

    def make_sgd(learning_rate):
        return optax.chain(optax.sgd(learning_rate), optax.trace(0.9))

    optimizer, schedule = build_scheduled_optimizer(
        optimizer__name=make_sgd, schedule__name="cosine"
    )
    params = PARAMS
    state = optimizer.init(params)
    for step in range(3):
        updates, state = optimizer.update(params, state, params, learning_rate=schedule(step, 2, 2))
        params = optax.apply_updates(params, updates)
    reference = make_sgd(lambda step: 0.05 * (1 + np.cos(np.pi * (step + 0.5) / 4)))
    assert_close(params, run_three_steps(reference), 1e-6)


def test_frozen_parameters_are_neither_updated_nor_decayed():
    params = run_three_steps(build_optimizer(freeze="*/bias", optimizer__weight_decay="0.5"))
    np.testing.assert_array_equal(params["dense"]["bias"], PARAMS["dense"]["bias"])
    assert (params["dense"]["kernel"] != PARAMS["dense"]["kernel"]).all()


@pytest.mark.parametrize(
    ("patterns", "message"),
    [("dens", "'dens' matches no parameter.* dense"), (" dense/ ,", "leaves no parameter")],
)
def test_build_frozen_mask_rejects_matching_none_or_all(patterns, message):
    with pytest.raises(UserError, match=message):
        build_frozen_mask(PARAMS, patterns)


def test_cosine_schedule_warms_up_then_decays():
    factors = [float(EPOCH_SCHEDULES["cosine"](epoch, 40)) for epoch in (1, 20, 40)]
    assert factors == pytest.approx([(1 + np.cos(np.pi / 40)) / 4, 0.5, 0], abs=1e-6)


def test_halving_schedule_halves_every_25_epochs():
    factors = [float(EPOCH_SCHEDULES["halving"](epoch, 60)) for epoch in (24.9, 25.1, 55)]
    assert factors == [1, 0.5, 0.25]


@pytest.mark.parametrize("max_norm", [1, 100])
def test_clip_norm_matches_optax(max_norm):
    optimizer = build_optimizer(optimizer__name="sgd", optimizer__clip_norm=str(max_norm))
    reference = optax.chain(optax.clip_by_global_norm(max_norm), optax.sgd(0.1))
    assert_close(run_three_steps(optimizer), run_three_steps(reference), 1e-6)


@pytest.mark.parametrize(
    "make_accumulator",
    [
        lambda learning_rate: optax.MultiSteps(optax.sgd(learning_rate), 3),
        lambda learning_rate: optax.chain(optax.MultiSteps(optax.sgd(learning_rate), 3)),
        lambda learning_rate: optax.chain(optax.sgd(learning_rate), optax.apply_every(3)),
    ],
)
def test_make_optimizer_rejects_weight_decay_after_accumulation(make_accumulator):
    optimizer = build_optimizer(optimizer__name=make_accumulator, optimizer__weight_decay="0.1")
    with pytest.raises(UserError, match="every micro-step"):
        optimizer.init(PARAMS)
    build_optimizer(optimizer__name=make_accumulator).init(PARAMS)


def test_make_optimizer_decays_once_per_update_inside_multi_steps():
    def make_accumulator(learning_rate, weight_decay):
        inner = optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate))
        return optax.MultiSteps(inner, 3)

    optimizer = build_optimizer(optimizer__name=make_accumulator, optimizer__weight_decay="0.5")
    params = run_three_steps(optimizer)
    assert_close(params["dense"]["bias"], (1 - 0.1 * 1.5) * PARAMS["dense"]["bias"])
