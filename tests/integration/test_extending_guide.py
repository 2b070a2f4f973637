"""Runs the Python examples of docs/guides/extending.md."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

import vidsift
from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.evaluator import score_labels
from core_jax.io.files import read_jsonl
from core_jax.schema import Pair
from tests.helpers.tiny_runs import assert_close, prepare_modified_dataset
from vidsift.cli import main
from vidsift.report import report
from vidsift.runs.directory import RunDirectory
from vidsift.sweep import Row, Sweep, run_sweep

GUIDE_PATH = Path(__file__).parents[2] / "docs" / "guides" / "extending.md"
TWO_HEADS_SOURCE, NNX_SOURCE, METHOD_SOURCE, COUNTING_SOURCE, PURE_FUNCTIONS_SOURCE = re.findall(
    r"```python\n(.*?)```", GUIDE_PATH.read_text(), flags=re.DOTALL
)


@pytest.fixture(scope="module")
def counting_task():
    """An instance of the guide's custom task."""
    namespace = {"__name__": "counting"}
    exec(COUNTING_SOURCE, namespace)
    return namespace["Counting"]()


def run_train(config_path, workdir, **overrides):
    flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    return main(["train", f"--config={config_path}", f"--workdir={workdir}", *flags])


def test_custom_model_and_method_load_from_the_run_alone(datasets, tmp_path, capsys):
    config_path = tmp_path / "my_config.py"
    config_path.write_text(METHOD_SOURCE)
    workdir = tmp_path / "run"
    overrides = {"data": datasets["qa"], "method.drop": 0.25, "epochs": 2}
    assert run_train(config_path, workdir, **overrides) == 0
    training_metrics = json.loads(capsys.readouterr().out)
    with (workdir / "audit.csv").open() as audit_file:
        actions = [row["action"] for row in csv.DictReader(audit_file)]
    assert actions == ["dropped"] * 12 + ["kept"] * 36

    config_path.write_text(METHOD_SOURCE.replace("* question", "+ question"))
    assert run_train(config_path, workdir, **overrides) == 1
    assert "its config file my_config.py" in capsys.readouterr().err

    config_path.unlink()
    assert main(["evaluate", str(workdir), "--trust-code"]) == 0
    assert json.loads(capsys.readouterr().out) == training_metrics


def test_nnx_example_trains_and_evaluates_from_the_run_alone(datasets, tmp_path, capsys):
    config_path = tmp_path / "cnn.py"
    config_path.write_text(NNX_SOURCE)
    workdir = tmp_path / "run"
    assert run_train(config_path, workdir, data=datasets["qa"], clips=8, epochs=4, devices=1) == 0
    training_metrics = json.loads(capsys.readouterr().out)
    first_entry, *_, last_entry = RunDirectory(workdir).read_log()
    assert last_entry["loss/answer"] < first_entry["loss/answer"]

    config_path.unlink()
    assert main(["evaluate", str(workdir), "--trust-code"]) == 0
    assert json.loads(capsys.readouterr().out) == training_metrics


def test_pure_functions_agree_under_jit_vmap_and_pmap():
    namespace = {}
    exec(PURE_FUNCTIONS_SOURCE, namespace)
    assert namespace["with_jit"]["count"] == 3
    assert_close(namespace["with_vmap"], namespace["with_jit"])
    assert_close(namespace["with_pmap"], namespace["with_jit"])
    jit_ratios, *other_ratios = namespace["ratios"]
    assert_close(other_ratios, [jit_ratios] * 2)


def test_two_heads_example_is_short():
    assert len(TWO_HEADS_SOURCE.splitlines()) < 80


