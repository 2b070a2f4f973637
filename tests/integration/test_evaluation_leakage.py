"""Checks that evaluation reports training videos and rejected labels in the evaluated split."""

import json
import shutil

import pytest

from core_jax.dataset import Dataset
from core_jax.io.records import read_records
from core_jax.io.tables import write_table
from data_prep.dataset.sources import FeatureFileSource
from data_prep.prepare import prepare_dataset
from tests.helpers.tiny_runs import train_tiny_run, write_learnable_dataset
from vidsift.runs.directory import RunDirectory
from vidsift.runs.loading import load_run
from vidsift.scoring import score_files
from vidsift.task_registry import TASK_REGISTRY


@pytest.fixture(scope="module")
def retrieval_run_path(datasets, tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    train_tiny_run("qa:retrieval", datasets["qa"], path)
    return path


def prepare_renamed_copies(dataset_path, output_directory, missing_video_count=0):
    """Returns a dataset whose test split is the training split of `dataset_path`, with new ids.

    The first `missing_video_count` videos have no features, so their labels are rejected.
    """
    output_directory.mkdir()
    rows = []
    split = Dataset(dataset_path).split("train")
    for index, video_id in enumerate(split.video_ids):
        labels = [label for label in split.labels if label.video == video_id]
        rows += [(f"copy{index}", label.text, label.answer) for label in labels]
        if index >= missing_video_count:
            feature_path = dataset_path.parent / "features" / f"{video_id}.npy"
            shutil.copy(feature_path, output_directory / f"copy{index}.npy")
    write_table(output_directory / "labels.csv", ("video", "question", "answer"), rows)
    return prepare_dataset(
        TASK_REGISTRY["qa"].annotation_reader,
        {"test": output_directory / "labels.csv"},
        {"video": FeatureFileSource(output_directory)},
        output_directory / "data",
        text_encoder="words",
    )


def test_evaluate_counts_training_videos_with_other_id_format(
    datasets, retrieval_run_path, tmp_path
):
    dataset = Dataset(datasets["qa"])
    run = RunDirectory(shutil.copytree(retrieval_run_path, tmp_path / "run"))
    video_ids = [f"v_{video_id}.mp4" for video_id in dataset.split("test").video_ids]
    run.write_inputs(run.read_inputs() | {"videos": video_ids})
    assert load_run(run.path).evaluate_dataset(dataset)["test"]["seen_in_training"] == 100


def test_evaluate_counts_copies_of_pretraining_videos(datasets, tmp_path):
    pretrained_path = tmp_path / "pretrained"
    train_tiny_run("qa:e_vqa", datasets["qa"], pretrained_path, epochs=1)
    other_data = write_learnable_dataset(tmp_path / "other", "qa", seed=1)
    train_tiny_run(
        "qa:e_vqa", other_data, tmp_path / "tuned", epochs=1, init_from=str(pretrained_path)
    )
    tuned_run = load_run(tmp_path / "tuned")
    copies = prepare_renamed_copies(datasets["qa"], tmp_path / "copies")
    assert tuned_run.evaluate_dataset(copies)["test"]["seen_in_training"] == 100
    assert tuned_run.evaluate_dataset(Dataset(datasets["qa"]))["test"]["seen_in_training"] == 0


def test_evaluate_counts_rejected_labels_like_score(datasets, retrieval_run_path, tmp_path):
    dataset = prepare_renamed_copies(datasets["qa"], tmp_path / "copies", missing_video_count=12)
    output_run = RunDirectory(tmp_path / "output")
    metrics = load_run(retrieval_run_path).evaluate_dataset(dataset, output_run=output_run)["test"]
    predictions_path = output_run.get_predictions_path("test")
    expected = score_files("qa", tmp_path / "copies/labels.csv", predictions_path)
    assert (metrics["count"], metrics["missing"]) == (48, 24)
    assert 0 < metrics["accuracy"] <= 50
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert len(read_records(output_run.get_scores_path("test"), {"qid": ()})) == 48
    submission = json.loads((output_run.path / "predictions/test.json").read_text())
    assert {row["question_id"] for row in submission if row["answer"]} == set(range(24, 48))
