import dataclasses

import numpy as np
import pytest

from core_jax.audit import Audit
from core_jax.schema import Moment
from morp_jax.predictions import MomentPrediction
from morp_jax.task import Moments
from tests.helpers.synthetic_moments import (
    fit_retriever_task,
    make_event_split,
    make_rated_label,
    make_single_video_split,
    measure_peak_bytes,
)

TASK = Moments(chunk_seconds=60.0, max_unchunked_seconds=90.0)


def test_stored_keys_list_every_json_field():
    field_names = [field.name for field in dataclasses.fields(Moments)]
    assert field_names == [*Moments.stored_keys, "arrays"]


@pytest.mark.parametrize(
    ("window", "expected_shrunk_window"),
    [
        ((100, 400), (100, 400)),  # Both boundaries lie outside the chunk, so neither can move.
        ((0, 70), (3, 70)),
        ((530, 600), (530, 597)),
        ((200, 220), (203, 217)),
    ],
)
def test_build_audit_columns_uses_times_of_whole_video(window, expected_shrunk_window):
    split = make_single_video_split(600, [Moment(0, "a", "a cat", (window,))])
    chunks = TASK.for_training(split, np.random.default_rng(0))
    windows = TASK.targets(chunks)["windows"]
    shrunk_windows = windows.with_flat_values(windows.flat_values + np.array([3, -3]) / 60)
    for audit_windows, expected in [(None, window), (shrunk_windows, expected_shrunk_window)]:
        columns = TASK.build_audit_columns(chunks, Audit(np.zeros(0), [], audit_windows))[0]
        assert (columns["start"], columns["end"]) == window
        assert (columns["new_start"], columns["new_end"]) == expected


@pytest.mark.parametrize(
    ("duration", "label", "expected_count"),
    [
        (5.9, Moment(0, "a", "a cat"), 2),  # QVHighlights' scorer counts only whole clips.
        (7200, Moment(0, "a", "a cat"), 3600),
        (600, Moment(0, "a", "a cat", ((0, 2),)), 300),
        (7200, Moment(0, "a", "a cat", ((0, 2),)), 0),
        (7200, make_rated_label([[1]] * 9, ((0, 2),)), 9),
    ],
)
def test_format_moment_predictions_scores_whole_clips(duration, label, expected_count):
    prediction = MomentPrediction(np.zeros((0, 3)), None, saliency=np.zeros(8))
    split = make_single_video_split(duration, [label])
    [record] = TASK.format_moment_predictions([prediction], split)
    assert len(record.get("pred_saliency_scores", ())) == expected_count


def test_partition_split_keeps_prediction_memory_linear_in_duration(monkeypatch):
    monkeypatch.setattr("core_jax.splits.chunks.MAX_CHUNKS_PER_PARTITION", 300)
    task, preprocessor = fit_retriever_task(make_event_split(20, 30))
    peak_bytes = []
    for duration in (400, 1600):
        split = make_event_split(1, duration, events_per_video=duration // 20)
        parts = task.partition_split(split)
        assert [label for part in parts for label in part.labels] == split.labels
        largest_part = max(parts, key=lambda part: len(part.labels))
        peak_bytes.append(measure_peak_bytes(task.for_prediction, largest_part, preprocessor))
    assert peak_bytes[1] < 4 * peak_bytes[0]
