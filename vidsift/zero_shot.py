"""Zero-shot video question answering with a multimodal model behind an OpenAI-compatible API.

The model receives each video as one image, a grid of numbered frames. It returns an answer and the
range of frames that supports it. This module does not import JAX.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from core_jax.errors import UserError
from core_jax.io.files import get_cache_directory
from core_jax.schema import Pair, Qid, WindowSeconds
from core_jax.splits.question_clips import validate_clip
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.dataset.query_encoding import normalize_answer_options
from data_prep.dataset.sources import (
    find_video_files,
    list_example_video_names,
    make_unmatched_videos_error,
)
from data_prep.jobs.worker_pool import map_in_threads
from data_prep.labelling.endpoint import ChatEndpoint
from data_prep.labelling.frame_grid import (
    convert_frame_range_to_seconds,
    make_blank_jpeg,
    render_frame_grid,
    validate_frame_count,
)
from data_prep.labelling.prompts import build_answer_schema, build_question_prompt
from data_prep.labelling.responses import LabelingError, parse_answer
from data_prep.video.decoding import read_video_duration
from vqa_jax.answers import Answer, Evidence

RESPONSE_CACHE_DIRECTORY_NAME = "replies"

logger = logging.getLogger(__name__)


class FrameGrid(NamedTuple):
    """A video, or a clip of it, as the image that the model receives.

    Attributes:
        jpeg_bytes: The grid of numbered frames.
        duration_seconds: The duration of the interval that the frames cover.
        start_seconds: The start of that interval in the video.
        video_path: The video file.
    """

    jpeg_bytes: bytes
    duration_seconds: float
    start_seconds: float
    video_path: Path


def connect(
    endpoint: str,
    model: str,
    *,
    key_variable: str | None = None,
    frames: int = 16,
    max_tokens: int = 1024,
    use_schema: bool = True,
    cache: str | Path | None = None,
) -> ZeroShotAnswerer:
    """Returns an answerer that sends questions to a multimodal model. No request is sent yet.

    Args:
        endpoint: The base URL of an OpenAI-compatible API, such as "http://localhost:11434/v1".
        model: The model's name at `endpoint`.
        key_variable: The environment variable that holds the API key.
        frames: The number of frames in the image of a video, from 2 to 64.
        max_tokens: The maximum number of tokens in a response.
        use_schema: Whether to request structured output. Not every server supports it.
        cache: A directory in whose `replies/` subdirectory the responses are cached. If None,
            they are cached in the user's cache directory.

    Raises:
        UserError: If `endpoint`, `key_variable` or `frames` is invalid.
    """
    validate_frame_count(frames)
    cache_directory = get_response_cache_directory(cache)
    chat_endpoint = ChatEndpoint(
        endpoint, model, cache_directory, key_variable=key_variable, max_tokens=max_tokens
    )
    return ZeroShotAnswerer(chat_endpoint, frames, use_schema=use_schema)


def get_response_cache_directory(cache: str | Path | None) -> Path:
    """Returns the directory of cached responses under `cache`, or under the default cache."""
    if cache:
        return Path(cache) / RESPONSE_CACHE_DIRECTORY_NAME
    return get_cache_directory(RESPONSE_CACHE_DIRECTORY_NAME)


@dataclass(frozen=True)
class ZeroShotAnswerer:
    """Answers questions through an endpoint, with the `encode` and `ask` of `vidsift.Model`.

    Attributes:
        endpoint: The model that answers.
        frame_count: The number of frames in the image of a video.
        instructions: Replaces the prompt's built-in instructions, unless it is None.
        use_schema: Whether to request structured output.
        use_blank_image: Whether to send a blank image, as a question-only baseline.
    """

    endpoint: ChatEndpoint
    frame_count: int = 16
    instructions: str | None = None
    use_schema: bool = True
    use_blank_image: bool = False

    def encode(self, path: str | Path, clip: WindowSeconds | None = None) -> FrameGrid:
        """Renders the frame grid of a video. No request is sent.

        Args:
            path: A video file.
            clip: The (start, end) in seconds of the interval to render, or None for all of it.

        Raises:
            UserError: If the video cannot be decoded, or `clip` is not an interval of it.
        """
        duration = read_video_duration(path)
        start, end = validate_clip(clip, duration) if clip else (0.0, duration)
        jpeg_bytes = render_frame_grid(Path(path), end - start, self.frame_count, start)
        if self.use_blank_image:
            jpeg_bytes = make_blank_jpeg(jpeg_bytes)
        return FrameGrid(jpeg_bytes, end - start, start, Path(path))

    def ask(
        self,
        video: FrameGrid,
        question: str,
        options: Sequence[str] = (),
        clip: WindowSeconds | None = None,
    ) -> list[Answer]:
        """Answers a question about a video.

        Args:
            video: A result of `encode`.
            question: The question.
            options: The answers to choose among. Empty for an open question.
            clip: The (start, end) in seconds of the only part of the video to send.

        Returns:
            A list of one answer, whose probability is None.

        Raises:
            UserError: If an argument is invalid, the request fails, or the response is invalid.
        """
        if not question.strip():
            raise UserError("the question is empty")
        label = Pair(0, "", " ".join(question.split()), options=normalize_answer_options(options))
        if clip:
            video = self.encode(video.video_path, clip)
        self.endpoint.stop_event.clear()
        try:
            return [self._request_answer(video, label)]
        except LabelingError as error:
            raise UserError(f"no answer to {question[:80]!r}: {error}") from None

    def answer_questions(
        self, questions: AnnotationSet, video_directory: Path, worker_count: int = 4
    ) -> dict[Qid, Answer | LabelingError]:
        """Answers all questions of an annotation file. Errors are logged as they occur.

        Args:
            questions: The questions.
            video_directory: The directory of their videos.
            worker_count: The number of videos to process concurrently.

        Returns:
            For each qid, its answer or the error that prevented one.

        Raises:
            UserError: If `video_directory` has none of the videos.
        """
        labels_by_video = questions.group_by_video()
        paths = find_video_files(video_directory, labels_by_video)
        if not paths:
            example_names = list_example_video_names(video_directory)
            raise make_unmatched_videos_error(
                questions, f"no video in {video_directory}", example_names
            )

        def answer_video(video_id: str) -> dict[Qid, Answer | LabelingError]:
            labels = labels_by_video[video_id].values()
            if video_id not in paths:
                error = LabelingError("no video", f"it is not in {video_directory}")
                return _reject_labels(video_id, labels, error)
            return self._answer_video(video_id, paths[video_id], labels)

        results = map_in_threads(
            answer_video, labels_by_video, worker_count, self.endpoint.stop_event
        )
        return {qid: result for by_qid in results for qid, result in by_qid.items()}

    def _answer_video(
        self, video_id: str, path: Path, labels: Iterable[Pair]
    ) -> dict[Qid, Answer | LabelingError]:
        """Answers the questions about one video, rendering each distinct clip once."""
        labels_by_clip = defaultdict(list)
        for label in labels:
            labels_by_clip[label.clip].append(label)
        results: dict[Qid, Answer | LabelingError] = {}
        for clip, clip_labels in labels_by_clip.items():
            try:
                frame_grid = self.encode(path, clip)
            except UserError as error:
                video_error = LabelingError("unreadable video", str(error))
                results |= _reject_labels(video_id, clip_labels, video_error)
                continue
            for label in clip_labels:
                try:
                    results[label.qid] = self._request_answer(frame_grid, label)
                except LabelingError as error:
                    logger.warning("%s, qid %s: %s", label.video, label.qid, error)
                    results[label.qid] = error
        return results

    def _request_answer(self, frame_grid: FrameGrid, label: Pair) -> Answer:
        """Returns the model's answer to `label`, or raises `LabelingError`."""
        options = label.canonical_options  # Sorted, so that their order cannot affect the answer.
        prompt = build_question_prompt(label.text, options, self.frame_count, self.instructions)
        schema = build_answer_schema(options, self.frame_count) if self.use_schema else None
        response = self.endpoint.fetch_response(prompt, frame_grid.jpeg_bytes, schema)
        text, frame_range = parse_answer(response, options, self.frame_count)
        evidence = None
        if frame_range:
            offsets = convert_frame_range_to_seconds(
                *frame_range, frame_grid.duration_seconds, self.frame_count
            )
            start, end = (round(frame_grid.start_seconds + offset, 3) for offset in offsets)
            evidence = Evidence(start, end)
        choice = label.options.index(text) if options else None
        return Answer.from_fields(text, None, choice, evidence)


def _reject_labels(
    video_id: str, labels: Iterable[Pair], error: LabelingError
) -> dict[Qid, Answer | LabelingError]:
    """Logs `error` once, and returns it as the result of each of `labels`."""
    logger.warning("%s: %s", video_id, error)
    return {label.qid: error for label in labels}
