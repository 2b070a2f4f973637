"""Turns a video file or a feature file into the features that a model was trained on."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from core_jax.data.resampling import concatenate_streams
from core_jax.errors import UserError
from core_jax.schema import FORMAT_VERSION, StreamMetadata
from data_prep.dataset.alignment import align_streams
from data_prep.encoders.registry import is_video_encoder
from data_prep.extraction import Extractor
from data_prep.features.readers import FEATURE_FILE_SUFFIXES, read_streams


@dataclass(frozen=True, eq=False)
class Video:
    """An encoded video, as `Model.encode` returns it.

    Attributes:
        path: The video file or feature file that it was read from.
        features: The features, `[rows, width]`. The rows are evenly spaced over the duration, and
            the columns of several streams are concatenated.
        duration: The duration in seconds. None for a feature file of unknown duration, which only
            `Model.ask` accepts.
        encoder: The name of the video encoder, or None if it is not known.
        fps: Feature rows per second, or None if the rate is not known.
    """

    path: Path
    features: Float[np.ndarray, "rows width"]
    duration: float | None
    encoder: str | None
    fps: float | None


@dataclass(eq=False)
class VideoFeatureLoader:
    """Computes or reads a model's feature streams. Each encoder is loaded on first use.

    Attributes:
        streams: The streams that the model takes. Their width is 0 if there is no run.
        weights_path: The weights file of a C3D encoder, if any.
        cache_directory: The feature cache, or None for the default one.
        format_version: The format of the dataset whose features must be reproduced.
    """

    streams: tuple[StreamMetadata, ...]
    weights_path: str | Path | None
    cache_directory: str | Path | None
    format_version: int = FORMAT_VERSION

    @property
    def encoder_name(self) -> str | None:
        """The encoder of the only stream, or those of all streams joined by commas."""
        if len(self.streams) == 1:
            return self.streams[0].encoder
        return ", ".join(stream.encoder or "not named" for stream in self.streams)

    @property
    def fps(self) -> float | None:
        """The highest rate of any stream, at which all are joined. None if a rate is unknown."""
        rates = [stream.fps or 0 for stream in self.streams]
        return max(rates) if all(rates) else None

    @property
    def feature_width(self) -> int:
        """The total width of the streams, or 0 if there is no run."""
        return sum(stream.width for stream in self.streams)

    @functools.cached_property
    def can_encode_video(self) -> bool:
        """Whether vidsift can run the encoder of every stream."""
        return all(stream.encoder and is_video_encoder(stream.encoder) for stream in self.streams)

    @functools.cached_property
    def extractors(self) -> list[Extractor]:
        """One extractor for each stream. It requires `can_encode_video`."""
        extractors = []
        for stream in self.streams:
            takes_weights = len(self.streams) == 1 or bool(stream.weights_digest)
            extractor = Extractor(
                str(stream.encoder),
                stream.fps,
                self.weights_path if takes_weights else None,
                self.cache_directory,
                format_version=self.format_version,
            )
            extractors.append(extractor)
        return extractors

    def __call__(self, path: Path, duration: float | None) -> Video:
        """Returns the encoded video.

        Args:
            path: A video file or a feature file.
            duration: For a feature file, the seconds of video that it covers, if known.

        Raises:
            UserError: If the file cannot be read, or does not give the model's features.
        """
        if is_feature_file(path):
            stream_features, duration = self._read_feature_file(path, duration)
        elif duration is not None:
            raise UserError(f"{path}: --duration is for feature files; a video has its own")
        else:
            stream_features, duration = self._encode_video_file(path)
        features = concatenate_streams(stream_features)
        return Video(path, features, duration, self.encoder_name, self.fps)

    def validate_video(self, video: Video) -> None:
        """Raises `UserError` if `video` has another encoder, rate or width than the model."""
        location = str(video.path)
        require_same_setting(location, "encoder", self.encoder_name, video.encoder)
        require_same_setting(location, "fps", self.fps, video.fps)
        if self.feature_width:
            actual_width = video.features.shape[1]
            require_same_setting(location, "feature width", self.feature_width, actual_width)

    def _encode_video_file(self, path: Path) -> tuple[list[np.ndarray], float]:
        """Returns the features of each stream, and the duration in seconds."""
        if not self.can_encode_video:
            encoder = self.encoder_name or "an encoder that was not named"
            raise UserError(
                f"{path}: the run was trained on features from {encoder}, which vidsift cannot "
                f"compute. Give this video's feature file ({', '.join(FEATURE_FILE_SUFFIXES)}) "
                "instead."
            )
        results = [extractor(path) for extractor in self.extractors]
        return [result.features for result in results], results[0].duration

    def _read_feature_file(
        self, path: Path, duration: float | None
    ) -> tuple[list[np.ndarray], float | None]:
        """Returns the aligned features of each stream, and the duration in seconds if known.

        A file with several streams has one array under the name of each.
        """
        if not self.feature_width:
            raise UserError(f"{path}: a feature file needs a --run; without one, give the video")
        if duration is not None and not 0 < duration < math.inf:
            raise UserError(f"--duration must be a positive number of seconds, not {duration}")
        streams = read_streams(path, self.streams)
        for stream, expected in zip(streams, self.streams):
            actual_width = stream.features.shape[1]
            require_same_setting(str(path), "feature width", expected.width, actual_width)
        streams = align_streams(streams, duration)
        return [stream.features for stream in streams], streams[0].duration_seconds


def is_feature_file(path: Path) -> bool:
    """Returns whether the suffix of `path` is that of a feature file."""
    return path.suffix.lower() in FEATURE_FILE_SUFFIXES


def require_duration(video: Video) -> float:
    """Returns the duration of `video` in seconds, or raises `UserError` if it is unknown."""
    if video.duration is None:
        raise UserError(f"{video.path}: give the seconds that it covers, with --duration")
    return video.duration


def require_same_setting(location: str, name: str, expected: object, actual: object) -> None:
    """Raises `UserError` if an input's setting differs from the model's.

    Args:
        location: The file or run that the error is about.
        name: The name of the setting, such as "fps".
        expected: The model's value.
        actual: The input's value.
    """
    if expected != actual:
        raise UserError(
            f"{location}: the model's {name} is {expected or 'not stated'}, not {actual}"
        )
