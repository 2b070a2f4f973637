"""The moment retrieval task, which connects the models, losses and methods to the trainer.

Labels and predictions are in seconds. Models and losses work in fractions of the video, and this
module converts between the two.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from core_jax.audit import Audit
from core_jax.data.preprocessing import Preprocessor
from core_jax.data.ragged import Ragged
from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.methods.co_teaching import train_with_co_teaching
from core_jax.methods.elr import train_with_elr
from core_jax.methods.mean_teacher import train_with_mean_teacher
from core_jax.schema import DEFAULT_RATED_CLIP_SECONDS, DatasetMetadata, Moment
from core_jax.splits.chunks import ChunkedSplit, partition_by_chunk_count
from core_jax.task import Task, get_prediction, resolve_component
from morp_jax.boundary_loss import compute_boundary_loss_terms
from morp_jax.candidates import RANKING_FUNCTIONS, compute_saliency_scores
from morp_jax.defaults import DecodeHyperparameters
from morp_jax.highlights.metrics import PREDICTED_SALIENCY_KEY
from morp_jax.highlights.ratings import (
    build_rating_targets,
    compute_clip_grid,
    find_salient_spans,
    get_clip_ratings,
    get_rated_clip_seconds,
    is_rated,
    resample_to_clip_grid,
)
from morp_jax.long_video.chunked_inference import (
    WeightedChunks,
    merge_chunk_predictions,
    select_all_chunks,
    select_weighted_chunks,
)
from morp_jax.long_video.chunking import (
    MAX_DEFAULT_CLIP_COUNT,
    ChunkingConfig,
    build_window_training_chunks,
    restore_first_windows,
)
from morp_jax.long_video.multiscale import (
    MultiscaleChunks,
    build_multiscale_chunks,
    build_rating_training_chunks,
    find_window_chunk_indices,
    merge_into_window_chunks,
    merge_multiscale_saliency,
)
from morp_jax.loss import (
    compute_iou_loss_terms,
    compute_scaled_iou_loss_terms,
    compute_softmax_loss_terms,
)
from morp_jax.matching_loss import (
    compute_contrastive_matching_loss_terms,
    compute_hinge_matching_loss_terms,
    compute_matching_loss_terms,
)
from morp_jax.methods.recorrect import train_with_recorrect
from morp_jax.methods.sift import train_with_sift
from morp_jax.methods.span_classes import compute_span_class_probabilities
from morp_jax.methods.synthetic_noise import inject_label_noise
from morp_jax.metrics import MomentEvaluator, has_only_ratings
from morp_jax.models.detr import Detr
from morp_jax.models.moment_detr import MomentDetr
from morp_jax.models.qd_detr import QdDetr
from morp_jax.models.simbase import SimBase
from morp_jax.models.span import Span
from morp_jax.models.tan2d import Tan2d
from morp_jax.models.training_free import Search
from morp_jax.models.vslnet import VslNet
from morp_jax.nms import apply_nms
from morp_jax.predictions import RETRIEVER_REQUIREMENT_MESSAGE, MomentPrediction
from morp_jax.retrieval.metrics import score_retrieval
from morp_jax.retrieval.retriever import Retriever
from morp_jax.retrieval.training import compute_text_features, fit_retriever

# In a longer video, a label with windows and no ratings gets no saliency in a predictions file.
# No metric reads it, and the file would grow with the square of the video's length.
MAX_UNRATED_SALIENCY_SECONDS = 3600.0
# The clip counts among which `select_clip_count` chooses.
DEFAULT_CLIP_COUNTS = (32, 64, MAX_DEFAULT_CLIP_COUNT)
# The methods that cannot train on labels that have only ratings.
WINDOW_CORRECTING_METHODS = ("recorrect", "sift")


class DecodedMoments(NamedTuple):
    """A model's outputs after ranking and non-maximum suppression.

    Attributes:
        windows: Rows of (start, end, score) in fractions of the video, best first. Unused rows have
            the score -inf. It is None for a run that was trained only on ratings.
        saliency: From 0 to 1 for each of the model's clips, or None if it predicts no saliency.
    """

    windows: Float[Array | np.ndarray, "labels windows 3"] | None
    saliency: Float[Array | np.ndarray, "labels clips"] | None


@dataclasses.dataclass(frozen=True)
class Moments(MomentEvaluator, Task):
    """Moment retrieval and highlight detection.

    The attributes are stored with a run. The first three come from `config.decode`, and `fit` and
    `learn` set the others.

    Attributes:
        ranking: The key of `RANKING_FUNCTIONS` by which candidates are scored.
        windows: The maximum number of windows that is returned for a query.
        overlap: The IoU threshold of non-maximum suppression.
        has_windows: Whether the training labels had windows, and not only ratings.
        has_ratings: Whether the training labels had ratings. Formats 1 to 3 did not record this.
        clip_seconds: The length of the clips whose saliency is predicted for a label without
            ratings. If it is 0, there is a clip for each feature row.
        chunk_seconds: See `ChunkingConfig`.
        max_unchunked_seconds: See `ChunkingConfig`.
        clips_per_moment: The minimum number of clips that the median moment should cover.
        arrays: The result of `Retriever.to_arrays`, or empty if the run has no retriever.
    """

    ranking: str = DecodeHyperparameters.ranking
    windows: int = DecodeHyperparameters.windows
    overlap: float = DecodeHyperparameters.overlap
    has_windows: bool = True
    has_ratings: bool = False
    clip_seconds: float = DEFAULT_RATED_CLIP_SECONDS
    chunk_seconds: float = 0.0
    max_unchunked_seconds: float = 0.0
    clips_per_moment: float = 0.0
    arrays: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    # The key of each field in a run's `inputs.json`.
    stored_keys: ClassVar[Mapping[str, str]] = {
        "ranking": "ranking",
        "windows": "windows",
        "overlap": "overlap",
        "has_windows": "timed",
        "has_ratings": "rated",
        "clip_seconds": "clip_seconds",
        "chunk_seconds": "view",
        "max_unchunked_seconds": "whole",
        "clips_per_moment": "clips_per_moment",
    }
    name = "moments"
    models: ClassVar = {
        "detr": Detr,
        "moment_detr": MomentDetr,
        "qd_detr": QdDetr,
        "search": Search,
        "span": Span,
        "simbase": SimBase,
        "tan2d": Tan2d,
        "vslnet": VslNet,
    }
    losses: ClassVar = {
        "softmax": compute_softmax_loss_terms,
        "iou": compute_iou_loss_terms,
        "scaled_iou": compute_scaled_iou_loss_terms,
        "boundary": compute_boundary_loss_terms,
        "matching": compute_matching_loss_terms,
        "hinge_matching": compute_hinge_matching_loss_terms,
        "contrastive_matching": compute_contrastive_matching_loss_terms,
    }
    methods: ClassVar = {
        "recorrect": train_with_recorrect,
        "sift": train_with_sift,
        "mean_teacher": train_with_mean_teacher,
        "co_teaching": train_with_co_teaching,
        "elr": train_with_elr,
    }
    resample_to_fixed_length = True
    output_contract = (
        "A moment model returns `Candidates(anchors, logits)`, with anchors of shape [spans, 2] in "
        "fractions of the video and logits of shape [labels, spans], or `Candidates.of(spans, "
        "logits)`, with spans of shape [labels, spans, 2]. It may also return a tuple that starts "
        "with those candidates, or a dict that has them as `prediction`."
    )
    spoil = staticmethod(inject_label_noise)

    @classmethod
    def from_config(cls, config: Any) -> Moments:
        """Returns the task with the settings in `config.decode`, and nothing fitted.

        Raises:
            UserError: If `config.decode.ranking` is unknown.
        """
        resolve_component("decode", {"name": config["decode"]["ranking"]}, RANKING_FUNCTIONS)
        return cls(**config["decode"])

    @classmethod
    def fit(cls, train: Split, config: Any) -> Moments:
        """Returns the task for `config`, with the label type and the chunk length of `train`.

        Raises:
            UserError: If the config's method corrects windows, and the labels have none.
        """
        has_windows = not has_only_ratings(train.labels)
        method_name = config["method"]["name"]
        if not has_windows and method_name in WINDOW_CORRECTING_METHODS:
            raise UserError(
                f"the method {method_name} corrects windows, but the training labels have only "
                "saliency ratings. Use the method plain."
            )
        rated_label = next(filter(is_rated, train.labels), None)
        clip_seconds = DEFAULT_RATED_CLIP_SECONDS
        if rated_label is not None:
            clip_seconds = get_rated_clip_seconds(rated_label)
        task = dataclasses.replace(
            cls.from_config(config),
            has_windows=has_windows,
            has_ratings=rated_label is not None,
            clip_seconds=clip_seconds,
            clips_per_moment=config["clips_per_moment"],
        )
        return task.with_chunking_config(ChunkingConfig.from_split(train, config["view"]))

    @property
    def chunking_config(self) -> ChunkingConfig:
        """Determines which videos are split into chunks."""
        return ChunkingConfig(self.chunk_seconds, self.max_unchunked_seconds)

    @functools.cached_property
    def retriever(self) -> Retriever | None:
        """The run's retriever, if it has one."""
        return Retriever.from_arrays(self.arrays) if self.arrays else None

    def with_chunking_config(self, chunking_config: ChunkingConfig) -> Moments:
        """Returns a copy of this task that uses `chunking_config`."""
        return dataclasses.replace(
            self,
            chunk_seconds=chunking_config.chunk_seconds,
            max_unchunked_seconds=chunking_config.max_unchunked_seconds,
        )

    def merge_pretrained_task(self, pretrained: Any) -> Moments:
        """Returns this task with the retriever of `pretrained`, which `learn` then builds on."""
        return dataclasses.replace(self, arrays=pretrained.arrays)

    def learn(
        self, train: Split | None, preprocessor: Preprocessor, metadata: DatasetMetadata
    ) -> Moments:
        """Returns this task with a fitted retriever, or with none if there are no windows to fit.

        Args:
            train: The labels that are trained on with their video, or None if there are none.
            preprocessor: The run's preprocessor.
            metadata: The dataset's metadata.
        """
        if not (train and self.has_windows):
            return dataclasses.replace(self, arrays={})
        retriever = fit_retriever(
            train,
            _compute_window_fractions,
            self.chunking_config,
            preprocessor,
            metadata,
            pretrained=self.retriever,
        )
        return dataclasses.replace(self, arrays=retriever.to_arrays())

    def select_clip_count(self, train: Split) -> int:
        """Returns the default of `config.clips` for the labels of `train`.

        If more than half of the labels have the same number of rated clips, from 2 to 128, it is
        that number. Otherwise it is the smallest of 32, 64 and 128 that is sufficient:

        - With windows, the 10th percentile of the moments must cover two clips, and the median
          moment must cover `clips_per_moment`.
        - With only ratings, it must be at least the median number of rated clips.
        """
        rated_counts = [len(get_clip_ratings(label)) for label in train.labels if is_rated(label)]
        median_count = int(np.median(rated_counts or [0]))
        is_majority = 2 * rated_counts.count(median_count) > len(train.labels)
        if is_majority and 1 < median_count <= MAX_DEFAULT_CLIP_COUNT:
            return median_count

        required_count = median_count
        if self.has_windows:
            lengths = np.diff(_compute_window_fractions(train).flat_values)
            short_length, median_length = np.quantile(lengths, [0.1, 0.5])
            required_count = math.ceil(max(2 / short_length, self.clips_per_moment / median_length))
        sufficient_counts = (count for count in DEFAULT_CLIP_COUNTS if count >= required_count)
        return min(sufficient_counts, default=MAX_DEFAULT_CLIP_COUNT)

    def for_training(self, train: Split, rng: np.random.Generator) -> Split:
        """Returns `train` with its long videos split into chunks, which `rng` helps to select."""
        if not self.has_windows:
            return build_rating_training_chunks(train, self.chunking_config)
        return build_window_training_chunks(train, self.chunking_config, rng)

    def targets(self, split: Split) -> dict[str, Any]:
        """Returns any rating targets of `split`, and any `windows` in fractions of the video."""
        targets = build_rating_targets(split.labels, _get_label_durations(split))
        if has_only_ratings(split.labels):
            return targets
        return targets | {"windows": _compute_window_fractions(split)}

    def compute_class_probabilities(self, outputs: Any) -> Float[Array, "*members labels classes"]:
        """Returns the distribution of the moment in `outputs` over a coarse grid of spans."""
        return compute_span_class_probabilities(get_prediction(outputs), self.has_windows)

    def partition_split(self, split: Split) -> list[Split]:
        """Returns `split` in parts of consecutive labels, each with a bounded number of chunks."""
        video_ranges = self.chunking_config.compute_split_row_ranges(split)
        chunk_counts = np.array([len(row_ranges) for row_ranges in video_ranges])
        return partition_by_chunk_count(split, chunk_counts[split.video_index])

    def for_prediction(self, split: Split, preprocessor: Preprocessor) -> Split:
        """Returns the chunks of `split` to run the model on. `preprocessor` encodes the queries."""
        if not self.has_windows:
            return build_multiscale_chunks(split, self.chunking_config)
        if self.retriever:
            embeddings = self.embed_queries(split, preprocessor)
            chunks = select_weighted_chunks(split, self.chunking_config, self.retriever, embeddings)
        else:
            chunks = select_all_chunks(split, self.chunking_config)
        if self.has_ratings:
            return build_multiscale_chunks(split, self.chunking_config, chunks)
        return chunks

    def embed_queries(self, split: Split, preprocessor: Preprocessor) -> np.ndarray:
        """Returns the retriever's embedding of each text of `split`, encoded by `preprocessor`."""
        assert self.retriever
        return self.retriever.embed_queries(compute_text_features(split, preprocessor))

    def decode(self, outputs: Any) -> DecodedMoments:
        """Returns the top windows and the saliency in a model's `outputs`. It runs under `jit`."""
        candidates = get_prediction(outputs)
        saliency = compute_saliency_scores(candidates)
        if not self.has_windows:
            return DecodedMoments(None, saliency)
        scores = RANKING_FUNCTIONS[self.ranking](candidates)
        windows = jax.vmap(apply_nms, in_axes=(0, 0, None, None))(
            candidates.get_predicted_spans(), scores, self.windows, self.overlap
        )
        return DecodedMoments(windows, saliency)

    def build_moment_predictions(
        self, decoded: DecodedMoments | list[MomentPrediction], split: Split
    ) -> list[MomentPrediction]:
        """Returns a prediction in seconds for each label of `split.origin[0]`.

        For a run that was trained only on ratings, the windows are the runs of salient clips.

        Args:
            decoded: The result of `decode` on `split`. A training-free model's finished predictions
                are returned unchanged.
            split: The result of `for_prediction`.
        """
        if not isinstance(decoded, DecodedMoments):
            return decoded
        if decoded.windows is None:
            return self._build_saliency_predictions(np.asarray(decoded.saliency), split)
        if isinstance(split, MultiscaleChunks):
            decoded, split = _select_window_chunks(decoded, split)

        all_windows = np.asarray(decoded.windows, float)
        predictions = []
        for index, duration in enumerate(_get_label_durations(split)):
            windows = all_windows[index]
            windows = windows[windows[:, 2] >= 0] * [duration, duration, 1]
            saliency = None if decoded.saliency is None else np.asarray(decoded.saliency[index])
            predictions.append(MomentPrediction(windows, None, saliency))
        if isinstance(split, WeightedChunks):
            return merge_chunk_predictions(predictions, split, self.windows, self.overlap)
        return predictions

    def ranked(self, decoded: DecodedMoments, split: Split) -> list[Any]:
        """Returns the formatted prediction of each original label, from `decoded` on `split`."""
        source_split, _ = split.origin
        predictions = self.build_moment_predictions(decoded, split)
        return self.format_moment_predictions(predictions, source_split)

    def format_moment_predictions(
        self, predictions: Sequence[MomentPrediction], split: Split
    ) -> list[dict[str, Any]]:
        """Returns each of `predictions` for the labels of `split` in QVHighlights' JSON format."""
        durations = _get_label_durations(split)
        row_counts = split.row_counts[split.video_index]
        records = []
        for label, prediction, duration, row_count in zip(
            split.labels, predictions, durations, row_counts
        ):
            record: dict[str, Any] = {self.prediction_key: prediction.to_rounded_windows()}
            is_saliency_unscored = bool(label.windows) and not is_rated(label)
            is_saliency_omitted = is_saliency_unscored and duration > MAX_UNRATED_SALIENCY_SECONDS
            if prediction.saliency is not None and not is_saliency_omitted:
                clip_grid = compute_clip_grid(label, duration, self.clip_seconds, row_count)
                scores = resample_to_clip_grid(prediction.saliency, *clip_grid)
                record[PREDICTED_SALIENCY_KEY] = scores.round(6).tolist()
            # Predictions for unlabeled data are a submission, which must have no further keys.
            if prediction.presence_probability is not None and label.ground_truth:
                record["match"] = round(prediction.presence_probability, 6)
            records.append(record)
        return records

    def build_prediction_record(self, label: Moment, ranked: Any) -> dict[str, Any]:
        """Returns the line of a predictions file for `label` and its element of `ranked`."""
        return {"qid": label.qid, "vid": label.video, "query": label.text, **ranked}

    def evaluate_retrieval(
        self,
        split: Split,
        preprocessor: Preprocessor,
        metadata: DatasetMetadata,
        predict_split: Callable[[Split], list],
    ) -> dict[str, float]:
        """Returns the metrics of `morp_jax.retrieval.metrics`, in percent.

        Args:
            split: The queries and the videos to search.
            preprocessor: The run's preprocessor.
            metadata: The dataset's metadata.
            predict_split: Runs the model on a split, and returns the result of `ranked`.

        Raises:
            UserError: If the labels have no windows, or the run has no retriever.
        """
        if not self.retriever or has_only_ratings(split.labels):
            raise UserError(
                f"--retrieval needs labels with windows, and {RETRIEVER_REQUIREMENT_MESSAGE}"
            )
        return score_retrieval(
            split,
            self.retriever,
            self.embed_queries(split, preprocessor),
            self.chunking_config,
            metadata.aligned_columns,
            predict_split,
        )

    def build_audit_columns(self, split: Split, audit: Audit) -> list[dict[str, Any]]:
        """Returns each label's first window before and after correction, in seconds of its video.

        Args:
            split: The result of `for_training`.
            audit: The method's audit, whose `windows` are the corrected ones if it has any.
        """
        if not self.has_windows:
            return super().build_audit_columns(split, audit)
        windows = _compute_window_fractions(split) if audit.windows is None else audit.windows
        new_windows = windows.values[windows.starts] * _get_label_durations(split)[:, None]
        if isinstance(split, ChunkedSplit):
            new_windows = restore_first_windows(split, new_windows)
        source_split, source_indices = split.origin
        original_windows = [source_split.labels[index].windows[0] for index in source_indices]
        times = np.hstack([np.array(original_windows), new_windows]).round(2)
        column_names = ("start", "end", "new_start", "new_end")
        return [dict(zip(column_names, row)) for row in times.tolist()]

    def _build_saliency_predictions(
        self, saliency: Float[np.ndarray, "labels clips"], split: Split
    ) -> list[MomentPrediction]:
        """Returns each original label's curve, with its runs above the mean as the windows."""
        curves = list(saliency)
        if isinstance(split, MultiscaleChunks):
            curves = merge_multiscale_saliency(saliency, split)
        source_split, _ = split.origin
        predictions = []
        for curve, duration in zip(curves, _get_label_durations(source_split)):
            windows = find_salient_spans(curve, self.windows) * [duration, duration, 1]
            predictions.append(MomentPrediction(windows, None, curve))
        return predictions


def _select_window_chunks(
    decoded: DecodedMoments, chunks: MultiscaleChunks
) -> tuple[DecodedMoments, Split]:
    """Returns `decoded` for `chunks.window_chunks`, with all levels' saliency, and those chunks."""
    assert chunks.window_chunks
    windows = np.asarray(decoded.windows)[find_window_chunk_indices(chunks)]
    saliency = None
    if decoded.saliency is not None:
        saliency = merge_into_window_chunks(np.asarray(decoded.saliency), chunks)
    return DecodedMoments(windows, saliency), chunks.window_chunks


def _get_label_durations(split: Split) -> Float[np.ndarray, " labels"]:
    """Returns the duration of each label's video, in seconds."""
    return split.duration_seconds[split.video_index]


def _compute_window_fractions(split: Split) -> Ragged:
    """Returns each label's windows in fractions of its video, in float32."""
    windows = Ragged.from_rows([label.windows for label in split.labels], float, (2,))
    fractions = windows.flat_values / _get_label_durations(split)[windows.row_ids, None]
    return windows.with_flat_values(fractions.astype(np.float32))
