"""Tests that resizing in the decoder approximates resizing with Pillow."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from data_prep.encoders.image_preprocessing import ResizeTransform
from data_prep.video.decoding import VideoReader, read_video_frames
from tests.helpers.tiny_media import write_scrolling_video, write_video


@pytest.fixture(scope="module")
def source_frame(tmp_path_factory):
    path = write_scrolling_video(tmp_path_factory.mktemp("video") / "a.mp4")
    return next(read_video_frames(path, [0]))


@pytest.mark.parametrize(
    ("target_size", "rotation", "width", "pixel_aspect", "expected_shape", "tolerance"),
    [
        # At this width, FFmpeg's fastest path would drop two columns.
        ((24, 20), 0, 130, 1, (24, 20), 2),
        ((24, 20), 90, 128, 1, (24, 20), 2),
        # With non-square pixels, the frame for Pillow is resized twice, which blurs it.
        (24, 90, 128, Fraction(4, 3), (45, 24), 10),
    ],
)
def test_decoder_scaling_approximates_pillow(
    target_size, rotation, width, pixel_aspect, expected_shape, tolerance, source_frame, tmp_path
):
    def configure_stream(stream):
        stream.set_display_rotation(rotation, hflip=True)
        stream.cctx.sample_aspect_ratio = Fraction(pixel_aspect)

    frame = source_frame[:, :width]
    path = write_video(
        tmp_path / "a.mp4", [0], 25, lambda _: frame, configure_stream=configure_stream
    )
    video = VideoReader(path)
    resize = ResizeTransform(target_size, Image.BICUBIC)
    [pillow_frame] = resize.read_resized_frames(video, [0])
    [decoder_frame] = resize._replace(allow_decoder_scaling=True).read_resized_frames(video, [0])
    assert decoder_frame.shape == pillow_frame.shape == (*expected_shape, 3)
    column_errors = np.abs(decoder_frame - pillow_frame.astype(int)).mean(axis=(0, 2))
    assert 0 < column_errors.max() < tolerance
