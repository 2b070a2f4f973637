"""The results of a sweep, and their stored form, `results.json`.

The alias of each field is its key in that file, so renaming a field does not change the format.
"""

import operator
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter

from core_jax.io import files
from vidsift.runs.statistics import ConfidenceInterval
from vidsift.sweep.costs import COST_METRICS

RESULTS_FILENAME = "results.json"


@dataclass
class ResultRow:
    """The results of one row of a sweep on one split.

    Attributes:
        name: The row's name.
        run_paths: The directories of the row's finished runs, relative to the sweep's directory.
        values_by_metric: Each metric's value in each of those runs.
        status: The seeds that have not finished, such as "failed: seed 0; pending: seeds 1, 2", or
            "" if all have.
        point: The name of the row's curve and its x value, if it is plotted.
        baseline: The name of the row that `difference` is relative to, or "".
        difference: The primary metric minus the baseline's, with its 95% confidence interval.
        latex: The row's name as LaTeX source, or "" to escape `name`.
        group: The name of the rows among which the best values are marked.
    """

    name: Annotated[str, Field(alias="name")]
    run_paths: Annotated[list[str], Field(alias="runs")]
    values_by_metric: Annotated[dict[str, list[float]], Field(alias="values")]
    status: Annotated[str, Field(alias="status")] = ""
    point: Annotated[tuple[str, float] | None, Field(alias="point")] = None
    baseline: Annotated[str, Field(alias="baseline")] = ""
    difference: Annotated[ConfidenceInterval | None, Field(alias="difference")] = None
    latex: Annotated[str, Field(alias="latex", exclude_if=operator.not_)] = ""
    group: Annotated[str, Field(alias="group", exclude_if=operator.not_)] = ""

    def compute_mean(self, metric: str) -> float | None:
        """Returns the mean of `metric` over seeds, or None if no run has it."""
        if metric not in self.values_by_metric:
            return None
        return statistics.fmean(self.values_by_metric[metric])

    def compute_std(self, metric: str) -> float | None:
        """Returns the sample standard deviation of `metric`, or None with fewer than two seeds."""
        values = self.values_by_metric.get(metric, [])
        return float(np.std(values, ddof=1)) if len(values) > 1 else None


@dataclass
class ResultTable:
    """Rows that were evaluated on identical labels, and can therefore be compared.

    Attributes:
        title: The split's name, after the dataset's name if another table has the same task and
            split name.
        task: The task's name.
        split: The split's name.
        label_count: The number of labels scored, including those that `prepare` rejected.
        video_count: The number of videos of those labels.
        metrics: The names of the metric columns.
        primary_metric: The metric that is compared between rows and plotted.
        rows: The results of each row, in the sweep's order.
        minimized_metrics: The metrics for which lower is better, apart from the costs.
    """

    title: Annotated[str, Field(alias="title")]
    task: Annotated[str, Field(alias="task")]
    split: Annotated[str, Field(alias="split")]
    label_count: Annotated[int, Field(alias="labels")]
    video_count: Annotated[int, Field(alias="videos")]
    metrics: Annotated[list[str], Field(alias="metrics")]
    primary_metric: Annotated[str, Field(alias="headline")]
    rows: Annotated[list[ResultRow], Field(alias="lines")]
    minimized_metrics: Annotated[
        tuple[str, ...], Field(alias="minimized", exclude_if=operator.not_)
    ] = ()

    @property
    def cost_metrics(self) -> list[str]:
        """The names of the cost columns: those of `COST_METRICS` that any run recorded."""
        recorded_metrics = {metric for row in self.rows for metric in row.values_by_metric}
        return [metric for metric in COST_METRICS if metric in recorded_metrics]


@dataclass
class Results:
    """Everything that a sweep's tables, plots and report show.

    Attributes:
        title: The sweep's title.
        seeds: The sweep's seeds.
        tables: A table for each distinct set of evaluation labels.
        notes: The sentences that are printed under the tables.
        failures: For each failed trial, its row, its seed and the first line of its error.
        x_label: The label of the plots' x axis.
        log_x_axis: Whether that axis is logarithmic.
    """

    title: Annotated[str, Field(alias="title")]
    seeds: Annotated[list[int], Field(alias="seeds")]
    tables: Annotated[list[ResultTable], Field(alias="blocks")]
    notes: Annotated[list[str], Field(alias="notes")]
    failures: Annotated[list[str], Field(alias="failures")]
    x_label: Annotated[str, Field(alias="axis")]
    log_x_axis: Annotated[bool, Field(alias="log_axis")]

    def write_json(self, workdir: Path) -> None:
        """Writes `results.json` in the sweep directory `workdir`."""
        stored = TypeAdapter(Results).dump_python(self, by_alias=True)
        files.write_json(workdir / RESULTS_FILENAME, stored)

    @classmethod
    def from_directory(cls, workdir: Path) -> Results:
        """Reads `results.json` in the sweep directory `workdir`.

        Raises:
            UserError: If the file is missing or damaged.
        """
        path = workdir / RESULTS_FILENAME
        with files.report_corruption(path, "Delete it; `vidsift sweep --table` writes it again"):
            return TypeAdapter(cls).validate_python(files.read_json(path))
