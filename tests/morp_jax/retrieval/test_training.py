"""When a fitted retriever may skip chunks, and the memory that fitting it takes."""

import dataclasses

import numpy as np
import pytest

from core_jax.temporal_iou import compute_iou
from morp_jax.long_video.chunked_inference import merge_chunk_predictions
from morp_jax.predictions import MomentPrediction
from morp_jax.retrieval.training import average_frames
from tests.helpers.synthetic_moments import (
    QUERY_COUNT,
    fit_retriever_task,
    make_event_split,
    measure_peak_bytes,
)


def compute_min_iou(chunks, window_count):
    """Returns the worst label's best IoU among the top windows of a mock model on `chunks`."""
    chunk_predictions = []
    for label, chunk_start in zip(chunks.labels, chunks.start_seconds[chunks.video_index]):
        start, end = np.clip(np.subtract(label.windows[0], chunk_start), 0, 30)
        window = [start, end, 0.9] if end - start >= 3 else [0, 6, 0.3]
        chunk_predictions.append(MomentPrediction(np.array([window], float), None, None))
    predictions = merge_chunk_predictions(chunk_predictions, chunks, window_count, 0.5)
    windows = np.array([prediction.windows[:, :2] for prediction in predictions])
    true_windows = np.array([label.windows for label in chunks.source_split.labels])
    return compute_iou(windows, true_windows).max(axis=1).min()


@pytest.mark.parametrize(("negated_queries", "window_count"), [(range(QUERY_COUNT), 1), ([0], 5)])
def test_fit_retriever_forbids_skipping_if_events_are_undetectable(negated_queries, window_count):
    train = make_event_split(200, 30, negated_queries=negated_queries)
    task, preprocessor = fit_retriever_task(train)
    assert task.retriever.miss_rate > 0
    assert not task.retriever.can_skip_chunks

    split = make_event_split(12, 6000, negated_queries=negated_queries)
    chunks = task.for_prediction(split, preprocessor)
    assert len(chunks.labels) == 12 * 399  # Each video has 399 chunks.
    assert compute_min_iou(chunks, window_count) > 0.8


def test_fit_retriever_allows_skipping_if_all_events_are_detected():
    task, preprocessor = fit_retriever_task(make_event_split(200, 30))
    split = make_event_split(4, 6000)
    chunks = task.for_prediction(split, preprocessor)
    assert len(chunks.labels) <= 4 * len(split.labels)
    assert compute_min_iou(chunks, window_count=1) > 0.8


@pytest.mark.parametrize("has_one_query", [False, True])
def test_fit_retriever_memory_is_linear_in_duration(has_one_query, monkeypatch):
    monkeypatch.setattr("morp_jax.retrieval.retriever.MAX_BLOCK_ELEMENTS", 10_000)
    peak_bytes = []
    for duration in (1000, 4000):
        split = make_event_split(1, duration, events_per_video=duration // 20)
        if has_one_query:  # There are then no negative chunks.
            labels = [dataclasses.replace(label, text="query") for label in split.labels]
            split = dataclasses.replace(split, labels=labels)
        peak_bytes.append(measure_peak_bytes(fit_retriever_task, split))
    assert peak_bytes[1] < 5 * peak_bytes[0]


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([[0.125, 0.5]], [(0.5 * 1 + 2) / 1.5, 6]),
        ([[0, 0.25], [0.75, 1]], [4.5, 3]),
        ([[0, 1]], [3.75, 3.75]),
    ],
)
def test_average_frames_weights_partial_frames(windows, expected):
    frames = np.array([[1], [2], [4], [8]], np.float32)
    means = average_frames(frames, frames.sum(axis=0), np.array(windows))
    np.testing.assert_allclose(means[:, 0], expected, rtol=1e-6)
