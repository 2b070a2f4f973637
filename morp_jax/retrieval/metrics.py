"""Corpus retrieval metrics, for which each query is searched in all videos of its split.

| metric | the percentage of labels for which |
|---|---|
| `VR-R@k` | the label's video is among the k videos with the highest presence logit |
| `VR-R@10-chance` | the same would hold with a random ranking |
| `VR-R@10-cosine` | the same holds when videos are ranked by their highest frame cosine |
| `VCMR-Rk@t` | one of the k best windows of the top 10 videos has the right video and IoU >= t |
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from core_jax.data.clip_features import parallel_map
from core_jax.dataset import Split
from core_jax.splits.subsets import select_text_features
from core_jax.temporal_iou import compute_iou
from morp_jax.long_video.chunking import ChunkingConfig
from morp_jax.metrics import PREDICTED_WINDOWS_KEY
from morp_jax.retrieval.retriever import Retriever, compute_video_logits, iterate_curve_blocks

RECALL_RANKS = (1, 10, 100)
MOMENT_RECALL_RANKS = (1, 10)
MOMENT_RECALL_THRESHOLDS = (0.5, 0.7)
# For each query, the moment model runs on this many of the top-ranked videos.
SEARCHED_VIDEO_COUNT = 10
# The number of videos that are scored before the top-ranked ones are updated.
VIDEOS_PER_BLOCK = 64


class TopVideoAccumulator:
    """Keeps each label's top-ranked videos. Storing all scores would take quadratic memory.

    Args:
        label_count: The number of labels.

    Attributes:
        scores: Each label's highest scores so far, in descending order.
        video_indices: The videos with those scores. A tie goes to the earlier video.
    """

    def __init__(self, label_count: int) -> None:
        self.scores = np.zeros((label_count, 0), np.float32)
        self.video_indices = np.zeros((label_count, 0), np.int32)
        self._video_count = 0
        self._true_video_scores = np.zeros(label_count, np.float32)
        # The number of discarded videos whose score equals the last of `scores`.
        self._dropped_tie_counts = np.zeros(label_count, int)

    def add_videos(
        self,
        scores: Float[np.ndarray, "labels videos"],
        true_video_indices: Int[np.ndarray, " labels"],
    ) -> None:
        """Adds the `scores` of the next videos. `true_video_indices` has each label's own video."""
        new_indices = self._video_count + np.arange(scores.shape[1], dtype=np.int32)
        label_indices, columns = np.nonzero(true_video_indices[:, None] == new_indices)
        self._true_video_scores[label_indices] = scores[label_indices, columns]
        self._video_count += len(new_indices)

        all_scores = np.hstack([self.scores, scores], dtype=np.float32)
        all_indices = np.hstack([self.video_indices, np.broadcast_to(new_indices, scores.shape)])
        order = np.argsort(-all_scores, kind="stable")[:, : max(RECALL_RANKS)]
        top_scores = np.take_along_axis(all_scores, order, axis=1)
        cutoff = top_scores[:, -1:]
        is_cutoff_unchanged = (self.scores[:, -1:] == cutoff).any(axis=1)
        self._dropped_tie_counts[~is_cutoff_unchanged] = 0
        self._dropped_tie_counts += (all_scores == cutoff).sum(1) - (top_scores == cutoff).sum(1)
        self.scores = top_scores
        self.video_indices = np.take_along_axis(all_indices, order, axis=1)

    def count_hits(self, rank: int) -> float:
        """Returns the expected number of true videos in the top `rank`, if ties break at random."""
        true_scores = self._true_video_scores
        better_counts = (self.scores > true_scores[:, None]).sum(axis=1)
        tie_counts = (self.scores == true_scores[:, None]).sum(axis=1)
        tie_counts += np.where(self.scores[:, -1] == true_scores, self._dropped_tie_counts, 0)
        hit_probabilities = ((rank - better_counts) / np.maximum(tie_counts, 1)).clip(0, 1)
        return float(hit_probabilities.sum())


