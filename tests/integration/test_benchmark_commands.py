"""Runs the manual's two commands for each benchmark, on synthetic files in its layout."""

import csv
import itertools
import re
import shlex
from pathlib import Path

import pytest
from vidsift.configs.sweeps.benchmark import BENCHMARK_SPECS

from tests.helpers import published_layouts
from vidsift.cli import main

GUIDE_PATH = Path(__file__).parents[2] / "docs" / "guides" / "benchmarks.md"
RECALL_METRICS = ["R1@0.3", "R1@0.5", "R1@0.7", "mIoU"]
HIGHLIGHT_METRICS = ["domain/cat", "HL-mAP"]
EXPECTED_METRICS = {
    "charades_sta": RECALL_METRICS,
    "activitynet": RECALL_METRICS,
    "tacos": RECALL_METRICS,
    "qvhighlights": ["R1@0.7", "mAP@0.75", "mAP", "HL-min-VeryGood-mAP", "HL-min-VeryGood-Hit1"],
    "youtube": HIGHLIGHT_METRICS,
    "tvsum": HIGHLIGHT_METRICS,
    "msvd_qa": ["accuracy"],
    "msrvtt_qa": ["accuracy"],
    "next_qa": ["causal", "temporal", "descriptive", "accuracy"],
    "next_gqa": ["accuracy", "Acc@GQA", "mIoP", "mIoU"],
}
# The model learns the synthetic data with these settings. Compilation takes most of the time.
SMALL_RUN_FLAGS = [
    "--seeds=0",
    "--config.epochs=40",
    "--config.optimizer.learning_rate=0.02",
    "--config.optimizer.weight_decay=0",
    "--config.clips=8",
    "--config.devices=1",
    "--config.model.members=1",
    "--config.model.width=16",
]
# Predicting the whole video gives an mIoU of 37.5, and a constant answer an accuracy of 25.
MIN_SCORE = 60
MIN_SCORE_OVERRIDES = {
    # Each group has only two or four questions.
    **{("next_qa", metric): 50 for metric in ("causal", "temporal", "descriptive")},
    # The training split has no evidence, so the model learns it from attention alone.
    **{("next_gqa", metric): 25 for metric in ("Acc@GQA", "mIoP", "mIoU")},
}


def read_guide_commands(benchmark_name):
    """Returns the arguments of the guide's `prepare` command and of its `sweep` command."""
    blocks = re.findall(r"```sh\n(.*?)```", GUIDE_PATH.read_text(), re.DOTALL)
    [block] = [block for block in blocks if f":{benchmark_name} " in block]
    return [shlex.split(line)[1:] for line in block.replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("name", BENCHMARK_SPECS)
def test_guide_commands_produce_table_of_learned_scores(name, tmp_path, monkeypatch, caplog):
    prepare_arguments, sweep_arguments = read_guide_commands(name)
    getattr(published_layouts, f"write_{name}_layout")(tmp_path)
    monkeypatch.chdir(tmp_path)
    if "--text-features" not in prepare_arguments:
        prepare_arguments.append("--text-encoder=words")
    assert main(prepare_arguments) == 0
    assert not re.search(r"[1-9]\d* rejected", caplog.text)
    assert main([*sweep_arguments, "--list"]) == 0  # Validates every row of the full sweep.

    # Train only the first model. Trial 0 is its baseline without video.
    command, config_flag, *other_flags = sweep_arguments
    config_flag += f",{BENCHMARK_SPECS[name].models[0]}"
    sweep_arguments = [command, config_flag, *other_flags, *SMALL_RUN_FLAGS]
    assert main([*sweep_arguments, "--cell=1"]) == 0
    assert main([*sweep_arguments, "--table"]) == 0

    with (tmp_path / "tables" / name / "table.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    split_count = 2 if name == "qvhighlights" else 1
    assert len(rows) == 2 * split_count
    for baseline_row, model_row in itertools.batched(rows, 2, strict=True):
        assert "No video" in baseline_row["row"]
        for metric in EXPECTED_METRICS[name]:
            min_score = MIN_SCORE_OVERRIDES.get((name, metric), MIN_SCORE)
            assert min_score <= float(model_row[metric]) <= 100, model_row
