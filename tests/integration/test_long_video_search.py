"""Search for short moments in videos of 5 s to 20 min: by evaluation, `find` and a library."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import vidsift
from benchmarks.accuracy.lengths import FEATURE_WIDTH, OBJECT_NAMES, write_dataset
from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.io.files import read_jsonl
from data_prep.features import cache, readers
from tests.helpers.tiny_runs import read_test_predictions, train_tiny_run
from vidsift.cli import main
from vidsift.inference.library import MIN_SEARCHED_VIDEOS

TEST_VIDEO_COUNT = 15
RUN_OVERRIDES = {
    "clips": 0,
    "epochs": 3,
    "optimizer__learning_rate": 0.02,
    "model__members": 1,
    "model__width": 16,
    "model__dropout": 0.0,
    "model__input_dropout": 0.0,
    "model__text_dropout": 0.0,
    # With its three modules off, `recorrect` writes an audit and changes no label.
    "method__clean": False,
    "method__adjust": False,
    "method__correct": False,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A directory with `features`, the dataset `data` and the trained `run`."""
    directory = tmp_path_factory.mktemp("lengths")
    dataset_path = write_dataset(
        directory, [5, 240, 1200], train_video_count=36, test_video_count=TEST_VIDEO_COUNT
    )
    train_tiny_run("moments:recorrect", dataset_path, directory / "run", **RUN_OVERRIDES)
    return directory


@pytest.fixture(scope="module")
def model(root):
    """The loaded run. A test that changes the model loads its own."""
    return load_model(root)


@pytest.fixture(scope="module")
def labels(root):
    """The labels of the test split."""
    return Dataset(root / "data").split("test").labels


@pytest.fixture
def library_directory(root, tmp_path):
    """A copy of the test videos' features."""
    for path in (root / "features").glob("test*"):
        shutil.copy(path, tmp_path)
    return tmp_path


def load_model(root):
    return vidsift.load(root / "run", cache=root / "cache")


def load_model_with_arrays(root, transform_arrays):
    """Returns the model with `transform_arrays` applied to its retriever's stored arrays."""
    model = load_model(root)
    predictor = model.trained_run.predictor
    arrays = transform_arrays(predictor.task.arrays)
    predictor.task = dataclasses.replace(predictor.task, arrays=arrays)
    return model


def get_feature_path(root, label):
    return root / "features" / f"{label.video}.npy"


def find_absent_query(video_id, labels):
    """Returns a query whose event is not in the video."""
    present_queries = {label.text for label in labels if label.video == video_id}
    return min({f"a {name}" for name in OBJECT_NAMES} - present_queries)


def find_matching_videos(library, query):
    return {hit.video_id for hit in library.search(query) if hit.result.match > 0.5}


def test_run_finds_moments_at_every_duration(root):
    assert json.loads((root / "run/metrics.json").read_text())["test"]["mIoU"] > 75


def test_search_agrees_with_run_predictions(root, model, labels):
    for label, record in zip(labels[:9], read_test_predictions(root / "run")):
        video = model.encode(get_feature_path(root, label))
        [result] = model.search([video], label.text)
        np.testing.assert_allclose(result.windows[0], record["pred_relevant_windows"][0], atol=2e-3)
        assert result.match == pytest.approx(record["match"], abs=1e-3)
        assert result.match > 0.5
        assert model.match(video, find_absent_query(label.video, labels)) < 0.5
        [highlight] = result.highlights(1)
        assert abs(highlight.start - label.windows[0][0]) < model.chunking_config.chunk_seconds


def test_audit_has_times_of_whole_video(root):
    train_labels = Dataset(root / "data").split("train").labels
    window_by_qid = {label.qid: label.windows[0] for label in train_labels}
    audit_rows = read_jsonl(root / "run/audit.jsonl")
    assert len(audit_rows) == len(window_by_qid)
    for row in audit_rows:
        expected = pytest.approx(window_by_qid[row["qid"]], abs=0.011)
        assert (row["new_start"], row["new_end"]) == expected


def test_retrieval_ranks_videos_with_event_first(root, model, labels):
    dataset = Dataset(root / "data")
    metrics = model.trained_run.evaluate_dataset(dataset, include_retrieval=True)["test"]
    # Of the labels that have the same text, only one can have its video ranked first.
    texts = [label.text for label in labels]
    max_recall = 100 * len(set(texts)) / len(texts)
    assert metrics["VR-R@1"] == pytest.approx(max_recall)
    assert metrics["VR-R@10"] == 100
    assert metrics["VR-R@10-chance"] == pytest.approx(100 * 10 / TEST_VIDEO_COUNT)
    assert metrics["VCMR-R10@0.5"] > 80
    assert metrics["VCMR-R1@0.5"] <= max_recall + 1e-6


