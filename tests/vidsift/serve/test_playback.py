"""Tests the disk usage of transcoded segments."""

from tests.helpers.serving import write_brightness_ramp_video
from vidsift.serve import playback


def test_transcoding_cache_deletes_segments_on_eviction_or_close(tmp_path, monkeypatch):
    monkeypatch.setattr(playback, "MAX_SEGMENT_CACHE_BYTES", 1)
    video_path = write_brightness_ramp_video(tmp_path / "video.mp4")
    cache = playback.TranscodingCache()
    older_segment = cache.transcode_segment(video_path, 0)
    newer_segment = cache.transcode_segment(video_path, 1)
    assert not older_segment.exists()
    assert newer_segment.exists()
    cache.close()
    assert not newer_segment.parent.exists()
