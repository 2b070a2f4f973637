"""Tests that a reviewer's verdicts are preserved, trusted, and excluded from statistics."""

import csv

import pytest

from core_jax.dataset import Dataset
from tests.helpers.tiny_runs import make_tiny_overrides, train_tiny_run
from vidsift.cli import main
from vidsift.config import load_config
from vidsift.runs.audit_reader import read_audit_summary
from vidsift.runs.directory import RunDirectory
from vidsift.training import train_and_evaluate


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    """Writes `rows` with semicolons, as a spreadsheet does in many locales."""
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def prepare_reviewed_dataset(source_directory, output_directory, *review_paths):
    flags = [
        f"--split=train={source_directory}/train.csv",
        f"--features={source_directory}/features",
        f"--durations={source_directory}/durations.csv",
        "--text-encoder=words",
        f"--out={output_directory}",
        *(f"--review={path}" for path in review_paths),
    ]
    assert main(["prepare", "moments", *flags]) == 0
    return Dataset(output_directory)


@pytest.fixture(scope="module")
def first_review_path(datasets, tmp_path_factory):
    """An `audit.csv` with six dropped labels: one irrelevant, one corrected and four correct."""
    workdir = tmp_path_factory.mktemp("first")
    train_tiny_run("moments:recorrect", datasets["moments"], workdir)
    rows = read_rows(workdir / "audit.csv")[:6]
    assert {row["action"] for row in rows} == {"dropped"}
    rows[0]["verdict"] = "irrelevant"
    rows[1] |= {"corrected_query": "a yak", "corrected_start": "0,5"}
    for row in rows[2:]:
        row["verdict"] = "correct"
    write_rows(workdir / "audit.csv", rows)
    return workdir / "audit.csv"


def test_edited_audit_survives_training_again(datasets, tmp_path):
    spec = "qa:self_paced"
    overrides = make_tiny_overrides(
        spec, datasets["qa"], labels__spoil=0.3, epochs=1, method__max_rounds=2
    )
    config = load_config(spec, overrides)
    train_and_evaluate(config, tmp_path)
    audit_path = tmp_path / "audit.csv"
    original_summary = read_audit_summary(RunDirectory(tmp_path))
    edited_rows = read_rows(audit_path)[:5]
    edited_rows[0] |= {"verdict": "irrelevant", "note": "too dark"}
    write_rows(audit_path, edited_rows)
    edited_content = audit_path.read_bytes()

    # Statistics depend on neither of the editable files.
    (tmp_path / "key.csv").write_text("qid,mismatched\n")
    summary = read_audit_summary(RunDirectory(tmp_path))
    expected_fraction = original_summary.compute_action_fraction("blanked")
    assert summary.compute_action_fraction("blanked") == expected_fraction > 0
    assert summary.auroc == original_summary.auroc

    (tmp_path / "metrics.json").unlink()  # As after a signal during the final evaluation.
    train_and_evaluate(config, tmp_path)
    assert audit_path.read_bytes() == edited_content

    config.epochs = 2
    train_and_evaluate(config, tmp_path, fresh=True)
    assert (tmp_path / "audit.1.csv").read_bytes() == edited_content
    rows = read_rows(audit_path)
    assert len(rows) == 48
    verdicts = {row["qid"]: row["verdict"] for row in rows if row["verdict"]}
    assert verdicts == {edited_rows[0]["qid"]: "irrelevant"}


@pytest.mark.parametrize("spec", ["moments:recorrect", "moments:sift"])
def test_verdicts_carry_into_next_audit(spec, first_review_path, datasets, tmp_path):
    dataset_path = datasets["moments"]
    train_tiny_run(spec, dataset_path, tmp_path / "second", labels__review=str(first_review_path))
    second_review_path = tmp_path / "second/audit.csv"
    rows = read_rows(second_review_path)
    assert not any(row["verdict"] for row in rows[:-6])
    expected_verdicts = ["correct"] * 4 + ["corrected", "irrelevant"]
    assert sorted(row["verdict"] for row in rows[-6:]) == expected_verdicts
    for row in rows[-6:-1]:
        assert row["action"] in ("kept", "weight 1.00")
        assert (row["new_start"], row["new_end"]) == (row["start"], row["end"])

    # The second audit has every verdict, so the first review file adds nothing to it.
    dataset = prepare_reviewed_dataset(dataset_path.parent, tmp_path / "latest", second_review_path)
    dataset_from_both = prepare_reviewed_dataset(
        dataset_path.parent, tmp_path / "both", first_review_path, second_review_path
    )
    assert dataset.fingerprint == dataset_from_both.fingerprint
    labels = dataset.split("train").labels
    assert len(labels) == 47
    assert [label.windows[0][0] for label in labels if label.text == "a yak"] == [0.5]
    if spec == "moments:recorrect":
        train_tiny_run(spec, dataset.path, tmp_path / "third")
        assert read_rows(tmp_path / "third/audit.csv") == rows


def test_audit_marks_rare_answer_as_not_trained_on(datasets, tmp_path):
    overrides = {"answers": 3, "epochs": 1, "method__max_rounds": 1}
    train_tiny_run("qa:self_paced", datasets["qa"], tmp_path, **overrides)
    rows = read_rows(tmp_path / "audit.csv")
    untrained_answers = {row["answer"] for row in rows if row["action"] == "not trained on"}
    trained_answers = {row["answer"] for row in rows if row["action"] != "not trained on"}
    assert len(untrained_answers) == 1
    assert len(trained_answers) == 3
    assert untrained_answers.isdisjoint(trained_answers)
