"""Parses a description, a list of events or an answer from a model's response."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from core_jax.io.option_parsing import find_option_by_letter, find_option_by_text

# An open-ended answer without JSON that has more words than this is rejected as prose.
MAX_PLAIN_TEXT_ANSWER_WORDS = 10
# Error categories that several checks report. Commands print them, and the manual lists them.
MALFORMED_CATEGORY = "malformed reply"
REFUSED_CATEGORY = "refused"

_REFUSAL_PATTERN = re.compile(
    r"\W*(sorry\b|i(['’]m| am) (sorry|unable)|i (can['’]?t|cannot))", re.IGNORECASE
)
# Reasoning delimiters, which a server with no reasoning parser leaves in the text: those of
# DeepSeek and Qwen, of Gemini (`thought`), of Magistral and of Kimi.
_REASONING_START_PATTERN = re.compile(r"<(?:think|thinking|thought)>|\[THINK]|◁think▷")
_REASONING_END_PATTERN = re.compile(r"</(?:think|thinking|thought)>|\[/THINK]|◁/think▷")

FrameRange = tuple[int, int]  # The first and last frame numbers, inclusive and counted from 1.


@dataclass(frozen=True)
class ChatResponse:
    """A chat completion. Each alias is the field's key in the response cache.

    Attributes:
        text: The content of the model's message.
        refusal: The model's reason for refusing the request, or "".
        finish_reason: The API's finish reason, such as "stop", "length" or "content_filter".
        max_tokens: The token limit of the request.
    """

    text: Annotated[str, Field(alias="text")]
    refusal: Annotated[str, Field(alias="refusal")]
    finish_reason: Annotated[str, Field(alias="finish_reason")]
    max_tokens: Annotated[int, Field(alias="max_tokens")]


class LabelingError(Exception):
    """The reason why one video, event or question got no label. It does not end the run.

    Args:
        category: A short name, such as "refused", by which commands count errors.
        detail: The offending value. The message includes up to 400 characters of it.
    """

    def __init__(self, category: str, detail: object = "") -> None:
        super().__init__(f"{category}: {detail!r:.400}" if detail else category)
        self.category = category


def parse_description(response: ChatResponse) -> str:
    """Returns the video description in `response`, on one line.

    Raises:
        LabelingError: If the response is a refusal, or is truncated or malformed.
    """
    text = _extract_final_text(response)
    description = _parse_sentence(_parse_json_object(text, "description")["description"])
    if not description:
        raise LabelingError(MALFORMED_CATEGORY, text)
    if _is_refusal(description):
        raise LabelingError(REFUSED_CATEGORY, description)
    return description


def parse_events(
    response: ChatResponse, frame_count: int
) -> tuple[dict[str, list[FrameRange]], list[LabelingError]]:
    """Parses the events in a response, skipping the invalid ones.

    Args:
        response: The response to a prompt for moments.
        frame_count: The number of frames in the grid.

    Returns:
        The frame ranges of each sentence, sorted, with overlapping and adjacent ranges merged; and
        an error for each event that was skipped.

    Raises:
        LabelingError: If the response is a refusal, is truncated or malformed, or lists no events.
    """
    text = _extract_final_text(response)
    events = _parse_json_object(text, "events")["events"]
    if not isinstance(events, list):
        raise LabelingError(MALFORMED_CATEGORY, text)
    if not events:
        raise LabelingError("no events")
    ranges_by_sentence: dict[str, list[FrameRange]] = {}
    errors = []
    for event in events:
        try:
            sentence, frame_range = _parse_event(event, frame_count)
        except LabelingError as error:
            errors.append(error)
        else:
            ranges_by_sentence.setdefault(sentence, []).append(frame_range)
    merged_ranges = {
        sentence: _merge_ranges(frame_ranges)
        for sentence, frame_ranges in ranges_by_sentence.items()
    }
    return merged_ranges, errors


def parse_answer(
    response: ChatResponse, options: Sequence[str], frame_count: int
) -> tuple[str, FrameRange | None]:
    """Parses the answer to a question, from JSON or from plain text.

    Args:
        response: The response to a question prompt.
        options: The answer options in the order of the prompt, or empty for an open question.
        frame_count: The number of frames in the grid.

    Returns:
        The answer, which is one of `options` if there are any; and the range of frames that
        supports it, or None if the range is missing or invalid.

    Raises:
        LabelingError: If the response is a refusal, is truncated or malformed, or matches no
            option.
    """
    text = _extract_final_text(response)
    is_json = "{" in text
    fields = _parse_json_object(text, "answer") if is_json else {"answer": text}
    answer = _format_answer(fields["answer"])
    is_prose = not is_json and len(answer.split()) > MAX_PLAIN_TEXT_ANSWER_WORDS
    if options:
        answer = _match_option(answer, options)
    elif _is_refusal(answer):
        raise LabelingError(REFUSED_CATEGORY, answer)
    elif not answer or is_prose:
        raise LabelingError(MALFORMED_CATEGORY, text)
    first_frame = _parse_frame_number(fields.get("first_frame")) or 0
    last_frame = _parse_frame_number(fields.get("last_frame")) or 0
    if 1 <= first_frame <= last_frame <= frame_count:
        return answer, (first_frame, last_frame)
    return answer, None


def _extract_final_text(response: ChatResponse) -> str:
    """Returns the text after any reasoning. Raises `LabelingError` if refused or incomplete."""
    if response.refusal:
        raise LabelingError(REFUSED_CATEGORY, response.refusal)
    if response.finish_reason.startswith("content_filter"):  # Gemini appends the category.
        raise LabelingError(REFUSED_CATEGORY, response.finish_reason)
    if response.finish_reason == "length":
        raise LabelingError("cut off", f"at {response.max_tokens} tokens; raise --max-tokens")
    # A chat template may put the opening tag in the prompt, so only the closing tag is required.
    final_text = _REASONING_END_PATTERN.split(response.text)[-1]
    if _REASONING_START_PATTERN.search(final_text):
        raise LabelingError(MALFORMED_CATEGORY, f"it ends inside its reasoning: {final_text}")
    return final_text


def _parse_json_object(text: str, required_key: str) -> dict[str, Any]:
    """Returns the first JSON object in `text`, which must contain `required_key`."""
    try:
        # Without a schema, models put prose or a code fence around the JSON.
        fields, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except ValueError, RecursionError:
        fields = {}
    if required_key not in fields:
        raise LabelingError(REFUSED_CATEGORY if _is_refusal(text) else MALFORMED_CATEGORY, text)
    return fields


def _parse_event(event: Any, frame_count: int) -> tuple[str, FrameRange]:
    """Returns the sentence and frame range of `event`, or raises `LabelingError`."""
    fields = event if isinstance(event, dict) else {}
    sentence = _parse_sentence(fields.get("sentence"))
    first_frame = _parse_frame_number(fields.get("first_frame"))
    last_frame = _parse_frame_number(fields.get("last_frame"))
    if not sentence or first_frame is None or last_frame is None:
        raise LabelingError("malformed event", event)
    if _is_refusal(sentence):
        raise LabelingError(REFUSED_CATEGORY, sentence)
    if not 1 <= first_frame <= last_frame <= frame_count:
        detail = f"{first_frame} to {last_frame} of {frame_count}: {sentence}"
        raise LabelingError("impossible range", detail)
    return sentence, (first_frame, last_frame)


def _format_answer(raw_answer: Any) -> str:
    """Returns a JSON scalar as text, with "yes" or "no" for a boolean, or "" for other values."""
    if isinstance(raw_answer, bool):
        return "yes" if raw_answer else "no"
    if isinstance(raw_answer, str | int | float):
        return _normalize_text(str(raw_answer))
    return ""


def _match_option(answer: str, options: Sequence[str]) -> str:
    """Returns the option that `answer` identifies by its letter, or else by its text."""
    for find_option in (find_option_by_letter, find_option_by_text):
        index = find_option(answer.strip("*"), options)  # Asterisks are Markdown emphasis.
        if index is not None:
            return options[index]
    raise LabelingError(REFUSED_CATEGORY if _is_refusal(answer) else "none of the options", answer)


def _is_refusal(text: str) -> bool:
    return _REFUSAL_PATTERN.match(text) is not None


def _parse_sentence(value: Any) -> str:
    """Returns `value` on one line, or "" unless it is a string that contains a letter."""
    if not isinstance(value, str) or not any(map(str.isalpha, value)):
        return ""
    return _normalize_text(value)


def _normalize_text(text: str) -> str:
    """Collapses whitespace and removes lone surrogates, which UTF-8 cannot encode."""
    return " ".join(text.encode(errors="ignore").decode().split())


def _parse_frame_number(value: Any) -> int | None:
    """Returns the integer for a value such as 3, "3" or 3.0, or else None."""
    match = re.fullmatch(r"(-?\d{1,9})(\.0)?", str(value))
    return int(match[1]) if match else None


def _merge_ranges(frame_ranges: list[FrameRange]) -> list[FrameRange]:
    """Sorts `frame_ranges`, and merges those that overlap or are adjacent."""
    merged_ranges: list[FrameRange] = []
    for first_frame, last_frame in sorted(frame_ranges):
        if merged_ranges and first_frame <= merged_ranges[-1][1] + 1:
            previous_first, previous_last = merged_ranges[-1]
            merged_ranges[-1] = (previous_first, max(last_frame, previous_last))
        else:
            merged_ranges.append((first_frame, last_frame))
    return merged_ranges
