"""Tests of the checksum markers that protect edited outputs."""

import hashlib

from data_prep.jobs.output_guard import replace_output


def test_replace_output_accepts_released_marker_name(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("old")
    (tmp_path / f"{hashlib.sha256(b'old').hexdigest()}.receipt").touch()
    with replace_output(path, tmp_path) as temporary_path:
        temporary_path.write_text("new")
    assert path.read_text() == "new"


def test_replace_output_backs_up_each_edit(tmp_path):
    path = tmp_path / "labels.csv"
    for edit in ("first edit", "second edit"):
        path.write_text(edit)
        with replace_output(path, tmp_path / "markers", back_up_edits=True) as temporary_path:
            temporary_path.write_text("generated")
    assert {file.name: file.read_text() for file in tmp_path.glob("*.csv")} == {
        "labels.csv": "generated",
        "labels.kept-1.csv": "first edit",
        "labels.kept-2.csv": "second edit",
    }
