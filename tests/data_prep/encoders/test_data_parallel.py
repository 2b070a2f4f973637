"""Tests the division of an encoder's batch among the local devices."""

from types import SimpleNamespace

import flax.linen as nn
import jax
import numpy as np
import pytest

from data_prep.encoders.data_parallel import compute_batch_multiplier, make_data_parallel_apply


@pytest.mark.parametrize(("row_count", "expected_shard_sizes"), [(8, [2] * 4), (1, [1])])
def test_data_parallel_apply_shards_the_batch(row_count, expected_shard_sizes):
    kernel = np.arange(6.0).reshape(3, 2)
    rows = np.arange(3 * row_count, dtype=np.uint8).reshape(row_count, 3)
    apply_model = make_data_parallel_apply(
        nn.Dense(2, use_bias=False), {"kernel": kernel}, "", lambda inputs: inputs / 2
    )
    outputs = apply_model(rows)
    assert [len(shard.data) for shard in outputs.addressable_shards] == expected_shard_sizes
    np.testing.assert_allclose(outputs, rows / 2 @ kernel)


def test_batch_multiplier_is_one_on_cpu():
    assert compute_batch_multiplier() == 1


@pytest.mark.parametrize(
    ("memory_gib", "device_count", "expected"), [(60, 8, 128), (11, 1, 4), (1, 3, 3)]
)
def test_batch_multiplier_grows_with_accelerators(memory_gib, device_count, expected, monkeypatch):
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": memory_gib * 2**30})
    monkeypatch.setattr(jax, "local_devices", lambda: [device] * device_count)
    assert compute_batch_multiplier() == expected
