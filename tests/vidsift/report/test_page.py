"""Tests of the reports of runs and datasets."""

import base64
import html
import io
import re

import numpy as np
import pytest
from PIL import Image

from core_jax.audit import write_audit
from core_jax.errors import UserError
from core_jax.io import files
from tests.helpers.mock_sweeps import MARKUP_QUERY, write_audited_run, write_dataset_with_videos
from tests.helpers.written_runs import (
    make_moment_audit_rows,
    make_moment_labels,
    make_qa_labels,
    write_finished_run,
    write_random_dataset,
)
from vidsift import cli
from vidsift.config import load_config
from vidsift.report import report


@pytest.fixture(scope="module")
def moment_data(tmp_path_factory):
    return write_dataset_with_videos(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def qa_data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "qa"
    return write_random_dataset(path, train=make_qa_labels("a"), test=make_qa_labels("b"))


@pytest.fixture
def run(moment_data, tmp_path):
    return write_audited_run(moment_data, tmp_path / "run")


def read_visible_text(page_path):
    """Returns the text of the page's body, without tags and with single spaces."""
    body = page_path.read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_moment_report_shows_scores_audit_and_curves(run):
    text = read_visible_text(report(run.path))
    assert "mIoU 50.00" in text
    assert "mIoU by moment length 2 to 5 s 25.0% 5 10 to 20 s 75.0% 5" in text
    assert "IoU 0.75 b0 · 20.0 s true 8.0–20.0 predicted 8.0–17.0" in text
    tags = "dropped known to be mismatched suspicion 9"
    assert f"{MARKUP_QUERY} {tags} a4 · 20.0 s before 8.0–20.0 after dropped" in text
    assert "suspicion 5 a2 · 20.0 s before 8.0–20.0 after 5.0–10.0" in text
    assert "AUROC 0.875" in text
    assert "moved 70.0% 7 dropped 30.0% 3" in text
    assert "Training loss" in text
    assert "Validation" in text


def test_qa_report_shows_breakdowns_and_audit(qa_data, tmp_path):
    audit_rows = [
        {
            "qid": label.qid,
            "suspicion": -index,
            "action": "kept" if index else "blanked",
            "video": label.video,
            "question": label.text,
            "answer": label.answer,
        }
        for index, label in enumerate(make_qa_labels("a"))
    ]
    config = load_config("qa", {"data": qa_data})
    run = write_finished_run(config, tmp_path, lambda _: "dog", audit_rows)
    text = read_visible_text(report(run.path))
    assert "Accuracy by question type time 0.0% 15 object 100.0% 5" in text
    assert "Accuracy by first word is 0.0% 15 what 100.0% 5" in text
    assert "true A Dog predicted dog" in text
    assert "before yes after blanked" in text


def test_qa_dataset_report_shows_statistics(qa_data, tmp_path):
    text = read_visible_text(report(qa_data, tmp_path / "page.html"))
    assert "train 5 0.03 20 4.0 3.0 4 2" in text
    assert "Question prefixes is it 75.0% 15 what is 25.0% 5" in text
    assert "Answers yes 75.0% 15 dog 25.0% 5" in text


def test_moment_dataset_report_shows_statistics(moment_data, tmp_path):
    text = read_visible_text(report(moment_data, tmp_path / "page.html"))
    assert "test 5 0.03 10 2.0 3.0 3 8.0 s" in text
    assert "Moment length (% of the video) 20 60" in text


def test_thumbnails_are_in_time_order(run):
    # Only video a4 is readable, and it has two labels.
    encoded_strip, _ = re.findall(r"base64,([^\"]+)", report(run.path).read_text())
    strip = np.array(Image.open(io.BytesIO(base64.b64decode(encoded_strip))))
    center_pixels = strip[48, (np.arange(6) * 2 + 1) * strip.shape[1] // 12]
    assert center_pixels.argmax(axis=1).tolist() == [0, 0, 0, 2, 2, 2]  # Red, and then blue.


def test_report_ignores_audit_csv_resaved_by_spreadsheet(run):
    def format_cell(value):
        return str(value).replace(".", ",") if isinstance(value, float) else str(value)

    expected_text = read_visible_text(report(run.path))
    rows = make_moment_audit_rows(make_moment_labels("a", MARKUP_QUERY))[::-1]
    lines = [";".join(rows[0]), *(";".join(map(format_cell, row.values())) for row in rows)]
    run.audit_csv_path.write_text("\ufeff" + "\r\n".join(lines))
    assert read_visible_text(report(run.path)) == expected_text


def test_report_size_is_independent_of_label_count(run):
    original_size = report(run.path).stat().length
    labels = make_moment_labels("a") * 500 + make_moment_labels("a", "long " * 500) * 20
    write_audit(run.audit_csv_path, run.audit_jsonl_path, make_moment_audit_rows(labels))
    page_path = report(run.path)
    assert "of 5,200 training labels" in read_visible_text(page_path)
    assert page_path.stat().length < 1.2 * original_size


def test_report_without_dataset_keeps_scores_and_audit(run, tmp_path):
    manifest = files.read_json(run.path / "run.json")
    manifest["config"]["data"] = str(tmp_path / "missing")
    files.write_json(run.path / "run.json", manifest)
    text = read_visible_text(report(run.path))
    assert "dataset is left out" in text
    assert "mIoU 50.00" in text
    assert "Most suspicious" in text


def test_report_of_unfinished_run_shows_curves(run):
    run.metrics_path.unlink()
    text = read_visible_text(report(run.path))
    assert "has not finished" in text
    assert "Training loss" in text


def test_report_size_is_independent_of_step_count(run):
    def write_report(row_count):
        rows = [
            {"stage": "train", "step": step, "loss": step % 7, "learning_rate": 1, "grad_norm": 2}
            for step in range(row_count)
        ]
        files.write_jsonl(run.path / "steps.jsonl", rows)
        return report(run.path)

    short_size = len(write_report(200).read_bytes())
    page_path = write_report(20_000)
    assert len(page_path.read_bytes()) < 1.1 * short_size
    text = read_visible_text(page_path)
    assert all(title in text for title in ("loss by step", "Learning rate", "Gradient norm"))


def test_report_command_overwrites_earlier_report(run, capsys):
    for _ in range(2):
        assert cli.main(["report", str(run.path)]) == 0
    assert capsys.readouterr().out.split() == [f"{run.path}/report.html"] * 2


def test_report_rejects_invalid_output_path(run, tmp_path):
    with pytest.raises(UserError, match="is not a report"):
        report(run.path, run.metrics_path)
    with pytest.raises(UserError, match=r"must end in \.html"):
        report(run.path, tmp_path / "report.pdf")
    assert not (tmp_path / "report.pdf").exists()


def test_report_rejects_invalid_input_directories(run, tmp_path):
    with pytest.raises(UserError, match="not a run, a sweep or a dataset"):
        report(tmp_path)
    with pytest.raises(UserError, match="not a directory"):
        report(run.path, videos=tmp_path / "typo")
