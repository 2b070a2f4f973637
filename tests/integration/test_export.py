"""An export, in a directory or on a mock Hub, serves wherever its run does."""

import dataclasses
import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

import vidsift
from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.schema import FORMAT_VERSION
from tests.helpers.mock_hub import REPOSITORY, run_mock_hub
from tests.helpers.tiny_runs import make_tiny_overrides, prepare_modified_dataset
from vidsift.cli import main
from vidsift.config import load_config
from vidsift.config_resolution import resolve_config
from vidsift.runs.directory import RunDirectory
from vidsift.runs.loading import load_run, read_stored_run
from vidsift.serve.workspace import Workspace
from vidsift.sharing.export import export_run
from vidsift.training import build_trainer, train_and_evaluate

pytestmark = pytest.mark.usefixtures("private_caches")

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
HUB_NAME = f"hf://{REPOSITORY}"
USER_CONFIG = """
import flax.linen as nn
from export_test_layers import pool_clips, square
from vidsift.configs import qa

class Linear(nn.Module):
    answers: int
    activation: object

    @nn.compact
    def __call__(self, batch):
        return nn.Dense(self.answers)(self.activation(pool_clips(batch)))[batch.video]

def get_config():
    config = qa.get_config()
    config.model = {{"name": Linear, "activation": square}}
    config.data = "{data}"
    config.update(epochs=1, devices=1)
    return config
"""


@pytest.fixture(scope="module")
def moment_run(datasets, tmp_path_factory):
    """A run with a column of video ids in its annotations, and a local path as its encoder."""
    directory = tmp_path_factory.mktemp("moments")
    encoder_flag = f"--encoder={directory}/my-encoder"
    dataset = prepare_modified_dataset(
        datasets["moments"], directory, lambda row: {"source": row["video"]}, encoder_flag
    )
    config = load_config("moments", make_tiny_overrides("moments", dataset))
    train_and_evaluate(config, directory / "run")
    return directory / "run"


