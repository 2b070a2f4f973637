"""Detects how a file's answers refer to their options: by text, by letter, or by index.

One format is selected for the whole file, for annotations and for predictions alike. If several
formats fit and give different answers, the file is refused.
"""

import enum
from collections.abc import Sequence

from core_jax.io import option_parsing
from data_prep.annotations.columns import ColumnMap

# An answer as the file spells it, and the options of its question.
RawAnswer = tuple[str, Sequence[str]]


class AnswerFormat(enum.Enum):
    """A way to refer to an option. Each value is the suffix of a role, as in `answer_index_1`."""

    TEXT = "text"
    LETTER = "letter"
    ZERO_BASED_INDEX = "index_0"
    ONE_BASED_INDEX = "index_1"
    TEXT_OR_LETTER = "text_or_letter"

    def find_option_index(self, answer: str, options: Sequence[str]) -> int | None:
        """Returns the index in `options` that `answer` refers to in this format, or None."""
        match self:
            case AnswerFormat.TEXT:
                return option_parsing.find_option_by_text(answer, options)
            case AnswerFormat.LETTER:
                return option_parsing.find_option_by_letter(answer, options)
            case AnswerFormat.ZERO_BASED_INDEX:
                return option_parsing.find_option_by_number(answer, options, first_number=0)
            case AnswerFormat.ONE_BASED_INDEX:
                return option_parsing.find_option_by_number(answer, options, first_number=1)
            case AnswerFormat.TEXT_OR_LETTER:
                return option_parsing.find_option_by_text_or_letter(answer, options)

    def __str__(self) -> str:
        return _FORMAT_DESCRIPTIONS[self]


INDEX_FORMATS = (AnswerFormat.ZERO_BASED_INDEX, AnswerFormat.ONE_BASED_INDEX)
_NON_TEXT_FORMATS = (AnswerFormat.LETTER, *INDEX_FORMATS)
_FORMAT_DESCRIPTIONS = {
    AnswerFormat.TEXT: "texts",
    AnswerFormat.LETTER: "letters",
    AnswerFormat.ZERO_BASED_INDEX: "indices from 0",
    AnswerFormat.ONE_BASED_INDEX: "indices from 1",
    AnswerFormat.TEXT_OR_LETTER: "texts or letters",
}


def get_format_roles(role: str) -> dict[str, AnswerFormat]:
    """Returns the variants of `role` that specify a format, such as `answer_letter`."""
    return {f"{role}_{answer_format.value}": answer_format for answer_format in AnswerFormat}


def find_matching_formats(
    answers: Sequence[RawAnswer],
    allow_text: bool = True,
    is_zero_based: bool = False,
    is_ground_truth: bool = False,
) -> list[AnswerFormat]:
    """Returns the formats that the answers may have: none, one, or several that disagree.

    A format must match at least half of the answers, and the one that matches most is returned.
    Text is the exception. If the options are numbers, an index matches almost any answer by
    coincidence, so a better match only makes it a second candidate.

    Args:
        answers: The non-empty answers of the whole file.
        allow_text: False if the name of the column implies indices or letters.
        is_zero_based: Whether the file numbers its options from 0, as in `a0`. If so, indices from
            1 are a candidate only if they match at least two more answers than texts do.
        is_ground_truth: Whether the answers are labels, which have few typos. If so, texts are no
            candidate if another format leads by more than two answers and by more than 10%.
    """
    indices = {
        answer_format: [answer_format.find_option_index(*answer) for answer in answers]
        for answer_format in AnswerFormat
    }
    counts = {
        answer_format: sum(index is not None for index in indices[answer_format])
        for answer_format in AnswerFormat
    }

    def have_conflict(first: AnswerFormat, second: AnswerFormat) -> bool:
        """Returns whether the two formats resolve some answer to two different options."""
        pairs = zip(indices[first], indices[second])
        return any(None not in pair and pair[0] != pair[1] for pair in pairs)

    text_format = AnswerFormat.TEXT
    max_unmixed_count = max(counts[AnswerFormat.TEXT], counts[AnswerFormat.LETTER])
    is_mixed = counts[AnswerFormat.TEXT_OR_LETTER] > max_unmixed_count
    if is_mixed and not have_conflict(AnswerFormat.TEXT, AnswerFormat.LETTER):
        text_format = AnswerFormat.TEXT_OR_LETTER
    text_count = counts[text_format]

    max_count = max(counts[candidate] for candidate in _NON_TEXT_FORMATS)
    has_many_typos = is_ground_truth and max_count - text_count > max(2, len(answers) / 10)
    if not allow_text or has_many_typos or 2 * text_count < len(answers):
        if 2 * max_count < len(answers):
            return []
        return [candidate for candidate in _NON_TEXT_FORMATS if counts[candidate] == max_count]

    def is_alternative_to_text(candidate: AnswerFormat) -> bool:
        if is_zero_based and candidate is AnswerFormat.ONE_BASED_INDEX:
            return counts[candidate] > text_count + 1
        if counts[candidate] > text_count:
            return True
        matches_all_texts = all(
            text_index is None or index is not None
            for text_index, index in zip(indices[text_format], indices[candidate])
        )
        return matches_all_texts and have_conflict(text_format, candidate)

    alternatives = list(filter(is_alternative_to_text, _NON_TEXT_FORMATS))
    if alternatives == [AnswerFormat.LETTER] and not have_conflict(text_format, alternatives[0]):
        return alternatives
    return [text_format, *alternatives]


def require_single_format(
    formats: Sequence[AnswerFormat],
    answers: Sequence[RawAnswer],
    columns: ColumnMap,
    role: str,
    column_name: str,
) -> AnswerFormat:
    """Returns the only one of `formats`.

    Args:
        formats: The candidates, from `find_matching_formats`.
        answers: The answers that they were matched against.
        columns: The roles of the file.
        role: "answer" or "prediction".
        column_name: The column that contains `answers`.

    Raises:
        UserError: If there are none or several. The message gives the `--column` option to add.
    """
    if len(formats) == 1:
        return formats[0]

    def format_option(answer_format: AnswerFormat) -> str:
        return f"--column {role}_{answer_format.value}={column_name}"

    if formats:
        descriptions = " or their ".join(map(str, formats))
        raise columns.make_error(
            f"the values of {column_name} could be the options' {descriptions}",
            f"Specify the format with {' or '.join(map(format_option, formats))}",
        )

    def count_matches(answer_format: AnswerFormat) -> int:
        return sum(answer_format.find_option_index(*answer) is not None for answer in answers)

    def is_unmatched(answer: RawAnswer) -> bool:
        return all(candidate.find_option_index(*answer) is None for candidate in AnswerFormat)

    example, _ = next(filter(is_unmatched, answers), answers[0])
    best_format = max(AnswerFormat, key=count_matches)
    raise columns.make_error(
        f"most values of {column_name}, such as {example[:40]!r}, are not the text, letter or "
        "index of one of their question's options. Indices into a vocabulary are not supported",
        f"Select another column with --column {role}=NAME, or specify the format, as in "
        f"{format_option(best_format)}",
    )
