"""Tests the time, orientation and size of decoded frames in each container format."""

import struct
import wave
from fractions import Fraction

import av
import numpy as np
import pytest

from core_jax.errors import UserError
from data_prep.video.decoding import read_video_duration, read_video_frames
from tests.helpers.tiny_media import write_video

CODECS = {
    "mp4": "libx264",
    "mkv": "libx264",
    "ts": "libx264",
    "webm": "libvpx-vp9",
    "avi": "mpeg4",
    "h264.avi": "libx264",
    "gif": "gif",
}
INITIAL_BRIGHTNESS = 20
BRIGHTNESS_PER_SECOND = 50


def write_fade(path, timestamps, fps, codec="libx264", brightness_per_second=BRIGHTNESS_PER_SECOND):
    """Writes a video whose brightness encodes the time since its first frame."""

    def render_frame(timestamp):
        brightness = INITIAL_BRIGHTNESS + brightness_per_second * (timestamp - timestamps[0])
        return np.full((32, 48, 3), round(brightness), np.uint8)

    return write_video(path, timestamps, fps, render_frame, codec)


def read_content_times(path, times):
    """Returns the time that the brightness of the frame at each of `times` encodes."""
    frames = read_video_frames(path, times)
    return [(frame.mean() - INITIAL_BRIGHTNESS) / BRIGHTNESS_PER_SECOND for frame in frames]


def render_corner_marker(time):
    """Returns a black frame with a white square in its top left corner."""
    frame = np.zeros((32, 64, 3), np.uint8)
    frame[:16, :16] = 255
    return frame


@pytest.mark.parametrize("suffix", CODECS)
@pytest.mark.parametrize("fps", [24, 60])
def test_frame_times_are_independent_of_container_and_rate(tmp_path, suffix, fps):
    path = write_fade(tmp_path / f"a.{suffix}", np.arange(4 * fps) / fps, fps, CODECS[suffix])
    times = [0.0, 0.5, 1.25, 2.0, 3.5, 3.95]
    assert read_video_duration(path) == pytest.approx(4, abs=0.03)
    assert read_content_times(path, times) == pytest.approx(times, abs=0.08)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi", "gif"])
def test_variable_rate_frame_lasts_until_the_next(tmp_path, suffix):
    timestamps = [0, 0.04, 0.08, 1.0, 1.04, 3.0, *(3.6 + np.arange(10) / 25)]
    path = write_fade(tmp_path / f"a.{suffix}", timestamps, 25, CODECS[suffix])
    assert read_video_duration(path) == pytest.approx(4, abs=0.03)
    content_times = read_content_times(path, [0.9, 1.0, 2.9, 3.1])
    assert content_times == pytest.approx([0.08, 1, 1.04, 3], abs=0.07)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_frame_times_start_at_the_first_frame(tmp_path, suffix):
    path = write_fade(tmp_path / f"a.{suffix}", 100 + np.arange(100) / 25, 25)
    assert read_video_duration(path) == pytest.approx(4, abs=0.01)
    assert read_content_times(path, [0, 1, 3]) == pytest.approx([0, 1, 3], abs=0.07)


def test_duration_ignores_a_wrong_frame_count_in_the_header(tmp_path):
    path = write_fade(tmp_path / "a.avi", np.arange(100) / 25, 25, "mpeg4")
    content = bytearray(path.read_bytes())
    for chunk_id, offset in (b"avih", 24), (b"strh", 40):
        struct.pack_into("<I", content, content.index(chunk_id) + offset, 444)
    path.write_bytes(content)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 444
    assert read_video_duration(path) == pytest.approx(4)
    assert read_content_times(path, [1, 3]) == pytest.approx([1, 3], abs=0.07)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi"])
def test_seeking_matches_sequential_decoding(tmp_path, suffix):
    times = np.arange(400) / 10
    path = write_fade(
        tmp_path / f"a.{suffix}", 7 + times, 10, CODECS[suffix], brightness_per_second=5
    )
    all_frames = list(read_video_frames(path, times))
    indices = [3, 120, 121, 399, 240, 0, 359]
    np.testing.assert_array_equal(
        list(read_video_frames(path, times[indices])), [all_frames[index] for index in indices]
    )


@pytest.mark.parametrize(
    ("degrees", "expected_size", "expected_corner"),
    [(90, (64, 32), (-1, 0)), (180, (32, 64), (-1, -1)), (-90, (64, 32), (0, -1))],
)
def test_decoding_applies_rotation(tmp_path, degrees, expected_size, expected_corner):
    def set_rotation(stream):
        stream.set_display_rotation(degrees)  # Counterclockwise.

    path = write_video(
        tmp_path / "a.mp4", [0, 0.04], 25, render_corner_marker, configure_stream=set_rotation
    )
    (frame,) = read_video_frames(path, [0])
    assert frame.shape == (*expected_size, 3)
    assert frame[expected_corner].min() > 200


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_decoding_orients_non_square_pixels(tmp_path, suffix, is_mirrored, quarter_turns):
    def set_geometry(stream):
        stream.cctx.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)

    path = tmp_path / f"a.{suffix}"
    write_video(path, [0, 0.04], 25, render_corner_marker, configure_stream=set_geometry)
    expected = np.rot90(render_corner_marker(0).repeat(2, axis=1), quarter_turns)
    if is_mirrored:
        expected = np.fliplr(expected)
    (frame,) = read_video_frames(path, [0])
    np.testing.assert_array_equal(frame > 128, expected > 128)


def test_decoding_applies_the_pixel_aspect_ratio(tmp_path):
    def set_aspect(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    path = write_video(
        tmp_path / "a.mp4", [0, 0.04], 25, render_corner_marker, configure_stream=set_aspect
    )
    assert next(read_video_frames(path, [0])).shape == (32, 96, 3)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "gif"])
def test_decoding_reads_a_single_frame_of_odd_size(tmp_path, suffix):
    frame = np.full((33, 17, 3), 90, np.uint8)
    path = tmp_path / f"a:1.{suffix}"
    write_video(path, [0], 25, lambda _: frame, CODECS[suffix], "yuv444p")
    assert 0 < read_video_duration(path) <= 0.1
    np.testing.assert_allclose(list(read_video_frames(path, [-1, 0, 5])), [frame] * 3, atol=3)


def test_decoding_error_names_the_file(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "html.mp4").write_text("<html>404</html>")
    with wave.open(str(tmp_path / "audio.mp4"), "w") as audio:
        audio.setparams((1, 2, 8000, 0, "NONE", ""))
        audio.writeframes(bytes(16000))
    noise = np.random.default_rng(0).integers(256, size=(50, 64, 64, 3), dtype=np.uint8)
    truncated_path = write_video(tmp_path / "truncated.mp4", range(50), 1, noise.__getitem__)
    content = truncated_path.read_bytes()
    truncated_path.write_bytes(content[: len(content) // 2])  # Removes the index at the end.
    expected_causes = {
        "empty": "",
        "html": "",
        "missing": "",
        "audio": "no video",
        "truncated": "cannot be read",
    }
    for name, cause in expected_causes.items():
        with pytest.raises(UserError, match=f"{name}.mp4 .*{cause}"):
            read_video_duration(tmp_path / f"{name}.mp4")
        with pytest.raises(UserError, match=f"{name}.mp4 .*{cause}"):
            next(read_video_frames(tmp_path / f"{name}.mp4", [0]))