@pytest.fixture(scope="module")
def moment_export(moment_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    assert main(["export", str(moment_run), "--out", str(directory)]) == 0
    return directory


@pytest.fixture(scope="module")
def custom_export(datasets, tmp_path_factory):
    """The export of a user's model. Its run is beside it."""
    directory = tmp_path_factory.mktemp("custom")
    (directory / "linear.py").write_text(USER_CONFIG.format(data=datasets["qa"]))
    layers = "def pool_clips(batch):\n    return batch.clips.mean(axis=1)\n"
    layers += "def square(x):\n    return x * x\n"
    (directory / "export_test_layers.py").write_text(layers)
    train_and_evaluate(load_config(str(directory / "linear.py")), directory / "run")
    return Path(export_run(directory / "run", directory / "export"))


@pytest.fixture
def hub(tmp_path):
    with run_mock_hub(tmp_path / "hub_cache") as hub:
        yield hub


def make_finetuning_config(moment_run, init_from):
    overrides = make_tiny_overrides("moments", moment_run.parent / "data", init_from=str(init_from))
    return load_config("moments", overrides)


def list_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_export_has_code_only_if_model_needs_it(moment_export, custom_export):
    assert list_files(moment_export) == ["README.md", "config.json", "model.safetensors"]
    code_files = set(list_files(custom_export)) - set(list_files(moment_export))
    assert code_files == {"config.py", "code/export_test_layers.py"}


def test_export_has_no_local_path_or_video_id(moment_export, custom_export, tmp_path_factory):
    for directory in (moment_export, custom_export):
        for name in list_files(directory):
            content = (directory / name).read_bytes()
            assert tmp_path_factory.getbasetemp().parent.name.encode() not in content
            assert b"train0-" not in content
            assert b"test0-" not in content


def test_export_evaluates_like_run_and_detects_training_videos(moment_run, moment_export, capsys):
    arguments = [f"--data={moment_run.parent / 'data'}", "--split=test", "--split=train"]
    assert main(["evaluate", str(moment_export), *arguments]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["test"] == pytest.approx(RunDirectory(moment_run).read_metrics()["test"])
    assert metrics["train"]["seen_in_training"] == 100


def test_model_card_has_hub_metadata_score_and_baseline(moment_run, moment_export):
    card = huggingface_hub.ModelCard.load(moment_export / "README.md")
    assert card.data.library_name == "vidsift"
    assert "moment-retrieval" in card.data.tags
    mean_iou = RunDirectory(moment_run).read_metrics()["test"]["mIoU"]
    assert f"| {mean_iou:.1f} |\n| constant: the window from " in card.text
    assert "| video | ./my-encoder | 8 |" in card.text


@pytest.mark.parametrize("filename", ["README.md", "model.safetensors", "run.json"])
def test_export_replaces_no_file(moment_run, tmp_path, filename):
    (tmp_path / filename).write_text("mine")
    with pytest.raises(UserError, match=f"{filename} exists"):
        export_run(moment_run, tmp_path)
    assert list_files(tmp_path) == [filename]
    assert (tmp_path / filename).read_text() == "mine"


@pytest.mark.parametrize("task", ["moments", "qa"])
@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_export_of_stored_run_reads_back_equal(task, format_version, tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(STORED_DIRECTORY / f"v{format_version}/{task}", tmp_path / "v")
    )
    expected = read_stored_run("run", {})
    actual = read_stored_run(export_run("run", "export"), {})
    np.testing.assert_equal(actual.variables, expected.variables)
    np.testing.assert_equal(actual.task_arguments, expected.task_arguments)
    assert actual.metadata == expected.metadata
    assert actual.config == expected.config | {"data": ""}
    actual_preprocessor = dataclasses.replace(
        actual.preprocessor, field_specs=expected.preprocessor.field_specs
    )
    assert actual_preprocessor.to_json() == expected.preprocessor.to_json()
    training_digests = set(Dataset("data").split("train").get_digests().values()) - {""}
    assert actual.training_video_digests == training_digests


def test_export_rejects_model_that_cannot_be_imported(custom_export, tmp_path):
    run = RunDirectory(shutil.copytree(custom_export.parent / "run", tmp_path / "run"))
    manifest = run.read_manifest()
    config = manifest.config | {"model": {"name": "config.py:get_config.<locals>.Linear"}}
    run.write_manifest(dataclasses.replace(manifest, config=config))
    with pytest.raises(UserError, match="not defined at the top level"):
        export_run(run.path, tmp_path / "export")


def test_evaluate_requires_dataset_for_export(moment_export, capsys):
    assert main(["evaluate", str(moment_export)]) == 1
    assert "exported model, which has no dataset" in capsys.readouterr().err


def test_report_rejects_export(moment_export, capsys):
    assert main(["report", str(moment_export)]) == 1
    assert "exported model, which has no labels" in capsys.readouterr().err


def test_hub_model_finds_same_windows_as_run(moment_run, moment_export, datasets, hub):
    hub.publish_directory(moment_export)
    windows = []
    for model in (vidsift.load(moment_run), vidsift.load(HUB_NAME)):
        video = model.encode(datasets["moments"].parent / "features/test0-0.npy", duration=8)
        windows.append(model.find(video, "a cat"))
    assert windows[0]
    assert windows[1] == windows[0]


def test_workspace_queries_hub_model_and_refuses_to_review_it(moment_export, hub, tmp_path):
    hub.publish_directory(moment_export)
    workspace = Workspace(runs=[HUB_NAME], label_directory=tmp_path)
    assert "model" in workspace.list_model_names("find")
    with pytest.raises(UserError, match="exported model, which has no labels"):
        workspace.get_review("model")


def test_hub_model_runs_its_code_only_if_trusted(custom_export, datasets, hub):
    hub.publish_directory(custom_export)
    with pytest.raises(UserError, match="--trust-code"):
        vidsift.load(HUB_NAME)
    metrics = load_run(HUB_NAME, trust_code=True).evaluate_dataset(Dataset(datasets["qa"]))
    assert metrics == RunDirectory(custom_export.parent / "run").read_metrics()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"task": "fractions:Fraction"}, "--trust-code"),
        ({"task": "fractions.Fraction"}, "its task is unknown"),
        ({"model": {"name": "fractions:Fraction"}}, "--trust-code"),
        ({"model": {"name": "fractions.Fraction"}}, "no model called"),
    ],
)
def test_export_config_cannot_import_without_trust(moment_export, tmp_path, entries, message):
    path = shutil.copytree(moment_export, tmp_path / "export") / "config.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"config": stored["config"] | entries}))
    with pytest.raises(UserError, match=message):
        vidsift.load(path.parent)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf://owner", "expected hf://OWNER/NAME"),
        ("hf://owner/other", "no such repository"),
        (f"{HUB_NAME}@v9", "no revision 'v9'"),
        (HUB_NAME, "not a model from `vidsift export`"),
    ],
)
def test_hub_errors_name_the_cause(hub, tmp_path, name, message):
    (tmp_path / "other_model").mkdir()
    (tmp_path / "other_model/config.json").write_text("{}")
    hub.publish_directory(tmp_path / "other_model")
    with pytest.raises(UserError, match=message):
        vidsift.load(name)


def test_finetuning_starts_from_weights_of_hub_model(moment_run, moment_export, hub):
    commit = hub.publish_directory(moment_export, tag="v1")
    trainer = build_trainer(make_finetuning_config(moment_run, f"{HUB_NAME}@v1"), learn=False)
    assert trainer.config["init_from"] == f"{HUB_NAME}@{commit}"
    np.testing.assert_equal(trainer.pretrained_variables, read_stored_run(moment_run, {}).variables)


def test_resumed_finetuning_keeps_hub_revision(
    moment_run, moment_export, custom_export, hub, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "core_jax.trainer.train_on_all_labels", lambda trainer: (trainer.pretrained_variables, None)
    )
    first_commit = hub.publish_directory(moment_export)
    config = make_finetuning_config(moment_run, HUB_NAME)
    metrics = train_and_evaluate(config, tmp_path / "run")
    second_commit = hub.publish_directory(custom_export)

    RunDirectory(tmp_path / "run").metrics_path.unlink()
    assert train_and_evaluate(config, tmp_path / "run") == metrics
    assert resolve_config(config, tmp_path / "run").values["init_from"].endswith(first_commit)
    assert resolve_config(config, None).values["init_from"].endswith(second_commit)
    with pytest.raises(UserError, match="the pretrained run differs"):
        train_and_evaluate(make_finetuning_config(moment_run, f"{HUB_NAME}@main"), tmp_path / "run")
