"""`sift` on yes/no questions about constant videos, where only other pairs can reveal an error."""

import itertools
import json

import numpy as np

from core_jax.io.tables import write_table
from tests.helpers.tiny_runs import OBJECT_NAMES, train_tiny_run
from vidsift.cli import main


def run_sift(directory, predicates):
    """Returns the audit of a run in which each object is asked about with each of `predicates`."""
    rng = np.random.default_rng(0)
    rows = []
    for video in range(120):
        np.save(directory / f"{video}.npy", np.ones((2, 4)))
        presence = zip(OBJECT_NAMES, rng.random(4) < 0.5)
        for (name, is_present), predicate in itertools.product(presence, predicates):
            rows.append((video, f"is the {name} {predicate}", "yes" if is_present else "no"))
    write_table(directory / "train.csv", ("video", "question", "answer"), rows)
    flags = [
        f"--split=train={directory}/train.csv",
        f"--features={directory}",
        "--text-encoder=words",
        f"--out={directory}/data",
    ]
    assert main(["prepare", "qa", *flags]) == 0
    workdir = directory / "run"
    train_tiny_run("qa:sift", directory / "data", workdir, labels__spoil=0.1, method__folds=2)
    return [json.loads(line) for line in (workdir / "audit.jsonl").read_text().splitlines()]


def test_sift_changes_no_answer_without_related_pairs(tmp_path):
    assert not any(row["new_answer"] for row in run_sift(tmp_path, ["seen"]))


def test_sift_relabels_answers_that_related_pairs_contradict(tmp_path):
    audit = run_sift(tmp_path, ["seen", "here", "near"])
    assert np.mean([row["mismatched"] for row in audit[:100]]) > 0.6  # A random order gives 0.1.
    changed_rows = [row for row in audit if row["new_answer"]]
    assert changed_rows == [row for row in audit if row["action"] == "relabelled"]
    assert all({row["answer"], row["new_answer"]} == {"yes", "no"} for row in changed_rows)
    assert np.mean([row["mismatched"] for row in changed_rows]) > 0.6
