"""Searches a directory of videos for a query.

The retriever's embeddings of each video are cached next to its features, and loaded into one
`EmbeddingIndex`. A query first ranks all videos by a single product with that index. The model
then predicts windows only in the videos that can be among the best.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from core_jax.errors import UserError
from core_jax.schema import StreamMetadata
from data_prep.features.cache import FeatureCache, NamedArrays, get_file_signature
from data_prep.features.dynamic_batching import parallel_map_videos
from data_prep.features.readers import FEATURE_FILE_SUFFIXES
from data_prep.video.decoding import VideoDecodeError
from data_prep.video.discovery import list_videos
from data_prep.video.id_aliases import look_up_videos
from morp_jax.predictions import Result, Window
from morp_jax.retrieval.retriever import compute_presence_probabilities, compute_video_logits
from vidsift.inference.embedding_index import EmbeddingIndex
from vidsift.inference.predictors import QueryPredictor
from vidsift.inference.video_encoding import (
    Video,
    VideoFeatureLoader,
    is_feature_file,
    require_duration,
)

MIN_SEARCHED_VIDEOS = 10  # The model predicts windows in at least this many videos for a query.
SEARCH_BATCH_SIZE = 32  # The maximum number of videos whose features are in memory at once.

# Part of every cache key. Increase it when the same features would give different index rows.
CACHE_KEY_VERSION = 1
# The names of the arrays in a video's cache entry. They are a stored format.
_DURATION_KEY = "duration"
_INDEX_ROWS_KEY = "rows"
_CHUNK_RANGES_KEY = "views"
_ERROR_KEY = "fault"  # The UTF-8 error message for an invalid file, without the leading path.

# A cache key is hashed through its `repr`, so this type name and these field names are stored too.
_StreamCacheKey = collections.namedtuple(  # type: ignore[name-match]
    "Stream", ["name", "width", "encoder", "fps", "weights", "unit_length"]
)

# Wraps the ids of the videos to read and yields them in turn, as `tqdm` does.
ProgressWrapper = Callable[[list[str]], Iterable[str]]

logger = logging.getLogger(__name__)


class Hit(NamedTuple):
    """The result of a query for one video of a library.

    Attributes:
        video_id: The video's id, which is unique in the library.
        path: The video file or feature file.
        duration: The video's duration in seconds.
        result: Its windows, `match` and saliency. If the model was not run on the video, the only
            window is the chunk that the retriever scores highest, with a score of 0.
    """

    video_id: str
    path: Path
    duration: float
    result: Result


class _IndexEntry(NamedTuple):
    """The state of one file in the library."""

    file_signature: tuple[int, ...]  # From when the file was read. It changes with the file.
    duration: float = 0.0  # In seconds. 0 if the file cannot be read.
    # The (first, stop) rows of each of the video's chunks in the `EmbeddingIndex`.
    chunk_ranges: Int[np.ndarray, "chunks 2"] = np.zeros(0)


class Library:
    """A directory of videos that is searched as a whole. Create one with `Model.library`.

    One thread may call `update` while other threads search the videos that are already indexed.

    Args:
        predictor: A predictor that finds moments.
        feature_loader: The loader of the features that `predictor` takes.
        directory: A directory of video files or feature files.
        durations: For feature files, the seconds of video that they cover: one number for all
            files, or a mapping by video id.

    Raises:
        UserError: If `directory` is not a directory.
    """

    def __init__(
        self,
        predictor: QueryPredictor,
        feature_loader: VideoFeatureLoader,
        directory: Path,
        durations: Mapping[str, float] | float | None = None,
    ) -> None:
        if not directory.is_dir():
            raise UserError(f"{directory} is not a directory")
        self.directory = directory
        self._predictor = predictor
        self._feature_loader = feature_loader
        self._durations = durations
        self._cache = FeatureCache(feature_loader.cache_directory)
        self._paths: dict[str, Path] = {}
        self._durations_by_name: dict[str, float] = {}  # By video id and by file stem.
        self._entries: dict[Path, _IndexEntry] = {}
        self._update_lock = threading.Lock()
        self._index_lock = threading.Lock()

    @property
    def video_paths(self) -> dict[str, Path]:
        """The path of each video that has been indexed and can be searched, by video id."""
        return {video_id: path for video_id, path, _ in self._list_searchable_videos()}

    def encode_video(self, video_id: str) -> Video:
        """Returns the features of the video with `video_id`, from the cache if possible."""
        return self._feature_loader(self._paths[video_id], self._get_supplied_duration(video_id))

    def update(self, progress: ProgressWrapper = iter) -> None:
        """Indexes the files that are new or changed, and removes those that no longer exist.

        A file that cannot be read is skipped with a warning.

        Args:
            progress: Takes the list of the video ids to read and yields them, as `tqdm` does.
                If it stops early, the remaining videos are left for the next update.

        Raises:
            UserError: If the directory has no readable video.
        """
        with self._update_lock:
            self._paths = self._list_files()
            if isinstance(self._durations, Mapping):
                names = {*self._paths, *(path.stem for path in self._paths.values())}
                self._durations_by_name = look_up_videos(self._durations, names)
            signatures = {path: _read_file_signature(path) for path in self._paths.values()}
            self._entries = {
                path: entry
                for path, entry in self._entries.items()
                if entry.file_signature == signatures.get(path)
            }
            new_ids = [
                video_id for video_id, path in self._paths.items() if path not in self._entries
            ]
            if new_ids:
                self._index_videos(new_ids, signatures, progress)
        if not self._list_searchable_videos():
            raise UserError(f"{self.directory}: none of its {len(self._paths)} videos can be read")

    def search(self, query: str, top: int = 5, update: bool = True) -> list[Hit]:
        """Ranks all videos of the library for `query`, and finds windows in the best ones.

        Args:
            query: A description of the event.
            top: The maximum number of windows for each video. The model runs on at least the
                first `max(top, 10)` videos, and on any other that could have one of the `top`
                best windows.
            update: Whether to call `update` first, to pick up new, changed and deleted files.

        Returns:
            One hit for each video, in descending order of `match`. For a model with no
            retriever, they are in descending order of their best window's score.

        Raises:
            UserError: If `query` is empty or cannot be encoded, or no video can be read.
        """
        if update:
            self._update_and_encode_query(query)
        hits, score_bounds = self._rank_videos(query)
        initial_count = min(max(top, MIN_SEARCHED_VIDEOS), len(hits))
        for indices in itertools.batched(range(initial_count), SEARCH_BATCH_SIZE, strict=False):
            self._search_videos(hits, indices, query, top)

        remaining = initial_count + np.argsort(-score_bounds[initial_count:], kind="stable")
        for indices in itertools.batched(remaining.tolist(), SEARCH_BATCH_SIZE, strict=False):
            _, last_window = select_top_windows(hits, top)[-1]
            candidates = [index for index in indices if score_bounds[index] > last_window.score]
            if not candidates:
                break
            self._search_videos(hits, candidates, query, top)
        if self._predictor.retriever is None:
            hits.sort(key=lambda hit: -hit.result.windows[0].score)
        return hits

    def find(self, query: str, top: int = 5, update: bool = True) -> list[tuple[Hit, Window]]:
        """Returns the best windows for `query` across all videos of the library.

        Args:
            query: A description of the event.
            top: The maximum number of windows.
            update: Whether to call `update` first, to pick up new, changed and deleted files.

        Returns:
            Pairs of a video's hit and one of its windows, in descending order of score.
        """
        return select_top_windows(self.search(query, top, update), top)

    def _update_and_encode_query(self, query: str) -> None:
        """Calls `update`, while another thread puts `query` into the text encoder's cache."""
        with ThreadPoolExecutor(1) as executor:
            if self._entries and self._predictor.retriever:
                executor.submit(self._predictor.embed_query, query)
            self.update()

    def _search_videos(self, hits: list[Hit], indices: Iterable[int], query: str, top: int) -> None:
        """Replaces the results of `hits` at `indices` with the model's, in place."""
        videos = {}
        for index in indices:
            # The file may have been deleted since the last update.
            with contextlib.suppress(VideoDecodeError, KeyError):
                videos[index] = self.encode_video(hits[index].video_id)
        if not videos:
            return
        results = self._predictor.search_videos(list(videos.values()), query, top)
        for index, result in zip(videos, results):
            hits[index] = hits[index]._replace(result=result)

    def _rank_videos(self, query: str) -> tuple[list[Hit], Float[np.ndarray, " hits"]]:
        """Returns every video by descending `match`, and an upper bound on its windows' scores.

        The bounds are 0 if `match` alone may select the videos to search, and infinite if the
        model has no retriever.
        """
        retriever = self._predictor.retriever
        videos = self._list_searchable_videos()
        if retriever is None or not videos:
            hits = []
            for video_id, path, entry in videos:
                result = Result([Window(0, entry.duration, 0)], None, [])
                hits.append(Hit(video_id, path, entry.duration, result))
            return hits, np.full(len(hits), np.inf)

        query_embedding = self._predictor.embed_query(query)
        with self._index_lock:
            similarities = self._index @ query_embedding
        chunk_ranges = [entry.chunk_ranges for _, _, entry in videos]
        chunk_counts = np.array([len(ranges) for ranges in chunk_ranges])
        chunk_offsets = np.cumsum(chunk_counts) - chunk_counts
        chunk_logits = retriever.compute_presence_logits(similarities, np.concatenate(chunk_ranges))
        video_logits = compute_video_logits(chunk_logits, chunk_offsets)
        order = np.argsort(-video_logits, kind="stable")
        matches = compute_presence_probabilities(video_logits[order]).tolist()

        hits = []
        for index, match in zip(order, matches):
            video_id, path, entry = videos[index]
            offset = chunk_offsets[index]
            best_chunk = chunk_logits[offset : offset + chunk_counts[index]].argmax()
            result = Result([_get_chunk_window(entry, best_chunk)], round(match, 6), [])
            hits.append(Hit(video_id, path, entry.duration, result))
        if self._predictor.can_skip_videos:
            return hits, np.zeros(len(hits))
        # A window's score is the model's score, which is at most 1, times its chunk's weight.
        max_logits = np.maximum.reduceat(chunk_logits, chunk_offsets)
        return hits, retriever.compute_weights(max_logits, chunk_counts)[order]

    def _list_searchable_videos(self) -> list[tuple[str, Path, _IndexEntry]]:
        """Returns the id, path and entry of each video that has been read successfully."""
        videos = []
        for video_id, path in self._paths.items():
            entry = self._entries.get(path)
            if entry and entry.duration:
                videos.append((video_id, path, entry))
        return videos

    def _list_files(self) -> dict[str, Path]:
        """Returns the video files by id, or the feature files if no video can be encoded."""
        try:
            video_paths = list_videos(self.directory)
        except UserError:
            with contextlib.suppress(UserError):
                return list_videos(self.directory, FEATURE_FILE_SUFFIXES)
            raise
        if not self._feature_loader.can_encode_video:
            with contextlib.suppress(UserError):
                return list_videos(self.directory, FEATURE_FILE_SUFFIXES)
        return video_paths

    def _index_videos(
        self,
        video_ids: list[str],
        signatures: Mapping[Path, tuple[int, ...]],
        progress: ProgressWrapper,
    ) -> None:
        """Reads `video_ids` in parallel, and makes each searchable as soon as it has been read."""
        # Initialize the lazy encoders and the retriever here, so that all threads share them.
        if not all(is_feature_file(self._paths[video_id]) for video_id in video_ids):
            _ = self._encoder_cache_key
        _ = self._predictor.retriever

        def index_video(video_id: str) -> _IndexEntry:
            return self._index_video(video_id, signatures[self._paths[video_id]])

        with contextlib.closing(parallel_map_videos(index_video, video_ids)) as entries:
            for video_id, entry in zip(progress(video_ids), entries):
                self._entries[self._paths[video_id]] = entry

    def _index_video(self, video_id: str, signature: tuple[int, ...]) -> _IndexEntry:
        """Appends the video's rows to the index. Logs a warning if the file cannot be read."""
        path = self._paths[video_id]
        try:
            arrays = self._cache.get_or_compute_arrays(
                self._build_cache_key(video_id),
                functools.partial(self._compute_cache_entry, video_id),
            )
        except (OSError, VideoDecodeError) as error:
            cause = f"{path}: {error.strerror}" if isinstance(error, OSError) else error
            logger.warning("Skipped: %s", cause)
            return _IndexEntry(signature)
        if _ERROR_KEY in arrays:
            logger.warning("Skipped: %s%s", path, arrays[_ERROR_KEY].tobytes().decode())
            return _IndexEntry(signature)
        duration = float(arrays[_DURATION_KEY])
        if not self._predictor.retriever:
            return _IndexEntry(signature, duration)
        with self._index_lock:
            first_row = self._index.append_rows(arrays[_INDEX_ROWS_KEY])
        return _IndexEntry(signature, duration, arrays[_CHUNK_RANGES_KEY] + first_row)

    def _build_cache_key(self, video_id: str) -> tuple:
        """Returns a key of everything that the video's cache entry depends on."""
        path = self._paths[video_id]
        file_digest = self._cache.get_file_digest(path)
        if is_feature_file(path):
            feature_key = tuple(map(_build_stream_cache_key, self._feature_loader.streams))
        else:
            feature_key = self._encoder_cache_key
        duration = self._get_supplied_duration(video_id)
        return CACHE_KEY_VERSION, file_digest, feature_key, duration, self._retriever_cache_key

    def _compute_cache_entry(self, video_id: str) -> NamedArrays:
        """Returns the video's duration, index rows and chunk ranges, or an error message.

        An error in the file's content is cached, so that the file is not decoded again. Any other
        error, such as an I/O error, is raised.
        """
        path = self._paths[video_id]
        try:
            video = self.encode_video(video_id)
            if video.duration is None and isinstance(self._durations, Mapping):
                raise UserError(f"{path}: the table of durations has no entry for {video_id!r}")
        except UserError as error:
            if not _is_content_error(error, path):
                raise
            message = str(error).removeprefix(str(path))
            return {_ERROR_KEY: np.frombuffer(message.encode(), np.uint8)}
        duration = require_duration(video)
        arrays = {_DURATION_KEY: np.array(duration)}
        if retriever := self._predictor.retriever:
            frames = video.features.astype(np.float16)
            frame_ranges = self._predictor.chunking_config.compute_row_ranges(len(frames), duration)
            rows, chunk_ranges = retriever.build_index_rows(frames, duration, frame_ranges)
            arrays[_INDEX_ROWS_KEY] = rows.astype(np.float16)
            arrays[_CHUNK_RANGES_KEY] = chunk_ranges
        return arrays

    def _get_supplied_duration(self, video_id: str) -> float | None:
        """Returns the duration that the `durations` argument gives for `video_id`, if any."""
        if not isinstance(self._durations, Mapping):
            return self._durations
        duration_by_stem = self._durations_by_name.get(self._paths[video_id].stem)
        return self._durations_by_name.get(video_id, duration_by_stem)

    @functools.cached_property
    def _encoder_cache_key(self) -> tuple:
        if not self._feature_loader.can_encode_video:
            return ()
        return tuple(extractor.cache_key for extractor in self._feature_loader.extractors)

    @functools.cached_property
    def _retriever_cache_key(self) -> tuple:
        """The retriever's settings that affect index rows. Runs on one dataset share them."""
        retriever = self._predictor.retriever
        if not retriever:
            return ()
        digest = hashlib.sha256(
            retriever.frame_mean.tobytes() + retriever.reference_embeddings.tobytes()
        )
        return (
            digest.hexdigest(),
            float(retriever.index_stride_seconds),
            *self._predictor.chunking_config,
        )

    @functools.cached_property
    def _index(self) -> EmbeddingIndex:
        assert self._predictor.retriever
        return EmbeddingIndex(len(self._predictor.retriever.frame_mean))


