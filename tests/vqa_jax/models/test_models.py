"""Tests of the invariances that all five trained QA models must have."""

import jax
import numpy as np
import pytest

from core_jax.batch import BatchOptions
from tests.helpers.tiny_runs import (
    assert_close,
    make_random_batch,
    make_random_variables,
    make_tiny_model,
)
from vqa_jax.loss import compute_answer_probabilities

MODEL_NAMES = ["attend", "e_mn", "e_vqa", "e_sa", "e_ss"]
PADDED_SIZE = 6  # The number of options, and of option words, that each question is padded to.
OPTION_VECTORS = np.random.default_rng(1).standard_normal((10, 5), np.float32)


def make_options(*questions):
    """Returns each question's options. An option is a list of word ids.

    An option's first word id also selects its sentence vector.
    """
    mask, option_indices, word_ids = np.zeros((3, len(questions), PADDED_SIZE), np.int32)
    sentences = np.zeros((len(questions), PADDED_SIZE, 5), np.float32)
    for row, options in enumerate(questions):
        mask[row, : len(options)] = 1
        sentences[row, : len(options)] = OPTION_VECTORS[[option[0] for option in options]]
        words = [word for option in options for word in option]
        word_ids[row, : len(words)] = words
        option_indices[row, : len(words)] = np.repeat(range(len(options)), list(map(len, options)))
    return BatchOptions(mask > 0, sentences, word_ids, option_indices)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_logits_ignore_padding_and_other_labels(name):
    batch = make_random_batch([0, 1, 1, 2])
    label_index = 1
    video_index = batch.video[label_index]
    clip_count = batch.clip_mask[video_index].sum()
    word_count = (batch.words[label_index] > 0).sum()
    assert clip_count < batch.clips.shape[1]
    assert word_count < batch.words.shape[1]
    unpadded_batch = make_random_batch([0])._replace(
        clips=batch.clips[video_index, None, :clip_count],
        clip_mask=np.ones((1, clip_count), bool),
        words=batch.words[label_index, None, :word_count],
        sentence=batch.sentence[label_index, None],
    )

    model = make_tiny_model(name)
    variables = make_random_variables(model, batch)
    logits = jax.jit(model.apply)(variables, batch)
    unpadded_logits = jax.jit(model.apply)(variables, unpadded_batch)
    assert_close(logits[..., label_index, :], unpadded_logits[..., 0, :])


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_option_logit_ignores_order_and_other_options(name):
    first = [1, 2]
    second = [3]
    third = [4, 5, 6]
    batch = make_random_batch([0, 0, 0])
    batch = batch._replace(
        words=batch.words[[0, 0, 0]],
        sentence=batch.sentence[[0, 0, 0]],
        options=make_options([first, second, third], [third, first, second], [second, first]),
    )
    model = make_tiny_model(name)
    logits = jax.jit(model.apply)(make_random_variables(model, batch), batch)
    logits = np.reshape(np.asarray(logits), (-1, 3, PADDED_SIZE))  # [members, labels, options]
    assert np.ptp(logits[0, 0, :3]) > 0.01
    assert_close(logits[:, 1, :3], logits[:, 0, [2, 0, 1]], 1e-4)
    assert_close(logits[:, 2, :2], logits[:, 0, [1, 0]], 1e-4)
    probabilities = np.asarray(jax.jit(compute_answer_probabilities)(logits))
    assert (probabilities[~batch.options.mask] == 0).all()
