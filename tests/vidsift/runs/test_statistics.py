"""Tests of the AUROC and of the paired bootstrap."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidsift.runs.statistics import compute_auroc, compute_paired_bootstrap_interval


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([-1.5, 0, 1, 2, np.inf]), st.booleans()), min_size=1))
def test_auroc_equals_fraction_of_correctly_ordered_pairs(samples):
    positive_scores = [score for score, is_positive in samples if is_positive]
    negative_scores = [score for score, is_positive in samples if not is_positive]
    pair_outcomes = [
        (positive > negative) + (positive == negative) / 2
        for positive in positive_scores
        for negative in negative_scores
    ]
    expected = pytest.approx(np.mean(pair_outcomes)) if pair_outcomes else None
    assert compute_auroc(*zip(*samples)) == expected


def test_bootstrap_resamples_videos_not_labels():
    video_differences = np.random.default_rng(0).normal(2, 10, size=400)
    video_indices = np.repeat(np.arange(400), 25)
    group_masks = np.ones((1, len(video_indices)), bool)
    estimate, lower, upper = compute_paired_bootstrap_interval(
        video_differences[video_indices], video_indices, group_masks
    )
    half_width = 1.96 * video_differences.std() / np.sqrt(400)
    assert estimate == pytest.approx(video_differences.mean())
    assert (estimate - lower, upper - estimate) == pytest.approx((half_width, half_width), rel=0.1)


def test_bootstrap_averages_group_means():
    differences = np.array([0.0, 0, 9, 20])
    video_indices = np.array([7, 7, 3, 3])
    first_group = np.array([True, True, True, False])
    group_masks = np.array([first_group, ~first_group])
    interval = compute_paired_bootstrap_interval(differences, video_indices, group_masks)
    assert interval == (11.5, 0, 14.5)
