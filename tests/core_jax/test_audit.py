"""Tests the stored forms of an audit."""

from core_jax.audit import is_audit_unedited, write_audit
from core_jax.io import files

ROW = {
    "qid": 7,
    "suspicion": 0.5,
    "action": "kept",
    "video": "a",
    "question": "which",
    "options": ["red", "", "green"],
    "answer": "red",
    "mismatched": False,
    "verdict": "",
    "corrected_question": "",
    "corrected_answer": "",
}
LEGACY_ROW = ROW | {"options": "A. red | C. green"}
EXPECTED_CSV = (
    "qid,suspicion,action,video,question,options,answer,"
    "verdict,corrected_question,corrected_answer\n"
    "7,0.5,kept,a,which,A. red | C. green,red,,,\n"
)


def test_write_audit_joins_options_only_in_csv(tmp_path):
    write_audit(tmp_path / "audit.csv", tmp_path / "audit.jsonl", [ROW])
    assert (tmp_path / "audit.csv").read_text() == EXPECTED_CSV
    assert files.read_jsonl(tmp_path / "audit.jsonl") == [ROW]


def test_is_audit_unedited_accepts_both_forms_of_options(tmp_path):
    csv_path = tmp_path / "audit.csv"
    jsonl_path = tmp_path / "audit.jsonl"
    for row in (ROW, LEGACY_ROW):
        files.write_jsonl(jsonl_path, [row])
        csv_path.write_text(EXPECTED_CSV)
        assert is_audit_unedited(csv_path, jsonl_path)
        csv_path.write_text(EXPECTED_CSV.replace("red,,,", "red,correct,,"))
        assert not is_audit_unedited(csv_path, jsonl_path)


def test_write_audit_keeps_edited_csv_of_equal_legacy_audit(tmp_path):
    edited_csv = EXPECTED_CSV + "a note\n"
    (tmp_path / "audit.csv").write_text(edited_csv)
    files.write_jsonl(tmp_path / "audit.jsonl", [LEGACY_ROW])
    write_audit(tmp_path / "audit.csv", tmp_path / "audit.jsonl", [ROW])
    assert (tmp_path / "audit.csv").read_text() == edited_csv
    assert not (tmp_path / "audit.1.csv").exists()


def test_write_audit_transfers_verdicts_by_qid_and_text(tmp_path):
    (tmp_path / "audit.csv").write_text("question,qid,verdict\nwhich,7,correct\nwhat,8,correct\n")
    write_audit(tmp_path / "audit.csv", tmp_path / "audit.jsonl", [ROW, ROW | {"qid": 8}])
    _, first_row, second_row = (tmp_path / "audit.csv").read_text().splitlines()
    assert first_row.endswith("red,correct,,")
    assert second_row.endswith("red,,,")
