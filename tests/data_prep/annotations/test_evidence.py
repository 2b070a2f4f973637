"""Tests for reading the evidence of questions."""

import re

import pytest

from core_jax.errors import UserError
from data_prep.annotations.qa import read_qa_annotations
from tests.helpers.input_files import write_input_file

QUESTION_TABLE = "video_id,question,answer,qid,a0,a1\n7,q,b,1,a,b\n7,r,a,3,a,b\n8,s,a,1,a,b"


def test_invalid_evidence_does_not_reject_question(qa_reader, caplog):
    text = "video,question,answer,start,end\nv,q,no,1,0:04\nv,q,no,,\nv,q,no,5,2\nv,q,no,20,25"
    annotations = qa_reader(text)
    labels = [annotations.clip_to_duration(label, 3.0) for label in annotations.labels]
    assert [label.evidence for label in labels] == [((1, 4),), (), (), ()]
    annotations.validate_and_log_summary("train")
    assert "line 4: does not end after it starts" in caplog.text
    assert re.search(r"left out of 1 question\(s\), as at .*line 5", caplog.text)


def test_invalid_evidence_is_logged_only_for_accepted_questions(qa_reader, caplog):
    qa_reader("video,question,answer,start,end\nv,q,no,5,2\nv,r,,5,2")
    assert "1 question(s) are kept without their evidence" in caplog.text
    assert "line 3" not in caplog.text


@pytest.mark.parametrize("filename", ["val.csv", "gsub_val.json"])
def test_evidence_file_is_merged_from_either_path(tmp_path, filename):
    entries = {"7": {"duration": 34, "location": {"3": [[12.1, 17.1], [30, 34.5]]}, "fps": 30}}
    write_input_file(tmp_path / "val.csv", QUESTION_TABLE)
    write_input_file(tmp_path / "gsub_val.json", [entries])
    annotations = read_qa_annotations(tmp_path / filename)
    assert [label.evidence for label in annotations.labels] == [(), ((12.1, 17.1), (30, 34.5)), ()]
    assert annotations.durations == {"7": 34}


def test_evidence_file_with_malformed_window_is_refused(qa_reader, tmp_path):
    write_input_file(tmp_path / "gsub_val.json", [{"7": {"location": {"3": [[1, 2, 3]]}}}])
    with pytest.raises(UserError, match="entry 7, qid 3: the windows are not pairs"):
        qa_reader(QUESTION_TABLE, "val.csv")
