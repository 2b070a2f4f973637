"""Tests the mode flag and the sown attention of the built-in models, by tracing only."""

import functools

import flax.linen as nn
import jax
import pytest
from flax.traverse_util import flatten_dict

from core_jax.layers import BatchNorm, Dropout
from morp_jax.task import Moments
from tests.helpers.tiny_runs import make_random_batch, make_tiny_model

# 3 labels, 2 videos, 8 clips and 4 words.
BATCH = make_random_batch([0, 0, 1])
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "model_name",
    [
        "span",
        "simbase",
        "detr",
        "moment_detr",
        "qd_detr",
        "tan2d",
        "vslnet",
        "attend",
        "e_vqa",
        "e_sa",
    ],
)
def test_model_passes_mode_to_every_layer(model_name):
    modes = []

    def record_mode(method, arguments, keywords, context):
        if isinstance(context.module, Dropout | BatchNorm) and context.method_name == "__call__":
            modes.append(arguments[2] if len(arguments) > 2 else keywords.get("train"))
        return method(*arguments, **keywords)

    with nn.intercept_methods(record_mode):
        jax.eval_shape(functools.partial(make_tiny_model(model_name).init, train=False), KEY, BATCH)
    assert modes
    assert all(mode is False for mode in modes)


def test_subclass_without_mode_flag_trains_with_dropout():
    class Subclass(Moments.models["tan2d"]):
        def __call__(self, batch):
            return super().__call__(batch)

    model = Subclass(10, layers=0, fusion_width=4)

    @jax.jit
    def compute_logits():
        variables = model.init(jax.random.key(0, impl="rbg"), BATCH)
        return [model.apply(variables, BATCH, rngs=rngs).logits for rngs in ({}, {"dropout": KEY})]

    evaluation_logits, training_logits = compute_logits()
    assert (evaluation_logits != training_logits).any()


@pytest.mark.parametrize(
    ("model_name", "expected_shapes"),
    [
        ("attend", {"attention": [(2, 3, 1, 8)]}),
        ("e_mn", {"attention": [(3, 8), (3, 8)]}),
        ("e_sa", {"attention": [(3, 4, 8)]}),
        (
            "vslnet",
            {
                "context_query/attention": [(3, 8, 4)],
                "highlighting/attention": [(3, 4)],
                "encoder/attention": [(2, 2, 8, 8), (3, 2, 4, 4)],
            },
        ),
    ],
)
def test_model_sows_attention_with_documented_shape(model_name, expected_shapes):
    model = make_tiny_model(model_name)
    variables = jax.eval_shape(lambda: model.init(KEY, BATCH, mutable=True))
    sown = flatten_dict(variables["intermediates"], sep="/")
    shapes = {path: [array.shape for array in arrays] for path, arrays in sown.items()}
    assert shapes == expected_shapes
