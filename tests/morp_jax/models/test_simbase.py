import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from core_jax.data.preprocessing import Standardizer, UnscaledFeatures
from morp_jax.models.simbase import SimBase, VideoBranch
from tests.helpers.tiny_runs import (
    assert_close,
    make_random_batch,
    make_random_variables,
    make_tiny_model,
)


def test_simbase_has_published_size():
    batch = make_random_batch([0])._replace(
        clips=np.zeros((1, 128, 768)), sentence=np.zeros((1, 384))
    )
    outputs, variables = jax.eval_shape(SimBase(10).init_with_output, jax.random.key(0), batch)
    assert outputs.regressed.shape == (1, 315, 2)
    parameter_count = sum(array.size for array in jax.tree.leaves(variables["params"]))
    assert parameter_count == pytest.approx(4.2e6, rel=0.02)


def test_video_branch_matches_separate_layers_with_gradients():
    batch = make_random_batch([0, 0, 1, 0])
    params = make_random_variables(VideoBranch(5), batch.clips)["params"]

    def compute_fused_loss(params):
        outputs = VideoBranch(5).apply({"params": params}, batch.clips)[batch.video]
        return jnp.sin(outputs).sum()

    def compute_reference_loss(params):
        conv_params = {"kernel": params["conv_kernel"], "bias": params["conv_bias"]}
        hidden = nn.Conv(5, 3).apply({"params": conv_params}, batch.clips[batch.video])
        return jnp.sin(hidden @ params["linear_kernel"] + params["linear_bias"]).sum()

    actual = jax.jit(jax.value_and_grad(compute_fused_loss))(params)
    expected = jax.jit(jax.value_and_grad(compute_reference_loss))(params)
    assert_close(actual, expected, 1e-4)


def test_simbase_unit_clips_are_independent_of_standardization():
    batch = make_random_batch([0, 1])
    # The values must lie within the range of a vector of length 1.
    batch = batch._replace(clips=(batch.clips + 1) / 10)
    video_standardizer = Standardizer.fit(batch.clips[0] * 3 + 0.1)
    unscaled = UnscaledFeatures(video_standardizer, Standardizer.fit(batch.sentence))
    reference_model = make_tiny_model("simbase").clone(unit_clips=False)
    model = reference_model.clone(unit_clips=True, unscaled=unscaled)
    variables = make_random_variables(reference_model, batch)

    unit_clips = batch.clips / np.linalg.norm(batch.clips, axis=-1, keepdims=True)
    expected = jax.jit(reference_model.apply)(variables, batch._replace(clips=unit_clips))
    actual = jax.jit(model.apply)(variables, batch._replace(clips=video_standardizer(batch.clips)))
    assert_close(actual, expected, 1e-4)
