"""Tests the timing of concatenated, delayed, trimmed and damaged recordings.

The brightness of each frame encodes its content time, so a test can tell which frame it received.
"""

import os

import av
import numpy as np
import pytest

from data_prep.video.decoding import read_video_duration, read_video_frames
from tests.helpers.tiny_media import corrupt_video_packet, write_video

FPS = 25
INITIAL_BRIGHTNESS = 40
BRIGHTNESS_PER_SECOND = 15
BLACK_FRAME_TIME = -INITIAL_BRIGHTNESS / BRIGHTNESS_PER_SECOND
CODECS = {"vob": "mpeg2video", "mpg": "mpeg2video", "mxf": "mpeg2video", "avi": "mpeg4"}
NOISE = np.random.default_rng(0).integers(-20, 21, (32, 48, 1))


def write_recording(path, timestamps, first_content_time=0.0, gop_size=12, **options):
    """Writes a frame at each of `timestamps`. Moving noise keeps every packet from being tiny."""
    suffix = path.suffix[1:]

    def render_frame(timestamp):
        content_time = timestamp - timestamps[0] + first_content_time
        noise = np.roll(NOISE, round(timestamp * FPS) ** 2)
        brightness = INITIAL_BRIGHTNESS + BRIGHTNESS_PER_SECOND * content_time + noise
        return brightness.repeat(3, axis=2).clip(0, 255).astype(np.uint8)

    def configure_stream(stream):
        stream.cctx.gop_size = gop_size
        if suffix in CODECS:
            stream.cctx.qmin = stream.cctx.qmax = 1
        else:
            stream.cctx.options = {"sc_threshold": "0"}  # No extra keyframes at scene changes.

    codec = CODECS.get(suffix, "libx264")
    return write_video(
        path, timestamps, FPS, render_frame, codec, configure_stream=configure_stream, **options
    )


def make_timestamps(start, end):
    return np.arange(round(start * FPS), round(end * FPS)) / FPS


def assert_content_times(path, times, expected):
    """Asserts that the frames at the presentation `times` have the `expected` content times."""
    content_times = [
        (frame.mean() - INITIAL_BRIGHTNESS - NOISE.mean()) / BRIGHTNESS_PER_SECOND
        for frame in read_video_frames(path, times)
    ]
    assert content_times == pytest.approx(expected, abs=0.25)


