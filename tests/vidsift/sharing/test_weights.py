"""Tests of storing variables as safetensors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from core_jax.errors import UserError
from vidsift.sharing.weights import load_safetensors, save_safetensors


def test_safetensors_round_trip_keeps_structure_types_and_values(tmp_path):
    variables = {
        "params": {"a/b": np.arange(6, dtype=np.float32).reshape(2, 3).T, "a": {"b": np.ones(1)}},
        "state": {"half": np.ones(2, jnp.bfloat16), "mask": np.array([True]), "empty": {}},
        "task": {"rows": np.zeros((0, 3)), "rate": 0.5, "flag": np.True_, "list": ["array", None]},
    }
    save_safetensors(tmp_path / "weights", variables)
    loaded = load_safetensors(tmp_path / "weights", "")
    assert jax.tree.map(type, loaded) == jax.tree.map(type, variables)
    for actual, expected in zip(jax.tree.leaves(loaded), jax.tree.leaves(variables)):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_safetensors_library_reads_tensors_by_path(tmp_path):
    save_safetensors(tmp_path / "weights", {"params": {"head": {"bias": np.float32([1, 2])}}})
    assert safetensors.numpy.load_file(tmp_path / "weights")["params/head/bias"].tolist() == [1, 2]


def test_load_safetensors_detects_changed_byte(tmp_path):
    path = tmp_path / "weights"
    save_safetensors(path, {"params": {"bias": np.zeros(2)}})
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(UserError, match=r"is damaged .*checksum.* Export it again"):
        load_safetensors(path, "Export it again")
