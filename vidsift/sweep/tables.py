"""Formats the results of a sweep as Markdown, LaTeX and CSV tables."""

import functools
import math
import re
from pathlib import Path
from typing import Any

from core_jax.io import files
from core_jax.io.tables import write_table
from vidsift.metric_headings import NON_SCORE_METRICS, format_metric_heading
from vidsift.sweep.costs import COST_METRICS, format_cost
from vidsift.sweep.results import ResultRow, Results, ResultTable
from vidsift.task_registry import TASK_REGISTRY

MISSING_VALUE = "–"
# Metrics that describe a run or its labels, so that neither a higher nor a lower value is better.
UNRANKED_METRICS = ("removed", *NON_SCORE_METRICS)
LATEX_ESCAPE_TABLE = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # At the start of a row, these would be parsed as arguments of the preceding `\\`.
        **{character: "{" + character + "}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "−": "$-$",
        "–": "--",
        "Δ": r"$\Delta$",
        "†": r"$^\dagger$",
        "\n": " ",
    }
)


def format_caption(table: ResultTable) -> str:
    """Returns the title and size of `table`, such as "test: 3,720 queries on 1,334 videos"."""
    label_name = "labels"
    if table.task in TASK_REGISTRY:
        label_name = TASK_REGISTRY[table.task].plural_label_name
    return f"{table.title}: {table.label_count:,} {label_name} on {table.video_count:,} videos"


def format_mean_and_std(row: ResultRow, metric: str) -> str:
    """Returns `metric` of `row` as "MEAN ± STD", or as a dash if no run has it.

    A cost, or a score of one seed, has only "MEAN".
    """
    mean = row.compute_mean(metric)
    if mean is None:
        return MISSING_VALUE
    std = None if metric in COST_METRICS else row.compute_std(metric)
    return " ± ".join(_format_value(metric, value) for value in (mean, std) if value is not None)


def format_difference(row: ResultRow) -> str:
    """Returns the difference of `row` from its baseline, such as "+1.20 [−0.30, +2.70]"."""
    if not row.difference:
        return MISSING_VALUE
    return "{:+z.2f} [{:+z.2f}, {:+z.2f}]".format(*row.difference).replace("-", "−")


def format_markdown(results: Results) -> str:
    """Returns `results` as a Markdown document with the title, each table and the notes."""
    sections = [f"# {_escape_markdown(results.title)}"]
    for table in results.tables:
        sections.append(f"## {_escape_markdown(format_caption(table))}")
        sections.append(_format_markdown_table(table))
    sections.append("\n".join(f"- {_escape_markdown(note)}" for note in _list_notes(results)))
    return "\n\n".join(sections) + "\n"


def format_latex(results: Results) -> str:
    """Returns a `tabular` for each table of `results`, with the title and notes as comments.

    The best value of each column is bold. The including document must load the `booktabs` package.
    """
    lines = [f"% {' '.join(text.split())}" for text in (results.title, *_list_notes(results))]
    for table in results.tables:
        alignments = _get_column_alignments(table)
        caption = _escape_latex(format_caption(table))
        lines += [
            "",
            rf"\begin{{tabular}}{{{alignments}}}",
            rf"\multicolumn{{{len(alignments)}}}{{l}}{{{caption}}} \\",
            r"\toprule",
            *_format_latex_rows(table),
            r"\bottomrule",
            r"\end{tabular}",
        ]
    return "\n".join(lines) + "\n"


def write_tables(results: Results, workdir: Path) -> None:
    """Writes `results` to `table.md`, `table.tex` and, unrounded, `table.csv` in `workdir`."""
    files.write_text(workdir / "table.md", format_markdown(results))
    files.write_text(workdir / "table.tex", format_latex(results))
    metrics = list(dict.fromkeys(metric for table in results.tables for metric in table.metrics))
    header = ["task", "split", "row", "curve", "x", "seeds"]
    for metric in metrics:
        header += [metric, f"{metric}_std"]
    header += ["compared", "baseline", "difference", "low", "high", "status"]
    header += COST_METRICS
    rows = [_build_csv_row(table, row, metrics) for table in results.tables for row in table.rows]
    write_table(workdir / "table.csv", header, rows)


def _build_csv_row(table: ResultTable, row: ResultRow, metrics: list[str]) -> list[Any]:
    point = row.point or ("", "")
    difference = row.difference or ("", "", "")
    cells: list[Any] = [table.task, table.title, row.name, *point, len(row.run_paths)]
    for metric in metrics:
        cells += [row.compute_mean(metric), row.compute_std(metric)]
    cells += [table.primary_metric, row.baseline, *difference, row.status]
    return [*cells, *map(row.compute_mean, COST_METRICS)]


