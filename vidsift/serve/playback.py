"""Serves any video that vidsift decodes in a form that browsers play with the same timestamps.

A file is sent unchanged if browsers display it exactly as `VideoReader` decodes it. Any other file
is transcoded to H.264 in segments, so that playback can start quickly anywhere in a long video.
"""

import contextlib
import functools
import hashlib
import io
import math
import tempfile
import threading
import uuid
from collections import defaultdict
from pathlib import Path

from PIL import Image

from core_jax.errors import UserError
from data_prep.cutting import save_clip
from data_prep.features.cache import get_file_signature
from data_prep.video.decoding import VideoReader, open_video

# Segment n starts at n strides and lasts two, so any window of up to one stride is in one segment.
SEGMENT_STRIDE_SECONDS = 15
MAX_SEGMENT_CACHE_BYTES = 1 << 30
MAX_CLIP_SECONDS = 600
MAX_THUMBNAIL_SIZE = (480, 270)  # (width, height) in pixels.
# The largest offset between a file's own timestamps and vidsift's at which it is sent unchanged.
MAX_TIMESTAMP_OFFSET_SECONDS = 0.05

# The formats that all current browsers play. By container: (media type, codecs).
_BROWSER_FORMATS = {
    "mov": ("video/mp4", {"h264", "aac", "mp3", "mp3float"}),
    "matroska": ("video/webm", {"vp8", "vp9", "opus", "vorbis"}),
}


def get_video_reader(path: Path) -> VideoReader:
    """Returns a reader of `path`, cached until the file changes because opening it is slow."""
    return _open_video_reader(path, get_file_signature(path))


def get_playable_media_type(path: Path) -> str | None:
    """Returns the media type with which `path` can be sent unchanged, or None to transcode it."""
    return _detect_playable_media_type(get_video_reader(path))


def render_thumbnail(path: Path, time: float) -> bytes:
    """Returns the frame of `path` at `time` seconds as a JPEG within `MAX_THUMBNAIL_SIZE`."""
    return _encode_thumbnail(get_video_reader(path), time)


class TranscodingCache:
    """Transcoded segments and exported clips, in a private temporary directory."""

    def __init__(self) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory(
            prefix="vidsift-", ignore_cleanup_errors=True
        )
        self._directory = Path(self._temporary_directory.name)
        self._segment_locks: dict[Path, threading.Lock] = defaultdict(threading.Lock)

    def transcode_segment(self, path: Path, segment_index: int) -> Path:
        """Returns the MP4 file of one segment, which is transcoded unless it is cached.

        Args:
            path: The source video.
            segment_index: The segment starts at `segment_index * SEGMENT_STRIDE_SECONDS`.

        Raises:
            UserError: If the video ends before the segment starts.
        """
        video_key = hashlib.sha256(repr((path, get_file_signature(path))).encode()).hexdigest()[:24]
        segment_path = self._directory / f"{video_key}-{segment_index}.mp4"
        start = segment_index * SEGMENT_STRIDE_SECONDS
        end = start + 2 * SEGMENT_STRIDE_SECONDS
        reader = get_video_reader(path)
        if start >= reader.duration_seconds:
            raise UserError(f"{path.name} ends before {start} s")
        with self._segment_locks[segment_path]:
            if not segment_path.exists():
                self._evict_old_segments()
                save_clip(reader, start, end, segment_path, preview=True)
        return segment_path

    def export_clip(self, path: Path, start: float, end: float) -> Path:
        """Returns a full-quality MP4 of `path` from `start` to `end` seconds.

        The caller must delete the file.

        Raises:
            UserError: If the clip is longer than `MAX_CLIP_SECONDS`.
        """
        if end - start > MAX_CLIP_SECONDS:
            raise UserError(
                f"a clip may last at most {MAX_CLIP_SECONDS} s, but this lasts {end - start:.1f} s"
            )
        # The suffix is not .mp4, so that the clip is not evicted with the segments.
        clip_path = self._directory / f"{uuid.uuid4().hex}.clip"
        return save_clip(get_video_reader(path), start, end, clip_path)

    def close(self) -> None:
        """Deletes the temporary directory."""
        self._temporary_directory.cleanup()

    def _evict_old_segments(self) -> None:
        """Deletes the oldest segments until the rest fit in `MAX_SEGMENT_CACHE_BYTES`."""
        with contextlib.suppress(FileNotFoundError):  # Another thread is evicting too.
            newest_first = sorted(
                self._directory.glob("*.mp4"), key=lambda path: -path.stat().st_mtime
            )
            total_bytes = 0
            for segment_path in newest_first:
                total_bytes += segment_path.stat().st_size
                if total_bytes > MAX_SEGMENT_CACHE_BYTES:
                    segment_path.unlink()


@functools.lru_cache(maxsize=256)
def _open_video_reader(path: Path, file_signature: tuple[int, ...]) -> VideoReader:
    """Opens `path`. `file_signature` is only part of the cache key."""
    return VideoReader(path)


@functools.lru_cache(maxsize=256)
def _detect_playable_media_type(reader: VideoReader) -> str | None:
    with open_video(reader.path) as (container, video_stream):
        container_format = container.format.name.split(",")[0]
        media_type, codecs = _BROWSER_FORMATS.get(container_format, (None, set()))
        streams = [video_stream, *container.streams.audio]
        is_supported = (
            all(stream.cctx and stream.cctx.name in codecs for stream in streams)
            and video_stream.cctx.pix_fmt in ("yuv420p", "yuvj420p")
            and len(container.streams.video) == 1
            and len(container.streams.audio) <= 1  # Browsers differ in which track they select.
        )
    # Packet 0 has no offset if an edit list discards it. Browsers handle such lists differently.
    timestamp_offset = reader.timeline.segment_offsets.get(0, math.inf)
    if not is_supported or abs(timestamp_offset) > MAX_TIMESTAMP_OFFSET_SECONDS:
        return None
    list(reader.read_frames([0.0]))  # Mirroring and HDR are detected only when a frame is decoded.
    return media_type if reader.is_intact_and_unadjusted else None


@functools.lru_cache(maxsize=256)
def _encode_thumbnail(reader: VideoReader, time: float) -> bytes:
    [frame] = reader.read_frames([min(time, reader.duration_seconds)])
    image = Image.fromarray(frame)
    image.thumbnail(MAX_THUMBNAIL_SIZE)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
