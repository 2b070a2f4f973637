"""Runs `vidsift prepare` on small feature files, with a mock text encoder."""

import dataclasses
import json
import pickle
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from core_jax.data.record_reader import RecordReader
from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.io.records import read_records
from core_jax.schema import DatasetMetadata, Moment, Pair, StreamMetadata, require_same_inputs
from core_jax.splits.leaks import find_leaked_videos
from data_prep.dataset.builder import stage_output_directory
from data_prep.encoders import registry
from data_prep.encoders.names import DEFAULT_TEXT_ENCODER
from data_prep.features.readers import validate_and_normalize_rows
from vidsift.cli import main

FEATURE_WIDTH = 8
# In the layout of Charades-STA. The last three start too late, have no features, and have NaNs.
MOMENT_LINES = "a 1 3##one\nb 0 99##three\na 2 4##second\nb 7 8##late\ngone 0 1##x\nnan 0 1##x\n"
QA_HEADER = "video,question,answer\n"
QA_TABLE = QA_HEADER + "b,who,Man\na,what,cup\nb,where,hall\nc,why,fun\n"


class TextLengthEncoder:
    """Encodes a text as (its length, 1), so that a vector identifies its text."""

    lowercases_text = False
    differs_from_legacy = False

    def get_unsupported_text_error(self, text):
        return ""

    def iterate_embeddings(self, texts):
        for text in texts:
            yield text, np.array([len(text), 1]), np.full((len(text), 3), 0.5)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The working directory, with `features/`, `moments.txt`, `qa.csv` and `durations.csv`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "load_text_encoder", lambda name: TextLengthEncoder())
    Path("features").mkdir()
    rng = np.random.default_rng(0)
    for video_id, row_count in {"a": 5, "b": 1, "c": 9}.items():
        np.save(f"features/{video_id}.npy", rng.normal(size=(row_count, FEATURE_WIDTH)))
    np.save("features/nan.npy", np.full((2, FEATURE_WIDTH), np.nan))
    Path("moments.txt").write_text(MOMENT_LINES)
    Path("qa.csv").write_text(QA_TABLE)
    Path("durations.csv").write_text("id,length\na,12345.678\nb,6.5\nnan,3\n")
    return tmp_path


@pytest.fixture
def text_features(working_directory):
    """The directory `texts`, in the layout of UMT's TVSum queries. Qid i points along (1, i)."""
    Path("texts").mkdir()
    for qid in range(4):
        token_vectors = np.tile([1, qid], (5, 1))
        np.savez(f"texts/{qid}.npz", token=token_vectors, text=np.ones((1, 2), np.float32))


def run_prepare(arguments, output_directory="out", source="--features features"):
    """Returns the exit status of `vidsift prepare`."""
    return main(f"prepare {arguments} {source} --out {output_directory}".split())


def build_dataset(arguments, output_directory="out", source="--features features"):
    """Returns the dataset of a `vidsift prepare` that must succeed."""
    assert run_prepare(arguments, output_directory, source) == 0
    return Dataset(output_directory)


def read_rejection_causes():
    records = read_records("out/rejected.csv", {"qid": [], "cause": []})
    return {record["qid"]: record["cause"] for record in records}


def get_sentence_slopes(split):
    return (split.sentence_embeddings[:, 1] / split.sentence_embeddings[:, 0]).round(2).tolist()


def test_prepare_stores_moments_in_file_order(capsys):
    dataset = build_dataset("moments --split train=moments.txt --durations durations.csv")
    assert capsys.readouterr().out == "out\n"
    streams = (StreamMetadata("video", FEATURE_WIDTH),)
    assert dataset.metadata == DatasetMetadata(
        "moments", streams, DEFAULT_TEXT_ENCODER, text_width=2, token_width=3
    )
    split = dataset.split("train")
    assert split.labels == [
        Moment(0, "a", "one", ((1, 3),)),
        Moment(1, "b", "three", ((0, 6.5),)),
        Moment(2, "a", "second", ((2, 4),)),
    ]
    assert split.video_ids == ["a", "b"]
    assert split.video_index.tolist() == [0, 1, 0]
    assert split.sentence_embeddings[:, 0].tolist() == [3, 5, 6]
    assert split.duration_seconds.tolist() == [12345.678, 6.5]
    assert split.row_counts.tolist() == [5, 1]
    raw_rows = np.load("features/a.npy")
    unit_rows = raw_rows / np.linalg.norm(raw_rows, axis=1, keepdims=True)
    np.testing.assert_allclose(split.frames(0), unit_rows, rtol=1e-3)


