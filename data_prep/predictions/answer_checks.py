"""Detects a column of predicted answers that would give a meaningless score.

Such a column is a copy of the ground truth, or contains something other than answers, such as
indices into a vocabulary. The heuristics here are vidsift's own.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from core_jax.io.records import RecordFile, normalize_qid, parse_cell
from core_jax.io.tables import normalize_column_name
from core_jax.schema import Qid
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.annotations.column_aliases import PREDICTION_METADATA_COLUMNS
from data_prep.annotations.columns import ColumnMap
from data_prep.predictions.windows import PREDICTED_WINDOWS_KEY

MIN_COPY_AGREEMENT_FRACTION = 0.9  # A column that equals the truth this often may be a copy of it.
MIN_OVERLAP_SAMPLE_SIZE = 10  # Fewer open answers may all miss the true answers by coincidence.

# The columns, in order, of the prediction file that a vidsift run writes.
_VIDSIFT_COLUMNS = ("qid", "video", "question", "answer")
_BOOLEAN_ANSWERS = {"true": "yes", "false": "no"}

logger = logging.getLogger(__name__)


def normalize_typed_answer(answer: str) -> str:
    """Returns an `answer` such as `2.0` or `True` as `2` or `yes`, as JSON values are read."""
    return _BOOLEAN_ANSWERS.get(answer.casefold()) or normalize_qid(answer)


def has_exact_columns(columns: ColumnMap, expected_names: tuple[str, ...]) -> bool:
    """Returns whether `columns`, apart from the evidence, are exactly `expected_names` in order."""
    names = tuple(name for name in columns.column_names if name != PREDICTED_WINDOWS_KEY)
    return names == expected_names


def require_not_truth_copy(
    answers: Mapping[Qid, str | None],
    truth: AnnotationSet,
    file: RecordFile,
    columns: ColumnMap,
    redundant_names: Sequence[str],
) -> None:
    """Checks that the column read as the prediction is not a copy of the ground truth.

    Args:
        answers: The predicted answer by qid, or None where it is none of the options.
        truth: The annotations.
        file: The rows of the prediction file.
        columns: Its roles, with `answers` in the role `prediction`.
        redundant_names: Columns that are known to repeat `answers` in another format.

    Raises:
        UserError: If `answers` equal the truth, and an unused column could be the prediction.
    """
    agreement_count = sum(answers.get(label.qid) == label.answer for label in truth.labels)
    if agreement_count < MIN_COPY_AGREEMENT_FRACTION * max(len(answers), 1):
        return
    truth_names = truth.parser.columns.column_names if truth.parser else ()
    ignored_names = (*truth_names, *redundant_names, "question", *PREDICTION_METADATA_COLUMNS)
    ignored_keys = set(map(normalize_column_name, ignored_names))
    # A float or a Boolean can be an answer only to a counting or yes/no question.
    true_answers = [normalize_typed_answer(label.answer).casefold() for label in truth.labels]
    has_text_answers = not all(
        answer.isdigit() or answer in _BOOLEAN_ANSWERS.values() for answer in true_answers
    )
    answer_name = columns.get_column_name("prediction")
    for name in columns.unused_column_names:
        if normalize_column_name(name) in ignored_keys:
            continue
        cells = file.get_values(name)
        values = [value for value in map(parse_cell, cells) if value is not None]
        if not values or (has_text_answers and _are_scores(values)):
            continue
        if cells != file.get_values(answer_name):
            raise columns.make_error(
                f"{answer_name} equals the truth, so it may be a copy of it, "
                f"and {name} the prediction",
                f"Select --column prediction={name} or --column prediction={answer_name}",
            )


def require_known_answers(
    answers: Sequence[str | None],
    truth: AnnotationSet,
    columns: ColumnMap,
    normalize_answer: Callable[[str], str],
) -> None:
    """Checks that open-ended predictions are not indices, and that one occurs in the truth.

    A failure is only a warning if a weak model can explain it: for a file that vidsift wrote, a
    constant answer, or a few answers that look like true ones.

    Args:
        answers: The predicted answers.
        truth: The annotations.
        columns: The roles of the prediction file, with `answers` in the role `prediction`.
        normalize_answer: Maps answers that the evaluator counts as equal to the same text.

    Raises:
        UserError: If the check fails for any other file.
    """
    name = columns.get_column_name("prediction")
    predicted_answers = {normalize_answer(answer) for answer in set(answers) if answer}
    true_answers = set(map(normalize_answer, {label.answer for label in truth.labels}))
    numeric_label_count = sum(label.answer.isdigit() for label in truth.labels)
    are_indices = (
        all(normalize_qid(answer).isdigit() for answer in predicted_answers)
        and 2 * numeric_label_count < len(truth.labels)
        and 2 * len(predicted_answers & true_answers) <= len(predicted_answers)
    )
    if are_indices:
        problem = f"every value of {name} is an integer, so they look like a vocabulary's indices"
    elif predicted_answers.isdisjoint(true_answers):
        example = str(answers[0])[:40]
        problem = f"no value of {name}, such as {example!r}, is an answer in {truth.path}"
    else:
        return

    is_vidsift_file = has_exact_columns(columns, _VIDSIFT_COLUMNS)
    is_constant = len(predicted_answers) == 1
    have_true_shapes = _get_text_shapes(predicted_answers) <= _get_text_shapes(true_answers)
    may_be_coincidence = len(answers) < MIN_OVERLAP_SAMPLE_SIZE and have_true_shapes
    if not (is_vidsift_file or is_constant or may_be_coincidence):
        raise columns.make_error(
            problem,
            "Select the answers' texts with --column prediction=NAME, or score these as they are "
            f"with --column prediction={name}",
        )
    logger.warning("%s: %s", columns.path, problem)


def _are_scores(values: Sequence[Any]) -> bool:
    """Returns whether all `values` are numbers, and one is a Boolean or has a fractional part."""
    if not all(isinstance(value, float | int) for value in values):
        return False
    return any(isinstance(value, bool) or value % 1 for value in values)


def _get_text_shapes(texts: set[str]) -> set[tuple[bool, bool, int]]:
    """Returns the distinct values of (is an integer, is one character, word count) in `texts`."""
    return {(text.isdigit(), len(text) == 1, len(text.split())) for text in texts}
