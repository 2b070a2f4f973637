"""Reads a run's audit as typed rows, and summarizes it. It does not import JAX.

Rows come from `audit.jsonl`, which reviewers do not edit. A run of format 1 has only `audit.csv`.
"""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Bool, Float

from core_jax.audit import MISMATCHED_COLUMN, NOT_TRAINED_ACTION, QUERY_DROPPED_ACTION
from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.io.records import InvalidFieldError, Record, parse_table_records, read_records
from core_jax.label_noise.audit_edits import TEXT_COLUMNS, TIME_COLUMNS
from core_jax.label_noise.review import IRRELEVANT_VERDICT, is_reviewer_column, iterate_verdict_rows
from core_jax.schema import Label, Moment, Pair, WindowSeconds
from vidsift.runs import migrations
from vidsift.runs.directory import RUN_RECOVERY_HINT, RunDirectory
from vidsift.runs.statistics import compute_auroc

DROP_ACTIONS = {"dropped", QUERY_DROPPED_ACTION}
# The actions after which a label's text is no longer trained together with its video.
REMOVAL_ACTIONS = {*DROP_ACTIONS, "blanked"}

_ROW_PREFIX = '{"qid": '  # How `write_audit` starts each line.
_EMPTY_VERDICT = '"verdict": ""'

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, slots=True)
class AuditRow:
    """One training label in an audit. Windows are (start, end) in seconds.

    Attributes:
        qid: The label's id, as text.
        action: What the method did to the label, such as `kept`, `dropped` or `weight 0.40`.
        video: The video id.
        text: The query or the question.
        noise_score: The `suspicion` column: higher means more likely wrong. None for a label that a
            review removed.
        window: A moment label's first annotated window.
        new_window: The same window as it was trained on.
        clip: The part of the video that a question is limited to.
        answer: The annotated answer.
        new_answer: The answer that the method substituted, or None if it kept `answer`.
        options: The multiple-choice options, each at its letter's index, with "" for an unused one.
        is_mismatched: Whether `labels.spoil` made the label wrong. None if no noise was injected.
        reviewer_cells: The non-empty `verdict` and `corrected_` cells that the run trained with.
        source_location: The file and line, for error messages.
    """

    qid: str
    action: str = ""
    video: str = ""
    text: str = ""
    noise_score: float | None = None
    window: WindowSeconds | None = None
    new_window: WindowSeconds | None = None
    clip: WindowSeconds | None = None
    answer: str | None = None
    new_answer: str | None = None
    options: tuple[str, ...] = ()
    is_mismatched: bool | None = None
    reviewer_cells: dict[str, str] = dataclasses.field(default_factory=dict)
    source_location: str = ""

    @classmethod
    def from_columns(cls, columns: Mapping[str, Any], source_location: str = "") -> AuditRow:
        """Returns the row for `columns`, a parsed line of `audit.jsonl` at `source_location`."""
        return cls(
            qid=str(columns["qid"]),
            action=columns.get("action", ""),
            video=columns.get("video", ""),
            text=columns.get(Moment.TEXT_COLUMN) or columns.get(Pair.TEXT_COLUMN, ""),
            noise_score=columns.get("suspicion"),
            window=_get_window(columns, "start", "end"),
            new_window=_get_window(columns, "new_start", "new_end"),
            clip=_get_window(columns, "clip_start", "clip_end"),
            answer=columns.get("answer"),
            new_answer=columns.get("new_answer") or None,
            options=tuple(migrations.migrate_audit_options(columns.get("options"))),
            is_mismatched=columns.get(MISMATCHED_COLUMN),
            reviewer_cells={
                name: cell for name, cell in columns.items() if cell and is_reviewer_column(name)
            },
            source_location=source_location,
        )

    def with_label(self, label: Label) -> AuditRow:
        """Returns a copy with the window, or the answer, options and clip, of `label`.

        The row of a label that a review removed lacks these columns.
        """
        if isinstance(label, Pair):
            return dataclasses.replace(
                self, answer=label.answer, options=tuple(label.options), clip=label.clip
            )
        assert isinstance(label, Moment)
        return dataclasses.replace(self, window=label.windows[0] if label.windows else None)


