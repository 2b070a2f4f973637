"""Tests the resolution of a config against the data and a stored run."""

import jax
import pytest
from vidsift.configs.common import build_common_defaults

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.schema import FORMAT_VERSION
from vidsift.config import load_config
from vidsift.config_resolution import resolve_config
from vidsift.runs.directory import RunDirectory, RunManifest


@pytest.fixture
def config(datasets):
    return load_config("qa", {"data": str(datasets["qa"])})


def write_finished_run(directory, values):
    run = RunDirectory(directory)
    run.write_manifest(RunManifest(values, Dataset(values["data"]).metadata, {}, {}))
    run.metrics_path.write_text("{}")


def test_resolve_config_keeps_precision_of_started_run(config, tmp_path):
    with jax.default_matmul_precision("bfloat16"):
        write_finished_run(tmp_path, resolve_config(config, tmp_path).values)
    with jax.default_matmul_precision("float32"):
        assert resolve_config(config, tmp_path).values["precision"] == "bfloat16"
        assert resolve_config(config, tmp_path, fresh=True).values["precision"] == "float32"


def test_resolve_config_orders_common_fields_first(config, tmp_path):
    values = resolve_config(config, tmp_path).values
    common_defaults = build_common_defaults()
    assert list(values) == [*common_defaults, "answers", "loss", "method", "model", "task"]
    assert list(values["labels"]) == list(common_defaults["labels"])


def test_resolve_config_completes_builtin_model_with_current_defaults(config, tmp_path):
    expected_model = config.model.to_dict() | {"width": 8}
    config.model = {"name": "attend", "width": 8}
    resolved = resolve_config(config, tmp_path)
    assert resolved.values["model"] == expected_model
    assert resolved.format_version == FORMAT_VERSION
    assert resolved.stored_manifest is None


@pytest.mark.parametrize("is_fine_tuning", [False, True])
def test_resolve_config_completes_model_as_stored_run_did(config, tmp_path, is_fine_tuning):
    config.model = {"name": "attend", "width": 8}
    write_finished_run(tmp_path / "stored", config.to_dict())
    workdir = tmp_path / "stored"
    if is_fine_tuning:
        config.init_from = str(workdir)
        workdir = tmp_path / "new"
    model = resolve_config(config, workdir).values["model"]
    assert model == RunDirectory(tmp_path / "stored").read_manifest().config["model"]
    assert model.items() >= {"members": 2, "peaks": False, "width": 8}.items()


def test_resolve_config_rejects_init_from_workdir(config, tmp_path):
    config.init_from = str(tmp_path)
    with pytest.raises(UserError, match="cannot start from itself"):
        resolve_config(config, tmp_path)
