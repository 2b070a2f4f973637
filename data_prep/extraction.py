"""Extracts features from video files with a pretrained encoder, through a content-based cache."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from core_jax.errors import UserError
from core_jax.kernels.normalization import normalize_l2
from core_jax.schema import FORMAT_VERSION
from data_prep.encoders.names import C3D_ENCODER_NAME, DEFAULT_FPS
from data_prep.encoders.registry import split_encoder_names
from data_prep.encoders.video import FrameEncoder
from data_prep.features.cache import FeatureCache, FeatureCacheEntry
from data_prep.features.dynamic_batching import parallel_map_videos
from data_prep.video.decoding import VideoDecodeError, VideoReader, log_damage_warning

# Increment this when a change to the code gives the same file different features.
CACHE_KEY_VERSION = 3
# Entries of this version come from the first video stream, without container crop or tone mapping.
UNCORRECTED_CACHE_KEY_VERSION = 2
# Entries of this version also count time from the first frame, and ignore mirroring.
FIRST_FRAME_CACHE_KEY_VERSION = 1
MAX_FPS = 240
# This is eleven days at the default rate. A longer duration means that the timestamps are wrong.
MAX_FEATURE_ROWS = 2_000_000


@dataclass(frozen=True)
class ExtractedFeatures:
    """The features of one video.

    Attributes:
        features: Unit-length rows, of shape `(rows, width)`. The video is divided into `rows`
            equal intervals, and row i is computed at the center of interval i.
        duration: The video's duration in seconds.
        fps: The requested rate. There are `duration * fps` rows, rounded, and at least one.
        damage: A description such as "damaged near 4 s", or "" for an intact file. The rows of a
            damaged part are computed from the frames that a player shows there.
    """

    features: Float[np.ndarray, "rows width"]
    duration: float
    fps: float
    damage: str = ""


class Extractor:
    """Computes the features of video files, or reads them from the cache. It is thread-safe.

    Args:
        encoder: The encoder's name or directory. Join several with "+" to concatenate their
            features.
        fps: Feature rows per second, or None for `DEFAULT_FPS`.
        weights: The weights file of the C3D encoder.
        cache: The cache directory, or None for the default one.
        precision: The dtype of the operands of matrix products, or "auto" to select it for the
            hardware. Products always accumulate in float32.
        format_version: The format version of the dataset whose features must be reproduced.

    Attributes:
        fps: Feature rows per second.

    Raises:
        UserError: If `fps` is out of range, `encoder` is unknown, or `weights` is passed without
            the C3D encoder.
    """

    def __init__(
        self,
        encoder: str,
        fps: float | None = None,
        weights: str | Path | None = None,
        cache: str | Path | None = None,
        precision: str = "auto",
        format_version: int = FORMAT_VERSION,
    ) -> None:
        self.fps = DEFAULT_FPS if fps is None else float(fps)
        if not 0 < self.fps <= MAX_FPS:
            raise UserError(f"fps must be above 0 and at most {MAX_FPS}, not {fps}")
        if weights is not None and C3D_ENCODER_NAME not in split_encoder_names(encoder):
            raise UserError(
                f"--encoder-weights is only for {C3D_ENCODER_NAME}. For another model, pass its "
                "directory as the encoder."
            )
        self._cache = FeatureCache(cache)
        frame_encoders = [
            FrameEncoder(name, weights, precision, format_version)
            for name in split_encoder_names(encoder)
        ]
        # "auto" is keyed as bfloat16, the lowest precision that it selects on any hardware, so
        # that different machines can use each other's entries.
        key_precision = "bfloat16" if precision == "auto" else precision
        self._encoder_keys = {
            frame_encoder: self._build_encoder_key(frame_encoder, key_precision)
            for frame_encoder in frame_encoders
        }
        self._reported_damage: set[tuple[Path, str]] = set()

    @property
    def cache_key(self) -> tuple:
        """The values that determine a video's features, apart from the video itself."""
        return CACHE_KEY_VERSION, *self._encoder_keys.values()

    @property
    def differs_from_legacy(self) -> bool:
        """Whether dataset formats 1 to 3 read the settings of any encoder differently."""
        return any(encoder.differs_from_legacy for encoder in self._encoder_keys)

    def __call__(self, path: str | Path) -> ExtractedFeatures:
        """Returns the features of the video at `path`, and warns once if it is damaged.

        Raises:
            VideoDecodeError: If the file cannot be read or decoded.
        """
        path = Path(path)
        try:
            file_digest = self._cache.get_file_digest(path)
        except OSError as error:
            raise VideoDecodeError(f"{path}: {error.strerror}") from error
        entries = [
            self._cache.get_or_compute_entry(
                (file_digest, CACHE_KEY_VERSION, *encoder_key),
                functools.partial(self._compute_cache_entry, encoder, path),
            )
            for encoder, encoder_key in self._encoder_keys.items()
        ]
        damage = max((entry.damage_description for entry in entries), key=len)
        if (path, damage) not in self._reported_damage:
            self._reported_damage.add((path, damage))
            log_damage_warning(path, damage)
        if len(entries) == 1:
            features = entries[0].features
        else:
            features = normalize_l2(np.hstack([entry.features for entry in entries]))
        return ExtractedFeatures(features, entries[0].duration_seconds, self.fps, damage)

    def extract_videos(
        self, paths: Iterable[str | Path]
    ) -> Iterator[tuple[Path, ExtractedFeatures | UserError]]:
        """Yields each of `paths` in order, with its features or with its `VideoDecodeError`.

        Several videos are decoded in parallel. Any other error is raised.
        """

        def extract_video(path: Path) -> tuple[Path, ExtractedFeatures | UserError]:
            try:
                return path, self(path)
            except VideoDecodeError as error:
                return path, error

        yield from parallel_map_videos(extract_video, map(Path, paths))

    def _build_encoder_key(self, encoder: FrameEncoder, precision: str) -> tuple:
        """Returns the part of a cache key that identifies `encoder`, `precision` and the rate."""
        model_digests = map(self._cache.get_file_digest, encoder.model_files)
        key = (encoder.model_type, precision, self.fps, *model_digests)
        return (*key, "complete settings") if encoder.differs_from_legacy else key

    def _compute_cache_entry(self, encoder: FrameEncoder, path: Path) -> FeatureCacheEntry:
        """Encodes the video at `path`, unless an entry of an earlier version is still valid."""
        reader = VideoReader(path)
        duration = reader.duration_seconds
        row_count = max(1, math.floor(duration * self.fps + 0.5))
        if row_count > MAX_FEATURE_ROWS:
            raise VideoDecodeError(
                f"{path} lasts {duration:.0f} s according to its timestamps, which at "
                f"{self.fps:g} fps exceeds the limit of {MAX_FEATURE_ROWS:,} feature rows"
            )
        center_times = ((np.arange(row_count) + 0.5) * duration / row_count).tolist()
        if earlier_entry := self._find_earlier_entry(encoder, reader, center_times):
            return earlier_entry
        features = encoder.encode_video(reader, center_times)
        return FeatureCacheEntry(features, duration, reader.damage_description)

    def _find_earlier_entry(
        self, encoder: FrameEncoder, reader: VideoReader, times: list[float]
    ) -> FeatureCacheEntry | None:
        """Returns the entry of an earlier cache version, if that decoded the same frames."""
        file_digest = self._cache.get_file_digest(reader.path)
        for version in UNCORRECTED_CACHE_KEY_VERSION, FIRST_FRAME_CACHE_KEY_VERSION:
            entry = self._cache.read_entry((file_digest, version, *self._encoder_keys[encoder]))
            if entry is None or entry.duration_seconds != reader.duration_seconds:
                continue
            reader.use_threads = False  # Other threads may be checking other videos.
            if version == UNCORRECTED_CACHE_KEY_VERSION:
                # One frame shows the color tags, unless several recordings were concatenated.
                is_concatenated = len(reader.timeline.segment_offsets) > 1
                _decode_and_discard(reader, times if is_concatenated else times[:1])
                return None if reader.is_corrected else entry
            _decode_and_discard(reader, times)  # Some damage is found only by decoding.
            return entry if reader.is_intact_and_unadjusted else None
        return None


def extract(
    paths: Iterable[str | Path],
    encoder: str,
    fps: float | None = None,
    weights: str | Path | None = None,
    cache: str | Path | None = None,
) -> Iterator[tuple[Path, ExtractedFeatures | UserError]]:
    """Extracts the features of many video files, decoding several in parallel.

    Args:
        paths: The video files.
        encoder: The encoder's name or directory. Join several with "+".
        fps: Feature rows per second, or None for `DEFAULT_FPS`.
        weights: The weights file of the C3D encoder.
        cache: The cache directory, or None for the default one.

    Yields:
        Each path in order, with its features, or with the error if that file cannot be decoded.

    Raises:
        UserError: For an error that is not specific to one file, such as an unknown `encoder`.
    """
    yield from Extractor(encoder, fps, weights, cache).extract_videos(paths)


def _decode_and_discard(reader: VideoReader, times: list[float]) -> None:
    """Decodes the frames at `times`, so that `reader` records their damage and corrections."""
    for _ in reader.read_frames(times):
        pass
