"""Plots a sweep's primary metric against the x values of its rows."""

from collections import defaultdict
from pathlib import Path

from vidsift.line_plots import PlotFormat, render_line_plot
from vidsift.metric_headings import format_metric_heading
from vidsift.sweep.results import Results, ResultTable


def render_table_plot(
    results: Results, table: ResultTable, file_format: PlotFormat = "svg"
) -> bytes | None:
    """Plots the primary metric of one table, with its standard deviation over seeds.

    Args:
        results: The sweep's results, which describe the x axis.
        table: One of `results.tables`.
        file_format: "svg" or "pdf".

    Returns:
        The bytes of the file, or None if no row with a `point` has finished.
    """
    curves = defaultdict(list)
    for row in table.rows:
        mean = row.compute_mean(table.primary_metric)
        if row.point and mean is not None:
            curve_name, x = row.point
            curves[curve_name].append((x, mean, row.compute_std(table.primary_metric) or 0))
    if not curves:
        return None
    y_label = f"{format_metric_heading(table.primary_metric)} on {table.title} (%)"
    return render_line_plot(curves, results.x_label, y_label, results.log_x_axis, file_format)


def write_plots(results: Results, workdir: Path) -> None:
    """Writes the plots of `results` to `workdir`, as SVG and PDF.

    The first table's files are named `curves`, the second table's `curves2`, and so on.
    """
    for number, table in enumerate(results.tables, 1):
        stem = "curves" if number == 1 else f"curves{number}"
        for file_format in ("svg", "pdf"):
            if content := render_table_plot(results, table, file_format):
                (workdir / f"{stem}.{file_format}").write_bytes(content)
