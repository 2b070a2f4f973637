import numpy as np
import pytest

from morp_jax.methods.boundary_bias import estimate_boundary_bias
from tests.helpers.synthetic_moments import simulate_curves


@pytest.mark.parametrize(
    ("true_extent", "jitter_std", "event_level", "expected_extent"),
    [
        ((0.25, 0.75), 0, 0.5, (0.25, 0.75)),
        ((-0.4, 0.6), 0, 1.0, (-0.4, 0.6)),
        ((0, 1), 0.3, 1.0, (0, 1)),
        ((0.25, 0.75), 0, 0.0, (0, 1)),
    ],
)
def test_estimate_boundary_bias_detects_only_systematic_offsets(
    true_extent, jitter_std, event_level, expected_extent
):
    rng = np.random.default_rng(0)
    clip_centers = (np.arange(128) + 0.5) / 128
    windows = rng.uniform(0.2, 0.5, (2000, 1)) + np.array([0, 0.25])
    events = windows[:, :1] + 0.25 * (true_extent + jitter_std * rng.normal(size=(2000, 2)))
    is_event = (events[:, :1] < clip_centers) & (clip_centers < events[:, 1:])
    curves = event_level * is_event + rng.normal(size=is_event.shape)
    assert estimate_boundary_bias(curves, windows) == pytest.approx(expected_extent, abs=0.06)


def test_estimate_boundary_bias_spans_all_pulses_of_event():
    assert estimate_boundary_bias(*simulate_curves("pulses")).tolist() == [0, 1]
