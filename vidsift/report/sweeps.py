"""Builds a sweep's report: its tables and plots, followed by one run of each task in detail."""

from pathlib import Path
from typing import Any

from etils import epath

from vidsift.report import charts
from vidsift.report.runs import build_run_context
from vidsift.runs.directory import RunDirectory
from vidsift.sweep.plots import render_table_plot
from vidsift.sweep.results import RESULTS_FILENAME, ResultRow, Results, ResultTable
from vidsift.sweep.tables import format_caption, format_difference, format_mean_and_std


def has_sweep_results(directory: epath.Path) -> bool:
    """Returns whether `directory` holds a sweep whose table has been written."""
    return (directory / RESULTS_FILENAME).exists()


def build_sweep_context(workdir: Path, video_directory: epath.PathLike | None) -> dict[str, Any]:
    """Returns the context of `sweep.html`.

    Args:
        workdir: The sweep's directory.
        video_directory: The videos for thumbnails, or None for each dataset's own directory.
    """
    results = Results.from_directory(workdir)
    run_context_by_task = {}
    # A run's details include its test scores. After a selection on `val`, only the selected row may
    # show those, so the test tables, which have no other row, are searched first.
    for table in sorted(results.tables, key=lambda table: table.split == "val"):
        if table.task in run_context_by_task:
            continue
        if row := _select_featured_row(table, workdir):
            run_context = build_run_context(_get_first_run(row, workdir), video_directory)
            run_context_by_task[table.task] = run_context | {"name": row.name}
    return {
        "results": results,
        "sections": [_build_table_section(results, table) for table in results.tables],
        "featured_runs": list(run_context_by_task.values()),
        "format_mean_and_std": format_mean_and_std,
        "format_difference": format_difference,
    }


def _build_table_section(results: Results, table: ResultTable) -> dict[str, Any]:
    """Returns `table` with its caption, its plot and the scale of its confidence intervals."""
    svg = render_table_plot(results, table)
    magnitudes = [abs(value) for row in table.rows for value in row.difference or ()]
    return {
        "table": table,
        "caption": format_caption(table),
        "plot": charts.to_inline_svg(svg) if svg else None,
        "interval_scale": max(magnitudes, default=0) or 1,
        "baseline_names": {row.baseline for row in table.rows},
    }


def _select_featured_row(table: ResultTable, workdir: Path) -> ResultRow | None:
    """Returns the best row of `table` whose first run exists, preferring rows with an audit."""
    rows = [
        row for row in table.rows if row.run_paths and _get_first_run(row, workdir).has_manifest
    ]
    audited_rows = [row for row in rows if _get_first_run(row, workdir).has_audit]
    return max(
        audited_rows or rows,
        key=lambda row: row.compute_mean(table.primary_metric) or 0,
        default=None,
    )


def _get_first_run(row: ResultRow, workdir: Path) -> RunDirectory:
    return RunDirectory(workdir / row.run_paths[0])
