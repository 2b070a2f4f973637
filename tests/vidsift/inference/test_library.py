"""Tests the library's cached index. Searching is tested in `tests/integration`."""

import hashlib
from types import SimpleNamespace

import numpy as np

from core_jax.schema import StreamMetadata
from data_prep.features.cache import FeatureCache
from vidsift.inference.library import Library
from vidsift.inference.video_encoding import VideoFeatureLoader


def test_library_cache_key_does_not_depend_on_python_names(tmp_path):
    video_directory = tmp_path / "features"
    video_directory.mkdir()
    np.save(video_directory / "v.npy", np.ones((4, 8)))
    cache_directory = tmp_path / "cache"
    streams = (StreamMetadata("video", 8, fps=1.0),)
    feature_loader = VideoFeatureLoader(streams, None, cache_directory)
    Library(SimpleNamespace(retriever=None), feature_loader, video_directory).update()

    file_digest = FeatureCache(cache_directory).get_file_digest(video_directory / "v.npy")
    stream = "Stream(name='video', width=8, encoder=None, fps=1.0, weights=None, unit_length=True)"
    expected_key = f"(1, {file_digest!r}, ({stream},), None, ())"
    [entry_path] = cache_directory.rglob("*.safetensors")
    entry_name = entry_path.parent.name + entry_path.stem
    assert entry_name == hashlib.sha256(expected_key.encode()).hexdigest()
