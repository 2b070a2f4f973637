"""Tests the arguments and error messages of `vidsift train`, and options common to commands."""

import json
import subprocess
import sys
from importlib import metadata

import pytest

from vidsift.cli import main


def test_train_accepts_overrides_in_any_order_or_spelling(capsys):
    flags = [
        "--config.seed",
        "3",
        "--config=QA:E_SS",
        "--config.optimizer.learning_rate=1",
        "--config.visual=False",
    ]
    assert main(["train", *flags, "--show"]) == 0
    config = json.loads(capsys.readouterr().out)
    assert config["seed"] == 3
    assert config["optimizer"]["learning_rate"] == 1
    assert config["visual"] is False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=moment", "did you mean 'moments'"),
        ("--config=qa:e_sss", "has no option 'e_sss'"),
        ("--config=qa:e_ss,e_sa", "choose one of the models"),
        ("--config=missing.py", "no such config file"),
        ("--config=qa --config.epoch=3", "did you mean 'epochs'"),
        ("--config=qa --config.learning_rate=3", "did you mean 'optimizer.learning_rate'"),
        ("--config=qa --config.epochs=many", "type int, not 'many'"),
        ("--config=qa --config.epochs=0", "config.epochs is 0"),
        ("--config=moments:detr --config.model.decoder_layers=0", "must be at least 1"),
        ("--config=qa:e_vqa --config.model.word_width=0", "must be at least 1"),
        ("--config=qa --config.labels.spoil=30", "from 0 to 0.99"),
        ("--config=qa --config.seed", "needs a value"),
        ("--config=qa --seed=1", "unknown argument"),
        ("--config=qa --config.precision=half", "must be one of"),
        ("--config=qa --config.devices=99", "config.devices is 99"),
        ("--config=qa --config.optimizer.name=adamm", "no optimizer called"),
        ("--config=qa --config.model.name=e_ss", "does not suit e_ss"),
        ("--config=qa:retrieval,sift", "takes no method"),
        ("--config=moments", "is a qa dataset"),
        ("--config=moments:supervised", "--config.init_from"),
    ],
)
def test_train_rejects_invalid_config_before_writing(flags, message, datasets, tmp_path, capsys):
    arguments = [f"--workdir={tmp_path / 'run'}", f"--config.data={datasets['qa']}", *flags.split()]
    assert main(["train", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_train_rejects_misspelled_field_in_config_file(tmp_path, capsys):
    config_path = tmp_path / "user_config.py"
    config_path.write_text(
        "from vidsift.configs import qa\n"
        "def get_config():\n    config = qa.get_config()\n    config.epoch = 3\n    return config\n"
    )
    assert main(["train", f"--config={config_path}", f"--workdir={tmp_path / 'run'}"]) == 1
    assert "config.epoch is unknown (did you mean 'epochs'?)" in capsys.readouterr().err


def test_train_rejects_repeated_field(capsys):
    assert main(["train", "--config=qa", "--config.seed=1", "--config.seed=2", "--show"]) == 1
    assert "--config.seed is given twice" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command_line",
    [
        "train --config=qa --config=moments",
        "evaluate a --data=x --data=y",
        "ask v q --run a --run b",
    ],
)
def test_cli_rejects_repeated_option(command_line, capsys):
    with pytest.raises(SystemExit):
        main(command_line.split())
    assert "is given twice" in capsys.readouterr().err


def test_cli_ignores_closed_stdout():
    command = [sys.executable, "-m", "vidsift", "train", "--config=qa", "--show"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_cli_help_imports_no_framework():
    script = (
        "import importlib, sys, vidsift.cli\n"
        "for name in vidsift.cli.COMMAND_SUMMARIES:\n"
        "    importlib.import_module('vidsift.commands.' + name)\n"
        "print(sorted({'jax', 'torch', 'tensorflow', 'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_cli_version_prints_installed_version(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["--version"])
    assert exit_info.value.code == 0
    assert capsys.readouterr().out == f"vidsift {metadata.version('vidsift')}\n"
