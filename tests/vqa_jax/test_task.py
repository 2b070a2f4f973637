"""Tests of the QA task's answer vocabulary and stored fields."""

import dataclasses
import types

import numpy as np
import pytest

from core_jax.errors import UserError
from core_jax.schema import Pair
from vqa_jax.task import QA


def test_stored_keys_cover_every_field():
    assert list(QA.stored_keys) == [field.name for field in dataclasses.fields(QA)]


def test_merge_pretrained_task_appends_new_answers():
    pretrained = QA(["red", "the dog"])
    merged = QA(["blue", "A dog.", "pink"]).merge_pretrained_task(pretrained)
    assert merged.answers == ["red", "the dog", "blue", "pink"]


def test_decode_normalizes_over_allowed_classes():
    task = QA(["red", "yes", "blue", "No"], allowed_classes=[3, 1])
    decoded = task.decode(np.log([[90.0, 1, 6, 3]]))
    assert decoded.classes.tolist() == [[3, 1]]
    assert decoded.probabilities.tolist()[0] == pytest.approx([0.75, 0.25])


def test_find_option_classes_normalizes_options():
    assert QA(["red", "yes", "blue", "No"]).find_option_classes(["no", "Yes."]) == [3, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [(["yes", "maybe"], "'maybe' is not among its 2 answers"), (["no", "No."], "the same answer")],
)
def test_find_option_classes_rejects_invalid_options(options, message):
    with pytest.raises(UserError, match=message):
        QA(["yes", "no"]).find_option_classes(options)


def test_decode_requires_a_logit_for_each_answer():
    task = QA(["red", "blue"])
    assert task.decode(np.log([[1.0, 3, 9]])).probabilities[0].tolist() == pytest.approx(
        [0.75, 0.25]
    )
    with pytest.raises(UserError, match="returns 1 logits for each label, and there are 2 answers"):
        task.decode(np.zeros((1, 1)))


@pytest.mark.parametrize("logits", [[1.0, 2.0], [3.0, 2.0, 1.0, 0.0]])
def test_ranked_refuses_missing_or_unmasked_options(logits):
    task = QA([])
    split = types.SimpleNamespace(labels=[Pair(7, "v", "which", "a", options=("a", "b", "c"))])
    with pytest.raises(UserError, match="do not match the 3 options of question 7"):
        task.ranked(task.decode(np.array([logits])), split)
