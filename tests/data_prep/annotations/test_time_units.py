"""Tests for detecting predicted times that are not in seconds."""

import numpy as np
import pytest

from data_prep.annotations.time_units import diagnose_prediction_unit


def test_diagnose_prediction_unit_detects_leading_score():
    problem = diagnose_prediction_unit([[[0.9, 2, 6]]] * 3, [[(2, 6)]] * 3, [30] * 3)
    assert problem == "the windows look like [score, start, end]"


@pytest.mark.parametrize("label_count", [3, 10, 50])
@pytest.mark.parametrize("duration", [30, 150])
def test_diagnose_prediction_unit_accepts_weak_baselines(label_count, duration):
    rng = np.random.default_rng(0)
    durations = [duration] * label_count
    whole_video_windows = [[0, duration]] * label_count
    empty_windows = [[0, 0]] * label_count
    for _ in range(30):
        # The true windows are early, as are predictions that are misread as percent of 30 s.
        true_windows = np.sort(rng.uniform(0, duration / 2, (label_count, 1, 2))).tolist()
        random_windows = np.sort(rng.uniform(0, duration, (label_count, 2))).tolist()
        for windows in (random_windows, whole_video_windows, empty_windows):
            predicted_windows = [[[*window, 1.0]] for window in windows]
            assert diagnose_prediction_unit(predicted_windows, true_windows, durations) is None
