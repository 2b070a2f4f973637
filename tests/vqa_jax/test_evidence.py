"""Tests of the evidence grid, the span logits and the evidence loss."""

import jax
import numpy as np
import pytest

from tests.helpers.tiny_runs import assert_close, make_random_batch
from vqa_jax.evidence import (
    CANDIDATE_SPANS,
    GRID_STEP_COUNT,
    GroundedOutputs,
    compute_evidence_loss,
    compute_span_logits,
    resample_to_grid,
    select_evidence_windows,
    with_attention,
)

# One video with 4 valid clips of 8, without targets, as in prediction.
PADDED_BATCH = make_random_batch([0])._replace(clip_mask=np.arange(8)[None] < 4, target={})


def test_resample_to_grid_covers_grid_with_valid_clips():
    values = np.array([[[1.0, 2, 3, 4, 9, 9, 9, 9]]])
    resampled = jax.jit(resample_to_grid)(values, PADDED_BATCH)
    assert_close(resampled[0, 0], np.repeat([1, 2, 3, 4], GRID_STEP_COUNT // 4))


def test_select_evidence_windows_follows_attention():
    second_clip_attention = np.eye(8)[None, None, 1]
    outputs = jax.jit(with_attention)(np.zeros((1, 3)), second_clip_attention, PADDED_BATCH)
    start, end, _ = np.asarray(jax.jit(select_evidence_windows)(outputs, np.array([[2]])))[0, 0]
    assert 0.25 <= start < end <= 0.5
    assert end - start >= 0.25 - 2 / GRID_STEP_COUNT


def test_compute_span_logits_adds_mean_start_and_end():
    scores = np.random.default_rng(0).standard_normal((3, 1, GRID_STEP_COUNT), np.float32)
    inside_scores, start_scores, end_scores = scores[:, 0]
    expected = [
        inside_scores[first:stop].mean() + start_scores[first] + end_scores[stop - 1]
        for first, stop in (CANDIDATE_SPANS * GRID_STEP_COUNT).astype(int)
    ]
    assert_close(jax.jit(compute_span_logits)(*scores)[0], np.array(expected))


@pytest.fixture(scope="module")
def evidence_losses():
    """Three labels' losses, where answer 0 attends to the first half and answer 1 to the second."""
    half_step_count = GRID_STEP_COUNT // 2
    attention = np.repeat(np.eye(2), half_step_count, axis=1) / half_step_count
    outputs = GroundedOutputs(np.zeros((3, 2)), np.stack([attention] * 3))
    answer_ids = np.array([0, 1, 1])
    windows = np.array([[[0, 0.25], [0.25, 0.5]], [[0, 0.5], [0, 0]], [[0, 0], [0, 0]]])
    return np.asarray(jax.jit(compute_evidence_loss)(outputs, answer_ids, windows))


def test_compute_evidence_loss_scores_attention_of_true_answer(evidence_losses):
    matching_loss, disjoint_loss, _ = evidence_losses
    assert matching_loss == pytest.approx(np.log(GRID_STEP_COUNT // 2), abs=1e-4)
    assert disjoint_loss > 10


def test_compute_evidence_loss_is_zero_without_windows(evidence_losses):
    assert evidence_losses[2] == 0
