"""Defines `Evaluator`, the interface that scores a task's predictions. It does not import JAX."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float

from core_jax.packages import is_builtin_module
from core_jax.schema import Qid

PredictionsByQid = Mapping[Qid, Any]


class Evaluator:
    """Scores predictions against labels. Scores are in percent, and higher is better.

    All methods are class methods, so a predictions file can be scored without a trained run.
    `Task` inherits from this class. A subclass must define `per_label` and should name its metric
    in `headline`. It can override `score` to report more metrics.

    A user-defined `per_label` or `score` gets only the labels that have a prediction. The others
    count as 0 in the primary metric.

    Attributes:
        headline: The name of the primary metric, which `per_label` computes. Unless `config.metric`
            is set, validation selects the best epoch by it.
        table_metrics: Other metrics that tables of results show, before the primary one.
        comparable_metrics: Other metrics that `compute_grouped_scores` supports, so that runs can
            be compared on them with paired statistics.
        prediction_key: The key of the prediction in each line of a predictions file.
    """

    headline: ClassVar[str] = "score"
    table_metrics: ClassVar[Sequence[str]] = ()
    comparable_metrics: ClassVar[Sequence[str]] = ()
    prediction_key: ClassVar[str] = "prediction"

    # Metrics.

    @classmethod
    def per_label(
        cls, labels: Sequence[Any], predictions: PredictionsByQid
    ) -> Float[np.ndarray, " labels"]:
        """Returns each label's score on the primary metric, in percent.

        Args:
            labels: The labels, with their ground truth.
            predictions: The result of `extract_prediction` for each `label.qid`.
        """
        raise NotImplementedError(f"{cls.__name__} must define per_label")

    @classmethod
    def score(
        cls, labels: Sequence[Any], predictions: PredictionsByQid, quick: bool = False
    ) -> dict[str, Any]:
        """Returns the metrics of a split by name. By default: `count` and the mean of `per_label`.

        Args:
            labels: The labels, with their ground truth.
            predictions: The result of `extract_prediction` for each `label.qid`.
            quick: If True, metrics that need an external resource, such as WordNet, are omitted.
        """
        return {
            "count": len(labels),
            cls.headline: float(np.mean(cls.per_label(labels, predictions))),
        }

    @classmethod
    def compute_grouped_scores(
        cls, metric: str, labels: Sequence[Any], predictions: PredictionsByQid
    ) -> tuple[Float[np.ndarray, " labels"], Bool[np.ndarray, "groups labels"]]:
        """Decomposes a metric into per-label scores, for validation and for paired statistics.

        Args:
            metric: `headline`, or one of `comparable_metrics`.
            labels: The labels, with their ground truth.
            predictions: The predictions by qid. Some may be missing.

        Returns:
            Each label's score, and a mask for each group of labels. The metric is the mean of the
            groups' mean scores. By default, all labels form one group.
        """
        return score_each_label(cls, labels, predictions), np.ones((1, len(labels)), bool)

    @classmethod
    def compute_detailed_metrics(
        cls, labels: Sequence[Any], predictions: PredictionsByQid
    ) -> dict[str, float]:
        """Returns a benchmark scorer's rarely reported metrics of `predictions` on `labels`."""
        return {}

    @classmethod
    def select_evaluator(cls, labels: Sequence[Any]) -> type[Evaluator]:
        """Returns the evaluator for `labels`, if a task's label types have different metrics."""
        return cls

    # Reading predictions.

    @classmethod
    def extract_prediction(cls, record: Mapping[str, Any]) -> Any:
        """Returns the prediction that is scored, from one `record` of a run's predictions file.

        An override may combine several keys, such as an answer and its evidence.
        """
        return record[cls.prediction_key]

    @classmethod
    def normalize_answer(cls, answer: str) -> str:
        """Returns the canonical form of `answer`. Answers with the same form score as equal."""
        return answer

    @classmethod
    def log_warnings(cls, labels: Sequence[Any], predictions: PredictionsByQid) -> None:
        """Logs problems with the `predictions` for `labels` that the metrics silently tolerate."""

    # Tables.

    @classmethod
    def get_table_metrics(cls, labels: Sequence[Any]) -> Sequence[str]:
        """Returns the names of the metrics that a table of results on `labels` shows."""
        return (*cls.table_metrics, cls.headline)

    @classmethod
    def summarize_prediction(cls, label: Any, prediction: Any) -> tuple[Any, Any]:
        """Returns short forms of the ground truth and of the prediction, for two table cells.

        Args:
            label: The label.
            prediction: Its prediction, or "" if it has none.
        """
        top_prediction = prediction[:1] if isinstance(prediction, list) else prediction
        return label.ground_truth, top_prediction


def score_each_label(
    evaluator: type[Evaluator], labels: Sequence[Any], predictions: PredictionsByQid
) -> Float[np.ndarray, " labels"]:
    """Returns `evaluator.per_label(labels, predictions)`, with 0 for a missing prediction.

    A user-defined `per_label` is called only with the labels that have a prediction.
    """
    if is_builtin_module(evaluator.per_label.__module__):
        return np.asarray(evaluator.per_label(labels, predictions))
    indices = [index for index, label in enumerate(labels) if label.qid in predictions]
    scores = np.zeros(len(labels))
    scores[indices] = evaluator.per_label([labels[index] for index in indices], predictions)
    return scores


def score_labels(
    evaluator: Evaluator, labels: Sequence[Any], predictions: PredictionsByQid, **options: Any
) -> dict[str, Any]:
    """Returns `evaluator.score`, in which each label without a prediction counts as missing.

    A user-defined `score` or `per_label` gets only the labels that have a prediction. Its primary
    metric is then rescaled to count the missing ones as 0, and its other metrics exclude them.

    Args:
        evaluator: The task or evaluator.
        labels: The labels, with their ground truth.
        predictions: The predictions by qid.
        **options: Passed to `evaluator.score`.
    """
    predicted_labels = [label for label in labels if label.qid in predictions]
    missing_count = len(labels) - len(predicted_labels)
    methods = (evaluator.score, evaluator.per_label)
    if not missing_count or all(is_builtin_module(method.__module__) for method in methods):
        return evaluator.score(labels, predictions, **options)
    metrics = evaluator.score(predicted_labels, predictions, **options)
    primary_metric = evaluator.select_evaluator(labels).headline
    if primary_metric in metrics:
        metrics[primary_metric] *= len(predicted_labels) / len(labels)
    return metrics | {"count": len(labels), "missing": missing_count}
