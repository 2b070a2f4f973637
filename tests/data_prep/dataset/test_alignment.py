"""Tests the temporal alignment of feature streams."""

import numpy as np
import pytest

from core_jax.data.resampling import concatenate_streams
from data_prep.dataset.alignment import (
    RateMismatchError,
    VideoFeatures,
    align_streams,
    parse_timestamps,
)
from tests.helpers.event_features import get_event_times, make_event_rows


def align_rows(rows, fps, duration, row_intervals=None):
    """Returns `rows` aligned as the only stream of the video "v"."""
    stream = VideoFeatures(rows, "v", fps, row_intervals=row_intervals)
    [aligned] = align_streams([stream], duration)
    return aligned


def test_align_streams_pads_features_that_end_early():
    aligned = align_rows(make_event_rows(3300, 3290, 3300), fps=1.0, duration=3600)
    assert get_event_times(aligned.features, 3600) == [[3290, 3300]]
    assert not aligned.features[3300:].any()
    assert aligned.padding_start_seconds == 3300


def test_align_streams_drops_rows_past_the_duration():
    aligned = align_rows(make_event_rows(650, 500, 510), fps=1.0, duration=600)
    assert get_event_times(aligned.features, 600) == [[500, 510]]


@pytest.mark.parametrize("row_count", [58, 59, 60, 61])
def test_align_streams_adds_no_zero_rows_for_rounding(row_count):
    aligned = align_rows(make_event_rows(row_count, 50, 55), fps=1.0, duration=60)
    np.testing.assert_array_equal(aligned.features, make_event_rows(60, 50, 55))


@pytest.mark.parametrize("stated_duration", [None, 600, 590])
def test_align_streams_joins_every_source_type_by_time(stated_duration):
    intervals = parse_timestamps(np.arange(100, 560, 2) + 1.0, 230, "timestamps")
    streams = [
        VideoFeatures(make_event_rows(1200, 1000, 1020), "decoded", 2.0, duration_seconds=600),
        VideoFeatures(make_event_rows(550, 500, 510), "stated rate", 1.0),
        VideoFeatures(make_event_rows(230, 200, 205), "timestamps", None, row_intervals=intervals),
        VideoFeatures(make_event_rows(60, 50, 51), "evenly spaced", None),
    ]
    aligned = align_streams(streams, stated_duration)
    assert {stream.duration_seconds for stream in aligned} == {600}
    features = concatenate_streams([stream.features for stream in aligned])
    assert get_event_times(features, 600) == [[500, 510]] * 4
    assert not features[:200, 2].any()  # The timestamps start at 100 s.


def test_align_streams_keeps_the_boundaries_of_unequal_intervals():
    intervals = np.array([[0, 10], [10, 11], [11, 12], [12, 13], [13, 14], [14, 15]], float)
    aligned = align_rows(make_event_rows(6, 1, 2), fps=None, duration=None, row_intervals=intervals)
    assert get_event_times(aligned.features, 15) == [[10, 11]]


def test_align_streams_resamples_timestamps_to_the_stated_rate():
    intervals = parse_timestamps(np.arange(40) / 2, 40, "v")
    aligned = align_rows(make_event_rows(40, 10, 20), fps=1.0, duration=20, row_intervals=intervals)
    np.testing.assert_array_equal(aligned.features, make_event_rows(20, 5, 10))


@pytest.mark.parametrize("row_count", [30, 120])
def test_align_streams_rejects_a_row_count_that_contradicts_the_rate(row_count):
    with pytest.raises(RateMismatchError, match=f"v has {row_count / 60:g} rows a second"):
        align_rows(make_event_rows(row_count, 0, 1), fps=1.0, duration=60)
