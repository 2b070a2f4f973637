"""Inference on a video of any length: selects its chunks, and merges the model's results on them.

The retriever selects the chunks that may contain the event, and weights each predicted window by
the presence probability within it. The chunks then vote on every candidate span S:

    score(S) = Σ_k |S_k| max_w(IoU(S_k, w) score(w)) / Σ_k |S_k|

Here S_k is the part of S inside chunk k, and w ranges over that chunk's windows. A whole event is
supported by the chunks that contain only a part of it, but a truncated window is not supported by
the chunks that contain more. In chunks without the event, a model's default prediction shifts with
the chunk, so the overlapping chunks disagree and it scores low.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from core_jax.data.clip_features import group_labels_by_video, map_videos
from core_jax.dataset import Split
from core_jax.splits.chunks import ChunkedSplit
from core_jax.temporal_iou import compute_iou
from morp_jax.long_video.chunking import ChunkingConfig
from morp_jax.nms import select_nms_indices
from morp_jax.predictions import MomentPrediction
from morp_jax.retrieval.retriever import (
    Retriever,
    compute_peak_and_mean,
    compute_presence_probabilities,
    compute_video_logits,
    iterate_curves,
    to_row_ranges,
)

# The (start, end) of each chunk of one video, in seconds and in ascending order.
ChunkBounds = Float[np.ndarray, "chunks 2"]
# Rows of (start, end, score), with times in seconds.
ScoredWindows = Float[np.ndarray, "windows 3"]

# Windows of adjacent chunks are the same event if their IoU within the overlap exceeds this.
SAME_EVENT_IOU_THRESHOLD = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightedChunks(ChunkedSplit):
    """The chunks on which a model is run, with the retriever's results if there is a retriever.

    Attributes:
        weights: For each label of this split, the presence probability at each row of its chunk.
        presence_probabilities: For each label of `source_split`, the probability that its whole
            video contains the event.
    """

    weights: Sequence[Float[np.ndarray, " rows"]] | None = None
    presence_probabilities: Float[np.ndarray, " source_labels"] | None = None


class _ChunkSelection(NamedTuple):
    """The retriever's results for one label."""

    frame_ranges: Int[np.ndarray, "chunks 2"]
    row_weights: list[Float[np.ndarray, " rows"]]
    presence_probability: float


def select_all_chunks(split: Split, chunking_config: ChunkingConfig) -> WeightedChunks:
    """Returns each label of `split` on every chunk that `chunking_config` defines, unweighted."""
    video_ranges = chunking_config.compute_split_row_ranges(split)
    label_ranges = [video_ranges[video_index] for video_index in split.video_index]
    return WeightedChunks.from_row_ranges(split, label_ranges)


def select_weighted_chunks(
    split: Split,
    chunking_config: ChunkingConfig,
    retriever: Retriever,
    query_embeddings: Float[np.ndarray, "labels width"],
) -> WeightedChunks:
    """Returns each label on the chunks that may contain its event, with their weights.

    Args:
        split: The labels, on their whole videos.
        chunking_config: Defines each video's chunks.
        retriever: Selects and weights the chunks.
        query_embeddings: The result of `retriever.embed_queries` for each label.
    """

    def select_video_chunks(
        video_index: int, frames: np.ndarray, label_indices: np.ndarray
    ) -> list[_ChunkSelection]:
        frame_ranges = chunking_config.compute_video_row_ranges(split, video_index)
        duration = split.duration_seconds[video_index]
        rows, row_ranges = retriever.build_index_rows(frames, duration, frame_ranges)
        return [
            _select_label_chunks(retriever, curve, frame_ranges, row_ranges)
            for curve in iterate_curves(rows, query_embeddings[label_indices])
        ]

    selection_by_label: dict[int, _ChunkSelection] = {}
    for label_indices, video_selections in map_videos(split, select_video_chunks):
        selection_by_label.update(zip(label_indices, video_selections))
    selections = [selection_by_label[index] for index in range(len(query_embeddings))]
    label_ranges, label_weights, presence_probabilities = zip(*selections)
    return WeightedChunks.from_row_ranges(
        split,
        label_ranges,
        weights=list(itertools.chain.from_iterable(label_weights)),
        presence_probabilities=np.array(presence_probabilities, float),
    )


