"""Selects labels of a `Split`. The results read their video features from the original split."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from core_jax.data.ragged import Ragged
from core_jax.dataset import Split
from core_jax.errors import UserError


def find_label_indices(split: Split, qids: Iterable[Any]) -> list[int]:
    """Returns the index in `split.labels` of each of `qids`, which are compared as strings.

    Raises:
        UserError: If `split` has no label with one of `qids`.
    """
    index_by_qid = {str(label.qid): index for index, label in enumerate(split.labels)}
    try:
        return [index_by_qid[str(qid)] for qid in qids]
    except KeyError as error:
        raise UserError(
            f"the split {split.name} has no label with the qid {error}. Its first qid is "
            f"{split.labels[0].qid!r}."
        ) from None


def filter_split(split: Split, keep_mask: np.ndarray) -> Split:
    """Returns the labels of `split` where `keep_mask` is True, and only their videos."""
    video_indices, label_videos = np.unique(split.video_index[keep_mask], return_inverse=True)
    return _select_subset(split, video_indices, np.flatnonzero(keep_mask), label_videos)


def select_text_features(split: Split, label_indices: np.ndarray) -> Split:
    """Returns `split` with the sentence and token embeddings of the labels at `label_indices`.

    The other fields, including `labels`, are unchanged.
    """
    load_all_tokens = split.load_token_embeddings

    def load_selected_tokens() -> Ragged:
        assert load_all_tokens
        return load_all_tokens().select_rows(label_indices)

    return dataclasses.replace(
        split,
        sentence_embeddings=split.sentence_embeddings[label_indices],
        load_token_embeddings=load_selected_tokens if load_all_tokens else None,
    )


def pad_split(split: Split, size: int) -> Split:
    """Returns `split` with its last video and its last label repeated until it has `size` of each.

    Splits of the same size share one compilation.
    """
    video_indices = np.minimum(np.arange(size), len(split.video_ids) - 1)
    label_indices = np.minimum(np.arange(size), len(split.labels) - 1)
    return _select_subset(split, video_indices, label_indices, split.video_index[label_indices])


def _select_subset(
    split: Split, video_indices: np.ndarray, label_indices: np.ndarray, label_videos: np.ndarray
) -> Split:
    """Returns these videos and labels. `label_videos` is the result's `video_index`."""
    return dataclasses.replace(
        select_text_features(split, label_indices),
        video_ids=[split.video_ids[index] for index in video_indices],
        duration_seconds=split.duration_seconds[video_indices],
        row_counts=split.row_counts[video_indices],
        labels=[split.labels[index] for index in label_indices],
        video_index=label_videos.astype(np.int32),
        frames=lambda index: split.frames(video_indices[index]),
    )
