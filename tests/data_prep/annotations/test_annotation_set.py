"""Tests for accepting, rejecting and clipping the rows of an annotation file."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from core_jax.errors import UserError
from core_jax.schema import Moment, Pair
from data_prep.annotations.annotation_set import REJECTED_ROW_KEY_MAP, require_same_time_roles
from data_prep.annotations.moments import read_moment_annotations

SPLIT_TABLE = "video,question,answer,split,type\na,q,x,test,Why\nb,q,y,Train,why\nc,q,z,,why\n"


@seed(0)
@settings(deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(-5, 50), st.integers(0, 50)), min_size=1, max_size=8))
def test_annotation_set_accepts_or_rejects_every_row(tmp_path_factory, windows):
    path = tmp_path_factory.getbasetemp() / "windows.txt"
    path.write_text("".join(f"v {start} {end}##text\n" for start, end in windows))
    expected_windows = {}
    expected_locations = []
    for index, (start, end) in enumerate(windows):
        if 0 <= start < min(end, 30):
            expected_windows[index] = ((start, min(end, 30)),)
        else:
            expected_locations.append(f"{path}, line {index + 1}")

    annotations = read_moment_annotations(path)
    labels = [annotations.clip_to_duration(label, 30.0) for label in annotations.labels]
    assert {label.qid: label.windows for label in labels if label} == expected_windows
    assert sorted(row.source_location for row in annotations.rejected_rows) == expected_locations


def test_rejected_row_key_map_keeps_csv_header():
    assert REJECTED_ROW_KEY_MAP.stored_keys == ["where", "qid", "video", "cause", "detail"]


def test_summary_lists_each_rejection_cause(moment_reader, caplog):
    text = "a 1 2 no hashes\na 1 2##\na x 2##text\na 3 2##text\na 1 2##valid\n"
    annotations = moment_reader(text, "a.txt")
    assert [label.qid for label in annotations.labels] == [4]
    annotations.validate_and_log_summary("train")
    assert "1 labels, 4 rejected" in caplog.text
    for cause in ["VIDEO START END##QUERY: 1", "no query: 1", "line 3: video a: 'x'", "3 s to 2 s"]:
        assert cause in caplog.text


def test_summary_refuses_file_if_most_moments_start_late(moment_reader):
    annotations = moment_reader("a 0 900##first\n" + "a 1000 2500##later\n" * 20, "a.txt")
    labels = [annotations.clip_to_duration(label, 30) for label in annotations.labels]
    annotations.labels = [label for label in labels if label]
    with pytest.raises(UserError, match="must be in seconds"):
        annotations.validate_and_log_summary("train")


def test_rejected_labels_include_those_of_later_checks(moment_reader):
    annotations = moment_reader("a 5 2##backward\na 40 50##late\nb 0 1##no features\n", "a.txt")
    held_out = annotations.split_off_videos({"b"})
    held_out.reject_labels({2: ""}, "no features")
    annotations.clip_to_duration(annotations.labels[0], 30)
    assert annotations.rejected_labels == [
        Moment(0, "a", "backward"),
        Moment(1, "a", "late", ((40, 50),)),
    ]
    assert held_out.rejected_labels == [Moment(2, "b", "no features", ((0, 1),))]


def test_split_selects_matching_rows_and_rejects_unassigned_ones(qa_reader):
    annotations = qa_reader(SPLIT_TABLE, split="train")
    assert annotations.labels == [Pair(1, "b", "q", "y", "why")]
    assert [row.video for row in annotations.rejected_rows] == ["c"]


def test_split_must_occur_in_split_column(qa_reader):
    with pytest.raises(UserError, match="no 'dev'"):
        qa_reader(SPLIT_TABLE, split="dev")


def test_require_same_time_roles_refuses_clip_and_evidence_mix(qa_reader):
    text = "video,question,answer,start,end\nv,next,sit,1,8\n"
    train = qa_reader(text + "v,next,run,15,22", "train.csv")
    test = qa_reader(text, "test.csv")
    require_same_time_roles([test, test])
    with pytest.raises(UserError, match=r"clip here, and as evidence in \S*test\.csv"):
        require_same_time_roles([test, train])
