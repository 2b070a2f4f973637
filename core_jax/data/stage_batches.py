"""The batches of one training stage, which depend only on its labels, its seed and the step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from core_jax.batch import Batch
from core_jax.data.collation import StepChunk
from core_jax.data.examples import Examples
from core_jax.data.sampler import BatchIndices, build_batch_indices, shuffle_in_video_groups

BATCH_SIZE_MULTIPLE = 8  # An automatic batch size is a multiple of this.
# Each epoch is needed twice, for its shape and for its steps. This many labels' indices are kept.
MAX_CACHED_LABELS = 2**22


def select_batch_size(config: Mapping[str, Any], label_count: int) -> int:
    """Returns the number of labels in an update, for a training split of `label_count` labels."""
    if config["batch_size"]:
        return config["batch_size"] * config["accumulation_steps"]
    multiples = max(label_count // config["min_steps_per_epoch"] // BATCH_SIZE_MULTIPLE, 1)
    return min(multiples * BATCH_SIZE_MULTIPLE, config["max_batch_size"])


@dataclasses.dataclass(frozen=True)
class StageBatches:
    """Shuffles the labels that have a positive weight, and cuts each epoch into batches.

    Attributes:
        examples: The labels.
        create_rng: Returns the generator that shuffles an epoch, given its index.
        epoch_count: The number of epochs.
        batch_size: The number of labels in an update.
        micro_batch_count: The number of micro-batches in an update.
        group_size: The maximum number of one video's labels that are shuffled as a unit.
        drop_remainder: Whether to skip each epoch's incomplete batch.
        fills_padding: Whether padding repeats the valid labels and videos of its batch.
    """

    examples: Examples
    create_rng: Callable[[int], np.random.Generator]
    epoch_count: int
    batch_size: int
    micro_batch_count: int
    group_size: int
    drop_remainder: bool
    fills_padding: bool

    @property
    def steps_per_epoch(self) -> int:
        """The number of updates in an epoch, which is at least 1."""
        round_steps = math.floor if self.drop_remainder else math.ceil
        return max(round_steps(len(self._label_indices) / self.batch_size), 1)

    @property
    def step_count(self) -> int:
        """The number of updates in the stage."""
        return self.epoch_count * self.steps_per_epoch

    @functools.cached_property
    def max_video_count(self) -> int:
        """The largest number of videos in any shard of the stage."""
        epochs = map(self._get_epoch, range(self.epoch_count))
        return max(batch_indices.video_ids.shape[-1] for batch_indices in epochs)

    def iterate_step_chunks(self, video_count: int, start_step: int) -> Iterator[StepChunk]:
        """Yields the steps from `start_step` on, with `video_count` videos in each shard."""
        for epoch in range(start_step // self.steps_per_epoch, self.epoch_count):
            batch_indices = self._pad_batches(self._get_epoch(epoch), video_count)
            skipped_steps = max(start_step - epoch * self.steps_per_epoch, 0)
            yield from self.examples.iterate_step_chunks(batch_indices, skipped_steps)

    def get_batch(self, step: int) -> Batch:
        """Returns all shards of `step` as one batch. Steps beyond the stage wrap around."""
        epoch, step_in_epoch = divmod(step % self.step_count, self.steps_per_epoch)
        batch_indices = self._pad_batches(self._get_epoch(epoch), self.max_video_count)
        batch = next(self.examples.iterate_batches(batch_indices, step_in_epoch))
        # Each shard's `video` counts from the first video of that shard.
        _, shard_count, shard_size = batch_indices.label_ids.shape
        offsets = np.arange(shard_count, dtype=np.int32).repeat(shard_size) * self.max_video_count
        return batch._replace(video=batch.video + offsets)

    @functools.cached_property
    def _label_indices(self) -> np.ndarray:
        """The labels that are trained on."""
        return np.flatnonzero(self.examples.target["weight"] > 0)

    @functools.cached_property
    def _first_epochs(self) -> list[BatchIndices]:
        """The epochs that fit in `MAX_CACHED_LABELS`."""
        epoch_count = min(self.epoch_count, MAX_CACHED_LABELS // len(self._label_indices))
        return list(map(self._sample_epoch, range(epoch_count)))

    def _get_epoch(self, epoch: int) -> BatchIndices:
        """Returns `_sample_epoch(epoch)`, from the cache if it is there."""
        cached = self._first_epochs
        return cached[epoch] if epoch < len(cached) else self._sample_epoch(epoch)

    def _sample_epoch(self, epoch: int) -> BatchIndices:
        """Returns the labels and videos of each step of `epoch`."""
        video_indices = self.examples.video_indices
        permutation = shuffle_in_video_groups(
            video_indices[self._label_indices], self.group_size, self.create_rng(epoch)
        )
        order = self._label_indices[permutation][: self.steps_per_epoch * self.batch_size]
        shard_count = self.examples.clip_loader.devices.shard_count
        return build_batch_indices(
            order, video_indices, self.batch_size, shard_count, self.micro_batch_count
        )

    def _pad_batches(self, batch_indices: BatchIndices, video_count: int) -> BatchIndices:
        """Returns `batch_indices` with `video_count` videos in each shard."""
        padded = batch_indices.pad_to_video_count(video_count)
        return padded.fill_padding_with_repeats() if self.fills_padding else padded
