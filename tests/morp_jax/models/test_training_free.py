"""Training-free search on z-score curves whose events are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core_jax.temporal_iou import compute_iou
from morp_jax.models.training_free import Search, compute_motion_scores, select_span_by_expected_iou
from morp_jax.retrieval.retriever import Retriever


def make_curve(frame_count, *events, noise_std=0.0):
    """Returns a curve with mean -0.5, plus each event, which is (start, end, height)."""
    curve = np.random.default_rng(0).normal(-0.5, noise_std, frame_count)
    for start, end, height in events:
        curve[start:end] += height
    return curve


def select_top_span(curve, motion_scores=None, frame_seconds=0.5):
    if motion_scores is None:
        motion_scores = np.zeros(len(curve))
    spans, _ = Search().select_spans(curve, motion_scores, frame_seconds, max_count=1)
    return spans[0]


@pytest.mark.parametrize(
    ("frame_count", "start", "end"),
    [(40, 0, 5), (40, 33, 40), (40, 4, 36), (256, 250, 256), (7200, 300, 303), (7200, 200, 3000)],
)
def test_select_spans_finds_event_of_any_length_and_position(frame_count, start, end):
    span = select_top_span(make_curve(frame_count, (start, end, 3.5), noise_std=0.3))
    assert compute_iou(span, np.array([start, end])) >= 0.9


def test_select_spans_ignores_single_outlier_frames():
    curve = make_curve(100, (20, 40, 3), (30, 31, -3), (70, 71, 3.5))
    assert select_top_span(curve).tolist() == [20, 40]


def test_select_spans_prefers_event_to_surrounding_scene():
    scene = (100, 160, 1.7)
    event = (120, 128, 2.5)
    assert select_top_span(make_curve(1200, scene, event, noise_std=0.1)).tolist() == [120, 128]
    scene_span = select_top_span(make_curve(1200, scene, noise_std=0.1))
    assert compute_iou(scene_span, np.array([100, 160])) > 0.9


def test_select_spans_finds_event_that_fills_video():
    start, end = select_top_span(make_curve(400, (0, 400, 5), noise_std=0.2))
    assert end - start > 380


@pytest.mark.parametrize("frame_count", [1, 2, 50])
def test_select_spans_returns_whole_video_for_constant_curve(frame_count):
    spans, _ = Search().select_spans(make_curve(frame_count), np.zeros(frame_count), 0.5, 10)
    assert spans.tolist() == [[0, frame_count]]


def test_select_spans_uses_motion_if_similarity_is_uninformative():
    frames = np.ones((60, 4))
    frames[30:44] += np.random.default_rng(0).normal(size=(14, 4))
    start, end = select_top_span(make_curve(60, noise_std=0.02), compute_motion_scores(frames, 0.5))
    # The evidence is weak, so the span with the highest expected IoU is wider than the motion.
    assert 22 <= start <= 30
    assert 44 <= end <= 52


def test_select_spans_is_symmetric_in_time():
    curve = make_curve(32, (5, 12, 0.5), noise_std=0.3)
    span = select_top_span(curve, frame_seconds=1)
    reversed_span = select_top_span(curve[::-1], frame_seconds=1)
    np.testing.assert_allclose(span, 32 - reversed_span[::-1], rtol=0, atol=1)


def test_select_span_by_expected_iou_can_prefer_less_probable_span():
    spans = np.array([[0, 6], [2, 8], [4, 10], [20, 26]])
    span, expected_iou = select_span_by_expected_iou(spans, np.log([0.25, 0.2, 0.25, 0.3]))
    assert span.tolist() == [2, 8]
    assert expected_iou == pytest.approx(0.2 + 0.5 * 0.5, abs=0.01)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 150), st.floats(0.1, 500), st.integers(0, 99))
def test_search_returns_ranked_disjoint_windows_inside_video(frame_count, duration, seed):
    rng = np.random.default_rng(seed)
    retriever = Retriever.from_reference_embeddings(rng.normal(size=(9, 5)))
    query_embeddings = retriever.embed_queries(rng.normal(size=(1, 5)))
    frames = rng.normal(size=(frame_count, 5))
    [prediction] = Search()(frames, duration, query_embeddings, retriever)

    windows = prediction.windows
    assert 1 <= len(windows) <= 10
    assert (np.diff(windows[:, 2]) <= 0).all()
    boundaries = windows[np.argsort(windows[:, 0]), :2]
    assert (boundaries[:, 0] < boundaries[:, 1]).all()
    assert (np.diff([0, *boundaries.ravel(), duration + 1e-9]) >= 0).all()
    assert 0 <= prediction.presence_probability <= 1
    assert len(prediction.saliency) == frame_count
