"""Tests of recognizing one video under different forms of its id."""

import pytest

from core_jax.io.video_ids import find_shared_videos


@pytest.mark.parametrize(
    ("first_id", "second_id", "is_same_video"),
    [
        ("v_Xy-3", "Xy-3.mp4", True),
        ("Xy3-0123456789", "v_Xy3.MKV", True),
        ("Xy3-0123456789", "-Xy3_", True),
        ("00607", "607", True),
        ("train/clip", "clip.avi", True),
        ("video-0123456789", "video-abcdef0123", False),
        ("day1/00000.MTS", "day2/00000.MTS", False),
        ("Xy3_60.0_210.0", "Xy3_210.0_360.0", False),
    ],
)
def test_find_shared_videos_matches_id_variants(first_id, second_id, is_same_video):
    assert find_shared_videos([first_id], [second_id]) == ({first_id} if is_same_video else set())
    assert find_shared_videos([second_id], [first_id]) == ({second_id} if is_same_video else set())
