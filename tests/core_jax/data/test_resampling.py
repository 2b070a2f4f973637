"""Compares the resampling of feature rows with a slow reference."""

import numpy as np
import pytest

from core_jax.data.resampling import resample_frames


@pytest.mark.parametrize(
    ("frame_count", "clip_count"), [(1, 4), (3, 8), (7, 3), (8, 4), (5, 5), (130, 50)]
)
def test_resample_frames_equals_mean_of_repeated_frames(frame_count, clip_count):
    frames = np.random.default_rng(0).normal(size=(frame_count, 3))
    expected = frames.repeat(clip_count, axis=0).reshape(clip_count, frame_count, 3).mean(axis=1)
    np.testing.assert_allclose(resample_frames(frames, clip_count), expected, atol=1e-6)
