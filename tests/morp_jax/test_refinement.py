import functools

import jax
import numpy as np
import pytest

from morp_jax.refinement import (
    adjust_boundaries,
    compute_keep_mask,
    compute_mean_contrast,
    compute_sum_contrast,
)

FRAME_COUNT = 48
STEP = 3


def make_random_cases(case_count):
    """Returns piecewise constant curves with a little noise, and a random span for each."""
    rng = np.random.default_rng(0)
    levels = rng.random((case_count, 8)).repeat(FRAME_COUNT // 8, axis=1) ** 4
    curves = levels + 0.01 * rng.random((case_count, FRAME_COUNT))
    spans = [np.sort(rng.choice(FRAME_COUNT + 1, 2, replace=False)) for _ in range(case_count)]
    return curves.astype(np.float32), np.array(spans)


def adjust_reference_start(curve, start, end):
    original_start = start
    while end - start > STEP:
        if curve[start : start + STEP].mean() >= 0.22 * curve[start:end].mean():
            break
        start += STEP
    if start != original_start:
        return start
    while start > 0 and curve[max(start - STEP, 0) : start].mean() > 0.92 * curve[start:end].mean():
        start = max(start - STEP, 0)
    return start


def adjust_reference_span(curve, start, end):
    start = adjust_reference_start(curve, start, end)
    reversed_start = adjust_reference_start(curve[::-1], len(curve) - end, len(curve) - start)
    return [start, len(curve) - reversed_start]


def test_adjust_boundaries_matches_reference_implementation():
    curves, spans = make_random_cases(300)
    adjust_all = jax.jit(jax.vmap(functools.partial(adjust_boundaries, step=STEP)))
    adjusted = np.asarray(adjust_all(curves, spans))
    expected = [adjust_reference_span(curve, *span) for curve, span in zip(curves, spans)]
    assert adjusted.tolist() == expected
    # The cases move both boundaries in both directions.
    assert (adjusted < spans).any(axis=0).all()
    assert (adjusted > spans).any(axis=0).all()


@pytest.mark.parametrize(
    ("compute_contrast", "reduction"),
    [(compute_mean_contrast, np.mean), (compute_sum_contrast, np.sum)],
)
def test_contrast_matches_reference_implementation(compute_contrast, reduction):
    curves, spans = make_random_cases(50)
    expected = [
        reduction(curve[start:end]) / reduction(np.delete(curve, range(start, end)))
        for curve, (start, end) in zip(curves, spans)
    ]
    contrasts = jax.jit(jax.vmap(compute_contrast))(curves, spans)
    np.testing.assert_allclose(contrasts, expected, rtol=1e-4)


@pytest.mark.parametrize(("span", "expected"), [([1, 3], 0.15 / 0.03), ([4, 6], 0.01 / 0.17)])
def test_compute_sum_contrast_shifts_negative_cosines(span, expected):
    curve = np.array([-0.1, -0.02, -0.03, -0.1, -0.09, -0.1, -0.08, -0.1])
    assert jax.jit(compute_sum_contrast)(curve, np.array(span)) == pytest.approx(expected, rel=1e-4)


def test_compute_keep_mask_drops_lowest_scores():
    keep_mask = compute_keep_mask(np.array([5.0, 1, 3, 2, 4]), drop_fraction=0.4)
    assert keep_mask.tolist() == [True, False, True, False, True]