def _format_value(metric: str, value: float) -> str:
    if metric in COST_METRICS:
        return format_cost(metric, value)
    return f"{value:.3f}" if metric == "AUROC" else f"{value:.2f}"


def _format_latex_rows(table: ResultTable) -> list[str]:
    """Returns the header and the rows of `table`, with a rule before each group of rows."""
    latex_names = {row.name: row.latex or _escape_latex(row.name) for row in table.rows}
    cost_metrics = table.cost_metrics
    find_best_mean = functools.cache(functools.partial(_find_best_mean, table))

    def format_value(row: ResultRow, metric: str) -> str:
        return _format_latex_value(row, metric, find_best_mean(row.group, metric))

    def format_line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [format_line([_escape_latex(heading) for heading in _format_header(table)])]
    previous_group = None
    for row in table.rows:
        if row.group != previous_group:
            lines.append(r"\midrule")
        previous_group = row.group
        cells = [
            latex_names[row.name] + _escape_latex(_format_status_suffix(row)),
            *(format_value(row, metric) for metric in table.metrics),
            _escape_latex(format_difference(row)),
            latex_names.get(row.baseline, _escape_latex(row.baseline)),
            *(format_value(row, metric) for metric in cost_metrics),
        ]
        lines.append(format_line(cells))
    return lines


def _format_latex_value(row: ResultRow, metric: str, best_mean: float | None) -> str:
    """Returns `metric` of `row`. Its mean is bold if it has the same digits as `best_mean`."""
    mean, separator, std = format_mean_and_std(row, metric).partition(" ±")
    if best_mean is not None and mean == _format_value(metric, best_mean):
        return rf"\textbf{{{mean}}}" + _escape_latex(separator + std)
    return _escape_latex(mean + separator + std)


def _find_best_mean(table: ResultTable, group: str, metric: str) -> float | None:
    """Returns the best mean of `metric` in the rows of `group`, or None if none is to be marked.

    That applies to fewer than two values, and to a cost that is the same in every row.
    """
    all_means = (row.compute_mean(metric) for row in table.rows if row.group == group)
    means = [mean for mean in all_means if mean is not None and not math.isnan(mean)]
    if len(means) < 2 or metric in UNRANKED_METRICS:
        return None
    if metric in COST_METRICS and len({format_cost(metric, mean) for mean in means}) == 1:
        return None
    return min(means) if metric in (*COST_METRICS, *table.minimized_metrics) else max(means)


def _escape_latex(text: str) -> str:
    return text.translate(LATEX_ESCAPE_TABLE)


def _format_markdown_table(table: ResultTable) -> str:
    """Returns `table` with its cells padded, so that it is also readable in a terminal."""
    rows = [[_escape_markdown(cell) for cell in cells] for cells in _format_cells(table)]
    padded_columns = []
    for column, alignment in zip(zip(*rows), _get_column_alignments(table)):
        width = max(3, *map(len, column))
        if alignment == "r":
            padded_cells = [cell.rjust(width) for cell in column]
            padded_cells.insert(1, ":".rjust(width, "-"))
        else:
            padded_cells = [cell.ljust(width) for cell in column]
            padded_cells.insert(1, "-" * width)
        padded_columns.append(padded_cells)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*padded_columns))


def _escape_markdown(text: str) -> str:
    """Returns `text` on one line, with a backslash before each character that could be markup."""
    return re.sub(r"[\\`*_<>|&$~]|\](?=[(\[:])", r"\\\g<0>", " ".join(text.split()))


def _format_cells(table: ResultTable) -> list[list[str]]:
    """Returns the unescaped text of each cell, row by row, starting with the header."""
    rows = [_format_header(table)]
    cost_metrics = table.cost_metrics
    for row in table.rows:
        name = row.name + _format_status_suffix(row)
        scores = [format_mean_and_std(row, metric) for metric in table.metrics]
        costs = [format_mean_and_std(row, metric) for metric in cost_metrics]
        rows.append([name, *scores, format_difference(row), row.baseline, *costs])
    return rows


def _format_header(table: ResultTable) -> list[str]:
    return [
        "",
        *map(format_metric_heading, table.metrics),
        f"Δ {format_metric_heading(table.primary_metric)} [95%]",
        "Baseline",
        *map(format_metric_heading, table.cost_metrics),
    ]


def _format_status_suffix(row: ResultRow) -> str:
    return f" ({row.status})" if row.status else ""


def _get_column_alignments(table: ResultTable) -> str:
    """Returns a letter for each column: "l" for the two of names, and "r" for those of numbers."""
    return "l" + "r" * (len(table.metrics) + 1) + "l" + "r" * len(table.cost_metrics)


def _list_notes(results: Results) -> list[str]:
    return [*results.notes, *(f"Failed: {failure}" for failure in results.failures)]
