"""Tests that a text which an encoder or a run cannot represent is reported, not silently used."""

import numpy as np
import pytest

import vidsift
from core_jax.dataset import Dataset
from core_jax.errors import UserError
from data_prep.encoders.names import DEFAULT_TEXT_ENCODER
from data_prep.encoders.registry import load_text_encoder
from tests.helpers.tiny_media import require_pretrained_model
from tests.helpers.tiny_runs import train_tiny_run
from vidsift.cli import main
from vidsift.config import load_config

SUPPORTED_LABEL_COUNT = 20


@pytest.fixture(scope="module")
def minilm():
    return load_text_encoder(require_pretrained_model(DEFAULT_TEXT_ENCODER))


@pytest.fixture(scope="module")
def model_and_video(datasets, tmp_path_factory):
    """A run that learned its word embeddings, and a video for it."""
    workdir = tmp_path_factory.mktemp("run")
    train_tiny_run("moments", datasets["moments"], workdir)
    model = vidsift.load(workdir)
    return model, model.encode(datasets["moments"].parent / "features/test0-0.npy", 10)


def prepare_questions(directory, unsupported_count):
    """Prepares `directory`/data with the default text encoder. Returns the exit status."""
    np.save(directory / "v.npy", np.ones((2, 3)))
    rows = ["v,一只狗在跑,x"] * unsupported_count + ["v,who runs,x"] * SUPPORTED_LABEL_COUNT
    (directory / "q.csv").write_text("\n".join(["video,question,answer", *rows]))
    flags = [f"--split=train={directory}/q.csv", f"--features={directory}"]
    return main(["prepare", "qa", *flags, f"--out={directory}/data"])


@pytest.mark.parametrize(
    "text", ["一只狗在跑", "लड़की कमरे में है", "สุนัขวิ่ง", "🐕", "con chó đang chạy ở đó"]
)
def test_minilm_suggests_a_multilingual_encoder_for_unsupported_text(minilm, text):
    assert "paraphrase-multilingual" in minilm.get_unsupported_text_error(text)


@pytest.mark.parametrize(
    "text", ["café", "Zoë’s piñata", "собака бежит", "a dog runs 🐕", "½ a cup"]
)
def test_minilm_accepts_supported_non_ascii_text(minilm, text):
    assert not minilm.get_unsupported_text_error(text)


@pytest.mark.usefixtures("minilm")
def test_prepare_rejects_a_single_unsupported_label(tmp_path):
    assert prepare_questions(tmp_path, unsupported_count=1) == 0
    assert len(Dataset(tmp_path / "data").split("train").labels) == SUPPORTED_LABEL_COUNT
    assert "cannot read" in (tmp_path / "data/rejected.csv").read_text()


@pytest.mark.usefixtures("minilm")
def test_prepare_fails_on_many_unsupported_labels(tmp_path, capsys):
    assert prepare_questions(tmp_path, unsupported_count=10) == 1
    assert "paraphrase-multilingual" in capsys.readouterr().err


@pytest.mark.parametrize("query", ["a giraffe", "???"])
def test_find_rejects_a_query_with_no_known_content_word(model_and_video, query):
    model, video = model_and_video
    with pytest.raises(UserError, match="knows none of the words"):
        model.find(video, query)


def test_find_warns_about_an_unknown_word(model_and_video, caplog):
    model, video = model_and_video
    assert model.find(video, "a tall cat")
    assert "does not know the words: tall" in caplog.text


@pytest.mark.parametrize(
    ("config_name", "expected_tokenizer"),
    [
        ("moments", "words"),
        ("moments:simbase", "words"),
        ("qa", "words"),
        ("qa:e_ss", "one_number"),
    ],
)
def test_tokenizer_merges_numbers_only_for_the_papers_qa_models(config_name, expected_tokenizer):
    assert load_config(config_name).tokenizer == expected_tokenizer
