"""The prompts and JSON schemas that are sent to the multimodal model.

Vid-Morp's section 3.2 gives no prompt, so these are vidsift's own. They are part of the response
cache key: any change to their text makes users pay again for every cached response.
"""

from collections.abc import Sequence
from typing import Any, Literal

from core_jax.io.option_parsing import OPTION_LETTERS, add_letter_prefixes

LabelTypeName = Literal["moments", "descriptions"]

# A sentence of 3 to 30 words. Without it, a small model writes "1" or never ends the sentence.
_SENTENCE_PATTERN = "[A-Z][A-Za-z]*( [A-Za-z0-9,'-]+){2,29}[.]"

_GRID_DESCRIPTION = (
    "This picture shows {frame_count} frames of one video in order, left to right and top to "
    "bottom, numbered 1 to {frame_count}."
)
DEFAULT_INSTRUCTIONS: dict[LabelTypeName, str] = {
    "moments": (
        "List the distinct events in the video. Describe each in one short sentence that says who "
        "or what does what, and give the first and last frame in which it is seen. Report only "
        "what is visible, and keep frames and their numbers out of the sentences."
    ),
    "descriptions": (
        "Describe the video in three to five short sentences that say who or what does what, and "
        "where. Report only what is visible, and do not mention the frames or their numbers."
    ),
}
_LABEL_FORMATS: dict[LabelTypeName, str] = {
    "moments": (
        'Reply in JSON, with a list "events" of objects that have a "sentence", a "first_frame" '
        'and a "last_frame".'
    ),
    "descriptions": 'Reply in JSON, with the text under "description".',
}
_MULTIPLE_CHOICE_INSTRUCTIONS = "Choose the best option, and answer with its letter alone."
_OPEN_ENDED_INSTRUCTIONS = "Answer in as few words as you can, and in one if one will do."
_ANSWER_FORMAT = (
    'Reply in JSON, with the "answer", and the "first_frame" and "last_frame" of the moment '
    "that shows it."
)


def build_label_prompt(
    label_type: LabelTypeName, frame_count: int, instructions: str | None = None
) -> str:
    """Returns the prompt for labeling a video.

    Args:
        label_type: Whether to ask for moments or for a description.
        frame_count: The number of frames in the grid.
        instructions: Replaces `DEFAULT_INSTRUCTIONS`. The sentences that describe the grid and the
            response format are always included.
    """
    grid_description = _GRID_DESCRIPTION.format(frame_count=frame_count)
    instructions = instructions or DEFAULT_INSTRUCTIONS[label_type]
    return f"{grid_description} {instructions} {_LABEL_FORMATS[label_type]}"


def build_label_schema(
    label_type: LabelTypeName, frame_count: int, max_events: int
) -> dict[str, Any]:
    """Returns the JSON schema that restricts a response to whole sentences and valid frames.

    Args:
        label_type: Whether the response is a list of events, or a description of 1 to 5 sentences.
        frame_count: The number of frames in the grid.
        max_events: The maximum length of the list of events.
    """
    if label_type == "descriptions":
        description_pattern = f"{_SENTENCE_PATTERN}( {_SENTENCE_PATTERN}){{0,4}}"
        return _build_object_schema(description=_build_string_schema(description_pattern))
    frame_schema = _build_frame_schema(frame_count)
    event_schema = _build_object_schema(
        sentence=_build_string_schema(_SENTENCE_PATTERN),
        first_frame=frame_schema,
        last_frame=frame_schema,
    )
    return _build_object_schema(
        events={"type": "array", "items": event_schema, "maxItems": max_events}
    )


def build_question_prompt(
    question: str, options: Sequence[str], frame_count: int, instructions: str | None = None
) -> str:
    """Returns the prompt for answering one question about a video.

    Args:
        question: The text of the question.
        options: The answer options, which are listed with letters. Empty for an open question.
        frame_count: The number of frames in the grid.
        instructions: Replaces the default sentence on how to answer.
    """
    default_instructions = _MULTIPLE_CHOICE_INSTRUCTIONS if options else _OPEN_ENDED_INSTRUCTIONS
    lines = [
        _GRID_DESCRIPTION.format(frame_count=frame_count),
        f"Question: {question}",
        *add_letter_prefixes(options),
        f"{instructions or default_instructions} {_ANSWER_FORMAT}",
    ]
    return "\n".join(lines)


def build_answer_schema(options: Sequence[str], frame_count: int) -> dict[str, Any]:
    """Returns the JSON schema of an answer and the range of frames that supports it.

    Args:
        options: The answer options, or empty to allow any text. An option is identified by its
            letter, or by its text if it comes after the last letter.
        frame_count: The number of frames in the grid.
    """
    answer_schema: dict[str, Any] = {"type": "string"}
    if options:
        answer_schema["enum"] = [*OPTION_LETTERS[: len(options)], *options[len(OPTION_LETTERS) :]]
    frame_schema = _build_frame_schema(frame_count)
    return _build_object_schema(
        answer=answer_schema, first_frame=frame_schema, last_frame=frame_schema
    )


def _build_frame_schema(frame_count: int) -> dict[str, Any]:
    return {"type": "integer", "minimum": 1, "maximum": frame_count}


def _build_string_schema(pattern: str) -> dict[str, str]:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _build_object_schema(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
