import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from core_jax.schema import Moment
from morp_jax.metrics import per_label, score

WINDOW_STRATEGY = st.builds(
    lambda start, length: (start, start + length), st.integers(0, 12), st.integers(1, 8)
)
SCORED_WINDOW_STRATEGY = st.builds(
    lambda window, window_score: (*window, window_score), WINDOW_STRATEGY, st.integers(0, 5)
)
# The true windows and the predicted windows of one label.
CASE_STRATEGY = st.tuples(
    st.lists(WINDOW_STRATEGY, min_size=1, max_size=3), st.lists(SCORED_WINDOW_STRATEGY, max_size=12)
)


def compute_reference_iou(first_window, second_window):
    first_cells = set(range(*first_window[:2]))
    second_cells = set(range(*second_window[:2]))
    return len(first_cells & second_cells) / len(first_cells | second_cells)


def compute_reference_top_iou(true_windows, predicted_windows, rank):
    ious = (
        compute_reference_iou(predicted_window, true_window)
        for predicted_window in predicted_windows[:rank]
        for true_window in true_windows
    )
    return max(ious, default=0)


def compute_reference_average_precision(true_windows, predicted_windows, threshold):
    unmatched_windows = list(true_windows)
    hits = []
    for window in sorted(predicted_windows[:10], key=lambda window: -window[2]):
        ious = [compute_reference_iou(window, true_window) for true_window in unmatched_windows]
        is_hit = max(ious, default=0) >= threshold
        hits.append(is_hit)
        if is_hit:
            del unmatched_windows[np.argmax(ious)]
    precision = [sum(hits[: rank + 1]) / (rank + 1) for rank in range(len(hits))]
    interpolated = [max(precision[rank:]) for rank, is_hit in enumerate(hits) if is_hit]
    return sum(interpolated) / len(true_windows)


@seed(0)
@settings(deadline=None)
@given(st.lists(CASE_STRATEGY, min_size=1, max_size=4))
def test_score_matches_reference_implementation(cases):
    labels = [Moment(qid, "v", "q", tuple(windows)) for qid, (windows, _) in enumerate(cases)]
    predictions = {qid: windows for qid, (_, windows) in enumerate(cases)}
    metrics = score(labels, predictions)

    top_iou = {
        rank: np.array([compute_reference_top_iou(*case, rank) for case in cases])
        for rank in (1, 5)
    }
    np.testing.assert_allclose(per_label(labels, predictions), top_iou[1])
    assert metrics["mIoU"] == pytest.approx(100 * np.mean(top_iou[1]))
    for rank, iou in top_iou.items():
        for threshold in (0.3, 0.5, 0.7):
            assert metrics[f"R{rank}@{threshold}"] == pytest.approx(100 * np.mean(iou >= threshold))
    average_precisions = [
        compute_reference_average_precision(*case, percent / 100)
        for case in cases
        for percent in range(50, 100, 5)
    ]
    assert metrics["mAP"] == pytest.approx(100 * np.mean(average_precisions))


def test_score_matches_worked_example():
    labels = [Moment(qid, "v", "q", ((0, 9),)) for qid in ("short", "missing", "nan", "empty")]
    predictions = {"short": np.array([[0, 4, 1]]), "nan": [[np.nan, 9, 1]], "empty": []}
    metrics = score(labels, predictions)
    assert (metrics["count"], metrics["missing"]) == (4, 2)
    assert metrics["mIoU"] == pytest.approx(25 * 4 / 9)
    assert metrics["mIoU+1s"] == pytest.approx(25 * 5 / 10)
    assert (metrics["R1@0.5"], metrics["R1@0.5+1s"]) == (0, 25)