def test_prepare_reports_each_rejected_row(caplog):
    build_dataset("moments --split train=moments.txt --durations durations.csv")
    assert "3 labels, 3 rejected, 1 clipped" in caplog.text
    assert "line 6: video nan: features/nan.npy: NaN" in caplog.text
    assert read_rejection_causes() == {
        "3": "starts after the video ends",
        "4": "no features in features",
        "5": "unusable video or features",
    }


def test_prepare_writes_a_dataset_that_tfds_reads():
    dataset = build_dataset("moments --split train=moments.txt --durations durations.csv")
    example = tfds.builder_from_directory("out").as_data_source("train")[0]
    assert example["annotations"]["text"] == [b"one", b"second"]
    assert example["windows"] == {"annotation": [0, 1], "start": [1, 2], "end": [3, 4]}
    np.testing.assert_array_equal(example["features"], dataset.split("train").frames(0))


def test_prepare_stores_questions_without_text_vectors_or_durations():
    split = build_dataset("qa --split test-ood=qa.csv --text-encoder words").split("test-ood")
    assert split.labels[0] == Pair(0, "b", "who", "Man")
    assert split.sentence_embeddings.shape == (4, 0)
    assert split.duration_seconds.tolist() == [0, 0, 0]


def test_split_frames_is_thread_safe_and_picklable():
    split = build_dataset("qa --split train=qa.csv --text-encoder words").split("train")
    expected_rows = [
        validate_and_normalize_rows(np.load(f"features/{video_id}.npy"), "")
        for video_id in split.video_ids
    ]
    video_indices = np.arange(300) % 3
    with ThreadPoolExecutor(4) as executor:
        for index, rows in zip(video_indices, executor.map(split.frames, video_indices)):
            np.testing.assert_array_equal(rows, expected_rows[index])
    read_frames = pickle.loads(pickle.dumps(split.frames))
    np.testing.assert_array_equal(read_frames(2), expected_rows[2])


def test_fingerprint_depends_only_on_the_content():
    arguments = "qa --split train=qa.csv"
    original = build_dataset(arguments, "original").fingerprint
    assert build_dataset(arguments, "repeated").fingerprint == original
    np.save("features/a.npy", -np.load("features/a.npy"))
    features_changed = build_dataset(arguments, "features_changed").fingerprint
    Path("qa.csv").write_text(QA_TABLE.replace("cup", "mug"))
    answer_changed = build_dataset(arguments, "answer_changed").fingerprint
    assert len({original, features_changed, answer_changed}) == 3


def test_val_fraction_holds_out_the_same_videos_after_a_review():
    arguments = "qa --split train=qa.csv --val-fraction 0.3"
    dataset = build_dataset(arguments)
    train = dataset.split("train")
    val = dataset.split("val")
    assert len(val.video_ids) == 1
    assert sorted(train.video_ids + val.video_ids) == ["a", "b", "c"]
    assert sorted(label.qid for label in train.labels + val.labels) == [0, 1, 2, 3]

    Path("audit.csv").write_text(f"qid,verdict\n{train.labels[0].qid},irrelevant\n")
    reviewed = build_dataset(f"{arguments} --review audit.csv", "reviewed")
    assert reviewed.split("train").labels == train.labels[1:]
    assert reviewed.split("val").labels == val.labels


def test_val_fraction_keeps_copies_in_one_split():
    copy_rows = ""
    for video_id in "abc":
        shutil.copy(f"features/{video_id}.npy", f"features/{video_id}-copy.npy")
        copy_rows += f"{video_id}-copy,who,man\n"
    Path("labels.csv").write_text(QA_TABLE + copy_rows)
    dataset = build_dataset("qa --split train=labels.csv --val-fraction 0.1")
    original_id, copy_id = dataset.split("val").video_ids
    assert copy_id == f"{original_id}-copy"


def test_val_fraction_fails_if_only_copies_would_remain(capsys):
    shutil.copy("features/a.npy", "features/a-copy.npy")
    Path("labels.csv").write_text(QA_HEADER + "a,who,man\na-copy,who,man\n")
    assert run_prepare("qa --split train=labels.csv --val-fraction 0.5") == 1
    assert "leaves no video to train on" in capsys.readouterr().err


