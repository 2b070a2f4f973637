"""Tests for reading video durations."""

import pytest

from core_jax.errors import UserError
from data_prep.annotations.durations import read_durations

MOMENT_HEADER = "video,start,end,duration,query\n"


def test_read_durations_skips_invalid_rows_and_adds_stems(tmp_path):
    path = tmp_path / "durations.csv"
    path.write_text("id;scene;length\n00607;Hall;1:02,5\nb.mp4;Hall;3\nc;Hall;n/a")
    assert read_durations(path) == {"00607": 62.5, "b": 3, "b.mp4": 3}


def test_duration_column_gives_video_duration(moment_reader):
    assert moment_reader(MOMENT_HEADER + "a,2,5,9,q\n").durations == {"a": 9}


def test_duration_column_must_agree_within_video(moment_reader):
    with pytest.raises(UserError, match="line 3: video a lasts 20 s here and 9 s"):
        moment_reader(MOMENT_HEADER + "a,2,5,9,q\na,2,5,20,q\n")


def test_duration_column_is_ignored_if_it_is_moment_length(moment_reader):
    assert moment_reader(MOMENT_HEADER + "a,2,5,3,q\na,0,1,1,q\n").durations == {}


@pytest.mark.parametrize("time_columns", ["start,end", "clip_start,clip_end"])
def test_duration_column_is_ignored_if_it_is_question_window_length(qa_reader, time_columns):
    header = f"video,question,answer,{time_columns},duration"
    rows = ["a,q,dog,2,10,8", "b,q,cat,4,24,20", "c,q,cow,1,2,5"]  # The last has a typo.
    assert qa_reader("\n".join([header, *rows])).durations == {}


@pytest.mark.parametrize(("rater_count", "expected_seconds"), [(20, 6), (3, 3)])
def test_duration_column_counts_clips_only_in_tvsum(moment_reader, rater_count, expected_seconds):
    ratings = [[score] * rater_count for score in (1, 5, 2)]
    row = {"vid": "a", "query": "q", "duration": 3, "label": ratings}
    assert moment_reader([row], "a.jsonl").durations == {"a": expected_seconds}
