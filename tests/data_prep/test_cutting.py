"""Tests `save_clip` on videos that show a red marker and play a beep at a known time."""

import av
import numpy as np
import pytest

from core_jax.errors import UserError
from data_prep import cutting
from data_prep.cutting import save_clip
from data_prep.video.decoding import VideoReader
from tests.helpers.display_videos import needs_ffmpeg
from tests.helpers.tiny_media import corrupt_video_packet, run_ffmpeg, write_video

pytestmark = needs_ffmpeg


def write_event_video(path, *options, duration=8, event_time=5, video_delay=0, sample_rate=44100):
    """Writes a video with a red top left corner and a beep for one second from `event_time`."""
    marker_time = event_time - video_delay
    marker = f"drawbox=0:0:16:16:red:fill:enable='gte(t,{marker_time})*lt(t,{marker_time + 1})'"
    video_source = f"color=gray:64x48:r=25:d={duration - video_delay},{marker}"
    beep = f"sin(3000*t)/2*between(t,{event_time},{event_time + 1})"
    audio_source = f"aevalsrc='{beep}':d={duration}:s={sample_rate}"
    video_input = ["-itsoffset", video_delay, "-f", "lavfi", "-i", video_source]
    audio_input = ["-f", "lavfi", "-i", audio_source]
    return run_ffmpeg(
        *video_input, *audio_input, "-g", 25, "-fps_mode", "passthrough", *options, path
    )


def write_concatenated_video(directory):
    """Writes two recordings with different sample rates as one file, with the event at 5 s."""
    first = write_event_video(directory / "a.ts", duration=4, event_time=9)
    second = write_event_video(directory / "b.ts", event_time=1, sample_rate=32000)
    path = directory / "concatenated.ts"
    path.write_bytes(first.read_bytes() + second.read_bytes())
    return path


def read_event_times(path):
    """Returns the first and last time of the marker, then of the beep, using only PyAV."""
    marker_times = []
    beep_times = []
    with av.open(str(path)) as clip:
        for frame in clip.decode(video=0):
            red, green, _ = frame.to_ndarray(format="rgb24")[4, 4]
            if red > 200 and green < 60:
                marker_times.append(frame.time)
        clip.seek(0)
        if clip.streams.audio:
            frames = clip.decode(audio=0)
            beep_times = [frame.time for frame in frames if np.abs(frame.to_ndarray()).mean() > 0.1]
    return [*marker_times[:1], *marker_times[-1:], *beep_times[:1], *beep_times[-1:]]


SOURCE_WRITERS = {
    "mp4": lambda directory: write_event_video(directory / "a.mp4"),
    "avi": lambda directory: write_event_video(directory / "a.avi"),
    "surround": lambda directory: write_event_video(directory / "a.mkv", "-ac", 6, "-c:a", "ac3"),
    "delayed_video": lambda directory: write_event_video(directory / "a.mp4", video_delay=4),
    "damaged": lambda directory: corrupt_video_packet(write_event_video(directory / "a.mp4"), 90),
    "concatenated": write_concatenated_video,
}


@pytest.fixture(scope="module")
def source_path(tmp_path_factory):
    return write_event_video(tmp_path_factory.mktemp("source") / "a.mp4")


@pytest.mark.parametrize("source_name", SOURCE_WRITERS)
def test_save_clip_writes_a_synchronized_streamable_mp4(tmp_path, source_name):
    source = SOURCE_WRITERS[source_name](tmp_path)
    clip_path = save_clip(source, 3.5, 7, tmp_path / "new" / "clip.mp4")
    assert read_event_times(clip_path) == pytest.approx([1.5, 2.47, 1.5, 2.47], abs=0.1)
    assert VideoReader(clip_path).duration_seconds == pytest.approx(3.5, abs=0.05)
    with av.open(str(clip_path)) as container:
        assert [stream.cctx.name for stream in container.streams] == ["h264", "aac"]
        assert container.streams.video[0].cctx.pix_fmt == "yuv420p"
    content = clip_path.read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")


def test_save_clip_applies_rotation_and_mirroring(tmp_path):
    def set_orientation(stream):
        stream.set_display_rotation(90, hflip=True)

    stored_frame = np.full((64, 48, 3), 128, np.uint8)
    stored_frame[:16, :16] = 255, 0, 0
    source = write_video(
        tmp_path / "a.mp4", [0, 1], 1, lambda _: stored_frame, configure_stream=set_orientation
    )
    (expected_frame,) = VideoReader(source).read_frames([0])
    with av.open(str(save_clip(source, 0, 1, tmp_path / "clip.mp4"))) as clip:
        saved_frame = next(clip.decode(video=0)).to_ndarray(format="rgb24")
    assert saved_frame.shape == (48, 64, 3) != stored_frame.shape
    assert np.abs(saved_frame - expected_frame.astype(int)).mean() < 3


def test_save_clip_ends_with_a_slow_gif_of_odd_size(tmp_path):
    source = write_event_video(tmp_path / "a.gif", "-vf", "fps=1,scale=63:47")
    clip_path = save_clip(source, 4.5, 99, tmp_path / "clip.mp4")
    assert read_event_times(clip_path) == pytest.approx([0.5, 1.47], abs=0.06)
    assert VideoReader(clip_path).duration_seconds == pytest.approx(3.5, abs=0.05)


@pytest.mark.parametrize("window", [(3, 3), (-1, 2), (8.5, 9), (np.nan, 2), (1, np.nan)])
def test_save_clip_rejects_an_invalid_window(source_path, tmp_path, window):
    with pytest.raises(UserError, match=r"a\.mp4 has no window .* its duration is 8\.0 s"):
        save_clip(source_path, *window, tmp_path / "clip.mp4")


def test_save_clip_leaves_no_file_when_interrupted(source_path, tmp_path, monkeypatch):
    encode_clip = cutting._encode_clip

    def encode_then_interrupt(*arguments):
        encode_clip(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(cutting, "_encode_clip", encode_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_clip(source_path, 0, 1, tmp_path / "clip.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("exists_at_start", [True, False])
def test_save_clip_never_overwrites_a_file(source_path, tmp_path, monkeypatch, exists_at_start):
    output_path = tmp_path / "clip.mp4"
    encode_clip = cutting._encode_clip

    def encode_then_create_output(*arguments):
        encode_clip(*arguments)
        output_path.write_text("existing content")

    if exists_at_start:
        output_path.write_text("existing content")
    else:
        monkeypatch.setattr(cutting, "_encode_clip", encode_then_create_output)
    with pytest.raises(UserError, match="exists already"):
        save_clip(source_path, 0, 1, output_path)
    assert output_path.read_text() == "existing content"
    assert list(tmp_path.iterdir()) == [output_path]
