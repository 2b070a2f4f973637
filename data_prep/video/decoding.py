"""Decodes a video file to the RGB frames that a player shows at given times.

Frames are streamed, so memory does not grow with the video's length. A damaged file is decoded as
far as possible, and its damage is reported.
"""

import bisect
import contextlib
import itertools
import logging
import math
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from core_jax.errors import UserError
from data_prep.video.display import DecoderScaling, FrameRenderer, RgbFrame
from data_prep.video.timeline import (
    AUDIO_PADDING_TOLERANCE_SECONDS,
    PacketReader,
    get_frame_duration,
    lacks_pts,
    read_presentation_timeline,
)

_MIN_SEEK_SECONDS = 5.0  # A forward seek must skip more than this much video.
_TIME_TOLERANCE_SECONDS = 1e-3  # Matroska rounds its timestamps to milliseconds.
_MAX_LISTED_SECONDS = 5  # In a description of damage.

logger = logging.getLogger(__name__)


class VideoDecodeError(UserError):
    """One file cannot be decoded. A caller that processes many files can skip it."""


class _ThreadedDecodingError(Exception):
    """Multithreaded decoding met damage, and must be repeated in one thread.

    FFmpeg's threads report a corrupt frame late or never, and drop intact frames with it.
    """


class VideoReader:
    """Reads the frames of a video file by presentation time.

    Args:
        path: The video file. Its packets are scanned at once, without decoding.

    Attributes:
        path: The video file.
        timeline: The file's segments, keyframes and container damage.
        duration_seconds: The duration that a player shows.
        use_threads: Whether FFmpeg may decode in several threads. Damage sets it to False.
        is_corrected: Whether the frames decoded so far differ from the stored pixels of the first
            video stream, through stream selection, cropping or color conversion.

    Raises:
        VideoDecodeError: If the file cannot be opened or has no frames.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        with open_video(self.path) as (container, stream):
            timeline = read_presentation_timeline(container, stream)
            self.is_corrected = stream is not _list_video_streams(container)[0]
        if timeline is None:
            raise VideoDecodeError(f"{path} has no frames")
        self.timeline = timeline
        self.duration_seconds = timeline.duration_seconds
        self.use_threads = not (timeline.corrupt_times or timeline.truncation_reason)
        self._damaged_seconds = {math.floor(max(time, 0)) for time in timeline.corrupt_times}
        self._is_retimed_or_mirrored = not timeline.matches_video_stream

    @property
    def damage_description(self) -> str:
        """The damage found so far, such as "damaged near 4 s", or "". Decoding can find more.

        The text completes the sentence "FILE is ...", and is stored in the feature cache.
        """
        descriptions = []
        if self._damaged_seconds:
            listed_seconds = sorted(self._damaged_seconds)[:_MAX_LISTED_SECONDS]
            description = f"damaged near {', '.join(map(str, listed_seconds))} s"
            if unlisted_count := len(self._damaged_seconds) - len(listed_seconds):
                description += f" and in {unlisted_count} more seconds"
            descriptions.append(description)
        if reason := self.timeline.truncation_reason:
            descriptions.append(f"cut short at {self.duration_seconds:.1f} s ({reason})")
        return " and ".join(descriptions)

    @property
    def is_intact_and_unadjusted(self) -> bool:
        """Whether the part decoded so far has no damage, retiming, mirroring or correction."""
        return not (self._is_retimed_or_mirrored or self.is_corrected or self.damage_description)

    def read_frames(
        self, times: Sequence[float], scaling: DecoderScaling | None = None
    ) -> Iterator[RgbFrame]:
        """Yields the frame that is on screen at each of `times`.

        Args:
            times: Presentation times in seconds, in any order. Increasing order is the fastest.
            scaling: How to downscale large frames, or None to keep the displayed size.

        Yields:
            RGB arrays of shape `(height, width, 3)`. They are black while only audio has started.

        Raises:
            VideoDecodeError: If no frame can be decoded.
        """
        yielded_count = 0
        try:
            for start_time, pass_times in _plan_decoder_passes(times, self.timeline.keyframe_times):
                for frame in self._run_decoder_pass(start_time, pass_times, scaling):
                    yield frame
                    yielded_count += 1
        except _ThreadedDecodingError:
            self.use_threads = False
            # Repeat the last time even if its frame was yielded, to record the damage after it.
            retry_index = min(yielded_count, len(times) - 1)
            retried_frames = self.read_frames(times[retry_index:], scaling)
            yield from itertools.islice(retried_frames, yielded_count - retry_index, None)

    def _run_decoder_pass(
        self, start_time: float, times: list[float], scaling: DecoderScaling | None
    ) -> Iterator[RgbFrame]:
        """Yields the frames at the increasing `times`, from the keyframe at `start_time`."""
        with (
            open_video(self.path) as (container, stream),
            contextlib.closing(self._decode_frames(container, stream, start_time)) as timed_frames,
        ):
            upcoming = next(timed_frames, None)
            if start_time and (
                upcoming is None or upcoming[0] > times[0] + _TIME_TOLERANCE_SECONDS
            ):
                yield from self._run_decoder_pass(0.0, times, scaling)  # The keyframe is damaged.
                return
            if upcoming is None:
                raise VideoDecodeError(f"{self.path} has no frame that can be decoded")
            first_time, current_frame = upcoming
            if not start_time:
                self._record_first_frame_time(first_time)

            renderer = FrameRenderer(stream, scaling)
            for time in times:
                max_frame_time = time + _TIME_TOLERANCE_SECONDS
                while upcoming is not None and upcoming[0] <= max_frame_time:
                    _, current_frame = upcoming
                    upcoming = next(timed_frames, None)
                pixels = renderer.render_frame(current_frame)
                self._is_retimed_or_mirrored |= renderer.is_mirrored
                self.is_corrected |= renderer.is_corrected
                is_before_video = first_time > max(max_frame_time, AUDIO_PADDING_TOLERANCE_SECONDS)
                yield np.zeros_like(pixels) if is_before_video else pixels
            # Damage is most common at the end of a file, so the last second is decoded in full.
            if times[-1] > self.timeline.last_frame_time - 1:
                for _ in timed_frames:
                    pass

    def _record_first_frame_time(self, time: float) -> None:
        """Records a late start of the first decodable frame, and any frames lost before it."""
        self._is_retimed_or_mirrored |= abs(time) > _TIME_TOLERANCE_SECONDS
        if time > self.timeline.first_frame_time + AUDIO_PADDING_TOLERANCE_SECONDS:
            self._damaged_seconds.add(math.floor(self.timeline.first_frame_time))

    def _decode_frames(
        self, container: InputContainer, stream: VideoStream, start_time: float
    ) -> Generator[tuple[float, av.VideoFrame]]:
        """Yields each decodable frame from `start_time` on, after its presentation time."""
        time_base = float(stream.time_base or 1)
        frame_duration = get_frame_duration(stream)
        segment_offsets = self.timeline.segment_offsets
        first_offset = next(iter(segment_offsets.values()))
        if self.use_threads:
            stream.cctx.thread_type = "AUTO"
        else:
            stream.cctx.thread_count = 1
        if start_time:
            container.seek(round((first_offset + start_time) / time_base), stream=stream)

        time = previous_time = start_time - frame_duration
        pts_shift = 0  # Makes the current segment's timestamps continue those of the first.
        uses_dts = lacks_pts(container)
        decoder_delay = None  # The ticks between a packet's input and the output of its frame.
        packets = PacketReader(container, stream).read_packets(stream)
        for packet_index, packet in enumerate(itertools.chain(packets, [None])):  # None flushes.
            if packet_index in segment_offsets:
                pts_shift = round((first_offset - segment_offsets[packet_index]) / time_base)
            if packet is not None and packet.pts is not None:
                packet.pts += pts_shift
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:
                pts = None if packet is None else packet.pts
                self._record_damage(time if pts is None else pts * time_base - first_offset)
                continue
            for frame in frames:
                pts = frame.pts
                if uses_dts and pts is not None:
                    if decoder_delay is None:
                        decoder_delay = 0 if frame.dts is None else frame.dts - pts
                    pts = None if frame.dts is None else frame.dts - decoder_delay
                previous_time = time
                time = time + frame_duration if pts is None else pts * time_base - first_offset
                if frame.is_corrupt:
                    self._record_damage(time)
                yield time, frame
        # Detect a missing last frame. The factor is above 0.5 because, in interlaced video, the
        # last packet can be the second field of the last frame, half an interval later.
        frame_interval = min(time - previous_time, 2 * frame_duration)
        if self.use_threads and self.timeline.last_frame_time - time > 0.75 * frame_interval:
            raise _ThreadedDecodingError

    def _record_damage(self, time: float) -> None:
        """Records damage at `time`, or requests a retry if `use_threads` makes it unreliable."""
        if self.use_threads:
            raise _ThreadedDecodingError
        self._damaged_seconds.add(math.floor(min(max(time, 0), self.duration_seconds)))


def read_video_duration(path: str | Path) -> float:
    """Returns the duration in seconds of the video at `path`, and warns of container damage.

    Raises:
        VideoDecodeError: If the file cannot be opened or has no frames.
    """
    reader = VideoReader(path)
    log_damage_warning(path, reader.damage_description)
    return reader.duration_seconds


def read_video_frames(path: str | Path, times: Sequence[float]) -> Iterator[RgbFrame]:
    """Yields the RGB frame at each of `times`, in seconds, of the video at `path`.

    It warns only if decoding finds damage that `read_video_duration` does not report.

    Raises:
        VideoDecodeError: If the file cannot be opened or decoded.
    """
    reader = VideoReader(path)
    container_damage = reader.damage_description
    yield from reader.read_frames(times)
    if reader.damage_description != container_damage:
        log_damage_warning(path, reader.damage_description)


def log_damage_warning(path: str | Path, damage_description: str) -> None:
    """Logs a warning about the video at `path`, unless `damage_description` is empty."""
    if damage_description:
        logger.warning(
            "Warning: %s is %s. The frames that a player would show are used.",
            path,
            damage_description,
        )


@contextlib.contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Opens the file at `path`, and yields the container with its main video stream.

    Raises:
        VideoDecodeError: If there is no decodable video stream, or FFmpeg raises an error, either
            while opening the file or inside the context.
    """
    try:
        # FFmpeg would parse a relative path that contains a colon as a URL.
        with av.open(str(path.absolute())) as container:
            stream = max(_list_video_streams(container), key=_rank_video_stream, default=None)
            if stream is None:
                raise VideoDecodeError(f"{path} has no video stream")
            if stream.cctx is None:
                raise VideoDecodeError(f"{path} is in a video format that FFmpeg cannot decode")
            yield container, stream
    except av.FFmpegError as error:
        raise VideoDecodeError(f"{path} cannot be read as a video: {error.strerror}") from error


