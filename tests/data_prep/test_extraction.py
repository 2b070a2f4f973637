"""Tests the sampling of feature rows, and the cache under concurrency, corruption and upgrades."""

import errno
import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from filelock import FileLock

from core_jax.errors import UserError
from data_prep import extraction
from data_prep.encoders import video
from data_prep.encoders.image_towers import ClipImageTower
from data_prep.extraction import extract
from data_prep.features import cache
from tests.helpers.tiny_media import corrupt_video_packet, save_contrastive_model, write_video

VIDEO_FPS = 10
BRIGHTNESS_PER_SECOND = 20


def write_fade(path, duration, **options):
    """Writes a video of `duration` seconds whose brightness is proportional to the time."""

    def render_frame(time):
        return np.full((16, 16, 3), round(BRIGHTNESS_PER_SECOND * time), np.uint8)

    times = np.arange(round(duration * VIDEO_FPS)) / VIDEO_FPS
    return write_video(path, times, VIDEO_FPS, render_frame, **options)


def write_fades(directory, durations):
    return [write_fade(directory / f"{duration}.mp4", duration) for duration in durations]


def extract_results(tmp_path, paths, encoder="pixels", fps=None):
    """Returns the result for each of `paths`, using a cache under `tmp_path`."""
    return [result for _, result in extract(paths, str(encoder), fps, cache=tmp_path / "cache")]


@pytest.fixture
def encoded_names(monkeypatch):
    """The names of the files that reached an encoder."""
    names = []
    encode_video = video.FrameEncoder.encode_video

    def record_and_encode(self, reader, times):
        names.append(reader.path.name)
        return encode_video(self, reader, times)

    monkeypatch.setattr(video.FrameEncoder, "encode_video", record_and_encode)
    return names


@pytest.mark.parametrize(
    ("duration", "fps", "row_count"), [(10, None, 20), (7.3, 0.5, 4), (0.1, 1, 1)]
)
def test_extract_samples_the_centers_of_equal_intervals(tmp_path, duration, fps, row_count):
    (result,) = extract_results(tmp_path, [write_fade(tmp_path / "a.mp4", duration)], fps=fps)
    assert (result.duration, result.fps) == (pytest.approx(duration), fps or 2)
    np.testing.assert_allclose(np.linalg.norm(result.features, axis=1), 1, atol=1e-6)
    brightness = 255 * (result.features[:, -2] / result.features[:, -1] + 0.5)
    expected_times = (np.arange(row_count) + 0.5) * duration / row_count
    np.testing.assert_allclose(brightness / BRIGHTNESS_PER_SECOND, expected_times, atol=0.25)


def test_extract_continues_after_invalid_files(tmp_path, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_FEATURE_ROWS", 5)
    (tmp_path / "text.mp4").write_text("no video")
    too_long_path, valid_path = write_fades(tmp_path, [3, 2])
    invalid_paths = [tmp_path / "text.mp4", tmp_path / "missing.mp4", too_long_path]
    *errors, result = extract_results(tmp_path, [*invalid_paths, valid_path])
    for path, error in zip(invalid_paths, errors, strict=True):
        assert isinstance(error, UserError)
        assert str(path) in str(error)
    assert len(result.features) == 4


@pytest.mark.parametrize("fps", [0, -1, np.nan, np.inf])
def test_extract_rejects_an_invalid_fps(tmp_path, fps):
    with pytest.raises(UserError, match="fps must be"):
        extract_results(tmp_path, [], fps=fps)


@pytest.mark.parametrize("min_file_age", [0, 10**12])
def test_cache_is_keyed_by_content_and_settings(tmp_path, encoded_names, monkeypatch, min_file_age):
    monkeypatch.setattr(cache, "MIN_FILE_AGE_NANOSECONDS", min_file_age)
    path = write_fade(tmp_path / "a.mp4", 2)
    copy_path = shutil.copy(path, tmp_path / "copy.mp4")
    first, repeated = extract_results(tmp_path, [path, path])
    (copied,) = extract_results(tmp_path, [copy_path])
    assert encoded_names == ["a.mp4"]
    np.testing.assert_array_equal([repeated.features, copied.features], [first.features] * 2)
    assert len(extract_results(tmp_path, [path], fps=3)[0].features) == 6
    write_fade(path, 3)
    assert extract_results(tmp_path, [path])[0].duration == pytest.approx(3)


def test_cache_entry_keeps_its_stored_keys(tmp_path):
    extract_results(tmp_path, write_fades(tmp_path, [1]))
    (entry_path,) = tmp_path.rglob("*.npz")
    with np.load(entry_path) as arrays:
        assert list(arrays) == ["features", "duration", "damage"]


def test_cache_recomputes_a_truncated_entry(tmp_path):
    paths = write_fades(tmp_path, [2])
    (expected,) = extract_results(tmp_path, paths)
    (entry_path,) = tmp_path.rglob("*.npz")
    for byte_count in 500, 0:
        os.truncate(entry_path, byte_count)
        (result,) = extract_results(tmp_path, paths)
        np.testing.assert_array_equal(result.features, expected.features)


def test_tower_is_traced_once_and_loaded_only_on_a_cache_miss(tmp_path, monkeypatch):
    trace_count = 0
    embed_patches = ClipImageTower.embed_patches

    def count_trace(*args, **kwargs):
        nonlocal trace_count
        trace_count += 1
        return embed_patches(*args, **kwargs)

    monkeypatch.setattr(ClipImageTower, "embed_patches", count_trace)
    paths = write_fades(tmp_path, [1, 4, 9])
    model_directory = tmp_path / "clip"
    save_contrastive_model(model_directory, "clip")
    results = extract_results(tmp_path, paths, model_directory)
    assert trace_count == 1

    with monkeypatch.context() as patch:
        patch.delattr(video, "read_tower_params")
        cached_results = extract_results(tmp_path, paths, model_directory)
    np.testing.assert_array_equal(cached_results[2].features, results[2].features)

    save_contrastive_model(model_directory, "clip", seed=1)  # Other weights under the same name.
    (new_result,) = extract_results(tmp_path, paths[:1], model_directory)
    assert not np.allclose(new_result.features, results[0].features)


def test_concurrent_extractions_encode_each_video_once(tmp_path, encoded_names):
    paths = write_fades(tmp_path, range(1, 5))

    def count_rows(_):
        return [len(result.features) for result in extract_results(tmp_path, paths)]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count_rows, range(3))) == [[2, 4, 6, 8]] * 3
    assert sorted(encoded_names) == [path.name for path in paths]


