"""Tests for resolving answers to the options of a multiple-choice question."""

import pytest

from core_jax.io.option_parsing import extract_choice


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("It barks, so the answer is (B).", "(B)."),
        ("**Answer:** B", "B"),
        ("<think>the answer is A?</think><answer>B</answer>", "B"),
        ("The best option is dog", "dog"),
        ("B. The other option is owl", "B"),
        ("B. owl", "B. owl"),
        ("A) or B)", "A) or B)"),
        ("A dog is seen", "A dog is seen"),
    ],
)
def test_extract_choice_returns_only_unambiguous_option(response, expected):
    assert extract_choice(response, ["man", "dog", "owl"]) == expected