def _list_video_streams(container: InputContainer) -> list[VideoStream]:
    """Returns the video streams of `container` that are not cover art."""
    streams = container.streams.video
    return [stream for stream in streams if not stream.disposition & Disposition.attached_pic]


def _rank_video_stream(stream: VideoStream) -> tuple[bool, bool, int]:
    """Returns a sort key in the `ffmpeg` command's order: the default stream, then the largest.

    A poster, which has one frame, ranks below any video.
    """
    pixel_count = stream.cctx.width * stream.cctx.height if stream.cctx else 0
    return stream.frames != 1, bool(stream.disposition & Disposition.default), pixel_count


def _plan_decoder_passes(
    times: Sequence[float], keyframe_times: list[float]
) -> list[tuple[float, list[float]]]:
    """Splits `times` into increasing runs, each with the time of the keyframe to start from."""
    passes: list[tuple[float, list[float]]] = []
    previous_time = math.inf
    for time in times:
        # Start at least a second early, since frames are stored out of order around a keyframe.
        keyframe_time = keyframe_times[max(bisect.bisect(keyframe_times, time - 1) - 1, 0)]
        if time < previous_time or keyframe_time > previous_time + _MIN_SEEK_SECONDS:
            passes.append((keyframe_time, []))
        passes[-1][1].append(time)
        previous_time = time
    return passes
