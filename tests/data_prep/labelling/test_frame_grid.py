"""Tests of the image of numbered frames."""

import io

import pytest
from PIL import Image

from data_prep.labelling.frame_grid import render_frame_grid
from tests.helpers.gray_videos import write_gray_video


def test_render_frame_grid_shows_numbered_frames_in_row_major_order(tmp_path):
    path = write_gray_video(tmp_path / "ramp.mp4", range(0, 240, 20))
    image = Image.open(io.BytesIO(render_frame_grid(path, 12.0, 4))).convert("L")
    centers = [(image.width * x // 4, image.height * y // 4) for y in (1, 3) for x in (1, 3)]
    expected_levels = [20, 80, 140, 200]  # At 1.5, 4.5, 7.5 and 10.5 seconds.
    assert [image.getpixel(center) for center in centers] == pytest.approx(expected_levels, abs=5)
    assert image.crop((0, 0, 30, 40)).getextrema()[1] > 200  # A white number on a dark frame.
