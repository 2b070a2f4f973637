"""Tests that a run detects changes to its code, and runs the user's code only if trusted."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import vidsift
from core_jax.errors import UserError
from tests.helpers.tiny_runs import train_tiny_run
from vidsift.cli import main
from vidsift.runs import source_digests
from vidsift.runs.directory import RunDirectory

CONFIG_SOURCE = """
from vidsift.configs import qa
from nets.mean import Mean

def get_config():
    config = qa.get_config()
    config.model = {"name": Mean}
    config.epochs, config.devices, config.batch_size = 2, 1, 16
    return config
"""
MODEL_SOURCE = """
import flax.linen as nn

class Mean(nn.Module):
    answers: int

    @nn.compact
    def __call__(self, batch):
        from .sizes import GAIN
        return GAIN * nn.Dense(self.answers)(batch.clips.mean(axis=1))[batch.video]
"""
UNUSED_CLASS_SOURCE = """
class Unused(nn.Module):
    width: int = 4
"""
SWEEP_SOURCE = """
from pathlib import Path
from vidsift.sweep import Row, Sweep

def get_sweep(data):
    return Sweep("Title", [Row("Mean", str(Path(__file__).with_name("train.py")), data)])
"""
STORED_QA_RUN = Path(__file__).parents[1] / "stored/v3/qa/models/retrieval"


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def project(tmp_path):
    """The user's directory, with a config, a sweep and a package that has the model."""
    directory = tmp_path / "project"
    (directory / "nets").mkdir(parents=True)
    (directory / "train.py").write_text(CONFIG_SOURCE)
    (directory / "sweep.py").write_text(SWEEP_SOURCE)
    (directory / "nets/mean.py").write_text(MODEL_SOURCE)
    (directory / "nets/sizes.py").write_text("GAIN = 1\n")
    return directory


@pytest.fixture
def command_runner(project, datasets, tmp_path, capsys):
    """Runs a command. `train` and `sweep` get the config file and workdir of the same name."""

    def run_command(name, *flags, expected_exit_code=0):
        if name in ("train", "sweep"):
            flags += (
                f"--config={project / name}.py",
                f"--workdir={tmp_path / name}",
                f"--config.data={datasets['qa']}",
            )
        result = CommandResult(main([name, *map(str, flags)]), *capsys.readouterr())
        assert result.exit_code == expected_exit_code, result.stderr
        return result

    return run_command


