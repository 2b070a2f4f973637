import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from morp_jax.metrics import score
from tests.helpers.synthetic_moments import make_rated_label


def make_predictions(*curves):
    return {qid: {"pred_saliency_scores": curve} for qid, curve in enumerate(curves)}


def compute_reference_average_precision(is_highlight, scores):
    hit_counts = []
    precisions = []
    for threshold in sorted(set(scores), reverse=True):
        hits = [is_hit for is_hit, value in zip(is_highlight, scores) if value >= threshold]
        hit_counts.append(sum(hits))
        precisions.append(sum(hits) / len(hits))
    recall_steps = np.flatnonzero(np.diff(hit_counts, prepend=0))
    return np.mean([max(precisions[index:]) for index in recall_steps] or [0])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-2, 2)), min_size=1, max_size=9))
def test_qvhighlights_map_matches_reference_implementation_with_ties(clips):
    # A highest rating from 2 to 4 selects QVHighlights' levels.
    ratings, scores = zip((2, 0), *clips)
    label = make_rated_label([[rating] for rating in ratings], ((0, 2),))
    metrics = score([label], make_predictions(list(scores)))
    expected = compute_reference_average_precision([rating >= 3 for rating in ratings], scores)
    assert metrics["HL-min-Good-mAP"] == pytest.approx(100 * expected)
    assert "mIoU" not in metrics


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 1), (0, 100), (0.2, 0.9)])
@pytest.mark.parametrize("windows", [(), ((0, 8),)])
def test_perfect_saliency_scores_100_on_any_scale(low, high, windows):
    ratings = [high] * 4 + [low] * 2
    label = make_rated_label([[rating] for rating in ratings], windows)
    assert score([label], make_predictions(ratings))["HL-mAP"] == 100


@pytest.mark.parametrize(
    ("scores", "metric", "expected"),
    [
        ([0, 1, 0], "HL-min-VeryGood-Hit1", 100),  # One rater is enough for a hit.
        ([0, 1, 0], "HL-min-Fair-mAP", pytest.approx(200 / 3)),
        ([0, 1, 0, 2], "HL-min-Fair-Hit1", 0),  # The top clip is past the end of the video.
    ],
)
def test_qvhighlights_metrics_match_worked_example(scores, metric, expected):
    label = make_rated_label([[4, 0, 2]], ((2, 4),), relevant_clip_ids=[1], clip_count=3)
    assert score([label], make_predictions(scores))[metric] == expected


def test_youtube_highlights_map_is_mean_of_domain_means():
    labels = [
        make_rated_label([[1], [0], [1]], qid=0, domain="dog"),  # (1 + 1) / 4 + (1/2 + 2/3) / 4
        make_rated_label([[0], [0], [0]], qid=1, domain="dog"),
        make_rated_label([[0], [0], [1]], qid=2, domain="ski"),  # (0 + 1/3) / 2
        make_rated_label([[1], [0], [0]], qid=3, domain="surf"),  # It has no prediction.
    ]
    metrics = score(labels, make_predictions([3, 2, 1], [3, 2, 1], [3, 2, 1]))
    dog_map = 100 * 19 / 24 / 2
    ski_map = 100 / 6
    expected = {
        "count": 4,
        "missing": 1,
        "domain/dog": dog_map,
        "domain/ski": ski_map,
        "domain/surf": 0,
        "HL-mAP": (dog_map + ski_map) / 3,
    }
    assert metrics == pytest.approx(expected)


def test_tvsum_map_scores_top_five_clips_against_lower_median():
    # The sixth clip is ranked last, so it is not scored.
    rater_ratings = np.array([[1, 3, 1, 1, 2, 5], [2, 2, 2, 2, 2, 5]])
    label = make_rated_label(rater_ratings.T.tolist())
    metrics = score([label], make_predictions([6, 5, 4, 3, 2, 1]))
    assert metrics["HL-mAP"] == pytest.approx(100 * ((0 + 1 / 2) / 4 + (1 / 4 + 2 / 5) / 4) / 2)
