"""Tests for assigning unique qids."""

import json

import pytest


@pytest.mark.parametrize(
    ("file_qids", "videos", "expected"),
    [
        ([7, "x"], "aa", [7, "x"]),
        ([7.0, "8.0"], "aa", [7, "8"]),
        ([7, None], "aa", [7, "row1"]),
        ([None, None], "aa", [0, 1]),
        ([1, 2, 1], "aab", ["a_1", "a_2", "b_1"]),
        ([1, 2, 3, 3], "abcd", [1, 2, "c_3", "d_3"]),
    ],
)
def test_qids_are_row_indices_only_if_file_has_none(qa_reader, file_qids, videos, expected):
    rows = [
        {"qid": qid, "video": video, "question": f"question {index}", "answer": 0}
        for index, (qid, video) in enumerate(zip(file_qids, videos))
    ]
    assert [label.qid for label in qa_reader(json.dumps(rows), "a.json").labels] == expected


def test_qids_may_restart_in_each_split(qa_reader):
    text = "qid,video,question,answer,split\n1,a,q,x,train\n1,b,q,y,test\n"
    assert [label.qid for label in qa_reader(text, split="test").labels] == ["1"]


def test_duplicate_qids_affect_only_their_own_rows(moment_reader):
    rows = ["1,a,0,5,x", "2,b,1,2,y", "2,b,1,2,y", "1,a,7,9,x", "2,b,3,4,other", "3,c,0,1,z"]
    annotations = moment_reader("\n".join(["qid,video,start,end,query", *rows]))
    windows = {label.qid: label.windows for label in annotations.labels}
    assert windows == {"1": ((0, 5), (7, 9)), "2": ((1, 2),), "3": ((0, 1),)}
    assert [(label.qid, label.text) for label in annotations.rejected_labels] == [("row4", "other")]
    assert len(annotations.rejected_rows) == 2
    assert annotations.legacy_qids["5"] == "3"


def test_duplicate_qids_merge_evidence_of_one_question(qa_reader):
    text = "qid,video,question,answer,start,end\n1,a,q,dog,0,2\n1,a,q,dog,5,7\n"
    assert [label.evidence for label in qa_reader(text).labels] == [((0, 2), (5, 7))]
