"""Predictors for queries that arrive one at a time, as a text and some encoded videos.

`QueryPredictor` is the interface that `Model` and `Library` use. `RunPredictor` implements it with
a run, and `TrainingFreePredictor` with only the similarities of a CLIP or SigLIP encoder.
"""

import abc
import functools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from core_jax.data.ragged import Ragged
from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.schema import DEFAULT_RATED_CLIP_SECONDS, Label, Moment, Pair, WindowSeconds
from data_prep.dataset.query_encoding import QueryEncoder
from morp_jax.long_video.chunking import ChunkingConfig
from morp_jax.models.training_free import SEARCH_CHUNKING_CONFIG, Search
from morp_jax.predictions import MomentPrediction, Result
from morp_jax.retrieval.retriever import Retriever
from vidsift.inference.question_options import OpenOptionRanker, check_option_words
from vidsift.inference.video_encoding import Video, require_duration
from vidsift.task_registry import TASK_REGISTRY, get_task_class
from vqa_jax.answers import Answer

if TYPE_CHECKING:
    from vidsift.runs.loading import TrainedRun

MAX_RESULT_WINDOWS = 10

logger = logging.getLogger(__name__)


class QueryPredictor(abc.ABC):
    """Predicts moments or answers for a text.

    Call `require_command` first: a predictor supports either `find` or `ask`.

    Attributes:
        query_encoder: The encoder of queries, questions and options.
        trained_run: The run that predicts, or None if there is no run.
    """

    query_encoder: QueryEncoder
    trained_run: TrainedRun | None = None

    @property
    @abc.abstractmethod
    def aligned_columns(self) -> slice | None:
        """The feature columns that share the text embedding space, or None if there are none."""

    @property
    @abc.abstractmethod
    def retriever(self) -> Retriever | None:
        """The model of whether a video contains an event, or None if there is no such model."""

    @property
    @abc.abstractmethod
    def chunking_config(self) -> ChunkingConfig:
        """How a video is divided into the chunks that `retriever` scores."""

    @property
    @abc.abstractmethod
    def can_skip_videos(self) -> bool:
        """Whether a library may select the videos to search by `retriever` alone."""

    @abc.abstractmethod
    def require_command(self, command: str) -> None:
        """Raises `UserError` unless the predictor supports `command`, which is "find" or "ask"."""

    @abc.abstractmethod
    def embed_query(self, query: str) -> Float[np.ndarray, " width"]:
        """Returns the embedding of `query` in the space of `retriever`, which must exist."""

    @abc.abstractmethod
    def predict_moments(
        self, videos: Sequence[Video], query: str, window_count: int
    ) -> list[MomentPrediction]:
        """Returns the prediction for `query` in each video.

        Args:
            videos: At least one video. Each must have a duration.
            query: A description of the event.
            window_count: How many windows the caller needs for each video. A prediction may have
                more or fewer.
        """

    @abc.abstractmethod
    def predict_answers(
        self, video: Video, question: str, options: tuple[str, ...], clip: WindowSeconds | None
    ) -> list[Answer]:
        """Returns the most probable answers to `question`, in descending order of probability.

        Args:
            video: The video that the question is about.
            question: The question.
            options: The result of `normalize_answer_options`. Empty for an open question.
            clip: The (start, end) in seconds of the only part of `video` to use, or None for all.
        """

    def search_videos(self, videos: Sequence[Video], query: str, top: int) -> list[Result]:
        """Returns `predict_moments` for `query` in `videos` as results of at most `top` windows."""
        durations = [require_duration(video) for video in videos]
        window_count = min(top, MAX_RESULT_WINDOWS)
        predictions = self.predict_moments(videos, query, window_count)
        return [
            Result.from_prediction(prediction, duration, window_count, DEFAULT_RATED_CLIP_SECONDS)
            for prediction, duration in zip(predictions, durations)
        ]

    def encode_text(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sentence embedding and the token embeddings of `text`.

        Raises:
            UserError: If `text` is empty, or the encoder or the model cannot represent it.
        """
        if not text.strip():
            raise UserError("the query is empty")
        self._check_vocabulary(text)
        return self.query_encoder.encode_text(text.strip())

    def _check_vocabulary(self, text: str) -> None:  # noqa: B027
        """Checks `text` against the model's own vocabulary. By default there is none."""


class TrainingFreePredictor(QueryPredictor):
    """Finds moments by the similarity of frames to the text, which `query_encoder` embeds."""

    def __init__(self, query_encoder: QueryEncoder) -> None:
        self.query_encoder = query_encoder

    @property
    def aligned_columns(self) -> slice:
        return slice(None)

    @functools.cached_property
    def retriever(self) -> Retriever:
        return Retriever.from_reference_embeddings(self.query_encoder.load_reference_embeddings())

    @property
    def chunking_config(self) -> ChunkingConfig:
        return SEARCH_CHUNKING_CONFIG

    @property
    def can_skip_videos(self) -> bool:
        return True  # The windows come from the same similarities as the retriever's scores.

    def require_command(self, command: str) -> None:
        if command != "find":
            task_name = _get_task_name(command)
            raise UserError(f"`{command}` needs a --run that was trained for {task_name}")

    def embed_query(self, query: str) -> Float[np.ndarray, " width"]:
        retriever = self.retriever
        sentence_embedding, _ = self.encode_text(query)
        return retriever.embed_queries(sentence_embedding[None])[0]

    def predict_moments(
        self, videos: Sequence[Video], query: str, window_count: int
    ) -> list[MomentPrediction]:
        query_embeddings = self.embed_query(query)[None]
        search = Search()
        predictions = []
        for video in videos:
            duration = require_duration(video)
            predictions += search(
                video.features, duration, query_embeddings, self.retriever, window_count
            )
        return predictions

    def predict_answers(
        self, video: Video, question: str, options: tuple[str, ...], clip: WindowSeconds | None
    ) -> list[Answer]:
        raise NotImplementedError("answering a question needs a trained run")


class RunPredictor(QueryPredictor):
    """Predicts with `trained_run`, through the same code that evaluates it on a dataset.

    A query is encoded by `query_encoder` and passed to the task as a `Split` of one label for each
    video, with features in the dataset's float16. Its prediction therefore equals that of the same
    label in a dataset.
    """

    trained_run: TrainedRun

    def __init__(self, trained_run: TrainedRun, query_encoder: QueryEncoder) -> None:
        self.trained_run = trained_run
        self.query_encoder = query_encoder
        self._warned_texts: set[str] = set()

    @property
    def aligned_columns(self) -> slice | None:
        return self.trained_run.metadata.aligned_columns

    @property
    def retriever(self) -> Retriever | None:
        return self._moment_task.retriever

    @property
    def chunking_config(self) -> ChunkingConfig:
        return self._moment_task.chunking_config

    @property
    def can_skip_videos(self) -> bool:
        return self.retriever is not None and bool(self.retriever.can_skip_videos)

    def require_command(self, command: str) -> None:
        required_task = _get_task_name(command)
        trained_task = self.trained_run.metadata.task
        if trained_task != required_task:
            raise UserError(
                f"the run was trained for {trained_task}, not {required_task}: "
                f"use `{TASK_REGISTRY[trained_task].query_command}`"
            )
        if not isinstance(self.trained_run.predictor.task, get_task_class(required_task)):
            raise UserError("the run has a custom task: use `evaluate --out` for its predictions")

    def embed_query(self, query: str) -> Float[np.ndarray, " width"]:
        text_split = self._build_query_split([], [Moment(0, "", query)])
        preprocessor = self.trained_run.predictor.preprocessor
        return self._moment_task.embed_queries(text_split, preprocessor)[0]

    def predict_moments(
        self, videos: Sequence[Video], query: str, window_count: int
    ) -> list[MomentPrediction]:
        run = self._moment_run
        labels = [Moment(qid, "", query) for qid in range(len(videos))]
        split = self._build_query_split(videos, labels)
        with run.user_code_context():
            decoded, model_split = run.model_adapter.decode_split(split, pad_shapes=True)
            return self._moment_task.build_moment_predictions(decoded, model_split)

    def predict_answers(
        self, video: Video, question: str, options: tuple[str, ...], clip: WindowSeconds | None
    ) -> list[Answer]:
        has_open_answers = self.trained_run.predictor.preprocessor.option_standardizer is None
        if options and has_open_answers:
            split = self._build_query_split([video], [Pair(0, "", question, clip=clip)])
            return self._option_ranker.rank_options(split, options)
        check_option_words(self.trained_run, options)
        label = Pair(0, "", question, options=options, clip=clip)
        split = self._build_query_split([video], [label])
        [answers] = self.trained_run.rank_predictions(split, pad_shapes=True)
        return answers

    def _check_vocabulary(self, text: str) -> None:
        """Raises if no content word of `text` is known, and warns once about unknown words."""
        if not self.trained_run.uses_word_embeddings:
            return
        preprocessor = self.trained_run.predictor.preprocessor
        unknown_words, has_known_word = preprocessor.find_unknown_words(text)
        if not has_known_word:
            raise UserError(
                f"the run knows none of the words in {text[:80]!r}, apart from stop words: its "
                "vocabulary comes from its training texts"
            )
        if unknown_words and text not in self._warned_texts:
            self._warned_texts.add(text)
            logger.warning("The run does not know the words: %s", ", ".join(unknown_words))

    @functools.cached_property
    def _moment_run(self) -> TrainedRun:
        """`trained_run`, with the training-free retriever if it has none and can use that one."""
        run = self.trained_run
        task: Any = run.predictor.task
        is_localizing = task.has_windows and run.predictor.config["visual"]
        if task.retriever or not is_localizing or not run.metadata.aligned_columns:
            return run
        load_references = self.query_encoder.load_reference_embeddings
        return run.with_task(Search().equip(task, run.metadata, load_references))

    @property
    def _moment_task(self) -> Any:
        return self._moment_run.predictor.task

    @functools.cached_property
    def _option_ranker(self) -> OpenOptionRanker:
        return OpenOptionRanker(self.trained_run)

    def _build_query_split(self, videos: Sequence[Video], labels: Sequence[Label]) -> Split:
        """Returns a split in which label i is about video i. All labels have the same text.

        `videos` may be empty if only the text features of the split are read.
        """
        sentence_embedding, token_embeddings = self.encode_text(labels[0].text)
        text_indices = np.zeros(len(labels), int)

        def load_token_embeddings() -> Ragged:
            tokens = Ragged.from_rows([token_embeddings], np.float16, token_embeddings.shape[1:])
            return tokens.select_rows(text_indices)

        return Split(
            name="query",
            video_ids=[""] * len(videos),
            duration_seconds=np.array([video.duration or 0 for video in videos], float),
            row_counts=np.array([len(video.features) for video in videos], np.int32),
            labels=list(labels),
            video_index=np.arange(len(labels), dtype=np.int32),
            sentence_embeddings=sentence_embedding[None][text_indices].astype(np.float16),
            frames=lambda video_index: videos[video_index].features.astype(np.float16),
            load_token_embeddings=load_token_embeddings,
            option_embeddings={
                option: self.query_encoder.encode_text(option)[0].astype(np.float16)
                for option in labels[0].canonical_options
            },
        )


def _get_task_name(command: str) -> str:
    """Returns the name of the task whose runs `command` queries."""
    [task_name] = (name for name, spec in TASK_REGISTRY.items() if spec.query_command == command)
    return task_name
