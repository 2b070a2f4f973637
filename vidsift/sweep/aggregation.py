"""Aggregates the finished runs of a sweep into tables, and compares each row with its baseline."""

import functools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from core_jax.dataset import Dataset, Split
from core_jax.evaluator import Evaluator
from core_jax.io import files
from vidsift.runs.audit_reader import REMOVAL_ACTIONS, read_audit_summary
from vidsift.runs.directory import NOISY_VAL_KEY, to_absolute_path
from vidsift.runs.outputs import read_predictions, select_reported_splits
from vidsift.runs.statistics import BOOTSTRAP_RESAMPLE_COUNT, compute_paired_bootstrap_interval
from vidsift.runs.user_code import serialize_config
from vidsift.sweep.costs import COST_METRICS, read_cost_metrics
from vidsift.sweep.grid import Row, Sweep, Trial
from vidsift.sweep.results import ResultRow, Results, ResultTable
from vidsift.sweep.trial_config import build_trial_config
from vidsift.task_registry import get_evaluator_class

AUDIT_METRICS = ("removed", "AUROC")
MAX_FAILURE_MESSAGE_LENGTH = 300

MetricsBySplit = dict[str, dict[str, float]]


class _RowGroup(NamedTuple):
    """The rows of one task that are evaluated on the labels of `split`, or on identical ones."""

    task: str
    dataset_name: str
    split: Split
    rows: list[Row]


class _LabelScores(NamedTuple):
    """The primary metric of one run, as `Evaluator.compute_grouped_scores` decomposes it."""

    scores: np.ndarray  # [labels]
    group_masks: np.ndarray  # [groups, labels]


def collect_results(sweep: Sweep, workdir: Path, extra_notes: Sequence[str] = ()) -> Results:
    """Returns the results of the trials that have finished.

    Args:
        sweep: The sweep.
        workdir: The sweep's directory.
        extra_notes: Sentences to append to the notes under the tables.
    """
    metrics_by_run = {
        trial.relative_path: _read_trial_metrics(sweep, trial, workdir)
        for trial in sweep.trials
        if trial.row.shown and trial.get_status(workdir) == "finished"
    }
    groups = _group_comparable_rows(sweep, workdir)
    table_counts = Counter((group.task, group.split.name) for group in groups)
    tables = []
    selected_names: list[str] = []
    selection_notes: list[str] = []
    for task, dataset_name, split, rows in groups:
        if sweep.choose and split.name != "val":  # A dataset's `val` comes before its other splits.
            rows = [row for row in rows if row.name in selected_names]
        if not rows:
            continue
        config = build_trial_config(sweep, Trial(rows[0], sweep.seeds[0]), workdir)
        table = _build_table(sweep, rows, config, split, metrics_by_run, workdir)
        if table_counts[task, split.name] > 1:
            table.title = f"{dataset_name}, {split.name}"
        tables.append(table)
        if sweep.choose and split.name == "val":
            metric = config.metric or table.primary_metric
            if best_name := _select_best_row(table, metric):
                selected_names.append(best_name)
            selection = ", ".join(selected_names) or "none yet"
            selection_notes.insert(0, f"Chosen by {metric} on val: {selection}.")
    return Results(
        title=sweep.title,
        seeds=list(sweep.seeds),
        tables=tables,
        notes=[*sweep.notes, *_build_notes(sweep, tables), *selection_notes, *extra_notes],
        failures=_read_failures(sweep, workdir),
        x_label=sweep.axis,
        log_x_axis=sweep.log_axis,
    )


def _group_comparable_rows(sweep: Sweep, workdir: Path) -> list[_RowGroup]:
    """Groups the shown rows by task, split name and labels. A row joins a group for each split."""

    @functools.cache
    def load_splits(dataset_path: str) -> tuple[str, list[Split]]:
        dataset = Dataset(dataset_path)
        return dataset.path.name, _load_reported_splits(dataset, include_val=sweep.choose)

    groups: dict[Any, _RowGroup] = {}
    for row in sweep.rows:
        if not row.shown:
            continue
        task = serialize_config(build_trial_config(sweep, Trial(row, sweep.seeds[0]), workdir).task)
        dataset_name, splits = load_splits(to_absolute_path(row.data))
        for split in splits:
            key = (task, split.name, get_label_key(split))
            group = groups.setdefault(key, _RowGroup(task, dataset_name, split, []))
            group.rows.append(row)
    return list(groups.values())


def _load_reported_splits(dataset: Dataset, include_val: bool) -> list[Split]:
    """Returns the splits of `dataset` that get a table, with `val` first if `include_val`."""
    splits = {name: dataset.split(name) for name in dataset.split_names if name != "train"}
    labeled_names = [name for name, split in splits.items() if split.has_ground_truth]
    names = select_reported_splits(labeled_names)
    if include_val and "val" not in names:
        names.insert(0, "val")
    return [splits[name] for name in names]


