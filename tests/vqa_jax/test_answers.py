"""Tests of answer normalization and of the answer vocabulary."""

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from vqa_jax.answers import normalize_answer, select_frequent_answers

WORDS = ["The", "a", "of", "2", "3.", "ten", "Dog,", "!", "and", "B", "team"]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" Yes. ", "yes"),
        ("NO", "no"),
        ("The  man's CAFE\u0301", "man's café"),
        ("a piece of paper", "piece paper"),
        ("in the kitchen", "kitchen"),
        ("the", "the"),
        ("?", "?"),
        ("2 to 3", "2 to 3"),
        ("one and a half", "one and a half"),
        ("the 1.5, -2 and .5", "1.5 -2 and .5"),
        ("turns it off", "turns it off"),
        ("A and B", "a and b"),
        ("vitamin A", "vitamin a"),
        ("the Vitamin A pills", "vitamin a pills"),
        ("logs in", "logs in"),
        ("at 9 am", "9 am"),
    ],
)
def test_normalize_answer_removes_only_meaningless_parts(answer, expected):
    assert normalize_answer(answer) == expected


@seed(0)
@given(st.lists(st.sampled_from(WORDS), min_size=1))
def test_normalize_answer_is_nonempty_and_idempotent(words):
    normalized = normalize_answer(" ".join(words))
    assert normalized
    assert normalize_answer(normalized) == normalized


def test_select_frequent_answers_returns_most_frequent_spelling():
    answers = ["cat", "cat", "cat", "dog", "a Dog", "a Dog", "the dog", "bird"]
    assert select_frequent_answers(answers, max_count=2) == ["a Dog", "cat"]
