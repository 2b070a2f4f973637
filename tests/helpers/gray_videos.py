"""Tiny videos whose content and time can be identified from a single pixel."""

import av
import numpy as np


def write_gray_video(path, gray_levels):
    """Writes a 64 x 48 video that shows each of `gray_levels` for one second. Returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=1)
        stream.cctx.width = 64
        stream.cctx.height = 48
        for gray_level in gray_levels:
            pixels = np.full((48, 64, 3), gray_level, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path
