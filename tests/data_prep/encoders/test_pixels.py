"""Tests of the `pixels` encoder on frames with one colored square."""

import numpy as np
import pytest

from core_jax.kernels.normalization import normalize_l2
from data_prep.encoders.pixels import THUMBNAIL_RESIZE, compute_pixel_features

RED = (220, 30, 30)
BLUE = (30, 30, 220)


def encode_square(background, color, left):
    """Returns the unit vector of a frame with a square of 16 pixels at the column `left`."""
    frame = np.full((64, 64, 3), background, np.uint8)
    frame[24:40, left : left + 16] = color
    return normalize_l2(compute_pixel_features(THUMBNAIL_RESIZE(frame)[None]))[0]


@pytest.mark.parametrize("background", [0, 128, 255])
def test_pixel_features_distinguish_color_and_position(background):
    reference = encode_square(background, RED, left=8)
    assert reference @ reference == pytest.approx(1)
    assert reference @ encode_square(background, RED, left=10) > 0.9
    assert reference @ encode_square(background, BLUE, left=8) < 0.7
    assert reference @ encode_square(background, RED, left=40) < 0.7
    assert reference @ encode_square(background, background, left=0) < 0.7


@pytest.mark.parametrize("background", [0, 128, 255])
def test_pixel_features_of_empty_frame_are_nonzero(background):
    assert np.linalg.norm(encode_square(background, background, left=0)) == pytest.approx(1)
