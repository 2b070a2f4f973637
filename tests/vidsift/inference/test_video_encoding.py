"""Tests reading feature files at inference time."""

import numpy as np
import pytest

from core_jax.errors import UserError
from core_jax.schema import StreamMetadata
from tests.helpers.event_features import get_event_times, make_event_rows
from vidsift.inference.video_encoding import VideoFeatureLoader


def load_video(path, streams, duration):
    feature_loader = VideoFeatureLoader(tuple(streams), weights_path=None, cache_directory=None)
    return feature_loader(path, duration)


@pytest.fixture
def vector_path(tmp_path):
    """A feature file with a 1-D array of two values."""
    np.save(tmp_path / "v.npy", [0.25, 3.0])
    return tmp_path / "v.npy"


@pytest.mark.parametrize("duration", [None, 600])
def test_feature_loader_joins_streams_by_time(tmp_path, duration):
    path = tmp_path / "v.npz"
    np.savez(path, rgb=make_event_rows(1200, 1000, 1020), audio=make_event_rows(550, 500, 510))
    streams = [
        StreamMetadata("rgb", 1, fps=2.0, unit_length=False),
        StreamMetadata("audio", 1, fps=1.0, unit_length=False),
    ]
    video = load_video(path, streams, duration)
    assert video.duration == 600
    assert get_event_times(video.features, 600) == [[500, 510]] * 2


def test_feature_loader_applies_shared_timestamps_to_every_stream(tmp_path):
    rows = make_event_rows(10, 2, 4)
    np.savez(tmp_path / "v.npz", rgb=rows, audio=rows, times=np.arange(10) + 10.5)
    streams = [StreamMetadata(name, 1, unit_length=False) for name in ("rgb", "audio")]
    video = load_video(tmp_path / "v.npz", streams, 20)
    assert get_event_times(video.features, 20) == [[12, 14]] * 2


# Runs of formats 1 to 3 normalized every stream, even one of width 1.
@pytest.mark.parametrize(
    ("unit_length", "expected_features"), [(False, [[0.25], [3]]), (True, [[1], [1]])]
)
def test_feature_loader_normalizes_as_in_training(vector_path, unit_length, expected_features):
    video = load_video(vector_path, [StreamMetadata("loudness", 1, unit_length=unit_length)], 2)
    assert video.features.tolist() == expected_features


def test_feature_loader_rejects_another_width(vector_path):
    with pytest.raises(UserError, match="feature width is 3, not 2"):
        load_video(vector_path, [StreamMetadata("position", 3)], 2)