def get_label_key(split: Split) -> tuple[Any, ...]:
    """Returns a key that is equal for splits with the same labels.

    Label equality ignores `fields`, which hold the ratings and anything else that an evaluator may
    read, so the key includes them explicitly.
    """
    return tuple(
        (label, json.dumps(dict(label.fields), sort_keys=True)) for label in split.scored_labels
    )


def _select_best_row(table: ResultTable, metric: str) -> str | None:
    """Returns the name of the best row with no failed seed, or None while any seed is pending."""
    if any("pending" in row.status for row in table.rows):
        return None
    means = {row.name: row.compute_mean(metric) or 0 for row in table.rows if not row.status}
    valid_names = [name for name, mean in means.items() if not math.isnan(mean)]
    return max(valid_names, key=means.__getitem__, default=None)


def _read_trial_metrics(sweep: Sweep, trial: Trial, workdir: Path) -> MetricsBySplit:
    """Returns a finished trial's metrics by split, with its training run's audit and costs."""
    training_trial = trial if trial.row.config else sweep.get_trial(trial.row.start, trial.seed)
    run_metrics = _compute_audit_metrics(training_trial, workdir)
    run_metrics |= read_cost_metrics(training_trial.get_run_directory(workdir))
    metrics_by_split = trial.get_run_directory(workdir).read_metrics()
    return {name: metrics | run_metrics for name, metrics in metrics_by_split.items()}


def _compute_audit_metrics(trial: Trial, workdir: Path) -> dict[str, float]:
    """Returns the percentage of training labels removed and the audit's AUROC, where they apply."""
    run = trial.get_run_directory(workdir)
    label_config = run.read_manifest().config["labels"]
    # These labels were removed before the method ran, so its audit does not include them.
    random_fraction = label_config["drop"] + label_config["blank"]
    audit = read_audit_summary(run)
    if audit is None:
        return {"removed": 100 * random_fraction} if random_fraction or trial.row.drop_like else {}
    method_fraction = audit.compute_action_fraction(*REMOVAL_ACTIONS)
    metrics = {"removed": 100 * (random_fraction + (1 - random_fraction) * method_fraction)}
    auroc = audit.auroc
    if auroc is not None:
        metrics["AUROC"] = auroc
    return metrics


def _build_table(
    sweep: Sweep,
    rows: list[Row],
    config: ConfigDict,
    split: Split,
    metrics_by_run: dict[str, MetricsBySplit],
    workdir: Path,
) -> ResultTable:
    """Returns the table of `rows` on `split`. `config` is that of the first row."""
    evaluator_class = get_evaluator_class(config.task).select_evaluator(split.labels)
    primary_metric = sweep.headline or evaluator_class.headline
    result_rows = []
    label_scores: dict[str, dict[int, _LabelScores]] = defaultdict(dict)  # By row name and seed.
    for row in rows:
        trials = [Trial(row, seed) for seed in sweep.seeds]
        unfinished_trials = [trial for trial in trials if trial.relative_path not in metrics_by_run]
        status = _format_status(unfinished_trials, workdir)
        result_row = ResultRow(
            row.name, [], {}, status=status, point=row.point, latex=row.latex, group=row.group
        )
        for trial in trials:
            if trial.relative_path not in metrics_by_run:
                continue
            metrics_by_split = metrics_by_run[trial.relative_path]
            # A run with synthetic noise is selected on noisy labels, as it would be in practice.
            # Those labels are not stored, so such a run has no per-label scores.
            if sweep.choose and split.name == "val" and NOISY_VAL_KEY in metrics_by_split:
                metrics = metrics_by_split[NOISY_VAL_KEY]
            else:
                metrics = metrics_by_split[split.name]
                label_scores[row.name][trial.seed] = _compute_label_scores(
                    trial, workdir, split, evaluator_class, primary_metric
                )
            result_row.run_paths.append(trial.relative_path)
            for metric, value in metrics.items():
                result_row.values_by_metric.setdefault(metric, []).append(value)
        result_rows.append(result_row)

    video_indices, video_count = _index_videos(split)
    for row, result_row in zip(rows, result_rows):
        baseline = row.baseline or rows[0].name
        if baseline != row.name:
            _compare_with_baseline(result_row, baseline, label_scores, video_indices)

    columns = list(sweep.metrics or evaluator_class.get_table_metrics(split.labels))
    columns += [config.metric or primary_metric, primary_metric]
    for metric in AUDIT_METRICS:
        if any(metric in result_row.values_by_metric for result_row in result_rows):
            columns.append(metric)
    return ResultTable(
        title=split.name,
        task=serialize_config(config.task),
        split=split.name,
        label_count=len(video_indices),
        video_count=video_count,
        metrics=[metric for metric in dict.fromkeys(columns) if metric not in COST_METRICS],
        primary_metric=primary_metric,
        rows=result_rows,
        minimized_metrics=tuple(sweep.minimized_metrics),
    )


