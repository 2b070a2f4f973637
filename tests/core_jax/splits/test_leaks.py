"""Tests the detection of videos that occur in two sets."""

import numpy as np
import pytest

from core_jax.splits.leaks import compute_content_digest, find_leaked_videos

ROWS = np.arange(12, dtype=np.float16).reshape(3, 4)


@pytest.mark.parametrize(
    "placeholder", [np.zeros((3, 4)), np.ones((1, 4)), np.tile(ROWS[0], (3, 1))]
)
def test_content_digest_ignores_placeholders(placeholder):
    assert compute_content_digest([placeholder]) == ""
    assert compute_content_digest([placeholder, ROWS])


def test_content_digest_depends_on_every_stream():
    videos = [[ROWS], [ROWS[:1]], [ROWS[:2]], [ROWS[::-1]], [ROWS, ROWS], [ROWS, -ROWS]]
    assert len({compute_content_digest(streams) for streams in videos} - {""}) == len(videos)
    assert compute_content_digest([ROWS.copy()]) == compute_content_digest([ROWS])


def test_find_leaked_videos_matches_by_id_or_content():
    digests = {"copy": "1", "v_renamed.mp4": "2", "blank": "", "new": "3"}
    leaked = find_leaked_videos(digests, ["original", "renamed", "other blank"], ["1", "4", ""])
    assert leaked == {"copy", "v_renamed.mp4"}
