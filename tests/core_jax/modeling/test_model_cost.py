"""Compares the parameter and FLOP counts with counts by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from core_jax.convolution import Conv
from core_jax.kernels.fourier_convolution import should_use_fourier
from core_jax.modeling.model_cost import count_flops, record_model_cost
from core_jax.products import Dense
from core_jax.training.stage_files import RunCost, read_run_cost
from tests.helpers.minimal_trainer import CLIP_COUNT, FEATURE_WIDTH, make_minimal_trainer


class ProjectionModel(nn.Module):
    """Projects the clips and the sentence to 5 columns, and returns their dot products."""

    @nn.compact
    def __call__(self, batch):
        clips = Dense(5)(batch.clips)[batch.video]
        return jnp.einsum("lcw,lw->lc", clips, nn.Dense(5, use_bias=False)(batch.sentence))


class PairModel(nn.Module):
    """Needs an even number of labels."""

    def __call__(self, batch):
        return batch.sentence.reshape(-1, 2, FEATURE_WIDTH)


def test_flop_count_of_convolution_ignores_cpu_kernel():
    step_count, width = 64, 512
    assert should_use_fourier(step_count, width, False)
    inputs = jax.ShapeDtypeStruct((2, step_count, width), jnp.float32)
    layer = Conv(width, kernel_size=5)
    variables = jax.eval_shape(layer.init, jax.random.key(0), inputs)
    assert count_flops(layer.apply, variables, inputs) == 2 * (2 * step_count) * 5 * width * width


def test_flop_count_follows_control_flow_and_skips_dead_code():
    def compute(x):
        _ = x @ x
        x, _ = jax.lax.scan(lambda carry, _: (jax.checkpoint(jnp.dot)(carry, x), None), x, length=7)
        return jax.lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x @ x @ x)

    assert count_flops(compute, np.ones((3, 3), np.float32)) == (7 + 2) * 2 * 3**3


def test_model_cost_is_for_one_label_on_several_devices(tmp_path):
    trainer = make_minimal_trainer(tmp_path, 16, ProjectionModel, devices=2)
    record_model_cost(trainer, trainer.initialize_variables(jax.random.key(0)))
    multiply_adds = (CLIP_COUNT + 1) * FEATURE_WIDTH * 5 + CLIP_COUNT * 5
    assert read_run_cost(trainer.workdir) == RunCost(2 * FEATURE_WIDTH * 5 + 5, 2 * multiply_adds)


def test_model_cost_omits_flops_of_model_that_needs_more_labels(tmp_path, caplog):
    trainer = make_minimal_trainer(tmp_path, 16, PairModel, devices=1)
    record_model_cost(trainer, {})
    assert read_run_cost(trainer.workdir) == RunCost(parameter_count=0)
    assert "cannot be counted" in caplog.text
