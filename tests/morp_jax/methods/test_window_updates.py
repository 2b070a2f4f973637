import numpy as np
import pytest

from morp_jax.methods.window_updates import refine_windows

EMPTY = [0, 0]


def test_refine_windows_fits_event_and_keeps_degenerate_windows():
    event_curve = np.full(40, -0.1)
    event_curve[10:20] = 0.3
    event_window = [0.25, 0.5]
    subframe_window = [0.31, 0.312]
    similarity = np.stack([event_curve, np.zeros(40), event_curve])
    windows = np.float32([[[0.1, 0.8], EMPTY], [subframe_window, EMPTY], [[0, 1], [0.3, 0.4]]])

    scores, adjusted_windows = refine_windows(similarity, windows, step=2)

    expected = [[event_window, EMPTY], [subframe_window, EMPTY], [event_window, event_window]]
    assert np.asarray(adjusted_windows) == pytest.approx(np.array(expected), abs=1e-6)
    assert np.isfinite(scores).all()
