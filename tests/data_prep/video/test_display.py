"""Tests track selection, cropping, color tags and HDR against the known pixels of each file."""

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation

from data_prep.cutting import save_clip
from data_prep.extraction import Extractor
from data_prep.features.cache import FeatureCache, FeatureCacheEntry
from data_prep.video.decoding import VideoReader, read_video_frames
from data_prep.video.display import DecoderScaling
from tests.helpers.display_videos import (
    HDR_TRANSFERS,
    STRIPE_COLORS,
    STRIPES,
    needs_ffmpeg,
    write_cropped_mov,
    write_display_videos,
    write_still_video,
)
from tests.helpers.tiny_media import run_ffmpeg

pytestmark = needs_ffmpeg


def read_first_frame(path):
    return next(read_video_frames(path, [0]))


def sample_stripes(frame):
    """Returns the pixel at the center of each of the four stripes."""
    height, width, _ = frame.shape
    return frame[height // 2, width // 8 :: width // 4][:4]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_display_videos(tmp_path_factory.mktemp("display"))


@pytest.mark.parametrize("name", ["default_track", "largest_track", "poster"])
def test_decoding_selects_the_main_track(videos, name):
    np.testing.assert_array_equal(read_first_frame(videos[name]), read_first_frame(videos["plain"]))


def test_decoding_applies_the_container_crop_once(videos):
    expected = read_first_frame(videos["plain"])[6:26, :32]
    times = [0, 0.1, 0.5]  # The first two times show the same stored frame.
    frames = list(read_video_frames(videos["crop"], times))
    np.testing.assert_allclose(frames, [expected] * 3, atol=3)


def test_decoding_ignores_a_crop_larger_than_the_frame(tmp_path):
    assert read_first_frame(write_cropped_mov(tmp_path / "a.mov", 640, 360)).shape == (32, 64, 3)


@pytest.mark.parametrize("matrix", [3, 10, 12, 14])
def test_decoding_treats_an_unimplemented_matrix_as_untagged(videos, tmp_path, matrix):
    tag_options = "-bsf:v", f"h264_metadata=matrix_coefficients={matrix}"
    path = run_ffmpeg("-i", videos["plain"], "-c", "copy", *tag_options, tmp_path / "a.mp4")
    np.testing.assert_array_equal(read_first_frame(path), read_first_frame(videos["plain"]))


@pytest.mark.parametrize("size", ["64:32", "65:33"])
def test_decoding_converts_ycgco(videos, tmp_path, size):
    conversion = f"scale={size},format=gbrp,zscale=m=ycgco:r=tv,format=yuv444p"
    path = run_ffmpeg("-i", videos["plain"], "-vf", conversion, "-crf", 1, tmp_path / "a.mp4")
    frame = read_first_frame(path)
    assert f"{frame.shape[1]}:{frame.shape[0]}" == size
    np.testing.assert_allclose(sample_stripes(frame), STRIPE_COLORS, atol=6)


@pytest.mark.parametrize("transfer", HDR_TRANSFERS)
def test_hdr_matches_its_sdr_source_in_frames_and_clips(videos, tmp_path, transfer):
    reader = VideoReader(videos[transfer])
    scaling = DecoderScaling(lambda *_: (5, 33), Interpolation.BICUBIC)
    clip_path = save_clip(reader, 0, 1, tmp_path / "clip.mp4")
    frames = (
        *reader.read_frames([0, 0.1, 0.5]),
        *reader.read_frames([0], scaling),
        read_first_frame(clip_path),
    )
    colors = [sample_stripes(frame) for frame in frames]
    np.testing.assert_allclose(colors, [STRIPE_COLORS] * 5, atol=12)
    with av.open(str(clip_path)) as container:
        codec = container.streams.video[0].cctx
        assert (codec.color_trc, codec.color_primaries) == (ColorTrc.BT709, ColorPrimaries.BT709)


def test_hdr_highlights_are_compressed_without_clipping(tmp_path):
    def tag_as_pq(stream):
        stream.cctx.color_trc = ColorTrc.SMPTE2084

    signal = np.array([130, 148, 166, 192], np.uint8)  # 100, 203, 400 and 1,000 nits.
    pixels = np.broadcast_to(signal.repeat(16)[:, None], STRIPES.shape).copy()
    frame = read_first_frame(
        write_still_video(tmp_path / "a.mp4", pixels, configure_stream=tag_as_pq)
    )
    levels = sample_stripes(frame)[:, 0].astype(int)
    assert levels[0] == pytest.approx(255 * (100 / 203) ** (1 / 2.4), abs=6)
    assert np.diff(levels).min() > 5
    assert levels[-1] > 252


def test_cache_reuses_version_2_entries_only_for_unaffected_videos(videos, tmp_path):
    parts = [
        run_ffmpeg("-i", videos[name], "-c", "copy", tmp_path / f"{name}.ts")
        for name in ("plain", "pq")
    ]
    concatenated_path = tmp_path / "concatenated.ts"
    concatenated_path.write_bytes(b"".join(part.read_bytes() for part in parts))
    cache = FeatureCache(tmp_path / "cache")
    extractor = Extractor("pixels", cache=cache.directory)
    stored_features = np.ones((2, 196), np.float32)
    reused_names = []
    for name, path in {**videos, "concatenated": concatenated_path}.items():
        key = cache.get_file_digest(path), 2, "pixels", "bfloat16", 2.0
        entry = FeatureCacheEntry(stored_features, VideoReader(path).duration_seconds)
        cache.get_or_compute_entry(key, lambda entry=entry: entry)
        if np.array_equal(extractor(path).features, stored_features):
            reused_names.append(name)
    assert reused_names == ["plain"]


def test_save_clip_selects_the_default_audio_track(videos, tmp_path):
    inputs = "-f", "lavfi", "-i", "anullsrc=d=1", "-f", "lavfi", "-i", "sine=d=1"
    tracks = "-map", 0, "-map", 1, "-map", 2, "-disposition:a:0", 0, "-disposition:a:1", "default"
    path = run_ffmpeg("-i", videos["plain"], *inputs, *tracks, tmp_path / "a.mp4")
    with av.open(str(save_clip(path, 0, 1, tmp_path / "clip.mp4"))) as clip:
        assert max(np.abs(frame.to_ndarray()).max() for frame in clip.decode(audio=0)) > 0.05
