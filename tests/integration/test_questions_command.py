"""Tests the output of `vidsift questions`, and its protection of files that a user has edited."""

import pytest

from core_jax.io.records import read_records
from data_prep.questions import generate
from tests.helpers.spacy_parser import needs_parser
from vidsift.cli import main


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """A command line that writes one pair to `qa.csv`, with a mock in place of the parser."""
    pair = generate.GeneratedPair("a", "Does a dog run?", "yes", "yes/no", "A dog runs.", "")
    monkeypatch.setattr(generate, "generate_qa_pairs", lambda *_: [pair])
    input_path = tmp_path / "descriptions.csv"
    input_path.write_text("video,description\na,A dog runs.\n")
    return ["questions", str(input_path), "--out", str(tmp_path / "qa.csv")]


@needs_parser
def test_questions_takes_negatives_from_the_same_split(tmp_path):
    input_path = tmp_path / "descriptions.csv"
    output_path = tmp_path / "qa.csv"
    input_path.write_text(
        "video,description,split\n"
        "007,A man opens a door.,train\n"
        "b,A man rides a horse.,val\n"
        "c,A man eats a pear.,train\n"
        "d,,train\n"
        "e,A man paints a fence.,val\n"
    )
    assert main(["questions", str(input_path), "--out", str(output_path)]) == 0
    columns = dict.fromkeys(["video", "question", "answer", "sentence", "split"], ())
    rows = [record.fields for record in read_records(output_path, columns)]
    assert [tuple(row.values()) for row in rows if row["answer"] == "no"] == [
        ("007", "Does a man eat a pear?", "no", "A man eats a pear.", "train"),
        ("c", "Does a man open a door?", "no", "A man opens a door.", "train"),
        ("b", "Does a man paint a fence?", "no", "A man paints a fence.", "val"),
        ("e", "Does a man ride a horse?", "no", "A man rides a horse.", "val"),
    ]


def test_questions_refuses_to_replace_an_edited_output(tmp_path, arguments):
    assert main(arguments) == 0
    (tmp_path / "qa.csv").write_text("my corrections")
    assert main(arguments) == 1
    assert (tmp_path / "qa.csv").read_text() == "my corrections"


def test_questions_refuses_to_overwrite_its_input(tmp_path, arguments):
    assert main([*arguments[:3], str(tmp_path / "descriptions.csv"), "--overwrite"]) == 1


def test_questions_backs_up_only_edited_outputs_on_overwrite(tmp_path, arguments, caplog):
    output_path = tmp_path / "qa.csv"
    for _ in range(2):
        assert main([*arguments, "--overwrite"]) == 0
    generated_text = output_path.read_text()
    for edited_text in ("my corrections", "more corrections"):
        output_path.write_text(edited_text)
        assert main([*arguments, "--overwrite"]) == 0
    assert {path.name: path.read_text() for path in tmp_path.glob("qa*")} == {
        "qa.csv": generated_text,
        "qa.kept-1.csv": "my corrections",
        "qa.kept-2.csv": "more corrections",
    }
    assert "qa.kept-2.csv" in caplog.text
