"""Renders a video as one image of numbered frames, and converts frame numbers back to seconds.

A video of T seconds is divided into n equal intervals. Frame i, counted from 1, is taken from the
middle of the interval from (i - 1) T / n to i T / n, and represents that whole interval.
"""

import io
import math
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from core_jax.errors import UserError
from core_jax.schema import WindowSeconds
from data_prep.video.decoding import read_video_frames
from data_prep.video.display import RgbFrame

TILE_SIZE_PIXELS = 384  # The length of a frame's longer side.
TILE_GAP_PIXELS = 4
MAX_FRAMES = 64


def validate_frame_count(frame_count: int) -> None:
    """Raises `UserError` unless `frame_count` is from 2 to `MAX_FRAMES`."""
    if not 2 <= frame_count <= MAX_FRAMES:
        raise UserError(f"--frames must be from 2 to {MAX_FRAMES}, but is {frame_count}")


def render_frame_grid(
    path: Path, duration_seconds: float, frame_count: int, start_seconds: float = 0.0
) -> bytes:
    """Returns a JPEG image of evenly spaced frames, numbered from 1 in row-major order.

    Args:
        path: The video file.
        duration_seconds: The duration of the part of the video to show.
        frame_count: The number of frames. The grid has ceil(sqrt(`frame_count`)) columns.
        start_seconds: The time at which that part starts.

    Raises:
        UserError: If the video cannot be decoded.
    """
    times = [
        start_seconds + (index + 0.5) * duration_seconds / frame_count
        for index in range(frame_count)
    ]
    frames = read_video_frames(path, times)
    tiles = [_render_tile(frame, number) for number, frame in enumerate(frames, 1)]
    cell_width = max(tile.width for tile in tiles) + TILE_GAP_PIXELS
    cell_height = max(tile.height for tile in tiles) + TILE_GAP_PIXELS
    column_count = math.ceil(math.sqrt(frame_count))
    row_count = math.ceil(frame_count / column_count)
    grid = Image.new("RGB", (column_count * cell_width, row_count * cell_height), "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        grid.paste(tile, (column * cell_width, row * cell_height))
    return _encode_jpeg(grid)


def make_blank_jpeg(jpeg: bytes) -> bytes:
    """Returns a white JPEG image with the same dimensions as `jpeg`."""
    return _encode_jpeg(Image.new("RGB", Image.open(io.BytesIO(jpeg)).size, "white"))


def convert_frame_range_to_seconds(
    first_frame: int, last_frame: int, duration_seconds: float, frame_count: int
) -> WindowSeconds:
    """Returns the (start, end) in seconds that a range of frames represents.

    Args:
        first_frame: The number of the first frame, counted from 1.
        last_frame: The number of the last frame, inclusive.
        duration_seconds: The duration that the grid covers.
        frame_count: The number of frames in the grid.
    """
    start_seconds = (first_frame - 1) * duration_seconds / frame_count
    end_seconds = last_frame * duration_seconds / frame_count
    return round(start_seconds, 3), round(end_seconds, 3)


def _encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def _render_tile(frame: RgbFrame, number: int) -> Image.Image:
    """Returns `frame` resized, with `number` in white on black in its top left corner."""
    tile = ImageOps.contain(Image.fromarray(frame), (TILE_SIZE_PIXELS, TILE_SIZE_PIXELS))
    canvas = ImageDraw.Draw(tile)
    font = ImageFont.load_default(TILE_SIZE_PIXELS // 10)
    _, _, right, bottom = canvas.textbbox((0, 0), str(number), font)
    canvas.rectangle((0, 0, right + 2 * TILE_GAP_PIXELS, bottom + 2 * TILE_GAP_PIXELS), "black")
    canvas.text((TILE_GAP_PIXELS, 0), str(number), "white", font)
    return tile
