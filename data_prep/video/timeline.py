"""Maps a file's timestamps to presentation time: the seconds that a player shows.

The timeline is computed from the packets, without decoding them. The duration in the header is
often wrong, so it is used only to detect truncation. A file can be several recordings concatenated,
each with its own timestamps. Each becomes a segment, and the segments play consecutively.
"""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass

import av
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.video.stream import VideoStream

# Encoders pad audio at both ends by less than this. Such padding does not extend the timeline.
AUDIO_PADDING_TOLERANCE_SECONDS = 0.15
# FFmpeg's limits for a step in the timestamps. A larger step starts another recording.
_MAX_BACKWARD_STEP_SECONDS = 0.1
_MAX_FORWARD_STEP_SECONDS = 10.0
# The maximum number of frames between the decoding of a frame and its presentation.
_MAX_REORDERED_FRAMES = 17
# How far audio can be stored before or after the video that it accompanies.
MAX_INTERLEAVING_SECONDS = 2.0
# More bytes than this between two packets are not container overhead.
_MAX_OVERHEAD_BYTES = 256
_DEFAULT_FRAME_RATE = 25

# Formats in which a seek lands at the requested keyframe.
_SEEKABLE_FORMATS = {"mov", "matroska"}
# Formats whose timestamps can jump forward. In other formats, a gap is a pause.
_BROADCAST_FORMATS = {"mpegts", "mpeg", "dhav"}
# Formats whose header states the duration. For other formats, FFmpeg estimates it.
_FORMATS_WITH_DURATION = {"mov", "matroska", "flv", "asf", "mxf"}
# Formats in which FFmpeg skips corrupt bytes without raising an error.
_RESYNCHRONIZING_FORMATS = {"matroska", "flv"}
_TRANSPORT_PACKET_BYTES = (188, 192, 204)


@dataclass(frozen=True)
class PresentationTimeline:
    """The timing of a video file. Times are in seconds of presentation time.

    Attributes:
        duration_seconds: The total duration, including audio before and after the frames.
        segment_offsets: Maps the index of each segment's first video packet to the segment's
            offset. Presentation time is the file's timestamp, in seconds, minus that offset.
        keyframe_times: The times at which decoding can start. The first is 0.
        first_frame_time: The time of the first frame.
        last_frame_time: The time of the last frame.
        matches_video_stream: Whether there is one segment, which runs exactly from the start of
            the first frame to the end of the last.
        corrupt_times: The times at which the container is damaged.
        truncation_reason: The evidence that the file is truncated, or None if there is none.
    """

    duration_seconds: float
    segment_offsets: dict[int, float]
    keyframe_times: list[float]
    first_frame_time: float
    last_frame_time: float
    matches_video_stream: bool
    corrupt_times: list[float]
    truncation_reason: str | None


@dataclass
class _ContinuousSegment:
    """The packets of one stream between two timestamp discontinuities.

    Times are the file's timestamps in seconds. For audio too, an index is the number of video
    packets that precede a packet in the file.
    """

    first_index: int
    last_index: int = 0
    start_time: float = math.inf
    max_packet_time: float = -math.inf
    end_time: float = -math.inf
    last_decode_time: float | None = None

    def add_packet(
        self, time: float, duration: float, decode_time: float | None, index: int
    ) -> None:
        """Extends the segment by a packet that is presented at `time`."""
        self.start_time = min(self.start_time, time)
        self.last_index = index
        if time >= self.max_packet_time:
            self.max_packet_time = time
            self.end_time = time + duration
        if decode_time is not None:
            self.last_decode_time = decode_time

    def is_discontinuity(
        self,
        time: float | None,
        decode_time: float | None,
        max_gap_seconds: float,
        audio_segment: _ContinuousSegment | None = None,
    ) -> bool:
        """Returns whether `decode_time` steps backward, or `time` is far outside the segment."""
        if (
            decode_time is not None
            and self.last_decode_time is not None
            and decode_time < self.last_decode_time - _MAX_BACKWARD_STEP_SECONDS
        ):
            return True
        if time is None:
            return False
        end_time = self.end_time
        # A gap in the video is a still frame, not a discontinuity, while the audio continues.
        if audio_segment and audio_segment.start_time <= end_time:
            end_time = max(end_time, audio_segment.end_time)
        return not self.start_time - max_gap_seconds <= time <= end_time + max_gap_seconds


