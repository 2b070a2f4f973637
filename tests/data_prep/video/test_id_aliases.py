"""Tests the look-up of video ids under other spellings."""

from data_prep.video.id_aliases import look_up_videos


def test_look_up_videos_matches_other_spellings():
    durations = {"abc": 1, "b.mp4": 2, "7": 3, "c.mp4": 4, "c.avi": 5}
    expected = {"v_abc": 1, "b": 2, "video7": 3}
    assert look_up_videos(durations, ["v_abc", "b", "video7", "c"]) == expected
