"""Holds a split's labels as arrays, and produces the batches that a `BatchIndices` selects."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from core_jax.batch import DUMMY_VIDEO_ID, Batch
from core_jax.data.answer_options import encode_answer_options
from core_jax.data.clip_features import ClipLoader, parallel_map
from core_jax.data.collation import (
    ChunkIndices,
    DeviceDataset,
    DeviceRagged,
    StepChunk,
    collate_batch,
)
from core_jax.data.extra_fields import encode_extra_fields
from core_jax.data.ragged import Ragged, pad_to_shape
from core_jax.data.sampler import BatchIndices
from core_jax.mesh import Devices
from core_jax.schema import Label

MAX_STEPS_PER_CHUNK = 128
PREFETCH_BATCH_COUNT = 4
# Smaller ragged tables are padded to this size, so that runs on other texts share compilations.
MIN_TABLE_BYTES = 2**16


class _StepRange(NamedTuple):
    """Consecutive steps whose ragged columns are padded to the same widths."""

    start_step: int
    step_count: int
    padded_widths: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Examples:
    """The labels of a split, encoded as model inputs, with one row for each label.

    The object is immutable. A method trains on modified copies, such as those of `with_target`,
    which share the video features with the original.

    Attributes:
        clip_loader: Reads the videos of the split.
        video_indices: The index of each label's video in the split, or `DUMMY_VIDEO_ID`.
        words: Word ids, as a `Ragged` table or a zero-padded array.
        sentence: Standardized sentence embeddings.
        target: The task's targets and the labels' extra fields, as arrays or `Ragged` tables.
        tokens: Token embeddings in the same form as `words`, if the model sets `needs_tokens`.
        token_mask: True for each entry of `tokens` that is not padding.
        options: A `BatchOptions` of `Ragged` tables, for multiple-choice questions.
    """

    clip_loader: ClipLoader
    video_indices: Int[np.ndarray, " labels"]
    words: Any
    sentence: Float[np.ndarray, "labels text_width"]
    target: dict[str, Any]
    tokens: Any = None
    token_mask: Any = None
    options: Any = None
    # Maps a text column's pytree path to its last host array and that array's copy on the devices.
    # All copies of the object share this dict.
    _device_cache: dict[Any, tuple[np.ndarray, Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_clip_loader(
        cls, clip_loader: ClipLoader, target: Mapping[str, Any], tokens: Ragged | None
    ) -> Examples:
        """Encodes the labels of a split.

        Args:
            clip_loader: Provides the split and the preprocessor.
            target: The task's targets, which are added to the labels' extra fields.
            tokens: Each label's token embeddings, or None if the model does not read them.
        """
        split = clip_loader.split
        preprocessor = clip_loader.preprocessor
        token_mask = None
        if tokens is not None:
            token_mask = dataclasses.replace(tokens, values=np.ones(len(tokens.values), bool))
        sentence = preprocessor.text_standardizer(split.sentence_embeddings)
        return cls(
            clip_loader=clip_loader,
            video_indices=split.video_index,
            words=preprocessor.encode_texts([label.text for label in split.labels]),
            sentence=sentence.astype(np.float32, copy=False),
            target={**_build_field_arrays(split.labels, preprocessor.field_specs), **target},
            tokens=tokens,
            token_mask=token_mask,
            options=encode_answer_options(split, preprocessor),
        )

    def __len__(self) -> int:
        return len(self.video_indices)

    def with_target(self, **target: Any) -> Examples:
        """Returns a copy with targets added or replaced.

        Args:
            **target: Arrays or `Ragged` tables with one row for each label. `weight` scales each
                label's loss, and a label whose `no_text` is True reaches the model without text.
        """
        return dataclasses.replace(self, target={**self.target, **target})

    def mask_video(self, mask: np.ndarray | bool = True) -> Examples:
        """Returns a copy in which the labels where `mask` is True get the all-zero dummy video."""
        video_indices = np.where(mask, DUMMY_VIDEO_ID, self.video_indices)
        return dataclasses.replace(self, video_indices=video_indices)

    def select_labels(self, label_indices: Int[np.ndarray, " selected"]) -> Examples:
        """Returns the examples at `label_indices`, which may contain repeats."""
        if np.array_equal(label_indices, np.arange(len(self))):
            return self
        columns = _select_rows(self._columns, label_indices)
        return dataclasses.replace(self, video_indices=self.video_indices[label_indices], **columns)

    def pad_ragged_columns(self, multiple: int) -> Examples:
        """Returns a copy with each `Ragged` column padded to a width that `multiple` divides.

        Queries of similar lengths then share one compilation.
        """

        def pad_column(column: Any) -> Any:
            if not isinstance(column, Ragged):
                return column
            row_count, width, *entry_shape = column.shape
            padded_width = math.ceil(width / multiple) * multiple
            return pad_to_shape(column.to_padded(), (row_count, padded_width, *entry_shape))

        return dataclasses.replace(self, **jax.tree.map(pad_column, self._columns))

    def iterate_batches(self, batch_indices: BatchIndices, start_step: int = 0) -> Iterator[Batch]:
        """Returns the batches of `batch_indices` from `start_step` on, sharded over the devices."""
        collate = _compile_collate_batch(self.clip_loader.devices)
        chunks = self.iterate_step_chunks(batch_indices, start_step, max_steps=1)
        return (collate(chunk.device_dataset, chunk.indices) for chunk in chunks)

    def iterate_step_chunks(
        self, batch_indices: BatchIndices, start_step: int = 0, max_steps: int = MAX_STEPS_PER_CHUNK
    ) -> Iterator[StepChunk]:
        """Returns the steps of one pass in chunks, to be collated on the devices.

        Args:
            batch_indices: The labels and videos of each step.
            start_step: The index of the first step to return.
            max_steps: The maximum number of steps in a chunk. If the clips are streamed, each chunk
                is one step, whose clips are read and copied to the devices in the background.
        """
        loader = self.clip_loader
        chunk_length = max_steps if loader.is_resident else 1
        video_arrays = loader.device_arrays
        label_columns = self._device_columns

        def build_chunk(steps: _StepRange) -> StepChunk:
            indices = self._build_chunk_indices(batch_indices, steps, chunk_length)
            device_dataset = DeviceDataset(video_arrays, label_columns, steps.padded_widths)
            return StepChunk(indices, device_dataset, 0, steps.step_count)

        step_ranges = self._group_steps(batch_indices, start_step, chunk_length)
        if loader.is_resident:
            return map(build_chunk, step_ranges)
        return parallel_map(build_chunk, step_ranges, PREFETCH_BATCH_COUNT)

    def _build_chunk_indices(
        self, batch_indices: BatchIndices, steps: _StepRange, chunk_length: int
    ) -> ChunkIndices:
        """Returns this host's indices for `steps`, padded to `chunk_length` steps."""
        loader = self.clip_loader
        step_slice = slice(steps.start_step, steps.start_step + steps.step_count)
        micro_batch_count = batch_indices.label_ids.shape[1] // loader.devices.shard_count
        local_mask = np.repeat(loader.devices.local_shard_mask, micro_batch_count)

        def select_local_steps(array: np.ndarray) -> np.ndarray:
            local = array[step_slice, local_mask].swapaxes(0, 1)
            return pad_to_shape(local, (len(local), chunk_length, local.shape[2]))

        label_ids, video_slots, video_ids = map(select_local_steps, batch_indices)
        if loader.is_resident:
            return ChunkIndices(label_ids, video_slots, video_ids, None)
        clips = loader.read_clips(video_ids.ravel()).reshape(*video_ids.shape, *loader.video_shape)
        return loader.devices.shard_arrays(ChunkIndices(label_ids, video_slots, video_ids, clips))

    def _group_steps(
        self, batch_indices: BatchIndices, start_step: int, max_steps: int
    ) -> list[_StepRange]:
        """Returns ranges of at most `max_steps` steps that have the same padded widths."""
        step_ranges = []
        step_widths = self._compute_padded_widths(batch_indices)[start_step:]
        for widths, group in itertools.groupby(step_widths):
            stop_step = start_step + len(list(group))
            for step in range(start_step, stop_step, max_steps):
                step_ranges.append(_StepRange(step, min(max_steps, stop_step - step), widths))
            start_step = stop_step
        return step_ranges

    def _compute_padded_widths(self, batch_indices: BatchIndices) -> list[tuple[int, ...]]:
        """Returns, for each step, the padded width of each ragged column."""
        label_ids = batch_indices.label_ids
        valid_mask = label_ids >= 0
        column_widths = []
        for column in jax.tree.leaves(self._columns):
            if isinstance(column, Ragged):
                max_lengths = (column.lengths[label_ids] * valid_mask).max(axis=(1, 2))
                column_widths.append(list(map(column.compute_padded_width, max_lengths.tolist())))
        return list(zip(*column_widths)) if column_widths else [()] * len(label_ids)

    @property
    def _columns(self) -> dict[str, Any]:
        """The per-label arrays, by their field names in `Batch`."""
        return {
            "words": self.words,
            "sentence": self.sentence,
            "target": self.target,
            "tokens": self.tokens,
            "token_mask": self.token_mask,
            "options": self.options,
        }

    @functools.cached_property
    def _device_columns(self) -> Any:
        """`_columns`, replicated on every device."""
        replicate_arrays = self.clip_loader.devices.replicate_arrays

        def copy_to_devices(path: Any, column: Any) -> Any:
            is_ragged = isinstance(column, Ragged)
            values = column.values if is_ragged else column
            cached_values, device_values = self._device_cache.get(path, (None, None))
            if cached_values is not values:
                device_values = replicate_arrays(_pad_small_table(values) if is_ragged else values)
            if path[0].key != "target":  # A method may modify a target in place.
                self._device_cache[path] = (values, device_values)
            if not is_ragged:
                return device_values
            return DeviceRagged(device_values, *replicate_arrays((column.starts, column.lengths)))

        return jax.tree.map_with_path(copy_to_devices, self._columns)