def test_two_heads_model_learns_an_extra_column(datasets, tmp_path):
    data = prepare_modified_dataset(
        datasets["moments"], tmp_path, lambda row: {"Speed": "" if "owl" in row["query"] else 2}
    )
    config_path = tmp_path / "two_heads.py"
    config_path.write_text(TWO_HEADS_SOURCE)
    workdir = tmp_path / "run"
    assert run_train(config_path, workdir, data=data, clips=8, epochs=15, devices=1) == 0
    run = RunDirectory(workdir)
    assert run.read_metrics()["test"]["mIoU"] > 70

    first_entry, *_, last_entry = run.read_log()
    loss_terms = ["loss/moment", "loss/speed", "loss/size"]
    assert last_entry["loss"] == pytest.approx(sum(last_entry[term] for term in loss_terms))
    assert last_entry["loss/speed"] < 0.1 * first_entry["loss/speed"]
    event_path = next((workdir / "tensorboard/train").iterdir())
    assert b"loss/speed" in event_path.read_bytes()
    assert "Term: speed" in report(workdir).read_text()

    model = vidsift.load(workdir, trust_code=True)
    np.save(tmp_path / "new.npy", np.eye(8)[[1] * 6 + [0] * 4])  # A dog for 6 s, then a cat.
    video = model.encode(tmp_path / "new.npy", 10)
    assert model.find(video, "there is a cat")[0].start > 4


def test_custom_task_works_in_a_sweep_and_a_report(datasets, tmp_path):
    data = prepare_modified_dataset(
        datasets["qa"], tmp_path, lambda row: {"answer": len(row["question"].split())}
    )
    config_path = tmp_path / "counting.py"
    config_path.write_text(COUNTING_SOURCE)
    rows = [
        Row("1 epoch", str(config_path), data, {"epochs": 1}),
        Row("2 epochs", str(config_path), data, {"epochs": 2}),
        Row("QA", "qa:retrieval", data),
    ]
    results = run_sweep(Sweep("", rows, overrides={"devices": 1}), tmp_path / "sweep")
    assert not results.failures
    counting_table, qa_table = results.tables
    assert counting_table.metrics == ["within_half"]
    assert qa_table.primary_metric == "accuracy"
    baseline_row, longer_row = counting_table.rows
    score = longer_row.compute_mean("within_half")
    baseline_score = baseline_row.compute_mean("within_half")
    assert longer_row.difference.value == pytest.approx(score - baseline_score)
    assert "Counting" in report(tmp_path / "sweep").read_text()

    workdir = tmp_path / "sweep" / longer_row.run_paths[0]
    is_correct = [
        abs(record["prediction"] - len(record["question"].split())) < 0.5
        for record in read_jsonl(workdir / "predictions/test.jsonl")
    ]
    assert score == pytest.approx(100 * np.mean(is_correct))
    assert main(["evaluate", str(workdir)]) == 1
    assert main(["evaluate", str(workdir), "--trust-code"]) == 0
    with pytest.raises(UserError, match="a custom task"):
        vidsift.load(workdir, trust_code=True).require_command("ask")


def test_custom_task_counts_a_rejected_label_as_missing(counting_task):
    labels = [Pair(0, "v", "how many", "2"), Pair(1, "v", "how many", "")]
    predictions = {0: 2.1}
    expected_metrics = {"count": 2, "missing": 1, "within_half": 50}
    assert score_labels(counting_task, labels, predictions) == expected_metrics
    grouped = counting_task.compute_grouped_scores(counting_task.headline, labels, predictions)
    assert grouped[0].tolist() == [100, 0]


def test_custom_task_sees_only_the_clip_of_a_question(counting_task):
    split = Split(
        name="test",
        video_ids=["v"],
        duration_seconds=np.array([8.0]),
        row_counts=np.array([8]),
        labels=[Pair(0, "v", "how many", "2", clip=(2.0, 5.0))],
        video_index=np.array([0]),
        sentence_embeddings=np.zeros((1, 0)),
        frames=lambda _: np.arange(8.0)[:, None],
    )
    assert counting_task.for_training(split, None).frames(0).ravel().tolist() == [2, 3, 4]
    assert counting_task.for_prediction(split, None).frames(0).ravel().tolist() == [2, 3, 4]