@pytest.fixture(scope="module")
def builtin_run(datasets, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    train_tiny_run("qa", datasets["qa"], workdir)
    return workdir


def simulate_builtin_edits(monkeypatch, *file_names):
    read_source = source_digests.read_builtin_source

    def read_edited_source(file_name):
        suffix = b"x = 1" if file_name in file_names else b""
        return read_source(file_name) + suffix

    monkeypatch.setattr(source_digests, "read_builtin_source", read_edited_source)


def test_train_tracks_imported_user_modules(command_runner, project, tmp_path):
    workdir = tmp_path / "train"
    model_path = project / "nets/mean.py"
    metrics_text = command_runner("train").stdout

    # Comments, docstrings and unused definitions are not changes.
    model_path.write_text('"""A docstring."""  # And a comment.\n' + MODEL_SOURCE)
    assert command_runner("train").stdout == metrics_text
    model_path.write_text(MODEL_SOURCE + UNUSED_CLASS_SOURCE)
    assert command_runner("train").stdout == metrics_text
    (workdir / "metrics.json").unlink()  # Resuming replaces the run's copy of the file.
    assert command_runner("train").stdout == metrics_text
    assert "code_changed_midway" not in (workdir / "run.json").read_text()
    model_path.write_text(MODEL_SOURCE)
    assert command_runner("train").stdout == metrics_text

    # A change in behavior is reported, and evaluation imports the run's copies instead.
    (project / "nets/sizes.py").write_text("GAIN = -1.0\n")
    error = command_runner("train", expected_exit_code=1).stderr
    assert "changed since it was trained: nets/sizes.py." in error
    assert command_runner("train", "--allow-code-change").stdout == metrics_text
    assert command_runner("evaluate", workdir, "--trust-code").stdout == metrics_text

    # --fresh trains with the new code, and keeps the user's files.
    copied_workdir = shutil.copytree(workdir, tmp_path / "copy")
    (workdir / "notes.txt").write_text("notes")
    assert command_runner("train", "--fresh").stdout != metrics_text
    assert (workdir / "notes.txt").read_text() == "notes"

    # A copy of the run loads in a new process without the project.
    shutil.rmtree(project)
    command = [sys.executable, "-m", "vidsift", "evaluate", copied_workdir, "--trust-code"]
    assert subprocess.check_output(command, text=True) == metrics_text


def test_sweep_mixes_code_versions_only_if_allowed(command_runner, project, tmp_path):
    table = command_runner("sweep").stdout
    (project / "train.py").write_text("# A comment.\n" + CONFIG_SOURCE)
    (project / "nets/mean.py").write_text(MODEL_SOURCE + UNUSED_CLASS_SOURCE)
    assert command_runner("sweep").stdout == table

    (project / "nets/sizes.py").write_text("GAIN = -1.0\n")
    for flags in ([], ["--seeds=0,1"]):
        assert "nets/sizes.py" in command_runner("sweep", *flags, expected_exit_code=1).stderr
    assert (tmp_path / "sweep/table.md").read_text() == table
    assert "were trained: nets/sizes.py" in command_runner("sweep", "--table").stdout
    mixed_table = command_runner("sweep", "--seeds=0,1", "--allow-code-change").stdout
    assert "different versions" in mixed_table
    command_runner("sweep", "--seeds=0,1", "--table", expected_exit_code=1)

    # --fresh trains only the stale run again.
    current_metrics_path = tmp_path / "sweep/runs/mean/seed1/metrics.json"
    modification_time = current_metrics_path.stat().st_mtime_ns
    assert "changed" not in command_runner("sweep", "--seeds=0,1", "--fresh").stdout
    assert current_metrics_path.stat().st_mtime_ns == modification_time


def test_train_ignores_edits_to_unused_builtin_files(builtin_run, datasets, monkeypatch):
    unused_files = [
        "morp_jax/loss.py",
        "vqa_jax/models/e_ss.py",
        "vqa_jax/methods/sift.py",
        "vidsift/inference/model.py",
    ]
    assert all((source_digests.SOURCE_ROOT / name).is_file() for name in unused_files)
    simulate_builtin_edits(monkeypatch, *unused_files)
    expected_metrics = RunDirectory(builtin_run).read_metrics()
    assert train_tiny_run("qa", datasets["qa"], builtin_run) == expected_metrics


@pytest.mark.parametrize(
    "file_names",
    [
        ["vidsift/label_transforms.py"],
        ["vidsift/training.py"],
        ["core_jax/io/timestamps.py"],
        ["core_jax/step.py", "vqa_jax/loss.py"],
    ],
)
def test_train_names_edited_builtin_files(file_names, builtin_run, datasets, monkeypatch):
    simulate_builtin_edits(monkeypatch, *file_names)
    with pytest.raises(UserError) as error_info:
        train_tiny_run("qa", datasets["qa"], builtin_run)
    assert f"since it was trained: {', '.join(file_names)}. Train it again" in str(error_info.value)


def test_load_warns_of_edited_builtin_file(builtin_run, monkeypatch, caplog):
    simulate_builtin_edits(monkeypatch, "vqa_jax/loss.py")
    assert vidsift.load(builtin_run).trained_run.training_video_ids
    assert "vqa_jax/loss.py" in caplog.text


@pytest.mark.parametrize("model_name", ["config.py:Net", "this:s"])
def test_load_runs_no_untrusted_code(model_name, datasets, tmp_path, capsys):
    workdir = shutil.copytree(STORED_QA_RUN, tmp_path / "run")
    manifest = json.loads((workdir / "run.json").read_text())
    manifest["config"]["model"]["name"] = model_name
    (workdir / "run.json").write_text(json.dumps(manifest))
    (workdir / "config.py").write_text("print('executed')")
    features_path = datasets["qa"].parent / "features/test0-0.npy"
    for arguments in (
        ["evaluate", workdir],
        ["ask", features_path, "what", "--run", workdir],
        ["find", features_path, "what", "--run", workdir],
    ):
        assert main(list(map(str, arguments))) == 1
        stdout, stderr = capsys.readouterr()
        assert not stdout
        assert "--trust-code" in stderr
    with pytest.raises(UserError, match="trust_code=True"):
        vidsift.load(workdir)
