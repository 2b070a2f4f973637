"""Resizes and crops frames to a tower's input size, with Pillow as the PyTorch originals do."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from av.video.reformatter import Interpolation
from jaxtyping import UInt8
from PIL import Image

from data_prep.video.decoding import VideoReader
from data_prep.video.display import DecoderScaling, RgbFrame

C3D_CLIP_FRAME_COUNT = 16
# Every video is sampled at this rate, so that motion does not depend on a file's frame rate.
C3D_CLIP_FPS = 25
C3D_RESIZED_SHAPE = (128, 171)  # Height and width in pixels, before the crop.
C3D_CROP_SIZE = 112
FFMPEG_INTERPOLATION_BY_RESAMPLING: dict[int, Interpolation] = {
    Image.Resampling.BILINEAR: Interpolation.BILINEAR,
    Image.Resampling.BICUBIC: Interpolation.BICUBIC,
}


class ResizeTransform(NamedTuple):
    """Resizes frames.

    Attributes:
        target_size: The output (height, width) in pixels, or the length of the shorter side, in
            which case the aspect ratio is preserved.
        resample: The filter, a value of `PIL.Image.Resampling`.
        allow_decoder_scaling: Whether FFmpeg may resize while it decodes. That is faster, but its
            pixels differ slightly from Pillow's.
    """

    target_size: tuple[int, int] | int
    resample: int
    allow_decoder_scaling: bool = False

    def __call__(self, frame: RgbFrame) -> RgbFrame:
        """Returns `frame` resized with Pillow."""
        height, width = self.compute_output_size(*frame.shape[:2])
        if (height, width) == frame.shape[:2]:
            return frame
        return np.asarray(Image.fromarray(frame).resize((width, height), self.resample))

    def compute_output_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the output (height, width) for a frame of `height` by `width` pixels."""
        if isinstance(self.target_size, tuple):
            return self.target_size
        shorter_side = min(height, width)
        return height * self.target_size // shorter_side, width * self.target_size // shorter_side

    def read_resized_frames(self, video: VideoReader, times: Sequence[float]) -> Iterator[RgbFrame]:
        """Returns the resized frames of `video` at `times`, which are in ascending seconds."""
        scaling = None
        if self.allow_decoder_scaling and self.resample in FFMPEG_INTERPOLATION_BY_RESAMPLING:
            interpolation = FFMPEG_INTERPOLATION_BY_RESAMPLING[self.resample]
            scaling = DecoderScaling(self.compute_output_size, interpolation)
        return (self(frame) for frame in video.read_frames(times, scaling))


def crop_center(frame: RgbFrame, crop_size: int, round_to_even: bool = False) -> RgbFrame:
    """Returns the central square of `frame`.

    Args:
        frame: The frame, whose sides are at least `crop_size`.
        crop_size: The side of the square, in pixels.
        round_to_even: Whether a half-pixel offset is rounded to even, as in torchvision, instead of
            down, as in transformers.
    """
    round_offset = round if round_to_even else int
    top = round_offset((frame.shape[0] - crop_size) / 2)
    left = round_offset((frame.shape[1] - crop_size) / 2)
    return frame[top : top + crop_size, left : left + crop_size]


def read_c3d_clips(
    video: VideoReader, times: Sequence[float], allow_decoder_scaling: bool = False
) -> Iterator[UInt8[np.ndarray, "16 112 112 3"]]:
    """Yields C3D's input, a clip of 16 frames, for each time. A frame is decoded only once.

    Args:
        video: The video to read.
        times: The centers of the clips, in ascending seconds. No clip starts before the video.
        allow_decoder_scaling: See `ResizeTransform`.
    """
    start_indices = [
        max(0, round(time * C3D_CLIP_FPS) - C3D_CLIP_FRAME_COUNT // 2) for time in times
    ]
    frame_indices = np.unique(np.add.outer(start_indices, np.arange(C3D_CLIP_FRAME_COUNT)))
    resize = ResizeTransform(C3D_RESIZED_SHAPE, Image.Resampling.BILINEAR, allow_decoder_scaling)
    frames = resize.read_resized_frames(video, (frame_indices / C3D_CLIP_FPS).tolist())
    indexed_frames = zip(frame_indices.tolist(), frames)

    clip: deque[RgbFrame] = deque(maxlen=C3D_CLIP_FRAME_COUNT)
    last_index = -1
    for start_index in start_indices:
        while last_index < start_index + C3D_CLIP_FRAME_COUNT - 1:
            last_index, frame = next(indexed_frames)
            clip.append(crop_center(frame, C3D_CROP_SIZE))
        yield np.stack(clip)
