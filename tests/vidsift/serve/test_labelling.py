"""Tests that the annotation readers read new labels as they were entered."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from core_jax.errors import UserError
from data_prep.label_readers import MOMENT_READER, QA_READER
from tests.helpers.serving import HTML_INJECTION_TEXT, read_csv_by_qid
from vidsift.serve.labelling import Labels


def read_pairs(label_file):
    return QA_READER.read_annotations(label_file.path).labels


def test_add_moment_round_trips_through_the_reader(tmp_path):
    labels = Labels(tmp_path / "new")
    query = f"=SUM({HTML_INJECTION_TEXT})"
    qid = labels.add_moment("007", query, (1.234, 99), duration=20)
    annotations = MOMENT_READER.read_annotations(labels.moment_file.path)
    [moment] = annotations.labels
    assert (moment.qid, moment.video, moment.text) == (qid, "007", query)
    assert moment.windows == ((1.23, 20),)
    assert annotations.durations == {"007": 20}
    assert "'=SUM" in labels.moment_file.path.read_text()  # A spreadsheet will not evaluate it.


def test_add_question_round_trips_through_the_reader(tmp_path):
    labels = Labels(tmp_path)
    labels.add_question("day 1/a", "Who?", "2")
    labels.add_question("b", "What?", "a cup", evidence=(2, 3))
    labels.add_question("b", "How many?", "2", wrong_answers=["1", 'a "few", é'], evidence=(0, 1))
    pairs = [(pair.video, pair.answer, pair.evidence) for pair in read_pairs(labels.question_file)]
    assert pairs == [("day 1/a", "2", ()), ("b", "a cup", ((2, 3),))]
    [pair] = read_pairs(labels.multiple_choice_file)
    assert (pair.answer, pair.options) == ("2", ("1", "2", 'a "few", é'))


def test_add_question_does_not_treat_letters_as_option_prefixes(tmp_path):
    labels = Labels(tmp_path)
    labels.add_question("a", "Who speaks?", "B. Smith", wrong_answers=["A. Jones"])
    labels.add_question("a", "Which letter?", "B", evidence=(1, 2), duration=20)
    [pair] = read_pairs(labels.multiple_choice_file)
    assert (pair.answer, pair.options) == ("B. Smith", ("A. Jones", "B. Smith"))
    [pair] = read_pairs(labels.question_file)
    assert (pair.answer, pair.evidence, pair.clip) == ("B", ((1, 2),), None)


def test_add_moment_rejects_a_duplicate(tmp_path):
    Labels(tmp_path).add_moment("a", "a dog", (1, 2))
    with pytest.raises(UserError, match="has this label already"):
        Labels(tmp_path).add_moment("a", " a  dog", (1, 2))


def test_add_question_rejects_the_answer_as_a_wrong_answer(tmp_path):
    with pytest.raises(UserError, match="both the answer and a wrong answer"):
        Labels(tmp_path).add_question("a", "What?", "a dog", wrong_answers=["A dog"])


def test_remove_label_deletes_the_row(tmp_path):
    labels = Labels(tmp_path)
    labels.moment_file.remove_label(labels.add_moment("a", "a dog", (1, 2)))
    assert labels.moment_file.read_rows() == []


def test_add_moment_loses_no_label_with_concurrent_writers(tmp_path):
    writers = [Labels(tmp_path), Labels(tmp_path)]

    def add_moment(index):
        writers[index % 2].add_moment("a", "a dog", (index, 99))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_moment, range(12)))
    assert len(read_csv_by_qid(tmp_path / "new_moments.csv")) == 12


def test_add_moment_keeps_rows_saved_by_a_spreadsheet(tmp_path):
    labels = Labels(tmp_path)
    path = labels.moment_file.path
    path.write_text("qid;video;query;start;end;duration;by\n;a;a cat;0,5;2;;me\n")
    labels.add_moment("a", "a dog", (1.5, 2))
    moments = MOMENT_READER.read_annotations(path).labels
    assert [moment.windows[0][0] for moment in moments] == [0.5, 1.5]
    assert [moment.fields.get("by") for moment in moments] == ["me", None]


def test_add_question_does_not_overwrite_an_unrelated_file(tmp_path):
    labels = Labels(tmp_path)
    labels.question_file.path.write_text("my notes\n")
    with pytest.raises(UserError, match=r"new_questions\.csv: no header"):
        labels.add_question("a", "Who?", "he")
    assert labels.question_file.path.read_text() == "my notes\n"