class PacketReader:
    """Reads a container's packets up to the first read error, and repairs their timestamps.

    Args:
        container: The open file.
        video_stream: Its main video stream.

    Attributes:
        truncation_reason: After reading, the evidence that the file is truncated, or None.
    """

    def __init__(self, container: InputContainer, video_stream: VideoStream) -> None:
        self._container = container
        self._video_stream = video_stream
        self.truncation_reason: str | None = None

    def read_packets(self, *streams: av.stream.Stream) -> Iterator[av.Packet]:
        """Yields the packets of `streams`, or of all streams, except an incomplete last frame."""
        # A corrupt video packet is deferred. If no other follows, the file ends inside it.
        deferred_packet = None
        uses_dts = lacks_pts(self._container)
        is_program_stream = self._container.format.name == "mpeg"
        try:
            for packet in self._container.demux(*streams):
                if not packet.size:
                    continue
                self.truncation_reason = (
                    "it ends in the middle of a frame" if packet.is_corrupt else None
                )
                if uses_dts:
                    packet.pts = packet.dts
                elif is_program_stream:
                    _repair_inferred_pts(packet)
                if packet.stream is self._video_stream:
                    if deferred_packet is not None:
                        yield deferred_packet
                    deferred_packet = packet if packet.is_corrupt else None
                if packet is not deferred_packet:
                    yield packet
        except av.FFmpegError as error:
            self.truncation_reason = f"the rest cannot be read: {error.strerror}"


def _repair_inferred_pts(packet: av.Packet) -> None:
    """Replaces an MPEG-PS timestamp that FFmpeg inferred from a packet of the next recording."""
    if packet.pts is None or packet.dts is None or not packet.duration:
        return
    if abs(packet.pts - packet.dts) > _MAX_REORDERED_FRAMES * packet.duration:
        packet.pts = packet.dts + packet.duration


def lacks_pts(container: InputContainer) -> bool:
    """Returns whether `container` stores only decoding timestamps, as AVI does.

    The presentation timestamps that FFmpeg generates for such a file are out of order.
    """
    return container.format.name == "avi"


def get_frame_duration(stream: VideoStream) -> float:
    """Returns the nominal seconds per frame of `stream`, for frames that have no duration."""
    return 1 / float(stream.guessed_rate or _DEFAULT_FRAME_RATE)


def select_audio_stream(container: InputContainer, video_stream: VideoStream) -> AudioStream | None:
    """Returns the audio stream of `container` that a player uses with `video_stream`, if any."""
    stream = container.streams.best("audio", related=video_stream)
    return stream if isinstance(stream, AudioStream) else None


def read_presentation_timeline(
    container: InputContainer, video_stream: VideoStream
) -> PresentationTimeline | None:
    """Reads every packet of `container`, and returns its timeline.

    Args:
        container: An open file from which no packet has been read.
        video_stream: Its main video stream.

    Returns:
        The timeline, or None if `video_stream` has no frames.
    """
    builder = _TimelineBuilder(container, video_stream)
    reader = PacketReader(container, video_stream)
    for packet in reader.read_packets():
        builder.add_packet(packet)
    return builder.build_timeline(reader.truncation_reason)


