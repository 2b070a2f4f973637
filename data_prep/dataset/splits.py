"""Reads and checks the labels of a dataset's splits, before any slow work starts.

This covers holding out validation videos, applying reviews, and rejecting labels whose video is
missing. `warn_about_leaks` checks the splits of the finished dataset.
"""

import functools
import hashlib
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from tqdm import tqdm

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.label_noise.review import IRRELEVANT_VERDICT, apply_review
from core_jax.schema import Label, Pair, VerdictsByQid
from core_jax.splits.leaks import compute_content_digest, find_leaked_videos
from data_prep.annotations.annotation_set import AnnotationSet, require_same_time_roles
from data_prep.dataset.examples import MISSING_DURATION_CAUSE
from data_prep.dataset.sources import (
    FeatureFileSource,
    FeatureSource,
    make_unmatched_videos_error,
    read_aligned_streams,
)
from data_prep.label_readers import AnnotationReader

# The splits that training reads, which must have ground truth. Any other is a test split.
TRAINING_SPLIT_NAMES = ("train", "val")
MAX_LISTED_LEAKS = 5

logger = logging.getLogger(__name__)


def read_splits(
    reader: AnnotationReader, annotation_paths: Mapping[str, str | Path]
) -> dict[str, AnnotationSet]:
    """Returns the labels of each split, by split name.

    Args:
        reader: The reader for the task's annotation files.
        annotation_paths: The annotation file of each split, by split name.

    Raises:
        UserError: If a file cannot be read, or the files disagree on the role of a time column or
            on whether questions are multiple-choice.
    """
    splits = {}
    for name, path in annotation_paths.items():
        allow_unlabeled = name not in TRAINING_SPLIT_NAMES
        splits[name] = reader.read_annotations(path, name, allow_unlabeled)
    require_same_time_roles(splits.values())
    path_by_has_options = {
        bool(annotations.labels[0].canonical_options): annotations.path
        for annotations in splits.values()
        if annotations.labels
    }
    if len(path_by_has_options) > 1:
        raise UserError(
            f"{path_by_has_options[True]} has multiple-choice questions, and "
            f"{path_by_has_options[False]} open ones. A model answers one type of question, so "
            "prepare a dataset for each."
        )
    return splits


def collect_video_ids(splits: Mapping[str, AnnotationSet]) -> set[str]:
    """Returns the id of every video that a label of `splits` refers to."""
    return {label.video for annotations in splits.values() for label in annotations.labels}


def select_validation_videos(
    train: AnnotationSet,
    usable_video_ids: Collection[str],
    fraction: float,
    sources: Sequence[FeatureSource],
) -> set[str]:
    """Selects the training videos to hold out for validation.

    Videos are selected by a hash of their id, so any labels of the same videos give the same
    result. All features of `train` are read once, to find copies of the selected videos.

    Args:
        train: The training labels.
        usable_video_ids: The videos that every source has.
        fraction: The fraction of the usable videos to select. At least one is selected.
        sources: The source of each stream.

    Returns:
        The ids of the selected videos, and of every alias or copy of them.

    Raises:
        UserError: If no video would remain for training.
    """
    video_ids = [video_id for video_id in train.group_by_video() if video_id in usable_video_ids]
    video_count = len(video_ids)
    if video_count == 1:
        raise UserError(f"{train.path}: --val-fraction needs at least 2 videos, and there is 1")
    digests = dict.fromkeys(video_ids, "")
    results = read_aligned_streams(sources, video_ids, train.durations, needs_times=False)
    for video_id, result in tqdm(
        results, "finding copies", video_count, unit="video", disable=None
    ):
        if not isinstance(result, UserError):  # The error is reported when the video is stored.
            digests[video_id] = compute_content_digest([stream.features for stream in result])

    sample_count = max(1, min(round(fraction * video_count), video_count - 1))
    shuffled_ids = sorted(video_ids, key=lambda name: hashlib.sha256(name.encode()).digest())
    sampled_ids = shuffled_ids[:sample_count]
    sampled_digests = [digests[video_id] for video_id in sampled_ids]
    selected_ids = find_leaked_videos(digests, sampled_ids, sampled_digests)
    if video_ids and len(selected_ids) == video_count:
        raise UserError(
            f"{train.path}: --val-fraction {fraction:g} leaves no video to train on, since the "
            f"other videos are copies of the {sample_count:,} held out"
        )
    return selected_ids


