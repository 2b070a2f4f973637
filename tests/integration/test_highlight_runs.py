"""Training, sweeps and reports on datasets with rated clips."""

import types

import numpy as np
import pytest

from core_jax.errors import UserError
from core_jax.io.files import read_jsonl, write_jsonl
from tests.helpers.tiny_runs import (
    OBJECT_NAMES,
    make_tiny_overrides,
    read_test_predictions,
    train_tiny_run,
)
from vidsift.cli import main
from vidsift.report import report
from vidsift.runs.directory import RunDirectory
from vidsift.sweep import Row, Sweep, run_sweep

CLIP_COUNT = 8
CLIP_SECONDS = 2
VIDEO_COUNT_BY_SPLIT = {"train": 48, "test": 8, "hidden": 2}
FITTING_OVERRIDES = {
    "epochs": 60,
    "clips": 0,
    "model__input_dropout": 0.0,
    "optimizer__learning_rate": 0.02,
}


def prepare_rated_dataset(directory, build_annotation):
    """Returns the path of a dataset in which the queried object is in 4 of a video's 8 clips.

    One of those four is the highlight. `build_annotation(is_inside, is_highlight)` returns the
    ground truth fields of a row. The split `hidden` has none.
    """
    rng = np.random.default_rng(0)
    clip_indices = np.arange(CLIP_COUNT)
    (directory / "features").mkdir()
    for split_name, video_count in VIDEO_COUNT_BY_SPLIT.items():
        rows = []
        for video_id in (f"{split_name}{index}" for index in range(video_count)):
            query_object, other_object = rng.permutation(4)[:2]
            start = int(rng.integers(5))
            is_inside = (start <= clip_indices) & (clip_indices < start + 4)
            is_highlight = clip_indices == start + rng.integers(4)
            object_features = np.eye(4)[np.where(is_inside, query_object, other_object)]
            features = np.column_stack([object_features, is_highlight])
            features += 0.05 * rng.normal(size=features.shape)
            np.save(directory / "features" / video_id, features)
            row = {
                "qid": video_id,
                "vid": video_id,
                "query": f"a {OBJECT_NAMES[query_object]}",
                "duration": CLIP_COUNT * CLIP_SECONDS,
            }
            if split_name != "hidden":
                row |= build_annotation(is_inside, is_highlight)
            rows.append(row)
        write_jsonl(directory / f"{split_name}.jsonl", rows)
    flags = [f"--split={name}={directory / name}.jsonl" for name in VIDEO_COUNT_BY_SPLIT]
    flags += [f"--features={directory}/features", f"--out={directory}/data"]
    assert main(["prepare", "moments", *flags, "--text-encoder=words", "--val-fraction=0.1"]) == 0
    return directory / "data"


def build_qvhighlights_annotation(is_inside, is_highlight):
    clip_ids = np.flatnonzero(is_inside).tolist()
    return {
        "relevant_windows": [[CLIP_SECONDS * clip_ids[0], CLIP_SECONDS * (clip_ids[-1] + 1)]],
        "relevant_clip_ids": clip_ids,
        "saliency_scores": [[4, 4, 4] if is_highlight[index] else [1, 2, 1] for index in clip_ids],
    }


def build_ratings_only_annotation(is_inside, is_highlight):
    return {"label": is_highlight[:, None].tolist(), "domain": "pets"}


def render_report(directory, output_directory):
    report(directory, output_directory / "report.html")
    return (output_directory / "report.html").read_text()


@pytest.fixture(scope="module")
def joint_run(tmp_path_factory):
    """A run on labels with both windows and ratings."""
    directory = tmp_path_factory.mktemp("joint")
    dataset_path = prepare_rated_dataset(directory, build_qvhighlights_annotation)
    metrics = train_tiny_run("moments", dataset_path, directory / "run", **FITTING_OVERRIDES)
    return types.SimpleNamespace(path=directory / "run", metrics=metrics)


@pytest.fixture(scope="module")
def ratings_dataset(tmp_path_factory):
    """The path of a dataset whose labels have only ratings."""
    return prepare_rated_dataset(tmp_path_factory.mktemp("ratings"), build_ratings_only_annotation)


