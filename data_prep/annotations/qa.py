"""Reads question-answer annotations, open-ended or multiple-choice.

A file is a table, JSON, JSON Lines or Parquet, with one question in each row. ActivityNet-QA's
separate question and answer files are joined, and so is NExT-GQA's evidence file.
"""

import contextlib
import dataclasses
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from etils import epath

from core_jax.errors import UserError
from core_jax.io.records import InvalidFieldError, Record, RecordFile, read_record_file
from core_jax.io.tables import ColumnAliases
from core_jax.schema import Pair, WindowSeconds
from data_prep.annotations import answer_columns, column_aliases, durations, evidence
from data_prep.annotations.annotation_set import (
    MAX_TEXT_LENGTH,
    AnnotationSet,
    select_split_records,
)
from data_prep.annotations.answer_columns import ANSWER_ROLES
from data_prep.annotations.answer_formats import INDEX_FORMATS, AnswerFormat
from data_prep.annotations.columns import (
    ColumnMap,
    ColumnOverrides,
    get_header_columns,
    select_columns,
)
from data_prep.annotations.durations import DurationSemantics
from data_prep.annotations.options import OPTION_LIST_ROLES, OptionLayout, detect_option_layout
from data_prep.annotations.qids import read_file_qid
from data_prep.annotations.question_times import (
    CLIP_WINDOW_ROLES,
    QUESTION_TIME_ROLES,
    assign_time_roles,
)
from data_prep.annotations.windows import parse_windows

QA_ROLES = {
    "qid": ("qid", *column_aliases.QID_ALIASES),
    "video": ("video", *column_aliases.VIDEO_ALIASES, "gif_name"),
    "question": ("question", "query"),
    **ANSWER_ROLES,
    **OPTION_LIST_ROLES,
    "type": ("type", "question_type", "answer_type"),
    **QUESTION_TIME_ROLES,
    "duration": column_aliases.DURATION_ALIASES,
    "split": ("split", *column_aliases.SPLIT_ALIASES),
}
# Video-MME has both `video_id` and `videoID`, and names its video files by the second.
_VIDEO_MME_OVERRIDES = {"video": ["videoID"], "type": ["type", "task_type", ""]}
# Matches ActivityNet-QA's `train_q.json` and `train_a.json`.
_PAIRED_PATH_PATTERN = re.compile(r"(?P<prefix>.*_)[qa]\.json")


@dataclass(frozen=True)
class QAParser:
    """The `AnnotationParser` of one question file.

    Attributes:
        columns: The column of each role.
        is_labeled: Whether the rows have answers.
        option_layout: The layout of the options, or None if the questions are open-ended.
        answer_format: How the answers refer to the options.
        time_role_note: A note for the log on whether `start` and `end` are a clip or evidence.
        duration_semantics: What the `duration` column contains.
        canonical_type_names: The most common spelling of each case-folded question type.
        evidence_errors: The source location and the error message of each parsed row whose
            evidence is invalid. Such a question is kept, without evidence.
    """

    columns: ColumnMap
    is_labeled: bool
    option_layout: OptionLayout | None
    answer_format: AnswerFormat
    time_role_note: str
    duration_semantics: DurationSemantics
    canonical_type_names: Mapping[str, str]
    evidence_errors: list[tuple[str, str]] = field(default_factory=list)

    @property
    def index_format(self) -> AnswerFormat | None:
        """Whether the file numbers its options from 0 or from 1, or None if it does not show."""
        if self.answer_format in INDEX_FORMATS:
            return self.answer_format
        if self.option_layout and self.option_layout.is_zero_based:
            return AnswerFormat.ZERO_BASED_INDEX
        return None

    def parse_label(self, record: Record) -> Pair:
        """Returns the question in `record`, with qid 0, or raises `InvalidFieldError`."""
        record.get_required_text("question")
        answer = record.get_required_text("answer") if self.is_labeled else ""
        options = self._read_options(record)
        if options and self.is_labeled:
            index = self.answer_format.find_option_index(answer, options)
            if index is None:
                raise InvalidFieldError(f"the answer is none of the options: {answer[:80]!r}")
            answer = options[index]
        clips = parse_windows(record, CLIP_WINDOW_ROLES)
        record.get_required_text("video")
        return self._make_pair(record, answer, options, clips[0] if clips else None)

    def parse_partial_label(self, record: Record) -> Pair:
        """Returns the readable fields of a rejected `record`. Multiple choice gets no answer."""
        answer = "" if self.option_layout else record.get_optional_id("answer")
        options: tuple[str, ...] = ()
        with contextlib.suppress(InvalidFieldError):
            options = self._read_options(record)
        return self._make_pair(record, answer, options, clip=None)

    def log_detected_format(self, qid_note: str) -> None:
        """Logs the roles, `qid_note`, and the formats of the options, answers and times."""
        notes = [qid_note, str(self.option_layout or "open questions")]
        if self.option_layout and self.is_labeled:
            notes.append(f"answers are {self.answer_format}")
        notes += [self.time_role_note, self.duration_semantics.value]
        self.columns.log_roles(notes, self._option_columns)

    @property
    def _option_columns(self) -> tuple[str, ...]:
        return self.option_layout.column_names if self.option_layout else ()

    def _make_pair(
        self, record: Record, answer: str, options: tuple[str, ...], clip: WindowSeconds | None
    ) -> Pair:
        unmapped_fields = {
            name: value
            for name, value in record.unmapped_fields.items()
            if name not in self._option_columns
        }
        return Pair(
            qid=0,
            video=record.get_optional_id("video"),
            text=record.get_optional_text("question"),
            answer=answer,
            type=self.canonical_type_names[record.get_optional_text("type").casefold()],
            options=options,
            evidence=self._read_evidence(record),
            source_qid=str(read_file_qid(record)),
            clip=clip,
            fields=dataclasses.replace(
                record, unmapped_fields=unmapped_fields
            ).parse_extra_fields(),
        )

    def _read_evidence(self, record: Record) -> tuple[WindowSeconds, ...]:
        if not self.is_labeled:
            return ()
        try:
            return evidence.read_evidence(record)
        except InvalidFieldError as error:
            self.evidence_errors.append((record.source_location, str(error)))
            return ()

    def _read_options(self, record: Record) -> tuple[str, ...]:
        if not self.option_layout:
            return ()
        options = self.option_layout.read_options(record)
        if len(set(options) - {""}) < 2:
            raise InvalidFieldError("fewer than two different options, in a multiple-choice file")
        if max(map(len, options)) > MAX_TEXT_LENGTH:
            raise InvalidFieldError(
                f"an option longer than the limit of {MAX_TEXT_LENGTH:,} characters"
            )
        return options


