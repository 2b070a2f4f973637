"""Tests for reading the times of a question as its clip or as its evidence."""

import pytest

from core_jax.schema import Pair

STAR_CHOICES = [{"choice_id": 0, "choice": "sit"}, {"choice_id": 1, "choice": "run"}]


@pytest.mark.parametrize(
    ("option_columns", "second_question", "overrides", "expected_role"),
    [
        ({"options": ["sit", "run"]}, "next", {}, "clip"),  # The answer depends on the times.
        ({"options": ["sit", "run"]}, "last", {}, "evidence"),
        ({"candidates": ["sit", "run"]}, "last", {}, "clip"),  # MVBench.
        ({"choices": STAR_CHOICES}, "last", {}, "clip"),
        ({}, "last", {"clip_start": ["start"], "clip_end": ["end"]}, "clip"),
        ({}, "next", {"evidence_start": ["start"], "evidence_end": ["end"]}, "evidence"),
    ],
)
def test_times_become_clip_or_evidence(
    qa_reader, caplog, option_columns, second_question, overrides, expected_role
):
    rows = [
        {"video": "v", "question": "next", "answer": "sit", "start": 1, "end": 8},
        {"video": "v", "question": second_question, "answer": "run", "start": 15, "end": 22},
    ]
    annotations = qa_reader([row | option_columns for row in rows], "a.jsonl", overrides=overrides)
    label = annotations.labels[1]
    if expected_role == "clip":
        assert (label.clip, label.evidence) == ((15, 22), ())
    else:
        assert (label.clip, label.evidence) == (None, ((15, 22),))
    assert f"{expected_role}_start=start, " in caplog.text


def test_times_from_label_page_are_evidence(qa_reader):
    lines = ["qid,video,question,answer,start,end,duration", "1,v,q,A,1,8,30", "2,v,q,B,15,22,30"]
    label = qa_reader("\n".join(lines)).labels[1]
    assert (label.answer, label.clip, label.evidence) == ("B", None, ((15, 22),))


def test_invalid_clip_rejects_question(qa_reader):
    text = "video,question,answer,clip_start,clip_end\nv,q,no,5,2\nv,r,no,,\nv,s,no,40,50"
    annotations = qa_reader(text)
    labels = [annotations.clip_to_duration(label, 30) for label in annotations.labels]
    assert labels == [Pair(1, "v", "r", "no"), None]
    assert [label.qid for label in annotations.rejected_labels] == [0, 2]
