"""Tests of the files that show a sweep's results."""

import math
import re

import pytest

from core_jax.io import files
from tests.helpers.mock_sweeps import read_csv_table
from vidsift.report import report
from vidsift.sweep import Row, Sweep, run_sweep
from vidsift.sweep.costs import COST_METRICS, format_cost
from vidsift.sweep.results import ResultRow, Results, ResultTable
from vidsift.sweep.tables import format_latex


def list_bold_values(metric, values, groups=None, minimized_metrics=()):
    """Returns the bold text in each row of a LaTeX table with one seed of `metric`, or ""."""
    rows = [
        ResultRow(f"row{index}", [], {} if value is None else {metric: [value]}, group=group)
        for index, (value, group) in enumerate(zip(values, groups or [""] * len(values)))
    ]
    metrics = [] if metric == "parameters" else [metric]
    table = ResultTable("test", "moments", "test", 1, 1, metrics, "mIoU", rows, minimized_metrics)
    lines = format_latex(Results("", [0], [table], [], [], "x", False)).splitlines()
    row_lines = [line for line in lines if line.startswith("row")]
    return ["".join(re.findall(r"\\textbf\{(.*?)\}", line)) for line in row_lines]


def test_row_name_is_escaped_in_every_format(moment_data, trained_configs, tmp_path):
    name = r"=1|<b> 5% $\x$"
    rows = [
        Row(name, "moments", moment_data, point=(name, 1)),
        Row("B", "moments", moment_data, point=(name, 2)),
    ]
    run_sweep(Sweep("", rows), tmp_path)
    assert "'" + name in read_csv_table(tmp_path)
    assert r"| =1\|\<b\> 5% \$\\x\$ |" in (tmp_path / "table.md").read_text()
    latex = (tmp_path / "table.tex").read_text()
    assert r"=1\textbar{}\textless{}b\textgreater{} 5\% \$\textbackslash{}x\$ &" in latex
    assert r">=1|&lt;b&gt; 5% $\x$</text>" in (tmp_path / "curves.svg").read_text()
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")
    page = report(tmp_path).read_text()
    assert page.count("=1|&lt;b&gt; 5%") >= 2
    assert name not in page


@pytest.mark.parametrize(
    ("metric", "values", "expected"),
    [
        ("mIoU", [9.0, 41.001, 40.996, 40.99], ["", "41.00", "41.00", ""]),
        ("mIoU", [math.nan, None, 1.0, 2.0], ["", "", "", "2.00"]),
        ("AUROC", [0.751, 0.752], ["", "0.752"]),
        ("AUROC", [None, 0.9], ["", ""]),
        ("removed", [10.0, 30.0], ["", ""]),
        ("parameters", [2e6, 9e5], ["", "900k"]),
        ("parameters", [2e6, 2e6], ["", ""]),
    ],
)
def test_latex_has_best_displayed_value_in_bold(metric, values, expected):
    assert list_bold_values(metric, values) == expected


def test_latex_ranks_rows_within_their_group():
    groups = ["upper bound", "a", "a", "b", "b"]
    assert list_bold_values("mIoU", [9, 1, 2, 4, 3], groups) == ["", "", "2.00", "4.00", ""]


def test_latex_has_lowest_value_of_minimized_metric_in_bold():
    assert list_bold_values("MAE", [2, 1], minimized_metrics=("MAE",)) == ["", "1.00"]


def test_latex_name_replaces_name_only_in_latex(moment_data, trained_configs, tmp_path):
    rows = [
        Row("lambda_0.7", "moments", moment_data, latex=r"$\lambda=0.7$"),
        Row("$x$", "moments:sift", moment_data),
    ]
    run_sweep(Sweep("", rows), tmp_path)
    latex = (tmp_path / "table.tex").read_text()
    first_row, second_row = latex.split("\\midrule\n")[1].splitlines()[:2]
    assert first_row.startswith(r"$\lambda=0.7$ & ")
    assert second_row.startswith(r"\$x\$ & ")
    assert second_row.endswith(r"& $\lambda=0.7$ \\")  # Its baseline.
    assert list(read_csv_table(tmp_path)) == ["lambda_0.7", "$x$"]
    assert format_latex(Results.from_directory(tmp_path)) == latex


def test_tables_show_costs_of_runs_that_recorded_them(moment_data, trained_configs, tmp_path):
    rows = [Row("Old", "moments", moment_data), Row("New", "moments:detr", moment_data)]
    sweep = Sweep("", rows, seeds=(0, 1))
    run_sweep(sweep, tmp_path)
    assert "Params" not in (tmp_path / "table.md").read_text()
    for seed, seconds in enumerate([100.0, 200.0]):
        stage_seconds = {"judge": seconds, "train": 30.0}
        cost = {"parameters": 1_254_000, "flops_per_label": 3e9, "stage_seconds": stage_seconds}
        files.write_json(tmp_path / f"runs/new/seed{seed}/cost.json", cost)
    run_sweep(sweep, tmp_path)

    csv_rows = read_csv_table(tmp_path)
    assert list(csv_rows["New"])[-4:] == ["status", *COST_METRICS]
    assert [float(csv_rows["New"][name]) for name in COST_METRICS] == [1_254_000, 3e9, 180]
    assert [csv_rows["Old"][name] for name in COST_METRICS] == ["", "", ""]
    assert re.search(r"1\.25M \| +3\.00G \| +3\.0 min \|", (tmp_path / "table.md").read_text())
    assert r"& 1.25M & 3.00G & 3.0 min \\" in (tmp_path / "table.tex").read_text()
    assert "<td>1.25M</td><td>3.00G</td><td>3.0 min</td>" in report(tmp_path).read_text()
    assert "<b>2.2 min</b>" in report(tmp_path / "runs/new/seed0").read_text()


@pytest.mark.parametrize(
    ("metric", "value", "expected"),
    [
        ("parameters", 0, "0"),
        ("parameters", 999, "999"),
        ("parameters", 999_700, "1.00M"),
        ("flops_per_label", 123_400_000_000, "123G"),
        ("training_seconds", 119.0, "119.0 s"),
        ("training_seconds", 9000.0, "2.5 h"),
    ],
)
def test_format_cost_selects_unit(metric, value, expected):
    assert format_cost(metric, value) == expected
