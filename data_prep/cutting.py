"""Saves a window of any video as an MP4 file that browsers and video editors can play.

Frames are read with `VideoReader`, so the window is in the same presentation time as labels and
search results, and time 0 of the clip is the start of the window.
"""

import bisect
import contextlib
import heapq
import math
from collections.abc import Generator, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer, OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc
from av.video.stream import VideoStream
from jaxtyping import Float

from core_jax.errors import UserError
from core_jax.io import files
from data_prep.video.decoding import VideoReader, open_video
from data_prep.video.display import RgbFrame
from data_prep.video.timeline import (
    MAX_INTERLEAVING_SECONDS,
    PacketReader,
    PresentationTimeline,
    select_audio_stream,
)

MIN_OUTPUT_FPS = 20  # A lower rate would visibly shift the times at which frames change.
MAX_OUTPUT_FPS = 60
MAX_PREVIEW_SHORT_SIDE = 720  # In pixels.
AUDIO_SAMPLE_RATE = 48_000
# Audio within this distance of its timestamp is written contiguously, without padding or trimming.
_MAX_DRIFT_SAMPLES = AUDIO_SAMPLE_RATE // 25

StereoSamples = Float[np.ndarray, "2 samples"]
# Encoded packets, after the time in seconds by which they are interleaved.
TimedPackets = tuple[float, list[av.Packet]]


def save_clip(
    source: str | Path | VideoReader,
    start: float,
    end: float,
    out: str | Path,
    *,
    preview: bool = False,
) -> Path:
    """Writes a window of a video as H.264, with AAC audio if the source has audio.

    Args:
        source: The video file, or a reader of it.
        start: The start of the window, in seconds.
        end: The end of the window, in seconds. It is clipped to the video's duration.
        out: The MP4 file to create. It is written atomically, and never overwritten.
        preview: Whether to encode faster, at a lower quality and at most 720p.

    Returns:
        The path `out`.

    Raises:
        UserError: If `out` exists, `source` cannot be decoded, or the window is empty or starts
            outside the video.
    """
    output_path = Path(out)
    exists_error = UserError(f"{output_path} exists already, and was not overwritten")
    if output_path.exists():
        raise exists_error
    reader = source if isinstance(source, VideoReader) else VideoReader(source)
    clipped_end = min(end, reader.duration_seconds)
    if not 0 <= start < clipped_end or math.isnan(end):
        raise UserError(
            f"{reader.path} has no window from {start:g} to {end:g} s: "
            f"its duration is {reader.duration_seconds:.1f} s"
        )
    with files.add_path_to_os_errors(output_path):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with files.use_temporary_path(output_path.absolute()) as temporary_path:
            with av.open(str(temporary_path), "w", "mp4", {"movflags": "faststart"}) as output:
                _encode_clip(reader, start, clipped_end, output, preview)
            try:
                # A rename alone would overwrite a file that was created in the meantime.
                output_path.touch(exist_ok=False)
            except FileExistsError:
                raise exists_error from None
            temporary_path.replace(output_path)
    return output_path


def _encode_clip(
    reader: VideoReader, start: float, end: float, output: OutputContainer, is_preview: bool
) -> None:
    """Encodes the video and audio from `start` to `end`, and interleaves them into `output`."""
    with open_video(reader.path) as (container, video_stream):
        fps = _select_output_fps(video_stream.guessed_rate or av.AVRational(25))
        audio_stream = select_audio_stream(container, video_stream)
        has_audio = audio_stream is not None and audio_stream.cctx is not None
    frame_count = max(round((end - start) * fps), 1)
    frames = reader.read_frames([start + float(index / fps) for index in range(frame_count)])
    tracks = [_encode_video_track(output, frames, fps, is_preview)]
    if has_audio:
        audio_chunks = _read_audio_window(reader, start, float(frame_count / fps))
        tracks.append(_encode_audio_track(output, audio_chunks))
    # `merge` starts every generator, so all streams are added before the first packet is written.
    for _, packets in heapq.merge(*tracks, key=lambda timed_packets: timed_packets[0]):
        output.mux(packets)


def _select_output_fps(source_fps: av.AVRational) -> Fraction:
    """Returns `source_fps` multiplied or divided by an integer, which keeps motion uniform."""
    multiplier = math.ceil(MIN_OUTPUT_FPS / source_fps)
    divisor = math.ceil(source_fps / MAX_OUTPUT_FPS)
    return (source_fps * multiplier / divisor).limit_denominator(1001)


def _encode_video_track(
    output: OutputContainer, frames: Iterator[RgbFrame], fps: Fraction, is_preview: bool
) -> Iterator[TimedPackets]:
    """Adds an H.264 stream to `output`, and yields the packets of `frames`."""
    if is_preview:
        options = {"preset": "ultrafast", "crf": "23"}
    else:
        options = {"preset": "fast", "crf": "18"}
    stream = output.add_stream("libx264", fps, options)
    codec = stream.cctx
    codec.gop_size = round(2 * fps)
    codec.thread_type = "AUTO"
    # Without these tags, each player infers the color space from the frame size in its own way.
    codec.colorspace = Colorspace.ITU709
    codec.color_range = ColorRange.MPEG
    codec.color_primaries = ColorPrimaries.BT709
    codec.color_trc = ColorTrc.BT709
    for index, pixels in enumerate(frames):
        if index == 0:
            height, width = pixels.shape[:2]
            scale = min(MAX_PREVIEW_SHORT_SIDE / min(height, width), 1) if is_preview else 1
            # Browsers require 4:2:0 chroma subsampling, which requires even dimensions.
            codec.height = 2 * math.ceil(height * scale / 2)
            codec.width = 2 * math.ceil(width * scale / 2)
        frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
            codec.width,
            codec.height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        frame.pts = index
        frame.time_base = 1 / fps
        yield float(index / fps), stream.encode(frame)
    yield math.inf, stream.encode()


