"""Tests the train step of each built-in model across device counts, precisions and platforms."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from benchmarks.common.shapes import count_flops_by_precision
from core_jax.kernels import precision
from core_jax.mesh import AXIS, Devices
from core_jax.step import initial_state, make_step, supervised
from core_jax.task import get_prediction
from core_jax.training.optimizers import make_optimizer
from morp_jax.consensus import FIRST_BANK_KEY, create_memory_banks, make_consensus_objective
from morp_jax.loss import softmax_loss
from morp_jax.task import Moments
from tests.helpers.tiny_runs import (
    assert_close,
    make_random_batch,
    make_random_variables,
    make_tiny_model,
)
from vqa_jax.loss import cross_entropy
from vqa_jax.ratio_test import ratio_test
from vqa_jax.task import QA

MODEL_NAMES = ["span", "simbase", "detr", "attend", "e_mn", "e_vqa", "e_sa", "e_ss"]
CLIPPED_SGD_SETTINGS = {
    "name": "sgd",
    "learning_rate": 1,
    "weight_decay": 0,
    "clip_norm": 0.5,
    "summed_loss": False,
}
VIDEO_FIELDS = ("clips", "clip_mask", "seconds", "video_id")
KEY = np.uint32([1, 2])


def make_consensus_batch(video_slots, mask=None):
    """Returns a random batch in which each label, with its one window, has one memory bank."""
    batch = make_random_batch(video_slots, mask)
    return batch._replace(target=batch.target | {FIRST_BANK_KEY: batch.label_id})


# Of four shards, the third is half padding and the last is all padding.
BATCH = make_consensus_batch([0, 0, 0, 1, 2, 2, 2, 2], mask=[1, 1, 1, 1, 1, 0, 0, 0])


@functools.cache
def build_step_and_state(model_name):
    """Returns a tiny model's step and initial state. A moments model also has memory banks."""
    model = make_tiny_model(model_name)
    optimizer = optax.sgd(0.1)
    if model_name in Moments.models:
        objective = make_consensus_objective(softmax_loss)
        memory = create_memory_banks(BATCH.target["windows"], 2)
    else:
        objective = supervised(cross_entropy)
        memory = None
    state = initial_state(make_random_variables(model, BATCH), optimizer, KEY, memory=memory)
    return make_step(model, objective, optimizer), state


@functools.cache
def compile_single_device_step(model_name):
    step, _ = build_step_and_state(model_name)
    return Devices(1).compile(step)


def stack_shards(batch, shard_count):
    """Splits the labels into shards along a new first axis. Every shard gets all the videos."""
    label_fields = batch._replace(**dict.fromkeys(VIDEO_FIELDS))
    shards = jax.tree.map(lambda x: x.reshape(shard_count, -1, *x.shape[1:]), label_fields)
    video_fields = {name: np.stack([getattr(batch, name)] * shard_count) for name in VIDEO_FIELDS}
    return shards._replace(**video_fields)


@pytest.mark.parametrize("model_name", ["simbase", "span", "e_vqa"])
def test_step_is_equal_on_one_device_four_devices_pmap(model_name):
    step, state = build_step_and_state(model_name)
    expected = compile_single_device_step(model_name)(state, BATCH)
    new_state, metrics = jax.device_get(expected)
    assert metrics["count"] == 5
    has_changed = jax.tree.map(lambda a, b: (a != b).any(), new_state.variables, state.variables)
    assert np.mean(jax.tree.leaves(has_changed)) > 0.7

    shards = stack_shards(BATCH, 4)
    mesh_result = Devices(4).compile(step)(state, jax.tree.map(np.concatenate, shards))
    assert_close(mesh_result, expected, 1e-4)
    pmap_result = jax.pmap(step, AXIS, in_axes=(None, 0), out_axes=None)(state, shards)
    assert_close(pmap_result, expected, 1e-4)


def test_step_ignores_padding_labels():
    _, state = build_step_and_state("simbase")
    step = compile_single_device_step("simbase")
    modified_batch = BATCH._replace(sentence=np.where(BATCH.mask[:, None], BATCH.sentence, 9))
    assert_close(step(state, modified_batch), step(state, BATCH))


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_bfloat16_step_on_single_label_is_close_to_float32(model_name):
    """On the CPU, some forms of product have no bfloat16 kernel, and fail only when they run."""
    step, state = build_step_and_state(model_name)
    batch = make_consensus_batch([0])
    with precision.use_matmul_precision("bfloat16"):
        _, metrics = Devices(1).compile(step)(state, batch)
    # Returning only the loss lets XLA skip the backward pass of the reference.
    expected_loss = Devices(1).compile(lambda *inputs: step(*inputs)[1]["loss"])(state, batch)
    assert float(metrics["loss"]) == pytest.approx(float(expected_loss), rel=0.05)


