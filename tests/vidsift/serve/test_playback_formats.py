"""Tests that the app transcodes each file that a browser would show differently from vidsift."""

import contextlib
import os

import numpy as np
import pytest

from data_prep.video.decoding import read_video_frames
from data_prep.video.discovery import find_videos, get_path_id, list_videos
from tests.helpers.display_videos import STRIPES, needs_ffmpeg, write_display_videos
from tests.helpers.tiny_media import run_ffmpeg, write_video
from vidsift.serve import playback

pytestmark = needs_ffmpeg


def test_playback_sends_only_an_unaffected_file_directly(tmp_path):
    videos = write_display_videos(tmp_path)
    direct_names = [name for name, path in videos.items() if playback.get_playable_media_type(path)]
    assert direct_names == ["plain"]


def test_playback_transcodes_a_trimmed_mp4_with_a_latin_1_name(tmp_path):
    source_path = tmp_path / ".source.mp4"
    write_video(source_path, range(12), 1, lambda time: np.full_like(STRIPES, 20 * time))
    path = tmp_path / os.fsdecode(b"caf\xe9.mp4")
    run_ffmpeg("-ss", 3, "-i", source_path, "-t", 4, "-c", "copy", path)
    assert list_videos(tmp_path) == find_videos(tmp_path, ["caf%E9"]) == {"caf%E9": path}
    assert get_path_id(tmp_path, path) == "caf%E9.mp4"
    assert playback.get_playable_media_type(path) is None
    with contextlib.closing(playback.TranscodingCache()) as cache:
        segment_path = cache.transcode_segment(path, 0)
        brightness = [frame.mean() for frame in read_video_frames(segment_path, [0.5, 2.5])]
    assert brightness == pytest.approx([60, 100], abs=4)
