"""Tests `detr`, `moment_detr` and `qd_detr` without training them."""

import functools

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from core_jax.errors import UserError
from morp_jax.matching_loss import NEGATIVE_SALIENCY_KEY
from morp_jax.models.detr_baseline import append_temporal_endpoints
from morp_jax.models.detr_layers import MASKED_LOGIT
from morp_jax.models.moment_detr import MomentDetr
from morp_jax.models.qd_detr import QdDetr, select_negative_texts
from tests.helpers.tiny_runs import (
    assert_close,
    make_random_batch,
    make_random_variables,
    make_tiny_model,
)

MODELS = {name: make_tiny_model(name) for name in ("detr", "moment_detr", "qd_detr")}
DROPOUT_FIELDS = ("dropout", "input_dropout", "text_dropout", "projection_dropout")
LABEL_FIELDS = ("video", "label_id", "mask", "words", "sentence", "tokens", "token_mask")
BATCH = make_random_batch([0, 0, 1, 2, 2], mask=[1, 1, 1, 1, 0])
KEY = np.uint32([1, 2])


@functools.cache
def make_apply_function(model_name):
    """Returns a function from a batch to the model's evaluation outputs and sown values."""
    model = MODELS[model_name]
    apply = jax.jit(functools.partial(model.apply, train=False, mutable="intermediates"))
    return functools.partial(apply, make_random_variables(model, BATCH))


def select_labels(batch, indices):
    return batch._replace(**{name: getattr(batch, name)[indices] for name in LABEL_FIELDS})


@pytest.mark.parametrize(
    ("model_name", "expected_shapes"),
    [
        ("detr", [(4, 4), (4, 8), (8, 4), (8, 8)]),
        ("moment_detr", [(4, 4), (4, 12), (12, 12)]),
        ("qd_detr", [(4, 4), (4, 8), (8, 4), (9, 9)]),
    ],
)
def test_model_sows_attention_of_every_layer(model_name, expected_shapes):
    _, collections = jax.device_get(make_apply_function(model_name)(BATCH))
    sown = flatten_dict(collections["intermediates"])
    assert {path[-1] for path in sown} == {"attention"}
    weights = jax.tree.leaves(sown)
    assert sorted(array.shape for array in weights) == [(5, 2, *shape) for shape in expected_shapes]
    for array in weights:
        assert_close(array.sum(axis=-1), 1)


@pytest.mark.parametrize("model_name", MODELS)
def test_model_ignores_padding_tokens(model_name):
    apply = make_apply_function(model_name)
    tokens = np.where(BATCH.token_mask[..., None], BATCH.tokens, BATCH.tokens[..., ::-1])
    assert not BATCH.token_mask.all()
    assert_close(apply(BATCH._replace(tokens=tokens))[0], apply(BATCH)[0])


@pytest.mark.parametrize("model_name", MODELS)
def test_prediction_depends_only_on_own_text(model_name):
    apply = make_apply_function(model_name)
    tokens = BATCH.tokens.copy()
    tokens[0] *= -1
    logits = np.asarray(apply(BATCH)[0]["prediction"].logits)
    new_logits = np.asarray(apply(BATCH._replace(tokens=tokens))[0]["prediction"].logits)
    assert (new_logits != logits).any(axis=1).tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("model_class", [MomentDetr, QdDetr])
def test_model_embeds_words_without_text_encoder(model_class):
    batch = BATCH._replace(sentence=BATCH.sentence[:, :0], tokens=None, token_mask=None)
    outputs, variables = jax.eval_shape(model_class(10).init_with_output, KEY, batch)
    assert variables["params"]["Tokens_0"]["words"]["embedding"].shape == (10, 256)
    assert [layer.regressed.shape for layer in outputs["layers"]] == [(5, 10, 2)] * 2
    assert NEGATIVE_SALIENCY_KEY not in outputs


def test_baseline_rejects_width_not_divisible_by_heads():
    with pytest.raises(UserError, match="width is 30"):
        QdDetr(10, width=30)


def test_append_temporal_endpoints_adds_clip_start_and_end():
    features = append_temporal_endpoints(np.ones((1, 2, 4), np.float32))
    assert_close(features, np.array([[[0.5] * 4 + [0, 0.5], [0.5] * 4 + [0.5, 1]]]))


def test_negative_saliency_equals_saliency_of_selected_text():
    model = MODELS["qd_detr"].clone(**dict.fromkeys(DROPOUT_FIELDS, 0.0))
    apply = jax.jit(functools.partial(model.apply, train=True, rngs={"dropout": KEY}))
    # With two valid labels, each is the other's negative.
    batch = BATCH._replace(mask=np.array([1, 0, 1, 0, 0], bool))
    outputs = jax.device_get(apply(make_random_variables(model, batch), batch))

    apply_in_evaluation = make_apply_function("qd_detr")
    swapped_batch = select_labels(batch, [2, 1, 0, 3, 4])._replace(video=batch.video)
    expected = np.asarray(apply_in_evaluation(swapped_batch)[0]["prediction"].saliency)
    assert_close(outputs[NEGATIVE_SALIENCY_KEY][batch.mask], expected[batch.mask])
    assert (outputs[NEGATIVE_SALIENCY_KEY][~batch.mask] == MASKED_LOGIT).all()
    assert_close(outputs["prediction"], apply_in_evaluation(batch)[0]["prediction"])


@jax.jit
def sample_negative_texts(batch):
    """Returns the results of `select_negative_texts` for 64 keys."""
    keys = jax.random.split(KEY, 64)
    return jax.vmap(select_negative_texts, (None, 0))(batch, keys)


@pytest.mark.parametrize(
    ("first_words", "expected_indices"),
    [([1, 2, 3, 4, 5], {2, 3}), ([1, 2, 1, 4, 5], {3}), ([1, 2, 3, 0, 5], {2})],
    ids=["same_video_and_padding", "same_text", "no_text"],
)
def test_select_negative_texts_excludes_ineligible_labels(first_words, expected_indices):
    words = np.zeros_like(BATCH.words)
    words[:, 0] = first_words
    indices, has_negative = jax.device_get(sample_negative_texts(BATCH._replace(words=words)))
    assert set(indices[:, 0]) == expected_indices
    assert (has_negative == BATCH.mask).all()


def test_select_negative_texts_finds_none_in_single_video():
    _, has_negative = sample_negative_texts(BATCH._replace(video=np.zeros(5, np.int32)))
    assert not np.any(has_negative)


def test_select_negative_texts_is_independent_of_label_order():
    order = np.array([3, 4, 0, 2, 1])
    indices, _ = jax.device_get(sample_negative_texts(BATCH))
    reordered_indices, _ = jax.device_get(sample_negative_texts(select_labels(BATCH, order)))
    np.testing.assert_array_equal(order[reordered_indices], indices[:, order])
