"""Tests the assignment of labels and videos to steps and shards."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core_jax.data.sampler import (
    PADDING_LABEL_ID,
    PaddingBuckets,
    build_batch_indices,
    shuffle_in_video_groups,
)


@settings(derandomize=True, deadline=None)
@given(
    video_indices=st.lists(st.integers(-1, 12), min_size=1, max_size=80).map(np.array),
    batch_size=st.integers(1, 20),
    shard_count=st.integers(1, 5),
    group_size=st.integers(1, 6),
)
def test_batch_indices_hold_each_label_once_with_its_video(
    video_indices, batch_size, shard_count, group_size
):
    order = shuffle_in_video_groups(video_indices, group_size, np.random.default_rng(0))
    assert sorted(order) == list(range(len(video_indices)))
    batch_indices = build_batch_indices(order, video_indices, batch_size, shard_count)
    for step, (label_ids, video_slots, video_ids) in enumerate(zip(*batch_indices)):
        valid_mask = label_ids != PADDING_LABEL_ID
        assert sorted(label_ids[valid_mask]) == sorted(order[step * batch_size :][:batch_size])
        label_videos = np.take_along_axis(video_ids, video_slots, axis=1)
        assert (label_videos[valid_mask] == video_indices[label_ids[valid_mask]]).all()


def test_shuffle_in_video_groups_balances_video_counts():
    rng = np.random.default_rng(0)
    video_indices = np.repeat(np.arange(3000), rng.integers(1, 5, 3000))
    order = shuffle_in_video_groups(video_indices, 4, rng)
    max_video_count = build_batch_indices(order, video_indices, 256, 1).video_ids.shape[-1]
    mean_video_count = 256 * 3000 / len(video_indices)
    assert max_video_count <= 1.06 * mean_video_count


@pytest.mark.parametrize(
    ("is_cpu", "step_count", "expected_counts"),
    [(True, 100, [124] * 4), (False, 10_000, [124] * 4), (True, 10_000, [112, 112, 112, 90])],
)
def test_padding_buckets_reuse_count_if_cheaper_than_compiling(is_cpu, step_count, expected_counts):
    buckets = PaddingBuckets(is_cpu)
    counts = [buckets.select_video_count(count, step_count, True) for count in (110, 111, 109)]
    counts.append(buckets.select_video_count(90, step_count, has_later_stages=False))
    assert counts == expected_counts


def test_padding_buckets_add_no_headroom_to_last_stage():
    assert PaddingBuckets(is_cpu=True).select_video_count(90, 100, has_later_stages=False) == 90


def test_fill_padding_with_repeats_cycles_through_valid_rows():
    batch_indices = build_batch_indices(np.array([2, 0]), np.array([5, 6, 7]), 6, 1)
    filled = batch_indices.pad_to_video_count(4).fill_padding_with_repeats()
    label_ids, video_slots, video_ids = (array[0, 0] for array in filled)
    assert sorted(label_ids[label_ids >= 0]) == [0, 2]
    source_ids = np.where(label_ids < 0, ~label_ids, label_ids)
    assert sorted(source_ids) == [0, 0, 0, 2, 2, 2]
    assert video_ids.tolist() == [5, 7, 5, 7]
    assert video_ids[video_slots].tolist() == (source_ids + 5).tolist()


def test_micro_batches_have_the_same_labels_on_any_number_of_shards():
    for shard_count in (1, 2):
        label_ids = build_batch_indices(np.arange(8), np.arange(8), 8, shard_count, 2).label_ids
        micro_batches = label_ids.reshape(shard_count, 2, -1).swapaxes(0, 1).reshape(2, -1)
        assert micro_batches.tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
