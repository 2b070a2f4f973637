"""Runs `vidsift moments`, from descriptions to a prepared dataset."""

import json

import numpy as np
import pytest

from core_jax.dataset import Dataset
from core_jax.io.files import read_jsonl
from core_jax.temporal_iou import compute_iou
from data_prep.dataset.query_encoding import QueryEncoder
from tests.helpers.spacy_parser import needs_parser
from tests.helpers.tiny_media import save_contrastive_model
from vidsift.cli import main

pytestmark = [needs_parser, pytest.mark.usefixtures("private_caches")]

TRUE_WINDOWS = {"a dog opens a box": (2, 8), "a dog jumps": (12, 18)}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, private_caches):
    """A directory with an encoder, and descriptions of a valid, an invalid and a missing video."""
    root = tmp_path_factory.mktemp("inputs")
    save_contrastive_model(root / "clip", "clip")
    query_encoder = QueryEncoder(str(root / "clip"))
    reference_mean = query_encoder.load_reference_embeddings().mean(axis=0)
    frames = np.tile(reference_mean, (20, 1))
    for text, (start, end) in TRUE_WINDOWS.items():
        sentence_embedding, _ = query_encoder.encode_text(text)
        offset = sentence_embedding - reference_mean
        frames[start:end] += 3 * offset / np.linalg.norm(offset)
    (root / "features").mkdir()
    np.save(root / "features" / "valid.npy", frames)
    np.save(root / "features" / "invalid.npy", frames * np.nan)
    lines = ["Video;Description;Split"]
    for video_id in ("valid", "invalid", "missing"):
        lines.append(f"{video_id};A dog jumps after it opens a box.;Train")
    (root / "descriptions.csv").write_text("\n".join(lines))
    return root


def run_moments(inputs, output_path, *flags):
    arguments = [
        "moments",
        str(inputs / "descriptions.csv"),
        f"--features={inputs / 'features'}",
        f"--out={output_path}",
        "--min-match=0",
    ]
    return main([*arguments, *flags])


def test_moments_requires_the_encoder_of_feature_files(inputs, tmp_path, capsys):
    assert run_moments(inputs, tmp_path / "moments.jsonl", "--fps=1") == 1
    assert "with --encoder" in capsys.readouterr().err


def test_moments_requires_the_durations_of_feature_files(inputs, tmp_path, capsys):
    assert run_moments(inputs, tmp_path / "moments.jsonl", f"--encoder={inputs / 'clip'}") == 1
    assert "--durations or --fps" in capsys.readouterr().err


def test_moments_writes_labels_that_prepare_reads(inputs, tmp_path, capsys, caplog):
    output_path = tmp_path / "moments.jsonl"
    flags = ["--fps=1", f"--encoder={inputs / 'clip'}"]
    assert run_moments(inputs, output_path, *flags) == 0
    assert "2 labels for 1 of 3 videos" in capsys.readouterr().out
    assert "1 videos not found, 1 videos that cannot be used" in caplog.text
    records = read_jsonl(output_path)
    assert [record["query"].replace("the dog", "a dog") for record in records] == list(TRUE_WINDOWS)
    windows = np.array([record["relevant_windows"][0] for record in records])
    assert compute_iou(windows, np.array(list(TRUE_WINDOWS.values()))).min() > 0.5

    # An edited output is replaced only with --overwrite, and is then backed up.
    edited_content = json.dumps(records[0])
    output_path.write_text(edited_content)
    assert run_moments(inputs, output_path, *flags) == 1
    assert run_moments(inputs, output_path, *flags, "--overwrite") == 0
    assert (tmp_path / "moments.kept-1.jsonl").read_text() == edited_content

    prepare_flags = [f"--split=train={output_path}", f"--features={inputs / 'features'}"]
    prepare_flags += ["--text-encoder=words", f"--out={tmp_path / 'data'}"]
    assert main(["prepare", "moments", *prepare_flags]) == 0
    labels = Dataset(tmp_path / "data").split("train").labels
    expected_confidences = [record["confidence"] for record in records]
    assert [label.fields["confidence"] for label in labels] == expected_confidences
