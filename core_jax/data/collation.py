"""The device side of the input pipeline: gathers batches from tables, inside the compiled step.

The host sends only indices, and the clips if they are streamed. One dispatch can therefore run many
steps in a loop.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from core_jax.batch import DUMMY_VIDEO_ID, NO_TEXT_KEY, Batch
from core_jax.data.sampler import PADDING_LABEL_ID
from core_jax.mesh import partition_rows


class DeviceRagged(NamedTuple):
    """The fields of a `Ragged` table as a pytree of device arrays."""

    values: Any
    starts: Any
    lengths: Any

    def gather_padded_rows(self, rows: Int[Array, " rows"], width: int) -> Array:
        """Returns the rows at the indices `rows`, each zero-padded to `width` entries."""
        valid_mask = jnp.arange(width) < self.lengths[rows, None]
        values = self.values[self.starts[rows, None] + jnp.arange(width)]
        valid_mask = jnp.expand_dims(valid_mask, range(2, values.ndim))
        return jnp.where(valid_mask, values, values.dtype.type(0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceDataset:
    """The tables of a split that every device holds.

    Attributes:
        videos: The per-video arrays of `ClipLoader.device_arrays`.
        labels: The per-label arrays and `DeviceRagged` tables, by their field names in `Batch`.
        padded_widths: The padded width of each `DeviceRagged` of `labels`, in pytree order. It is
            static, so each distinct value compiles the step again.
    """

    videos: dict[str, Any]
    labels: dict[str, Any]
    padded_widths: tuple[int, ...] = dataclasses.field(metadata={"static": True})


class ChunkIndices(NamedTuple):
    """Consecutive steps of a `BatchIndices`, with the shard axis first.

    Attributes:
        label_ids: The index of each label in its split, or a negative id for padding.
        video_slots: For each label, the position of its video in `video_ids`.
        video_ids: The index of each video in its split, or `DUMMY_VIDEO_ID`.
        clips: The clips of `video_ids` if they are streamed, or None if they are resident.
    """

    label_ids: Int[Array | np.ndarray, "shards steps labels"]
    video_slots: Int[Array | np.ndarray, "shards steps labels"]
    video_ids: Int[Array | np.ndarray, "shards steps videos"]
    clips: Float[Array | np.ndarray, "shards steps videos clips width"] | None


class StepChunk(NamedTuple):
    """Consecutive steps with the same shapes, which one dispatch can run.

    The fields are the arguments, after the state, of the function that `make_multi_step` returns.

    Attributes:
        indices: The labels and videos of the steps.
        device_dataset: The tables that `indices` refers to.
        start_step: The first step of `indices` to run.
        stop_step: The step of `indices` after the last one to run.
    """

    indices: ChunkIndices
    device_dataset: DeviceDataset
    start_step: int
    stop_step: int

    def split_at_step_count(self, step_count: int) -> tuple[StepChunk, StepChunk | None]:
        """Returns the first `step_count` steps, and the remaining steps or None."""
        boundary = self.start_step + step_count
        if boundary >= self.stop_step:
            return self, None
        return self._replace(stop_step=boundary), self._replace(start_step=boundary)


def collate_batch(device_dataset: DeviceDataset, indices: ChunkIndices, step: Any = 0) -> Batch:
    """Returns one shard of a batch, with a leading axis of micro-batches if it has several.

    Args:
        device_dataset: The tables to gather from.
        indices: One shard of the indices, whose first axis has an entry for each micro-batch.
        step: The step of `indices` to collate. It may be traced.
    """
    collate = functools.partial(_collate_micro_batch, device_dataset)
    if len(indices.label_ids) == 1:
        return collate(jax.tree.map(lambda x: x[0, step], indices))
    return jax.vmap(collate)(jax.tree.map(lambda x: x[:, step], indices))


def _collate_micro_batch(device_dataset: DeviceDataset, indices: Any) -> Batch:
    """Returns the batch of `indices`, a `ChunkIndices` with no shard axis and no step axis."""
    videos = device_dataset.videos
    label_ids, video_slots, video_ids, clips = indices
    if clips is None:
        clips = videos["clips"][video_ids]
    clip_mask = jnp.arange(clips.shape[1]) < videos["lengths"][video_ids, None]
    has_features = clip_mask & (video_ids != DUMMY_VIDEO_ID)[:, None]
    mask = label_ids >= 0
    label_columns = _gather_label_columns(device_dataset, jnp.where(mask, label_ids, ~label_ids))
    batch = Batch(
        clips=jnp.where(has_features[..., None], videos["scale"](clips), 0),
        clip_mask=clip_mask,
        seconds=videos["seconds"][video_ids],
        video_id=video_ids,
        video=video_slots,
        label_id=jnp.maximum(label_ids, PADDING_LABEL_ID),
        mask=mask,
        **label_columns,
    )
    return partition_rows(batch)


def _gather_label_columns(
    device_dataset: DeviceDataset, label_ids: Int[Array, " labels"]
) -> dict[str, Any]:
    """Returns the text and target fields of a `Batch` for `label_ids`."""
    padded_widths = iter(device_dataset.padded_widths)

    def gather_rows(column: Any) -> Array:
        if isinstance(column, DeviceRagged):
            return column.gather_padded_rows(label_ids, next(padded_widths))
        return column[label_ids]

    columns = jax.tree.map(
        gather_rows, device_dataset.labels, is_leaf=lambda node: isinstance(node, DeviceRagged)
    )
    if (no_text_mask := columns["target"].get(NO_TEXT_KEY)) is not None:
        text_columns = {name: columns[name] for name in ("words", "sentence", "tokens")}
        columns |= jax.tree.map(lambda x: (x.T * ~no_text_mask).T, text_columns)
    if (tokens := columns["tokens"]) is not None:
        # Unit-length vectors are rescaled to a root mean square of 1.
        columns["tokens"] = tokens.astype(jnp.float32) * tokens.shape[-1] ** 0.5
    if (options := columns["options"]) is not None:
        columns["options"] = options._replace(sentence=options.sentence.astype(jnp.float32))
    return columns


def make_multi_step(
    step: Callable[[Any, Batch], tuple[Any, Any]],
) -> Callable[..., tuple[Any, Any]]:
    """Returns a function `(state, *step_chunk)` that runs `step` for each step of a `StepChunk`.

    The function returns the new state and the metrics, which have one row for each step of the
    chunk's indices. The loop bounds are traced values, so chunks of any length share a compilation,
    and the results are bit-identical wherever a chunk is split.
    """
    step = jax.jit(step)  # `eval_shape` and the loop then share one trace.

    def run_steps(
        state: Any,
        indices: ChunkIndices,
        device_dataset: DeviceDataset,
        start_step: Array,
        stop_step: Array,
    ) -> Any:
        def run_one_step(index: Array, carry: Any) -> Any:
            state, metric_rows = carry
            state, metrics = step(state, collate_batch(device_dataset, indices, index))
            return state, jax.tree.map(lambda rows, x: rows.at[index].set(x), metric_rows, metrics)

        state_shapes, metric_shapes = jax.eval_shape(
            step, state, collate_batch(device_dataset, indices)
        )
        # The carry needs constant dtypes, and a memory may start as integers and become floats.
        state = jax.tree.map(lambda x, shape: x.astype(shape.dtype), state, state_shapes)
        row_count = indices.label_ids.shape[1]
        metric_rows = jax.tree.map(lambda shape: jnp.zeros(row_count, shape.dtype), metric_shapes)
        return jax.lax.fori_loop(start_step, stop_step, run_one_step, (state, metric_rows))

    return run_steps
