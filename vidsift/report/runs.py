"""Builds a run's report: its scores, example predictions, audit and training curves."""

from collections import defaultdict
from typing import Any

import numpy as np
from etils import epath
from markupsafe import Markup

from core_jax.dataset import Dataset, Split
from core_jax.errors import UserError
from core_jax.evaluator import Evaluator
from vidsift.line_plots import CurvePoint, render_line_plot
from vidsift.metric_headings import NON_SCORE_METRICS, format_metric_heading
from vidsift.report import charts
from vidsift.report.audits import build_audit_context
from vidsift.report.charts import ReportExample
from vidsift.report.thumbnails import add_thumbnail_strips
from vidsift.runs import outputs
from vidsift.runs.audit_reader import read_audit_summary
from vidsift.runs.directory import RunDirectory, flatten_config
from vidsift.sweep.costs import format_cost, read_cost_metrics
from vidsift.task_registry import TASK_REGISTRY, get_report_module

MAX_PREDICTION_EXAMPLES = 6
MIN_GOOD_SCORE = 50  # In percent. An example with a lower score gets a red tag.
MAX_CURVE_POINTS = 200  # For each stage, so that the file size is independent of the step count.
# The title and the y label of each plot over steps, by the key in `steps.jsonl`.
STEP_PLOT_SPECS = {
    "loss": ("Training loss by step", "Loss"),
    "learning_rate": ("Learning rate", "Learning rate"),
    "grad_norm": ("Gradient norm", "Global norm"),
}

MetricsBySplit = dict[str, dict[str, Any]]


def build_run_context(run: RunDirectory, video_directory: epath.PathLike | None) -> dict[str, Any]:
    """Returns the context of `run.html` and `details.html`.

    An unfinished run has no scores or predictions. A run has no predictions if its dataset is
    missing or has changed, or if its task is user-defined: a report never imports a user's code.

    Args:
        run: The run.
        video_directory: The videos for thumbnails, or None for the dataset's own directory.
    """
    manifest = run.read_manifest()
    config = manifest.config
    task = config["task"]
    evaluator_class = TASK_REGISTRY[task].evaluator_class if task in TASK_REGISTRY else None
    metrics = run.read_metrics() if run.is_finished else {}
    warnings = [] if run.is_finished else ["This run has not finished."]
    dataset = _open_dataset_or_warn(run, warnings)
    warnings += _build_leakage_warnings(metrics)

    split_names = outputs.select_reported_splits(list(metrics))
    splits = [dataset.split(name) for name in split_names] if dataset and evaluator_class else []
    split_contexts = [_build_split_context(run, split, task) for split in splits]
    examples = [example for context in split_contexts for example in context["examples"]]
    add_thumbnail_strips(examples, dataset, video_directory)

    # A run that only evaluates shows the audit and the curves of the run that trained its model.
    training_run = outputs.find_trained_run(run)
    training_dataset = dataset
    if training_run.path != run.path:
        training_dataset = _open_dataset_or_warn(training_run, warnings)
    validation_metric = config["metric"] or _get_primary_metric(evaluator_class, splits)
    epoch_curves = _render_epoch_curves(training_run, validation_metric)
    costs = read_cost_metrics(training_run)
    return {
        "name": f"{run.path.parent.name}/{run.path.name}",
        "task": task,
        "config": config,
        "settings": flatten_config({"config": config, **manifest.provenance}),
        "metrics_by_split": metrics,
        "reported_split_names": split_names,
        "summary_metrics": _select_summary_metrics(evaluator_class, splits, metrics),
        "warnings": warnings,
        "splits": split_contexts,
        "audit": _build_audit_section(training_run, training_dataset, task, video_directory),
        "costs": {name: format_cost(name, value) for name, value in costs.items()},
        "curves": epoch_curves | _render_step_curves(training_run),
    }


def _open_dataset_or_warn(run: RunDirectory, warnings: list[str]) -> Dataset | None:
    """Returns the dataset of `run`. If that is unavailable, appends the reason to `warnings`."""
    try:
        return outputs.open_run_dataset(run)
    except UserError as error:
        warnings.append(f"Everything that needs the run's dataset is left out: {error}")
        return None


def _build_leakage_warnings(metrics: MetricsBySplit) -> list[str]:
    """Returns a warning for each split that has videos on which the run was trained."""
    warnings = []
    for split_name, split_metrics in metrics.items():
        if leaked_percentage := split_metrics.get("seen_in_training"):
            warnings.append(
                f"{leaked_percentage:g}% of the labels of {split_name} are on videos that were "
                "trained on, so its scores are biased upward."
            )
    return warnings


def _build_audit_section(
    run: RunDirectory, dataset: Dataset | None, task: str, video_directory: epath.PathLike | None
) -> dict[str, Any] | None:
    """Returns the context of the audit of `run`, with thumbnails, or None if it has no audit."""
    audit = read_audit_summary(run)
    if audit is None:
        return None
    train_split = dataset.split("train") if dataset else None
    report_module = get_report_module(task) if task in TASK_REGISTRY else None
    context = build_audit_context(audit, train_split, report_module)
    examples = context["noisiest_examples"] + context["corrected_examples"]
    add_thumbnail_strips(examples, dataset, video_directory)
    return context


