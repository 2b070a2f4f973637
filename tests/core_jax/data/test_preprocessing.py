"""Tests the standardization, the text encoding and the stored form of `Preprocessor`."""

import json

import numpy as np

from core_jax.data.preprocessing import MAX_WORDS_PER_TEXT, Preprocessor, Standardizer

PREPROCESSOR = Preprocessor(
    4,
    False,
    ("<pad>", "<unknown>", "cat"),
    Standardizer(np.float32([1]), np.float32([2])),
    Standardizer(np.float32([3]), np.float32([4])),
)


def test_standardizer_bounds_column_that_is_constant_in_training():
    rows = np.column_stack([np.random.default_rng(0).normal(size=100), np.zeros(100)])
    assert abs(Standardizer.fit(rows)(np.array([0.0, 1.0]))[1]) < 10


def test_encode_texts_maps_unknown_word_or_empty_text_to_unknown_id():
    assert PREPROCESSOR.encode_texts(["a cat", "?"]).to_padded().tolist() == [[1, 2], [1, 0]]


def test_encode_texts_truncates_long_text_with_warning(caplog):
    assert PREPROCESSOR.encode_texts(["cat " * 500]).shape == (1, MAX_WORDS_PER_TEXT)
    assert "cut to their first" in caplog.text


def test_preprocessor_round_trips_through_stored_form():
    stored = (
        '{"clips": 4, "stretch": false, "vocabulary": ["<pad>", "<unknown>", "cat"], '
        '"video_scale": [[1.0], [2.0]], "text_scale": [[3.0], [4.0]], "tokenizer": "words", '
        '"fields": {}, "option_scale": null}'
    )
    assert json.dumps(PREPROCESSOR.to_json()) == stored
    assert Preprocessor.from_json(json.loads(stored)) == PREPROCESSOR
