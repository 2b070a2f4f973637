import jax
import numpy as np
import pytest

from core_jax.errors import UserError
from morp_jax.models.vslnet import VslNet, convolve_depthwise
from tests.helpers.tiny_runs import (
    assert_close,
    make_random_batch,
    make_random_variables,
    make_tiny_model,
)

# The second label has no tokens, as when `sift` has dropped its query.
BATCH = make_random_batch([0, 1])._replace(token_mask=np.arange(4) < np.array([[2], [0]]))
MODEL = make_tiny_model("vslnet")
apply_model = jax.jit(MODEL.apply)


@pytest.fixture(scope="module")
def variables():
    return make_random_variables(MODEL, BATCH)


def test_vslnet_ignores_padding_tokens(variables):
    outputs = apply_model(variables, BATCH)
    assert np.isfinite(outputs["prediction"].logits).all()
    tokens = np.where(BATCH.token_mask[..., None], BATCH.tokens, 9)
    assert_close(apply_model(variables, BATCH._replace(tokens=tokens)), outputs)


def test_vslnet_span_logits_match_formula(variables):
    outputs = jax.device_get(apply_model(variables, BATCH))
    candidates = outputs["prediction"]
    log_highlights = -np.logaddexp(0, -candidates.saliency)
    assert len(candidates.anchors) == 36
    for index, (start, end) in enumerate(np.rint(8 * candidates.anchors).astype(int)):
        expected = outputs["start_logits"][:, start] + outputs["end_logits"][:, end - 1]
        expected += log_highlights[:, start:end].mean(axis=1)
        assert_close(candidates.logits[:, index], expected)


def test_depthwise_convolution_matches_numpy():
    rng = np.random.default_rng(0)
    states = rng.standard_normal((1, 6, 2), np.float32)
    kernel = rng.standard_normal((3, 2), np.float32)
    expected = [np.correlate(states[0, :, index], kernel[:, index], "same") for index in range(2)]
    assert_close(jax.jit(convolve_depthwise)(states, kernel)[0], np.transpose(expected))


def test_vslnet_rejects_width_not_divisible_by_heads():
    with pytest.raises(UserError, match=r"heads is 4, .*width, which is 30"):
        jax.eval_shape(VslNet(10, width=30, heads=4).init, jax.random.key(0), BATCH)
