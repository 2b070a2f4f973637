"""Video QA metrics, all in percent. It does not import JAX.

| metric | definition | source |
|---|---|---|
| `accuracy` | the normalized answers are equal | |
| `yes_no`, `others` | accuracy on yes/no questions, and on the rest | Zeng et al., Table 1 |
| `mean` | the mean of those two | "Avg." in Table 1 |
| `acc_dagger_yes`, `acc_dagger_no` | TP / (TP + FP + FN) on yes/no questions | Acc† in Table 1 |
| `WUPS@0.0`, `WUPS@0.9` | see `vqa_jax.wups`; on `others`, without options | Table 1 |
| `chance` | the accuracy of a uniform guess among the options | |
| `type/NAME` | accuracy on the questions of one type | |
| `causal`, `temporal`, `descriptive` | accuracy on a group of types | NExT-QA |
| `mIoU`, `mIoP` | intersection over union, and over the predicted window | NExT-GQA |
| `IoU@t`, `IoP@t` | the questions that reach t = 0.3 or 0.5 | NExT-GQA |
| `Acc@GQA` | the answer is correct and IoP ≥ 0.5 | NExT-GQA |
"""

import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

import vqa_jax.wups
from core_jax.evaluator import Evaluator, PredictionsByQid
from core_jax.schema import AnswerWithEvidence, Pair, Qid
from core_jax.temporal_iou import compute_iop, compute_iou
from vqa_jax.answers import YES_NO_ANSWERS, normalize_answer

WUPS_THRESHOLDS = (0.0, 0.9)
OVERLAP_THRESHOLDS = (0.3, 0.5)
MIN_GROUNDED_IOP = 0.5  # The IoP that Acc@GQA requires.
GROUNDING_METRICS = ("Acc@GQA", "mIoP", "mIoU")
UNREADABLE_ANSWER = "(unreadable)"  # The true answer of a rejected label. No prediction equals it.
# NExT-QA's question types, in the groups that papers report.
NEXT_QA_TYPE_GROUPS = {
    "causal": {"CW", "CH"},
    "temporal": {"TN", "TP", "TC"},
    "descriptive": {"DB", "DC", "DL", "DO"},
}

logger = logging.getLogger(__name__)


class _AnswerComparison(NamedTuple):
    """A label's true and predicted answers, both normalized. A missing prediction is empty."""

    true_answer: str
    predicted_answer: str

    @property
    def is_correct(self) -> bool:
        return self.true_answer == self.predicted_answer


def score(
    labels: Sequence[Pair], predictions: Mapping[Qid, str], wups: bool = True
) -> dict[str, float]:
    """Returns the metrics of the module docstring in percent, with `count` and `missing`.

    A metric is omitted if it applies to none of the questions.

    Args:
        labels: The questions with their true answers. A rejected label may have an empty answer.
        predictions: The predicted answer for each qid. A label without one is wrong, and is counted
            in `missing`. The grounding metrics require `AnswerWithEvidence` values.
        wups: Whether to compute WUPS. It is omitted with a warning if WordNet is not installed.
    """
    comparisons = _compare_answers(labels, predictions)
    groups = {
        name: list(itertools.compress(comparisons, mask))
        for name, mask in _compute_group_masks(labels).items()
    }
    metrics: dict[str, float] = {
        "count": len(labels),
        "missing": sum(not comparison.predicted_answer for comparison in comparisons),
        "accuracy": _compute_accuracy(comparisons),
    }
    metrics |= _compute_table_1_accuracies(groups["yes_no"], groups["others"])

    option_counts = [len(label.canonical_options) for label in labels if label.canonical_options]
    if option_counts:
        metrics["chance"] = float(np.mean([100 / count for count in option_counts]))
    elif wups and groups["others"]:
        metrics |= _compute_wups_metrics(groups["others"])

    has_evidence = _compute_evidence_mask(labels)
    if has_evidence.any() and any(map(_get_predicted_windows, predictions.values())):
        for name, scores in compute_grounding_scores(labels, predictions).items():
            metrics[name] = float(scores[has_evidence].mean())

    for name in _list_next_qa_groups(labels):
        metrics[name] = _compute_accuracy(groups[name])
    return metrics | _compute_type_accuracies(labels, comparisons)


def per_label(
    labels: Sequence[Pair], predictions: Mapping[Qid, str]
) -> Float[np.ndarray, " labels"]:
    """Returns 1 for each of `labels` that `predictions` answers correctly, and 0 for the rest."""
    comparisons = _compare_answers(labels, predictions)
    return np.array([comparison.is_correct for comparison in comparisons], float)


