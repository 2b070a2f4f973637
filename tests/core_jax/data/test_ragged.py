"""Tests the conversion of `Ragged` tables to padded arrays."""

import numpy as np

from core_jax.data.ragged import Ragged

TABLE = Ragged.from_rows([[1, 2, 3], [], [4]], np.int32)


def test_to_padded_follows_selected_rows():
    assert TABLE.select_rows(np.array([2, 1, 2])).to_padded().tolist() == [[4], [0], [4]]


def test_replace_rows_leaves_original_unchanged():
    replaced = TABLE.replace_rows({1: np.array([5, 6])})
    assert replaced.to_padded().tolist() == [[1, 2, 3], [5, 6, 0], [4, 0, 0]]
    assert TABLE.to_padded().tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]


def test_numpy_operations_use_padded_array():
    expected = TABLE.to_padded()
    np.testing.assert_array_equal(np.asarray(TABLE), expected)
    np.testing.assert_array_equal(TABLE * 2, expected * 2)
    np.testing.assert_array_equal(np.ones(3) + TABLE, expected + 1)
