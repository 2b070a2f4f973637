"""Runs one model on a directory of videos, which it indexes in a background thread."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from core_jax.errors import UserError

if TYPE_CHECKING:
    from vidsift.inference.library import Library
    from vidsift.inference.model import Model
    from vqa_jax.answers import Answer

MAX_CURVE_POINTS = 1000
MIN_RELATIVE_SCORE = 0.5  # See `MomentHit.is_match`.
# Only one run's user code can be active in the process, so all engines take turns to call models.
_MODEL_LOCK = threading.Lock()

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexingProgress:
    """The progress of the current or last indexing pass.

    Attributes:
        state: "loading" the model, then "reading" videos, and finally "ready" or "failed".
        processed_count: The number of videos that this pass has processed.
        total_count: The number of videos that this pass has to process.
        current_video: The ID of the video that is being encoded, or "".
        searchable_count: The number of videos in the index, from all passes.
        skipped_videos: The IDs of the videos that could not be read.
        error_message: The reason for the state "failed", or "".
    """

    state: str = "loading"
    processed_count: int = 0
    total_count: int = 0
    current_video: str = ""
    searchable_count: int = 0
    skipped_videos: frozenset[str] = frozenset()
    error_message: str = ""


class MomentHit(NamedTuple):
    """One window that a search returned.

    Attributes:
        video: The video's ID.
        start: The window's start in seconds.
        end: The window's end in seconds.
        score: The expected IoU, times the probability that the event is present.
        is_match: Whether the event is predicted to be present in the video, and `score` is at least
            `MIN_RELATIVE_SCORE` times the best score in such videos.
    """

    video: str
    start: float
    end: float
    score: float
    is_match: bool


class MomentSearchResult(NamedTuple):
    """The `moments` of a search, best first, and the `video_count` that was searched."""

    moments: list[MomentHit]
    video_count: int


class QueryCurves(NamedTuple):
    """A query's scores at equal intervals of one video. A curve is empty if the model lacks it.

    Attributes:
        duration: The video's duration in seconds, if it is known.
        similarity: The similarity between the query and the video's features.
        highlights: The saliency, scaled from 0 for the least salient clip to 1 for the most.
    """

    duration: float | None
    similarity: list[float]
    highlights: list[float]


class SearchEngine:
    """Searches and answers questions with one model. It is thread-safe.

    Args:
        load_model: Returns the model. It is called on first use.
        directory: The directory of videos or feature files, or None if there is none to search.
        durations: The duration in seconds of each feature file's video, by video ID.
    """

    def __init__(
        self,
        load_model: Callable[[], Model],
        directory: Path | None,
        durations: Mapping[str, float] | None = None,
    ) -> None:
        self._load_model = load_model
        self._directory = directory
        self._durations = durations or {}
        self._model: Model | None = None
        self._library: Library | None = None
        self._progress = IndexingProgress()
        self._is_stopped = False
        self._loading_lock = threading.Lock()
        self._indexing_lock = threading.Lock()  # Held while the indexing thread runs.

    @property
    def model(self) -> Model:
        """The model, which the first access loads."""
        with self._loading_lock:
            if self._model is None:
                with _MODEL_LOCK:
                    self._model = self._load_model()
            return self._model

    @property
    def progress(self) -> IndexingProgress:
        """A snapshot of the progress of indexing."""
        searchable_count = len(self._library.video_paths) if self._library else 0
        return replace(self._progress, searchable_count=searchable_count)

    def start_indexing(self) -> None:
        """Starts to index the directory's new and changed files, unless indexing is in progress."""
        if self._indexing_lock.acquire(blocking=False):
            state = "reading" if self._library else "loading"
            self._progress = IndexingProgress(state, skipped_videos=self._progress.skipped_videos)
            threading.Thread(target=self._run_indexing, daemon=True).start()

    def stop_indexing(self) -> None:
        """Stops indexing permanently, after the current video."""
        self._is_stopped = True

    def search_moments(self, query: str, max_count: int) -> MomentSearchResult:
        """Returns the `max_count` best windows for `query` in the videos indexed so far.

        Raises:
            UserError: If no video has been indexed.
        """
        from vidsift.inference.library import select_top_windows

        if not (self._library and self._library.video_paths):
            raise UserError(self._progress.error_message or "no video has been indexed yet")
        with _MODEL_LOCK:
            hits = self._library.search(query, max_count, update=False)
        top_windows = select_top_windows(hits, max_count)
        present_scores = [window.score for hit, window in top_windows if not hit.result.is_absent]
        min_score = MIN_RELATIVE_SCORE * max(present_scores, default=0.0)
        moments = []
        for hit, (start, end, score) in top_windows:
            is_match = not hit.result.is_absent and score >= min_score
            moments.append(MomentHit(hit.video_id, start, end, score, is_match))
        return MomentSearchResult(moments, len(hits))

    def compute_query_curves(self, video: str, query: str) -> QueryCurves:
        """Returns the curves of `query` over the video with the ID `video`.

        Raises:
            UserError: If that video has not been indexed.
        """
        if not (self._library and video in self._library.video_paths):
            raise UserError(f"the video {video} has not been indexed")
        model = self.model
        encoded_video = self._library.encode_video(video)
        with _MODEL_LOCK:
            [result] = model.search([encoded_video], query)
            similarity = model.similarity(encoded_video, query) if model.aligned_columns else ()
        saliency = np.array(_downsample_curve([clip.score for clip in result.clips]))
        if len(saliency):
            saliency = (saliency - saliency.min()) / (np.ptp(saliency) or 1)
        return QueryCurves(
            encoded_video.duration, _downsample_curve(similarity), saliency.round(2).tolist()
        )

    def answer_question(
        self, path: Path, question: str, options: Sequence[str] = ()
    ) -> list[Answer]:
        """Returns the answers to a question, most probable first.

        Args:
            path: A video or a feature file. It does not have to be indexed.
            question: The question's text.
            options: The options of a multiple-choice question.
        """
        from vidsift.inference.video_encoding import is_feature_file

        model = self.model
        model.require_command("ask")
        duration = self._durations.get(path.stem) if is_feature_file(path) else None
        encoded_video = model.encode(path, duration)
        with _MODEL_LOCK:
            return model.ask(encoded_video, question, options)

    def _run_indexing(self) -> None:
        """Runs one indexing pass, and releases the lock that `start_indexing` acquired."""
        try:
            if self._library is None:
                self._library = self._create_library()
            self._library.update(self._track_progress)
            self._progress = replace(self._progress, state="ready", current_video="")
        except Exception as error:  # Every error must end the pass, or the page would poll forever.
            if not isinstance(error, UserError | OSError):
                logger.exception("Indexing %s failed", self._directory)
            self._progress = replace(self._progress, state="failed", error_message=str(error))
        finally:
            self._indexing_lock.release()

    def _create_library(self) -> Library:
        if self._directory is None:
            raise UserError("To search, specify a video directory: vidsift serve VIDEOS --run RUN")
        library = self.model.library(self._directory, self._durations or None)
        with _MODEL_LOCK:
            # The retriever is built lazily. Building it here avoids a race between threads.
            _ = self.model.retriever
        return library

    def _track_progress(self, video_ids: list[str]) -> Iterator[str]:
        """Yields `video_ids` to `Library.update`, and records the progress before each."""
        assert self._library
        for processed_count, video_id in enumerate(video_ids):
            if self._is_stopped:
                return
            self._progress = replace(
                self._progress,
                state="reading",
                processed_count=processed_count,
                total_count=len(video_ids),
                current_video=video_id,
            )
            yield video_id
        attempted_videos = self._progress.skipped_videos.union(video_ids)
        self._progress = replace(
            self._progress,
            processed_count=len(video_ids),
            skipped_videos=attempted_videos.difference(self._library.video_paths),
        )


def _downsample_curve(curve: ArrayLike) -> list[float]:
    """Max-pools `curve` to at most `MAX_CURVE_POINTS` values, and rounds them to 4 decimals."""
    values = np.asarray(curve, float)
    if len(values) > MAX_CURVE_POINTS:
        bin_starts = np.arange(MAX_CURVE_POINTS) * len(values) // MAX_CURVE_POINTS
        values = np.maximum.reduceat(values, bin_starts)
    return values.round(4).tolist()
