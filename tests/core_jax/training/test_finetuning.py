"""Tests of merging pretrained variables into those of a newly initialized model."""

import numpy as np

from core_jax.training.finetuning import merge_variables


def test_merge_variables_grows_only_axes_of_vocabulary_size():
    pretrained = {"square": np.ones((2, 2)), "head": np.ones((2, 2)), "two_heads": np.ones(4)}
    initial = {"square": np.zeros((2, 2)), "head": np.zeros((2, 3)), "two_heads": np.zeros(6)}
    merged = merge_variables(pretrained, initial, [(2, 3)])
    assert merged.variables["square"].tolist() == [[1, 1], [1, 1]]
    assert merged.variables["head"].tolist() == [[1, 1, 0], [1, 1, 0]]
    assert merged.variables["two_heads"].tolist() == [0] * 6
    assert merged.loaded == ["square"]
    assert merged.extended == ["head"]
    assert merged.initialized == ["two_heads"]
    assert merged.loaded_fraction == 8 / 16


def test_merge_variables_lists_added_removed_and_reshaped_arrays():
    pretrained = {"params": {"scale": np.float64(2), "old": np.ones(2), "rank": np.ones(2)}}
    initial = {"params": {"scale": np.float32(0), "new": np.zeros(2), "rank": np.zeros((2, 1))}}
    merged = merge_variables(pretrained, initial)
    assert merged.variables["params"]["scale"] == 2
    assert merged.variables["params"]["scale"].dtype == np.float32
    assert merged.initialized == ["params/new", "params/rank"]
    assert merged.unused == ["params/old", "params/rank"]
