"""Merges a question's predictions for a long interval and its chunks. This is vidsift's own.

Each row, which is the whole interval or one chunk, has a few top answers. For an answer with
probability p, odds = p / (the summed probability of the row's other top answers), and

    confidence = log(1 + odds) · (the expected IoU of its window, if the model predicts one)

The confidence of "no" is 0, because every chunk without the event answers "no".

1. **Row.** Select the row in which the best answer has its highest confidence, and return that
   row's answers. Answers whose highest confidence is at least 0.8 of the maximum are tied, and
   their order for the whole interval breaks the tie.
2. **Probabilities.** If the row is a chunk, multiply the probability of "no" by
   max(odds in that chunk / mean odds over all chunks, 1), with the odds of the best answer, and
   renormalize. The event may be in any chunk, so its odds against "no" are the mean over the
   chunks, and not the maximum.
3. **Evidence.** For each answer but "no", find the run of n consecutive chunks, out of N, that
   maximizes the z statistic Σ (confidence - mean confidence) / sqrt(n (N - n)). If the event is
   short, its window is the one that lies farthest from the edges of its chunk. Otherwise, it
   extends from the first start to the last end of the run's windows.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from vqa_jax.evidence import GRID_STEP_COUNT

# The threshold for a tie in step 1. The whole interval breaks a tie, since only its prediction
# depends on the order of the chunks.
TIE_FRACTION = 0.8
RUN_LENGTH_COUNT = 128  # The number of values of n that are tried, in geometric progression.
# Chunks overlap by half, so an event of up to half a chunk intersects at most three.
MAX_CHUNKS_OF_SHORT_EVENT = 3
# A window that is nearer than this fraction of a chunk to its edge may continue beyond the chunk.
MIN_EDGE_MARGIN_FRACTION = 1.5 / GRID_STEP_COUNT
ODDS_EPSILON = 1e-30


class AnswerPrediction(NamedTuple):
    """The most probable answers, best first. A single prediction has no `rows` axis.

    The fields are JAX arrays inside the compiled step, and NumPy arrays after it.

    Attributes:
        probabilities: The probability of each answer.
        classes: Its class or, for a multiple-choice question, its index in the sorted options.
        windows: Its evidence as (start, end, expected IoU), or None if the model predicts none.
    """

    probabilities: Float[Any, "*rows ranks"]
    classes: Int[Any, "*rows ranks"]
    windows: Float[Any, "*rows ranks 3"] | None = None

    def take_entries(self, indices: int | np.ndarray) -> AnswerPrediction:
        """Returns the entries at `indices` of the leading axis."""
        windows = None if self.windows is None else self.windows[indices]
        return AnswerPrediction(self.probabilities[indices], self.classes[indices], windows)


def merge_chunk_predictions(
    predictions: AnswerPrediction,
    bounds: Float[np.ndarray, "rows 2"],
    negative_mask: Bool[np.ndarray, "rows ranks"],
) -> AnswerPrediction:
    """Returns one prediction for a question, by the three steps of the module docstring.

    Args:
        predictions: A row for the whole interval, then one for each chunk in temporal order.
        bounds: Each row's start and end. These and the windows are in seconds of the video.
        negative_mask: True where the answer is "no".
    """
    log_odds = _compute_log_odds(predictions.probabilities)
    confidence = np.logaddexp(0, log_odds) * ~negative_mask  # Equals -log(1 - p).
    if predictions.windows is not None:
        # In a chunk without an event, a model may be confident of an answer, but not of a window.
        confidence *= predictions.windows[..., 2]

    best_row, best_rank = _select_best_answer(predictions.classes, confidence)
    probabilities, classes, windows = predictions.take_entries(best_row)

    if best_row > 0:
        is_best_answer = predictions.classes[1:] == classes[best_rank]
        mean_odds = np.exp(log_odds[1:][is_best_answer]).sum() / len(is_best_answer)
        negative_weight = max(np.exp(log_odds[best_row, best_rank]) / mean_odds, 1)
        weighted = probabilities * np.where(negative_mask[best_row], negative_weight, 1)
        probabilities = weighted * probabilities.sum() / weighted.sum()

    if predictions.windows is not None and windows is not None:
        windows = windows.copy()
        for rank in np.flatnonzero(~negative_mask[best_row]).tolist():
            is_answer = predictions.classes[1:] == classes[rank]
            chunk_confidence = (confidence[1:] * is_answer).max(axis=1)
            if chunk_confidence.any():
                chunk_windows = (predictions.windows[1:] * is_answer[..., None]).sum(axis=1)
                windows[rank] = _locate_evidence(chunk_confidence, chunk_windows, bounds[1:])

    order = np.argsort(-probabilities, stable=True)
    return AnswerPrediction(probabilities, classes, windows).take_entries(order)


def _compute_log_odds(
    probabilities: Float[np.ndarray, "rows ranks"],
) -> Float[np.ndarray, "rows ranks"]:
    """Returns log odds against the row's other answers, since 1 - p can round to 0 in float32."""
    other_probabilities = probabilities @ (1 - np.eye(probabilities.shape[1]))
    return np.log(probabilities + ODDS_EPSILON) - np.log(other_probabilities + ODDS_EPSILON)


