"""Fine-tuning with `config.init_from` preserves the pretrained run, and adds words and answers."""

import dataclasses

import numpy as np
import pytest

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from tests.helpers.tiny_runs import (
    OBJECT_NAMES,
    assert_close,
    make_tiny_overrides,
    prepare_modified_dataset,
    train_tiny_run,
)
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.runs.loading import load_run
from vidsift.training import build_trainer

SYNONYMS = {"cat": "kitten", "dog": "puppy", "owl": "bird", "first": "early", "end": "close"}
SCHEDULE = {"epochs": 40, "optimizer__learning_rate": 0.02, "optimizer__weight_decay": 0.0}


def substitute_synonyms(row):
    """Returns the text cells of the annotation `row`, with `SYNONYMS` applied."""
    return {
        column: " ".join(SYNONYMS.get(word, word) for word in row[column].split())
        for column in ("question", "answer", "query")
        if column in row
    }


@pytest.fixture(scope="module")
def pretrained_run(datasets, tmp_path_factory):
    """The path, as a string, of a QA run that answers every test question correctly."""
    workdir = tmp_path_factory.mktemp("pretrained")
    metrics = train_tiny_run("qa", datasets["qa"], workdir, **SCHEDULE)
    assert metrics["test"]["accuracy"] == 100
    return str(workdir)


@pytest.fixture(scope="module")
def synonym_dataset(datasets, tmp_path_factory):
    """A dataset whose two questions differ only in words that `pretrained_run` does not know."""

    def rewrite_row(row):
        question = "what early" if "first" in row["question"] else "what late"
        return substitute_synonyms(row) | {"question": question}

    directory = tmp_path_factory.mktemp("synonyms")
    return prepare_modified_dataset(datasets["qa"], directory, rewrite_row)