class AuditReader:
    """A sequence of a run's `AuditRow`s: unreviewed labels first, by descending noise score.

    Opening it decodes only the qids. A row is parsed when it is accessed.

    Args:
        run: A run whose method wrote an audit.

    Attributes:
        path: The file that the rows come from.
        qids: The qid of each row.
        index_by_qid: The index of each qid's row.

    Raises:
        UserError: If `run` has no audit, or the file is damaged.
    """

    def __init__(self, run: RunDirectory) -> None:
        self.path = get_audit_path(run)
        self._csv_locations: list[str] = []
        if self.path.suffix == ".csv":
            located_rows = _read_csv_rows(self.path)
            self._lines = [json.dumps(columns) for _, columns in located_rows]
            self._csv_locations = [location for location, _ in located_rows]
            self.qids = _decode_qids(self._lines)
        else:
            with files.report_corruption(self.path, RUN_RECOVERY_HINT):
                self._lines = _read_lines(self.path)
                json.loads(self._lines[-1])  # Fails for a truncated file.
                self.qids = _decode_qids(self._lines)
        self.index_by_qid = {qid: index for index, qid in enumerate(self.qids)}

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> AuditRow:
        line = self._lines[index]
        if self._csv_locations:
            location = self._csv_locations[index]
        else:
            location = f"{self.path}, line {index % len(self) + 1}"
        try:
            return AuditRow.from_columns(json.loads(line), location)
        except ValueError:
            raise UserError(f"{location} is damaged. {RUN_RECOVERY_HINT}.") from None

    def __iter__(self) -> Iterator[AuditRow]:
        return (self[index] for index in range(len(self)))

    def iterate_reviewed_rows(self) -> Iterator[AuditRow]:
        """Yields the rows that have a verdict with which the run was trained."""
        for index, line in enumerate(self._lines):
            if _EMPTY_VERDICT in line:  # Most rows are skipped without being parsed.
                continue
            row = self[index]
            if "verdict" in row.reviewer_cells:
                yield row


@dataclasses.dataclass(frozen=True)
class AuditSummary:
    """The rows of an audit that the method could train on, with statistics over them.

    Attributes:
        rows: The rows, without labels that a review removed or that could not be trained on.
        noise_scores: The noise score of each row.
        mismatch_mask: Which rows are known to be wrong, or None if that is unknown.
        label_count: The number of training labels. It includes those that could not be trained on,
            such as pairs with a rare answer.
    """

    rows: list[AuditRow]
    noise_scores: Float[np.ndarray, " labels"]
    mismatch_mask: Bool[np.ndarray, " labels"] | None
    label_count: int

    def compute_action_fraction(self, *actions: str) -> float:
        """Returns the fraction of the training labels whose action is one of `actions`."""
        return sum(row.action in actions for row in self.rows) / self.label_count

    @property
    def auroc(self) -> float | None:
        """The AUROC of the noise scores as a detector of mismatched labels, if those are known."""
        if self.mismatch_mask is None:
            return None
        return compute_auroc(self.noise_scores, self.mismatch_mask)


def get_audit_path(run: RunDirectory) -> epath.Path:
    """Returns the file with the audit of `run`: `audit.jsonl`, or `audit.csv` in format 1.

    Raises:
        UserError: If `run` has no audit.
    """
    path = _find_audit_path(run)
    if path is not None:
        return path
    if run.is_finished:
        hint = "Train with a method that scores its labels, such as moments:sift or qa:sift."
    else:
        hint = "It has not finished training."
    raise UserError(f"{run.path} has no audit. {hint}")


def read_audit_summary(run: RunDirectory) -> AuditSummary | None:
    """Returns the summary of the audit of `run`.

    Returns:
        None if `run` has no audit, or has only an `audit.csv` from which rows were deleted.

    Raises:
        UserError: If the audit is damaged, or the run's `key.csv` lacks one of its qids.
    """
    if _find_audit_path(run) is None:
        return None
    reader = AuditReader(run)
    rows = list(reader)
    if reader.path.suffix == ".csv" and not _has_all_labels(run, rows):
        logger.warning("%s has lost rows, so no statistic is computed from it", reader.path)
        return None
    training_rows = [row for row in rows if row.action != IRRELEVANT_VERDICT]
    scored_rows = [row for row in training_rows if row.action != NOT_TRAINED_ACTION]
    if not scored_rows:
        return None
    for row in scored_rows:
        if not isinstance(row.noise_score, int | float):
            raise UserError(f"{row.source_location}: suspicion is not a number")
    return AuditSummary(
        rows=scored_rows,
        noise_scores=np.array([row.noise_score for row in scored_rows], float),
        mismatch_mask=_read_mismatch_mask(run, scored_rows),
        label_count=len(training_rows),
    )


def read_verdict_rows(
    path: Path, label_type: type[Label]
) -> list[tuple[str, dict[str, str], Record]]:
    """Returns `iterate_verdict_rows` of a review file, without parsing rows that have no verdict.

    Args:
        path: An `audit.csv`, or another file that `labels.review` accepts.
        label_type: `Moment` or `Pair`.
    """
    lines = files.read_text(path).split("\n")
    reviewer_columns = ("verdict", *label_type.CORRECTION_COLUMNS)
    for delimiter in ",;\t":
        if lines[0].endswith(delimiter.join(reviewer_columns)):
            empty_cells = delimiter * len(reviewer_columns)
            lines = ["" if line.endswith(empty_cells) else line for line in lines]
    with contextlib.suppress(UserError):
        return list(iterate_verdict_rows(path, label_type, "\n".join(filter(None, lines))))
    # Parsing with the blank lines is slower, but gives the error the correct line number.
    return list(iterate_verdict_rows(path, label_type, "\n".join(lines)))