def _select_rows(columns: Any, rows: Int[np.ndarray, " selected"]) -> Any:
    """Returns these `rows` of each array or `Ragged` in the pytree `columns`."""
    return jax.tree.map(
        lambda column: column.select_rows(rows) if isinstance(column, Ragged) else column[rows],
        columns,
    )


def _build_field_arrays(labels: Sequence[Label], specs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the encoded extra fields. Consecutive copies of a label share their list values.

    A label of a long video has a copy for each chunk, and a list may have an entry for each clip.
    """
    is_first_copy = [True]
    for previous, label in itertools.pairwise(labels):
        is_first_copy.append(label.fields is not previous.fields)
    arrays = encode_extra_fields(list(itertools.compress(labels, is_first_copy)), specs)
    return _select_rows(arrays, np.cumsum(is_first_copy) - 1)


def _pad_small_table(values: np.ndarray) -> np.ndarray:
    """Returns `values` with zero rows appended up to `MIN_TABLE_BYTES`."""
    row_bytes = values.itemsize * math.prod(values.shape[1:])
    min_row_count = MIN_TABLE_BYTES // max(row_bytes, 1)
    return pad_to_shape(values, (max(len(values), min_row_count, 1), *values.shape[1:]))


@functools.lru_cache(maxsize=64)
def _compile_collate_batch(devices: Devices) -> Any:
    """Returns `collate_batch`, compiled for `devices`."""
    return devices.compile(collate_batch, sharded_result=True)
