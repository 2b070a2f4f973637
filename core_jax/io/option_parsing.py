"""Resolves an answer to one option of a multiple-choice question.

Annotation files, reviewers and language models refer to an option by its text, letter or number.
An empty option keeps its index, and no answer resolves to it.
"""

import re
import string
from collections.abc import Sequence

MAX_OPTIONS = 1000
OPTION_LETTERS = string.ascii_uppercase

# Matches `B`, `(b)`, `Option B` and `B. some text`.
_LETTERED_OPTION_PATTERN = re.compile(
    r"(?:option |choice )?[(\[]?(?P<letter>[a-z])(?:[.):\]]+(?:\s+(?P<text>.*))?)?", re.IGNORECASE
)
_MARKUP_PATTERN = re.compile(r"\*\*|</answer>.*")
# Matches everything up to the last "answer is", "answer:" or "<answer>".
_PREAMBLE_PATTERN = re.compile(
    r".*(?:\b(?:answer|(?:best|correct) (?:option|choice))(?: is\b:?|:)|<answer>)", re.IGNORECASE
)
_LETTER_REFERENCE_PATTERN = re.compile(r"\b[A-Z][.):]")


def find_option_by_text(answer: str, options: Sequence[str]) -> int | None:
    """Returns the index of the first of `options` that equals `answer`, or None.

    If there is no exact match, letter case and trailing periods are ignored.
    """
    if not answer:
        return None
    if answer in options:
        return options.index(answer)
    normalized_answer = _normalize_option_text(answer)
    normalized_options = [_normalize_option_text(option) for option in options]
    if normalized_answer in normalized_options:
        return normalized_options.index(normalized_answer)
    return None


def find_option_by_letter(answer: str, options: Sequence[str]) -> int | None:
    """Returns the index in `options` for an `answer` such as `B`, `(b)` or `B. a dog`, or None.

    Any text after the letter must be that option's text.
    """
    match = _LETTERED_OPTION_PATTERN.fullmatch(answer)
    if not match:
        return None
    index = _get_letter_index(match)
    if not _has_option(options, index):
        return None
    if match["text"] and find_option_by_text(match["text"], [options[index]]) is None:
        return None
    return index


def find_option_by_number(answer: str, options: Sequence[str], first_number: int = 0) -> int | None:
    """Returns the index in `options` for an `answer` such as `2` or `2.0`, or None.

    `first_number` is the number of the first option.
    """
    match = re.fullmatch(r"(\d{1,9})([.,]0+)?", answer)
    if not match:
        return None
    index = int(match[1]) - first_number
    return index if _has_option(options, index) else None


def find_option_by_text_or_letter(answer: str, options: Sequence[str]) -> int | None:
    """Returns the index in `options` for `answer` as a text, or else as a letter, or else None."""
    index = find_option_by_text(answer, options)
    return find_option_by_letter(answer, options) if index is None else index


def extract_choice(response: str, options: Sequence[str]) -> str:
    """Returns the part of a language model's `response` that refers to one of `options`.

    That is `(B)` for `The answer is **(B)**`, and `B` for `B. Because it barks`. A response that
    refers to two options is returned unchanged.
    """
    if find_option_by_text_or_letter(response, options) is not None:
        return response
    choice = _MARKUP_PATTERN.sub("", response)
    if preamble := _PREAMBLE_PATTERN.match(choice):
        choice = choice[preamble.end() :]
    choice = choice.strip()
    if find_option_by_text_or_letter(choice, options) is not None:
        return choice
    match = _LETTERED_OPTION_PATTERN.fullmatch(choice)
    if not match or not match["text"]:
        return choice or response
    has_second_letter = _LETTER_REFERENCE_PATTERN.search(match["text"]) is not None
    has_other_option_text = find_option_by_text(match["text"], options) is not None
    return response if has_second_letter or has_other_option_text else match["letter"]


def add_letter_prefixes(options: Sequence[str]) -> list[str]:
    """Returns the non-empty `options` as `A. text`, `B. text`. Those after Z get no prefix."""
    return [
        f"{OPTION_LETTERS[index]}. {option}" if index < len(OPTION_LETTERS) else option
        for index, option in enumerate(options)
        if option
    ]


def strip_letter_prefixes(options: Sequence[str]) -> tuple[str, ...]:
    """Returns `options` without their prefixes if these are A, B, C in order, or else unchanged."""
    texts = []
    for index, option in enumerate(options):
        match = _LETTERED_OPTION_PATTERN.fullmatch(option)
        if not match or not match["text"] or _get_letter_index(match) != index:
            return tuple(options)
        texts.append(match["text"])
    return tuple(texts)


def arrange_options_by_letter(options: Sequence[str]) -> tuple[str, ...] | None:
    """Returns the texts of `options` at the indices of their letter prefixes.

    For example, `["A. red", "C. green"]` gives `("red", "", "green")`. Returns None unless each
    non-empty option has a distinct letter, one of them is A, and at most half the result is empty.
    """
    texts_by_index: dict[int, str] = {}
    for option in filter(None, options):
        match = _LETTERED_OPTION_PATTERN.fullmatch(option)
        if not match or not match["text"]:
            return None
        index = _get_letter_index(match)
        if index in texts_by_index:
            return None
        texts_by_index[index] = match["text"]
    if min(texts_by_index, default=-1) != 0:
        return None
    option_count = max(texts_by_index) + 1
    if option_count > 2 * len(texts_by_index):
        return None
    return tuple(texts_by_index.get(index, "") for index in range(option_count))


def parse_option_letter(text: str) -> int | None:
    """Returns the letter's index for a `text` such as `B`, `(b)` or `B. a dog`, or else None."""
    match = _LETTERED_OPTION_PATTERN.fullmatch(text)
    return _get_letter_index(match) if match else None


def _normalize_option_text(text: str) -> str:
    return text.casefold().rstrip(".")


def _get_letter_index(match: re.Match[str]) -> int:
    return OPTION_LETTERS.find(match["letter"].upper())


def _has_option(options: Sequence[str], index: int) -> bool:
    return 0 <= index < len(options) and bool(options[index])