def _compute_label_scores(
    trial: Trial, workdir: Path, split: Split, evaluator_class: type[Evaluator], metric: str
) -> _LabelScores:
    """Scores each label of `split` against the stored predictions of `trial`."""
    predictions = read_predictions(trial.get_run_directory(workdir), split, evaluator_class)
    scores, group_masks = evaluator_class.compute_grouped_scores(
        metric, split.scored_labels, predictions
    )
    return _LabelScores(scores, group_masks)


def _index_videos(split: Split) -> tuple[np.ndarray, int]:
    """Returns the video index of each scored label, and the number of videos."""
    # A video that only rejected labels refer to gets an index after those of the split's videos.
    video_ids = dict.fromkeys([*split.video_ids, *(label.video for label in split.rejected_labels)])
    index_by_video_id = {video_id: index for index, video_id in enumerate(video_ids)}
    video_indices = np.array([index_by_video_id[label.video] for label in split.scored_labels])
    return video_indices, len(video_ids)


def _compare_with_baseline(
    row: ResultRow,
    baseline: str,
    label_scores: dict[str, dict[int, _LabelScores]],
    video_indices: np.ndarray,
) -> None:
    """Sets `row.difference` from the seeds that both `row` and `baseline` finished, if any."""
    row_scores = label_scores[row.name]
    baseline_scores = label_scores[baseline]
    seeds = [seed for seed in row_scores if seed in baseline_scores]
    if not seeds:
        return
    group_masks = row_scores[seeds[0]].group_masks  # They depend only on the labels.
    if group_masks.any():
        differences = [row_scores[seed].scores - baseline_scores[seed].scores for seed in seeds]
        row.baseline = baseline
        row.difference = compute_paired_bootstrap_interval(
            np.mean(differences, axis=0), video_indices, group_masks
        )


def _format_status(unfinished_trials: Sequence[Trial], workdir: Path) -> str:
    """Returns a text such as "failed: seed 0; pending: seeds 1, 2"."""
    seeds_by_status = defaultdict(list)
    for trial in unfinished_trials:
        # A trial that another process finished after the metrics were read counts as pending.
        status = "failed" if trial.get_status(workdir) == "failed" else "pending"
        seeds_by_status[status].append(trial.seed)
    return "; ".join(
        f"{status}: {_format_seeds(seeds)}" for status, seeds in seeds_by_status.items()
    )


def _read_failures(sweep: Sweep, workdir: Path) -> list[str]:
    """Returns the name and the first line of the error of each failed trial."""
    failures = []
    for trial in sweep.trials:
        if trial.get_status(workdir) == "failed":
            first_line = files.read_text(trial.get_failure_path(workdir)).splitlines()[0]
            failures.append(f"{trial}: {first_line[:MAX_FAILURE_MESSAGE_LENGTH]}")
    return failures


def _build_notes(sweep: Sweep, tables: list[ResultTable]) -> list[str]:
    """Returns sentences that explain the tables' columns and warn of biased scores."""
    rows = [row for table in tables for row in table.rows]
    aggregation = ": mean ± standard deviation" if len(sweep.seeds) > 1 else ""
    notes = [f"Scores are in percent, over {_format_seeds(sweep.seeds)}{aggregation}."]
    if any(row.difference for row in rows):
        notes.append(
            "Δ is the difference from the baseline over the seeds that both rows finished. Its 95% "
            f"confidence interval is from {BOOTSTRAP_RESAMPLE_COUNT:,} paired bootstrap resamples "
            "of the videos, and does not include the variance between seeds."
        )
    if any("AUROC" in row.values_by_metric for row in rows):
        notes.append(
            "AUROC measures how well the noise score detects mismatched labels, from 0.5 (random) "
            "to 1."
        )
    if any(table.cost_metrics for table in tables):
        notes.append(
            "FLOPs are those of a forward pass on one label and its video. Train time is the mean "
            "over seeds, without compilation, validation or the run that a row starts from."
        )
    if sweep.overrides:
        assignments = ", ".join(f"{name}={value}" for name, value in sweep.overrides.items())
        notes.append(
            f"Overrides in every row that has the field and does not set it: {assignments}."
        )
    for table in tables:
        notes += _build_bias_notes(table)
    return notes


def _build_bias_notes(table: ResultTable) -> list[str]:
    """Returns warnings if the table's split selected the epoch or overlaps the training videos."""
    notes = []
    if table.split == "val":
        notes.append(
            f"{table.title} also selected each run's epoch, so its scores are biased upward."
        )
    leaking_rows = []
    for row in table.rows:
        if leaked_percentage := row.compute_mean("seen_in_training"):
            leaking_rows.append(f"{row.name} ({leaked_percentage:.3g}% of the labels)")
    if leaking_rows:
        notes.append(
            f"These rows were trained on videos of {table.title}, so their scores are biased "
            f"upward: {'; '.join(leaking_rows)}."
        )
    return notes


def _format_seeds(seeds: Sequence[int]) -> str:
    noun = "seeds" if len(seeds) > 1 else "seed"
    return f"{noun} {', '.join(map(str, seeds))}"
