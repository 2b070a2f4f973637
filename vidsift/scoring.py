"""Scores a prediction file against an annotation file, without a dataset, a run or JAX."""

import json
import logging
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from core_jax.errors import UserError
from core_jax.evaluator import Evaluator, PredictionsByQid, score_each_label
from core_jax.io.tables import write_table
from core_jax.schema import Label
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.annotations.columns import ColumnOverrides
from data_prep.annotations.durations import read_durations
from vidsift.task_registry import TASK_REGISTRY

logger = logging.getLogger(__name__)


def score_files(
    task_name: str,
    truth_path: epath.PathLike,
    predictions_path: epath.PathLike,
    durations_path: epath.PathLike | None = None,
    split: str | None = None,
    include_wups: bool = True,
    per_label_path: epath.PathLike | None = None,
    include_details: bool = False,
    column_overrides: ColumnOverrides | None = None,
) -> dict[str, float]:
    """Returns the metrics of a prediction file, in percent, and the numbers of labels.

    An annotation that `vidsift prepare` would reject counts as a label with no prediction.

    Args:
        task_name: "moments" or "qa".
        truth_path: The annotation file.
        predictions_path: The prediction file.
        durations_path: A table of video durations, to which the annotations are clipped.
        split: The value that selects annotations, if they have a `split` column with several.
        include_wups: Whether to compute WUPS for open-ended answers, which loads WordNet.
        per_label_path: A new CSV file to write each label's score to.
        include_details: Whether to add every metric of QVHighlights' official scorer.
        column_overrides: The user's `--column` options, for both files.

    Raises:
        UserError: If a file is unreadable or ambiguous, or `per_label_path` exists.
    """
    if per_label_path and epath.Path(per_label_path).exists():
        raise UserError(f"{per_label_path} exists. Remove it, or choose another --per-label.")
    task = TASK_REGISTRY[task_name]
    reader = task.annotation_reader.bind_columns(column_overrides or {})
    evaluator = task.evaluator_class

    truth = reader.read_annotations(truth_path, split)
    if durations_path:
        truth.update_durations(read_durations(durations_path))
    _clip_labels(truth)
    truth.validate_and_log_summary("truth")
    predictions = reader.read_predictions(predictions_path, truth, evaluator.normalize_answer)
    unclipped_videos = truth.group_by_video().keys() - truth.durations.keys()
    if reader.needs_duration and unclipped_videos:
        logger.info(
            "Late ends are not clipped in %d videos with no --durations", len(unclipped_videos)
        )

    labels = [*truth.labels, *truth.rejected_labels]
    evaluator.log_warnings(labels, predictions)
    if per_label_path:
        write_per_label_scores(per_label_path, evaluator, labels, predictions)
    metrics = evaluator.score(labels, predictions, quick=not include_wups)
    if include_details:
        return metrics | evaluator.compute_detailed_metrics(labels, predictions)
    return metrics


def write_per_label_scores(
    path: epath.PathLike,
    evaluator: type[Evaluator],
    labels: Sequence[Label],
    predictions: PredictionsByQid,
) -> None:
    """Writes each label's primary metric, ground truth and top prediction, lowest score first.

    Args:
        path: The CSV file to write.
        evaluator: The task's evaluator.
        labels: At least one label.
        predictions: The predictions by qid. A label may have none.
    """
    evaluator = evaluator.select_evaluator(labels)
    scores = score_each_label(evaluator, labels, predictions)
    rows = []
    for index in np.argsort(scores, kind="stable"):
        label = labels[index]
        summary = evaluator.summarize_prediction(label, predictions.get(label.qid, ""))
        cells = [value if isinstance(value, str) else json.dumps(value) for value in summary]
        rows.append([label.qid, f"{scores[index]:.2f}", label.video, label.text, *cells])
    header = ["qid", evaluator.headline, "video", labels[0].TEXT_COLUMN, "truth", "prediction"]
    write_table(path, header, rows)


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Returns a line for each of `metrics`, with names and values in two aligned columns."""
    name_width = max(map(len, metrics))
    lines = []
    for name, value in metrics.items():
        value_text = f"{value:d}" if isinstance(value, int) else f"{value:.2f}"
        lines.append(f"{name:<{name_width}} {value_text:>8}")
    return "\n".join(lines)


def _clip_labels(annotations: AnnotationSet) -> None:
    """Clips every label to its video's duration, and rejects those that start after it."""
    clipped_labels = [
        annotations.clip_to_duration(label, annotations.durations.get(label.video))
        for label in annotations.labels
    ]
    annotations.labels = [label for label in clipped_labels if label is not None]