class _TimelineBuilder:
    """Accumulates segments, keyframes and signs of damage from packets in file order."""

    def __init__(self, container: InputContainer, video_stream: VideoStream) -> None:
        self._container = container
        self._video_stream = video_stream
        self._audio_stream = select_audio_stream(container, video_stream)
        self._format = container.format.name.split(",")[0]
        self._time_bases = [float(stream.time_base or 1) for stream in container.streams]
        self._frame_duration = get_frame_duration(video_stream)
        self._max_gap_seconds = math.inf
        if self._format in _BROADCAST_FORMATS:
            reordering_seconds = _MAX_REORDERED_FRAMES * self._frame_duration
            self._max_gap_seconds = max(_MAX_FORWARD_STEP_SECONDS, reordering_seconds)

        self._video_segments: list[_ContinuousSegment] = []
        self._audio_segments: list[_ContinuousSegment] = []
        self._keyframe_times: list[float] = []
        self._corruptions: list[tuple[int, float]] = []  # Video packet index and file time.
        self._video_packet_count = 0
        self._previous_video_packet: av.Packet | None = None
        self._max_end_time = 0.0
        self._byte_position = 0
        self._skipped_bytes = 0  # Bytes outside any packet since the previous video packet.

    def add_packet(self, packet: av.Packet) -> None:
        """Records the next packet of the file, from any stream."""
        stream = self._container.streams[packet.stream_index]
        is_video = stream is self._video_stream
        is_audio = stream is self._audio_stream
        if is_video or is_audio or self._format in _RESYNCHRONIZING_FORMATS:
            self._skipped_bytes += max((packet.pos or 0) - self._byte_position, 0)
            self._byte_position = max(packet.pos or 0, self._byte_position) + packet.size

        time_base = self._time_bases[packet.stream_index]
        time = None if packet.pts is None else packet.pts * time_base
        decode_time = None if packet.dts is None else packet.dts * time_base
        duration = (packet.duration or 0) * time_base
        if self._format == "matroska":
            # Matroska stores no decoding timestamps, but its keyframes are in order.
            decode_time = time if packet.is_keyframe else None
        if time is not None and stream.type != "data":
            self._max_end_time = max(self._max_end_time, time + duration)

        if packet.is_discard:  # An edit list excludes the packet.
            if is_video:
                self._video_packet_count += 1
        elif is_audio and time is not None:
            self._add_audio_packet(time, duration, decode_time)
        elif is_video:
            self._add_video_packet(packet, time, duration, decode_time)

    def build_timeline(self, truncation_reason: str | None) -> PresentationTimeline | None:
        """Returns the timeline of the packets so far, or None if there was no video packet."""
        if not self._video_segments:
            return None
        margin_packets = MAX_INTERLEAVING_SECONDS / self._frame_duration
        spans = _compute_segment_spans(self._video_segments, self._audio_segments, margin_packets)
        offsets = {}
        duration = 0.0
        for segment, (start, end) in zip(self._video_segments, spans):
            offsets[segment.first_index] = start - duration
            duration += end - start

        first_segment = self._video_segments[0]
        last_segment = self._video_segments[-1]
        first_offset = offsets[first_segment.first_index]
        is_continuous = len(self._video_segments) == 1
        keyframe_times = [0.0]  # Time 0 represents the first keyframe.
        if is_continuous:
            keyframe_times += [time - first_offset for time in self._keyframe_times[1:]]
        video_duration = first_segment.end_time - first_segment.start_time
        return PresentationTimeline(
            duration_seconds=duration,
            segment_offsets=offsets,
            keyframe_times=keyframe_times,
            first_frame_time=first_segment.start_time - first_offset,
            last_frame_time=last_segment.max_packet_time - offsets[last_segment.first_index],
            matches_video_stream=is_continuous and duration == video_duration,
            corrupt_times=self._compute_corrupt_times(offsets),
            truncation_reason=truncation_reason or self._detect_truncation(duration),
        )

    def _add_audio_packet(self, time: float, duration: float, decode_time: float | None) -> None:
        """Extends the current audio segment, or starts another."""
        segments = self._audio_segments
        if not segments or segments[-1].is_discontinuity(time, decode_time, self._max_gap_seconds):
            segments.append(_ContinuousSegment(self._video_packet_count))
        segments[-1].add_packet(time, duration, decode_time, self._video_packet_count)

    def _add_video_packet(
        self, packet: av.Packet, time: float | None, duration: float, decode_time: float | None
    ) -> None:
        """Extends the current video segment, or starts another. Records keyframes and damage."""
        index = self._video_packet_count
        segments = self._video_segments
        audio_segment = self._audio_segments[-1] if self._audio_segments else None
        if not segments or segments[-1].is_discontinuity(
            time, decode_time, self._max_gap_seconds, audio_segment
        ):
            segments.append(_ContinuousSegment(index))
        segment = segments[-1]
        if time is None:
            time = max(segment.end_time, 0.0)
        if self._has_lost_frames(segment, time):
            self._corruptions.append((index, segment.end_time))
        elif packet.is_corrupt:
            self._corruptions.append((index, time))
        segment.add_packet(time, duration or self._frame_duration, decode_time, index)
        # The recorded keyframes are more than a second apart.
        is_seek_point = self._format in _SEEKABLE_FORMATS and packet.is_keyframe
        if is_seek_point and (not self._keyframe_times or time > self._keyframe_times[-1] + 1):
            self._keyframe_times.append(time)
        self._video_packet_count += 1
        self._skipped_bytes = 0
        self._previous_video_packet = packet

    def _has_lost_frames(self, segment: _ContinuousSegment, time: float) -> bool:
        """Returns whether FFmpeg skipped both bytes and frames before the packet at `time`."""
        if self._format not in _RESYNCHRONIZING_FORMATS or self._previous_video_packet is None:
            return False
        has_time_gap = time > segment.end_time + self._frame_duration > -math.inf
        if not has_time_gap or self._skipped_bytes <= _MAX_OVERHEAD_BYTES:
            return False
        # Side data also occupies bytes outside the packets.
        return not list(self._previous_video_packet.iter_sidedata())

    def _compute_corrupt_times(self, offsets: dict[int, float]) -> list[float]:
        """Returns the presentation times of the damage, given the segments' `offsets`."""
        first_indices = list(offsets)
        corrupt_times = []
        for packet_index, time in self._corruptions:
            segment_index = bisect.bisect(first_indices, packet_index) - 1
            # Concatenation breaks a transport stream's continuity counter, which marks the
            # packets at the boundary as corrupt although their frames are intact.
            boundaries = first_indices[max(segment_index, 1) : segment_index + 2]
            if all(abs(packet_index - boundary) > 2 for boundary in boundaries):
                corrupt_times.append(time - offsets[first_indices[segment_index]])
        return corrupt_times

    def _detect_truncation(self, duration: float) -> str | None:
        """Returns the evidence of truncation in the header or the file size, if there is any."""
        if self._format == "avi":
            # AVI times frames by their index, so the tolerance is close to one frame.
            stream = self._video_stream
            header_duration = float(stream.frames * (stream.time_base or 0))
            max_duration = self._video_segments[-1].end_time + 1.5 * self._frame_duration
        else:
            header_duration = 0.0
            if self._format in _FORMATS_WITH_DURATION:
                header_duration = (self._container.duration or 0) / av.time_base
            max_duration = max(self._max_end_time, duration) + 0.5
        if header_duration > max_duration:
            return f"its header says {header_duration:.1f} s"
        if self._format != "mpegts":
            return None
        file_bytes = self._container.size or 0
        if file_bytes > 1.1 * self._byte_position + 8192:
            unread_fraction = 1 - self._byte_position / file_bytes
            return f"its last {unread_fraction:.0%} is empty or another programme"
        if all(file_bytes % packet_bytes for packet_bytes in _TRANSPORT_PACKET_BYTES):
            return "it ends in the middle of a packet"
        return None


