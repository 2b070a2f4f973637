"""Tests how `verdicts.csv` merges verdicts from other sources and survives changes to the run."""

import pytest

from core_jax.errors import UserError
from core_jax.schema import Moment
from tests.helpers import written_runs
from tests.helpers.serving import (
    apply_verdicts,
    make_audit_rows,
    read_csv_by_qid,
    replace_audit,
    write_retrained_run,
)
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.serve.reviewing import Review, VerdictConflictError


def enter_audit_verdict(run, qid, reviewer_cells):
    """Fills in the four reviewer cells of `qid` in `audit.csv`, and saves it with semicolons."""
    path = run / "audit.csv"
    lines = []
    for line in path.read_text().replace(",", ";").splitlines():
        if line.startswith(f"{qid};"):
            line = f"{line.removesuffix(';;;;')};{reviewer_cells}"
        lines.append(line)
    path.write_text("\r\n".join(lines))


def test_verdict_file_merges_verdicts_from_the_audit_csv(moment_run, moment_labels):
    review = Review(moment_run)
    review.confirm("a0.0")
    enter_audit_verdict(moment_run, "a0.0", "irrelevant;;;")
    enter_audit_verdict(moment_run, "a1.1", ";;9,5;")
    assert review.get_item("a1.1").window == (9.5, 20)
    labels_by_qid = apply_verdicts(review, moment_labels)
    assert len(labels_by_qid) == 10  # The app's verdict on a0.0 takes precedence.
    assert labels_by_qid["a1.1"].windows == ((9.5, 20),)
    assert "a different verdict on 1 of the labels" in review.get_warning_messages()[0]
    with pytest.raises(UserError, match=r"is from audit\.csv"):
        review.undo("a1.1")

    enter_audit_verdict(moment_run, "a2.0", "wrng;;;")
    assert "audit.csv, line 6: the verdict 'wrng'" in review.get_warning_messages()[0]
    assert review.count_verdicts() == {"correct": 1, "irrelevant": 0, "corrected": 1}


def test_verdict_file_ignores_an_audit_csv_with_an_overwritten_time(moment_run):
    enter_audit_verdict(moment_run, "a0.1", "correct;;;")
    audit_path = moment_run / "audit.csv"
    audit_path.write_text(audit_path.read_text().replace(";8.0;", ";9.5;", 1))
    review = Review(moment_run)
    assert review.file() is None
    assert "`start` is '9.5'" in review.get_warning_messages()[0]


def test_verdict_file_resolves_qids_that_look_like_floats(moment_run):
    replace_audit(moment_run, [Moment(qid, "v", "a cat", ((1, 2),)) for qid in ("1.0", "1.1", 2)])
    (moment_run / "verdicts.csv").write_text("qid,verdict\n2.0,correct\n")
    Review(moment_run).reject("1.0")
    assert [item.verdict for item in Review(moment_run).items()] == ["irrelevant", "", "correct"]


def test_verdict_file_preserves_manual_edits(moment_run):
    edited_text = (
        "My review\nQID;Verdict;Note\na0.0;Irrelevant;too dark\na0.1;;look again\n1,709;correct\n"
    )
    (moment_run / "verdicts.csv").write_text(edited_text)
    Review(moment_run).confirm("a1.0")
    expected_row = {"qid": "a0.0", "verdict": "irrelevant", "Note": "too dark"}
    assert read_csv_by_qid(moment_run / "verdicts.csv")["a0.0"] == expected_row
    assert (moment_run / "verdicts.1.csv").read_text() == edited_text
    assert "not in the audit, such as 1,709" in Review(moment_run).get_warning_messages()[0]


def test_verdict_file_survives_overwriting_the_run(moment_run, moment_labels):
    review = Review(moment_run)
    review.reject("a0.0")
    review.confirm("a0.1")
    dataset_path = RunDirectory(moment_run).read_manifest().config["data"]
    config = load_config("moments", {"data": dataset_path})
    reversed_rows = make_audit_rows(moment_labels[::-1])
    written_runs.write_finished_run(config, moment_run, lambda _: (0, 1), reversed_rows)
    assert [item.verdict for item in review.items(8)] == ["correct", "irrelevant"]


def test_verdict_file_drops_a_verdict_whose_qid_has_a_new_label(moment_run, moment_labels):
    review = Review(moment_run)
    outdated_version = review.reject("a0.0").version
    review.confirm("a0.1")
    original_content = (moment_run / "verdicts.csv").read_bytes()
    replace_audit(moment_run, [Moment("a0.0", "z", "a cat", ((0, 1),)), *moment_labels[1:]])
    assert [item.verdict for item in review.items(0, 2)] == ["", "correct"]
    assert "1 of the verdicts" in review.get_warning_messages()[0]
    with pytest.raises(VerdictConflictError):
        review.confirm("a0.0", version=outdated_version)
    review.confirm("a0.0")
    assert (moment_run / "verdicts.1.csv").read_bytes() == original_content
    assert read_csv_by_qid(moment_run / "verdicts.csv")["a0.0"]["query"] == "a cat"


def test_verdict_file_merges_verdicts_added_after_retraining_began(moment_run, moment_labels):
    first_review = Review(moment_run)
    first_review.confirm("a0.0")
    second_review = Review(write_retrained_run(moment_run, moment_labels))
    first_review.reject("a0.0")
    first_review.confirm("a1.1", window=(9, 19))
    first_review.reject("a2.0")
    second_review.confirm("a2.0")
    assert second_review.count_verdicts() == {"correct": 1, "irrelevant": 1, "corrected": 1}
    labels_by_qid = apply_verdicts(second_review, moment_labels)
    assert {label.qid for label in moment_labels} - labels_by_qid.keys() == {"a0.0"}
    assert labels_by_qid["a1.1"].windows == ((9, 19),)
