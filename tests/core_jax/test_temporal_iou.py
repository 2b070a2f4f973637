import jax
import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from core_jax.temporal_iou import compute_iou

SPAN_STRATEGY = st.tuples(st.integers(0, 20), st.integers(0, 20)).map(sorted)


@seed(0)
@given(SPAN_STRATEGY, SPAN_STRATEGY, st.sampled_from([0, 1]))
def test_compute_iou_matches_set_iou(first_span, second_span, slack):
    first_cells = set(range(first_span[0], first_span[1] + slack))
    second_cells = set(range(second_span[0], second_span[1] + slack))
    expected = len(first_cells & second_cells) / max(len(first_cells | second_cells), 1)
    iou = compute_iou(np.array(first_span, float), np.array(second_span, float), slack)
    assert iou == pytest.approx(expected)


def test_compute_iou_mixes_traced_and_numpy_arrays():
    spans = np.array([[0.0, 2.0], [1.0, 4.0], [3.0, 3.0]], np.float32)
    expected = [[1, 0.25, 0], [0.25, 1, 0], [0, 0, 0]]
    first_traced = jax.jit(lambda traced: compute_iou(traced[:, None], spans))
    second_traced = jax.jit(lambda traced: compute_iou(spans[:, None], traced))
    np.testing.assert_allclose(first_traced(spans), expected)
    np.testing.assert_allclose(second_traced(spans), expected)


def test_compute_iou_has_finite_gradient_for_empty_union():
    empty_span = np.array([3.0, 3.0], np.float32)
    assert np.isfinite(jax.jit(jax.grad(compute_iou))(empty_span, empty_span)).all()
