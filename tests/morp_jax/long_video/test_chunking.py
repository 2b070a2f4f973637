import dataclasses

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from core_jax.schema import Moment
from morp_jax.long_video.chunking import (
    MAX_TOTAL_SHIFTED_CHUNKS,
    ChunkingConfig,
    build_window_training_chunks,
)
from tests.helpers.synthetic_moments import make_event_split, make_single_video_split


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5000), st.floats(0.01, 1000))
def test_compute_row_ranges_covers_video_with_half_overlap(row_count, chunk_seconds):
    config = ChunkingConfig.from_chunk_seconds(chunk_seconds)
    starts, stops = config.compute_row_ranges(row_count, row_count / 2).T
    assert (starts[0], stops[-1]) == (0, row_count)
    [chunk_row_count] = set(stops - starts)
    assert (2 * (stops[:-1] - starts[1:]) >= chunk_row_count).all()
    assert (np.diff(starts) > 0).all()


def test_compute_row_ranges_splits_only_videos_much_longer_than_chunk():
    config = ChunkingConfig.from_chunk_seconds(30)
    assert config.compute_row_ranges(80, 40).tolist() == [[0, 80]]
    assert config.compute_row_ranges(120, 60).tolist() == [[0, 60], [30, 90], [60, 120]]


def test_from_split_ignores_single_long_video():
    split = make_event_split(video_count=24, duration=20, events_per_video=2)
    durations = np.append(7200.0, split.duration_seconds[1:])
    split_with_outlier = dataclasses.replace(split, duration_seconds=durations)
    assert ChunkingConfig.from_split(split_with_outlier) == ChunkingConfig.from_split(split)


def test_build_window_training_chunks_returns_short_videos_unchanged():
    split = make_event_split(video_count=24, duration=20, events_per_video=2)
    config = ChunkingConfig.from_split(split)
    assert build_window_training_chunks(split, config, np.random.default_rng(0)) is split


def test_build_window_training_chunks_covers_distant_windows():
    label = Moment(0, "a", "a cat", ((900, 903), (10, 13), (14, 15), (1199, 1200)))
    other_labels = [Moment(qid, "a", "a dog", ((100, 103),)) for qid in range(1, 60)]
    frames = np.arange(2400.0)[:, None]  # Two rows a second.
    split = make_single_video_split(1200, [label, *other_labels], frames)

    chunks = build_window_training_chunks(split, ChunkingConfig(36, 54), np.random.default_rng(0))

    indices = np.flatnonzero(chunks.source_label_indices == 0)
    starts = chunks.start_seconds[chunks.video_index[indices]]
    restored_windows = [
        np.add(chunks.labels[index].windows, start).tolist()
        for index, start in zip(indices, starts)
    ]
    covering_windows = [[[900, 903]], [[10, 13], [14, 15]], [[1199, 1200]]]
    shifted_windows = [[[900, 903]]] * (MAX_TOTAL_SHIFTED_CHUNKS // len(split.labels))
    assert restored_windows == covering_windows + shifted_windows
    assert len(set(starts)) > 5
    first_row = int(starts[0] * 2)
    first_chunk_frames = chunks.frames(chunks.video_index[indices[0]])
    np.testing.assert_array_equal(first_chunk_frames, frames[first_row : first_row + 72])