def compute_grounding_scores(
    labels: Sequence[Pair], predictions: Mapping[Qid, str]
) -> dict[str, Float[np.ndarray, " labels"]]:
    """Returns each of NExT-GQA's metrics for each label, in percent.

    Only the first predicted window is scored. Its IoU and its IoP are each the maximum over the
    true windows, and are 0 if the label or the prediction has no window.

    Args:
        labels: The questions, with their true windows in seconds.
        predictions: The predicted answer for each qid, as `AnswerWithEvidence` if it has windows.
    """
    iou = np.zeros(len(labels))
    iop = np.zeros(len(labels))
    for index, label in enumerate(labels):
        predicted_windows = _get_predicted_windows(predictions.get(label.qid, ""))
        if label.evidence and predicted_windows:
            predicted_window = np.array(predicted_windows[0][:2])
            true_windows = np.array(label.evidence)
            iou[index] = compute_iou(predicted_window, true_windows).max()
            iop[index] = compute_iop(predicted_window, true_windows).max()

    scores = {"Acc@GQA": per_label(labels, predictions) * (iop >= MIN_GROUNDED_IOP)}
    for name, overlaps in [("IoP", iop), ("IoU", iou)]:
        scores[f"m{name}"] = overlaps
        for threshold in OVERLAP_THRESHOLDS:
            scores[f"{name}@{threshold}"] = overlaps >= threshold
    return {name: 100.0 * fractions for name, fractions in scores.items()}


