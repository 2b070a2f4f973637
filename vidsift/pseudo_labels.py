"""Generates moment labels from descriptions of whole videos, without timestamps or training.

Each description is parsed into ordered events. `morp_jax.pseudo_labels.align_events` then assigns
each event a window, by its order, its similarity to the frames, and motion. The method is
vidsift's own.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from core_jax.errors import UserError
from data_prep.dataset.alignment import VideoFeatures
from data_prep.dataset.query_encoding import QueryEncoder
from data_prep.dataset.sources import FeatureSource, VideoFileSource, read_aligned_streams
from data_prep.encoders import registry
from data_prep.questions.events import extract_events
from data_prep.questions.generate import VideoDescription, parse_descriptions
from morp_jax.pseudo_labels import (
    MIN_PRESENCE_PROBABILITY,
    AlignedEvents,
    DescribedEvents,
    align_events,
)
from morp_jax.retrieval.retriever import Retriever

MAX_EVENTS_PER_VIDEO = 2000

logger = logging.getLogger(__name__)


class _Event(NamedTuple):
    """An event that a description mentions."""

    description_index: int
    text: str
    step: int  # Its position in the temporal order of its description.


def generate_moment_labels(
    descriptions: Sequence[VideoDescription],
    source: FeatureSource,
    durations: Mapping[str, float],
    min_presence_probability: float = MIN_PRESENCE_PROBABILITY,
) -> list[dict[str, Any]]:
    """Returns a moment label for each described event that is detected in its video.

    Args:
        descriptions: English descriptions of whole videos.
        source: The videos' features. Its encoder should be a CLIP or SigLIP model. With any other,
            the events are aligned by their order and by motion alone.
        durations: Durations in seconds by video id, for feature files that do not record them.
        min_presence_probability: An event with a lower probability of occurring gets no label.

    Returns:
        Records in the layout of QVHighlights, which `vidsift prepare moments` reads. Each also has
        a `confidence`, and the `split` of its video if that has one.

    Raises:
        UserError: If `source` names no video encoder, has none of the videos in usable form, or
            has features of another width than its encoder.
    """
    if not (source.encoder and registry.is_video_encoder(source.encoder)):
        raise UserError(
            "events are aligned by comparing their texts with frames: name the CLIP or SigLIP "
            "model that computes the features, with --encoder"
        )
    video_ids = list(dict.fromkeys(description.video for description in descriptions))
    available_ids = source.locate_videos(video_ids)
    if not available_ids:
        raise UserError(
            f"{source.root} has none of the described videos, such as {', '.join(video_ids[:3])}. "
            f"The names there are such as: {', '.join(source.list_example_names())}"
        )
    events_by_video = _extract_events_by_video(
        [description for description in descriptions if description.video in available_ids]
    )
    texts = {event.text for events in events_by_video.values() for event in events}
    retriever, embeddings = _embed_event_texts(source, texts)
    expected_width = len(retriever.frame_mean) if retriever else None
    split_by_video = {description.video: description.split for description in descriptions}

    records: list[dict[str, Any]] = []
    omitted_counts = Counter({"videos not found": len(video_ids) - len(available_ids)})
    videos = _read_videos(list(events_by_video), source, durations, expected_width, omitted_counts)
    for video_id, video in videos:
        all_events = events_by_video[video_id]
        events = [event for event in all_events if event.text in embeddings]
        omitted_counts["events that the encoder cannot read"] += len(all_events) - len(events)
        if not events:
            continue
        aligned = _align_video_events(
            video, events, embeddings, retriever, min_presence_probability
        )
        is_undetected = aligned.presence_probabilities < min_presence_probability
        omitted_counts["events not detected"] += int(is_undetected.sum())
        for index, probability in enumerate(aligned.presence_probabilities.tolist()):
            if probability < min_presence_probability:
                continue
            window = aligned.windows[index].tolist()
            record = {
                "qid": len(records),
                "vid": video_id,
                "query": events[index].text,
                "duration": video.duration_seconds,
                "relevant_windows": [_round_window(window, video)],
                "confidence": round(float(aligned.confidences[index]), 3),
            }
            if split_by_video[video_id]:
                record["split"] = split_by_video[video_id]
            records.append(record)
    omissions = [f"{count:,} {reason}" for reason, count in omitted_counts.items() if count]
    if omissions:
        logger.info("Left out: %s", ", ".join(omissions))
    return records


def _extract_events_by_video(descriptions: Sequence[VideoDescription]) -> dict[str, list[_Event]]:
    """Returns the events of each video that has any. A repeated description counts once."""
    events_by_video = defaultdict(list)
    parsed_descriptions = parse_descriptions(list(dict.fromkeys(descriptions)))
    for description_index, (description, _, docs) in enumerate(parsed_descriptions):
        for text, step in extract_events(docs):
            events_by_video[description.video].append(_Event(description_index, text, step))
        if len(events_by_video.get(description.video, ())) > MAX_EVENTS_PER_VIDEO:
            raise UserError(
                f"video {description.video} has over {MAX_EVENTS_PER_VIDEO:,} described events"
            )
    return events_by_video


def _embed_event_texts(
    source: FeatureSource, texts: set[str]
) -> tuple[Retriever | None, dict[str, np.ndarray]]:
    """Returns the training-free retriever, and its embedding of each text that it supports.

    If the encoder has no text tower, there is no retriever and every embedding is empty.
    """
    assert source.encoder
    if not registry.has_text_tower(source.encoder):
        logger.warning(
            "%s has no text tower, so events are aligned by their order and by motion alone. "
            "Train on these labels with `sift`.",
            source.encoder,
        )
        return None, dict.fromkeys(texts, np.zeros(0, np.float32))
    cache_directory = source.cache_directory if isinstance(source, VideoFileSource) else None
    query_encoder = QueryEncoder(source.encoder, cache_directory=cache_directory)
    retriever = Retriever.from_reference_embeddings(query_encoder.load_reference_embeddings())
    embeddings = query_encoder.encode_sentences(texts)
    for text, sentence_embedding in embeddings.items():  # In place, to bound the peak memory.
        embeddings[text] = retriever.embed_queries(sentence_embedding[None].astype(np.float32))[0]
    return retriever, embeddings


def _read_videos(
    video_ids: list[str],
    source: FeatureSource,
    durations: Mapping[str, float],
    expected_width: int | None,
    omitted_counts: Counter[str],
) -> Iterator[tuple[str, VideoFeatures]]:
    """Yields each usable video with its duration set, and counts the others in `omitted_counts`."""
    unusable_reason = "videos that cannot be used"
    results = read_aligned_streams([source], video_ids, durations, needs_times=True)
    for video_id, result in tqdm(results, total=len(video_ids), unit="video", disable=None):
        if isinstance(result, UserError):
            omitted_counts[unusable_reason] += 1
            if omitted_counts[unusable_reason] == len(video_ids):
                raise result
            logger.warning("Skipped: %s", result)
            continue
        [video] = result
        width = video.features.shape[1]
        if expected_width not in (None, width):
            raise UserError(
                f"{video.source_location} has features of width {width}, and {source.encoder} "
                f"makes vectors of width {expected_width}. Name the --encoder that made them."
            )
        yield video_id, video._replace(duration_seconds=round(video.duration_seconds or 0.0, 3))


def _align_video_events(
    video: VideoFeatures,
    events: Sequence[_Event],
    embeddings: Mapping[str, np.ndarray],
    retriever: Retriever | None,
    min_presence_probability: float,
) -> AlignedEvents:
    """Returns a window, a presence probability and a confidence for each of `events`."""
    assert video.duration_seconds
    global_indices = [event.description_index for event in events]
    _, description_indices = np.unique(global_indices, return_inverse=True)
    described_events = DescribedEvents(
        np.array([embeddings[event.text] for event in events]),
        description_indices,
        np.array([event.step for event in events]),
    )
    return align_events(
        video.features,
        video.duration_seconds,
        described_events,
        retriever,
        min_presence_probability,
    )


def _round_window(window: Sequence[float], video: VideoFeatures) -> list[float]:
    """Returns `window` rounded to 0.01 s, without passing the end of `video`."""
    assert video.duration_seconds
    return [min(round(seconds, 2), video.duration_seconds) for seconds in window]