@pytest.fixture(scope="module")
def ratings_sweep(ratings_dataset, tmp_path_factory):
    """A finished sweep of one `detr` run on `ratings_dataset`."""
    overrides = make_tiny_overrides("moments:detr", ratings_dataset, **FITTING_OVERRIDES)
    del overrides["data"]
    sweep = Sweep("Pets", [Row("detr", "moments:detr", str(ratings_dataset), overrides)], [0])
    directory = tmp_path_factory.mktemp("sweeps") / "sweep"
    [table] = run_sweep(sweep, directory).tables
    run_path = directory / table.rows[0].run_paths[0]
    return types.SimpleNamespace(sweep=sweep, directory=directory, table=table, run_path=run_path)


def test_joint_run_learns_windows_and_ratings(joint_run):
    assert set(joint_run.metrics) == {"val", "test"}
    assert joint_run.metrics["test"]["HL-min-VeryGood-Hit1"] > 80  # Windows alone would give 25.
    assert joint_run.metrics["test"]["mIoU"] > 70


def test_joint_run_writes_submission_for_unlabeled_split(joint_run):
    for record in read_jsonl(joint_run.path / "predictions/hidden.jsonl"):
        assert {*record} == {"qid", "vid", "query", "pred_relevant_windows", "pred_saliency_scores"}
        assert len(record["pred_saliency_scores"]) == CLIP_COUNT
        boundaries = np.array(record["pred_relevant_windows"])[:, :2]
        assert (boundaries % CLIP_SECONDS == 0).all()


def test_joint_run_report_shows_highlight_metrics(joint_run, tmp_path):
    assert "HL Hit@1" in render_report(joint_run.path, tmp_path)


def test_ratings_sweep_tabulates_highlight_metrics(ratings_sweep):
    table = ratings_sweep.table
    assert (table.metrics, table.primary_metric) == (["domain/pets", "HL-mAP"], "HL-mAP")
    assert table.rows[0].compute_mean("HL-mAP") > 90  # Random scores give about 23.


def test_ratings_run_validates_on_highlight_metric(ratings_sweep):
    assert max(row["val"] for row in read_jsonl(ratings_sweep.run_path / "log.jsonl")) > 90


def test_ratings_run_gets_highlight_defaults_unless_overridden(ratings_sweep):
    model_config = RunDirectory(ratings_sweep.run_path).read_manifest().config["model"]
    assert (model_config["relative"], model_config["input_dropout"]) == (True, 0)


def test_ratings_sweep_is_up_to_date_on_second_run(ratings_sweep):
    metrics_path = ratings_sweep.run_path / "metrics.json"
    modification_time = metrics_path.stat().st_mtime_ns
    run_sweep(ratings_sweep.sweep, ratings_sweep.directory)
    assert metrics_path.stat().st_mtime_ns == modification_time


def test_ratings_run_top_window_contains_most_salient_clip(ratings_sweep):
    for record in read_test_predictions(ratings_sweep.run_path):
        start, end, _ = record["pred_relevant_windows"][0]
        assert start <= CLIP_SECONDS * (np.argmax(record["pred_saliency_scores"]) + 0.5) <= end


def test_ratings_reports_show_saliency(ratings_sweep, ratings_dataset, tmp_path):
    cases = [(ratings_sweep.run_path, "HL-mAP by domain"), (ratings_dataset, "Rated clips")]
    for directory, expected_heading in cases:
        page = render_report(directory, tmp_path)
        assert expected_heading in page
        assert 'class="track heatmap' in page


@pytest.mark.parametrize(
    ("option", "expected_error"), [("sift", "corrects windows"), ("simbase", "gives no saliency")]
)
def test_ratings_dataset_rejects_window_only_component(
    option, expected_error, ratings_dataset, tmp_path
):
    with pytest.raises(UserError, match=expected_error):
        train_tiny_run(f"moments:{option}", ratings_dataset, tmp_path / "run")
