import numpy as np
import pytest

from core_jax.schema import Label
from morp_jax.highlights.ratings import compute_clip_grid, find_salient_spans, resample_to_clip_grid
from tests.helpers.synthetic_moments import make_rated_label

UNRATED_LABEL = Label(0, "v", "a query")


def resample_ramp(label, duration, default_clip_seconds):
    clip_grid = compute_clip_grid(label, duration, default_clip_seconds, row_count=2)
    return resample_to_clip_grid(np.array([0.0, 2, 4, 6]), *clip_grid).tolist()


@pytest.mark.parametrize(
    ("label", "duration", "default_clip_seconds", "expected"),
    [
        (UNRATED_LABEL, 8, 2.0, [0, 2, 4, 6]),
        (UNRATED_LABEL, 8, 0, [1, 5]),
        (UNRATED_LABEL, 5, 2.0, pytest.approx([0.7, 3.8])),  # The last second is in no clip.
        (make_rated_label([[0]] * 8), 100, 2.0, [0, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6]),
    ],
)
def test_resample_to_clip_grid_follows_label_grid(label, duration, default_clip_seconds, expected):
    assert resample_ramp(label, duration, default_clip_seconds) == expected


def test_resample_to_clip_grid_gives_very_short_video_one_clip():
    assert len(resample_ramp(UNRATED_LABEL, 0.5, 2.0)) == 1


@pytest.mark.parametrize(
    ("curve", "expected"),
    [([0.6, 0.8, 0, 0, 0.9], [[0.8, 1, 0.9], [0, 0.4, 0.7]]), ([0.1, 0.1, 0.1], [[0, 1, 0.1]])],
)
def test_find_salient_spans_returns_runs_above_mean(curve, expected):
    np.testing.assert_allclose(find_salient_spans(np.array(curve), 10), expected)
