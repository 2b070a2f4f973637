"""The Python API: load a model, encode a video once, and query it many times."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.schema import (
    DEFAULT_STREAM_NAME,
    StreamMetadata,
    WindowSeconds,
)
from data_prep.dataset.query_encoding import QueryEncoder, normalize_answer_options
from data_prep.encoders import registry
from data_prep.encoders.names import DEFAULT_FPS, DEFAULT_VIDEO_ENCODER
from data_prep.features.cache import compute_weights_hash
from morp_jax.long_video.chunking import ChunkingConfig
from morp_jax.predictions import RETRIEVER_REQUIREMENT_MESSAGE, Result, Window
from morp_jax.retrieval.retriever import Retriever
from vidsift.inference.library import Library
from vidsift.inference.predictors import (
    MAX_RESULT_WINDOWS,
    QueryPredictor,
    RunPredictor,
    TrainingFreePredictor,
)
from vidsift.inference.video_encoding import (
    Video,
    VideoFeatureLoader,
    require_same_setting,
)
from vidsift.sharing.encoders import locate_encoders
from vqa_jax.answers import Answer

if TYPE_CHECKING:
    from core_jax.batch import Batch
    from vidsift.inference.inspection import Activations, LabeledBatch, RunInspector
    from vidsift.runs.loading import TrainedRun


def load(
    run: str | Path | None = None,
    *,
    encoder: str | None = None,
    fps: float | None = None,
    weights: str | Path | None = None,
    cache: str | Path | None = None,
    trust_code: bool = False,
) -> Model:
    """Loads a trained run, or a training-free model that searches by CLIP or SigLIP similarity.

    Args:
        run: The directory of a finished run or of an export, or `hf://OWNER/NAME[@REVISION]`. If
            None, the model is training-free: it finds moments, but cannot answer questions.
        encoder: The Hugging Face name or the directory of a CLIP or SigLIP model. The default is
            `google/siglip-base-patch16-224`. A run uses the encoder that it was trained
            with, and rejects any other. If an export's encoder was a local directory, pass its
            path on this machine.
        fps: Feature rows per second of video. The default is 2. A run uses the rate that it was
            trained with and rejects any other, unless its dataset did not record a rate.
        weights: The weights file of an encoder that is not downloaded, such as C3D.
        cache: The directory in which encoded videos are cached. If None, the default cache.
        trust_code: Whether to allow loading a run with a custom model or task, which imports the
            Python code that is stored in the run.

    Returns:
        The model. Its encoders are loaded when they are first used.

    Raises:
        UserError: If `run` cannot be loaded, if `encoder`, `fps` or `weights` differs from the
            run's, or if there is no run and `encoder` has no text tower.
    """
    if run is None:
        return _load_training_free_model(encoder, fps, weights, cache)

    from vidsift.runs.loading import load_run  # Slow to import, and only a run needs it.

    trained_run = load_run(run, trust_code)
    metadata = locate_encoders(trained_run.metadata, [encoder] if encoder else [])
    streams = tuple(
        dataclasses.replace(stream, fps=stream.fps or fps) for stream in metadata.streams
    )
    feature_loader = VideoFeatureLoader(streams, weights, cache, metadata.format_version)
    if encoder and metadata == trained_run.metadata:
        require_same_setting(str(run), "encoder", feature_loader.encoder_name, encoder)
    for stream in streams:
        if fps is not None:
            require_same_setting(str(run), "fps", stream.fps, fps)
        if stream.weights_digest and weights:
            weights_hash = compute_weights_hash(weights, cache)
            require_same_setting(str(weights), "weights' hash", stream.weights_digest, weights_hash)
    query_encoder = QueryEncoder.from_metadata(metadata, cache)
    return Model(RunPredictor(trained_run, query_encoder), feature_loader)


def _load_training_free_model(
    encoder: str | None, fps: float | None, weights: str | Path | None, cache: str | Path | None
) -> Model:
    encoder = encoder or DEFAULT_VIDEO_ENCODER
    if not registry.has_text_tower(encoder):
        raise UserError(
            f"{encoder!r} is not the hub name or directory of a CLIP or SigLIP model, so it "
            "cannot compare a text with a frame. Name such a model, or give a trained --run."
        )
    if fps is None:
        fps = DEFAULT_FPS
    stream = StreamMetadata(DEFAULT_STREAM_NAME, 0, encoder, fps)
    predictor = TrainingFreePredictor(QueryEncoder(encoder, cache_directory=cache))
    return Model(predictor, VideoFeatureLoader((stream,), weights, cache))


@dataclasses.dataclass(eq=False)
class Model:
    """A model that finds moments in videos or answers questions about them.

    Create one with `vidsift.load`. A run for moments and the training-free model support `find`,
    `match`, `search` and `library`. A run for question answering supports `ask`. `module`,
    `weights`, `get_batch` and `compute_activations` expose the network of any trained run.

    Attributes:
        predictor: Computes the predictions for a text and encoded videos.
        feature_loader: Encodes videos and reads feature files.
    """

    predictor: QueryPredictor
    feature_loader: VideoFeatureLoader

    @property
    def encoder(self) -> str | None:
        """The name of the video encoder, or None if the run's dataset did not record it."""
        return self.feature_loader.encoder_name

    @property
    def fps(self) -> float | None:
        """Feature rows per second of video, or None if the run's dataset did not record it."""
        return self.feature_loader.fps

    @property
    def aligned_columns(self) -> slice | None:
        """The feature columns that `similarity` compares with a text, or None if there are none."""
        return self.predictor.aligned_columns

    @property
    def trained_run(self) -> TrainedRun | None:
        """The loaded run, or None if `load` was called without one."""
        return self.predictor.trained_run

    @property
    def retriever(self) -> Retriever | None:
        """The model that computes `match`, or None if the run has none."""
        return self.predictor.retriever

    @property
    def chunking_config(self) -> ChunkingConfig:
        """How a long video is divided into chunks for moment retrieval."""
        return self.predictor.chunking_config

    def encode(self, path: str | Path, duration: float | None = None) -> Video:
        """Encodes a video file, or reads its features from the cache.

        Args:
            path: A video file. A run also accepts a feature file, such as `.npy` or `.npz`.
            duration: For a feature file, the seconds of video that it covers. It is not needed if
                the feature rate is known, or for `ask` without `clip`.

        Returns:
            The encoded video, which any number of queries can use.

        Raises:
            UserError: If the file cannot be read, or its features differ from the model's in
                width or rate.
        """
        return self.feature_loader(Path(path), duration)

    def library(
        self, directory: str | Path, durations: Mapping[str, float] | float | None = None
    ) -> Library:
        """Returns a library that searches all videos in `directory`. No video is read yet.

        Args:
            directory: A directory of video files, or of feature files for a run.
            durations: For feature files, the seconds of video that they cover: one number for all
                files, or a mapping by video id.

        Raises:
            UserError: If the model does not find moments, or `directory` is not a directory.
        """
        self.require_command("find")
        return Library(self.predictor, self.feature_loader, Path(directory), durations)

    def find(self, video: Video, query: str) -> list[Window]:
        """Returns the windows of `video` that best match `query`.

        Args:
            video: A result of `encode`.
            query: A description of the event.

        Returns:
            Up to 10 windows as (start, end, score), with times in seconds, in descending order of
            score. A score is the window's expected IoU times the probability that the event is
            present, so scores are comparable across videos.
        """
        [result] = self.search([video], query)
        return result.windows

    def match(self, video: Video, query: str) -> float:
        """Returns the probability that `video` contains the event, with a prior of 0.5.

        Args:
            video: A result of `encode`.
            query: A description of the event.

        Raises:
            UserError: If the model has no retriever, as in a run that was trained without video
                or only on saliency ratings.
        """
        [result] = self.search([video], query, top=1)
        if result.match is None:
            raise UserError(
                f"`match` needs the training-free model, or {RETRIEVER_REQUIREMENT_MESSAGE}"
            )
        return result.match

    def search(
        self, videos: Sequence[Video], query: str, top: int = MAX_RESULT_WINDOWS
    ) -> list[Result]:
        """Searches each of `videos` for `query`.

        Args:
            videos: Results of `encode`.
            query: A description of the event.
            top: The maximum number of windows for each video. Values above 10 are treated as 10.

        Returns:
            One result for each video, in the order of `videos`, with its windows, its `match` and
            the saliency of its 2-second clips.

        Raises:
            UserError: If the model does not find moments, if a video was encoded with other
                settings or has no duration, or if `query` is empty or cannot be encoded.
        """
        self.require_command("find")
        for video in videos:
            self.feature_loader.validate_video(video)
        return self.predictor.search_videos(videos, query, top)

    def ask(
        self,
        video: Video,
        question: str,
        options: Sequence[str] = (),
        clip: WindowSeconds | None = None,
    ) -> list[Answer]:
        """Answers a question about a video.

        Args:
            video: A result of `encode`.
            question: The question.
            options: The answers to choose among. For a run that was trained on open questions,
                they must be among its training answers.
            clip: The (start, end) of the only part of `video` that the model sees. The clip and
                the evidence are both in seconds from the start of the whole video.

        Returns:
            Up to 5 answers in descending order of probability. Each unpacks as (answer,
            probability), and has the attributes `choice` and `evidence`.

        Raises:
            UserError: If the model does not answer questions, if `video` was encoded with other
                settings, or if `question`, `options` or `clip` is invalid.
        """
        self.require_command("ask")
        self.feature_loader.validate_video(video)
        normalized_options = normalize_answer_options(options)
        return self.predictor.predict_answers(video, question, normalized_options, clip)

    def similarity(self, video: Video, query: str) -> Float[np.ndarray, " rows"]:
        """Returns the cosine similarity of `query` to each row of `video.features`.

        Args:
            video: A result of `encode`.
            query: Any text.

        Raises:
            UserError: If the model's text and video encoders do not share an embedding space.
        """
        if not self.aligned_columns:
            raise UserError("the run's texts and frames come from different encoders")
        self.feature_loader.validate_video(video)
        sentence_embedding, _ = self.predictor.encode_text(query)
        return video.features[:, self.aligned_columns] @ sentence_embedding

    @functools.cached_property
    def module(self) -> Any:
        """The run's network: a Linen module, or an NNX module that holds the trained weights.

        An NNX module is in evaluation mode. Changing it does not affect this model's predictions.
        """
        return self._inspector.build_module()

    @property
    def weights(self) -> dict[str, Any]:
        """The trained variables by collection, such as "params", as Linen's `apply` takes them."""
        return self._inspector.weights

    def get_batch(
        self,
        split: str,
        *,
        qids: Sequence[str | int] | None = None,
        indices: Sequence[int] | None = None,
        data: str | Path | None = None,
    ) -> LabeledBatch:
        """Returns selected labels as a batch, as the model receives them in evaluation.

        Args:
            split: The name of a split, such as "test".
            qids: The ids of the labels. The rows are in the same order.
            indices: Their indices in the split, instead of `qids`. The default is the first 8.
            data: The dataset directory. The default is the one that the run was trained on.

        Returns:
            The batch, with the label and the interval of the video for each row.

        Raises:
            UserError: If the model has no trained network, if the dataset is missing or has other
                encoders than the run, or if it lacks the split or a label.
        """
        inspector = self._inspector
        assert self.trained_run
        data = data or self.trained_run.predictor.config["data"]
        if not data:
            raise UserError("the model does not record its dataset. Name one with data=DIR.")
        return inspector.build_batch(Dataset(data), split, qids, indices)

    def compute_activations(self, batch: Batch) -> Activations:
        """Runs the network in evaluation mode, and returns its raw outputs and sown values.

        Args:
            batch: The field `batch` of the result of `get_batch`, or a modified copy of it.

        Raises:
            UserError: If the model has no trained network.
        """
        return self._inspector.compute_activations(batch)

    @functools.cached_property
    def _inspector(self) -> RunInspector:
        if self.trained_run is None:
            raise UserError("the training-free model has no network. Pass a run to `vidsift.load`.")
        from vidsift.inference.inspection import RunInspector  # Slow to import.

        return RunInspector(self.trained_run)

    def require_command(self, command: str) -> None:
        """Raises `UserError` unless the model supports `command`, which is "find" or "ask"."""
        self.predictor.require_command(command)
