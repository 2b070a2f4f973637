"""Tests of how a sweep's runs are grouped into tables and compared."""

import dataclasses
import math

import pytest

from core_jax.schema import SALIENCY_FIELD
from tests.helpers.written_runs import make_moment_labels, write_random_dataset
from vidsift.sweep import Results, Row, Sweep, aggregation, run_sweep
from vidsift.sweep.results import ResultRow, ResultTable

pytestmark = pytest.mark.usefixtures("trained_configs")


def make_qa_rows(qa_data):
    return [Row("Dog", "qa", qa_data), Row("Yes", "qa:non_visual", qa_data)]


def test_tables_separate_datasets_with_different_ratings(tmp_path):
    rows = []
    for name, rating in (("low", 1), ("high", 4), ("copy", 4)):
        fields = {SALIENCY_FIELD: [[rating]] * 10}
        labels = [dataclasses.replace(label, fields=fields) for label in make_moment_labels("b")]
        data = write_random_dataset(tmp_path / name, train=labels, test=labels)
        rows.append(Row(name, "moments", data))
    tables = run_sweep(Sweep("Ratings", rows), tmp_path / "out").tables
    assert [[row.name for row in table.rows] for table in tables] == [["low"], ["high", "copy"]]


def test_tables_compare_only_rows_with_same_test_labels(moment_data, tmp_path):
    same_test_data = write_random_dataset(
        tmp_path / "same", train=make_moment_labels("c"), test=make_moment_labels("b")
    )
    other_test_data = write_random_dataset(
        tmp_path / "other", train=make_moment_labels("a"), test=make_moment_labels("b", "it shuts")
    )
    rows = [
        Row("A", "moments", moment_data),
        Row("B", "moments", other_test_data),
        Row("C", "moments", same_test_data),
    ]
    tables = run_sweep(Sweep("", rows), tmp_path / "out").tables
    assert {table.title: [(row.name, row.baseline) for row in table.rows] for table in tables} == {
        "moments, test": [("A", ""), ("C", "A")],
        "other, test": [("B", "")],
    }


def test_tables_cover_each_task_without_val(moment_data, qa_data, tmp_path):
    rows = [*make_qa_rows(qa_data), Row("Span", "moments", moment_data)]
    results = run_sweep(Sweep("", rows), tmp_path)
    row_counts = [(table.task, len(table.rows)) for table in results.tables]
    assert row_counts == [("qa", 2), ("moments", 1)]
    assert Results.from_directory(tmp_path) == results


@pytest.mark.parametrize(
    ("metric", "expected_difference"),
    [("accuracy", 50), ("mean", 0), ("yes_no", 100), ("others", -100)],
)
def test_difference_equals_difference_of_means(qa_data, tmp_path, metric, expected_difference):
    [table] = run_sweep(Sweep("", make_qa_rows(qa_data), headline=metric), tmp_path).tables
    dog_row, yes_row = table.rows
    assert yes_row.difference.value == expected_difference
    assert yes_row.compute_mean(metric) - dog_row.compute_mean(metric) == expected_difference


def test_select_best_row_skips_nan_scores():
    scores_by_name = {"nan": [math.nan] * 2, "low": [1.0, 1.0], "high": [2.0, 3.0]}
    rows = [ResultRow(name, [], {"score": scores}) for name, scores in scores_by_name.items()]
    table = ResultTable("val", "qa", "val", 1, 1, ["score"], "score", rows)
    assert aggregation._select_best_row(table, "score") == "high"