def test_library_reads_each_file_once_and_detects_changes(
    model, labels, library_directory, monkeypatch
):
    monkeypatch.setattr(cache, "MIN_FILE_AGE_NANOSECONDS", 0)
    (library_directory / "broken.npy").write_text("no array")
    query = labels[0].text
    expected_videos = {label.video for label in labels if label.text == query}

    # The first search builds the index.
    hits = model.library(library_directory).search(query)
    assert len(hits) == TEST_VIDEO_COUNT
    assert {hit.video_id for hit in hits[: len(expected_videos)]} == expected_videos
    assert all(hit.result.clips for hit in hits[:MIN_SEARCHED_VIDEOS])
    assert not any(hit.result.clips for hit in hits[MIN_SEARCHED_VIDEOS:])
    expected_match = model.match(model.encode(hits[-1].path), query)
    assert hits[-1].result.match == pytest.approx(expected_match, abs=1e-4)

    # A second library uses the cached index, and reads only the videos that it searches.
    read_paths = []
    original_read_streams = readers.read_streams

    def record_and_read_streams(path, *arguments):
        read_paths.append(path)
        return original_read_streams(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr("vidsift.inference.video_encoding.read_streams", record_and_read_streams)
        patch.setattr(cache, "compute_file_checksum", lambda path: pytest.fail(f"hashed {path}"))
        library = model.library(library_directory)
        assert find_matching_videos(library, query) == expected_videos
        assert len(read_paths) == MIN_SEARCHED_VIDEOS

    # An open library and a new one both detect a renamed file and an overwritten one.
    renamed_id = min(expected_videos)
    overwritten_id = hits[-1].video_id
    renamed_path = library_directory / f"{renamed_id}.npy"
    shutil.copy(renamed_path, library_directory / f"{overwritten_id}.npy")
    renamed_path.rename(library_directory / "new.npy")
    expected_videos = (expected_videos - {renamed_id}) | {overwritten_id, "new"}
    assert find_matching_videos(library, query) == expected_videos
    assert find_matching_videos(model.library(library_directory), query) == expected_videos


def test_library_searches_every_video_that_retriever_cannot_exclude(root, labels, tmp_path):
    uninformative_arrays = {"calibration": np.zeros(3), "can_skip_videos": False}
    model = load_model_with_arrays(root, lambda arrays: arrays | uninformative_arrays)
    label = next(label for label in labels if label.windows[0][1] <= 5)
    shutil.copy(get_feature_path(root, label), tmp_path / "z.npy")
    background_features = np.tile(np.eye(FEATURE_WIDTH)[-1], (10, 1))
    for index in range(MIN_SEARCHED_VIDEOS + 2):
        np.save(tmp_path / f"{index}.npy", background_features)

    hits = model.library(tmp_path).search(label.text)

    assert hits[-1].video_id == "z"
    assert all(hit.result.clips for hit in hits)
    assert hits[-1].result == model.search([model.encode(tmp_path / "z.npy")], label.text, 5)[0]


def test_library_of_format_3_searches_only_videos_that_could_rank(root, labels, library_directory):
    def remove_video_flag(arrays):
        return {key: value for key, value in arrays.items() if key != "can_skip_videos"}

    model = load_model_with_arrays(root, remove_video_flag)
    hits = model.library(library_directory).search(labels[0].text, top=1)
    assert len(hits) > MIN_SEARCHED_VIDEOS
    assert sum(bool(hit.result.clips) for hit in hits) == MIN_SEARCHED_VIDEOS


def test_library_looks_up_durations_by_id_and_skips_unlisted_file(root, labels, tmp_path, caplog):
    model = load_model(root)
    streams = tuple(
        dataclasses.replace(stream, fps=None) for stream in model.feature_loader.streams
    )
    model.feature_loader = dataclasses.replace(model.feature_loader, streams=streams)
    for name in ("v_abc", "unlisted"):
        shutil.copy(root / "features" / "test0.npy", tmp_path / f"{name}.npy")
    [hit] = model.library(tmp_path, {"abc": 5.0}).search(labels[0].text)
    assert (hit.video_id, hit.duration) == ("v_abc", 5)
    assert "has no entry for 'unlisted'" in caplog.text


def test_find_command_reports_absent_query_and_highlights(root, labels, tmp_path, capsys):
    label = labels[1]
    queries = [label.text, find_absent_query(label.video, labels)]
    arguments = ["find", str(get_feature_path(root, label)), *queries]
    arguments += ["--top=1", f"--run={root}/run", "--highlights"]

    assert main([*arguments, f"--picture={tmp_path}/timeline.svg"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 9
    assert [index for index, line in enumerate(lines) if "nothing matches" in line] == [5]
    assert "saliency" in (tmp_path / "timeline.svg").read_text()

    assert main([*arguments, "--json"]) == 0
    first_record = json.loads(capsys.readouterr().out.splitlines()[0])
    assert len(first_record["pred_saliency_scores"]) == 120


def test_run_without_retriever_supports_find_but_not_match(root, labels):
    model = load_model_with_arrays(root, lambda arrays: {})
    label = labels[1]
    video = model.encode(get_feature_path(root, label))
    assert len(model.find(video, label.text)) == 10
    with pytest.raises(UserError, match="or later"):
        model.match(video, label.text)