def test_cache_recovers_from_a_process_killed_while_writing(tmp_path):
    path = write_fade(tmp_path / "a.mp4", 2)
    code = f"""
import os, numpy
from data_prep.extraction import extract

def write_header_and_exit(file, **arrays):
    file.write(b"PK")
    file.flush()
    os._exit(9)

numpy.savez = write_header_and_exit
list(extract([{str(path)!r}], "pixels", cache={str(tmp_path / "cache")!r}))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert not list(tmp_path.rglob("*.npz"))
    assert len(extract_results(tmp_path, [path])[0].features) == 4
    assert not list(tmp_path.rglob("*.partial"))


def test_extract_reports_damage_from_a_cached_entry(tmp_path, encoded_names, caplog):
    path = corrupt_video_packet(write_fade(tmp_path / "a.mp4", 4), 24)
    for _ in range(2):
        caplog.clear()
        result, _ = extract_results(tmp_path, [path, path])
        assert (result.duration, result.damage) == (pytest.approx(4), "damaged near 2 s")
        assert caplog.text.count(f"{path} is damaged near 2 s") == 1
    assert encoded_names == ["a.mp4"]


def test_cache_reuses_version_1_entries_only_for_unaffected_videos(tmp_path):
    def set_rotation(stream):
        stream.set_display_rotation(90)

    def set_mirroring(stream):
        stream.set_display_rotation(0, hflip=True)

    concatenated_path = write_fade(tmp_path / "concatenated.ts", 4)
    concatenated_path.write_bytes(concatenated_path.read_bytes() * 2)
    paths = [
        write_fade(tmp_path / "plain.mp4", 4),
        write_fade(tmp_path / "with_audio.mkv", 4, audio_interval=(0, 4.05)),
        write_fade(tmp_path / "rotated.mp4", 4, configure_stream=set_rotation),
        write_fade(tmp_path / "mirrored.mp4", 4, configure_stream=set_mirroring),
        write_fade(tmp_path / "long_audio.mp4", 4, audio_interval=(0, 5)),
        corrupt_video_packet(write_fade(tmp_path / "damaged.mkv", 4), 24),
        concatenated_path,
    ]
    stored_features = np.full((8, 196), 1 / 14, np.float32)
    for path in paths:
        key = hashlib.sha256(path.read_bytes()).hexdigest(), 1, "pixels", "bfloat16", 2.0
        key_hash = hashlib.sha256(repr(key).encode()).hexdigest()
        entry_path = tmp_path / "cache" / key_hash[:2] / key_hash[2:]
        entry_path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(entry_path, features=stored_features, duration=4.0)
    reused_names = [
        path.stem
        for path, result in zip(paths, extract_results(tmp_path, paths), strict=True)
        if np.array_equal(result.features, stored_features)
    ]
    assert reused_names == ["plain", "with_audio", "rotated"]


@pytest.mark.parametrize("failure", ["disk_full", "read_only", "not_a_directory"])
def test_unwritable_cache_logs_one_warning(tmp_path, monkeypatch, caplog, failure):
    def raise_os_error(*args, **kwargs):
        error_code = errno.ENOSPC if failure == "disk_full" else errno.EROFS
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(cache, "MIN_FILE_AGE_NANOSECONDS", 0)
    if failure == "disk_full":
        monkeypatch.setattr(np, "savez", raise_os_error)
    elif failure == "read_only":
        monkeypatch.setattr(FileLock, "acquire", raise_os_error)
    else:
        (tmp_path / "cache").touch()
    results = extract_results(tmp_path, write_fades(tmp_path, [1, 2]))
    assert [len(result.features) for result in results] == [2, 4]
    assert caplog.text.count(f"{tmp_path / 'cache'} cannot be written to") == 1
    assert not list(tmp_path.rglob("*.partial"))


def test_cache_ignores_empty_digest_files(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MIN_FILE_AGE_NANOSECONDS", 0)
    paths = write_fades(tmp_path, [1, 2])
    extract_results(tmp_path, paths)
    for digest_path in tmp_path.rglob("*.sha256"):
        os.truncate(digest_path, 0)
    assert [len(result.features) for result in extract_results(tmp_path, paths)] == [2, 4]
