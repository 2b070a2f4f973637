import flax.linen as nn
import jax
import numpy as np
import pytest

from core_jax.errors import UserError
from morp_jax.models.tan2d import MapConvolution, Tan2d, build_moment_map
from tests.helpers.tiny_runs import assert_close, make_random_batch


def test_moment_map_holds_maximum_of_each_span():
    segments = np.random.default_rng(0).random((2, 5, 3), np.float32)
    expected = np.zeros((2, 5, 5, 3))
    for start, end in zip(*np.triu_indices(5)):
        expected[:, start, end] = segments[:, start : end + 1].max(axis=1)
    assert_close(jax.jit(build_moment_map)(segments), expected)


def test_map_convolution_matches_flax_on_masked_map():
    rng = np.random.default_rng(0)
    cells = rng.standard_normal((2, 4, 4, 3), np.float32)
    mask = np.triu(np.ones((4, 4), bool))
    kernel = rng.standard_normal((3, 3, 3, 2), np.float32)
    variables = {"params": {"kernel": kernel, "bias": np.float32([1, 2])}}
    actual = jax.jit(MapConvolution(2, 3).apply)(variables, cells, mask)
    assert_close(actual, jax.jit(nn.Conv(2, (3, 3)).apply)(variables, cells * mask[..., None]))


# 16 segments give all 136 spans. The paper's sparse sampling of 64 segments gives 1,104.
@pytest.mark.parametrize(("clip_count", "candidate_count"), [(32, 136), (128, 1104)])
def test_tan2d_builds_at_published_size(clip_count, candidate_count):
    model = Tan2d(10, fusion_width=512, width=512, layers=8, kernel_size=5)
    batch = make_random_batch([0], clip_count=clip_count)
    outputs, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), batch)
    assert outputs.logits.shape == (1, candidate_count)
    parameter_count = sum(array.size for array in jax.tree.leaves(variables))
    assert parameter_count == pytest.approx(8 * 25 * 512**2, rel=0.01)


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [({"stride": 3}, "stride is 3.*8 clips"), ({"kernel_size": 4}, "kernel_size is 4.*odd")],
)
def test_tan2d_rejects_invalid_field(fields, expected_error):
    with pytest.raises(UserError, match=expected_error):
        jax.eval_shape(Tan2d(10, **fields).init, jax.random.key(0), make_random_batch([0]))