def test_prepare_warns_about_overlap_only_with_training_splits(caplog):
    build_dataset("qa --split train=qa.csv --split test=qa.csv --split ood=qa.csv")
    assert "train and test share 3 videos (a, b, c)" in caplog.text
    assert "test and ood" not in caplog.text


def test_prepare_warns_about_a_copy_under_another_name(caplog):
    shutil.copy("features/a.npy", "features/a (1).npy")
    # Two blank videos are not copies of each other.
    np.save("features/b.npy", np.zeros((3, FEATURE_WIDTH)))
    np.save("features/blank.npy", np.zeros((3, FEATURE_WIDTH)))
    Path("labels.csv").write_text(QA_HEADER + "a (1),who,man\nblank,who,man\n")
    build_dataset("qa --split train=qa.csv --split test=labels.csv")
    assert "train and test share 1 videos (a)" in caplog.text


def test_digest_is_equal_for_a_video_under_an_id_alias():
    shutil.move("features/a.npy", "features/video7.npy")
    digests = {}
    for video_id in ("video7", "7"):
        Path("labels.csv").write_text(f"{QA_HEADER}{video_id},who,man\n")
        dataset = build_dataset("qa --split train=labels.csv", video_id)
        digests[video_id] = dataset.split("train").get_digests()
    assert find_leaked_videos(digests["7"], digests["video7"], digests["video7"].values()) == {"7"}


def test_prepare_rejects_truncated_features_if_the_rate_is_known():
    Path("durations.csv").write_text("id,length\na,50\nb,1\nc,9\n")
    dataset = build_dataset("qa --split train=qa.csv --durations durations.csv --fps 1")
    assert dataset.split("train").video_ids == ["b", "c"]
    [record] = read_records("out/rejected.csv", {"cause": [], "detail": []})
    assert record["cause"] == "rows that do not fit --fps"
    assert "(5 in 50 s)" in record["detail"]


def test_prepare_derives_durations_from_the_rate():
    dataset = build_dataset("moments --split train=moments.txt --fps 0.5 --encoder i3d")
    assert dataset.split("train").duration_seconds.tolist() == [10, 2]
    assert dataset.metadata.streams == (StreamMetadata("video", FEATURE_WIDTH, "i3d", 0.5),)


def test_prepare_aligns_rows_by_the_stated_rate(caplog):
    rows = np.ones((330, 1))
    rows[300:310] = 2
    np.save("features/a.npy", rows)
    Path("labels.csv").write_text(
        "video,start,end,query,duration\na,300,310,event,360\na,340,350,unseen,360\n"
    )
    split = build_dataset("moments --split train=labels.csv --fps 1").split("train")
    assert split.row_counts.tolist() == [360]
    assert np.flatnonzero(split.frames(0) == 2).tolist() == list(range(300, 310))
    assert [label.text for label in split.labels] == ["event"]
    assert read_rejection_causes() == {"1": "starts after the features end"}
    assert "features/a.npy at 330 s of 360 s" in caplog.text


def test_prepare_reads_tvsum_at_its_true_rate():
    record = {
        "qid": "c",
        "vid": "c",
        "query": "title",
        "duration": 9,
        "label": [[1 + clip_index % 5] * 20 for clip_index in range(9)],
        "relevant_windows": None,
        "relevant_clip_ids": None,
        "domain": "BK",
    }
    Path("labels.jsonl").write_text(json.dumps(record))
    split = build_dataset("moments --split train=labels.jsonl --fps 0.5").split("train")
    assert split.duration_seconds.tolist() == [18]
    assert split.row_counts.tolist() == [9]


def test_prepare_takes_durations_from_encoded_videos(working_directory):
    Path("videos").mkdir()
    frames = [Image.new("RGB", (32, 32), (60 * index, 0, 0)) for index in range(4)]
    frames[0].save("videos/b.gif", save_all=True, append_images=frames[1:], duration=500)
    Path("videos/a.mp4").write_text("not a video")
    arguments = "moments --split train=moments.txt --encoder pixels --fps 3 --cache cache"
    dataset = build_dataset(arguments, source="--videos videos")
    assert dataset.video_directory == str(working_directory / "videos")
    assert [(stream.encoder, stream.fps) for stream in dataset.metadata.streams] == [("pixels", 3)]
    assert dataset.split("train").labels == [Moment(1, "b", "three", ((0, 2),))]
    assert len(dataset.split("train").frames(0)) == 6