@pytest.fixture(scope="module")
def moment_run(datasets, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("moments")
    train_tiny_run("moments", datasets["moments"], workdir)
    return workdir


def prepare_transformed_features(dataset_path, directory, transform, *flags):
    """Returns a dataset with the same labels, and `transform` applied to each video's features."""
    (directory / "features").mkdir()
    for path in (dataset_path.parent / "features").iterdir():
        np.save(directory / "features" / path.name, transform(np.load(path)))
    features_flag = f"--features={directory / 'features'}"
    return prepare_modified_dataset(dataset_path, directory, lambda _: {}, features_flag, *flags)


@pytest.fixture(scope="module")
def wide_dataset(datasets, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wide")
    return prepare_transformed_features(
        datasets["moments"], directory, lambda rows: np.hstack([rows, rows[:, :3]])
    )


@pytest.fixture
def no_training(monkeypatch):
    """Makes the method `plain` return the variables from which it would start."""

    def get_initial_variables(trainer):
        return trainer.pretrained_variables, None

    monkeypatch.setattr("core_jax.trainer.train_on_all_labels", get_initial_variables)


def test_finetuning_learns_new_answers_and_words(pretrained_run, synonym_dataset, tmp_path):
    # With dropout, whether these 120 steps reach 100% depends on the seed and on rounding.
    no_dropout = {f"model__{name}": 0.0 for name in ("dropout", "input_dropout", "text_dropout")}
    metrics = train_tiny_run(
        "qa", synonym_dataset, tmp_path, init_from=pretrained_run, **SCHEDULE, **no_dropout
    )
    assert metrics["test"]["accuracy"] == 100
    assert metrics["test"]["coverage"] == 100


def test_finetuning_starts_from_pretrained_predictions(
    pretrained_run, synonym_dataset, datasets, tmp_path, no_training
):
    train_tiny_run("qa", synonym_dataset, tmp_path, init_from=pretrained_run, **SCHEDULE)
    run = load_run(tmp_path, devices=1)
    assert len(run.predictor.task.answers) == 7
    assert run.evaluate_dataset(Dataset(datasets["qa"]))["test"]["accuracy"] == 100


def test_format_3_finetuning_resumes_with_pretrained_sizes(
    pretrained_run, synonym_dataset, tmp_path, no_training
):
    train_tiny_run("qa", synonym_dataset, tmp_path, init_from=pretrained_run)
    run = RunDirectory(tmp_path)
    run.write_manifest(dataclasses.replace(run.read_manifest(), format_version=3))
    run.metrics_path.unlink()
    train_tiny_run("qa", synonym_dataset, tmp_path, init_from=pretrained_run)
    assert run.weights_path.read_bytes() == RunDirectory(pretrained_run).weights_path.read_bytes()


def test_finetuning_extends_moment_model_and_retriever(moment_run, tmp_path, datasets, no_training):
    dataset = prepare_modified_dataset(datasets["moments"], tmp_path, substitute_synonyms)
    train_tiny_run("moments", dataset, tmp_path / "finetuned", init_from=str(moment_run))

    pretrained_words = load_run(moment_run).predictor.preprocessor.vocabulary
    finetuned = load_run(tmp_path / "finetuned").predictor
    word_count = len(pretrained_words)
    assert finetuned.preprocessor.vocabulary[:word_count] == pretrained_words
    assert set(finetuned.preprocessor.vocabulary[word_count:]) == {"kitten", "puppy", "bird"}
    assert len(finetuned.task.retriever.text_mean) == word_count + 3


def build_finetuning_trainer(spec, dataset_path, init_from, **overrides):
    overrides = make_tiny_overrides(spec, dataset_path, init_from=str(init_from), **overrides)
    return build_trainer(load_config(spec, overrides))


def test_finetuning_rejects_other_model(pretrained_run, datasets):
    with pytest.raises(UserError, match=r"do not fit this model.*trained with the model attend"):
        build_finetuning_trainer("qa:e_vqa", datasets["qa"], pretrained_run)


def test_finetuning_requires_allow_new_inputs(moment_run, wide_dataset):
    with pytest.raises(UserError, match=r"video width is 8.* is 11.*config.allow_new_inputs=True"):
        build_finetuning_trainer("moments", wide_dataset, moment_run)


def test_finetuning_initializes_only_input_layer_for_other_feature_width(
    moment_run, wide_dataset, tmp_path, no_training, caplog
):
    options = {"init_from": str(moment_run), "allow_new_inputs": True}
    train_tiny_run("moments", wide_dataset, tmp_path, **options)
    summary = RunDirectory(tmp_path).read_manifest().provenance["finetuning"]
    assert summary["initialized"] == ["params/members/video/kernel"]
    assert summary["unused"] == ["params/members/video/kernel"]
    assert "params/members/video/kernel" in caplog.text

    finetuned = load_run(tmp_path)
    pretrained_layers = load_run(moment_run).variables["params"]["members"]
    assert_close(finetuned.variables["params"]["members"]["text"], pretrained_layers["text"], 0)
    assert finetuned.predictor.preprocessor.video_standardizer.mean.shape == (11,)
    assert finetuned.predictor.task.retriever.frame_mean.shape == (11,)


def test_finetuning_rejects_frozen_parameter_that_is_initialized_anew(moment_run, wide_dataset):
    options = {"allow_new_inputs": True, "freeze": "*/video/*"}
    with pytest.raises(UserError, match=r"never be trained: params/members/video/kernel\. "):
        build_finetuning_trainer("moments", wide_dataset, moment_run, **options)


def test_finetuning_refits_standardizer_for_other_features_of_same_width(
    moment_run, datasets, tmp_path, caplog
):
    dataset = prepare_transformed_features(
        datasets["moments"], tmp_path, np.negative, "--encoder=negated"
    )
    trainer = build_finetuning_trainer("moments", dataset, moment_run, allow_new_inputs=True)
    pretrained = load_run(moment_run)
    pretrained_mean = pretrained.predictor.preprocessor.video_standardizer.mean
    assert_close(trainer.preprocessor.video_standardizer.mean, -pretrained_mean)
    assert_close(trainer.pretrained_variables, pretrained.variables, 0)
    assert "other video features" in caplog.text


def test_finetuning_accepts_other_text_encoder(moment_run, datasets, tmp_path):
    (tmp_path / "texts").mkdir()

    def write_text_features(row):
        qid = f"{row['video']}-at-{row['start']}"
        np.save(tmp_path / "texts" / qid, np.eye(4)[OBJECT_NAMES.index(row["query"].split()[-1])])
        return {"qid": qid}

    flags = [f"--text-features={tmp_path / 'texts'}", "--text-encoder=files"]
    dataset = prepare_modified_dataset(datasets["moments"], tmp_path, write_text_features, *flags)
    trainer = build_finetuning_trainer("moments", dataset, moment_run, allow_new_inputs=True)
    pretrained = load_run(moment_run).predictor.preprocessor
    assert trainer.preprocessor.text_standardizer.mean.shape == (4,)
    assert_close(trainer.preprocessor.video_standardizer, pretrained.video_standardizer, 0)
    assert "Sentence_0" not in trainer.pretrained_variables["params"]["members"]


def test_finetuning_rejects_other_question_type(pretrained_run, datasets, tmp_path):
    option_cells = {f"a{index}": name for index, name in enumerate(OBJECT_NAMES)}
    choice_dataset = prepare_modified_dataset(datasets["qa"], tmp_path, lambda _: option_cells)
    choice_workdir = tmp_path / "multiple_choice"
    with pytest.raises(UserError, match=r"trained on open questions, and .* has multiple-choice"):
        train_tiny_run("qa", choice_dataset, choice_workdir, init_from=pretrained_run)

    train_tiny_run("qa:retrieval", choice_dataset, choice_workdir)
    with pytest.raises(UserError, match=r"trained on multiple-choice questions, and .* has open"):
        train_tiny_run("qa", datasets["qa"], tmp_path / "open", init_from=str(choice_workdir))
