"""Tests of `vidsift sweep`, with a mock of training whose scores are known."""

import dataclasses
import re

import pytest

from core_jax.dataset import Dataset
from tests.helpers.mock_sweeps import mock_training, read_csv_table, write_moment_dataset
from tests.helpers.written_runs import make_moment_labels
from vidsift import cli, training
from vidsift.report import report
from vidsift.sweep import Results

SWEEP_SOURCE = """
from vidsift.sweep import Row, Sweep

def get_sweep(data, options="span"):
    rows = [
        Row("Plain", f"moments:{options}", data),
        Row("Tuned", f"moments:{options}", data, {"epochs": 3}, start="Plain"),
        Row("Cleaned", f"moments:{options},recorrect", data),
    ]
    return Sweep("Mine", rows, seeds=(0, 1))
"""
CONFIG_SOURCE = """
from vidsift.configs import moments

def get_config():
    config = moments.get_config()
    config.epochs = 11
    return config
"""


@pytest.fixture(scope="module")
def moment_data(tmp_path_factory):
    return write_moment_dataset(tmp_path_factory.mktemp("data") / "moments")


@pytest.fixture(autouse=True)
def trained_configs(monkeypatch):
    return mock_training(monkeypatch)


@pytest.fixture
def workdir(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def sweep_command(tmp_path, workdir, moment_data, private_caches, monkeypatch):
    """A function that runs the command and returns its exit code. It defaults to `SWEEP_SOURCE`."""
    monkeypatch.delenv("SLURM_ARRAY_TASK_ID", raising=False)
    sweep_path = tmp_path / "grid.py"
    sweep_path.write_text(SWEEP_SOURCE)

    def run_command(*flags):
        if not any(flag.startswith("--config=") for flag in flags):
            flags = (f"--config={sweep_path}", *flags)
        return cli.main(["sweep", f"--data={moment_data}", f"--workdir={workdir}", *flags])

    return run_command


def test_sweep_tabulates_means_differences_and_audit_metrics(sweep_command, workdir, capsys):
    assert sweep_command() == 0
    row = read_csv_table(workdir)["Cleaned"]
    expected = {"mIoU": 70, "mIoU_std": 200**0.5, "difference": 20, "low": 20, "high": 20}
    expected |= {"removed": 30, "AUROC": 14 / 16, "seeds": 2}
    assert {column: float(row[column]) for column in expected} == pytest.approx(expected)
    output = capsys.readouterr().out
    assert output == (workdir / "table.md").read_text()
    assert "| 70.00 ± 14.14 | 30.00 ± 0.00 | 0.875 ± 0.000 | +20.00 [+20.00, +20.00] |" in output
    assert r"& \textbf{70.00} $\pm$ 14.14 &" in (workdir / "table.tex").read_text()


def test_sweep_scores_rejected_labels_as_missing(sweep_command, workdir, monkeypatch):
    original_split = Dataset.split

    def add_rejected_labels(dataset, name):
        split = original_split(dataset, name)
        return dataclasses.replace(split, rejected_labels=make_moment_labels("rejected"))

    monkeypatch.setattr(Dataset, "split", add_rejected_labels)
    assert sweep_command() == 0
    [table] = Results.from_directory(workdir).tables
    assert (table.label_count, table.video_count) == (20, 10)
    assert table.rows[-1].difference.value == pytest.approx(20 / 2)
    page = report(workdir / "runs/cleaned/seed0").read_text()
    _, breakdown = page.split("mIoU by moment length")
    assert re.findall(r"<b>(.*)%</b>", breakdown)[:2] == ["30.0", "30.0"]


def test_sweep_counts_randomly_dropped_labels_as_removed(sweep_command, workdir):
    assert sweep_command("--config.labels.drop=0.5") == 0
    percentages = {name: float(row["removed"]) for name, row in read_csv_table(workdir).items()}
    assert percentages == pytest.approx({"Plain": 50, "Tuned": 50, "Cleaned": 50 + 30 / 2})


def test_sweep_trains_only_added_seeds(sweep_command, trained_configs):
    assert sweep_command("--seeds", "0") == 0
    assert sweep_command("--seeds", "0,1") == 0
    assert [config.seed for config in trained_configs] == [0, 0, 0, 1, 1, 1]


def test_sweep_overrides_only_fields_that_row_does_not_set(sweep_command, trained_configs, workdir):
    assert sweep_command("--seeds=1", "--config.epochs=7", "--config.method.ratio", "0.1") == 0
    assert [config.epochs for config in trained_configs] == [7, 3, 7]
    assert trained_configs[2].method.ratio == 0.1
    assert trained_configs[1].init_from == str(workdir / "runs/plain/seed1")


def test_sweep_appends_rows_from_command_line(sweep_command, trained_configs, workdir, tmp_path):
    config_path = tmp_path / "lr=1" / "Mine.py"
    config_path.parent.mkdir()
    config_path.write_text(CONFIG_SOURCE)
    assert sweep_command("--seeds=0") == 0
    row_values = [config_path, f"Ours (large)={config_path}", "moments:detr,sift"]
    assert sweep_command("--seeds=0", *(f"--row={value}" for value in row_values)) == 0
    assert list(read_csv_table(workdir))[3:] == ["Mine", "Ours (large)", "detr, sift"]
    assert [config.epochs for config in trained_configs[3:]] == [11, 11, 30]


def test_sweep_keeps_runs_if_only_execution_fields_change(sweep_command, trained_configs):
    assert sweep_command("--seeds=0") == 0
    flags = ["--config.trackers=wandb", "--config.log_every_steps=7", "--config.profile_steps=2"]
    assert sweep_command("--seeds=0", *flags) == 0
    assert len(trained_configs) == 3
    assert sweep_command("--seeds=0", "--config.ema_decay=0.9") == 1


def test_sweep_retries_only_failed_trials(sweep_command, trained_configs, workdir, monkeypatch):
    write_mock_run = training.train_and_evaluate

    def fail_first_plain_run(config, run_path, **_):
        if config.seed == 0 and config.method.name == "plain":
            raise MemoryError("too wide")
        write_mock_run(config, run_path)

    monkeypatch.setattr(training, "train_and_evaluate", fail_first_plain_run)
    assert sweep_command() == 1
    rows = read_csv_table(workdir)
    assert [row["status"] for row in rows.values()] == ["failed: seed 0", "failed: seed 0", ""]
    assert float(rows["Cleaned"]["difference"]) == pytest.approx(20)  # Only seed 1 is compared.
    markdown = (workdir / "table.md").read_text()
    assert "Plain, seed 0: MemoryError: too wide" in markdown
    assert "Tuned, seed 0: it needs 'Plain'" in markdown

    monkeypatch.setattr(training, "train_and_evaluate", write_mock_run)
    assert sweep_command() == 0
    assert len(trained_configs) == 6
    assert "failed" not in (workdir / "table.md").read_text().lower()


def test_sweep_array_writes_table_after_last_task(sweep_command, workdir, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "4")  # "Tuned" with seed 1, which needs trial 3.
    assert sweep_command() == 0
    assert sweep_command("--list") == 0
    statuses = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert statuses == ["pending"] * 3 + ["finished"] * 2 + ["pending"]
    assert not (workdir / "table.md").exists()
    assert sweep_command("--table") == 0
    assert read_csv_table(workdir)["Cleaned"]["status"] == "pending: seeds 0, 1"
    assert [sweep_command("--cell", index) for index in "5126"] == [0, 0, 0, 1]
    assert read_csv_table(workdir)["Cleaned"]["seeds"] == "2"


def test_sweep_rejects_invalid_flags_without_side_effects(
    sweep_command, trained_configs, workdir, capsys, subtests
):
    message_by_flag = {
        "--config.epoch=1": "did you mean 'epochs'",
        "--config.epochs=9": "config.epochs is 40 in run.json, but 9 was requested",
        "--config.seed=1": "--seeds",
        "--seeds=1,1": "distinct",
        "--data=other=x": "It takes --data DIR",
        "--data=x": "given twice",
        "--config=modulez": "no sweep called",
        "--config=methods": "holds another sweep",
    }
    sweep_command("--seeds=0")
    expected_markdown = (workdir / "table.md").read_text()
    for flag, expected_message in message_by_flag.items():
        capsys.readouterr()
        exit_code = sweep_command(flag)
        error_output = capsys.readouterr().err
        with subtests.test(flag):
            assert exit_code == 1
            assert expected_message in error_output
            assert len(trained_configs) == 3
            assert (workdir / "table.md").read_text() == expected_markdown
