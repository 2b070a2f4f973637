"""Tests the train step with minimal models. `integration/test_model_steps.py` has the real ones."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from core_jax.errors import UserError
from core_jax.mesh import AXIS
from core_jax.modeling.modes import initialize_model
from core_jax.step import Recipe, initial_state, make_step, supervised
from tests.helpers.tiny_runs import assert_close, make_random_batch, make_random_variables

KEY = np.uint32([1, 2])
# The five valid labels have the weights 0 to 4, whose sum is 10.
BATCH = make_random_batch([0] * 8, mask=[1, 1, 1, 1, 1, 0, 0, 0])._replace(
    target={"weight": np.arange(8, dtype=np.float32)}
)


class LinearModel(nn.Module):
    @nn.compact
    def __call__(self, batch):
        return nn.Dense(3)(batch.sentence)


def run_sgd_step(loss):
    """Returns the parameters before and after one step at a learning rate of 1, and the metrics."""
    model = LinearModel()
    optimizer = optax.sgd(1.0)
    state = initial_state(make_random_variables(model, BATCH), optimizer, KEY)
    step = jax.jit(make_step(model, supervised(loss), optimizer))
    new_state, metrics = step(state, BATCH)
    return state.variables["params"], new_state.variables["params"], metrics


def compute_named_terms(outputs, target, params):
    """Returns a constant per-label term, and a scalar penalty whose gradient is `params`."""
    return {"constant": np.ones(8), "penalty": optax.tree.norm(params, squared=True) / 2}


def test_step_weights_per_label_terms_but_not_scalar_terms():
    params, new_params, metrics = run_sgd_step(compute_named_terms)
    penalty = float(optax.tree.norm(params, squared=True) / 2)
    expected = {
        "count": 5,
        "loss/constant": 10,
        "loss/penalty": 5 * penalty,
        "loss": 10 + 5 * penalty,
        "grad_norm": optax.tree.norm(params),
    }
    assert_close(metrics, expected)
    assert_close(new_params, jax.tree.map(np.zeros_like, params))


def test_step_minimizes_only_the_term_named_loss():
    def compute_terms(outputs, target, params):
        return compute_named_terms(outputs, target, params) | {"loss": np.ones(8)}

    params, new_params, metrics = run_sgd_step(compute_terms)
    assert_close(new_params, params)
    assert_close(metrics["loss"], 10)


def test_step_rejects_loss_of_wrong_shape():
    with pytest.raises(UserError, match=r"has the shape \(8, 1\)"):
        run_sgd_step(lambda outputs, target: np.ones((8, 1)))


def make_sgd_step(model, loss=lambda outputs, target: (outputs**2).sum(axis=1), **recipe_fields):
    """Returns a step at a learning rate of 0.1, and its initial state."""
    optimizer = optax.sgd(0.1)
    recipe = Recipe(**recipe_fields)
    variables = initialize_model(model, KEY, BATCH)
    state = initial_state(variables, optimizer, KEY, epochs=4, has_average=recipe.ema_decay > 0)
    return make_step(model, supervised(loss), optimizer, recipe), state


class StatefulModel(nn.Module):
    """Has batch statistics, a counter, a sown loss, and a stream that a lifted transform splits."""

    @nn.compact
    def __call__(self, batch, train=False):
        x = nn.Dense(3)(batch.sentence)
        self.sow("losses", "size", (x**2).mean())
        counter = self.variable("counters", "calls", jnp.zeros, (), jnp.int32)
        if train and not self.is_initializing():
            counter.value += 1
        normalize = nn.BatchNorm(use_running_average=not train, momentum=0.5)
        x = normalize(x, mask=batch.mask[:, None])
        add_noise = nn.vmap(
            lambda module, row: row + jax.random.normal(module.make_rng("noise"), row.shape),
            split_rngs={"params": False, "noise": True},
            variable_axes={},
        )
        return x, add_noise(self, jnp.zeros_like(x))


def test_step_carries_collections_and_provides_streams_and_context():
    def compute_terms(outputs, target, context):
        _, noise = outputs
        return {
            "loss": context.sown["losses"]["size"][0],
            "noise": noise[0, 0],
            "noise_spread": noise[:, 0].std(),
            "uniform": jax.random.uniform(context.key),
            "step": context.step,
            "valid": context.mask.sum(),
        }

    step, initial = make_sgd_step(StatefulModel(), compute_terms)
    step = jax.jit(step)
    state, first = step(initial, BATCH)
    dense = initial.variables["params"]["Dense_0"]
    expected_mean = 0.5 * (BATCH.sentence[:5] @ dense["kernel"]).mean(axis=0)
    assert_close(state.variables["batch_stats"]["BatchNorm_0"]["mean"], expected_mean)
    state, second = step(state, BATCH)
    assert state.variables.keys() == {"params", "batch_stats", "counters"}
    assert state.variables["counters"]["calls"] == 2
    assert second["loss"] < first["loss"]
    assert first["loss/noise_spread"] > 0
    assert first["loss/noise"] != second["loss/noise"]
    assert first["loss/uniform"] != second["loss/uniform"]
    assert_close([second["loss/step"], second["loss/valid"]], [5 * 1, 5 * 5])


def test_step_reports_gradient_norm():
    params, new_params, metrics = run_sgd_step(lambda outputs, target: outputs[:, 0])
    assert_close(metrics["grad_norm"], optax.tree.norm(optax.tree.sub(params, new_params)))


def test_averaged_variables_match_debiased_optax_ema():
    step, state = make_sgd_step(LinearModel(), ema_decay=0.9)
    step = jax.jit(step)
    reference = optax.ema(0.9)
    reference_state = reference.init(state.variables)
    for _ in range(3):
        state, _ = step(state, BATCH)
        expected, reference_state = reference.update(state.variables, reference_state)
    assert_close(state.averaged_variables, expected)


def test_augmentation_changes_inputs_and_targets():
    def double_batch(key, batch):
        return batch._replace(
            sentence=2 * batch.sentence, target={"weight": 3 * batch.target["weight"]}
        )

    step, state = make_sgd_step(LinearModel(), augment_batch=double_batch)
    plain_step, _ = make_sgd_step(LinearModel())
    assert_close(jax.jit(step)(state, BATCH), jax.jit(plain_step)(state, double_batch(KEY, BATCH)))


def test_augmentation_must_return_a_batch():
    step, state = make_sgd_step(LinearModel(), augment_batch=lambda key, batch: batch.clips)
    with pytest.raises(UserError, match=r"augment_batch returned a .*\n.*_replace"):
        jax.eval_shape(step, state, BATCH)


class DropoutModel(nn.Module):
    @nn.compact
    def __call__(self, batch, train=False):
        scale = self.param("scale", nn.initializers.ones, 64)
        return nn.Dropout(0.5, deterministic=not train)(jnp.tile(scale, (len(batch.mask), 1)))


@pytest.mark.parametrize("use_shards", [True, False])
def test_flax_dropout_differs_between_shards_and_micro_batches(use_shards):
    """With equal masks, a scale would be dropped in both halves or in neither."""
    step, state = make_sgd_step(
        DropoutModel(),
        lambda outputs, target: outputs[0].sum(),
        accumulation_steps=1 if use_shards else 2,
    )
    if use_shards:
        step = jax.pmap(step, AXIS, in_axes=(None, 0), out_axes=None)
    state, _ = step(state, jax.tree.map(lambda x: np.stack([x, x]), BATCH))
    assert len(np.unique(np.round(state.variables["params"]["scale"], 4))) == 3


def test_train_state_leaves_keep_their_stored_order():
    """Checkpoints store the leaves by position, so this order is part of the file format."""
    optimizer = optax.GradientTransformation(lambda params: 60, None)
    variables = {"stats": 50, "params": 40}
    state = initial_state(variables, optimizer, 30, epochs=20, steps_per_epoch=10, memory=70)
    assert jax.tree.leaves(state) == [0, 10, 20, 30, 40, 50, 60, 70]
