"""A mock of training with known scores, and its datasets, for the tests of sweeps and reports."""

import csv

import numpy as np

from tests.helpers.tiny_media import write_video
from tests.helpers.written_runs import (
    make_moment_audit_rows,
    make_moment_labels,
    make_noise_key,
    make_predictor_with_iou,
    write_finished_run,
    write_random_dataset,
)
from vidsift.config import load_config

# A query that a report must show as text, and not interpret as HTML or as a template.
MARKUP_QUERY = '<img src=x onerror="alert(1)"> & {{ 7 * 7 }} café'


def write_moment_dataset(path):
    """Writes the dataset that `mock_training` assumes: videos a0-a4 to train and b0-b4 to test."""
    return write_random_dataset(path, train=make_moment_labels("a"), test=make_moment_labels("b"))


def mock_training(monkeypatch):
    """Replaces `train_and_evaluate`, and returns the list to which each call adds its config.

    A QA run answers "dog" if it sees the video, and "yes" if not. A moment run has an IoU of
    0.4 + seed / 5. With a method, the IoU is 0.2 higher, and the run has an audit.
    """
    trained_configs = []

    def write_mock_run(config, workdir, **_):
        trained_configs.append(config)
        if config.task == "qa":
            write_finished_run(config, workdir, lambda _: "dog" if config.visual else "yes")
        elif config.method.name == "plain":
            write_finished_run(config, workdir, make_predictor_with_iou(0.4 + config.seed / 5))
        else:
            labels = make_moment_labels("a")
            predict_label = make_predictor_with_iou(0.6 + config.seed / 5)
            audit_rows = make_moment_audit_rows(labels)
            write_finished_run(config, workdir, predict_label, audit_rows, make_noise_key(labels))

    monkeypatch.setattr("vidsift.training.train_and_evaluate", write_mock_run)
    return trained_configs


def read_csv_table(workdir):
    """Returns the rows of a sweep's `table.csv`, by row name."""
    with open(workdir / "table.csv", encoding="utf-8-sig") as file:
        return {row["row"]: row for row in csv.DictReader(file)}


def write_dataset_with_videos(directory):
    """Writes a moment dataset with `MARKUP_QUERY` as every training query, and returns its path.

    Video a4 turns from red to blue at 10 of 20 seconds, b0 is corrupt, and the rest are missing.
    """
    video_directory = directory / "videos"
    video_directory.mkdir()
    colors = np.array([[255, 0, 0], [0, 0, 255]], np.uint8)

    def render_frame(second):
        return np.tile(colors[second // 10], (32, 48, 1))

    write_video(video_directory / "a4.mp4", range(20), 1, render_frame)
    (video_directory / "b0.mp4").write_text("no video")
    return write_random_dataset(
        directory / "moments",
        video_directory,
        train=make_moment_labels("a", MARKUP_QUERY),
        test=make_moment_labels("b"),
    )


def write_audited_run(dataset_path, run_path):
    """Writes a run on `write_dataset_with_videos`. Its IoU is 0.25 on short moments, else 0.75."""
    labels = make_moment_labels("a", MARKUP_QUERY)

    def predict_label(label):
        iou = 0.25 if label.windows[0][1] == 4 else 0.75
        return make_predictor_with_iou(iou)(label)

    config = load_config("moments:recorrect", {"data": dataset_path})
    audit_rows = make_moment_audit_rows(labels)
    return write_finished_run(config, run_path, predict_label, audit_rows, make_noise_key(labels))