class QAEvaluator(Evaluator):
    """Exposes this module's `score` and `per_label` through the `Evaluator` interface."""

    headline = "accuracy"
    table_metrics = ("yes_no", "others", "mean")
    comparable_metrics = (*table_metrics, *NEXT_QA_TYPE_GROUPS, *GROUNDING_METRICS)
    prediction_key = "answer"
    normalize_answer = staticmethod(normalize_answer)

    @classmethod
    def get_table_metrics(cls, labels: Sequence[Pair]) -> Sequence[str]:
        """Returns the metrics that papers report for questions like `labels`."""
        open_metrics = () if labels[0].options else cls.table_metrics
        grounding_metrics = GROUNDING_METRICS if _compute_evidence_mask(labels).any() else ()
        return (*open_metrics, *_list_next_qa_groups(labels), cls.headline, *grounding_metrics)

    @classmethod
    def extract_prediction(cls, record: Mapping[str, Any]) -> AnswerWithEvidence:
        """Returns the answer and the windows in `record`, a line of a predictions file."""
        windows = record.get("pred_relevant_windows", ())
        return AnswerWithEvidence(record[cls.prediction_key], windows)

    @classmethod
    def per_label(cls, labels: Sequence[Pair], predictions: PredictionsByQid) -> np.ndarray:
        """Returns `per_label(labels, predictions)` in percent."""
        return 100 * per_label(labels, predictions)

    @classmethod
    def score(
        cls, labels: Sequence[Pair], predictions: PredictionsByQid, quick: bool = False
    ) -> dict[str, float]:
        """Returns `score(labels, predictions)`, without WUPS if `quick`."""
        return score(labels, predictions, wups=not quick)

    @classmethod
    def compute_grouped_scores(
        cls, metric: str, labels: Sequence[Pair], predictions: PredictionsByQid
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scores of `predictions`, and the groups of `labels` that `metric` averages.

        The scores have shape `[labels]`, and the groups are a mask of shape `[groups, labels]`.
        """
        if metric in GROUNDING_METRICS:
            scores = compute_grounding_scores(labels, predictions)[metric]
            return scores, _compute_evidence_mask(labels)[None]
        scores, all_labels_mask = super().compute_grouped_scores(metric, labels, predictions)
        group_masks = _compute_group_masks(labels)
        if metric == "mean":
            return scores, np.stack([group_masks["yes_no"], group_masks["others"]])
        if metric in group_masks:
            return scores, group_masks[metric][None]
        return scores, all_labels_mask


def _compare_answers(
    labels: Sequence[Pair], predictions: Mapping[Qid, str]
) -> list[_AnswerComparison]:
    """Returns the normalized true and predicted answers of each of `labels`."""
    normalize_cached = functools.cache(normalize_answer)

    def compare_answer(label: Pair) -> _AnswerComparison:
        if not label.answer:
            return _AnswerComparison(UNREADABLE_ANSWER, "")
        raw_answer = predictions.get(label.qid, "")
        true_answer = normalize_cached(label.answer)
        predicted_answer = normalize_cached(raw_answer)
        # Options must match exactly, because two of them may differ only by a stop word.
        if label.options and raw_answer != label.answer and predicted_answer == true_answer:
            predicted_answer = f"another option: {raw_answer}"
        return _AnswerComparison(true_answer, predicted_answer)

    return [compare_answer(label) for label in labels]


def _compute_group_masks(labels: Sequence[Pair]) -> dict[str, Bool[np.ndarray, " labels"]]:
    """Returns the mask of the questions in `yes_no`, `others` and each of NExT-QA's groups."""
    is_yes_no = _compute_yes_no_mask(labels)
    masks = {"yes_no": is_yes_no, "others": ~is_yes_no}
    for name, question_types in NEXT_QA_TYPE_GROUPS.items():
        masks[name] = np.array([label.type in question_types for label in labels], bool)
    return masks


def _compute_yes_no_mask(labels: Sequence[Pair]) -> Bool[np.ndarray, " labels"]:
    """Returns the mask of yes/no questions, which excludes all multiple-choice questions.

    A rejected label without an answer is a yes/no question if all labels with an answer are.
    """
    normalize_cached = functools.cache(normalize_answer)
    is_yes_no = np.array(
        [
            not label.options and normalize_cached(label.answer) in YES_NO_ANSWERS
            for label in labels
        ],
        bool,
    )
    has_answer = np.array([bool(label.answer) for label in labels], bool)
    if has_answer.any() and is_yes_no[has_answer].all():
        return np.ones_like(is_yes_no)
    return is_yes_no


def _compute_evidence_mask(labels: Sequence[Pair]) -> Bool[np.ndarray, " labels"]:
    """Returns the mask of the labels that have true windows."""
    return np.array([bool(label.evidence) for label in labels], bool)


def _list_next_qa_groups(labels: Sequence[Pair]) -> list[str]:
    """Returns NExT-QA's non-empty groups, if more than half of `labels` have one of its types."""
    label_types = [label.type for label in labels]
    next_qa_types = set().union(*NEXT_QA_TYPE_GROUPS.values())
    if sum(label_type in next_qa_types for label_type in label_types) <= len(labels) / 2:
        return []
    return [
        name
        for name, question_types in NEXT_QA_TYPE_GROUPS.items()
        if not question_types.isdisjoint(label_types)
    ]


def _get_predicted_windows(prediction: str) -> Sequence[Sequence[float]]:
    """Returns the windows of `prediction`. A plain string has none."""
    return prediction.evidence if isinstance(prediction, AnswerWithEvidence) else ()


def _compute_accuracy(comparisons: Sequence[_AnswerComparison]) -> float:
    """Returns the percentage of `comparisons` that are correct, or 0 if there are none."""
    correct_count = sum(comparison.is_correct for comparison in comparisons)
    return 100 * correct_count / max(len(comparisons), 1)


def _compute_table_1_accuracies(
    yes_no: Sequence[_AnswerComparison], others: Sequence[_AnswerComparison]
) -> dict[str, float]:
    """Returns the rows Acc, Avg. and Acc† of Zeng et al., Table 1."""
    metrics = {}
    if yes_no:
        metrics["yes_no"] = _compute_accuracy(yes_no)
    if others:
        metrics["others"] = _compute_accuracy(others)
    metrics["mean"] = sum(metrics.values()) / max(len(metrics), 1)
    for answer in YES_NO_ANSWERS:
        # TP / (TP + FP + FN) is the accuracy where the true or the predicted answer is `answer`.
        positives = [comparison for comparison in yes_no if answer in comparison]
        if positives:
            metrics[f"acc_dagger_{answer}"] = _compute_accuracy(positives)
    return metrics


def _compute_type_accuracies(
    labels: Sequence[Pair], comparisons: Iterable[_AnswerComparison]
) -> dict[str, float]:
    """Returns the accuracy on each question type, in alphabetical order."""
    comparisons_by_type = defaultdict(list)
    for label, comparison in zip(labels, comparisons):
        if label.type:
            comparisons_by_type[label.type].append(comparison)
    return {
        f"type/{name}": _compute_accuracy(comparisons_by_type[name])
        for name in sorted(comparisons_by_type)
    }


def _compute_wups_metrics(comparisons: Sequence[_AnswerComparison]) -> dict[str, float]:
    """Returns the mean WUPS at each threshold, or no metrics if WordNet is not installed."""
    try:
        vqa_jax.wups.load_wordnet()
    except vqa_jax.wups.WordNetUnavailableError as error:
        logger.warning("WUPS is unavailable without WordNet. To install it, run: %s", error)
        return {}
    metrics = {}
    for threshold in WUPS_THRESHOLDS:
        total = sum(vqa_jax.wups.compute_wups(*answers, threshold) for answers in comparisons)
        metrics[f"WUPS@{threshold}"] = 100 * total / len(comparisons)
    return metrics
