"""Applies `config.labels`: reviews, subsampling and synthetic noise for the training labels.

The transforms run in memory, so every variant of the labels uses the same stored features.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Bool

from core_jax.audit import convert_fraction_to_count
from core_jax.data.ragged import Ragged
from core_jax.dataset import Dataset, Split
from core_jax.errors import UserError
from core_jax.label_noise.audit_edits import require_no_overwritten_cells
from core_jax.label_noise.review import apply_review
from core_jax.schema import DatasetMetadata, Label, VerdictsByQid
from core_jax.splits.subsets import filter_split
from data_prep.dataset.query_encoding import QueryEncoder
from vidsift.runs.directory import NOISY_VAL_KEY
from vidsift.task_registry import get_task_class


class TransformedLabels(NamedTuple):
    """The labels that a run learns from. Each mask has an entry per label of `train_split`.

    Attributes:
        train_split: The training labels after review, subsampling and noise injection.
        val_split: The split that selects the epoch, if any. With noise, it is named `noisy_val`.
        is_dropped: The labels that `labels.drop` excludes from training.
        is_video_masked: The labels that `labels.blank` trains with the dummy video.
        is_mismatched: The labels that `labels.spoil` made wrong, or None without injected noise.
        verdicts: The verdicts of all reviews so far.
    """

    train_split: Split
    val_split: Split | None
    is_dropped: Bool[np.ndarray, " labels"]
    is_video_masked: Bool[np.ndarray, " labels"]
    is_mismatched: Bool[np.ndarray, " labels"] | None
    verdicts: VerdictsByQid


def transform_labels(dataset: Dataset, config: Mapping[str, Any]) -> TransformedLabels:
    """Returns the training and validation labels of `dataset` as `config["labels"]` specifies.

    For one seed, every method gets the same labels, and a smaller `fraction` is a subset of a
    larger one. Randomly dropped labels stay in the split, as those that a method drops do, so that
    a control has the batch size, vocabulary, answers and feature scaling of its treatment.

    Raises:
        UserError: If the review file is invalid, or no training label remains.
    """
    label_config = config["labels"]
    train_split = dataset.split("train")
    val_split = dataset.split("val") if "val" in dataset.split_names else None
    verdicts = dataset.verdicts
    if label_config["review"]:
        train_split, verdicts = _review_split(dataset, train_split, label_config["review"])

    rng = np.random.default_rng(config["seed"])
    video_count = len(train_split.video_ids)
    video_ranks = rng.permutation(video_count)
    label_order = rng.permutation(len(train_split.labels))
    subset_mask = video_ranks[train_split.video_index] < label_config["fraction"] * video_count
    if not subset_mask.any():
        raise UserError("config.labels leaves no label to train on")
    # The rank of each label of the subset in the random order.
    label_ranks = np.argsort(label_order[subset_mask[label_order]])
    drop_count = convert_fraction_to_count(label_config["drop"], len(label_ranks))
    masked_count = convert_fraction_to_count(label_config["blank"], len(label_ranks))

    is_mismatched = None
    noise_rate = label_config["spoil"]
    if noise_rate:
        inject_noise = get_task_class(config["task"]).spoil
        train_split, is_mismatched = inject_noise(train_split, noise_rate, rng)
        is_mismatched = is_mismatched[subset_mask]
        if val_split and label_config["spoil_val"]:
            val_split, _ = inject_noise(val_split, noise_rate, rng)
            val_split = dataclasses.replace(val_split, name=NOISY_VAL_KEY)
    return TransformedLabels(
        train_split=filter_split(train_split, subset_mask),
        val_split=val_split,
        is_dropped=label_ranks < drop_count,
        is_video_masked=(drop_count <= label_ranks) & (label_ranks < drop_count + masked_count),
        is_mismatched=is_mismatched,
        verdicts=verdicts,
    )


def _review_split(
    dataset: Dataset, split: Split, review_path: epath.PathLike
) -> tuple[Split, VerdictsByQid]:
    """Returns `split` with the verdicts in `review_path` applied, and all verdicts so far."""
    reviewed_labels, verdicts = apply_review(split.labels, review_path, dataset.verdicts)
    remaining_qids = {label.qid for label in reviewed_labels}
    split = filter_split(split, np.array([label.qid in remaining_qids for label in split.labels]))
    clipped_labels = []
    for label, duration in zip(reviewed_labels, split.duration_seconds[split.video_index]):
        clipped_label = label.clip_to_duration(duration)
        if clipped_label is None:
            raise UserError(f"{review_path}: qid {label.qid} starts after its video ends")
        clipped_labels.append(clipped_label)
    require_no_overwritten_cells(review_path, clipped_labels, verdicts)
    return _replace_labels(split, clipped_labels, dataset.metadata), verdicts


def _replace_labels(split: Split, labels: list[Label], metadata: DatasetMetadata) -> Split:
    """Returns `split` with `labels`, and with new embeddings for each text that has changed."""
    encoder = QueryEncoder.from_metadata(metadata)
    token_embeddings = {}
    for index, (label, original_label) in enumerate(zip(labels, split.labels)):
        if label.text != original_label.text:
            sentence_embedding, token_embeddings[index] = encoder.encode_text(label.text)
            split.sentence_embeddings[index] = sentence_embedding
    load_original_tokens = split.load_token_embeddings
    if load_original_tokens is None:
        return dataclasses.replace(split, labels=labels)

    def load_token_embeddings() -> Ragged:
        return load_original_tokens().replace_rows(token_embeddings)

    return dataclasses.replace(split, labels=labels, load_token_embeddings=load_token_embeddings)
