"""Joins the labels of one split with their videos' aligned features and their text vectors."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from tqdm import tqdm

from core_jax.errors import UserError
from core_jax.schema import DatasetMetadata, Label, Pair
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.dataset.alignment import RateMismatchError, VideoFeatures
from data_prep.dataset.builder import VideoExample
from data_prep.dataset.sources import FeatureSource, read_aligned_streams
from data_prep.dataset.text_features import TextFeatureSource

MISSING_DURATION_CAUSE = "no duration for the video"

logger = logging.getLogger(__name__)


def read_split_videos(
    split_name: str,
    annotations: AnnotationSet,
    sources: Mapping[str, FeatureSource],
    needs_times: bool,
) -> Iterator[tuple[str, list[VideoFeatures]]]:
    """Yields the id and the aligned streams of each usable video of a split.

    Args:
        split_name: The split's name, for messages.
        annotations: The split's labels. A rejection is recorded for those of an unusable video.
        sources: The source of each stream, in the order in which the streams are yielded.
        needs_times: Whether a video of unknown duration is unusable.

    Raises:
        UserError: If no video is usable, or more than half contradict the stated rate.
    """
    labels_by_video = annotations.group_by_video()
    video_count = len(labels_by_video)
    has_usable_video = False
    rate_mismatches = []
    results = read_aligned_streams(
        list(sources.values()), list(labels_by_video), annotations.durations, needs_times
    )
    for video_id, result in tqdm(results, split_name, video_count, unit="video", disable=None):
        if not isinstance(result, UserError):
            has_usable_video = True
            yield video_id, result
            continue
        cause = "unusable video or features"
        if isinstance(result, RateMismatchError):
            cause = "rows that do not fit --fps"
            rate_mismatches.append((result.actual_fps, result.expected_fps))
        for label in labels_by_video[video_id].values():
            annotations.record_rejection(label, cause, str(result))
    if 2 * len(rate_mismatches) > video_count:
        median_fps, stated_fps = sorted(rate_mismatches)[len(rate_mismatches) // 2]
        raise UserError(
            f"{split_name}: {len(rate_mismatches):,} of {video_count:,} videos have about "
            f"{median_fps:.3g} rows a second, not the {stated_fps:g} of --fps. Correct it, or "
            "omit it if the rows are evenly spaced over each video."
        )
    if not has_usable_video:
        annotations.labels = []
        annotations.validate_and_log_summary(split_name)  # Raises, and lists the causes.


def build_examples(
    split_name: str,
    annotations: AnnotationSet,
    videos: Iterator[tuple[str, list[VideoFeatures]]],
    text_source: TextFeatureSource,
    metadata: DatasetMetadata,
    reference_streams: Sequence[VideoFeatures],
) -> Iterator[VideoExample]:
    """Yields an example for each video that has a usable label, then logs the split's summary.

    Args:
        split_name: The split's name, for messages.
        annotations: The split's labels. After the last example, it holds only the stored ones.
        videos: The result of `read_split_videos`.
        text_source: The labels' text vectors.
        metadata: The dataset's metadata.
        reference_streams: The streams of the dataset's first video. All videos must have their
            widths.

    Raises:
        UserError: If features differ in width, or the split has no usable label.
    """
    labels_by_video = annotations.group_by_video()
    stored_labels: list[Label] = []
    untimed_video_ids = []
    padding_descriptions = []
    for video_id, streams in videos:
        _require_same_widths(streams, reference_streams)
        duration = streams[0].duration_seconds or 0.0
        labels = []
        label_positions = []
        for position, label in labels_by_video[video_id].items():
            if clipped_label := _clip_label(label, streams, annotations):
                labels.append(clipped_label)
                label_positions.append(position)
        if not labels:
            continue
        stored_labels += labels
        if not duration and any(isinstance(label, Pair) and label.evidence for label in labels):
            untimed_video_ids.append(video_id)
        padding_descriptions += [
            f"{stream.source_location} at {stream.padding_start_seconds:g} s of {duration:g} s"
            for stream in streams
            if stream.padding_start_seconds
        ]
        sentence_vectors, token_vectors = _get_text_vectors(labels, text_source, metadata)
        yield VideoExample(
            video_id=video_id,
            duration_seconds=duration,
            stream_features=[stream.features for stream in streams],
            labels=labels,
            label_positions=label_positions,
            sentence_vectors=sentence_vectors,
            token_vectors=token_vectors,
            option_vectors=_get_option_vectors(labels, text_source, metadata),
        )
    if untimed_video_ids:
        logger.warning(
            "Warning: %s: %d videos, such as %s, have no duration, so their evidence can be "
            "neither learned nor predicted. Give --durations.",
            split_name,
            len(untimed_video_ids),
            untimed_video_ids[0],
        )
    if padding_descriptions:
        logger.warning(
            "Warning: %s: %d feature arrays end before their video, such as %s, and are padded "
            "with zeros. If their rows span the whole video, correct --fps or omit it.",
            split_name,
            len(padding_descriptions),
            padding_descriptions[0],
        )
    annotations.labels = stored_labels
    annotations.validate_and_log_summary(split_name)


def _clip_label(
    label: Label, streams: Sequence[VideoFeatures], annotations: AnnotationSet
) -> Label | None:
    """Returns `label` clipped to its video, or records a rejection and returns None."""
    duration = streams[0].duration_seconds or 0.0
    if not duration and isinstance(label, Pair) and label.clip:
        detail = "a question's clip needs --durations or --fps"
        annotations.record_rejection(label, MISSING_DURATION_CAUSE, detail)
        return None
    features_end = max(stream.padding_start_seconds or duration for stream in streams)
    if features_end < duration:
        starts_in_video = label.clip_to_duration(duration) is not None
        starts_in_features = label.clip_to_duration(features_end) is not None
        if starts_in_video and not starts_in_features:
            detail = f"they end at {features_end:g} s of {duration:g} s"
            annotations.record_rejection(label, "starts after the features end", detail)
            return None
    return annotations.clip_to_duration(label, duration)


def _require_same_widths(
    streams: Sequence[VideoFeatures], references: Sequence[VideoFeatures]
) -> None:
    for stream, reference in zip(streams, references):
        if stream.features.shape[1] != reference.features.shape[1]:
            raise UserError(
                f"{stream.source_location} has features of width {stream.features.shape[1]}, and "
                f"{reference.source_location} of width {reference.features.shape[1]}. All must be "
                "rows × width, from one encoder."
            )


def _get_text_vectors(
    labels: Sequence[Label], text_source: TextFeatureSource, metadata: DatasetMetadata
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the stacked sentence vectors, and each label's token vectors if those are stored."""
    sentence_vectors = []
    token_vectors = []
    for label in labels:
        vectors = text_source.get_label_vectors(label)
        has_text_width = len(vectors.sentence_vector) == metadata.text_width
        has_token_width = metadata.token_width in (0, vectors.token_vectors.shape[1])
        if not (has_text_width and has_token_width):
            raise UserError(f"the text features of qid {label.qid} differ in width from the others")
        sentence_vectors.append(vectors.sentence_vector)
        if metadata.token_width:
            token_vectors.append(vectors.token_vectors)
    return np.stack(sentence_vectors), token_vectors


def _get_option_vectors(
    labels: Sequence[Label], text_source: TextFeatureSource, metadata: DatasetMetadata
) -> list[np.ndarray]:
    """Returns the vectors of each label's canonical options in turn, if options have vectors."""
    if text_source.get_option_vector is None:
        return []
    options = [option for label in labels for option in label.canonical_options]
    vectors = [text_source.get_option_vector(option) for option in options]
    if vectors and len(vectors[0]) != metadata.text_width:
        raise UserError(f"the text features differ in width from those of {metadata.text_encoder}")
    return vectors