def select_top_windows(hits: Iterable[Hit], top: int) -> list[tuple[Hit, Window]]:
    """Returns the `top` windows of `hits` in descending order of score, each with its hit."""
    pairs = [(hit, window) for hit in hits for window in hit.result.windows]
    return sorted(pairs, key=lambda pair: -pair[1].score)[:top]


def _build_stream_cache_key(stream: StreamMetadata) -> tuple:
    return _StreamCacheKey(
        stream.name,
        stream.width,
        stream.encoder,
        stream.fps,
        stream.weights_digest,
        stream.unit_length,
    )


def _read_file_signature(path: Path) -> tuple[int, ...]:
    """Returns the signature of `path`, or () on an error, which reading the file then reports."""
    try:
        return get_file_signature(path)
    except OSError:
        return ()


def _is_content_error(error: UserError, path: Path) -> bool:
    """Returns whether `error` is caused by the content of `path`, and so will occur again."""
    if isinstance(error.__cause__, OSError) or not str(error).startswith(str(path)):
        return False
    return isinstance(error, VideoDecodeError) or is_feature_file(path)


def _get_chunk_window(entry: _IndexEntry, chunk_index: int | np.integer) -> Window:
    """Returns a chunk of the video as a window in seconds, with a score of 0."""
    first_row = int(entry.chunk_ranges[0, 0])
    seconds_per_row = entry.duration / (int(entry.chunk_ranges[-1, 1]) - first_row)
    start_row, stop_row = entry.chunk_ranges[chunk_index].tolist()
    start = round((start_row - first_row) * seconds_per_row, 3)
    end = round((stop_row - first_row) * seconds_per_row, 3)
    return Window(start, end, 0.0)
