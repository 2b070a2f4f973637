"""Tests of the ratio test of Zeng et al."""

import functools

import jax
import numpy as np

from core_jax.batch import DUMMY_VIDEO_ID
from tests.helpers.tiny_runs import (
    assert_close,
    make_random_batch,
    make_random_variables,
    make_tiny_model,
)
from vqa_jax.evidence import EVIDENCE_TARGET_KEY
from vqa_jax.loss import cross_entropy
from vqa_jax.ratio_test import LOSS_EPSILON, ratio_test


def make_jitted_loss(model, variables):
    return jax.jit(lambda batch: cross_entropy(model.apply(variables, batch), batch.target))


def test_ratio_test_divides_dummy_loss_by_original_loss():
    batch = make_random_batch([0, 1, 1, 2])
    model = make_tiny_model("e_vqa")
    variables = make_random_variables(model, batch)
    zero_video_batch = batch._replace(
        clips=np.zeros_like(batch.clips),
        clip_mask=np.ones_like(batch.clip_mask),
        video_id=np.full_like(batch.video_id, DUMMY_VIDEO_ID),
    )
    compute_loss = make_jitted_loss(model, variables)
    dummy_loss = np.asarray(compute_loss(zero_video_batch))
    original_loss = np.asarray(compute_loss(batch))
    expected = (dummy_loss + LOSS_EPSILON) / (original_loss + LOSS_EPSILON)
    assert np.ptp(expected) > 0.01

    compute_ratios = functools.partial(ratio_test, model, variables)
    assert_close(jax.jit(compute_ratios)(batch), expected)
    two_device_batch = jax.tree.map(lambda array: np.stack([array, array]), batch)
    assert_close(jax.pmap(compute_ratios)(two_device_batch)[1], expected)


def test_ratio_test_excludes_evidence_loss():
    batch = make_random_batch([0, 1])
    model = make_tiny_model("e_mn")
    variables = make_random_variables(model, batch)
    evidence_target = batch.target | {EVIDENCE_TARGET_KEY: batch.target["windows"]}
    evidence_batch = batch._replace(target=evidence_target)
    assert (make_jitted_loss(model, variables)(evidence_batch)["evidence"] > 0).all()

    compute_ratios = jax.jit(functools.partial(ratio_test, model, variables))
    assert_close(compute_ratios(evidence_batch), compute_ratios(batch))
