"""Calibrates a fitted retriever on held-out videos, and measures how often it misses an event.

A logistic regression on the peak and the mean of a chunk's curve separates two sets of samples:

- A positive is a query with the chunk that overlaps its first window most.
- A negative is a query with a chunk of its video that overlaps none of its windows, or a chunk with
  a query that its video does not have. If there are no such pairs, a negative is a query with all
  index rows outside its windows.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from core_jax.data.clip_features import group_labels_by_video, map_videos
from core_jax.data.ragged import Ragged
from core_jax.dataset import Split
from core_jax.label_noise.density_ratio import fit_logistic_regression
from core_jax.temporal_iou import compute_intersection
from morp_jax.long_video.chunking import ChunkingConfig
from morp_jax.retrieval.retriever import (
    SKIP_LOG_PROBABILITY_MARGIN,
    Retriever,
    RowRanges,
    compute_peak_and_mean,
    iterate_curves,
    to_row_ranges,
)

# The number of random queries for each label, and the maximum number of its negative chunks.
NEGATIVES_PER_LABEL = 8
# The penalty is weak, so that a distinct event can outweigh a thousand other chunks of its video.
CALIBRATION_L2_PENALTY = 0.01
# The estimated miss rate is an upper bound. It is near 1 if all events are weak, although their
# logits are still informative, so it is capped.
MAX_MISS_RATE = 0.3
# With fewer held-out labels, the retriever never skips a chunk.
MIN_VALIDATION_LABELS = 50


class CalibrationSamples(NamedTuple):
    """Held-out values of a retriever's curves.

    Attributes:
        positives: The (peak, mean) in each label's chunk.
        negatives: The (peak, mean) in each negative sample.
        window_peaks: The peak within each label's first window.
    """

    positives: Float[np.ndarray, "labels 2"]
    negatives: Float[np.ndarray, "negatives 2"]
    window_peaks: Float[np.ndarray, " labels"]


def calibrate_retriever(retriever: Retriever, samples: CalibrationSamples) -> Retriever:
    """Returns `retriever` with the calibration and the miss rate that are estimated from `samples`.

    It is returned unchanged if there are no negatives. That happens if all labels have the same
    query and cover their whole videos.
    """
    if not len(samples.negatives):
        return retriever
    calibration = fit_logistic_regression(
        samples.positives, samples.negatives, CALIBRATION_L2_PENALTY
    )
    retriever = dataclasses.replace(retriever, calibration=calibration)
    chunk_logits = retriever.apply_calibration(samples.positives)
    # A chunk's peak may lie outside the label's window, which then gets a lower logit.
    peak_distances = (samples.positives[:, 0] - samples.window_peaks).clip(0)
    window_logits = retriever.compute_row_logits(peak_distances, chunk_logits)
    negative_logits = retriever.apply_calibration(samples.negatives)
    miss_rate, can_skip = measure_recall(window_logits, negative_logits)
    return dataclasses.replace(
        retriever, miss_rate=miss_rate, can_skip_chunks=can_skip, can_skip_videos=can_skip
    )


def measure_recall(
    positive_logits: Float[np.ndarray, " labels"], negative_logits: Float[np.ndarray, " negatives"]
) -> tuple[float, bool]:
    """Returns a retriever's `miss_rate`, and whether it may skip chunks.

    An undetectable event scores like a negative, so half of those events lie below the negatives'
    median (Storey's estimator). Skipping is safe if no event lies there, and if no negative has a
    logit that would cause a positive to be skipped.

    Args:
        positive_logits: The held-out logit of each label's window.
        negative_logits: The held-out logit of each negative sample.
    """
    fraction_below_median = float(np.mean(positive_logits <= np.median(negative_logits)))
    miss_rate = min(2 * fraction_below_median, MAX_MISS_RATE)
    is_never_skipped = positive_logits.min() >= negative_logits.max() - SKIP_LOG_PROBABILITY_MARGIN
    has_enough_labels = len(positive_logits) >= MIN_VALIDATION_LABELS
    return miss_rate, bool(miss_rate == 0 and is_never_skipped and has_enough_labels)


def collect_calibration_samples(
    split: Split,
    windows: Ragged,
    text_features: Float[np.ndarray, "labels text_width"],
    chunking_config: ChunkingConfig,
    video_retrievers: Sequence[Retriever],
) -> CalibrationSamples:
    """Returns the positive and negative samples of a split.

    Args:
        split: The labels, on their whole videos.
        windows: Each label's windows, in fractions of its video.
        text_features: The retriever's input for each label.
        chunking_config: Defines each video's chunks.
        video_retrievers: For each video, a retriever that was not fitted on it.
    """
    _, text_ids = np.unique([label.text for label in split.labels], return_inverse=True)

    def measure_video(
        video_index: int, frames: np.ndarray, label_indices: np.ndarray
    ) -> tuple[CalibrationSamples, list[np.ndarray]]:
        """Returns the video's samples, and its fallback negatives if it has no others."""
        rng = np.random.default_rng(video_index)
        label_count = len(label_indices)
        video_text_ids = text_ids[label_indices]
        absent_indices = rng.integers(len(text_features), size=NEGATIVES_PER_LABEL * label_count)
        absent_indices = absent_indices[~np.isin(text_ids[absent_indices], video_text_ids)]

        retriever = video_retrievers[video_index]
        frame_ranges = chunking_config.compute_video_row_ranges(split, video_index)
        duration = split.duration_seconds[video_index]
        rows, row_ranges = retriever.build_index_rows(frames, duration, frame_ranges)
        embeddings = retriever.embed_queries(
            text_features[np.append(label_indices, absent_indices)]
        )

        # Labels with the same text share their windows, so that none is another's negative.
        windows_by_text = {
            text_id: windows.select_rows(label_indices[video_text_ids == text_id]).flat_values
            for text_id in np.unique(video_text_ids)
        }
        event_windows = [windows_by_text[text_id] for text_id in video_text_ids]
        first_windows = windows.values[windows.starts[label_indices]]
        query_indices, chunk_indices = _sample_pairs(
            frame_ranges / len(frames), first_windows, event_windows, len(absent_indices), rng
        )
        summaries = _summarize_pairs(rows, row_ranges, embeddings, query_indices, chunk_indices)
        window_peaks = [
            (rows[start:stop] @ embedding).max()
            for (start, stop), embedding in zip(to_row_ranges(first_windows, len(rows)), embeddings)
        ]
        samples = CalibrationSamples(
            summaries[:label_count], summaries[label_count:], np.array(window_peaks)
        )
        if len(samples.negatives):
            return samples, []
        return samples, _summarize_outside_rows(rows, embeddings, event_windows)

    positives = np.zeros((len(text_features), 2))
    window_peaks = np.zeros(len(text_features))
    negatives = []
    fallback_negatives = [np.zeros((0, 2))]
    for label_indices, (samples, video_fallbacks) in map_videos(split, measure_video):
        positives[label_indices] = samples.positives
        window_peaks[label_indices] = samples.window_peaks
        negatives.append(samples.negatives)
        fallback_negatives += video_fallbacks
    if not any(map(len, negatives)):
        negatives = fallback_negatives
    return CalibrationSamples(positives, np.concatenate(negatives), window_peaks)


def _sample_pairs(
    chunk_spans: Float[np.ndarray, "chunks 2"],
    first_windows: Float[np.ndarray, "labels 2"],
    event_windows: Sequence[Float[np.ndarray, "windows 2"]],
    absent_query_count: int,
    rng: np.random.Generator,
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Returns the query and chunk indices of one video's positives, and then of its negatives.

    The queries are the video's labels, followed by `absent_query_count` queries that it lacks.
    """
    query_indices = list(range(len(first_windows) + absent_query_count))
    chunk_indices = [compute_intersection(chunk_spans, window).argmax() for window in first_windows]
    chunk_indices.extend(rng.integers(len(chunk_spans), size=absent_query_count))
    for query_index, windows in enumerate(event_windows):
        disjoint_chunks = np.flatnonzero(~_find_overlaps(chunk_spans, windows))
        sampled_chunks = rng.permutation(disjoint_chunks)[:NEGATIVES_PER_LABEL]
        chunk_indices.extend(sampled_chunks)
        query_indices.extend([query_index] * len(sampled_chunks))
    return np.array(query_indices), np.array(chunk_indices)


def _summarize_pairs(
    rows: Float[np.ndarray, "rows width"],
    chunk_row_ranges: RowRanges,
    query_embeddings: Float[np.ndarray, "queries width"],
    query_indices: Int[np.ndarray, " pairs"],
    chunk_indices: Int[np.ndarray, " pairs"],
) -> Float[np.ndarray, "pairs 2"]:
    """Returns the peak and the mean of each pair's query over the rows of its chunk."""
    summaries = np.empty((len(chunk_indices), 2), np.float32)
    for (start, stop), pairs in zip(chunk_row_ranges, group_labels_by_video(chunk_indices)):
        curves = rows[start:stop] @ query_embeddings[query_indices[pairs]].T
        summaries[pairs] = _summarize_curves(curves)
    return summaries


def _summarize_outside_rows(
    rows: Float[np.ndarray, "rows width"],
    query_embeddings: Float[np.ndarray, "labels width"],
    event_windows: Sequence[Float[np.ndarray, "windows 2"]],
) -> list[Float[np.ndarray, "1 2"]]:
    """Returns each query's peak and mean over the rows outside its windows, if there are any."""
    row_spans = (np.arange(len(rows))[:, None] + [0, 1]) / len(rows)
    summaries = []
    for windows, curve in zip(event_windows, iterate_curves(rows, query_embeddings)):
        is_outside = ~_find_overlaps(row_spans, windows)
        if is_outside.any():
            summaries.append(_summarize_curves(curve[is_outside, None]))
    return summaries


def _summarize_curves(curves: Float[np.ndarray, "rows texts"]) -> Float[np.ndarray, "texts 2"]:
    """Returns the peak and the mean of each curve over all rows."""
    return compute_peak_and_mean(curves, np.array([[0, len(curves)]]))[0]


def _find_overlaps(
    spans: Float[np.ndarray, "spans 2"], windows: Float[np.ndarray, "windows 2"]
) -> Bool[np.ndarray, " spans"]:
    """Returns whether each of `spans` overlaps any of `windows`, without comparing all pairs."""
    started_counts = np.searchsorted(np.sort(windows[:, 0]), spans[:, 1])
    ended_counts = np.searchsorted(np.sort(windows[:, 1]), spans[:, 0], "right")
    return started_counts > ended_counts
