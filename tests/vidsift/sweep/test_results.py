"""Tests of a sweep's results and of the format of `results.json`."""

import json
import math

import pytest

from core_jax.errors import UserError
from vidsift.runs.statistics import ConfidenceInterval
from vidsift.sweep.results import ResultRow, Results, ResultTable

# What the released version wrote for `RESULTS`, without its indentation.
RELEASED_JSON = """
{"title": "Ratio", "seeds": [0, 1], "blocks": [{"title": "test", "task": "moments", "split": "test",
"labels": 10, "videos": 5, "metrics": ["mIoU"], "headline": "mIoU", "lines": [{"name": "Plain",
"runs": ["runs/plain/seed0"], "values": {"mIoU": [40.0], "count": [10]},
"status": "pending: seed 1", "point": null, "baseline": "", "difference": null}, {"name": "Cleaned",
"runs": ["runs/cleaned/seed0"], "values": {"mIoU": [60.0]}, "status": "failed: seed 1",
"point": ["ReCorrect", 40], "baseline": "Plain", "difference": [20.0, 19.5, 20.5]}]}],
"notes": ["A note."], "failures": ["Cleaned, seed 1: MemoryError"], "axis": "Labels dropped (%)",
"log_axis": false}
"""
ROWS = [
    ResultRow("Plain", ["runs/plain/seed0"], {"mIoU": [40.0], "count": [10]}, "pending: seed 1"),
    ResultRow(
        name="Cleaned",
        run_paths=["runs/cleaned/seed0"],
        values_by_metric={"mIoU": [60.0]},
        status="failed: seed 1",
        point=("ReCorrect", 40),
        baseline="Plain",
        difference=ConfidenceInterval(20.0, 19.5, 20.5),
    ),
]
RESULTS = Results(
    title="Ratio",
    seeds=[0, 1],
    tables=[ResultTable("test", "moments", "test", 10, 5, ["mIoU"], "mIoU", ROWS)],
    notes=["A note."],
    failures=["Cleaned, seed 1: MemoryError"],
    x_label="Labels dropped (%)",
    log_x_axis=False,
)


def test_results_reads_released_format(tmp_path):
    (tmp_path / "results.json").write_text(RELEASED_JSON)
    results = Results.from_directory(tmp_path)
    assert results == RESULTS
    assert isinstance(results.tables[0].rows[1].difference, ConfidenceInterval)


def test_results_writes_released_format(tmp_path):
    RESULTS.write_json(tmp_path)
    expected_text = json.dumps(json.loads(RELEASED_JSON), indent=2) + "\n"
    assert (tmp_path / "results.json").read_text() == expected_text


def test_results_preserves_nan_scores(tmp_path):
    (tmp_path / "results.json").write_text(RELEASED_JSON.replace("[40.0]", "[NaN, NaN]"))
    Results.from_directory(tmp_path).write_json(tmp_path)
    row = Results.from_directory(tmp_path).tables[0].rows[0]
    assert math.isnan(row.compute_mean("mIoU"))
    assert math.isnan(row.compute_std("mIoU"))


def test_results_reports_invalid_file(tmp_path):
    (tmp_path / "results.json").write_text('{"title": "Ratio"}')
    with pytest.raises(UserError, match=r"results\.json is damaged.*--table"):
        Results.from_directory(tmp_path)
