"""Tests the memory budget and the disk cache of `ClipLoader`, and the thread pool helper."""

import errno
import gc
import os

import numpy as np
import pytest

from core_jax.batch import DUMMY_VIDEO_ID
from core_jax.data.clip_features import ClipLoader, parallel_map
from core_jax.data.preprocessing import Preprocessor, Standardizer
from core_jax.dataset import Split
from core_jax.mesh import Devices
from tests.helpers.minimal_trainer import CLIP_COUNT, FEATURE_WIDTH, make_minimal_trainer

FRAMES = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float16)
CLIPS = FRAMES.astype(np.float32).reshape(3, 2, 2, 5).mean(axis=2).astype(np.float16)


def make_streaming_loader(read_indices):
    """Returns a loader of `FRAMES` that appends each video that it reads to `read_indices`."""

    def read_frames(video_index):
        read_indices.append(video_index)
        return FRAMES[video_index]

    split = Split("train", list("abc"), np.ones(3), np.full(3, 4), [], [], np.zeros(0), read_frames)
    identity = Standardizer(np.zeros(5), np.ones(5))
    preprocessor = Preprocessor(2, True, (), identity, identity)
    return ClipLoader(split, preprocessor, Devices(1), resident_gb=0, use_disk_cache=True)


@pytest.mark.parametrize(
    ("is_disk_full", "expected_reads"), [(False, [2, 0, 1]), (True, [2, 0, 0, 1, 2])]
)
def test_disk_cache_reads_video_once_unless_disk_is_full(is_disk_full, expected_reads, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    if is_disk_full:
        monkeypatch.setattr(os, "pwrite", raise_disk_full)
    read_indices = []
    loader = make_streaming_loader(read_indices)
    np.testing.assert_array_equal(
        loader.read_clips([2, DUMMY_VIDEO_ID, 0]), [CLIPS[2], np.zeros_like(CLIPS[0]), CLIPS[0]]
    )
    np.testing.assert_array_equal(loader.read_clips([0, 1, 2]), CLIPS)
    assert read_indices == expected_reads


def test_memory_budget_covers_all_live_splits(tmp_path):
    split_gb = 2 * 4 * CLIP_COUNT * FEATURE_WIDTH / 2**30  # Four videos in float16.
    trainer = make_minimal_trainer(tmp_path, 16, resident_gb=2.5 * split_gb)
    second_examples = trainer.build_examples(trainer.train_split)
    third_examples = trainer.build_examples(trainer.train_split)
    assert trainer.train.clip_loader.is_resident
    assert second_examples.clip_loader.is_resident
    assert not third_examples.clip_loader.is_resident
    del second_examples
    gc.collect()
    assert trainer.build_examples(trainer.train_split).clip_loader.is_resident


@pytest.mark.parametrize("item_count", [0, 1, 20])
@pytest.mark.parametrize("prefetch_count", [None, 2])
def test_parallel_map_preserves_order(item_count, prefetch_count):
    items = range(item_count)
    assert list(parallel_map(str, items, prefetch_count)) == list(map(str, items))


def test_parallel_map_limits_prefetching():
    started_items = []
    results = parallel_map(started_items.append, range(100), prefetch_count=2)
    next(results)
    results.close()
    assert len(started_items) <= 3
