"""Highlights in long videos, with a mock model that only ranks the clips within its input."""

import dataclasses
import types

import numpy as np
import pytest

from core_jax.data.examples import Examples
from core_jax.data.extra_fields import infer_field_specs
from core_jax.data.preprocessing import Preprocessor
from core_jax.data.resampling import resample_frames
from core_jax.temporal_iou import compute_iou
from morp_jax.long_video.chunking import ChunkingConfig
from morp_jax.long_video.multiscale import build_rating_training_chunks
from morp_jax.metrics import score
from morp_jax.task import DecodedMoments, Moments
from tests.helpers.synthetic_moments import make_rated_label, make_single_video_split

TASK = Moments(has_windows=False, chunk_seconds=60.0, max_unchunked_seconds=90.0)


def make_rated_split(duration, highlight_windows):
    """Returns one video with a row for each 2 s, whose only column is its rating plus noise."""
    times = np.arange(0, duration, 2)
    ratings = sum((start <= times) & (times < end) for start, end in highlight_windows)[:, None]
    frames = ratings + np.random.default_rng(0).normal(0, 0.05, ratings.shape)
    return make_single_video_split(duration, [make_rated_label(ratings.tolist())], frames)


def predict_record(split, task):
    """Returns the merged prediction of the mock model for the only label of `split`."""
    chunks = task.for_prediction(split, None)
    assert chunks.duration_seconds.max() <= task.max_unchunked_seconds
    clips = np.array(
        [resample_frames(chunks.frames(index), 30)[:, 0] for index in chunks.video_index]
    )
    saliency = 1 / (1 + np.exp(2 - 10 * (clips - clips.mean(axis=1, keepdims=True))))
    windows = np.tile([0, 0.5, 0.9], (len(clips), 1, 1)) if task.has_windows else None
    [record] = task.ranked(DecodedMoments(windows, saliency), chunks)
    return record


@pytest.mark.parametrize(
    ("duration", "highlight_windows"),
    [
        (60, [(20, 32)]),
        (1200, [(300, 700)]),
        (1200, [(500, 520)]),
        (1200, [(100, 120), (500, 900)]),
        (18_000, [(3000, 3020), (9000, 10_500)]),
    ],
)
def test_multiscale_saliency_finds_highlights_of_any_length(duration, highlight_windows):
    split = make_rated_split(duration, highlight_windows)
    record = predict_record(split, TASK)
    assert score(split.labels, {0: record})["HL-mAP"] > 97
    windows = np.array(record["pred_relevant_windows"])[: len(highlight_windows), None, :2]
    assert compute_iou(windows, np.array(highlight_windows)).max(axis=0).min() > 0.8


def test_multiscale_saliency_leaves_predicted_windows_unchanged():
    split = make_rated_split(1200, [(100, 120), (500, 900)])
    single_level_task = dataclasses.replace(TASK, has_windows=True)
    record = predict_record(split, dataclasses.replace(single_level_task, has_ratings=True))
    assert score(split.labels, {0: record})["HL-mAP"] > 97
    expected_windows = predict_record(split, single_level_task)["pred_relevant_windows"]
    assert record["pred_relevant_windows"] == expected_windows


def test_build_rating_training_chunks_crops_ratings_to_chunk():
    split = make_rated_split(3600, [(1000, 1010), (2000, 2900)])
    config = ChunkingConfig.from_split(split)
    assert config == (256, 384)  # 128 clips of 2 s.
    chunks = build_rating_training_chunks(split, config)
    assert set(chunks.row_counts) == {128, 512, 1800}
    for label, chunk_index in zip(chunks.labels, chunks.video_index):
        expected = resample_frames(chunks.frames(chunk_index).round(), 128)
        np.testing.assert_allclose(label.fields["saliency_scores"], expected, atol=1e-6)


def test_build_rating_training_chunks_returns_short_videos_unchanged():
    split = make_rated_split(380, [(20, 32)])
    assert build_rating_training_chunks(split, ChunkingConfig.from_split(split)) is split


def test_examples_store_ratings_once_for_all_chunks():
    split = make_rated_split(1200, [(20, 32)])
    preprocessor = dataclasses.replace(
        Preprocessor.fit(split, 8, True), field_specs=infer_field_specs(split.labels)
    )
    chunks = TASK.for_prediction(split, preprocessor)
    clip_loader = types.SimpleNamespace(split=chunks, preprocessor=preprocessor)
    ratings = Examples.from_clip_loader(clip_loader, {}, None).target["saliency_scores"]
    assert ratings.shape == (len(chunks.labels), 600, 1)
    assert len(ratings.values) == 600