def merge_chunk_predictions(
    predictions: Sequence[MomentPrediction],
    chunks: WeightedChunks,
    max_window_count: int,
    iou_threshold: float,
) -> list[MomentPrediction]:
    """Returns one prediction for each label of `chunks.source_split`.

    Args:
        predictions: The model's prediction for each label of `chunks`, relative to its chunk.
        chunks: The chunks on which the model was run.
        max_window_count: The maximum number of merged windows for a label.
        iou_threshold: The threshold of non-maximum suppression.
    """
    bounds = chunks.compute_label_bounds()
    chunk_durations = chunks.duration_seconds[chunks.video_index]
    row_weights = chunks.weights or [np.ones(1)] * len(predictions)
    video_durations = chunks.source_split.duration_seconds[chunks.source_split.video_index]

    merged_predictions = []
    for label_index, indices in enumerate(group_labels_by_video(chunks.source_label_indices)):
        indices = indices[np.argsort(bounds[indices, 0])]
        first_index = indices[0]
        chunk_seconds = chunk_durations[first_index]
        saliency = predictions[first_index].saliency
        if chunk_seconds == video_durations[label_index]:
            # In an unsplit video, all scores get the same weight, and the model alone ranks them.
            windows = [predictions[first_index].windows * [1, 1, row_weights[first_index].max()]]
        else:
            windows = [
                _weight_windows(predictions[index].windows, row_weights[index], chunk_seconds)
                for index in indices
            ]
            if saliency is not None:
                curves = [
                    predictions[index].saliency * row_weights[index].max() for index in indices
                ]
                saliency = merge_chunk_curves(
                    bounds[indices], np.array(curves), video_durations[label_index]
                )
        merged_windows = merge_chunk_windows(
            bounds[indices], windows, max_window_count, iou_threshold
        )
        presence_probability = None
        if chunks.presence_probabilities is not None:
            presence_probability = float(chunks.presence_probabilities[label_index])
        merged_predictions.append(MomentPrediction(merged_windows, presence_probability, saliency))
    return merged_predictions


def merge_chunk_windows(
    bounds: ChunkBounds,
    chunk_windows: Sequence[ScoredWindows],
    max_window_count: int,
    iou_threshold: float,
) -> ScoredWindows:
    """Returns one ranking of windows for a video, by the vote in the module docstring.

    Args:
        bounds: The chunks on which the model was run.
        chunk_windows: Each chunk's windows relative to its start, best first.
        max_window_count: The maximum number of windows to return if there are several chunks.
        iou_threshold: The threshold of non-maximum suppression.
    """
    windows = np.zeros((len(bounds), max(map(len, chunk_windows)), 3))
    for chunk_index, values in enumerate(chunk_windows):
        windows[chunk_index, : len(values)] = values
    windows[..., :2] += bounds[:, :1, None]
    if len(windows) == 1:
        return windows[0]
    linked_spans = _link_top_windows(bounds, windows[:, 0, :2])
    spans = np.vstack([linked_spans, windows[..., :2].reshape(-1, 2)])

    span_indices, chunk_indices = _find_overlapping_pairs(spans, bounds)
    parts = spans[span_indices].clip(bounds[chunk_indices, :1], bounds[chunk_indices, 1:])
    part_lengths = parts[:, 1] - parts[:, 0]
    iou = compute_iou(parts[:, None], windows[chunk_indices, :, :2])
    votes = (iou * windows[chunk_indices, :, 2]).max(axis=1)
    vote_sums = np.bincount(span_indices, votes * part_lengths, len(spans))
    length_sums = np.bincount(span_indices, part_lengths, len(spans))
    scores = vote_sums / np.maximum(length_sums, 1e-9)
    selected_indices = select_nms_indices(spans, scores, max_window_count, iou_threshold)
    return np.column_stack([spans, scores])[selected_indices]


