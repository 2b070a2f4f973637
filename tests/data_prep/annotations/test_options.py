"""Tests for detecting and reading the options of multiple-choice questions."""

import pytest

from core_jax.schema import Pair

EXPECTED_QUESTIONS = [
    Pair(0, "v", "who", "a dog", options=("a man", "a dog", "an owl")),
    Pair(1, "w", "where", "home", options=("home", "work")),
]
LINES_BY_FILENAME = {
    "next.csv": [
        "video,question,answer,a0,a1,a2",
        "v,who,1,a man,a dog,an owl",
        "w,where,0,home,work,",
    ],
    "tgif.tsv": [
        "gif_name\tquestion\ta1\ta2\ta3\tanswer",
        "v\twho\ta man\ta dog\tan owl\t1",
        "w\twhere\thome\twork\t\t0",
    ],
    "from_one.csv": [
        "video,question,Option 3,Option 1,Option 2,answer",
        "v,who,an owl,a man,a dog,2",
        "w,where,,home,work,1.0",
        "x,why,c,a,b,3",
    ],
    "letters.csv": [
        "video;question;answer;A;B;C",
        "v;who;(b);a man;a dog;an owl",
        "w;where;A.;home;work",
    ],
    "texts.csv": [
        "video,question,answer,option_a,option_b,option_c",
        "v,who,A Dog.,a man,a dog,an owl",
        "w,where,home,home,work,",
    ],
    "mixed.csv": [
        "video,question,answer,options",
        "v,who,B,a man | a dog | an owl",
        "w,where,home,\"['home', 'work']\"",
    ],
    "lists.jsonl": [
        '{"video": "v", "question": "who", "answer": "B. a dog", '
        '"choices": ["A. a man", "B. a dog", "C. an owl"]}',
        '{"video": "w", "question": "where", "answer": "A", "options": {"B": "work", "A": "home"}}',
    ],
    "tvqa.jsonl": [
        '{"vid": "v", "question": "who", "a0": "a man", "a1": "a dog", "a2": "an owl", '
        '"answer_idx": 1}',
        '{"vid": "w", "question": "where", "a0": "home", "a1": "work", "answer_idx": 0}',
    ],
}


@pytest.mark.parametrize("filename", LINES_BY_FILENAME)
def test_options_are_same_for_every_layout(qa_reader, filename):
    annotations = qa_reader("\n".join(LINES_BY_FILENAME[filename]), filename)
    assert annotations.labels[:2] == EXPECTED_QUESTIONS
    assert not annotations.rejected_rows
    assert not any(label.fields for label in annotations.labels)


def test_options_may_be_selected_column_by_column(qa_reader):
    text = "video,question,first,second,answer\nv,who,man,dog,B"
    [label] = qa_reader(text, overrides={"option": ["first", "second"]}).labels
    assert (label.options, label.answer) == (("man", "dog"), "dog")


def test_options_exclude_numbered_correct_answers(qa_reader):
    [label] = qa_reader("video,question,answer,answer1,answer2\nv,who,man,boy,guy").labels
    assert (label.answer, label.options) == ("man", ())


@pytest.mark.parametrize(
    "options",
    [
        ["red", "", "green", "blue"],
        ["A. red", "C. green", "D. blue"],
        {"D": "blue", "A": "red", "C": "green"},
    ],
)
def test_empty_option_keeps_its_letter(qa_reader, options):
    row = {"video": "v", "question": "q", "options": options, "answer": "C"}
    [label] = qa_reader([row], "a.jsonl").labels
    assert (label.options, label.answer) == (("red", "", "green", "blue"), "green")


def test_initials_are_not_stripped_as_letter_prefixes(qa_reader):
    header = "qid,video,question,options,answer_text,start,end,duration\n"
    [label] = qa_reader(header + 'q1,v,who,"[""A. Jones"", ""B. Smith""]",B. Smith,,,9').labels
    assert (label.options, label.answer) == (("A. Jones", "B. Smith"), "B. Smith")
