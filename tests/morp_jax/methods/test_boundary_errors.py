"""The statistical tests by which `sift` decides to move windows, on simulated curves."""

import numpy as np
import pytest

from morp_jax.methods.boundary_errors import (
    MAX_GRADUALNESS,
    has_empty_margins,
    measure_gradualness,
    measure_spillover,
)
from morp_jax.spans import compute_span_coverage
from tests.helpers.synthetic_moments import EVENT_PROFILES, simulate_curves

EVENT_LEVELS = [1.5, 7.0]


def compute_spillover(curves, windows):
    is_outside = compute_span_coverage(windows, curves.shape[1]) == 0
    return measure_spillover(curves, windows, is_outside)


@pytest.mark.parametrize("event_level", EVENT_LEVELS)
@pytest.mark.parametrize("profile_name", EVENT_PROFILES)
def test_spillover_is_not_significant_for_exact_labels(profile_name, event_level):
    assert not compute_spillover(*simulate_curves(profile_name, event_level)).is_significant


@pytest.mark.parametrize("event_level", EVENT_LEVELS)
def test_spillover_is_significant_for_jittered_labels(event_level):
    curves, windows = simulate_curves("flat", event_level)
    errors = 0.3 * np.diff(windows) * np.random.default_rng(1).normal(size=windows.shape)
    assert compute_spillover(curves, np.sort(windows + errors)).is_significant


def test_spillover_is_zero_if_windows_cover_their_videos():
    curves, windows = simulate_curves("flat")
    assert compute_spillover(curves, np.broadcast_to([0.0, 1.0], windows.shape)) == (0, 0)


@pytest.mark.parametrize(
    ("profile_name", "strongest_extent", "is_gradual"),
    [
        ("flat", (0, 1), False),
        ("fade", (0.25, 0.75), True),
        ("faint_edges", (0.25, 0.75), True),
        ("ramp", (0.5, 1), True),
    ],
)
def test_gradualness_separates_steps_from_gradual_events(
    profile_name, strongest_extent, is_gradual
):
    curves, windows = simulate_curves(profile_name)
    moved_windows = windows[:, :1] + np.diff(windows) * strongest_extent
    assert (measure_gradualness(curves, moved_windows, windows) > MAX_GRADUALNESS) == is_gradual


@pytest.mark.parametrize("event_level", EVENT_LEVELS)
def test_has_empty_margins_detects_widened_step(event_level):
    curves, windows = simulate_curves("flat", event_level)
    assert has_empty_margins(curves, windows, windows + np.diff(windows) * [-0.4, 0.4])
    assert not has_empty_margins(curves, windows, windows)


@pytest.mark.parametrize("event_level", EVENT_LEVELS)
def test_has_empty_margins_is_false_within_fade(event_level):
    curves, windows = simulate_curves("fade", event_level)
    assert not has_empty_margins(curves, windows + np.diff(windows) * [0.25, -0.25], windows)
