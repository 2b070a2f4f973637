"""Stores a stage's state: Orbax checkpoints during training, and MessagePack files at its end.

All files carry a checksum. The arrays of a checkpoint are stored as a flat list of pytree leaves.
"""

import contextlib
import copy
import dataclasses
import functools
import json
import logging
import traceback
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import serialization

from core_jax.data.ragged import pad_to_shape
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.io.checksums import CHECKSUM_KEY, compute_json_checksum, verify_checksum
from core_jax.io.key_map import KeyMap
from core_jax.step import Variables
from core_jax.training.stage_files import STAGE_FINAL_STATE_FILENAME

CHECKSUM_BYTES = 4


@dataclasses.dataclass
class LoopState:
    """The host-side state of the training loop, which a checkpoint stores as JSON.

    Attributes:
        step: The number of dispatched steps.
        loss_sum: The sum of the loss over the labels of the current epoch so far.
        label_count: The number of those labels.
        best_score: The highest validation score so far, or None before the first validation.
        term_sums: The sum of each named loss term over the same labels.
        history: The metrics of each finished epoch.
        step_seconds: The time that the steps have taken, or None if a checkpoint did not record it.
    """

    step: int = 0
    loss_sum: float = 0.0
    label_count: int = 0
    best_score: float | None = None
    term_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    step_seconds: float | None = None


LOOP_STATE_KEYS = KeyMap(
    LoopState,
    step="step",
    loss_sum="loss",
    label_count="count",
    best_score="best_score",
    term_sums="terms",
    history="history",
    step_seconds="seconds",
)


def save_weights(path: epath.Path, weights: Variables) -> None:
    """Writes `weights` to `path` as MessagePack, which loads quickly on any number of devices.

    The map's last entry is a CRC-32 of all the bytes before it. Flax can still read the file.
    """
    # `device_get` copies the tree, and `in_place` then preserves the order of its keys.
    entries = {**jax.device_get(weights), CHECKSUM_KEY: bytes(CHECKSUM_BYTES)}
    content = serialization.msgpack_serialize(entries, in_place=True)[:-CHECKSUM_BYTES]
    files.write_bytes(path, content + zlib.crc32(content).to_bytes(CHECKSUM_BYTES))


def load_weights(
    path: epath.Path, recovery_hint: str = "Delete it to train that stage again"
) -> Variables:
    """Returns the weights that `save_weights` wrote to `path`. Older files have no checksum.

    Raises:
        UserError: If the file is damaged. The message ends with `recovery_hint`.
    """
    with files.report_corruption(path, recovery_hint):
        content = path.read_bytes()
        weights = dict(serialization.msgpack_restore(content))
        # The checksum is detected by its type, since the damage may be in its key.
        if any(isinstance(value, bytes) for value in weights.values()):
            computed_checksum = zlib.crc32(memoryview(content)[:-CHECKSUM_BYTES])
            verify_checksum(int.from_bytes(weights.pop(CHECKSUM_KEY)), computed_checksum)
        return weights


