import jax.numpy as jnp
import numpy as np

from morp_jax.nms import apply_nms


def test_apply_nms_removes_overlapping_and_empty_spans():
    spans = jnp.array([[0, 0.5], [0, 0.4], [0.5, 1], [1, 1]])
    selected = np.asarray(apply_nms(spans, jnp.array([0.5, 0.4, 0.25, 0.9]), 3, 0.5))
    assert selected[:2].tolist() == [[0, 0.5, 0.5], [0.5, 1, 0.25]]
    assert selected[2, 2] == -np.inf