def _select_best_answer(
    classes: Int[np.ndarray, "rows ranks"], confidence: Float[np.ndarray, "rows ranks"]
) -> tuple[int, int]:
    """Returns the row and the rank at which the best answer has its highest `confidence`."""
    rank_count = classes.shape[1]
    for answer_class in classes[0]:
        answer_confidence = confidence * (classes == answer_class)
        if answer_confidence.max() >= TIE_FRACTION * confidence.max():
            return divmod(int(answer_confidence.argmax()), rank_count)
    return divmod(int(confidence.argmax()), rank_count)


def _locate_evidence(
    confidence: Float[np.ndarray, " chunks"],
    windows: Float[np.ndarray, "chunks 3"],
    bounds: Float[np.ndarray, "chunks 2"],
) -> Float[np.ndarray, "3"]:
    """Returns an answer's window from its `confidence` and its `windows` in the chunks."""
    run_indices = _find_highest_run(confidence)
    # Confidence is 0 in a chunk whose top answers do not include this one.
    run_indices = run_indices[confidence[run_indices] > 0]

    edge_margins = np.abs(windows[:, :2] - bounds) / np.diff(bounds)
    # No event continues beyond the start or the end of the whole interval.
    edge_margins[0, 0] = np.inf
    edge_margins[-1, 1] = np.inf
    run_margins = edge_margins[run_indices].min(axis=1)
    is_short_event = len(run_indices) <= MAX_CHUNKS_OF_SHORT_EVENT
    if is_short_event and run_margins.max() >= MIN_EDGE_MARGIN_FRACTION:
        return windows[run_indices[run_margins.argmax()]]

    start = windows[run_indices, 0].min()
    end = windows[run_indices, 1].max()
    expected_iou = windows[run_indices, 2].mean()
    return np.array([start, end, expected_iou])


def _find_highest_run(scores: Float[np.ndarray, " chunks"]) -> Int[np.ndarray, " run"]:
    """Returns the consecutive indices whose `scores` have the highest z statistic."""
    chunk_count = len(scores)
    cumulative_sums = np.append(0, np.cumsum(scores - scores.mean()))
    run_lengths = np.geomspace(1, chunk_count - 1, RUN_LENGTH_COUNT).round().astype(int)
    candidates = []
    for length in np.unique(run_lengths):
        run_sums = cumulative_sums[length:] - cumulative_sums[:-length]
        z_statistic = run_sums.max() / np.sqrt(length * (chunk_count - length))
        candidates.append((z_statistic, run_sums.argmax(), length))
    _, first_index, length = max(candidates)
    return np.arange(first_index, first_index + length)
