"""Follows extra fields, unlabeled splits, streams and token embeddings from files to batches."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

import vidsift
from core_jax.data.extra_fields import encode_extra_fields, infer_field_specs
from core_jax.data.sampler import build_batch_indices
from core_jax.dataset import Dataset
from core_jax.errors import UserError
from morp_jax.methods.similarity import ClipQuerySimilarity
from tests.helpers.tiny_media import save_contrastive_model
from tests.helpers.tiny_runs import (
    make_tiny_overrides,
    prepare_modified_dataset,
    read_test_predictions,
    train_tiny_run,
)
from vidsift.cli import main
from vidsift.config import load_config
from vidsift.report import report
from vidsift.runs.directory import RunDirectory
from vidsift.runs.loading import load_run
from vidsift.training import train_and_evaluate


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """The current directory, with the features of the videos "a" and "b" in `rgb/`."""
    monkeypatch.chdir(tmp_path)
    Path("rgb").mkdir()
    np.save("rgb/a.npy", np.eye(4))
    np.save("rgb/b.npy", np.eye(4)[::-1])


def prepare_records(flags="--features=rgb --text-encoder=words", **records_by_split):
    """Writes each split as JSON Lines, prepares `data/`, and returns the exit status."""
    for name, records in records_by_split.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    split_flags = [f"--split={name}={name}.jsonl" for name in records_by_split]
    return main(["prepare", "moments", *split_flags, *flags.split(), "--out=data"])


def make_unlabeled_record(qid, video_id="a", **fields):
    return {"qid": qid, "vid": video_id, "query": f"q {qid}", "duration": 8} | fields


def make_record(qid, video_id="a", **fields):
    return make_unlabeled_record(qid, video_id, relevant_windows=[[0, 4]], **fields)


class TrainerCaptured(Exception):
    """Stops a run before it trains. Its argument is the trainer."""


def capture_trainer(spec, dataset_path, workdir, **overrides):
    """Returns the trainer that `train_and_evaluate` passes to the method."""

    def raise_trainer(trainer):
        raise TrainerCaptured(trainer)

    config = load_config(spec, make_tiny_overrides(spec, dataset_path, **overrides))
    config.method = {"name": raise_trainer}
    with pytest.raises(TrainerCaptured) as exception_info:
        train_and_evaluate(config, workdir)
    return exception_info.value.args[0]


def build_batch(examples, label_indices):
    batch_indices = build_batch_indices(
        np.array(label_indices), examples.video_indices, len(label_indices), 1
    )
    return next(examples.iterate_batches(batch_indices))


def test_extra_fields_reach_batches_of_every_split(tmp_path):
    train_records = [
        make_record(
            0, Rating=2.5, saliency=[[1, 2], [3, 4]], location="hall", weight=9, notes={"by": "x"}
        ),
        make_record(1, "b", saliency=[[5, 6]], location="attic"),
    ]
    test_record = make_unlabeled_record(2, rating=4, saliency=[[7, 8]], location="yard")
    assert prepare_records(train=train_records, test=[test_record]) == 0
    example = tfds.builder_from_directory("data").as_data_source("train")[0]
    assert json.loads(example["fields"]["saliency"][0]) == [[1, 2], [3, 4]]
    # Without the index files, the fields must come from the TFDS examples.
    for index_path in [*tmp_path.glob("data/*.index.json"), *tmp_path.glob("data/*.npy")]:
        index_path.unlink()

    trainer = capture_trainer("moments", tmp_path / "data", tmp_path / "run")
    assert trainer.train_split.labels[0].fields["notes"] == {"by": "x"}
    target = build_batch(trainer.train, [0, 1]).target
    assert target["saliency"].tolist() == [[[1, 2], [3, 4]], [[5, 6], [0, 0]]]
    assert target["saliency_mask"].tolist() == [[[True] * 2] * 2, [[True] * 2, [False] * 2]]
    assert target["rating"].tolist() == [2.5, 0]
    assert target["rating_mask"].tolist() == [True, False]
    assert target["location"].tolist() == [2, 1]
    assert target["weight"].tolist() == [1, 1]
    assert target["weight_column"].tolist() == [9, 0]

    test_target = build_batch(trainer.build_examples(Dataset("data").split("test")), [0]).target
    assert test_target["rating"].tolist() == [4]
    assert test_target["saliency"].tolist() == [[[7, 8]]]
    assert test_target["location"].tolist() == [0]


def test_csv_fields_are_typed_with_invalid_cells_masked(datasets, tmp_path, caplog):
    size_cells = iter(["1,5", "N/A", "tw0", *["3"] * 63])
    dataset_path = prepare_modified_dataset(
        datasets["qa"],
        tmp_path,
        lambda row: {"Size (m)": next(size_cells), "ids": "[1, 2]", "code": "007"},
    )
    labels = Dataset(dataset_path).split("train").labels
    assert labels[0].fields == {"size_m": 1.5, "ids": [1, 2], "code": "007"}
    targets = encode_extra_fields(labels, infer_field_specs(labels))
    assert targets["size_m"][:4].tolist() == [1.5, 0, 0, 3]
    assert targets["size_m_mask"][:4].tolist() == [True, False, False, True]
    assert "size_m of 1 label(s), such as qid 2" in caplog.text


def test_prepare_rejects_unlabeled_training_split():
    assert prepare_records(train=[make_unlabeled_record(0)]) == 1


def test_unlabeled_split_gets_predictions_without_metrics(tmp_path, capsys):
    exit_status = prepare_records(
        train=[make_record(0), make_record(1, "b")],
        test=[make_unlabeled_record(7)],
        dev=[make_record(2), make_unlabeled_record(3)],
    )
    assert exit_status == 0
    # In a split that has labels, a record without windows is rejected.
    assert len(Dataset("data").split("dev").labels) == 1
    assert list(train_tiny_run("moments", tmp_path / "data", tmp_path / "run")) == ["dev"]
    [prediction] = read_test_predictions(tmp_path / "run")
    assert prediction["qid"] == 7
    assert prediction["pred_relevant_windows"]
    assert report("data").exists()
    assert report("run").exists()
    assert main(["evaluate", "run", "--split=test"]) == 1
    assert "give --out" in capsys.readouterr().err


@pytest.fixture
def aligned_features(tmp_path):
    """The two feature rows of the stream "text_aligned". `data/` also has the stream "rgb"."""
    save_contrastive_model(tmp_path / "clip", "clip")
    width = json.loads((tmp_path / "clip/config.json").read_text())["projection_dim"]
    (tmp_path / "clip_features").mkdir()
    features = np.eye(width)[:2]
    for video_id in ("a", "b"):
        np.save(f"clip_features/{video_id}.npy", features)
    flags = (
        "--features=text_aligned=clip_features --encoder=text_aligned=clip "
        "--features=rgb --fps=rgb=0.5"
    )
    train_records = [make_record(0), make_record(1, "b")]
    assert prepare_records(flags, train=train_records, test=[make_record(2)]) == 0
    return features


def test_streams_are_stored_separately_but_read_concatenated(aligned_features):
    dataset = Dataset("data")
    streams = [(stream.name, stream.width, stream.fps) for stream in dataset.metadata.streams]
    assert streams == [("rgb", 4, 0.5), ("text_aligned", aligned_features.shape[1], None)]
    stored = tfds.builder_from_directory("data").as_data_source("train")[0]["features"]
    assert len(stored["rgb"]) == 4
    assert len(stored["text_aligned"]) == 2
    expected_frames = np.hstack([np.eye(4), aligned_features.repeat(2, axis=0)])
    np.testing.assert_allclose(dataset.split("train").frames(0), expected_frames, atol=1e-6)


def test_similarity_uses_only_aligned_stream(aligned_features, tmp_path):
    trainer = capture_trainer("moments", tmp_path / "data", tmp_path / "run")
    curves = ClipQuerySimilarity(trainer).map_curves(lambda curves, batch: curves)
    # The stream's rows are the first two unit vectors, so the cosines are the text's coordinates.
    expected = Dataset("data").split("train").sentence_embeddings[0, :2]
    np.testing.assert_allclose(curves[0, [0, -1], 0], expected, atol=1e-3)


def test_run_on_two_streams_requires_both_at_inference(aligned_features, tmp_path):
    train_tiny_run("moments:detr", tmp_path / "data", tmp_path / "run")
    np.savez("both.npz", rgb=np.eye(4), text_aligned=aligned_features)
    model = vidsift.load("run")
    windows = model.find(model.encode("both.npz"), "q 2")
    expected_windows = read_test_predictions(tmp_path / "run")[0]["pred_relevant_windows"]
    np.testing.assert_allclose(windows, expected_windows, atol=2e-3)
    with pytest.raises(UserError, match="with the arrays rgb, text_aligned"):
        model.encode("rgb/a.npy")

    shutil.rmtree("data")
    assert prepare_records("--features=rgb --text-encoder=clip", test=[make_record(2)]) == 0
    with pytest.raises(UserError, match="set of streams is rgb, text_aligned"):
        load_run("run").evaluate_dataset(Dataset("data"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--features=rgb --features=rgb", "given twice"),
        ("--features=x=rgb --features=y=rgb --encoder=i3d", "Say which one"),
        ("--features=rgb --fps=audio=2", "Say which one"),
    ],
)
def test_prepare_rejects_ambiguous_stream(flags, message, capsys):
    assert prepare_records(flags, train=[make_record(0)]) == 1
    assert message in capsys.readouterr().err


def test_precomputed_token_embeddings_reach_model_that_needs_them(tmp_path):
    (tmp_path / "text").mkdir()
    for qid, token_count in enumerate([3] * 20 + [60]):
        tokens = np.eye(4)[np.arange(qid, qid + token_count) % 4]
        np.savez(f"text/qid{qid}.npz", last_hidden_state=5 * tokens, pooler_output=[qid, 1.0])
    records = [make_record(qid, "ab"[qid % 2]) for qid in range(22)]  # The last has no features.
    assert prepare_records("--features=rgb --text-features=text", train=records) == 0
    assert "no usable text features" in (tmp_path / "data/rejected.csv").read_text()

    paths = (tmp_path / "data", tmp_path / "run")
    trainer = capture_trainer("moments:detr", *paths)
    # The short texts have four distinct sequences, which are stored once and without padding.
    assert len(trainer.train.tokens.values) == 4 * 3 + 60
    assert trainer.train_split.sentence_embeddings[1] == pytest.approx([0.5**0.5] * 2, abs=1e-3)
    assert build_batch(trainer.train, [1]).tokens.tolist() == [(2 * np.eye(4)[1:]).tolist()]
    assert build_batch(trainer.train, [0, 20]).token_mask.sum(axis=1).tolist() == [3, 60]
    assert capture_trainer("moments", *paths).train.tokens is None

    # Label noise swaps queries, and the token embeddings must follow them.
    noisy_trainer = capture_trainer("moments:detr", *paths, labels__spoil=0.5)
    source_qids = [int(label.text.removeprefix("q ")) for label in noisy_trainer.train_split.labels]
    assert source_qids != list(range(21))
    first_tokens = noisy_trainer.train.tokens.to_padded()[:, 0]
    assert first_tokens.argmax(axis=1).tolist() == [qid % 4 for qid in source_qids]


def test_training_rejects_dataset_without_required_tokens(tmp_path):
    save_contrastive_model(tmp_path / "clip", "clip")
    flags = "--features=rgb --text-encoder=clip --no-tokens"
    assert prepare_records(flags, train=[make_record(0)]) == 0
    with pytest.raises(UserError, match="without --no-tokens"):
        train_tiny_run("moments:detr", tmp_path / "data", tmp_path / "run")
    assert not RunDirectory(tmp_path / "run").has_manifest
