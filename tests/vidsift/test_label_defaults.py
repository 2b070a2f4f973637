"""Tests the config defaults that depend on the type of the training labels."""

import numpy as np
import pytest

from core_jax.dataset import Dataset
from core_jax.io.files import write_jsonl
from vidsift.cli import main
from vidsift.config import load_config
from vidsift.label_defaults import apply_label_defaults
from vidsift.runs.directory import RunDirectory, RunManifest


@pytest.fixture(scope="module")
def ratings_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ratings")
    np.save(directory / "a.npy", np.eye(4))
    row = {"vid": "a", "query": "a cat", "duration": 8, "label": [0, 1, 0, 0]}
    write_jsonl(directory / "train.jsonl", [row])
    flags = [f"--split=train={directory}/train.jsonl", f"--features={directory}"]
    flags += ["--text-encoder=words", f"--out={directory}/data"]
    assert main(["prepare", "moments", *flags]) == 0
    return str(directory / "data")


def load_with_label_defaults(spec, data, **overrides):
    return apply_label_defaults(load_config(spec, {"data": str(data), **overrides})).to_dict()


@pytest.mark.parametrize("model", ["span", "detr"])
def test_label_defaults_equal_highlights_option_on_ratings(ratings_dataset, model):
    expected = load_config(f"moments:{model},highlights", {"data": ratings_dataset}).to_dict()
    assert load_with_label_defaults(f"moments:{model}", ratings_dataset) == expected
    assert (expected["epochs"], expected["model"]["relative"]) == (8, True)


def test_label_defaults_change_nothing_on_windows(datasets):
    config = load_with_label_defaults("moments", datasets["moments"])
    assert (config["epochs"], config["model"]["relative"]) == (40, False)


def test_label_defaults_keep_override_equal_to_default(ratings_dataset):
    config = load_with_label_defaults("moments", ratings_dataset, epochs="40")
    assert (config["epochs"], config["model"]["relative"]) == (40, True)


def test_label_defaults_keep_value_assigned_in_python(ratings_dataset):
    config = load_config("moments")
    config.model.relative = False
    config.data = ratings_dataset
    resolved = apply_label_defaults(config)
    assert (resolved.epochs, resolved.model.relative) == (8, False)
    assert config.epochs == 40


def test_label_defaults_keep_windows_option(ratings_dataset):
    assert load_with_label_defaults("moments:windows", ratings_dataset)["epochs"] == 40


def test_label_defaults_skip_run_of_format_3(ratings_dataset):
    config = load_config("moments", {"data": ratings_dataset})
    assert apply_label_defaults(config, 3).to_dict() == config.to_dict()


def test_label_defaults_take_relative_from_pretrained_run(ratings_dataset, datasets, tmp_path):
    pretrained_config = load_with_label_defaults("moments", ratings_dataset)
    RunDirectory(tmp_path).write_manifest(
        RunManifest(pretrained_config, Dataset(ratings_dataset).metadata, {}, {})
    )
    config = load_with_label_defaults("moments", datasets["moments"], init_from=str(tmp_path))
    assert (config["epochs"], config["model"]["relative"]) == (40, True)
