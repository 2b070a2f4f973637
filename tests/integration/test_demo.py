"""Runs a reduced demo, from rendered videos to the report."""

import dataclasses

import pytest

from core_jax.errors import UserError
from vidsift.cli import main
from vidsift.demo import pipeline
from vidsift.runs.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("private_caches")


def add_blind_baseline(build_rows):
    """Wraps `build_rows` to return only its row on true labels, and that row without video."""

    def build_reduced_rows(datasets):
        row = build_rows(datasets)[0]
        blind_name = f"{row.name}, no video"
        overrides = {**row.overrides, "devices": 1, "epochs": 12}
        row = dataclasses.replace(row, overrides=overrides, baseline=blind_name)
        blind_overrides = {**overrides, "visual": False}
        return [row, dataclasses.replace(row, name=blind_name, overrides=blind_overrides)]

    return build_reduced_rows


def test_demo_models_beat_their_blind_baselines(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pipeline, "TRAIN_VIDEO_COUNT", 80)
    monkeypatch.setattr(pipeline, "TEST_VIDEO_COUNT", 16)
    for name in ("build_moment_rows", "build_qa_rows"):
        monkeypatch.setattr(pipeline, name, add_blind_baseline(getattr(pipeline, name)))
    monkeypatch.setattr(pipeline, "build_description_rows", lambda output_directory: [])

    assert main(["demo", f"--out={tmp_path}"]) == 0

    assert "Moments, true labels" in capsys.readouterr().out
    assert "QA, true labels" in (tmp_path / "report.html").read_text()
    metrics = {}
    for path in (tmp_path / "sweep" / "runs").glob("*/seed0"):
        run = RunDirectory(path)
        config = run.read_manifest().config
        metrics[config["task"], config["visual"]] = run.read_metrics()["test"]
    assert metrics["moments", True]["mIoU"] > metrics["moments", False]["mIoU"] + 30
    assert metrics["qa", True]["accuracy"] > metrics["qa", False]["accuracy"] + 20


def test_demo_rejects_a_directory_with_other_files(tmp_path):
    (tmp_path / "report.html").write_text("user content")
    with pytest.raises(UserError, match="holds no demo"):
        pipeline.run_demo(tmp_path)
    assert (tmp_path / "report.html").read_text() == "user content"