def test_prepare_does_not_normalize_a_narrow_stream():
    Path("loudness").mkdir()
    for video_id in "abc":
        np.save(f"loudness/{video_id}.npy", [[0.25], [-60]])
    dataset = build_dataset("qa --split train=qa.csv --features loudness")
    metadata = dataset.metadata
    assert [stream.unit_length for stream in metadata.streams] == [True, False]
    assert dataset.split("train").frames(0)[:, -1].tolist() == [0.25, -60]

    # A run of an older format normalized every stream, and so cannot use this dataset.
    old_streams = [dataclasses.replace(stream, unit_length=True) for stream in metadata.streams]
    old_metadata = dataclasses.replace(metadata, streams=tuple(old_streams))
    with pytest.raises(UserError, match="loudness row scaling is unit length"):
        require_same_inputs(old_metadata, metadata, "")


def test_prepare_rejects_a_1d_array_only_if_the_task_predicts_times(capsys):
    for video_id in "abc":
        np.save(f"features/{video_id}.npy", np.arange(60.0))
    assert run_prepare("moments --split train=moments.txt --durations durations.csv") == 1
    assert "Save it with shape (60, 1) for one value per row" in capsys.readouterr().err
    assert build_dataset("qa --split train=qa.csv").split("train").frames(0).shape == (1, 60)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("moments --split train=moments.txt", "Give --durations"),
        ("qa --split train=qa.csv", "features/c.npy has features of width 7, and features/b.npy"),
        ("qa --split train=qa.csv --encoder x --text-encoder x", "x makes vectors of width 2"),
        ("qa --split train=none.csv", "none.csv: no such file"),
        ("qa --split train=nan.csv", "no usable labels for train"),
        ("qa --split qa.csv", "NAME=FILE"),
        ("qa --split a=qa.csv --split a=qa.csv", "given twice"),
        ("qa --split ../a=qa.csv", "cannot be called"),
        ("qa --split test=qa.csv --val-fraction 0.5", "called train"),
        ("qa --split train=qa.csv --fps nan", "positive"),
        (
            "moments --split train=moments.txt --durations durations.csv --fps 2",
            "not the 2 of --fps",
        ),
    ],
)
def test_prepare_error_leaves_no_files(working_directory, capsys, arguments, expected_message):
    np.save("features/c.npy", np.ones((2, 7)))
    Path("nan.csv").write_text(QA_HEADER + "nan,who,man\n")
    original_paths = set(working_directory.iterdir())
    assert run_prepare(arguments) == 1
    assert expected_message in capsys.readouterr().err
    assert set(working_directory.iterdir()) == original_paths


def test_prepare_does_not_modify_an_existing_directory(working_directory, capsys):
    original_paths = set(working_directory.rglob("*"))
    assert run_prepare("qa --split train=qa.csv", output_directory="features") == 1
    assert "already exists" in capsys.readouterr().err
    assert set(working_directory.rglob("*")) == original_paths


def test_interrupted_prepare_leaves_no_dataset(monkeypatch):
    def raise_interrupt(*_):
        assert not Path("out").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr(RecordReader, "build_index_files", raise_interrupt)
    assert run_prepare("qa --split train=qa.csv") == 130
    with pytest.raises(UserError, match="not a dataset"):
        Dataset("out")


def test_prepare_removes_the_files_of_a_killed_build():
    Path(".out.partial/work/dataset/stale").mkdir(parents=True)
    assert len(build_dataset("qa --split train=qa.csv").split("train").labels) == 4
    assert not Path(".out.partial").exists()


def test_prepare_rejects_a_concurrent_build_of_the_same_directory(working_directory, capsys):
    with stage_output_directory(working_directory / "out") as staged_directory:
        staged_directory.mkdir(parents=True)
        assert run_prepare("qa --split train=qa.csv") == 1
    assert "Another `vidsift prepare`" in capsys.readouterr().err


def test_prepare_reports_a_failed_write(working_directory, capsys):
    np.save("features/a.npy", np.ones((100_000, FEATURE_WIDTH)))
    original_paths = set(working_directory.iterdir())
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, hard_limit))  # Simulates a full disk.
    try:
        exit_status = run_prepare("qa --split train=qa.csv")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert exit_status == 1
    assert "cannot write the dataset (write() failed: File too large)" in capsys.readouterr().err
    assert set(working_directory.iterdir()) == original_paths


