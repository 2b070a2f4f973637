"""Tests the detection of audit cells that were edited outside the reviewer's columns."""

import pytest

from core_jax.audit import write_audit
from core_jax.errors import UserError
from core_jax.io.tables import write_table
from core_jax.label_noise.audit_edits import require_no_overwritten_cells
from core_jax.schema import Moment, Pair

MOMENT_ROW = {
    "qid": 0,
    "suspicion": 1,
    "action": "moved",
    "video": "a",
    "query": "sits",
    "start": 1.23,
    "end": 5.0,
    "new_start": 2.0,
    "new_end": 6.0,
    **dict.fromkeys(("verdict", *Moment.CORRECTION_COLUMNS), ""),
}


def find_edited_column(path, labels=()):
    """Returns the column that the error names, or None if there is no error."""
    try:
        require_no_overwritten_cells(path, labels)
    except UserError as error:
        return str(error).split("`")[1]
    return None


def write_row(path, row):
    write_table(path, list(row), [list(row.values())])


@pytest.mark.parametrize(
    ("cells", "expected_column"),
    [
        ({"start": 3, "verdict": "correct"}, "start"),
        ({"end": "0:04"}, "end"),
        ({"new_end": 7, "verdict": "correct"}, "new_end"),
        ({"query": "stands"}, "query"),
        ({"start": 3, "corrected_end": 9}, "start"),
        ({"start": 3, "corrected_start": 3}, None),
        ({"start": 3, "verdict": "irrelevant"}, None),
        ({"start": "23.01.2027", "end": 5, "new_end": "", "query": "Sits"}, None),
    ],
)
def test_edit_check_compares_with_jsonl(tmp_path, cells, expected_column):
    write_audit(tmp_path / "audit.csv", tmp_path / "audit.jsonl", [MOMENT_ROW])
    write_row(tmp_path / "audit.csv", MOMENT_ROW | cells)
    assert find_edited_column(tmp_path / "audit.csv") == expected_column


@pytest.mark.parametrize(
    ("answer", "cells", "expected_column"),
    [
        ("man", {"answer": "woman"}, "answer"),
        ("2", {"answer": "3"}, "answer"),
        ("007", {"answer": "7"}, None),
        ("1/2", {"answer": "2-Jan"}, None),
        ("true", {"answer": "TRUE"}, None),
        ("man", {"answer": "cup", "question": "what"}, None),  # The row of another label.
    ],
)
def test_edit_check_compares_with_labels(tmp_path, answer, cells, expected_column):
    path = tmp_path / "copy.csv"
    write_row(path, {"qid": 0, "question": "who", "verdict": ""} | cells)
    assert find_edited_column(path, [Pair(0, "a", "who", answer)]) == expected_column


@pytest.mark.parametrize(("start", "expected_verdict"), [(1.23, "correct"), (3, "")])
def test_write_audit_transfers_no_verdict_from_edited_row(tmp_path, start, expected_verdict):
    path = tmp_path / "audit.csv"
    write_row(path, MOMENT_ROW | {"qid": 0.0, "start": start, "verdict": "correct"})
    write_audit(path, tmp_path / "audit.jsonl", [MOMENT_ROW | {"suspicion": 2}])
    _, row = path.read_text().splitlines()
    assert row == f"0,2,moved,a,sits,1.23,5.0,2.0,6.0,{expected_verdict},,,"