def concatenate_files(path, parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


@pytest.mark.parametrize("suffix", ["ts", "vob"])
@pytest.mark.parametrize(
    "start_times",
    [(0, 0, 0), (50, 1, 900), (0, 2**33 // 90000 - 1, 70)],
    ids=["restart", "jump", "wrap"],
)
def test_timeline_plays_concatenated_recordings_in_order(tmp_path, caplog, suffix, start_times):
    parts = [
        write_recording(
            tmp_path / f"{index}.{suffix}",
            make_timestamps(start, start + 3),
            first_content_time=3 * index,
            audio_interval=(start, start + 3),
        )
        for index, start in enumerate(start_times)
    ]
    path = concatenate_files(tmp_path / f"a.{suffix}", parts)
    times = [0.5, 2.5, 3.5, 5.5, 6.5, 8.5, 4.0]
    assert read_video_duration(path) == pytest.approx(9, abs=0.1)
    assert_content_times(path, times, times)
    assert not caplog.text


def test_timeline_extends_each_segment_by_its_audio(tmp_path):
    part = write_recording(tmp_path / "part.ts", make_timestamps(1, 3), audio_interval=(0, 4))
    path = concatenate_files(tmp_path / "a.ts", [part, part])
    assert read_video_duration(path) == pytest.approx(8, abs=0.1)
    assert_content_times(path, [1.5, 3.5, 5.5, 6.5], [0.5, 2, 0.5, 1.5])


@pytest.mark.parametrize(
    ("suffix", "gap_seconds", "audio_interval", "expected_duration"),
    [
        ("ts", 30, None, 4),
        ("ts", 5, None, 9),
        ("ts", 12, (0, 16), 16),
        ("mp4", 30, None, 34),
        ("mkv", 30, None, 34),
    ],
)
def test_timeline_removes_only_long_silent_gaps_in_broadcasts(
    tmp_path, suffix, gap_seconds, audio_interval, expected_duration
):
    timestamps = [*make_timestamps(0, 2), *make_timestamps(2 + gap_seconds, 4 + gap_seconds)]
    path = write_recording(tmp_path / f"a.{suffix}", timestamps, audio_interval=audio_interval)
    assert read_video_duration(path) == pytest.approx(expected_duration, abs=0.1)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_timeline_includes_audio_outside_the_frames(tmp_path, caplog, suffix):
    path = write_recording(tmp_path / f"a.{suffix}", make_timestamps(3, 11), audio_interval=(0, 13))
    assert read_video_duration(path) == pytest.approx(13, abs=0.1)
    assert_content_times(path, [1, 3.5, 10, 12.5], [BLACK_FRAME_TIME, 0.5, 7, 8])
    assert_content_times(path, [10], [7])  # This read seeks.
    assert not caplog.text


def test_timeline_excludes_what_an_edit_list_trims(tmp_path, caplog):
    path = write_recording(tmp_path / "a.mp4", make_timestamps(-1.2, 3), audio_interval=(-1.2, 4))
    assert read_video_duration(path) == pytest.approx(4, abs=0.1)
    assert_content_times(path, [0, 2], [1.2, 3.2])
    assert not caplog.text


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv", "avi"])
@pytest.mark.parametrize(("packet_index", "expected_second"), [(0, 0), (60, 2), (-1, 3)])
def test_corrupt_frame_is_reported_without_shifting_others(
    tmp_path, caplog, suffix, packet_index, expected_second
):
    path = write_recording(tmp_path / f"a.{suffix}", make_timestamps(0, 4))
    corrupt_video_packet(path, packet_index)
    assert read_video_duration(path) == pytest.approx(4, abs=0.05)
    assert_content_times(path, [1.5, 3.2], [1.5, 3.2])
    assert f"{path} is damaged near {expected_second}" in caplog.text


def test_seek_to_a_corrupt_keyframe_matches_sequential_decoding(tmp_path):
    path = write_recording(tmp_path / "a.mp4", make_timestamps(0, 8), gop_size=75)
    with av.open(str(path)) as container:
        packets = enumerate(container.demux())
        keyframe_indices = [index for index, packet in packets if packet.is_keyframe]
    corrupt_video_packet(path, keyframe_indices[1])
    _, expected = read_video_frames(path, [0, 4.5])
    np.testing.assert_array_equal(next(read_video_frames(path, [4.5])), expected)


def test_broadcast_that_starts_between_keyframes_keeps_its_timing(tmp_path, caplog):
    path = write_recording(tmp_path / "a.ts", make_timestamps(0, 6), gop_size=50)
    with av.open(str(path)) as container:
        byte_positions = [packet.pos for packet in container.demux()]
    path.write_bytes(path.read_bytes()[byte_positions[25] :])
    assert read_video_duration(path) == pytest.approx(5, abs=0.15)
    assert_content_times(path, [0.5, 3], [BLACK_FRAME_TIME, 4])
    assert f"{path} is damaged near 0 s" in caplog.text


@pytest.mark.parametrize("suffix", ["avi", "mp4", "mkv", "ts", "flv", "mxf"])
def test_truncated_file_is_read_up_to_the_truncation(tmp_path, caplog, suffix):
    path = write_recording(tmp_path / f"a.{suffix}", make_timestamps(0, 6), movflags="faststart")
    with av.open(str(path)) as container:
        packet = list(container.demux())[100]
        os.truncate(path, packet.pos + packet.size // 2)
    assert read_video_duration(path) == pytest.approx(4, abs=0.17)
    assert f"{path} is cut short at" in caplog.text
    assert_content_times(path, [1, 3.5], [1, 3.5])


def test_skipped_matroska_bytes_are_reported(tmp_path, caplog):
    path = write_recording(tmp_path / "a.mkv", make_timestamps(0, 6), cluster_time_limit="400")
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(2000) + content[middle + 2000 :])
    assert read_video_duration(path) == pytest.approx(6)
    assert f"{path} is damaged near" in caplog.text
    assert_content_times(path, [1, 5], [1, 5])


def test_second_transport_stream_program_is_reported(tmp_path, caplog):
    parts = [
        write_recording(tmp_path / f"{pid}.ts", make_timestamps(0, 3), mpegts_start_pid=pid)
        for pid in ("256", "500")
    ]
    assert read_video_duration(concatenate_files(tmp_path / "a.ts", parts)) == pytest.approx(3)
    assert "another programme" in caplog.text
