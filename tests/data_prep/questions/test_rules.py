"""Tests the questions that the simplification, transformation and ranking rules give together."""

import pytest

from data_prep.questions.parser import parse_sentences, split_sentences
from data_prep.questions.rank import select_best_questions
from data_prep.questions.simplify import extract_clauses
from tests.helpers.spacy_parser import needs_parser

pytestmark = needs_parser


def generate_questions(description):
    """Returns the set of (question, answer) for `description`."""
    return {
        (question.text, question.answer)
        for clauses in extract_clauses(parse_sentences(split_sentences(description)))
        for question, _ in select_best_questions(clauses)
    }


@pytest.mark.parametrize(
    ("description", "question", "answer"),
    [
        ("Tom and Ann danced in the kitchen.", "Who danced in the kitchen?", "Tom and Ann"),
        ("Tom and Ann danced in the kitchen.", "Where did Tom and Ann dance?", "in the kitchen"),
        ("The kids have built a snowman.", "What have the kids built?", "a snowman"),
        ("The kids have built a snowman.", "Who has built a snowman?", "the kids"),
        ("Two men are playing guitars.", "How many men are playing guitars?", "two"),
        ("The chef washed Anna's plates.", "Whose plates did the chef wash?", "Anna"),
        ("Maria rescued a kitten on Monday.", "When did Maria rescue a kitten?", "on Monday"),
        ("Maria, a nurse, rescued a kitten.", "Is Maria a nurse?", "yes"),
        ("John was bitten by a shark.", "What was John bitten by?", "a shark"),
        ("A boy who was wearing a hat fell.", "What was the boy wearing?", "a hat"),
        ("A girl (aged six) kicks a ball.", "Does a girl kick a ball?", "yes"),
        ("A man walks into a room carrying a box.", "What is the man carrying?", "a box"),
        ("A man opens and closes a door.", "Does a man open a door?", "yes"),
        ("A woman starts to wash the dishes.", "Does a woman wash the dishes?", "yes"),
        ("A cat is sleeping. It licks its paw.", "What licks its paw?", "the cat"),
        ("A person takes a towel and folds it.", "What does the person fold?", "the towel"),
        ("person eating a sandwich", "Is someone eating a sandwich?", "yes"),
        ("person turn off the light.", "Does someone turn off the light?", "yes"),
        ("A red square moves left.", "What moves?", "a red square"),
    ],
)
def test_rules_generate_the_expected_question(description, question, answer):
    assert (question, answer) in generate_questions(description)


@pytest.mark.parametrize(
    "description",
    [
        "The man does not sit down and read a book.",
        "No person opens the window.",
        "He might eat a cake.",
        "If the girl kicks the ball, the window breaks.",
        "He said that he stole the bike.",
        "A man sits or stands near a tree.",
        "A woman pretends to drink coffee and eat a cookie.",
        "Does the dog catch the ball?",
        "Subscribe to our channel! https://example.com #fun",
        "... ( ) 123",
        "word " * 500,
    ],
)
def test_rules_skip_what_is_not_asserted(description):
    assert generate_questions(description) == set()


def test_rules_keep_conjoined_nouns_in_one_answer():
    answers = {answer for _, answer in generate_questions("A person holds a cup and a plate.")}
    assert answers == {"yes", "a cup and a plate"}
