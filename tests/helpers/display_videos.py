"""Writes videos of colored stripes with extra tracks, a container crop or HDR. Needs `ffmpeg`."""

import shutil
import struct

import numpy as np
import pytest

from tests.helpers.tiny_media import run_ffmpeg, write_video

STRIPE_COLORS = np.array([[40, 40, 40], [170, 60, 50], [60, 150, 80], [50, 70, 160]], np.uint8)
STRIPES = np.broadcast_to(STRIPE_COLORS.repeat(16, axis=0), (32, 64, 3)).copy()
HDR_TRANSFERS = {"hlg": "arib-std-b67", "pq": "smpte2084"}

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="apt-get install ffmpeg")


def write_still_video(path, pixels=STRIPES, **options):
    """Writes one second of `pixels` to `path`, with the `options` of `write_video`."""
    return write_video(path, np.arange(5) / 5, 5, lambda _: pixels, **options)


def write_cropped_mov(path, width, height, horizontal_offset=0):
    """Writes the stripes to `path`, with a clean aperture of `width` by `height` pixels."""
    content = bytearray(write_still_video(path).read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", width, 1, height, 1, horizontal_offset, 1, 0, 1)
    # The sample description follows the media data, so growing it moves no sample.
    moov_index = content.rindex(b"moov")
    for name in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":
        start = content.index(name, moov_index) - 4
        (size,) = struct.unpack_from(">I", content, start)
        struct.pack_into(">I", content, start, size + len(box))
    content[start + size : start + size] = box
    path.write_bytes(content)
    return path


def write_display_videos(directory):
    """Returns the paths, by name, of a "plain" video and its variants, written to `directory`."""
    plain = write_still_video(directory / "plain.mp4")
    thumbnail = write_still_video(directory / "thumbnail.mp4", np.zeros((16, 16, 3), np.uint8))
    poster = write_video(directory / "poster.mp4", [0], 1, lambda _: STRIPES.repeat(2, axis=0))

    def prepend_track(track_path, output_name, *options):
        inputs = "-i", track_path, "-i", plain, "-map", 0, "-map", 1
        return run_ffmpeg(*inputs, "-c", "copy", *options, directory / output_name)

    default_track_options = "-disposition:0", 0, "-disposition:1", "default"
    return {
        "plain": plain,
        "default_track": prepend_track(thumbnail, "default.mkv", *default_track_options),
        "largest_track": prepend_track(thumbnail, "largest.ts"),
        "poster": prepend_track(poster, "with_poster.mp4"),
        "crop": write_cropped_mov(directory / "crop.mov", 32, 20, horizontal_offset=-16),
        **{name: _convert_to_hdr(plain, directory / f"{name}.mov", name) for name in HDR_TRANSFERS},
    }


def _convert_to_hdr(source_path, output_path, transfer):
    """Converts with zimg, an independent implementation, mapping SDR's white to 203 nits."""
    conversion = (
        "format=gbrp,zscale=tin=bt709:pin=bt709:npl=203:agamma=0:r=tv"
        f":t={HDR_TRANSFERS[transfer]}:p=bt2020:m=bt2020nc,format=yuv420p10le"
    )
    return run_ffmpeg("-i", source_path, "-vf", conversion, "-crf", 1, output_path)
