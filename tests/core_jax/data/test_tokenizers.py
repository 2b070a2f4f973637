"""Tests the tokenizers and the vocabulary counts."""

import pytest

from core_jax.data.tokenizers import (
    NUMBER_TOKEN,
    TOKENIZERS,
    UNKNOWN_TOKEN_ID,
    count_tokens,
    encode_option,
    tokenize_words,
)
from core_jax.schema import Pair


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("लड़की कमरे में है", ["लड़की", "कमरे", "में", "है"]),
        ("ข้าว", ["ข้", "า", "ว"]),
        ("一只狗在跑。", ["一", "只", "狗", "在", "跑"]),
        ("犬がWalkする", ["犬", "が", "walk", "す", "る"]),
        ("Player 7 at -2.5°, 3-1", ["player", "7", "at", "-2.5", "°", "3", "1"]),
        ("ＣＡＦＥ\u0301 🐕 C++", ["café", "🐕", "c", "+", "+"]),
    ],
)
def test_tokenize_words_keeps_marks_numbers_symbols(text, expected):
    assert tokenize_words(text) == expected


def test_one_number_tokenizer_replaces_numbers():
    tokens = TOKENIZERS["one_number"]("Isn't Zoë's No.3 player 1.85m?")
    assert tokens == ["isnt", "zoës", "no", NUMBER_TOKEN, "player", NUMBER_TOKEN, "m"]


def test_format_1_tokenizer_matches_stored_vocabularies():
    assert TOKENIZERS["format_1"]("लड़की 7 一只狗") == ["लड", "क", NUMBER_TOKEN, "一只狗"]


def test_count_tokens_adds_no_positional_tokens_for_distinct_options():
    label = Pair(0, "v", "Is it 5?", options=("a cat", "2 dogs"))
    counts = count_tokens([label], "one_number")
    assert set(counts) == {"is", "it", NUMBER_TOKEN, "a", "cat", "2", "dogs"}


def test_count_tokens_reproduces_vocabulary_of_older_formats():
    label = Pair(0, "v", "Which?", options=("1", "2", "?"))
    counts = count_tokens([label], "one_number", distinguish_options=False)
    assert counts == {"which": 1, NUMBER_TOKEN: 2}


def test_encode_option_falls_back_to_number_token():
    assert encode_option("3 red owls", {NUMBER_TOKEN: 2, "owls": 3}) == [2, UNKNOWN_TOKEN_ID, 3]