def apply_reviews(
    train: AnnotationSet, review_paths: Sequence[str | Path]
) -> tuple[VerdictsByQid, list[Label]]:
    """Applies review verdicts to the training labels, in place.

    Args:
        train: The training labels.
        review_paths: The files of verdicts, oldest first.

    Returns:
        The merged verdicts, and the labels whose text they changed.
    """
    original_labels = train.labels
    verdicts = VerdictsByQid()
    if not original_labels:
        return verdicts, []
    for path in review_paths:
        train.labels, verdicts = apply_review(train.labels, path, verdicts, train.legacy_qids)
    for label in original_labels:
        if verdicts.get(str(label.qid), {}).get("verdict") == IRRELEVANT_VERDICT:
            train.record_rejection(label, "reviewed as irrelevant")
    original_texts = {label.qid: label.text for label in original_labels}
    return verdicts, [label for label in train.labels if label.text != original_texts[label.qid]]


def reject_unusable_labels(
    split_name: str,
    annotations: AnnotationSet,
    sources: Mapping[str, FeatureSource],
    located_ids: Mapping[str, Collection[str]],
    needs_times: bool,
) -> None:
    """Rejects the labels whose video is missing from a stream, or lacks a required duration.

    Args:
        split_name: The split's name, for messages.
        annotations: The split's labels, which are rejected in place.
        sources: The source of each stream, by stream name.
        located_ids: The video ids that each source has, by stream name.
        needs_times: Whether every label needs a duration. A question with a clip always does.

    Raises:
        UserError: If no label remains.
    """
    timed_labels = [
        label
        for label in annotations.labels
        if needs_times or (isinstance(label, Pair) and label.clip)
    ]
    needs_stated_durations = bool(timed_labels) and not any(
        source.has_durations() for source in sources.values()
    )
    if needs_stated_durations and not annotations.durations:
        raise UserError(
            f"{annotations.path}: the durations of its videos are not known. "
            "Give --durations, a table of these video ids and their seconds."
        )
    for stream_name, source in sources.items():
        _reject_labels_without_video(annotations, source, located_ids[stream_name])
    if needs_stated_durations:
        qids = [label.qid for label in timed_labels if label.video not in annotations.durations]
        annotations.reject_labels(dict.fromkeys(qids, ""), MISSING_DURATION_CAUSE)
    if not annotations.labels:
        annotations.validate_and_log_summary(split_name)  # Raises, and lists the causes.


def warn_about_leaks(dataset: Dataset) -> None:
    """Logs the videos of `dataset` that are in `train` or `val` and also in another split.

    Videos are compared by id and by content. Two test splits may overlap, as in Charades-CG.
    """
    get_digests = functools.cache(lambda name: dataset.split(name).get_digests())
    for first_name, second_name in itertools.combinations(dataset.split_names, 2):
        if first_name not in TRAINING_SPLIT_NAMES and second_name not in TRAINING_SPLIT_NAMES:
            continue
        second_digests = get_digests(second_name)
        leaked_ids = sorted(
            find_leaked_videos(get_digests(first_name), second_digests, second_digests.values())
        )
        if not leaked_ids:
            continue
        listed_ids = leaked_ids[:MAX_LISTED_LEAKS]
        if len(leaked_ids) > MAX_LISTED_LEAKS:
            listed_ids.append("...")
        logger.warning(
            "Warning: %s and %s share %d videos (%s), by id or as copies with equal features, "
            "so scores on one are biased by training on the other",
            first_name,
            second_name,
            len(leaked_ids),
            ", ".join(listed_ids),
        )


def _reject_labels_without_video(
    annotations: AnnotationSet, source: FeatureSource, located_ids: Collection[str]
) -> None:
    """Rejects the labels whose video is not in `located_ids`, or raises if that is all of them."""
    missing_input = "features" if isinstance(source, FeatureFileSource) else "video"
    cause = f"no {missing_input} in {source.root}"
    qids = [label.qid for label in annotations.labels if label.video not in located_ids]
    if qids and len(qids) == len(annotations.labels):
        raise make_unmatched_videos_error(annotations, cause, source.list_example_names())
    annotations.reject_labels(dict.fromkeys(qids, ""), cause)
