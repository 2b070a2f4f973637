"""Tests the id-keyed dropout."""

import jax
import numpy as np
import pytest

from core_jax.layers import Dropout


def compute_keep_mask(ids, seed):
    """Returns the elements that dropout at rate 0.3 keeps, with one row for each of `ids`."""
    inputs = np.ones((len(ids), 5000))
    outputs = Dropout(0.3).apply({}, inputs, np.array(ids), rngs={"dropout": jax.random.key(seed)})
    return np.asarray(outputs) > 0


def test_dropout_mask_is_equal_for_equal_ids():
    keep_mask = compute_keep_mask([7, 8, 7], seed=0)
    assert (keep_mask[0] == keep_mask[2]).all()


def test_dropout_drops_at_its_rate():
    assert compute_keep_mask([7, 8, 7], seed=0).mean() == pytest.approx(0.7, abs=0.02)


def test_dropout_mask_is_uncorrelated_across_ids_keys_and_elements():
    reference, other_id, _ = compute_keep_mask([7, 8, 7], seed=0)
    other_key = compute_keep_mask([7, 8, 7], seed=1)[0]
    for keep_mask in (other_id, other_key, np.roll(reference, 1)):
        assert abs(np.corrcoef(reference, keep_mask)[0, 1]) < 0.05