def _find_audit_path(run: RunDirectory) -> epath.Path | None:
    if run.audit_jsonl_path.exists():
        return run.audit_jsonl_path
    if run.has_audit:
        features = migrations.get_format_features(run.read_manifest().format_version)
        if not features.has_audit_jsonl:
            return run.audit_csv_path
    return None


def _read_lines(path: epath.Path) -> list[str]:
    """Returns the lines of `path` that are not blank."""
    with path.open("r") as file:
        return [line for line in file if not line.isspace()]


def _decode_qids(lines: list[str]) -> list[str]:
    """Returns the qid of each JSON line. If it is the first value, only that is decoded."""
    decode_value = json.JSONDecoder().raw_decode
    qid_offset = len(_ROW_PREFIX)
    qids = []
    for line in lines:
        if line.startswith(_ROW_PREFIX):
            qid, _ = decode_value(line, qid_offset)
        else:
            qid = json.loads(line)["qid"]
        qids.append(str(qid))
    return qids


def _read_csv_rows(path: epath.Path) -> list[tuple[str, dict[str, Any]]]:
    """Returns the location and columns of each row of an `audit.csv`, by descending noise score.

    A cell that a spreadsheet has made unreadable is omitted, and so are the reviewer's cells.
    """
    text_columns = ("action", "video", "options", *TEXT_COLUMNS)
    optional_columns = dict.fromkeys(("suspicion", *text_columns, *TIME_COLUMNS), ())
    located_rows = []
    for record in read_records(path, {"qid": ()}, optional_columns):
        columns: dict[str, Any] = {"qid": record["qid"], "verdict": ""}
        columns |= {name: record[name] for name in text_columns if record[name]}
        with contextlib.suppress(ValueError):
            columns["suspicion"] = float(str(record["suspicion"]).replace(record.decimal_mark, "."))
        for name in TIME_COLUMNS:
            with contextlib.suppress(InvalidFieldError):
                columns[name] = record.parse_seconds(record[name])
        located_rows.append((record.source_location, columns))
    return sorted(located_rows, key=lambda located_row: -located_row[1].get("suspicion", 0))


def _get_window(columns: Mapping[str, Any], start_name: str, end_name: str) -> WindowSeconds | None:
    start = columns.get(start_name)
    end = columns.get(end_name)
    return None if start is None or end is None else (start, end)


def _has_all_labels(run: RunDirectory, rows: list[AuditRow]) -> bool:
    """Returns whether `rows` cover every training label, as far as the run and dataset show."""
    config = run.read_manifest().config
    if config["labels"]["spoil"] and run.noise_key_path.exists():
        return len(rows) == len(_read_noise_key(run, "qid"))
    if config["init_from"]:
        return True  # The run's list of videos includes those of the pretrained run.
    video_ids = set(run.read_inputs()["videos"])
    if not (config["labels"]["drop"] or config["labels"]["review"]):
        with contextlib.suppress(UserError):
            labels = Dataset(config["data"]).split("train").labels
            return len(rows) == sum(label.video in video_ids for label in labels)
    return len({row.video for row in rows}) == len(video_ids)


def _read_noise_key(run: RunDirectory, *columns: str) -> list[Record]:
    """Returns the rows of the `key.csv` in `run`, which must have `columns`."""
    path = run.noise_key_path
    return parse_table_records(files.read_text(path), path, dict.fromkeys(columns, ()))


def _read_mismatch_mask(
    run: RunDirectory, rows: list[AuditRow]
) -> Bool[np.ndarray, " labels"] | None:
    """Returns which `rows` are mismatched, from the audit or else from a `key.csv` in `run`."""
    if rows[0].is_mismatched is not None:
        return np.array([row.is_mismatched for row in rows])
    if not run.noise_key_path.exists():
        return None
    key_rows = _read_noise_key(run, "qid", MISMATCHED_COLUMN)
    is_mismatched = {
        row.fields["qid"]: row.fields[MISMATCHED_COLUMN].casefold() in ("1", "true")
        for row in key_rows
    }
    for row in rows:
        if row.qid not in is_mismatched:
            raise UserError(f"{row.source_location}: qid {row.qid} is not in {run.noise_key_path}")
    return np.array([is_mismatched[row.qid] for row in rows])
