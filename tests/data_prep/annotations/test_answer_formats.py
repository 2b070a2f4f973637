"""Tests for detecting whether answers are texts, letters or indices."""

import pytest

from core_jax.errors import UserError

# Each answer is both the text of one option and the index of another.
NUMERIC_OPTIONS_TEMPLATE = "video,question,{},a0,a1,a2\nv,how many,1,2,0,1\nv,and then,0,1,2,0"
# Nothing shows whether the options are numbered from 0 or from 1.
UNKNOWN_BASE_TABLE = "video,question,answer,options\nv,who,1,man|dog|owl"


def test_answers_that_may_be_texts_or_indices_are_refused(qa_reader):
    with pytest.raises(UserError, match="texts or their indices from 0"):
        qa_reader(NUMERIC_OPTIONS_TEMPLATE.format("answer"))


@pytest.mark.parametrize(
    ("column_name", "expected"), [("answer_text", ["1", "0"]), ("answer_index", ["0", "1"])]
)
def test_column_name_selects_texts_or_indices(qa_reader, column_name, expected):
    annotations = qa_reader(NUMERIC_OPTIONS_TEMPLATE.format(column_name))
    assert [label.answer for label in annotations.labels] == expected


def test_unknown_index_base_is_refused(qa_reader):
    with pytest.raises(UserError, match="answer_index_0=answer or --column answer_index_1=answer"):
        qa_reader(UNKNOWN_BASE_TABLE)


@pytest.mark.parametrize(
    ("role", "expected"), [("answer_index_0", "dog"), ("answer_index_1", "man")]
)
def test_column_option_selects_index_base(qa_reader, role, expected):
    [label] = qa_reader(UNKNOWN_BASE_TABLE, overrides={role: ["answer"]}).labels
    assert label.answer == expected


def test_answer_text_role_reads_letter_as_open_answer(qa_reader):
    text = "video,question,answer\nv,which letter is shown,B"
    [label] = qa_reader(text, overrides={"answer_text": ["answer"]}).labels
    assert label.answer == "B"


def test_typo_among_numeric_options_rejects_only_its_row(qa_reader):
    rows = ["a,q,4,3,2,1,1", "b,q,2,1,4,3,2", "c,q,3,1,2,4,4", "d,q,1,2,4,5,3"]
    annotations = qa_reader("\n".join(["video,question,a0,a1,a2,a3,answer", *rows]))
    assert [label.answer for label in annotations.labels] == ["1", "2", "4"]
    assert [row.video for row in annotations.rejected_rows] == ["d"]


def test_answers_are_indices_if_many_match_no_numeric_option(qa_reader):
    rows = [f"v,q,1,2,5,{index}" for index in (0, 1, 2) * 4]
    annotations = qa_reader("\n".join(["video,question,a0,a1,a2,answer", *rows]))
    assert [label.answer for label in annotations.labels] == ["1", "2", "5"] * 4


def test_counts_are_open_answers_despite_text_columns(qa_reader):
    [label] = qa_reader("video,question,answer,source,level\nv,How many dogs,2,web,easy").labels
    assert label.answer == "2"
