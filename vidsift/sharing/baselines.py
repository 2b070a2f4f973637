"""Scores the constant prediction that a model card shows beside the model's scores.

The prediction is chosen on the training labels, and depends on neither the video nor the text.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from core_jax.dataset import Split
from core_jax.schema import Pair
from core_jax.temporal_iou import compute_iou
from morp_jax.highlights.metrics import PREDICTED_SALIENCY_KEY
from morp_jax.highlights.ratings import get_clip_ratings, is_rated
from morp_jax.metrics import PREDICTED_WINDOWS_KEY, has_only_ratings
from vidsift.task_registry import get_evaluator_class
from vqa_jax.answers import normalize_answer, select_frequent_answers

# The boundaries of the constant window are multiples of 1 / WINDOW_GRID_SIZE of a video.
WINDOW_GRID_SIZE = 50
# The window is chosen on at most about this many labels, evenly spaced.
MAX_WINDOW_LABELS = 5_000


class ConstantBaseline(NamedTuple):
    """A constant prediction.

    Attributes:
        description: A noun phrase that says what is predicted.
        build_record: Returns a line of a predictions file, for a label and its video's duration.
    """

    description: str
    build_record: Callable[[Any, float], dict[str, Any]]

    def score_split(self, task_name: str, split: Split) -> dict[str, Any]:
        """Returns the metrics of the built-in task `task_name` for this prediction on `split`."""
        evaluator = get_evaluator_class(task_name)
        durations = split.duration_seconds[split.video_index]
        predictions = {
            label.qid: evaluator.extract_prediction(self.build_record(label, duration))
            for label, duration in zip(split.labels, durations.tolist())
        }
        return evaluator.score(split.scored_labels, predictions, quick=True)


def fit_constant_baseline(train: Split) -> ConstantBaseline:
    """Returns the constant prediction for labels like those of `train`."""
    if isinstance(train.labels[0], Pair):
        return _fit_constant_answer(train)
    if has_only_ratings(train.labels):
        return ConstantBaseline("the same score for every clip", _build_constant_saliency)
    start, end = _fit_constant_window(train)

    def build_record(label: Any, duration: float) -> dict[str, Any]:
        windows = [[start * duration, end * duration, 1.0]]
        return {PREDICTED_WINDOWS_KEY: windows, **_build_constant_saliency(label, duration)}

    return ConstantBaseline(f"the window from {start:.0%} to {end:.0%} of each video", build_record)


def _fit_constant_answer(train: Split) -> ConstantBaseline:
    """Returns the most frequent answer or, for multiple choice, the most often correct option."""
    [frequent_answer] = select_frequent_answers((label.answer for label in train.labels), 1)
    answer_counts = collections.Counter(normalize_answer(label.answer) for label in train.labels)

    def build_record(label: Any, duration: float) -> dict[str, Any]:
        options = label.canonical_options or (frequent_answer,)
        return {"answer": max(options, key=lambda text: answer_counts[normalize_answer(text)])}

    if any(label.options for label in train.labels):
        return ConstantBaseline("the option that was most often correct in training", build_record)
    return ConstantBaseline("the most frequent training answer", build_record)


def _fit_constant_window(train: Split) -> tuple[float, float]:
    """Returns the (start, end), in fractions of a video, with the highest mean IoU on `train`."""
    grid = np.linspace(0, 1, WINDOW_GRID_SIZE + 1)
    candidates = np.array(list(itertools.combinations(grid, 2)))
    durations = train.duration_seconds[train.video_index]
    stride = max(len(train.labels) // MAX_WINDOW_LABELS, 1)
    iou_sums = np.zeros(len(candidates))
    for label, duration in zip(train.labels[::stride], durations[::stride]):
        if label.windows:
            windows = np.array(label.windows) / duration
            iou_sums += compute_iou(candidates[:, None], windows[None]).max(axis=1)
    start, end = candidates[iou_sums.argmax()].tolist()
    return start, end


def _build_constant_saliency(label: Any, duration: float) -> dict[str, Any]:
    if not is_rated(label):
        return {}
    return {PREDICTED_SALIENCY_KEY: [0.0] * len(get_clip_ratings(label))}
