"""Reads predicted answers and their evidence, and resolves letters and indices to option texts."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from etils import epath

from core_jax.io.option_parsing import extract_choice
from core_jax.io.records import Record, RecordFile
from core_jax.schema import AnswerWithEvidence, Pair, Qid
from data_prep.annotations import answer_formats
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.annotations.answer_formats import INDEX_FORMATS, AnswerFormat
from data_prep.annotations.column_aliases import ANSWER_INDEX_ALIASES
from data_prep.annotations.columns import ColumnMap, ColumnOverrides
from data_prep.annotations.qa import QAParser
from data_prep.predictions import answer_checks
from data_prep.predictions.answer_checks import normalize_typed_answer
from data_prep.predictions.files import read_prediction_file
from data_prep.predictions.matching import UNUSED_COLUMNS_TITLE, match_predictions, summarize_qids
from data_prep.predictions.windows import (
    PREDICTED_WINDOWS_KEY,
    PREDICTION_BOUNDARY_ROLES,
    PREDICTION_END_ROLE,
    read_predicted_windows,
    require_windows_in_seconds,
)

_FORMATS_BY_ROLE = answer_formats.get_format_roles("prediction")
_EVIDENCE_ROLE = "prediction_evidence"
QA_PREDICTION_ROLES = {
    **dict.fromkeys(_FORMATS_BY_ROLE, ()),  # Only `--column` assigns these.
    "prediction": ("prediction", "predicted_answer", "pred_answer", "pred", "model_answer"),
    _EVIDENCE_ROLE: (PREDICTED_WINDOWS_KEY,),
    **PREDICTION_BOUNDARY_ROLES,
}
# If a file has no prediction column, these contain the prediction, unless they copy the truth.
_FALLBACK_ROLES = {
    "answer": ("answer",),
    "answer_text": ("answer_text",),
    "answer_index": ANSWER_INDEX_ALIASES,
}
_ANSWER_ROLES = (*_FORMATS_BY_ROLE, "prediction", *_FALLBACK_ROLES)  # In order of precedence.
# The columns, in order, of the NExT-QA submission that a vidsift run writes.
_SUBMISSION_COLUMNS = ("prediction", "answer", "qid")

logger = logging.getLogger(__name__)


class _PredictionRow(NamedTuple):
    answer: str  # As the file spells it.
    choice: str  # The option's index from 0, which vidsift writes in addition to its text.
    true_answer: str  # The file's copy of the ground truth, if it has one.
    windows: list[list[float]]


# The labels that have a non-empty predicted answer, each with its row.
_AnsweredLabels = Sequence[tuple[Pair, _PredictionRow]]


def read_qa_predictions(
    path: epath.PathLike,
    truth: AnnotationSet,
    normalize_answer: Callable[[str], str] = str.casefold,
    overrides: ColumnOverrides | None = None,
) -> dict[Qid, AnswerWithEvidence]:
    """Returns each question's predicted answer as text, with any predicted evidence, by qid.

    Args:
        path: The prediction file.
        truth: The annotations to join it to.
        normalize_answer: Maps open-ended answers that the evaluator counts as equal to one text.
        overrides: The user's `--column` options. A column that they select is not checked for
            plausibility.

    Raises:
        UserError: If the file is unreadable or ambiguous, or does not match `truth`.
    """
    file, columns, answer_role = _read_file(path, truth, overrides or {})
    rows = _match_rows(file, columns, truth, answer_role)
    answered = [
        (label, rows[label.qid])
        for label in truth.labels
        if label.qid in rows and rows[label.qid].answer
    ]
    has_options = any(label.options for label in truth.labels)
    is_explicit = answer_role in columns.explicit_roles
    has_redundant_choice = (
        has_options and answer_role != "answer_index" and _is_choice_redundant(answered)
    )
    answer_format = AnswerFormat.TEXT
    if has_options and answered and (is_explicit or not has_redundant_choice):
        answer_format = _detect_format(answered, truth, columns, answer_role)

    scored_columns = columns.drop_roles(set(_ANSWER_ROLES) - {answer_role})
    scored_columns = scored_columns.rename_roles({answer_role: "prediction"})
    notes = [f"predictions are {answer_format}"] if has_options else []
    scored_columns.log_roles(notes, unused_title=UNUSED_COLUMNS_TITLE)

    answers = {
        label.qid: _resolve_answer(label, row.answer, answer_format) for label, row in answered
    }
    if answer_role in _FALLBACK_ROLES:
        redundant_names = columns.columns_by_role["answer_index"] if has_redundant_choice else ()
        answer_checks.require_not_truth_copy(answers, truth, file, scored_columns, redundant_names)
    if truth.is_labeled and answers and not has_options and not is_explicit:
        answer_checks.require_known_answers(
            list(answers.values()), truth, scored_columns, normalize_answer
        )
    predicted_windows = {qid: row.windows for qid, row in rows.items()}
    true_windows = {label.qid: label.evidence for label in truth.labels}
    require_windows_in_seconds(predicted_windows, true_windows, truth, columns, _EVIDENCE_ROLE)
    _log_unscored_predictions(rows, answers, truth, path)

    predictions = {}
    for qid, row in rows.items():
        answer = answers.get(qid, "")
        if answer is None:
            answer = f"(no option) {row.answer}"
        predictions[qid] = AnswerWithEvidence(answer, row.windows)
    return predictions


def _read_file(
    path: epath.PathLike, truth: AnnotationSet, overrides: ColumnOverrides
) -> tuple[RecordFile, ColumnMap, str]:
    """Returns the rows of the file, its roles, and the role that contains the answers."""
    roles = {**QA_PREDICTION_ROLES, **_FALLBACK_ROLES}
    # An option such as `--column answer=NAME` is meant for the annotation file.
    overrides = {role: names for role, names in overrides.items() if role not in _FALLBACK_ROLES}
    file, columns = read_prediction_file(path, truth, roles, overrides)
    answer_role = next((role for role in _ANSWER_ROLES if role in columns), "prediction")
    has_evidence = _EVIDENCE_ROLE in columns or PREDICTION_END_ROLE in columns
    if not has_evidence:
        columns.require_roles(roles, answer_role)
    return file, columns, answer_role


def _match_rows(
    file: RecordFile, columns: ColumnMap, truth: AnnotationSet, answer_role: str
) -> dict[Qid, _PredictionRow]:
    """Returns each label's row. A sentence such as `The answer is B` is reduced to its choice."""

    def parse_row(record: Record) -> _PredictionRow:
        return _PredictionRow(
            windows=read_predicted_windows(record, _EVIDENCE_ROLE),
            answer=record.get_text(answer_role),
            choice=record.get_optional_id("answer_index"),
            true_answer=record.get_optional_id("answer"),
        )

    rows = match_predictions(file.to_records(columns.columns_by_role), columns, truth, parse_row)
    for label in truth.labels:
        if label.options and label.qid in rows:
            row = rows[label.qid]
            rows[label.qid] = row._replace(answer=extract_choice(row.answer, label.options))
    return rows


