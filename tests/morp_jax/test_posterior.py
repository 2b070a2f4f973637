import jax
import numpy as np
import pytest

from morp_jax.posterior import clip_odds, likeliest
from tests.helpers.tiny_runs import assert_close

WINDOW = np.array([0.21, 0.79])
EVENT_MASK = np.isin(np.arange(10), [4, 5])

correct_window = jax.jit(likeliest)


@pytest.mark.parametrize(("event_level", "expected"), [(0.5, WINDOW), (6.0, [0.4, 0.6])])
def test_likeliest_moves_window_only_for_strong_evidence(event_level, expected):
    separation = event_level / 3
    log_odds = clip_odds(event_level * EVENT_MASK, separation, separation, independence_factor=1.0)
    assert_close(correct_window(log_odds, WINDOW), np.array(expected))


def test_likeliest_keeps_window_if_curve_shows_no_event():
    noise = np.random.default_rng(0).normal(size=10)
    log_odds = clip_odds(noise, separation=-0.1, mean_separation=9.0, independence_factor=1.0)
    assert_close(correct_window(log_odds, WINDOW), WINDOW)


def test_likeliest_does_not_grow_across_gap():
    log_odds = np.array([-9.0, 9, 9, 9, -9, 9, 9, 9, 9, 9])
    assert_close(correct_window(log_odds, np.array([0.11, 0.2])), np.array([0.11, 0.4]))