def test_dataset_rejects_an_unknown_split():
    with pytest.raises(UserError, match="no split 'dev', only train"):
        build_dataset("qa --split train=qa.csv").split("dev")


def test_dataset_rejects_a_newer_format_version():
    build_dataset("qa --split train=qa.csv")
    Path("out/vidsift.json").write_text(json.dumps({"card": {"format_version": 99}}))
    with pytest.raises(UserError, match="format version 99"):
        Dataset("out")


def test_prepare_stores_the_rejected_labels_of_test_splits():
    arguments = "moments --split train=moments.txt test=moments.txt --durations durations.csv"
    dataset = build_dataset(arguments)
    assert not dataset.split("train").rejected_labels
    assert sorted(label.qid for label in dataset.split("test").scored_labels) == list(range(6))
    assert Moment(4, "gone", "x", ((0, 1),)) in dataset.split("test").rejected_labels

    # They are covered by the fingerprint and by a checksum.
    Path("moments.txt").write_text(MOMENT_LINES + "gone 1 2##y\n")
    assert build_dataset(arguments, "other").fingerprint != dataset.fingerprint
    Path("out/test.rejected.json").write_text("[]")
    with pytest.raises(UserError, match=r"test\.rejected\.json is damaged"):
        dataset.split("test")


@pytest.mark.usefixtures("text_features")
def test_text_features_are_joined_by_qid_despite_a_duplicate_row():
    rows = "3,a,who,man\n1,b,what,cup\n1,b,what,cup\n2,c,why,fun\n"
    Path("labels.csv").write_text("qid,video,question,answer\n" + rows)
    dataset = build_dataset("qa --split train=labels.csv --text-features texts")
    assert get_sentence_slopes(dataset.split("train")) == [3, 1, 2]


@pytest.mark.usefixtures("text_features")
def test_text_features_are_not_used_for_a_corrected_text(capsys):
    Path("audit.csv").write_text("qid,verdict,corrected_question\n2,corrected,when\n")
    arguments = "qa --split train=qa.csv --text-features texts --no-tokens --review audit.csv"
    assert run_prepare(arguments) == 1
    assert "changes the text of qid 2" in capsys.readouterr().err
    dataset = build_dataset(f"{arguments} --text-encoder mock")
    assert get_sentence_slopes(dataset.split("train")) == [0, 1, 1 / len("when"), 3]


def test_prepare_rejects_a_review_with_overwritten_times(capsys):
    arguments = "moments --split train=moments.txt --durations durations.csv --review audit.csv"
    Path("audit.csv").write_text("qid,start,end,verdict\n1,0,5,correct\n")
    assert run_prepare(arguments) == 1
    assert "audit.csv, line 2: `end` is '5'" in capsys.readouterr().err
    # An audit shows this label's end clipped to the video's 6.5 s, which is not an edit.
    Path("audit.csv").write_text("qid,start,end,verdict\n1,0,6.5,correct\n")
    assert run_prepare(arguments) == 0


@pytest.mark.parametrize(
    ("duration", "expected_clip"), [(None, (5, 20)), (30, (5, 20)), (10, (5, 10))]
)
def test_clip_to_duration_shortens_a_questions_clip(duration, expected_clip):
    assert Pair(0, "a", "who", "man", clip=(5, 20)).clip_to_duration(duration).clip == expected_clip


def test_clip_to_duration_drops_a_question_whose_clip_starts_at_the_end():
    assert Pair(0, "a", "who", "man", clip=(5, 20)).clip_to_duration(5) is None


def test_prepare_limits_question_clips_to_their_videos(capsys):
    rows = "b,who,man,1,9\nb,what,cup,7,9\nc,why,fun,1,2\n"
    Path("labels.csv").write_text("video,question,answer,clip_start,clip_end\n" + rows)
    assert run_prepare("qa --split train=labels.csv") == 1
    assert "Give --durations" in capsys.readouterr().err
    dataset = build_dataset("qa --split train=labels.csv --durations durations.csv")
    assert [label.clip for label in dataset.split("train").labels] == [(1, 6.5)]
    assert read_rejection_causes() == {
        "1": "starts after the video ends",
        "2": "no duration for the video",
    }
