"""Selects the answer column of an annotation file, which may have several candidates."""

import dataclasses
from collections.abc import Mapping, Sequence

from core_jax.errors import UserError
from core_jax.io.records import Record, RecordFile
from data_prep.annotations import answer_formats
from data_prep.annotations.answer_formats import INDEX_FORMATS, AnswerFormat
from data_prep.annotations.column_aliases import ANSWER_INDEX_ALIASES, is_label_page_header
from data_prep.annotations.columns import ColumnMap
from data_prep.annotations.options import OptionLayout, may_reference_undetected_options

_FORMATS_BY_ROLE = answer_formats.get_format_roles("answer")
ANSWER_ROLES = {  # In order of precedence.
    **{role: (role,) for role in _FORMATS_BY_ROLE},
    "answer": ("answer",),
    "answer_index": ANSWER_INDEX_ALIASES,
}


def has_initials_in_options(records: Sequence[Record], layout: OptionLayout) -> bool:
    """Returns whether the letter prefixes that `layout` strips are part of the options' texts.

    That is so if one of `records` has an `answer_text`, such as `B. Smith`, that equals an option
    only with its prefix.
    """
    unstripped_layout = dataclasses.replace(layout, has_letter_prefixes=False)
    for record, unstripped_options, stripped_options in zip(
        records, unstripped_layout.read_all_options(records), layout.read_all_options(records)
    ):
        answer = record.get_optional_text("answer_text")
        if answer in unstripped_options and answer not in stripped_options:
            return True
    return False


def select_answer_role(
    answers_by_role: Mapping[str, Sequence[str]],
    all_options: Sequence[tuple[str, ...]],
    layout: OptionLayout,
    columns: ColumnMap,
) -> tuple[str, AnswerFormat]:
    """Returns the first answer role whose format is unambiguous, and that format.

    Args:
        answers_by_role: For each candidate role in order of precedence, each row's answer or "".
        all_options: Each row's options.
        layout: The layout of the options.
        columns: The roles of the file.

    Raises:
        UserError: If every role is ambiguous, or two give different options in most rows.
    """
    formats: dict[str, AnswerFormat] = {}
    errors = []
    for role, answers in answers_by_role.items():
        try:
            formats[role] = _detect_format(role, answers, all_options, layout, columns)
        except UserError as error:
            errors.append(error)
    if not formats:
        raise errors[0]

    role, *other_roles = formats
    for other_role in other_roles:
        mismatch_count = sum(
            formats[role].find_option_index(answer, options)
            != formats[other_role].find_option_index(other_answer, options)
            for answer, other_answer, options in zip(
                answers_by_role[role], answers_by_role[other_role], all_options
            )
            if answer and other_answer
        )
        if 2 * mismatch_count > len(all_options):
            raise columns.make_error(
                f"{columns.get_column_name(role)} and {columns.get_column_name(other_role)} "
                "name different options",
                "Select the answer with --column answer=NAME",
            )
    return role, formats[role]


def require_open_answers(
    answers: Sequence[str], role: str, file: RecordFile, columns: ColumnMap
) -> None:
    """Checks that the answers of a file without options are not letters or indices.

    Args:
        answers: Each row's answer, or "".
        role: The role of the column that contains `answers`.
        file: The rows of the file.
        columns: Its roles.

    Raises:
        UserError: If the answers seem to refer to options that were not detected.
    """
    answers = [answer for answer in answers if answer]
    if not answers or role == "answer_text" or is_label_page_header(columns.column_names):
        return
    if role == "answer" and not may_reference_undetected_options(answers, file, columns):
        return
    name = columns.get_column_name(role)
    raise columns.make_error(
        f"the values of {name}, such as {answers[0][:40]!r}, refer to options, but none were found",
        "Select them with --column options=NAME, or with --column option=NAME for each one. "
        f"For open questions, use --column answer_text={name}",
    )


def _detect_format(
    role: str,
    answers: Sequence[str],
    all_options: Sequence[tuple[str, ...]],
    layout: OptionLayout,
    columns: ColumnMap,
) -> AnswerFormat:
    """Returns the format of the `answers` in `role`, or raises `UserError` if it is ambiguous."""
    if role in _FORMATS_BY_ROLE:
        return _FORMATS_BY_ROLE[role]
    raw_answers = [
        (answer, options) for answer, options in zip(answers, all_options) if answer and options
    ]
    if not raw_answers:
        return AnswerFormat.TEXT
    formats = answer_formats.find_matching_formats(
        raw_answers,
        allow_text=role != "answer_index",
        is_zero_based=layout.is_zero_based,
        is_ground_truth=True,
    )
    if layout.is_zero_based and formats == list(INDEX_FORMATS):
        return AnswerFormat.ZERO_BASED_INDEX
    column_name = columns.get_column_name(role)
    return answer_formats.require_single_format(
        formats, raw_answers, columns, "answer", column_name
    )
