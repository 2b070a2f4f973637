import jax
import numpy as np
import pytest

from core_jax.data.preprocessing import Standardizer, UnscaledFeatures
from core_jax.temporal_iou import compute_iou
from morp_jax.models.span import Span, build_candidate_spans, build_readout_matrix
from tests.helpers.tiny_runs import make_random_batch, make_random_variables

TINY_MODEL = Span(vocabulary=10, members=2, width=8)


@pytest.mark.parametrize("clip_count", [32, 128])
def test_build_candidate_spans_approximates_every_span(clip_count):
    candidate_spans = build_candidate_spans(clip_count)
    assert len(candidate_spans) < 25 * clip_count
    sampled_spans = np.column_stack(np.triu_indices(clip_count + 1, 1))[::7]
    assert compute_iou(sampled_spans[:, None], candidate_spans).max(axis=1).min() > 0.85


def test_build_readout_matrix_adds_boundary_and_inside_evidence():
    evidence = np.random.default_rng(0).normal(size=(8, 4))
    expected = [
        evidence[start, 0]
        + evidence[end - 1, 1]
        + evidence[start:end, 2].mean()
        + evidence[start:end, 3].sum() / 2
        for start, end in build_candidate_spans(8)
    ]
    np.testing.assert_allclose(evidence.ravel() @ build_readout_matrix(8), expected, atol=1e-5)


@pytest.mark.parametrize(("aligned_columns", "expected"), [(slice(1, 6), True), (None, False)])
def test_span_has_cosine_layer_only_with_aligned_stream(aligned_columns, expected):
    batch = make_random_batch([1, 0, 1])
    unscaled = UnscaledFeatures(
        Standardizer.fit(batch.clips[0]), Standardizer.fit(batch.sentence), aligned_columns
    )
    variables = make_random_variables(TINY_MODEL.clone(unscaled=unscaled), batch)
    assert ("cosine" in variables["params"]["members"]) == expected


def test_span_reconstruction_penalty_uses_only_clips_of_moment():
    batch = make_random_batch([0])._replace(target={"windows": np.float32([[[0.25, 0.5]]])})
    variables = make_random_variables(TINY_MODEL, batch)

    def compute_penalty(clips, variables, batch):
        return TINY_MODEL.apply(variables, batch._replace(clips=clips)).penalty.sum()

    gradient = np.asarray(jax.jit(jax.grad(compute_penalty))(batch.clips, variables, batch))
    assert np.flatnonzero(np.abs(gradient[0]).sum(axis=1)).tolist() == [2, 3]
    assert jax.eval_shape(TINY_MODEL.apply, variables, batch._replace(target={})).penalty is None
