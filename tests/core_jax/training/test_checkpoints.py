"""Tests that stored arrays are verified by checksum, and that files without one still load."""

import json
import threading

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from flax import serialization

from core_jax.errors import UserError
from core_jax.training.checkpoints import LoopState, StageCheckpointer, load_weights, save_weights
from tests.helpers.tiny_runs import assert_close

WEIGHTS = {"params": {"kernel": np.float32([1.1, -2.2, 3.3])}, "stats": {"mean": np.float32([0.7])}}


@pytest.fixture
def weights_path(tmp_path):
    return epath.Path(tmp_path / "weights.msgpack")


@pytest.fixture
def checkpointer(tmp_path):
    return StageCheckpointer(epath.Path(tmp_path / "checkpoints"))


@pytest.mark.parametrize("length", [1, 4, 16])
def test_load_weights_detects_zeroed_bytes_at_every_offset(length, weights_path):
    save_weights(weights_path, WEIGHTS)
    assert_close(load_weights(weights_path), WEIGHTS, 0)
    content = weights_path.read_bytes()
    for offset in range(len(content) - length + 1):
        if any(content[offset : offset + length]):
            weights_path.write_bytes(content[:offset] + bytes(length) + content[offset + length :])
            with pytest.raises(UserError, match=r"weights\.msgpack is damaged"):
                load_weights(weights_path)


def test_save_weights_writes_file_that_flax_reads(weights_path):
    save_weights(weights_path, WEIGHTS)
    restored = serialization.msgpack_restore(weights_path.read_bytes())
    assert_close(restored["params"], WEIGHTS["params"], 0)


def test_load_weights_reads_file_that_flax_wrote(weights_path):
    weights_path.write_bytes(serialization.msgpack_serialize(WEIGHTS))
    assert_close(load_weights(weights_path), WEIGHTS, 0)


def test_restore_checkpoint_verifies_arrays_if_checksum_is_stored(checkpointer, tmp_path):
    values = np.random.default_rng(0).integers(2**32, size=4096, dtype=np.uint32)
    arrays = [jax.device_put(values)]
    with checkpointer:
        checkpointer.save_checkpoint(arrays, LoopState(step=3))
    for path in tmp_path.glob("**/arrays/**/d/*"):
        path.write_bytes(path.read_bytes().replace(values[100:104].tobytes(), bytes(16)))
    with pytest.raises(UserError, match=r"checkpoints is damaged \(its checksum"):
        StageCheckpointer(checkpointer.directory).restore_checkpoint(arrays)

    [loop_state_path] = tmp_path.glob("**/progress/metadata")
    loop_state_path.write_text(json.dumps({"step": 3}))  # Formats before 4 have no checksum.
    _, loop_state = StageCheckpointer(checkpointer.directory).restore_checkpoint(arrays)
    assert loop_state == LoopState(step=3)


def test_save_checkpoint_writes_snapshot_in_background(checkpointer, monkeypatch):
    can_finalize = threading.Event()
    finalize = ocp.CheckpointManager._finalize

    def finalize_after_event(*arguments, **options):
        can_finalize.wait(timeout=60)
        return finalize(*arguments, **options)

    monkeypatch.setattr(ocp.CheckpointManager, "_finalize", finalize_after_event)
    loop_state = LoopState(step=3)
    with checkpointer:
        checkpointer.save_checkpoint([jax.numpy.arange(2.0)], loop_state)
        assert checkpointer._manager.is_saving_in_progress()
        loop_state.history.append({"epoch": 1})
        can_finalize.set()
    reader = StageCheckpointer(checkpointer.directory)
    [array], restored_state = reader.restore_checkpoint([jax.numpy.zeros(2)])
    assert array.tolist() == [0, 1]
    assert restored_state == LoopState(step=3)


def test_save_final_state_keeps_stored_keys(checkpointer, tmp_path):
    loop_state = LoopState(7, 1.5, 3, 50.0, {"loss/a": 0.5}, [{"epoch": 1}], 2.5)
    checkpointer.save_final_state([], loop_state)
    assert load_weights(tmp_path / "end.msgpack")["progress"] == (
        '{"step": 7, "loss": 1.5, "count": 3, "best_score": 50.0, "terms": {"loss/a": 0.5}, '
        '"history": [{"epoch": 1}], "seconds": 2.5}'
    )
    assert checkpointer.restore_checkpoint([]) == ([], loop_state)
