"""Tests of the selection of a question's clip and chunks, and of `QA` on the resulting splits."""

import numpy as np
import pytest

from core_jax.audit import Audit
from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.schema import Pair
from vqa_jax.evidence import EVIDENCE_TARGET_KEY
from vqa_jax.long_video.chunk_merging import AnswerPrediction
from vqa_jax.long_video.chunking import QuestionChunking
from vqa_jax.task import QA


def make_split(labels, duration=30.0, fps=1):
    """Returns a split of one video, in which each row's feature is its start time."""
    frames = np.arange(duration * fps or 8)[:, None] / fps
    durations = np.array([duration])
    row_counts = np.array([len(frames)])
    video_index = np.zeros(len(labels), np.int32)
    sentences = np.zeros((len(labels), 0))
    return Split(
        "test", ["v"], durations, row_counts, labels, video_index, sentences, lambda _: frames
    )


def make_pair(answer="red", **fields):
    return Pair(0, "v", "what next", answer, **fields)


def read_row_times(split):
    """Returns the start times of the feature rows that the model receives for each label."""
    return [split.frames(video)[:, 0].tolist() for video in split.video_index]


@pytest.fixture
def clipped_split():
    """A prediction split of one question on seconds 10 to 20, and one on all 30 seconds."""
    labels = [make_pair(clip=(10, 20), evidence=((12, 15),)), make_pair(evidence=((15, 30),))]
    return QA(["red", "blue"]).for_prediction(make_split(labels, fps=2), None)


def test_chunking_selects_rows_of_each_clip():
    clips = [(1, 4), (15.6, 18.6), (28, 99), (7.1, 7.2), None]
    split = make_split([make_pair(clip=clip) for clip in clips])
    prediction_split = QuestionChunking().make_prediction_split(split)
    training_split = QuestionChunking().make_training_split(split, np.random.default_rng(0))
    expected = [[1, 2, 3], [16, 17, 18], [28, 29], [7], list(range(30))]
    assert read_row_times(prediction_split) == expected
    assert read_row_times(training_split) == expected


@pytest.mark.parametrize(
    ("clip", "duration", "message"),
    [((30, 40), 30, "not an interval"), ((5, 2), 30, "not an interval"), ((1, 2), 0, "duration")],
)
def test_chunking_rejects_clip_without_rows(clip, duration, message):
    split = make_split([make_pair(clip=clip)], duration)
    with pytest.raises(UserError, match=message):
        QuestionChunking().make_prediction_split(split)


@pytest.mark.parametrize("evidence", [(), ((3, 11),)])
def test_fit_does_not_chunk_short_videos(evidence):
    split = make_split([make_pair(evidence=evidence)])
    chunking = QuestionChunking.fit(split)
    assert chunking == (30, 45)
    assert chunking.make_training_split(split, np.random.default_rng(0)) is split
    assert chunking.make_prediction_split(split) is split


def test_make_training_split_selects_chunk_with_evidence():
    labels = [make_pair(evidence=((start, start + 6),)) for start in (0, 500, 1194)]
    split = make_split([*labels, make_pair("No"), make_pair()], 1200)
    chunking = QuestionChunking.fit(split)
    assert chunking == (72, 108)
    bounds = chunking.make_training_split(split, np.random.default_rng(0)).compute_label_bounds()
    assert np.diff(bounds)[:, 0] == pytest.approx([72, 72, 72, 72, 1200])
    for label, (start, end) in zip(labels, bounds):
        assert start <= label.evidence[0][0] < label.evidence[0][1] <= end


def test_partition_split_bounds_chunk_count(monkeypatch):
    monkeypatch.setattr("core_jax.splits.chunks.MAX_CHUNKS_PER_PARTITION", 200)
    task = QA(["red"], chunk_seconds=32, max_unchunked_seconds=48)
    parts = task.partition_split(make_split([make_pair()] * 8, 1200))
    assert [len(part.labels) for part in parts] == [2, 3, 3]  # Each label has 74 chunks.


def test_targets_convert_evidence_to_clip_fractions(clipped_split):
    windows = QA(["red", "blue"]).targets(clipped_split)[EVIDENCE_TARGET_KEY]
    assert windows.flat_values == pytest.approx(np.array([[0.2, 0.5], [0.5, 1]]))


def test_ranked_converts_evidence_to_video_seconds(clipped_split):
    windows = np.full((2, 1, 3), [0.2, 0.5, 0.9])
    decoded = AnswerPrediction(np.ones((2, 1)), np.zeros((2, 1), int), windows)
    ranked = QA(["red", "blue"]).ranked(decoded, clipped_split)
    assert [answers[0].evidence for answers in ranked] == [(12, 15, 0.9), (6, 15, 0.9)]


def test_build_audit_columns_includes_clips(clipped_split):
    audit = Audit(np.zeros(2), ["kept"] * 2)
    rows = QA(["red", "blue"]).build_audit_columns(clipped_split, audit)
    assert [(row["clip_start"], row["clip_end"]) for row in rows] == [(10, 20), (None, None)]