def _compute_segment_spans(
    video_segments: list[_ContinuousSegment],
    audio_segments: list[_ContinuousSegment],
    margin_packets: float,
) -> list[tuple[float, float]]:
    """Returns each video segment's `(start, end)` in file time, extended to cover its audio."""
    spans = [(video.start_time, video.end_time) for video in video_segments]
    first_indices = [video.first_index for video in video_segments]
    for audio in audio_segments:
        middle_packet_index = (audio.first_index + audio.last_index - 1) / 2
        index = max(bisect.bisect(first_indices, middle_packet_index) - 1, 0)
        video = video_segments[index]
        start, end = spans[index]
        if (
            audio.end_time < start - _MAX_FORWARD_STEP_SECONDS
            or audio.start_time > end + _MAX_FORWARD_STEP_SECONDS
        ):
            continue  # The audio's timestamps are unrelated to the video's.
        # Audio that continues through a video discontinuity belongs to both segments, so it
        # extends a span only if it starts or ends within `margin_packets` of that segment.
        if (
            audio.start_time < video.start_time - AUDIO_PADDING_TOLERANCE_SECONDS
            and audio.first_index >= video.first_index - margin_packets
        ):
            start = min(start, audio.start_time)
        if (
            audio.end_time > video.end_time + AUDIO_PADDING_TOLERANCE_SECONDS
            and audio.last_index <= video.last_index + 1 + margin_packets
        ):
            end = max(end, audio.end_time)
        spans[index] = start, end
    return spans
