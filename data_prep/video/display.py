"""Converts decoded frames to the RGB pixels that a player shows.

It applies the container's crop, the pixel aspect ratio, rotation, mirroring and HDR tone mapping.
"""

import functools
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from av.video.stream import VideoStream
from jaxtyping import UInt8

from data_prep.video.color import (
    HDR_TRANSFERS,
    SCALER_COLOR_MATRICES,
    ToneMapper,
    convert_color_matrix,
)

# FFmpeg downscales a frame only if it has more than this many times the requested pixel count.
_MIN_DOWNSCALE_FACTOR = 4
_ACCURATE_FLAGS = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT

RgbFrame = UInt8[np.ndarray, "height width 3"]


class DecoderScaling(NamedTuple):
    """A request that FFmpeg downscale large frames, which takes under half of Pillow's time.

    Attributes:
        compute_output_size: Maps the displayed `(height, width)` to the requested one.
        interpolation: The resampling filter.
    """

    compute_output_size: Callable[[int, int], tuple[int, int]]
    interpolation: Interpolation


class FrameRenderer:
    """Renders the frames of one stream, reusing FFmpeg's scalers and filters. Not thread-safe.

    Args:
        stream: The stream that the frames come from.
        scaling: How to downscale large frames, or None to keep the displayed size.

    Attributes:
        is_mirrored: Whether a rendered frame was mirrored.
        is_corrected: Whether a rendered frame was cropped, tone-mapped or given another matrix.
    """

    def __init__(self, stream: VideoStream, scaling: DecoderScaling | None) -> None:
        self.is_mirrored = False
        self.is_corrected = False
        self._scaling = scaling
        self._pixel_aspect = stream.sample_aspect_ratio or 1
        # MP4's clean aperture or Matroska's PixelCrop. The decoder applies only the codec's crop.
        crop = stream.cctx.coded_side_data.get("frame_cropping", bytes(16))
        self._margins = struct.unpack_from("<4I", crop)
        self._convert = functools.partial(VideoReformatter().reformat, threads=1)
        self._resize = functools.partial(VideoReformatter().reformat, threads=1)
        self._tone_mappers: dict[tuple[int, ...], ToneMapper] = {}
        self._last_rendered: tuple[av.VideoFrame, RgbFrame] | None = None

    def render_frame(self, frame: av.VideoFrame) -> RgbFrame:
        """Returns the displayed pixels of `frame`, which it may modify."""
        if self._last_rendered and self._last_rendered[0] is frame:
            return self._last_rendered[1].copy()
        pixels = self._render_new_frame(frame)
        self._last_rendered = frame, pixels
        return pixels

    def _render_new_frame(self, frame: av.VideoFrame) -> RgbFrame:
        """Crops, scales, converts and orients `frame`."""
        self._crop_frame(frame)
        a, b, c, d = _read_display_matrix(frame)
        self.is_mirrored |= a * d < b * c
        is_transposed = abs(b * c) > abs(a * d)
        size = frame.height, max(1, round(frame.width * self._pixel_aspect))
        interpolation = None
        if self._scaling:
            if is_transposed:
                width, height = self._scaling.compute_output_size(*reversed(size))
            else:
                height, width = self._scaling.compute_output_size(*size)
            if math.prod(size) > _MIN_DOWNSCALE_FACTOR * height * width:
                size = height, width
                interpolation = self._scaling.interpolation | _ACCURATE_FLAGS
        pixels = self._convert_to_rgb(frame, *size, interpolation).to_ndarray()
        if is_transposed:
            pixels = pixels.swapaxes(0, 1)
        horizontal_scale = c if is_transposed else a
        vertical_scale = b if is_transposed else d
        if horizontal_scale < 0:
            pixels = pixels[:, ::-1]
        if vertical_scale < 0:
            pixels = pixels[::-1]
        return np.ascontiguousarray(pixels, np.uint8)

    def _crop_frame(self, frame: av.VideoFrame) -> None:
        """Crops `frame` in place, unless the container's margins would leave no pixel."""
        top, bottom, left, right = self._margins
        if any(self._margins) and top + bottom < frame.height and left + right < frame.width:
            frame.crop_top, frame.crop_bottom, frame.crop_left, frame.crop_right = self._margins
            frame.apply_cropping(unaligned=True)
            self.is_corrected = True

    def _convert_to_rgb(
        self, frame: av.VideoFrame, height: int, width: int, interpolation: Interpolation | None
    ) -> av.VideoFrame:
        """Returns `frame` as 8-bit SDR RGB. `interpolation` is None unless it is downscaled."""
        if frame.colorspace not in SCALER_COLOR_MATRICES:
            frame = convert_color_matrix(frame)
            self.is_corrected = True
        if frame.color_trc in HDR_TRANSFERS:
            self.is_corrected = True
            flags = interpolation or Interpolation.BILINEAR | _ACCURATE_FLAGS
            # FFmpeg's direct conversion to rgb48le overflows with full chroma interpolation, and
            # `haldclut` permutes the channels of planar input.
            planar = self._resize(frame, width, height, "gbrp16le", interpolation=flags)
            signal = planar.reformat(format="rgb48le", threads=1)
            key = height, width, signal.color_trc, signal.color_primaries
            if key not in self._tone_mappers:
                self._tone_mappers = {key: ToneMapper(signal)}
            return self._convert(self._tone_mappers[key].map_frame(signal), format="rgb24")
        if interpolation is None:
            return self._convert(frame, width, height, "rgb24")
        # Colors are converted first, as in a tower's training. Planar RGB scales faster than
        # packed RGB, but FFmpeg omits its last columns unless the width is a multiple of 16.
        is_planar = frame.format.name in ("yuv420p", "yuvj420p") and frame.width % 16 == 0
        rgb = self._convert(frame, format="gbrp" if is_planar else "rgb24")
        return self._resize(rgb, width, height, interpolation=interpolation)


def _read_display_matrix(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """Returns `(a, b, c, d)` such that the point (x, y) is displayed at (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return 1, 0, 0, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return a, b, c, d