def read_qa_annotations(
    path: epath.PathLike,
    split: str | None = None,
    allow_unlabeled: bool = False,
    overrides: ColumnOverrides | None = None,
) -> AnnotationSet:
    """Returns the questions of an annotation file, and its rejected rows.

    Args:
        path: The question file. For ActivityNet-QA and NExT-GQA, either one of the two files.
        split: The value that selects rows, if the file has a `split` column with several.
        allow_unlabeled: Whether to accept a split in which no row has an answer.
        overrides: The user's `--column` options.

    Raises:
        UserError: If the file as a whole is unreadable or ambiguous.
    """
    overrides = overrides or {}
    file = _read_file(evidence.find_questions_file(path), overrides, allow_unlabeled)
    parser, records = _detect_parser(file, overrides, split, allow_unlabeled)
    records = evidence.merge_evidence_file(file.path, records)
    video_durations = {}
    if parser.duration_semantics is DurationSemantics.VIDEO_SECONDS:
        video_durations = durations.collect_durations(records)
    annotations = AnnotationSet.from_records(records, parser, video_durations, split)

    accepted_locations = {annotations.source_locations[label.qid] for label in annotations.labels}
    error_messages = [
        f"{source_location}: {message}"
        for source_location, message in parser.evidence_errors
        if source_location in accepted_locations
    ]
    evidence.log_invalid_evidence(error_messages)
    return annotations


def _detect_parser(
    file: RecordFile, overrides: ColumnOverrides, split: str | None, allow_unlabeled: bool
) -> tuple[QAParser, list[Record]]:
    """Returns the only parser that fits `file` and the records for it, or raises `UserError`."""
    candidate_columns = _select_candidate_columns(file, overrides, allow_unlabeled)
    records = file.to_records(candidate_columns.columns_by_role)
    answer_roles = _list_answer_roles(candidate_columns)
    split_records = select_split_records(file.path, records, split)
    is_labeled = not allow_unlabeled or any(
        record[role] not in (None, []) for record in split_records for role in answer_roles
    )

    answers_by_role = _read_candidate_answers(records, answer_roles)
    answer_role = next(iter(answers_by_role), "answer")
    layout = _detect_options(
        records, candidate_columns, overrides, answers_by_role.get(answer_role, [])
    )
    all_options = layout.read_all_options(records) if layout else [()] * len(records)
    answer_format = AnswerFormat.TEXT
    if is_labeled and answers_by_role:
        if layout:
            answer_role, answer_format = answer_columns.select_answer_role(
                answers_by_role, all_options, layout, candidate_columns
            )
        else:
            answer_columns.require_open_answers(
                answers_by_role[answer_role], answer_role, file, candidate_columns
            )
    answers = answers_by_role.get(answer_role, [""] * len(records))

    columns = candidate_columns.drop_roles(ANSWER_ROLES.keys() - {answer_role})
    columns = columns.rename_roles({answer_role: "answer"})
    columns, time_role_note = assign_time_roles(file, columns, records, all_options, answers)
    if columns.columns_by_role != candidate_columns.columns_by_role:
        records = file.to_records(columns.columns_by_role)
    parser = QAParser(
        columns=columns,
        is_labeled=is_labeled,
        option_layout=layout,
        answer_format=answer_format,
        time_role_note=time_role_note,
        duration_semantics=durations.detect_duration_semantics(
            records, columns, evidence.EVIDENCE_WINDOW_ROLES, CLIP_WINDOW_ROLES
        ),
        canonical_type_names=_find_canonical_type_names(records),
    )
    return parser, records


