"""Tests that `Mistakes` scores predictions as the run's metrics do."""

import dataclasses

import pytest

from core_jax.dataset import Dataset
from core_jax.schema import Moment, Pair
from vidsift.serve.mistakes import Mistakes


@pytest.mark.parametrize(
    ("run_name", "rejected_label", "expected_mean"),
    [
        ("moments", Moment("r", "missing_video", "a cat", ((1.0, 2.0),)), 100 * 5 / 11),
        ("qa", Pair("r", "missing_video", "Who?", "a cat", clip=(1.0, 2.0)), 100 * 15 / 21),
    ],
)
def test_select_counts_a_rejected_label_as_missing(
    run_templates, monkeypatch, run_name, rejected_label, expected_mean
):
    read_split = Dataset.split

    def read_split_with_rejected_label(dataset, name):
        return dataclasses.replace(read_split(dataset, name), rejected_labels=[rejected_label])

    monkeypatch.setattr(Dataset, "split", read_split_with_rejected_label)
    mistakes = Mistakes(run_templates / run_name, "test")
    page = mistakes.select()
    assert page.missing_count == 1
    assert page.mean_score == pytest.approx(expected_mean)
    [prediction] = mistakes.select(text="cat").predictions
    assert (prediction.video, prediction.score, prediction.grade) == ("missing_video", 0, "missing")
    assert prediction.clip == getattr(rejected_label, "clip", None)
