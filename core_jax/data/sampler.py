"""Assigns labels and videos to steps and devices. It runs on the host, in NumPy.

Labels of the same video are sampled together, so that a batch holds each video's features once.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from core_jax.batch import DUMMY_VIDEO_ID

PADDING_LABEL_ID = -1
# The duration of one compilation, in train steps. The accelerator's value also reflects that
# padding hardly slows its steps.
CPU_COMPILATION_COST_STEPS = 200
ACCELERATOR_COMPILATION_COST_STEPS = 20_000
MAX_HEADROOM_FRACTION = 1 / 8


class BatchIndices(NamedTuple):
    """The indices of one pass over the labels. Every batch except the last is full.

    Attributes:
        label_ids: The index of each label in its split. A negative id is padding, which holds a
            copy of the label `~id`.
        video_slots: For each label, the position of its video in its shard's `video_ids`.
        video_ids: The distinct videos of each shard, padded with `DUMMY_VIDEO_ID`.
    """

    label_ids: Int[np.ndarray, "steps shards labels"]
    video_slots: Int[np.ndarray, "steps shards labels"]
    video_ids: Int[np.ndarray, "steps shards videos"]

    def pad_to_video_count(self, video_count: int) -> BatchIndices:
        """Returns a copy with `video_count` videos in each shard, so that passes share a shape."""
        padding = ((0, 0), (0, 0), (0, video_count - self.video_ids.shape[-1]))
        video_ids = np.pad(self.video_ids, padding, constant_values=DUMMY_VIDEO_ID)
        return self._replace(video_ids=video_ids)

    def fill_padding_with_repeats(self) -> BatchIndices:
        """Returns a copy whose padding repeats the labels and the videos of its shard in turn.

        Statistics that ignore the mask, such as those of a plain `nn.BatchNorm`, are then close to
        those of the valid rows, even in a batch that is mostly padding.
        """
        is_padding = self.label_ids < 0
        valid_counts = np.sum(~is_padding, axis=-1, keepdims=True)
        valid_rows = np.argsort(is_padding, axis=-1, kind="stable")
        repeat_ranks = (np.cumsum(is_padding, axis=-1) - 1) % np.maximum(valid_counts, 1)
        source_rows = np.take_along_axis(valid_rows, repeat_ranks, axis=-1)
        source_ids = np.take_along_axis(self.label_ids, source_rows, axis=-1)
        source_slots = np.take_along_axis(self.video_slots, source_rows, axis=-1)
        is_repeat = is_padding & (valid_counts > 0)
        video_counts = self.video_slots.max(axis=-1, keepdims=True) + 1
        video_rows = np.arange(self.video_ids.shape[-1]) % video_counts
        return BatchIndices(
            label_ids=np.where(is_repeat, ~source_ids, self.label_ids),
            video_slots=np.where(is_repeat, source_slots, self.video_slots),
            video_ids=np.take_along_axis(self.video_ids, video_rows, axis=-1),
        )


class PaddingBuckets:
    """Chooses the padded number of videos in a shard for each stage, to reuse compilations.

    Args:
        is_cpu: Whether the run's devices are CPUs, on which padding is more expensive.
    """

    def __init__(self, is_cpu: bool) -> None:
        self._compilation_cost_steps = (
            CPU_COMPILATION_COST_STEPS if is_cpu else ACCELERATOR_COMPILATION_COST_STEPS
        )
        self._compiled_counts: set[int] = set()

    def select_video_count(
        self, required_count: int, step_count: int, has_later_stages: bool
    ) -> int:
        """Returns the padded number of videos in a shard, at least `required_count`.

        Each distinct count compiles the train step again. An earlier count is reused if its padding
        over `step_count` steps costs less than a compilation. `has_later_stages` adds up to 12.5%
        of headroom to a new count, so that those stages can reuse it.
        """
        # This many padding videos cost as much as one compilation over the stage.
        break_even_padding = required_count * self._compilation_cost_steps / step_count
        new_count = required_count
        if has_later_stages:
            max_headroom = required_count * MAX_HEADROOM_FRACTION
            new_count += math.ceil(min(max_headroom, break_even_padding / 2))
        max_count = new_count + break_even_padding
        reusable = [
            count for count in self._compiled_counts if required_count <= count <= max_count
        ]
        video_count = min(reusable, default=new_count)
        self._compiled_counts.add(video_count)
        return video_count


def shuffle_in_video_groups(
    video_indices: Int[np.ndarray, " labels"], group_size: int, rng: np.random.Generator
) -> Int[np.ndarray, " labels"]:
    """Returns a random permutation of the labels in which a video's labels come in groups.

    The groups of each size are evenly distributed over the permutation. Every batch then has nearly
    the same number of videos, so the fixed shape that fits all batches needs little padding.

    Args:
        video_indices: The video of each label.
        group_size: The maximum number of labels in a group.
        rng: The source of randomness.
    """
    # Sort by video, in random order within a video, and cut each video's labels into groups.
    order = np.argsort(video_indices + rng.random(len(video_indices)))
    group_starts = np.flatnonzero(_rank_among_equals(video_indices[order]) % group_size == 0)
    group_sizes = np.diff(group_starts, append=len(order))
    group_count = len(group_sizes)

    # Stratified sampling: the n groups of one size get one position in each 1/n of [0, 1).
    size_order = np.argsort(group_sizes + rng.random(group_count))
    positions = np.empty(group_count)
    positions[size_order] = _rank_among_equals(group_sizes[size_order]) + rng.random(group_count)
    positions /= np.bincount(group_sizes)[group_sizes]

    # Concatenate the groups in the order of their positions.
    group_order = np.argsort(positions)
    shuffled_sizes = group_sizes[group_order]
    offsets = group_starts[group_order] - (np.cumsum(shuffled_sizes) - shuffled_sizes)
    return order[np.arange(len(order)) + np.repeat(offsets, shuffled_sizes)]


def build_batch_indices(
    order: Int[np.ndarray, " selected"],
    video_indices: Int[np.ndarray, " labels"],
    batch_size: int,
    shard_count: int,
    micro_batch_count: int = 1,
) -> BatchIndices:
    """Cuts a sequence of labels into batches, each batch into micro-batches, and those into shards.

    On the result's shard axis, the micro-batches of one device are consecutive.

    Args:
        order: The indices of the labels, in the order of the pass.
        video_indices: The video of each label of the split.
        batch_size: The number of labels in a step, on all devices together.
        shard_count: The number of shards of a micro-batch.
        micro_batch_count: The number of micro-batches in a step.
    """
    label_ids = _fold_last_axis(order, math.ceil(len(order) / batch_size), batch_size)
    micro_batch_size = math.ceil(batch_size / micro_batch_count)
    label_ids = _fold_last_axis(label_ids, micro_batch_count, micro_batch_size)
    label_ids = _fold_last_axis(label_ids, shard_count, math.ceil(micro_batch_size / shard_count))
    label_ids = label_ids.swapaxes(1, 2).reshape(len(label_ids), -1, label_ids.shape[-1])

    # A padding label gets the video of its shard's first label, so it needs no additional slot.
    is_padding = label_ids == PADDING_LABEL_ID
    label_videos = video_indices[np.where(is_padding, label_ids[..., :1], label_ids)]
    video_order = np.argsort(label_videos, axis=-1, kind="stable")
    label_ids = np.take_along_axis(label_ids, video_order, axis=-1)
    label_videos = np.take_along_axis(label_videos, video_order, axis=-1)

    is_new_video = np.diff(label_videos, axis=-1, prepend=label_videos[..., :1]) != 0
    video_slots = np.cumsum(is_new_video, axis=-1)
    video_ids = np.full((*video_slots.shape[:2], video_slots.max() + 1), DUMMY_VIDEO_ID)
    np.put_along_axis(video_ids, video_slots, label_videos, axis=-1)
    return BatchIndices(*(x.astype(np.int32) for x in (label_ids, video_slots, video_ids)))


def _rank_among_equals(sorted_values: np.ndarray) -> np.ndarray:
    """Returns each entry's index within its run of equal values, such as 0 1 0 for 5 5 7."""
    indices = np.arange(len(sorted_values))
    is_run_start = np.diff(sorted_values, prepend=sorted_values[:1]) != 0
    return indices - np.maximum.accumulate(np.where(is_run_start, indices, 0))


def _fold_last_axis(label_ids: np.ndarray, row_count: int, width: int) -> np.ndarray:
    """Pads the last axis of `label_ids`, and reshapes it to `[row_count, width]`."""
    padding = [(0, 0)] * (label_ids.ndim - 1) + [(0, row_count * width - label_ids.shape[-1])]
    padded = np.pad(label_ids, padding, constant_values=PADDING_LABEL_ID)
    return padded.reshape(*label_ids.shape[:-1], row_count, width)