@pytest.mark.parametrize("model_name", [*MODEL_NAMES, "tan2d", "vslnet"])
@pytest.mark.parametrize(("platform", "lowering_platform"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_bfloat16_steps_lower_for_accelerator(model_name, platform, lowering_platform, monkeypatch):
    monkeypatch.setattr(precision, "get_platform", lambda: platform)
    step, state = build_step_and_state(model_name)
    train_step = jax.jit(lambda *inputs: step(*inputs))  # Traced once, and only for `platform`.
    model = make_tiny_model(model_name)
    task = Moments() if model_name in Moments.models else QA("abc")

    def run_all_steps(state, batch):
        ratios = ratio_test(model, state.variables, batch) if isinstance(task, QA) else None
        predictions = task.decode(model.apply(state.variables, batch))
        return train_step(state, batch), predictions, ratios

    devices = Devices(2)
    inputs = (state, jax.tree.map(np.concatenate, stack_shards(BATCH, 2)))
    with precision.use_matmul_precision("bfloat16", SimpleNamespace(platform=platform)):
        exported = jax.export.export(devices.compile(run_all_steps), platforms=[lowering_platform])
        program = exported(*inputs).mlir_module()
        train_jaxpr = devices.compile(train_step).trace(*inputs).jaxpr.jaxpr

    if platform == "gpu":
        flops = count_flops_by_precision(train_jaxpr)
        assert flops["bfloat16"] > 0.95 * flops.total()
    else:
        # A TPU rounds float32 operands itself at the default precision, so nothing is cast.
        assert "bf16" not in program
        products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
        float32_products = [line for line in products if "HIGHEST" in line]  # Those of the loss.
        assert len(float32_products) < len(products) / 4
    assert ("stablehlo.convolution" in program) == (model_name in ("simbase", "tan2d"))
    assert "LayoutConstraint" not in program  # Only the CPU kernels use it.
    # All gradients and the loss are reduced as one buffer.
    buffer_size = sum(array.size for array in jax.tree.leaves(state.variables["params"])) + 1
    assert f"(tensor<{buffer_size}xf32>) -> tensor<{buffer_size}xf32>" in program


@pytest.mark.parametrize("model_name", ["simbase", "e_sa"])
def test_accelerator_code_path_matches_cpu_update(model_name, monkeypatch):
    model = make_tiny_model(model_name)
    optimizer = make_optimizer(CLIPPED_SGD_SETTINGS, 1)
    batch = make_random_batch([0, 0, 1], mask=[1, 1, 0], clip_count=20, word_count=10)
    state = initial_state(make_random_variables(model, batch), optimizer, KEY)
    objective = supervised(softmax_loss if model_name == "simbase" else cross_entropy)
    expected = Devices(1).compile(make_step(model, objective, optimizer))(state, batch)
    monkeypatch.setattr(precision, "get_platform", lambda: "gpu")
    actual = Devices(1).compile(make_step(model, objective, optimizer))(state, batch)
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], 1e-4)  # The gradient norm sums all rounding errors.


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_forward_mode_derivatives_match_finite_differences(model_name):
    model = make_tiny_model(model_name)
    batch = make_random_batch([0, 0, 1], clip_count=16 if model_name == "simbase" else 4)
    variables = make_random_variables(model, batch)
    params, unravel = ravel_pytree(variables["params"])
    direction = unravel(np.random.default_rng(1).standard_normal(len(params), np.float32))
    if model_name == "detr":  # The model stops a gradient to these, which differences would see.
        direction["boxes"] *= 0
    direction, _ = ravel_pytree(direction)

    @jax.jit  # The derivatives below then share one trace of the model.
    def compute_loss(params):
        outputs = get_prediction(model.apply({**variables, "params": unravel(params)}, batch))
        return jax.nn.logsumexp(getattr(outputs, "logits", outputs))

    @jax.jit
    def compute_derivatives(params):
        _, slope = jax.jvp(compute_loss, (params,), (direction,))
        gradient, hessian_product = jax.jvp(jax.grad(compute_loss), (params,), (direction,))
        return slope, gradient, hessian_product

    slope, gradient, hessian_product = jax.device_get(compute_derivatives(params))
    assert float(slope) == pytest.approx(float(gradient @ np.asarray(direction)), rel=1e-3)
    epsilon = 1e-4
    _, lower_gradient, _ = jax.device_get(compute_derivatives(params - epsilon * direction))
    _, upper_gradient, _ = jax.device_get(compute_derivatives(params + epsilon * direction))
    errors = abs((upper_gradient - lower_gradient) / (2 * epsilon) - hessian_product)
    assert np.median(errors) < 0.02 * np.abs(hessian_product).mean()