def score_retrieval(
    split: Split,
    retriever: Retriever,
    query_embeddings: Float[np.ndarray, "labels width"],
    chunking_config: ChunkingConfig,
    aligned_columns: slice | None,
    predict_split: Callable[[Split], Sequence[Any]],
) -> dict[str, float]:
    """Returns the metrics in the module docstring, in percent.

    Args:
        split: The queries and the videos. Its rejected labels count as misses.
        retriever: Ranks the videos.
        query_embeddings: The result of `retriever.embed_queries` for each label.
        chunking_config: Defines each video's chunks.
        aligned_columns: The columns of a frame that are in the texts' space, if there are any.
        predict_split: Runs the moment model on a split, and returns each label's prediction record.
    """
    sentence_embeddings = split.sentence_embeddings.astype(np.float32)

    def compute_logits(video_index: int, frames: np.ndarray) -> np.ndarray:
        frame_ranges = chunking_config.compute_video_row_ranges(split, video_index)
        duration = split.duration_seconds[video_index]
        rows, row_ranges = retriever.build_index_rows(frames, duration, frame_ranges)
        block_logits = [
            compute_video_logits(retriever.compute_presence_logits(curves, row_ranges))[0]
            for curves in iterate_curve_blocks(rows, query_embeddings)
        ]
        return np.concatenate(block_logits)

    def compute_max_cosines(_: int, frames: np.ndarray) -> np.ndarray:
        aligned_frames = frames[:, aligned_columns].astype(np.float32)
        blocks = iterate_curve_blocks(aligned_frames, sentence_embeddings)
        return np.concatenate([curves.max(axis=0) for curves in blocks])

    percent_per_label = 100 / len(split.scored_labels)
    top_videos = _rank_videos(split, compute_logits)
    metrics = {
        f"VR-R@{rank}": percent_per_label * top_videos.count_hits(rank) for rank in RECALL_RANKS
    }
    random_hit_count = len(split.labels) * min(10 / len(split.video_ids), 1)
    metrics["VR-R@10-chance"] = percent_per_label * random_hit_count
    if aligned_columns:
        cosine_hit_count = _rank_videos(split, compute_max_cosines).count_hits(10)
        metrics["VR-R@10-cosine"] = percent_per_label * cosine_hit_count
    searched_videos = top_videos.video_indices[:, :SEARCHED_VIDEO_COUNT]
    return metrics | _compute_moment_recall(split, searched_videos, predict_split)


def _rank_videos(
    split: Split, score_video: Callable[[int, np.ndarray], np.ndarray]
) -> TopVideoAccumulator:
    """Returns the top videos by `score_video(video_index, frames)`, which scores every label."""

    def read_and_score_video(video_index: int) -> np.ndarray:
        return score_video(video_index, split.frames(video_index))

    top_videos = TopVideoAccumulator(len(split.labels))
    for block in itertools.batched(range(len(split.video_ids)), VIDEOS_PER_BLOCK, strict=False):
        block_scores = np.column_stack(list(parallel_map(read_and_score_video, block)))
        top_videos.add_videos(block_scores, split.video_index)
    return top_videos


def _compute_moment_recall(
    split: Split,
    searched_videos: Int[np.ndarray, "labels videos"],
    predict_split: Callable[[Split], Sequence[Any]],
) -> dict[str, float]:
    """Returns the VCMR metrics. The model runs only for labels whose true video is searched."""
    retrieved_labels = np.flatnonzero((searched_videos == split.video_index[:, None]).any(axis=1))
    pair_labels = np.repeat(retrieved_labels, searched_videos.shape[1])
    pair_split = dataclasses.replace(
        select_text_features(split, pair_labels),
        labels=[split.labels[index] for index in pair_labels],
        video_index=searched_videos[retrieved_labels].ravel(),
    )
    records = iter(predict_split(pair_split) if len(pair_labels) else ())

    # Rejected labels come last in `scored_labels`, and their rows stay 0.
    max_rank = max(MOMENT_RECALL_RANKS)
    ranked_iou = np.zeros((len(split.scored_labels), max_rank))
    for label_index in retrieved_labels:
        rows = []  # (start, end, score, video index)
        for video_index in searched_videos[label_index]:
            rows += [[*window, video_index] for window in next(records)[PREDICTED_WINDOWS_KEY]]
        windows = np.array(rows)
        windows = windows[np.argsort(-windows[:, 2], kind="stable")[:max_rank]]
        true_windows = np.array(split.labels[label_index].windows)
        iou = compute_iou(windows[:, None, :2], true_windows).max(axis=1)
        is_true_video = windows[:, 3] == split.video_index[label_index]
        ranked_iou[label_index, : len(windows)] = iou * is_true_video

    metrics = {}
    for rank, threshold in itertools.product(MOMENT_RECALL_RANKS, MOMENT_RECALL_THRESHOLDS):
        is_hit = ranked_iou[:, :rank].max(axis=1) >= threshold
        metrics[f"VCMR-R{rank}@{threshold}"] = 100 * float(np.mean(is_hit))
    return metrics
