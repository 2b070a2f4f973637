"""Tests the temporal order in which `extract_events` returns the events of a description."""

from collections import defaultdict

import pytest

from data_prep.questions.events import extract_events
from data_prep.questions.parser import parse_sentences, split_sentences
from tests.helpers.spacy_parser import needs_parser


@needs_parser
@pytest.mark.parametrize(
    ("description", "expected_steps"),
    [
        (
            "A man opens a box, then he takes a cup and fills it.",
            ["opens a box", "takes a cup", "fills the cup"],
        ),
        ("A man sits down after he closes the door.", ["closes the door", "sits down"]),
        ("A man sits down after closing the door.", ["is closing the door", "sits down"]),
        ("After he closes the door, a man sits down.", ["closes the door", "sits down"]),
        ("Before she eats a pear, a woman washes a plate.", ["washes a plate", "eats a pear"]),
        ("A woman washes a plate before she eats a pear.", ["washes a plate", "eats a pear"]),
        (
            "A boy reads a book while he eats a pear. He stands up.",
            ["eats a pear|reads a book", "stands up"],
        ),
        ("A girl is in a kitchen. She does not cook, and she opens a window.", ["opens a window"]),
    ],
)
def test_extract_events_numbers_steps_in_temporal_order(description, expected_steps):
    predicates_by_step = defaultdict(list)
    for text, step in extract_events(parse_sentences(split_sentences(description))):
        _, _, predicate = text.split(" ", 2)  # Each subject has two words.
        predicates_by_step[step].append(predicate)
    steps = ["|".join(sorted(predicates_by_step[step])) for step in range(len(predicates_by_step))]
    assert steps == expected_steps
