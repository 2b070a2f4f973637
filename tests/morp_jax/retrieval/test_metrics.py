import numpy as np
import pytest

from morp_jax.retrieval.metrics import TopVideoAccumulator, score_retrieval
from tests.helpers.synthetic_moments import (
    QUERY_COUNT,
    fit_retriever_task,
    make_event_split,
    measure_peak_bytes,
)


def test_score_retrieval_memory_is_linear_in_video_count():
    task, preprocessor = fit_retriever_task(make_event_split(20, 30))
    aligned_columns = slice(QUERY_COUNT)

    def predict_split(split):
        return [{"pred_relevant_windows": [[0, 1, 1]]}] * len(split.labels)

    peak_bytes = []
    for video_count in (200, 800):
        split = make_event_split(video_count, 10)
        embeddings = task.embed_queries(split, preprocessor)
        arguments = (task.retriever, embeddings, task.chunking_config, aligned_columns)
        peak_bytes.append(measure_peak_bytes(score_retrieval, split, *arguments, predict_split))
    assert peak_bytes[1] < 4.5 * peak_bytes[0]


@pytest.mark.parametrize("distinct_score_count", [1, 3, 40, 10_000])
def test_top_video_accumulator_matches_full_ranking(distinct_score_count):
    rng = np.random.default_rng(0)
    scores = rng.integers(distinct_score_count, size=(50, 330)).astype(np.float32)
    true_video_indices = rng.integers(330, size=50)
    accumulator = TopVideoAccumulator(50)
    for start in range(0, 330, 64):
        accumulator.add_videos(scores[:, start : start + 64], true_video_indices)

    expected_indices = np.argsort(-scores, kind="stable")[:, :100]
    np.testing.assert_array_equal(accumulator.video_indices, expected_indices)
    true_scores = scores[np.arange(50), true_video_indices, None]
    better_counts = (scores > true_scores).sum(axis=1)
    tie_counts = (scores == true_scores).sum(axis=1)
    for rank in (1, 10, 100):
        expected_hits = ((rank - better_counts) / tie_counts).clip(0, 1).sum()
        assert accumulator.count_hits(rank) == pytest.approx(expected_hits)