def merge_chunk_curves(
    bounds: ChunkBounds, curves: Float[np.ndarray, "chunks clips"], duration_seconds: float
) -> Float[np.ndarray, " video_clips"]:
    """Returns the mean of the chunks' curves at each time, or 0 where no chunk was selected.

    Args:
        bounds: The chunks on which the model was run.
        curves: Each chunk's saliency. The result has clips of the same length.
        duration_seconds: The duration of the video.
    """
    clip_count = round(curves.shape[1] * duration_seconds / (bounds[0, 1] - bounds[0, 0]))
    clip_ranges = (bounds / duration_seconds * clip_count).round().astype(int)
    sums = np.zeros(clip_count)
    chunk_counts = np.zeros(clip_count)
    for (start, stop), curve in zip(clip_ranges, curves):
        sums[start:stop] += curve[np.arange(stop - start) * len(curve) // (stop - start)]
        chunk_counts[start:stop] += 1
    return sums / np.maximum(chunk_counts, 1)


def _select_label_chunks(
    retriever: Retriever,
    curve: Float[np.ndarray, " rows"],
    frame_ranges: Int[np.ndarray, "chunks 2"],
    row_ranges: Int[np.ndarray, "chunks 2"],
) -> _ChunkSelection:
    """Returns the chunks that `retriever` selects for one query's `curve`, with their weights."""
    chunk_logits = retriever.compute_presence_logits(curve, row_ranges)
    selected_indices = retriever.select_chunks(chunk_logits)
    row_weights = []
    for index in selected_indices:
        values = curve[slice(*row_ranges[index])]
        row_logits = retriever.compute_row_logits(values.max() - values, chunk_logits[index])
        row_weights.append(retriever.compute_weights(row_logits, len(chunk_logits)))
    [presence_probability] = compute_presence_probabilities(compute_video_logits(chunk_logits))
    return _ChunkSelection(frame_ranges[selected_indices], row_weights, presence_probability)


def _weight_windows(
    windows: ScoredWindows, row_weights: Float[np.ndarray, " rows"], chunk_seconds: float
) -> ScoredWindows:
    """Returns `windows` with each score multiplied by its highest row weight, best first."""
    row_ranges = to_row_ranges(windows[:, :2] / chunk_seconds, len(row_weights))
    scores = windows[:, 2] * compute_peak_and_mean(row_weights, row_ranges)[:, 0]
    return np.column_stack([windows[:, :2], scores])[np.argsort(-scores, kind="stable")]


def _find_overlapping_pairs(
    spans: Float[np.ndarray, "spans 2"], bounds: ChunkBounds
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Returns the span index and the chunk index of every pair that overlaps."""
    first_chunks = np.searchsorted(bounds[:, 1], spans[:, 0], "right")
    chunk_counts = np.maximum(np.searchsorted(bounds[:, 0], spans[:, 1]) - first_chunks, 0)
    span_indices = np.repeat(np.arange(len(spans)), chunk_counts)
    first_pairs = np.cumsum(chunk_counts) - chunk_counts
    offsets = np.arange(len(span_indices)) - first_pairs[span_indices]
    return span_indices, first_chunks[span_indices] + offsets


def _link_top_windows(
    bounds: ChunkBounds, top_windows: Float[np.ndarray, "chunks 2"]
) -> Float[np.ndarray, "spans 2"]:
    """Returns candidate spans for events that no chunk contains entirely.

    The top windows of consecutive chunks are joined if they agree where the chunks overlap.
    """
    spans = [top_windows[0]]
    for index in range(1, len(bounds)):
        overlap = bounds[index, 0], bounds[index - 1, 1]
        window = top_windows[index]
        if compute_iou(spans[-1].clip(*overlap), window.clip(*overlap)) > SAME_EVENT_IOU_THRESHOLD:
            spans[-1] = np.array([spans[-1][0], window[1]])
        else:
            spans.append(window)
    return np.array(spans)
