"""Tests for reading question-answer annotations."""

import json

import pytest

from core_jax.errors import UserError
from core_jax.schema import Pair

ACTIVITYNET_QUESTIONS = [
    {"video_name": "v", "question": qid, "question_id": qid} for qid in ("a", "b", "c")
]


def test_read_qa_joins_question_and_answer_files(qa_reader, tmp_path):
    (tmp_path / "val_q.json").write_text(json.dumps(ACTIVITYNET_QUESTIONS))
    answers = [{"answer": 2 * qid, "type": 0, "question_id": qid} for qid in ("c", "a")]
    annotations = qa_reader(json.dumps(answers), "val_a.json")
    assert annotations.labels == [Pair("a", "v", "a", "aa", "0"), Pair("c", "v", "c", "cc", "0")]
    assert [(row.qid, row.cause) for row in annotations.rejected_rows] == [("b", "no answer")]


def test_read_qa_requires_answer_file(qa_reader):
    with pytest.raises(UserError, match=r"val_a\.json: no such file"):
        qa_reader(json.dumps(ACTIVITYNET_QUESTIONS), "val_q.json")


def test_read_qa_rejects_rows_with_invalid_choice(qa_reader):
    rows = ["v,q,0,a,b,c", "v,q,2,a,,c", "v,q,1,a,,c", "v,q,7,a,b,c", "v,q,0,a,a,", "v,q,no,,,"]
    annotations = qa_reader("\n".join(["video,question,answer,a0,a1,a2", *rows]))
    _, label = annotations.labels
    assert (label.answer, label.canonical_options) == ("c", ("a", "c"))
    assert [row.cause for row in annotations.rejected_rows] == [
        *["the answer is none of the options"] * 2,
        *["fewer than two different options, in a multiple-choice file"] * 2,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("video_id,video_name,question,answer\n1,a,q,no", "both video_id and video_name could be"),
        ("video,question,first,second,answer\nv,q,man,dog,B", "refer to options, but none"),
        ("video,question,ending0,ending1,answer\nv,q,man,dog,1", "refer to options, but none"),
        ("video,question,answer\nv,(A) man or (B) dog,(B) dog", "refer to options, but none"),
        ("video,question,answer_idx\nv,q,2", "refer to options, but none"),
        ('video,question,options,answer\nv,q,"man, dog",dog', "neither a list of options nor"),
        ("video,question,a0,a1,answer\nv,q,man,dog,17", "not the text, letter or index"),
        ("video,question,a0,a1,answer,answer_idx\nv,q,man,dog,dog,0", "name different options"),
        ("id,video,question,answer\n1,v,q,no\n1,v,r,no\n1,v,s,no", "reuse the qid of another"),
    ],
)
def test_read_qa_refuses_ambiguous_file_with_column_hint(qa_reader, text, message):
    with pytest.raises(UserError, match=f"{message}.*--column"):
        qa_reader(text)


def test_read_qa_uses_youtube_id_of_video_mme(qa_reader):
    row = {
        "video_id": "001",
        "duration": "short",
        "videoID": "xyz",
        "question_id": "001-1",
        "task_type": "Counting",
        "question": "q",
        "options": ["A. 3.", "B. 1."],
        "answer": "B",
    }
    [label] = qa_reader([row], "test.jsonl").labels
    assert label == Pair("001-1", "xyz", "q", "1.", "Counting", ("3.", "1."))
    assert label.fields == {"video_id": "001", "duration": "short"}


def test_read_qa_refuses_damaged_parquet(qa_reader):
    with pytest.raises(UserError, match=r"a\.parquet is damaged"):
        qa_reader("not Parquet", "a.parquet")
