"""`search`, which finds moments without training. This method is vidsift's own.

It needs an encoder that embeds texts and frames in the same space. Let z_t be the retriever's
z-score of frame t, m_t its motion score, and Δ its duration in seconds. Then

    baseline  = min(mean(z), 3)
    d         = max(z) - baseline
    threshold = max(baseline, min(max(z) - 1.5, baseline + 0.6 d))
    log likelihood(S) = Σ_{t in S} Δ (similarity d (z_t - threshold) + motion m_t)
                        + peak log Σ_{t in S} exp(4 (z_t - max(z)) / d)

The prior over spans S is uniform in position and log-normal in length, with median `typical` and a
log standard deviation of 1. The first window is the span with the highest expected IoU under the
posterior. Each further window is selected in the same way from the remaining frames.

This module does not import JAX.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from core_jax.data.clip_features import map_videos
from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.schema import DatasetMetadata
from core_jax.temporal_iou import compute_weighted_iou
from morp_jax.defaults import DecodeHyperparameters, SearchHyperparameters
from morp_jax.long_video.chunking import ChunkingConfig
from morp_jax.predictions import MomentPrediction
from morp_jax.retrieval.retriever import (
    Retriever,
    compute_presence_probabilities,
    compute_video_logits,
    iterate_curves,
    to_row_ranges,
)
from morp_jax.spans import build_span_grid, sum_over_spans

FrameCurve = Float[np.ndarray, " frames"]
# Half-open (start, stop) ranges of frames.
FrameSpans = Int[np.ndarray, "spans 2"]

# The chunks over which the presence probability is computed. They do not constrain the windows.
SEARCH_CHUNKING_CONFIG = ChunkingConfig(chunk_seconds=30.0, max_unchunked_seconds=45.0)
# Spans of up to this many frames start at every frame. Longer spans lie on coarser grids.
MAX_DENSE_SPAN_FRAMES = 32
# The number of stratified posterior samples from which the expected IoU is estimated.
POSTERIOR_SAMPLE_COUNT = 256
# If all frames have a z-score above this, the event lasts for the whole video.
MAX_BASELINE_Z_SCORE = 3.0
# The threshold is at least this far below the peak z-score, but never below the baseline.
PEAK_Z_SCORE_MARGIN = 1.5
# The threshold is at most this fraction of the distance from the baseline to the peak.
MAX_THRESHOLD_FRACTION = 0.6
# A curve whose range is below this is constant, and its only window is the whole video.
MIN_CURVE_RANGE = 1e-4


@dataclasses.dataclass(frozen=True)
class Search(SearchHyperparameters):
    """The model of `--config=moments:search`, and of `vidsift find` without a run.

    It implements `core_jax.task.Untrained`. `SearchHyperparameters` documents its attributes.
    """

    def equip(
        self, task: Any, metadata: DatasetMetadata, background: Callable[[], np.ndarray]
    ) -> Any:
        """Returns `task` with a training-free retriever, and a chunk length if it has none.

        Args:
            task: A `Moments`.
            metadata: The dataset's metadata.
            background: Returns the encoder's embeddings of the reference texts.

        Raises:
            UserError: If no video stream is in the same space as the texts.
        """
        if not metadata.aligned_columns:
            raise UserError(
                "moments:search compares texts with frames, so both must come from one CLIP or "
                "SigLIP model. Name it when you prepare the dataset, with --encoder."
            )
        retriever = Retriever.from_reference_embeddings(
            background(), metadata.aligned_columns, metadata.video_width
        )
        if not task.chunk_seconds:
            task = task.with_chunking_config(SEARCH_CHUNKING_CONFIG)
        return dataclasses.replace(task, arrays=retriever.to_arrays())

    def decode(self, task: Any, split: Split) -> list[MomentPrediction]:
        """Returns the prediction for each label of `split`, using a `task` from `equip`."""
        query_embeddings = task.retriever.embed_queries(split.sentence_embeddings)

        def search_video(
            video_index: int, frames: np.ndarray, label_indices: np.ndarray
        ) -> list[MomentPrediction]:
            duration = split.duration_seconds[video_index]
            embeddings = query_embeddings[label_indices]
            return self(frames, duration, embeddings, task.retriever, task.windows)

        prediction_by_label: dict[int, MomentPrediction] = {}
        for label_indices, predictions in map_videos(split, search_video):
            prediction_by_label.update(zip(label_indices, predictions))
        return [prediction_by_label[index] for index in range(len(query_embeddings))]

    def __call__(
        self,
        frames: Float[np.ndarray, "frames width"],
        duration_seconds: float,
        query_embeddings: Float[np.ndarray, "queries width"],
        retriever: Retriever,
        max_window_count: int = DecodeHyperparameters.windows,
    ) -> list[MomentPrediction]:
        """Returns a prediction for each query in one video. Its windows do not overlap.

        Args:
            frames: The video's features.
            duration_seconds: The video's duration.
            query_embeddings: The result of `retriever.embed_queries` for each query.
            retriever: From `Retriever.from_reference_embeddings`.
            max_window_count: The maximum number of windows for a query.
        """
        frame_ranges = SEARCH_CHUNKING_CONFIG.compute_row_ranges(len(frames), duration_seconds)
        rows, chunk_ranges = retriever.build_index_rows(frames, duration_seconds, frame_ranges)
        frame_seconds = duration_seconds / len(frames)
        motion_scores = compute_motion_scores(frames, frame_seconds)
        frame_curves = iterate_curves(retriever.standardize_frames(frames), query_embeddings)
        row_curves = iterate_curves(rows, query_embeddings)
        peak_coefficient, _, intercept = retriever.calibration

        predictions = []
        for frame_curve, row_curve in zip(frame_curves, row_curves):
            spans, expected_iou = self.select_spans(
                frame_curve, motion_scores, frame_seconds, max_window_count
            )
            # The smoothed rows discount a single outlier frame, but include frames from outside the
            # window. The minimum of both logits is raised by neither.
            row_ranges = to_row_ranges(spans / len(frames), len(rows))
            window_logits = np.minimum(
                retriever.compute_presence_logits(row_curve, row_ranges),
                retriever.compute_presence_logits(frame_curve, spans),
            )
            scores = compute_presence_probabilities(window_logits, len(chunk_ranges)) * expected_iou
            # The running minimum keeps the scores in the order in which the spans were selected.
            windows = np.column_stack([spans * frame_seconds, np.minimum.accumulate(scores)])

            chunk_logits = retriever.compute_presence_logits(row_curve, chunk_ranges)
            [probability] = compute_presence_probabilities(compute_video_logits(chunk_logits))
            saliency = compute_presence_probabilities(frame_curve * peak_coefficient + intercept)
            predictions.append(MomentPrediction(windows, float(probability), saliency))
        return predictions

    def select_spans(
        self, curve: FrameCurve, motion_scores: FrameCurve, frame_seconds: float, max_count: int
    ) -> tuple[FrameSpans, Float[np.ndarray, " spans"]]:
        """Returns disjoint spans in order of selection, and the expected IoU of each.

        Args:
            curve: Each frame's z-score for the query.
            motion_scores: The result of `compute_motion_scores`.
            frame_seconds: The duration of a frame.
            max_count: The maximum number of spans.
        """
        if np.ptp(curve) < MIN_CURVE_RANGE:
            return np.array([[0, len(curve)]]), np.ones(1)
        candidates, log_prior = self.compute_log_prior(len(curve), frame_seconds)
        is_remaining = np.ones(len(curve), bool)
        selected_spans: list[tuple[int, int]] = []
        expected_ious = []
        while len(selected_spans) < max_count and len(candidates):
            log_likelihood = self.compute_log_likelihood(
                curve, motion_scores, frame_seconds, is_remaining, candidates
            )
            (start, stop), iou = select_span_by_expected_iou(candidates, log_prior + log_likelihood)
            selected_spans.append((start, stop))
            expected_ious.append(iou)
            is_remaining[start:stop] = False
            is_disjoint = (candidates[:, 1] <= start) | (candidates[:, 0] >= stop)
            candidates = candidates[is_disjoint]
            log_prior = log_prior[is_disjoint]
        return np.array(selected_spans), np.array(expected_ious)

    def compute_log_prior(
        self, frame_count: int, frame_seconds: float
    ) -> tuple[FrameSpans, Float[np.ndarray, " spans"]]:
        """Returns the candidate spans of a video, and their unnormalized log prior.

        Args:
            frame_count: The number of frames in the video.
            frame_seconds: The duration of a frame.
        """
        spans, uniform_log_prior = _build_candidate_grid(frame_count)
        log_length_ratios = np.log((spans[:, 1] - spans[:, 0]) * frame_seconds / self.typical)
        return spans, uniform_log_prior - log_length_ratios**2 / 2

    def compute_log_likelihood(
        self,
        curve: FrameCurve,
        motion_scores: FrameCurve,
        frame_seconds: float,
        is_remaining: Bool[np.ndarray, " frames"],
        spans: FrameSpans,
    ) -> Float[np.ndarray, " spans"]:
        """Returns the log likelihood of each span, by the formula in the module docstring.

        Args:
            curve: Each frame's z-score for the query.
            motion_scores: The result of `compute_motion_scores`.
            frame_seconds: The duration of a frame.
            is_remaining: The frames from which the peak and the baseline are computed.
            spans: The candidate spans.
        """
        peak = curve[is_remaining].max()
        baseline = min(curve[is_remaining].mean(), MAX_BASELINE_Z_SCORE)
        separation = max(peak - baseline, 1e-6)
        threshold = min(peak - PEAK_Z_SCORE_MARGIN, baseline + MAX_THRESHOLD_FRACTION * separation)
        threshold = max(baseline, threshold)
        frame_log_odds = frame_seconds * (
            self.similarity * separation * (curve - threshold) + self.motion * motion_scores
        )
        peak_proximity = np.exp(4 * np.minimum(curve - peak, 0) / separation)
        peak_term = np.log(sum_over_spans(peak_proximity, spans) + 1e-9)
        return sum_over_spans(frame_log_odds, spans) + self.peak * peak_term


def compute_motion_scores(
    frames: Float[np.ndarray, "frames width"], frame_seconds: float
) -> FrameCurve:
    """Returns each frame's mean log distance to the frames one second before and after it.

    The scores are standardized over the video and clipped to [-2, 2], so that a shot change or a
    frozen frame cannot outweigh the query.

    Args:
        frames: The video's features.
        frame_seconds: The duration of a frame.
    """
    lag = min(max(round(1 / frame_seconds), 1), len(frames) - 1)
    if not lag:
        return np.zeros(1)
    frames = frames.astype(np.float32)
    log_distances = np.log(np.linalg.norm(frames[lag:] - frames[:-lag], axis=1) + 0.01)
    log_distances = np.pad(log_distances, lag, "edge")
    scores = (log_distances[lag:] + log_distances[:-lag]) / 2
    return ((scores - scores.mean()) / (scores.std() + 0.02)).clip(-2, 2)


def select_span_by_expected_iou(
    spans: FrameSpans, log_posterior: Float[np.ndarray, " spans"]
) -> tuple[Int[np.ndarray, "2"], float]:
    """Returns the span with the highest expected IoU, and that IoU.

    Both the choice and the expectation are limited to `POSTERIOR_SAMPLE_COUNT` samples, which are
    taken at evenly spaced quantiles.

    Args:
        spans: The candidate spans.
        log_posterior: Their unnormalized log probabilities.
    """
    cumulative_mass = np.cumsum(np.exp(log_posterior - log_posterior.max()))
    quantiles = (np.arange(POSTERIOR_SAMPLE_COUNT) + 0.5) / POSTERIOR_SAMPLE_COUNT
    samples = np.searchsorted(cumulative_mass, quantiles * cumulative_mass[-1])
    span_indices, sample_counts = np.unique(samples, return_counts=True)
    sampled_spans = spans[span_indices].astype(np.float32)
    probabilities = (sample_counts / POSTERIOR_SAMPLE_COUNT).astype(np.float32)
    expected_iou = compute_weighted_iou(sampled_spans, probabilities)
    return spans[span_indices[expected_iou.argmax()]], float(expected_iou.max())


@functools.lru_cache(4)
def _build_candidate_grid(frame_count: int) -> tuple[FrameSpans, Float[np.ndarray, " spans"]]:
    """Returns the candidate spans, with a log prior that is uniform in position and log length."""
    spans = build_span_grid(frame_count, MAX_DENSE_SPAN_FRAMES)
    lengths = spans[:, 1] - spans[:, 0]
    # A span whose boundaries have stride s represents s² spans of the dense grid.
    multiplicities = 4 ** np.ceil(np.log2(np.maximum(lengths / MAX_DENSE_SPAN_FRAMES, 1)))
    return spans, np.log(multiplicities / lengths / (frame_count - lengths + 1))
