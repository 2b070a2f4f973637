"""Tests for review files that correct the answers of multiple-choice questions."""

import pytest

from core_jax.errors import UserError
from core_jax.label_noise.review import apply_review
from core_jax.schema import Pair

QUESTIONS = [
    Pair(0, "v", "who", "a dog", options=("a man", "a dog", "an owl")),
    Pair(1, "w", "where", "home", options=("home", "work")),
]
REVIEW_TEMPLATE = "qid,verdict,corrected_answer\n0,,c\n1,corrected,{}"


def test_apply_review_resolves_option_letter_or_text(tmp_path):
    path = tmp_path / "audit.csv"
    path.write_text(REVIEW_TEMPLATE.format("Work"))
    labels, _ = apply_review(QUESTIONS, path, {})
    assert [label.answer for label in labels] == ["an owl", "work"]


def test_apply_review_refuses_answer_that_is_no_option(tmp_path):
    path = tmp_path / "audit.csv"
    path.write_text(REVIEW_TEMPLATE.format("school"))
    with pytest.raises(UserError, match="line 3: corrected_answer must be an option's"):
        apply_review(QUESTIONS, path, {})
