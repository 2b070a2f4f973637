"""Merging the chunks' results, with a mock model that predicts the visible part of each event."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from morp_jax.long_video.chunked_inference import merge_chunk_curves, merge_chunk_windows
from morp_jax.long_video.chunking import ChunkingConfig

DURATION = 600
CHUNK_BOUNDS = ChunkingConfig(30, 45).compute_row_ranges(DURATION, DURATION).astype(float)


def predict_chunk_windows(events, chunk_start, chunk_end):
    """Returns the parts of `events` in a chunk, or else its first third with a similar score."""
    parts = np.clip(events, chunk_start, chunk_end) - chunk_start
    windows = [[start, end, 0.9] for start, end in parts if start < end]
    return windows or [[0, (chunk_end - chunk_start) / 3, 0.8]]


def predict_video_windows(events):
    chunk_windows = [predict_chunk_windows(events, *bounds) for bounds in CHUNK_BOUNDS]
    return merge_chunk_windows(CHUNK_BOUNDS, chunk_windows, 10, 0.5)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, DURATION - 2), st.integers(2, 200))
def test_merge_chunk_windows_restores_event_across_chunks(start, length):
    event = [start, min(start + length, DURATION)]
    assert predict_video_windows([event])[0].tolist() == pytest.approx([*event, 0.9])


def test_merge_chunk_windows_keeps_events_separate():
    events = [[55, 65], [200, 280]]
    assert sorted(predict_video_windows(events)[:2, :2].tolist()) == events


def test_merge_chunk_curves_averages_overlaps_and_zeroes_gaps():
    curves = np.array([[0.2, 0.4], [0.8, 1.0]])
    merged = merge_chunk_curves(np.array([[0.0, 4], [2, 6]]), curves, duration_seconds=10)
    np.testing.assert_allclose(merged, [0.2, 0.6, 1, 0, 0])
