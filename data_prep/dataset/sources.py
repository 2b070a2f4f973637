"""The sources of a dataset's video features: precomputed files, or an encoder run on videos.

Both have the same methods. Call `locate_videos` first, since the others read what it has located.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from core_jax.errors import UserError
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.dataset.alignment import VideoFeatures, align_streams
from data_prep.features import readers
from data_prep.video.discovery import find_videos, list_videos
from data_prep.video.id_aliases import find_by_id_aliases

if TYPE_CHECKING:
    from data_prep.extraction import Extractor


@dataclass
class FeatureFileSource:
    """One stream of precomputed features.

    Attributes:
        root: The directory or archive that holds an array for each video id.
        encoder: The name of the encoder that computed the features, if known. It is only recorded.
        fps: Rows per second, if known. Row i then starts at i / `fps` seconds.
    """

    root: Path
    encoder: str | None = None
    fps: float | None = None

    def locate_videos(self, video_ids: Collection[str]) -> Collection[str]:
        """Returns those of `video_ids` that have features. Only these can then be read."""
        self._locations = readers.find_features(self.root, video_ids)
        return self._locations

    def list_example_names(self) -> list[str]:
        """Returns a few of the names in `root`, for an error message."""
        return readers.list_example_feature_names(self.root)

    def has_durations(self) -> bool:
        """Returns whether there is a rate, or the first readable video has timestamps."""
        if self.fps:
            return True
        for result in self.read_features(sorted(self._locations)):
            if isinstance(result, VideoFeatures):
                return result.row_intervals is not None
        return False

    def read_features(self, video_ids: Sequence[str]) -> Iterator[VideoFeatures | UserError]:
        """Yields the features of each of `video_ids`, or the error that reading them raised."""
        for video_id in video_ids:
            try:
                yield readers.read_stream(self._locations[video_id], self.fps)
            except UserError as error:
                yield error


@dataclass
class VideoFileSource:
    """One stream of features that an encoder computes from video files.

    Attributes:
        root: The directory of videos.
        encoder: The encoder's name, or several names joined by "+".
        fps: Feature rows per second, or None for the default.
        weights_path: The weights file of a C3D encoder, if any.
        cache_directory: The feature cache, or None for the default one.
    """

    root: Path
    encoder: str
    fps: float | None = None
    weights_path: Path | None = None
    cache_directory: Path | None = None

    def locate_videos(self, video_ids: Collection[str]) -> Collection[str]:
        """Returns those of `video_ids` that have a video file. Only these can then be read."""
        self._paths = find_video_files(self.root, video_ids)
        return self._paths

    def list_example_names(self) -> list[str]:
        """Returns a few of the file names in `root`, for an error message."""
        return list_example_video_names(self.root)

    def has_durations(self) -> bool:
        """Returns True, since decoding a video gives its duration."""
        return True

    def differs_from_legacy(self) -> bool:
        """Returns whether dataset formats 1 to 3 read the settings of `encoder` differently."""
        return self._extractor.differs_from_legacy

    def read_features(self, video_ids: Sequence[str]) -> Iterator[VideoFeatures | UserError]:
        """Yields the features of each of `video_ids`, or the error that decoding it raised."""
        paths = [self._paths[video_id] for video_id in video_ids]
        for path, result in self._extractor.extract_videos(paths):
            if isinstance(result, UserError):
                yield result
            else:
                rows = readers.validate_and_normalize_rows(result.features, str(path))
                yield VideoFeatures(rows, str(path), result.fps, round(result.duration, 3))

    @functools.cached_property
    def _extractor(self) -> Extractor:
        from data_prep.extraction import Extractor

        return Extractor(self.encoder, self.fps, self.weights_path, self.cache_directory)


FeatureSource = FeatureFileSource | VideoFileSource


def read_aligned_streams(
    sources: Sequence[FeatureSource],
    video_ids: Sequence[str],
    durations: Mapping[str, float],
    needs_times: bool,
) -> Iterator[tuple[str, list[VideoFeatures] | UserError]]:
    """Yields each video id with its aligned streams, or with the error that makes it unusable.

    Args:
        sources: One for each stream. Each must have located all of `video_ids`.
        video_ids: The videos to read, in order.
        durations: The stated durations in seconds, by video id.
        needs_times: Whether a video of unknown duration is unusable.
    """
    stream_iterators = [source.read_features(video_ids) for source in sources]
    for video_id, *streams in zip(video_ids, *stream_iterators):
        read_errors = [stream for stream in streams if isinstance(stream, UserError)]
        if read_errors:
            yield video_id, read_errors[0]
            continue
        try:
            aligned_streams = align_streams(streams, durations.get(video_id), needs_times)
        except UserError as error:
            yield video_id, error
        else:
            yield video_id, aligned_streams


def find_video_files(root: Path, video_ids: Collection[str]) -> dict[str, Path]:
    """Returns the path under `root` of each of `video_ids` that has one, also by id aliases."""
    return find_by_id_aliases(functools.partial(find_videos, root), video_ids)


def list_example_video_names(root: Path) -> list[str]:
    """Returns the names of the first few videos under `root`, for an error message."""
    return [path.name for path in list_videos(root).values()][: readers.MAX_EXAMPLE_NAMES]


def make_unmatched_videos_error(
    annotations: AnnotationSet, cause: str, available_names: Sequence[str]
) -> UserError:
    """Returns the error for an annotation file whose video ids match no file.

    Args:
        annotations: The labels of the file.
        cause: What is missing, such as "no video in DIR".
        available_names: Examples of the names that do exist, to show next to the ids.
    """
    video_ids = list(annotations.group_by_video())
    return UserError(
        f"{annotations.path}: {cause} for any of its {len(video_ids):,} video(s).\n"
        f"  It has ids such as: {', '.join(video_ids[: readers.MAX_EXAMPLE_NAMES])}\n"
        f"  The names there are such as: {', '.join(available_names)}"
    )