def _resolve_answer(label: Pair, answer: str, answer_format: AnswerFormat) -> str | None:
    """Returns an open-ended `answer` itself, or else the option that it refers to, or None."""
    if not label.options:
        is_equal = normalize_typed_answer(answer) == normalize_typed_answer(label.answer)
        return label.answer if is_equal else answer
    index = answer_format.find_option_index(answer, label.options)
    return None if index is None else label.options[index]


def _is_choice_redundant(answered: _AnsweredLabels) -> bool:
    """Returns whether each answer is the text of the option at its `choice`, as vidsift writes."""
    return bool(answered) and all(
        _resolve_answer(label, row.choice, AnswerFormat.ZERO_BASED_INDEX) == row.answer
        for label, row in answered
    )


def _is_vidsift_submission(answered: _AnsweredLabels, columns: ColumnMap) -> bool:
    """Returns whether the file has both the predictions and the truth as indices from 0."""
    return answer_checks.has_exact_columns(columns, _SUBMISSION_COLUMNS) and all(
        _resolve_answer(label, row.true_answer, AnswerFormat.ZERO_BASED_INDEX) == label.answer
        and _resolve_answer(label, row.answer, AnswerFormat.ZERO_BASED_INDEX)
        for label, row in answered
    )


def _detect_format(
    answered: _AnsweredLabels, truth: AnnotationSet, columns: ColumnMap, role: str
) -> AnswerFormat:
    """Returns the format of the predictions in `role`, or raises `UserError` if it is ambiguous."""
    if role in _FORMATS_BY_ROLE:
        return _FORMATS_BY_ROLE[role]
    if role == "answer_text":
        return AnswerFormat.TEXT
    if _is_vidsift_submission(answered, columns):
        return AnswerFormat.ZERO_BASED_INDEX
    raw_answers = [(row.answer, label.options) for label, row in answered]
    formats = answer_formats.find_matching_formats(raw_answers, allow_text=role != "answer_index")
    # If both index bases fit, assume that of the annotation file.
    truth_format = truth.parser.index_format if isinstance(truth.parser, QAParser) else None
    if (
        truth_format
        and formats == list(INDEX_FORMATS)
        and _is_base_plausible(truth_format, answered)
    ):
        return truth_format
    column_name = columns.get_column_name(role)
    return answer_formats.require_single_format(
        formats, raw_answers, columns, "prediction", column_name
    )


def _is_base_plausible(index_format: AnswerFormat, answered: _AnsweredLabels) -> bool:
    """Returns False if the other index base is more accurate, and more than 50% accurate.

    Accuracy can only refuse a base. Selecting the more accurate one would inflate the score.
    """
    correct_counts = {
        candidate: sum(
            _resolve_answer(label, row.answer, candidate) == label.answer for label, row in answered
        )
        for candidate in INDEX_FORMATS
    }
    return max(correct_counts.values()) <= max(correct_counts[index_format], len(answered) / 2)


def _log_unscored_predictions(
    rows: Mapping[Qid, _PredictionRow],
    answers: Mapping[Qid, str | None],
    truth: AnnotationSet,
    path: epath.PathLike,
) -> None:
    """Logs the unusable answers, and whether only one of the two files has evidence."""
    if invalid_qids := [qid for qid, answer in answers.items() if answer is None]:
        logger.warning("None of the options, so counted as wrong: %s", summarize_qids(invalid_qids))
    if missing_qids := [qid for qid in rows if qid not in answers]:
        logger.warning("Missing an answer, so counted as wrong: %s", summarize_qids(missing_qids))
    has_predicted_evidence = any(row.windows for row in rows.values())
    has_true_evidence = any(label.evidence for label in truth.labels)
    if has_predicted_evidence and not has_true_evidence:
        logger.warning("%s has no evidence, so %s is not scored", truth.path, PREDICTED_WINDOWS_KEY)
    if has_true_evidence and not has_predicted_evidence:
        logger.info("%s has no %s, so evidence is not scored", path, PREDICTED_WINDOWS_KEY)
