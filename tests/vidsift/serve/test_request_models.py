"""Tests the conversion, limits and error messages of request fields."""

import pytest

from core_jax.errors import UserError
from vidsift.serve.request_models import NewLabelRequest, SearchRequest, SegmentRequest


def test_parse_fields_converts_query_strings_by_alias():
    request = SegmentRequest.parse_fields({"video": "007", "number": "3", "token": "unused"})
    assert (request.video, request.segment_index) == ("007", 3)


def test_parse_fields_treats_null_as_absent():
    assert SearchRequest.parse_fields({"model": "", "query": "a", "top": None}).max_count == 12


def test_parse_fields_replaces_a_lone_surrogate():
    request = NewLabelRequest.parse_fields({"video": "a\ud83d", "wrong": ["b\ud83d"]})
    assert (request.video, request.wrong_answers) == ("a?", ["b?"])


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"video": None}, "`video` is required"),
        ({"query": 3}, "`query` must be a valid string"),
        ({"query": "a" * 20_001}, "`query` must have at most 20000 characters"),
        ({"wrong": ["a"] * 27}, "`wrong` must have at most 26 items"),
        ({"window": [1]}, "`window[1]` is required"),
        ({"window": [-1, 2]}, "`window[0]` must be greater than or equal to 0"),
        ({"window": [0, 2e9]}, "`window[1]` must be less than or equal to 1000000000"),
        ({"window": [0, float("nan")]}, "`window[1]` must be a finite number"),
    ],
)
def test_parse_fields_names_the_invalid_field(fields, expected_message):
    with pytest.raises(UserError) as error:
        NewLabelRequest.parse_fields({"video": "a"} | fields)
    assert str(error.value).startswith(expected_message)
