"""Tests of parsing events and answers from a model's response."""

import json

import pytest

from data_prep.labelling.responses import ChatResponse, LabelingError, parse_answer, parse_events


def make_response(text):
    return ChatResponse(text, refusal="", finish_reason="stop", max_tokens=99)


def test_parse_events_merges_adjacent_ranges():
    events = [
        {"sentence": "It rains.", "first_frame": 3, "last_frame": 4},
        {"sentence": "It rains.", "first_frame": 1, "last_frame": 2},
    ]
    response = make_response(json.dumps({"events": events}))
    assert parse_events(response, 4) == ({"It rains.": [(1, 4)]}, [])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('```json\n{"answer": "(b)", "first_frame": "1", "last_frame": 4}```', "xy", ("y", (1, 4))),
        ('{"answer": "A", "first_frame": 3, "last_frame": 9}', "ba", ("b", None)),
        ("**B. y**", "xy", ("y", None)),
        ('{"answer": 2}', "", ("2", None)),
        ('{"answer": false}', "", ("no", None)),
        ("A dog.", "", ("A dog.", None)),
    ],
)
def test_parse_answer_accepts_common_formats(text, options, expected):
    assert parse_answer(make_response(text), list(options), 4) == expected


@pytest.mark.parametrize(
    ("text", "options", "category"),
    [
        ("C", "xy", "none of the options"),
        ('{"answer": null}', "", "malformed reply"),
        ("It is " + "very " * 10 + "long", "", "malformed reply"),
    ],
)
def test_parse_answer_rejects_invalid_answers(text, options, category):
    with pytest.raises(LabelingError, match=category):
        parse_answer(make_response(text), list(options), 4)
