"""Tests reading an audit as typed rows."""

import json

import numpy as np
import pytest

from core_jax.audit import Audit, build_audit_rows, write_audit
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.schema import Moment, Pair
from vidsift.runs.audit_reader import AuditReader, AuditRow, read_audit_summary
from vidsift.runs.directory import RunDirectory

ESCAPED_QID = 'a", "b\\é'


@pytest.fixture
def run(tmp_path):
    """A run with three moment labels, of which one was reviewed, and a removed fourth."""
    run = RunDirectory(tmp_path)
    labels = [Moment(qid, "a", "sits", ((1, 2),)) for qid in (0, ESCAPED_QID, 2)]
    audit = Audit(np.array([0.1, 0.9, 0.5]), ["kept", "dropped", "kept"])
    columns = [{"start": 1.0, "end": 2.0, "new_start": 1.5, "new_end": 2.5}] * 3
    verdicts = {"2": {"verdict": "correct"}, "3": {"verdict": "irrelevant"}}
    rows = build_audit_rows(audit, labels, columns, np.ones(3, bool), verdicts)
    write_audit(run.audit_csv_path, run.audit_jsonl_path, rows)
    return run


def test_audit_reader_returns_typed_rows(run):
    assert AuditReader(run)[1] == AuditRow(
        qid="0",
        action="kept",
        video="a",
        text="sits",
        noise_score=0.1,
        window=(1.0, 2.0),
        new_window=(1.5, 2.5),
        source_location=f"{run.audit_jsonl_path}, line 2",
    )


def test_audit_reader_decodes_escaped_qids(run):
    assert AuditReader(run).qids == [ESCAPED_QID, "0", "2", "3"]


def test_audit_reader_accepts_reformatted_json(run):
    rows = files.read_jsonl(run.audit_jsonl_path)
    lines = [json.dumps(row, sort_keys=True, separators=(",", ":")) for row in rows]
    expected_rows = list(AuditReader(run))
    run.audit_jsonl_path.write_text("\r\n".join(lines))
    assert list(AuditReader(run)) == expected_rows


def test_audit_reader_yields_reviewed_rows(run):
    rows = AuditReader(run).iterate_reviewed_rows()
    assert {row.qid: row.reviewer_cells for row in rows} == {
        "2": {"verdict": "correct"},
        "3": {"verdict": "irrelevant"},
    }


def test_audit_reader_rejects_truncated_file(run):
    run.audit_jsonl_path.write_bytes(run.audit_jsonl_path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"audit\.jsonl is damaged"):
        AuditReader(run)


def test_audit_reader_names_damaged_line(run):
    run.audit_jsonl_path.write_text(run.audit_jsonl_path.read_text().replace("0.1,", "0.1"))
    with pytest.raises(UserError, match="line 2 is damaged"):
        AuditReader(run)[1]


@pytest.mark.parametrize(
    ("stored_options", "expected_options"),
    [
        (["red", "", "x | C. y"], ("red", "", "x | C. y")),
        ("A. red | C. green", ("red", "", "green")),
        ("A. this | that | B. neither", ("this | that", "neither")),
    ],
)
def test_audit_reader_reads_both_forms_of_options(tmp_path, stored_options, expected_options):
    run = RunDirectory(tmp_path)
    row = {"qid": 0, "question": "which", "options": stored_options, "answer": "red"}
    files.write_jsonl(run.audit_jsonl_path, [row])
    assert AuditReader(run)[0].options == expected_options


def test_audit_row_takes_columns_from_label():
    label = Pair(3, "a", "which", "red", options=("red", "green"), clip=(1.0, 4.0))
    assert AuditRow("3").with_label(label) == AuditRow(
        "3", answer="red", options=("red", "green"), clip=(1.0, 4.0)
    )


def test_audit_summary_excludes_removed_labels(run):
    run.noise_key_path.write_text('qid,mismatched\n0,0\n2,\n"a"", ""b\\é",true\n')
    summary = read_audit_summary(run)
    assert summary.compute_action_fraction("dropped") == 1 / 3
    assert summary.auroc == 1