def _encode_audio_track(
    output: OutputContainer, chunks: Iterator[StereoSamples]
) -> Iterator[TimedPackets]:
    """Adds an AAC stream to `output`, and yields the packets of the consecutive `chunks`."""
    stream = output.add_stream("aac", AUDIO_SAMPLE_RATE, layout="stereo")
    sample_index = 0
    for chunk in chunks:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(chunk), "fltp", "stereo")
        frame.sample_rate = AUDIO_SAMPLE_RATE
        frame.time_base = Fraction(1, AUDIO_SAMPLE_RATE)
        frame.pts = sample_index
        yield sample_index / AUDIO_SAMPLE_RATE, stream.encode(frame)
        sample_index += chunk.shape[1]
    yield math.inf, stream.encode()


def _read_audio_window(
    reader: VideoReader, start: float, duration: float
) -> Iterator[StereoSamples]:
    """Yields `duration` seconds of audio from `start`, with silence where the file has none."""
    total_count = round(duration * AUDIO_SAMPLE_RATE)
    yielded_count = 0
    with (
        open_video(reader.path) as (container, stream),
        contextlib.closing(_decode_audio(container, stream, reader.timeline, start)) as chunks,
    ):
        for time, chunk in chunks:
            # A positive gap is filled with silence. A negative one is trimmed from the chunk.
            gap_count = round((time - start) * AUDIO_SAMPLE_RATE) - yielded_count
            if yielded_count and abs(gap_count) <= _MAX_DRIFT_SAMPLES:
                gap_count = 0
            silent_count = min(max(gap_count, 0), total_count - yielded_count)
            yield from _generate_silence(silent_count)
            yielded_count += silent_count
            first_index = max(-gap_count, 0)
            samples = chunk[:, first_index : first_index + total_count - yielded_count]
            if samples.size:
                yield samples
            yielded_count += samples.shape[1]
            if yielded_count == total_count:
                break
    yield from _generate_silence(total_count - yielded_count)


def _generate_silence(sample_count: int) -> Iterator[StereoSamples]:
    """Yields `sample_count` zero samples, in chunks of at most one second."""
    for start_index in range(0, sample_count, AUDIO_SAMPLE_RATE):
        yield np.zeros((2, min(AUDIO_SAMPLE_RATE, sample_count - start_index)), np.float32)


def _decode_audio(
    container: InputContainer,
    video_stream: VideoStream,
    timeline: PresentationTimeline,
    start: float,
) -> Generator[tuple[float, StereoSamples]]:
    """Yields the presentation time and samples of each decodable chunk, from before `start`."""
    audio_stream = select_audio_stream(container, video_stream)
    assert audio_stream is not None
    resampler = None
    resampler_format = None
    for time, packet in _read_audio_packets(container, video_stream, audio_stream, timeline, start):
        if time < start - MAX_INTERLEAVING_SECONDS:
            continue
        with contextlib.suppress(av.FFmpegError):  # A corrupt packet becomes silence.
            for frame in audio_stream.decode(packet):
                # The format can change between concatenated recordings.
                frame_format = frame.format.name, frame.layout.name, frame.sample_rate
                if resampler is None or frame_format != resampler_format:
                    resampler = av.AudioResampler("fltp", "stereo", AUDIO_SAMPLE_RATE)
                    resampler_format = frame_format
                frame.pts = None
                for chunk in resampler.resample(frame):
                    yield time, np.nan_to_num(chunk.to_ndarray())
                    time += chunk.samples / AUDIO_SAMPLE_RATE


def _read_audio_packets(
    container: InputContainer,
    video_stream: VideoStream,
    audio_stream: AudioStream,
    timeline: PresentationTimeline,
    start: float,
) -> Iterator[tuple[float, av.Packet]]:
    """Yields each audio packet after its presentation time, from a keyframe before `start`."""
    first_indices = list(timeline.segment_offsets)
    offsets = list(timeline.segment_offsets.values())
    keyframe_index = bisect.bisect(timeline.keyframe_times, start - MAX_INTERLEAVING_SECONDS) - 1
    video_time = audio_time = timeline.keyframe_times[max(keyframe_index, 0)]
    if video_time:
        seek_pts = round((offsets[0] + video_time) / (video_stream.time_base or 1))
        container.seek(seek_pts, stream=video_stream)
    video_packet_count = 0
    for packet in PacketReader(container, video_stream).read_packets(video_stream, audio_stream):
        segment_index = max(bisect.bisect(first_indices, video_packet_count) - 1, 0)
        file_time = None if packet.pts is None else float(packet.pts * (packet.time_base or 1))
        if packet.stream is video_stream:
            video_packet_count += 1
            if file_time is not None:
                video_time = file_time - offsets[segment_index]
            continue
        if file_time is not None:
            # Audio can be stored on the wrong side of a segment boundary. Of the adjacent
            # segments' offsets, use the one that puts it closest to the latest video packet.
            adjacent_offsets = offsets[max(segment_index - 1, 0) : segment_index + 2]
            candidate_times = [file_time - offset for offset in adjacent_offsets]
            audio_time = candidate_times[np.abs(np.subtract(candidate_times, video_time)).argmin()]
        yield audio_time, packet
        audio_time += float((packet.duration or 0) * (audio_stream.time_base or 1))