class StageCheckpointer:
    """Writes a stage's checkpoints in the background, and restores the latest one.

    Orbax deletes a checkpoint only after the next one is complete. Used as a context manager, the
    object waits for the last write on exit.

    Args:
        directory: The checkpoint directory. The final state is stored beside it.
    """

    def __init__(self, directory: epath.Path) -> None:
        self.directory = directory
        self._final_state_path = directory.parent / STAGE_FINAL_STATE_FILENAME

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.wait_until_finished()

    def save_checkpoint(self, arrays: Any, loop_state: LoopState) -> None:
        """Waits for the previous write, then starts to write `arrays` and `loop_state`."""
        import orbax.checkpoint as ocp

        leaves = jax.tree.leaves(arrays)
        # The loop keeps modifying `loop_state` during the write.
        fields = copy.deepcopy(LOOP_STATE_KEYS.to_dict(loop_state))
        save_arguments = ocp.args.Composite(
            arrays=ocp.args.StandardSave(leaves),
            progress=ocp.args.JsonSave(fields | {CHECKSUM_KEY: _compute_checksum(leaves, fields)}),
        )
        with self._report_write_errors():
            self._manager.save(loop_state.step, args=save_arguments)

    def wait_until_finished(self) -> None:
        """Waits for the write in progress, if any, and raises `UserError` if it failed."""
        if "_manager" in vars(self):
            with self._report_write_errors():
                self._manager.wait_until_finished()

    def restore_checkpoint(self, arrays: Any) -> tuple[Any, LoopState]:
        """Returns the latest checkpoint, or else the stage's final state, or else a new state.

        Args:
            arrays: The initial arrays. They provide the pytree structure and the shardings, and are
                returned if nothing is stored.

        Raises:
            UserError: If the stored state is damaged.
        """
        if self.directory.exists() and self._manager.latest_step() is not None:
            return self._restore_latest_checkpoint(arrays)
        if self._final_state_path.exists():
            return self._restore_final_state(arrays)
        return arrays, LoopState(step_seconds=0.0)

    def save_final_state(self, arrays: Any, loop_state: LoopState) -> None:
        """Writes a finished stage's `arrays` and `loop_state`, so that it can get more epochs."""
        serialized = json.dumps(LOOP_STATE_KEYS.to_dict(loop_state))
        entries = {"arrays": jax.tree.leaves(arrays), "progress": serialized}
        save_weights(self._final_state_path, entries)

    def _restore_latest_checkpoint(self, arrays: Any) -> tuple[Any, LoopState]:
        """Reads and verifies the latest Orbax checkpoint."""
        import orbax.checkpoint as ocp

        leaves, structure = jax.tree.flatten(arrays)
        restore_arguments = ocp.args.Composite(
            arrays=ocp.args.StandardRestore(leaves), progress=ocp.args.JsonRestore()
        )
        recovery_hint = "Delete that directory to train the stage from its start"
        with files.report_corruption(self.directory, recovery_hint):
            stored = self._manager.restore(self._manager.latest_step(), args=restore_arguments)
            fields = dict(stored.progress)
            stored_checksum = fields.pop(CHECKSUM_KEY, None)
            verify_checksum(stored_checksum, _compute_checksum(stored.arrays, fields))
            return jax.tree.unflatten(structure, stored.arrays), LOOP_STATE_KEYS.from_dict(fields)

    def _restore_final_state(self, arrays: Any) -> tuple[Any, LoopState]:
        """Reads the final state, zero-padded to the shapes of `arrays`.

        A memory with one slot for each epoch is larger when the stage is given more epochs.
        """
        recovery_hint = "Delete it, and the stage trains from its start"
        stored = load_weights(self._final_state_path, recovery_hint)
        templates, structure = jax.tree.flatten(arrays)
        leaves = []
        for leaf, template in zip(stored["arrays"], templates, strict=True):
            padded = pad_to_shape(leaf, template.shape)
            leaves.append(jax.make_array_from_process_local_data(template.sharding, padded))
        loop_state = LOOP_STATE_KEYS.from_dict(json.loads(stored["progress"]))
        return jax.tree.unflatten(structure, leaves), loop_state

    @contextlib.contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        """Converts Orbax's write errors to `UserError`."""
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise UserError(
                f"could not write a checkpoint to {self.directory}: {str(error).split(' [')[0]}. "
                "The last good one is kept; free some space and run the same command again"
            ) from error

    @functools.cached_property
    def _manager(self) -> Any:
        """The Orbax manager. Orbax is slow to import, and a short stage never needs it."""
        import orbax.checkpoint as ocp

        for name in ("absl", "asyncio"):
            logging.getLogger(name).addFilter(_should_log_record)
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        return ocp.CheckpointManager(self.directory, options=options)


def _compute_checksum(leaves: list[Any], fields: dict[str, Any]) -> int:
    """Returns a CRC-32 of a checkpoint's arrays and loop state. Orbax verifies neither."""
    checksum = compute_json_checksum(fields)
    for leaf in leaves:
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return checksum


def _should_log_record(record: logging.LogRecord) -> bool:
    """Returns False for Orbax's tracebacks of failed writes, which `wait_until_finished` raises."""
    frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else []
    return not any("orbax" in frame.filename for frame in frames)