def _select_summary_metrics(
    evaluator_class: type[Evaluator] | None, splits: list[Split], metrics: MetricsBySplit
) -> list[str]:
    """Returns the evaluator's table columns or, if the run has none of them, all of its scores."""
    table_metrics: list[str] = []
    if evaluator_class:
        for labels in [split.labels for split in splits] or [[]]:
            table_metrics += evaluator_class.select_evaluator(labels).get_table_metrics(labels)
    stored_metrics = [
        name
        for split_metrics in metrics.values()
        for name in split_metrics
        if name not in NON_SCORE_METRICS
    ]
    has_table_metric = not set(table_metrics).isdisjoint(stored_metrics)
    return list(dict.fromkeys(table_metrics if has_table_metric else stored_metrics))


def _get_primary_metric(evaluator_class: type[Evaluator] | None, splits: list[Split]) -> str:
    labels = splits[0].labels if splits else []
    return (evaluator_class or Evaluator).select_evaluator(labels).headline


def _render_epoch_curves(run: RunDirectory, validation_metric: str) -> dict[str, Markup]:
    """Returns plots of the loss, the validation score and each loss term, with a line per stage."""
    log_rows = run.read_log()
    plot_specs = {  # The title and the y label, by the key in the log.
        "loss": ("Training loss", "Loss"),
        "val": ("Validation", f"{format_metric_heading(validation_metric)} (%)"),
    }
    for row in log_rows:
        for key in row:
            if key.startswith("loss/"):
                plot_specs[key] = (f"Term: {key.removeprefix('loss/')}", "Loss")
    return _render_log_curves(log_rows, "epoch", plot_specs)


def _render_step_curves(run: RunDirectory) -> dict[str, Markup]:
    """Returns the plots of `STEP_PLOT_SPECS`, or none if `run` has no step log."""
    return _render_log_curves(run.read_step_log(), "step", STEP_PLOT_SPECS)


def _render_log_curves(
    log_rows: list[dict[str, Any]], x_key: str, plot_specs: dict[str, tuple[str, str]]
) -> dict[str, Markup]:
    """Returns a plot over `x_key`, by title, for each key of `plot_specs` that `log_rows` have."""
    plots = {}
    for key, (title, y_label) in plot_specs.items():
        points_by_stage = defaultdict(list)
        for row in log_rows:
            if key in row:
                points_by_stage[row["stage"]].append((row[x_key], row[key], 0.0))
        curves = {stage: _downsample_curve(points) for stage, points in points_by_stage.items()}
        if curves:
            svg = render_line_plot(curves, x_key.capitalize(), y_label)
            plots[title] = charts.to_inline_svg(svg)
    return plots


def _downsample_curve(points: list[CurvePoint]) -> list[CurvePoint]:
    """Returns `points` averaged in at most `MAX_CURVE_POINTS` consecutive groups."""
    groups = np.array_split(np.array(points, float), min(len(points), MAX_CURVE_POINTS))
    return [tuple(group.mean(axis=0)) for group in groups]


def _build_split_context(run: RunDirectory, split: Split, task: str) -> dict[str, Any]:
    """Returns the score breakdowns of `run` on `split`, and examples from the best to the worst."""
    evaluator_class = TASK_REGISTRY[task].evaluator_class.select_evaluator(split.labels)
    report_module = get_report_module(task, split.labels)
    predictions = outputs.read_predictions(run, split, evaluator_class)
    scores = evaluator_class.per_label(split.scored_labels, predictions)
    breakdowns, iou_histogram = report_module.compute_score_breakdowns(split.scored_labels, scores)

    def build_example(index: int) -> ReportExample:
        label = split.labels[index]
        score = scores[index]
        prediction_track, tag = report_module.build_prediction_track(predictions[label.qid], score)
        return ReportExample(
            video_id=label.video,
            text=label.text,
            duration_seconds=split.duration_seconds[split.video_index[index]],
            tracks=[report_module.build_ground_truth_track(label, "true"), prediction_track],
            tags=[(tag, "good" if score >= MIN_GOOD_SCORE else "bad")],
        )

    # The rejected labels come last in `scores`, and have no prediction to show.
    ranked_indices = np.argsort(-scores[: len(split.labels)], kind="stable")
    example_indices = charts.select_evenly_spaced(ranked_indices, MAX_PREDICTION_EXAMPLES)
    heading = format_metric_heading(evaluator_class.headline)
    return {
        "name": split.name,
        "bar_charts": {f"{heading} by {grouping}": bars for grouping, bars in breakdowns.items()},
        "iou_histogram": iou_histogram,
        "examples": [build_example(index) for index in example_indices],
    }
