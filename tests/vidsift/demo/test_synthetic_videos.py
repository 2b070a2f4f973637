"""Tests the demo's synthetic videos and its simulated label noise."""

import numpy as np
import pytest

from data_prep.video.decoding import read_video_duration, read_video_frames
from vidsift.demo.synthetic_videos import (
    RGB_BY_COLOR,
    SHAPE_MASKS,
    VIDEO_DURATION_SECONDS,
    render_video,
    sample_scene,
    simulate_noisy_annotations,
)


@pytest.fixture(scope="module")
def event_pairs():
    """600 true events, each with its noisy annotation."""
    rng = np.random.default_rng(0)
    true_events = [event for _ in range(200) for event in sample_scene(rng)]
    return list(zip(true_events, simulate_noisy_annotations(true_events, rng), strict=True))


def get_length_seconds(event):
    return event.end_seconds - event.start_seconds


def test_render_video_shows_each_event_during_its_window(tmp_path):
    rng = np.random.default_rng(0)
    events = sample_scene(rng)
    path = tmp_path / "clip.mp4"
    render_video(events, path, rng)
    assert read_video_duration(path) == VIDEO_DURATION_SECONDS
    for event in events:
        edge_times = [event.start_seconds + 0.25, event.end_seconds - 0.25]
        for frame in read_video_frames(path, edge_times):
            shape_rgb = np.median(frame[SHAPE_MASKS[event.shape]], axis=0)
            assert shape_rgb == pytest.approx(RGB_BY_COLOR[event.color], abs=40)


def test_noisy_annotations_mismatch_a_fifth_of_the_queries(event_pairs):
    is_mismatched = [true.name != noisy.name for true, noisy in event_pairs]
    assert np.mean(is_mismatched) == pytest.approx(0.2, abs=0.05)


def test_noisy_annotations_lengthen_windows_on_average(event_pairs):
    differences = [
        get_length_seconds(noisy) - get_length_seconds(true) for true, noisy in event_pairs
    ]
    assert np.mean(differences) > 1


def test_noisy_annotations_add_spurious_events_to_an_empty_video():
    assert len(simulate_noisy_annotations([], np.random.default_rng(0))) == 3
