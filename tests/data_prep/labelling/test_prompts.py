"""Tests of the JSON schemas that constrain a model's response."""

import json
import re

from data_prep.labelling import prompts
from data_prep.labelling.responses import ChatResponse, parse_answer


def test_label_schema_accepts_sentences_but_not_a_number():
    schema = prompts.build_label_schema("descriptions", 4, 8)
    pattern = schema["properties"]["description"]["pattern"]
    assert re.match(pattern, "A man's dog runs. It jumps over 2 fences.")
    assert not re.match(pattern, "1")


def test_answer_schema_identifies_options_after_z_by_their_text():
    options = [f"thing {index}" for index in range(28)]
    allowed_answers = prompts.build_answer_schema(options, 4)["properties"]["answer"]["enum"]
    responses = [
        ChatResponse(json.dumps({"answer": answer}), "", "stop", 99) for answer in allowed_answers
    ]
    assert [parse_answer(response, options, 4)[0] for response in responses] == options
