import numpy as np
import pytest

from morp_jax.spans import build_span_grid


@pytest.mark.parametrize("clip_count", [1, 7, 16, 17, 100, 129])
def test_build_span_grid_matches_filtered_dense_grid(clip_count):
    starts, ends = np.triu_indices(clip_count + 1, 1)
    strides = 2 ** np.ceil(np.log2(np.maximum((ends - starts) / 16, 1)))
    is_on_grid = (starts % strides == 0) & ((ends % strides == 0) | (ends == clip_count))
    expected = np.column_stack([starts, ends])[is_on_grid]
    assert build_span_grid(clip_count, 16).tolist() == expected.tolist()
