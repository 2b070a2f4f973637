"""Tests the table of descriptions, and the balance of the generated "yes" and "no" answers."""

from collections import Counter

import pytest

from core_jax.errors import UserError
from data_prep.questions.generate import (
    GeneratedPair,
    VideoDescription,
    generate_qa_pairs,
    read_descriptions,
    write_generated_pairs,
)
from tests.helpers.spacy_parser import needs_parser


@needs_parser
@pytest.mark.parametrize(
    "other_text",
    [
        "A woman is sitting on a sofa.",
        "A dog barks (while a man sits on the couch).",
        "Someone naps on the sofa.",
    ],
)
def test_generate_qa_pairs_adds_no_negative_that_might_be_true(other_text):
    pairs = generate_qa_pairs(
        [VideoDescription("a", "A person sits on a couch."), VideoDescription("b", other_text)]
    )
    assert "no" not in {pair.answer for pair in pairs}
    assert ("a", "Does someone sit on a couch?", "yes") in {pair[:3] for pair in pairs}


@needs_parser
def test_generate_qa_pairs_adds_negatives_when_all_videos_have_one_action():
    nouns = ["ball", "broom", "cup", "hat", "hammer", "pen"] * 4
    descriptions = [
        VideoDescription(str(index), f"A man holds a {noun}.") for index, noun in enumerate(nouns)
    ]
    negatives = [pair for pair in generate_qa_pairs(descriptions) if pair.answer == "no"]
    assert len(negatives) == len(descriptions)
    assert not any(nouns[int(pair.video)] in pair.question for pair in negatives)


@needs_parser
def test_generate_qa_pairs_balances_each_question_and_video_on_charades(shared):
    descriptions = read_descriptions(shared / "charades" / "descriptions_train.csv")[:300]
    pairs = generate_qa_pairs(descriptions)
    assert {pair.video for pair in pairs} == {description.video for description in descriptions}
    for field in ("question", "video"):
        yes_counts = Counter(getattr(pair, field) for pair in pairs if pair.answer == "yes")
        no_counts = Counter(getattr(pair, field) for pair in pairs if pair.answer == "no")
        assert yes_counts == no_counts
        assert yes_counts.total() > 2 * len(descriptions)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,A dog runs.,train\na,A dog sits.,val\n", "line 3: video a is in the split 'val'"),
        ("a,A dog runs.,train\nb,A dog sits.,\n", "line 3: no split"),
        (",A dog runs.,train\n", "line 2: a description with no video"),
        ("a,,train\n", "no descriptions"),
    ],
)
def test_read_descriptions_rejects_an_invalid_table(tmp_path, rows, message):
    path = tmp_path / "descriptions.csv"
    path.write_text("video,description,split\n" + rows)
    with pytest.raises(UserError, match=message):
        read_descriptions(path)


@pytest.mark.parametrize(
    ("split", "expected_header"),
    [
        ("", "video,question,answer,type,sentence"),
        ("train", "video,question,answer,type,sentence,split"),
    ],
)
def test_write_generated_pairs_keeps_its_stored_header(tmp_path, split, expected_header):
    path = tmp_path / "qa.csv"
    write_generated_pairs(path, [GeneratedPair("a", "Who?", "a man", "who", "A man runs.", split)])
    assert path.read_text("utf-8-sig").splitlines()[0] == expected_header