def _select_candidate_columns(
    file: RecordFile, overrides: ColumnOverrides, allow_unlabeled: bool
) -> ColumnMap:
    """Returns the roles that the column names imply, which may include several answer roles."""
    if {"video_id", "videoID"} <= set(file.column_names):
        overrides = {**_VIDEO_MME_OVERRIDES, **overrides}
    optional_roles = (*ANSWER_ROLES, *evidence.EVIDENCE_ROLES) if allow_unlabeled else ()
    columns = select_columns(file, QA_ROLES, overrides, optional_roles)
    columns.require_roles(QA_ROLES, "video", "question")
    if not allow_unlabeled and not _list_answer_roles(columns):
        columns.require_roles(QA_ROLES, "answer")
    return durations.drop_non_numeric_duration(file, columns)


def _list_answer_roles(columns: ColumnMap) -> list[str]:
    """Returns the answer roles that `--column` selected, or else all that have a column."""
    roles = [role for role in ANSWER_ROLES if role in columns]
    explicit_roles = [role for role in roles if role in columns.explicit_roles]
    return explicit_roles or roles


def _read_candidate_answers(
    records: Sequence[Record], answer_roles: Sequence[str]
) -> dict[str, list[str]]:
    """Returns each row's answer by role. Empty columns are omitted, unless all are empty."""
    answers_by_role = {
        role: [record.get_optional_text(role) for record in records] for role in answer_roles
    }
    non_empty = {role: answers for role, answers in answers_by_role.items() if any(answers)}
    return non_empty or answers_by_role


def _detect_options(
    records: Sequence[Record],
    columns: ColumnMap,
    overrides: ColumnOverrides,
    answers: Sequence[str],
) -> OptionLayout | None:
    """Returns the layout of the options. Initials, as in `B. Smith`, are not letter prefixes."""
    layout = detect_option_layout(records, columns, overrides, answers)
    if not layout or not layout.has_letter_prefixes:
        return layout
    has_initials = answer_columns.has_initials_in_options(records, layout)
    return dataclasses.replace(layout, has_letter_prefixes=not has_initials)


def _find_canonical_type_names(records: Sequence[Record]) -> dict[str, str]:
    """Returns the most common spelling of each case-folded question type."""
    counts = Counter(record.get_optional_text("type") for record in records)
    canonical_names: dict[str, str] = {}
    for name, _ in counts.most_common():
        canonical_names.setdefault(name.casefold(), name)
    return canonical_names


def _read_file(
    path: epath.PathLike, overrides: ColumnOverrides, allow_unlabeled: bool
) -> RecordFile:
    """Returns the rows of `path`. ActivityNet-QA's `*_q.json` and `*_a.json` are joined by qid."""
    header_columns = get_header_columns(QA_ROLES, overrides, "video", "question")
    file = read_record_file(path, header_columns)
    match = _PAIRED_PATH_PATTERN.fullmatch(os.fspath(path))
    if not match:
        return file
    questions_path = f"{match['prefix']}q.json"
    answers_path = f"{match['prefix']}a.json"
    columns = select_columns(file, QA_ROLES, overrides, optional_roles=QA_ROLES)
    is_complete = "question" in columns and bool(_list_answer_roles(columns))
    if is_complete or (allow_unlabeled and not epath.Path(answers_path).exists()):
        return file

    question_rows = _read_paired_rows(questions_path, header_columns, overrides)
    answer_rows = _read_paired_rows(answers_path, header_columns, overrides)
    answers_by_qid: dict[str, Mapping[str, object]] = {}
    for qid, source_location, values in answer_rows:
        if answers_by_qid.setdefault(qid, values) != values:
            raise UserError(
                f"{source_location}: a second answer to question {qid}. Keep only one of them."
            )
    joined_rows = (
        (source_location, {**answers_by_qid.get(qid, {}), **values})
        for qid, source_location, values in question_rows
    )
    return RecordFile.from_objects(path, joined_rows)


def _read_paired_rows(
    path: str, header_columns: ColumnAliases, overrides: ColumnOverrides
) -> list[tuple[str, str, Mapping[str, object]]]:
    """Returns the qid, source location and values of each row in one of ActivityNet-QA's files."""
    if not epath.Path(path).exists():
        raise UserError(
            f"{path}: no such file. Put the question file and the answer file in one directory."
        )
    file = read_record_file(path, header_columns)
    columns = select_columns(file, {"qid": QA_ROLES["qid"]}, overrides)
    columns.require_roles(QA_ROLES, "qid")
    records = file.to_records(columns.columns_by_role)
    return [
        (str(read_file_qid(record)), source_location, values)
        for record, (source_location, values) in zip(records, file.rows)
    ]
