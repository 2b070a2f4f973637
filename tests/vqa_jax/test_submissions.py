"""Tests of the benchmarks' submission formats."""

from core_jax.schema import Pair
from vqa_jax.answers import Answer, Evidence
from vqa_jax.submissions import build_qa_submissions


def test_build_qa_submissions_includes_unanswered_questions():
    options = ("red", "blue")
    labels = [
        Pair("v_1", "v", "which", "blue", options=options, source_qid="1"),
        Pair("w_1", "w", "which", "red", options=options, source_qid="1"),
        Pair("w_2", "w", "", source_qid="2"),  # Rejected before its options were read.
    ]
    answers = [Answer.from_fields("red", 0.9, 0, Evidence(1, 2, 0.5))]
    assert build_qa_submissions(labels, answers) == {
        ".json": {
            "v_1": {"prediction": 0, "answer": 1},
            "w_1": {"prediction": None, "answer": 0},
            "w_2": {"prediction": None, "answer": -1},
        },
        ".ground.json": {"v_1": (1, 2), "w_1": (-1, -1), "w_2": (-1, -1)},
    }
