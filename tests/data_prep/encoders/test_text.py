"""Tests of `TextEncoder` against the PyTorch models of transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import normalize

from core_jax.errors import UserError
from data_prep.encoders.names import DEFAULT_TEXT_ENCODER, DEFAULT_VIDEO_ENCODER
from data_prep.encoders.registry import load_text_encoder
from tests.helpers.tiny_media import (
    LETTERS,
    require_pretrained_model,
    save_bert,
    save_contrastive_model,
    save_json,
)

TEXTS = ["a b", "c", "z y x w v u t s r q p o n m l k j i h g", "a b"]
TWO_LETTER_TEXTS = [f"{first} {second}" for first in "abcde" for second in LETTERS]
NATURAL_TEXTS = ["A person opens the door.", "Café, naïve: 3 cats/dogs!"]


@torch.no_grad()
def compute_bert_reference(name, texts, use_cls_token=False, **tokenizer_options):
    """Returns transformers' unit vectors, pooled by their mean or from the first token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(texts, padding=True, return_tensors="pt", **tokenizer_options)
    hidden_states = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    if use_cls_token:
        return normalize(hidden_states[:, 0])
    return normalize((hidden_states * inputs.attention_mask[..., None]).sum(1))


@torch.no_grad()
def compute_contrastive_reference(name, texts, max_length):
    """Returns transformers' unit vectors for a CLIP or SigLIP model."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(texts, padding="max_length", truncation=True, max_length=max_length)
    model = transformers.AutoModel.from_pretrained(name)
    return normalize(model.get_text_features(torch.tensor(inputs.input_ids)).pooler_output)


@pytest.mark.parametrize("architecture", ["BertModel", "BertForMaskedLM", "XLMRobertaModel"])
def test_bert_encoder_matches_transformers(tmp_path, architecture):
    name = save_bert(tmp_path, architecture)
    vectors = load_text_encoder(name).encode_texts(TEXTS)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, compute_bert_reference(name, TEXTS), atol=1e-5)


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_contrastive_encoder_matches_transformers(tmp_path, model_type):
    save_contrastive_model(tmp_path, model_type)
    encoder = load_text_encoder(str(tmp_path))
    expected = compute_contrastive_reference(tmp_path, TEXTS, max_length=18)
    np.testing.assert_allclose(encoder.encode_texts(TEXTS), expected, atol=1e-5)
    assert encoder.encode_texts([]).shape == (0, encoder.width) == (0, expected.shape[1])


def test_pretrained_minilm_matches_transformers():
    name = require_pretrained_model(DEFAULT_TEXT_ENCODER)
    vectors = load_text_encoder(name).encode_texts(NATURAL_TEXTS)
    np.testing.assert_allclose(vectors, compute_bert_reference(name, NATURAL_TEXTS), atol=1e-5)


def test_pretrained_siglip_matches_transformers():
    name = require_pretrained_model(DEFAULT_VIDEO_ENCODER)
    vectors = load_text_encoder(name).encode_texts(NATURAL_TEXTS)
    expected = compute_contrastive_reference(name, NATURAL_TEXTS, max_length=64)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


@pytest.mark.parametrize("keep_case", [False, True])
def test_cased_siglip_lowercases_unless_keep_case(tmp_path, keep_case):
    save_contrastive_model(tmp_path, "siglip")
    tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a", "A"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(tmp_path)
    uppercase, lowercase = load_text_encoder(str(tmp_path), keep_case).encode_texts(["A", "a"])
    assert np.allclose(uppercase, lowercase) != keep_case


def test_frequent_length_gets_less_padding_with_equal_vectors(tmp_path, monkeypatch):
    monkeypatch.setattr("data_prep.encoders.text.CPU_TOKENS_PER_BATCH", 64)
    name = save_bert(tmp_path)
    encoder = load_text_encoder(name)
    texts = [*TEXTS, "a b c d", *TWO_LETTER_TEXTS]
    text_counts = Counter(map(len, encoder._tokenize_texts(texts)))
    assert encoder._compute_padded_lengths(text_counts) == {3: 4, 4: 4, 6: 16, 22: 26}
    expected = compute_bert_reference(name, texts)
    np.testing.assert_allclose(encoder.encode_texts(texts), expected, atol=1e-5)


def test_long_text_is_truncated_with_warning(tmp_path, caplog):
    name = save_bert(tmp_path)
    save_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 8})
    save_json(tmp_path / "1_Pooling" / "config.json", {"pooling_mode_cls_token": True})
    texts = [*TEXTS, *TWO_LETTER_TEXTS]  # More than one batch.
    expected = compute_bert_reference(
        name, texts, use_cls_token=True, truncation=True, max_length=8
    )
    np.testing.assert_allclose(load_text_encoder(name).encode_texts(texts), expected, atol=1e-5)
    assert "at most 8 tokens, so 1 longer text(s) were truncated" in caplog.text
    assert "z y x" in caplog.text


def test_load_text_encoder_rejects_pickled_weights(tmp_path):
    name = save_bert(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled weights are never loaded"):
        load_text_encoder(name)


def test_load_text_encoder_rejects_missing_tokenizer(tmp_path):
    name = save_bert(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="no tokenizer"):
        load_text_encoder(name)


def test_load_text_encoder_rejects_other_architecture(tmp_path):
    save_json(tmp_path / "config.json", {"model_type": "t5"})
    with pytest.raises(UserError, match="is a t5 model"):
        load_text_encoder(str(tmp_path))


def test_load_text_encoder_rejects_missing_directory(tmp_path):
    with pytest.raises(UserError, match="is not a directory"):
        load_text_encoder(str(tmp_path / "absent"))
