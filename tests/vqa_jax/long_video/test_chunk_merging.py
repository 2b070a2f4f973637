"""Tests of merging the predictions for a video of 1,200 seconds and its 74 chunks of 32 seconds."""

from typing import NamedTuple

import numpy as np
import pytest

from vqa_jax.long_video.chunk_merging import AnswerPrediction, merge_chunk_predictions

CHUNK_COUNT = 74
CHUNK_BOUNDS = [(16 * index, 16 * index + 32) for index in range(CHUNK_COUNT)]
ROW_BOUNDS = np.array([(0, 1200), *CHUNK_BOUNDS], float)


class RowPrediction(NamedTuple):
    """A prediction of two classes, with the same window for both."""

    probability: float  # Of class 0.
    expected_iou: float
    window: tuple[float, float] | None = None  # By default, 9 seconds inside each edge of the row.


BACKGROUND = RowPrediction(0.5, 0.4)


def merge_rows(whole_video, chunks, background=BACKGROUND, has_negative=False):
    """Returns the best class and its window. Class 1 is "no" if `has_negative`.

    `chunks` maps a chunk's index to its prediction. All other chunks predict `background`.
    """
    rows = [whole_video] + [chunks.get(index, background) for index in range(CHUNK_COUNT)]
    probabilities = np.array([[row.probability, 1 - row.probability] for row in rows])
    windows = []
    for row, (start, end) in zip(rows, ROW_BOUNDS):
        window = row.window or (start + 9, end - 9)
        windows.append([[*window, row.expected_iou]] * 2)
    classes = np.argsort(-probabilities)
    predictions = AnswerPrediction(-np.sort(-probabilities), classes, np.array(windows))
    merged = merge_chunk_predictions(predictions, ROW_BOUNDS, (classes == 1) & has_negative)
    return merged.classes[0], merged.windows[0, :2].tolist()


def test_merge_takes_window_from_chunk_that_contains_event():
    chunks = {
        9: RowPrediction(0.99, 0.8, (174, 176)),
        10: RowPrediction(0.98, 0.8, (174, 180)),
        11: RowPrediction(0.98, 0.8, (176, 180)),
        50: RowPrediction(0.02, 0.4),
    }
    assert merge_rows(RowPrediction(0.4, 0.4), chunks) == (0, [174, 180])


def test_merge_joins_chunks_of_long_event():
    chunks = {
        index: RowPrediction(0.98, 0.7, (max(16 * index, 170), 16 * index + 32))
        for index in range(9, 30)
    }
    assert merge_rows(RowPrediction(0.9, 0.5), chunks) == (0, [170, 496])


@pytest.mark.parametrize(("whole_video_probability", "expected_class"), [(0.9, 0), (0.1, 1)])
def test_merge_breaks_tie_with_whole_video(whole_video_probability, expected_class):
    chunks = {5: RowPrediction(0.999, 0.7), 60: RowPrediction(0.002, 0.7)}
    best_class, _ = merge_rows(RowPrediction(whole_video_probability, 0.5), chunks)
    assert best_class == expected_class


@pytest.mark.parametrize(("peak_probability", "expected_class"), [(0.998, 0), (0.9, 1)])
def test_merge_answers_yes_only_if_mean_odds_exceed_one(peak_probability, expected_class):
    chunks = {5: RowPrediction(peak_probability, 0.7)}
    background = RowPrediction(0.001, 0.5)
    best_class, _ = merge_rows(RowPrediction(0.01, 0.5), chunks, background, has_negative=True)
    assert best_class == expected_class
