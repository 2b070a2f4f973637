"""Reviews the labels in a run's audit, and records a verdict on each in `verdicts.csv`."""

import contextlib
import functools
import hashlib
import itertools
import json
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core_jax.errors import UserError
from core_jax.io.option_parsing import find_option_by_text_or_letter
from core_jax.label_noise.review import (
    CORRECTED_TIME_COLUMNS,
    IRRELEVANT_VERDICT,
    VALID_VERDICTS,
    is_reviewer_column,
)
from core_jax.schema import Label, WindowSeconds
from vidsift.runs.audit_reader import AuditRow
from vidsift.runs.directory import RunDirectory
from vidsift.runs.outputs import open_run_dataset
from vidsift.serve.csv_store import RowCells, format_text_cell, format_window_cells
from vidsift.serve.verdicts import COPIED_FROM_COLUMN, VerdictFile, select_verdict_cells
from vidsift.task_registry import TASK_REGISTRY


class VerdictConflictError(UserError):
    """The label or its verdict has changed since the caller read its `version`."""


@dataclass(frozen=True)
class ReviewItem:
    """One label of an audit, with its current verdict. Windows are (start, end) in seconds.

    Attributes:
        position: The label's index in the audit, which lists the most suspicious labels first.
        qid: The label's ID.
        video: The video's ID.
        text: The query or question, with any correction applied.
        window: The moment, with any correction applied, or None if the label has no window.
        answer: The answer, with any correction applied, or None for a moment.
        options: The options of a multiple-choice question.
        clip: The part of the video to which a question is restricted, if any.
        original_window: The window that the run was trained with.
        proposed_window: The window to which the run's method moved the label, if it did.
        proposed_answer: The answer with which the run's method replaced the label's, if it did.
        suspicion: The method's noise score, or None if the label has no finite score.
        action: What the method did with the label during training, such as "dropped".
        verdict: "correct", "corrected", "irrelevant", or "" if the label is not reviewed.
        version: A hash that changes whenever the label or its verdict does.
    """

    position: int
    qid: str
    video: str
    text: str
    window: WindowSeconds | None
    answer: str | None
    options: list[str]
    clip: WindowSeconds | None
    original_window: WindowSeconds | None
    proposed_window: WindowSeconds | None
    proposed_answer: str | None
    suspicion: float | None
    action: str
    verdict: str
    version: str


class Review:
    """The review of one run. Several threads and processes can use it concurrently.

    `confirm`, `accept`, `reject` and `undo` return the updated item once the change is on disk. If
    they receive the `version` of an item, they raise `VerdictConflictError` instead of overwriting
    a change that was made after that item was read.

    Args:
        run: The directory of a run that has an audit.

    Attributes:
        run: That directory.
        label_type: The class of the run's labels.

    Raises:
        UserError: If the audit is missing or damaged.
    """

    def __init__(self, run: str | Path) -> None:
        self.run = RunDirectory(run)
        task_name = self.run.read_manifest().dataset_metadata.task
        self.label_type = TASK_REGISTRY[task_name].annotation_reader.label_type
        self._verdict_file = VerdictFile(self.run, self.label_type)
        self._lock = threading.RLock()
        # Each label's previous verdict rows, by (qid, video, text). None stands for no verdict.
        self._undo_stacks: dict[tuple[str, ...], list[RowCells | None]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self._verdict_file.audit_reader)

    def items(self, start: int = 0, stop: int | None = None) -> list[ReviewItem]:
        """Returns the labels at the positions `start:stop`. Position 0 is the most suspicious."""
        with self._lock_for_reading():
            return [self._build_item(position) for position in range(len(self))[start:stop]]

    def get_item(self, qid: int | str) -> ReviewItem:
        """Returns the label `qid`, or raises `UserError` if the audit does not have it."""
        with self._lock_for_reading():
            audit_reader = self._verdict_file.audit_reader
            position = audit_reader.index_by_qid.get(str(qid))
            if position is None:
                raise UserError(f"{audit_reader.path} has no qid {qid}")
            return self._build_item(position)

    def find_next_unreviewed_index(self, after: int = -1) -> int | None:
        """Returns the first position past `after` that has no verdict, or None if all have one.

        The search wraps around at the end of the audit.
        """
        with self._lock_for_reading():
            qids = self._verdict_file.audit_reader.qids
            first_position = min(after + 1, len(qids))
            for position in itertools.chain(
                range(first_position, len(qids)), range(first_position)
            ):
                if qids[position] not in self._verdict_file.verdicts_by_qid:
                    return position
            return None

    def list_reviewed_items(self, count: int, start: int = 0) -> list[ReviewItem]:
        """Returns up to `count` reviewed labels, most recent first, after skipping `start`."""
        with self._lock_for_reading():
            index_by_qid = self._verdict_file.audit_reader.index_by_qid
            reviewed_qids = reversed(list(self._verdict_file.verdicts_by_qid))
            positions = [index_by_qid[qid] for qid in reviewed_qids if qid in index_by_qid]
            return [self._build_item(position) for position in positions[start : start + count]]

    def count_verdicts(self) -> dict[str, int]:
        """Returns the number of the audit's labels that have each verdict."""
        with self._lock_for_reading():
            index_by_qid = self._verdict_file.audit_reader.index_by_qid
            counts = Counter(
                cells["verdict"]
                for qid, cells in self._verdict_file.verdicts_by_qid.items()
                if qid in index_by_qid
            )
            return {verdict: counts[verdict] for verdict in VALID_VERDICTS}

    def get_warning_messages(self) -> list[str]:
        """Returns descriptions of the verdicts that are on disk but not in effect."""
        with self._lock_for_reading():
            return self._verdict_file.warning_messages

    def confirm(
        self,
        qid: int | str,
        *,
        text: str | None = None,
        window: Sequence[float] | None = None,
        answer: str | None = None,
        duration: float | None = None,
        version: str | None = None,
    ) -> ReviewItem:
        """Marks a label as correct, or as corrected if it differs from the audit's.

        A field that is None keeps its value in the current item. This also restores a label that an
        earlier review marked as irrelevant.

        Args:
            qid: The label's ID.
            text: The corrected query or question.
            window: The corrected (start, end) in seconds. It is rounded to 0.01 s.
            answer: The corrected answer. For multiple choice, an option's text or letter.
            duration: The video's duration in seconds, to which a corrected window is clipped.
            version: The `version` of the item that the decision is based on.

        Returns:
            The updated item.

        Raises:
            UserError: If a correction is invalid, or the label has no such field.
            VerdictConflictError: If `version` is out of date.
        """
        with self._lock_for_update(qid, version) as item:
            new_values = self._get_text_corrections(item, text, answer)
            new_values |= self._get_window_corrections(item, window, duration)
            corrections = {f"corrected_{name}": value for name, value in new_values.items()}
            verdict = "corrected" if corrections else "correct"
            return self._save_verdict(item, {"verdict": verdict, **corrections})

    def accept(self, qid: int | str, *, version: str | None = None, **changes: Any) -> ReviewItem:
        """Corrects a label to the window or the answer that the run proposes.

        Args:
            qid: The label's ID.
            version: The `version` of the item that the decision is based on.
            **changes: Other keyword arguments of `confirm`, such as `text`.

        Returns:
            The updated item.

        Raises:
            UserError: If the run proposes no change to the label.
            VerdictConflictError: If `version` is out of date.
        """
        item = self.get_item(qid)
        field_name = "window" if item.original_window else "answer"
        proposal = item.proposed_window if item.original_window else item.proposed_answer
        if proposal is None:
            raise UserError(f"the run proposes no other {field_name} for this label")
        changes[field_name] = proposal
        return self.confirm(qid, version=version or item.version, **changes)

    def reject(self, qid: int | str, *, version: str | None = None) -> ReviewItem:
        """Marks a label as irrelevant, which excludes it from training.

        Args:
            qid: The label's ID.
            version: The `version` of the item that the decision is based on.

        Returns:
            The updated item.

        Raises:
            VerdictConflictError: If `version` is out of date.
        """
        with self._lock_for_update(qid, version) as item:
            return self._save_verdict(item, {"verdict": IRRELEVANT_VERDICT})

    def undo(self, qid: int | str, *, version: str | None = None) -> ReviewItem:
        """Reverts a label to its previous verdict.

        Only this object's changes are remembered. Beyond those, the label reverts to its verdict
        from an earlier review or from `audit.csv`, or to no verdict.

        Args:
            qid: The label's ID.
            version: The `version` of the item that the decision is based on.

        Returns:
            The updated item.

        Raises:
            UserError: If the label has no verdict, or only one that was copied from another file.
            VerdictConflictError: If `version` is out of date.
        """
        with self._lock_for_update(qid, version) as item:
            current_cells = self._verdict_file.verdicts_by_qid.get(item.qid)
            if current_cells is None:
                raise UserError("this label has no verdict to undo")
            external_cells = self._verdict_file.external_verdicts.get(item.qid)
            if external_cells is not None and COPIED_FROM_COLUMN in current_cells:
                raise UserError(
                    f"this verdict is from {current_cells[COPIED_FROM_COLUMN]} and cannot be "
                    "undone. To change it, enter another verdict."
                )
            undo_stack = self._get_undo_stack(item.qid)
            self._verdict_file.save_verdict(
                item.qid, undo_stack[-1] if undo_stack else external_cells
            )
            if undo_stack:
                undo_stack.pop()  # Only now, so that a failed write leaves the stack unchanged.
            return self._build_item(item.position)

    def file(self) -> Path | None:
        """Brings `verdicts.csv` up to date and returns its path, or None if there is no verdict.

        The file is the input of `vidsift prepare --review` and `--config.labels.review`.
        """
        with self._lock_for_reading():
            if not self._verdict_file.verdicts_by_qid:
                return None
            self._verdict_file.write_external_verdicts()
            return self._verdict_file.path

    @contextlib.contextmanager
    def _lock_for_reading(self) -> Iterator[None]:
        """Excludes other threads, and reloads the files that have changed."""
        with self._lock:
            self._verdict_file.reload_changed_files()
            yield

    @contextlib.contextmanager
    def _lock_for_update(self, qid: int | str, version: str | None) -> Iterator[ReviewItem]:
        """Excludes other threads and processes, and yields the item `qid` if it has `version`."""
        with self._lock, self._verdict_file.acquire_lock():
            item = self.get_item(qid)
            if version not in (None, item.version):
                change = f"was marked {item.verdict}" if item.verdict else "has changed"
                raise VerdictConflictError(
                    f"this label {change} elsewhere since it was loaded, so nothing was saved"
                )
            yield item

    @functools.cached_property
    def _train_labels_by_qid(self) -> dict[str, Label]:
        """The dataset's training labels. Empty if the dataset cannot be opened."""
        with contextlib.suppress(UserError):
            labels = open_run_dataset(self.run).split("train").labels
            return {str(label.qid): label for label in labels}
        return {}

    def _read_audit_row(self, position: int) -> AuditRow:
        """Returns an audit row, completed from the dataset if a review removed its label."""
        row = self._verdict_file.audit_reader[position]
        if row.action == IRRELEVANT_VERDICT and row.qid in self._train_labels_by_qid:
            return row.with_label(self._train_labels_by_qid[row.qid])
        return row

    def _build_item(self, position: int) -> ReviewItem:
        row = self._read_audit_row(position)
        cells = self._verdict_file.verdicts_by_qid.get(row.qid, {})
        has_finite_score = row.noise_score is not None and math.isfinite(row.noise_score)
        return ReviewItem(
            position=position,
            qid=row.qid,
            video=row.video,
            text=cells.get(f"corrected_{self.label_type.TEXT_COLUMN}", row.text),
            window=_get_corrected_window(row, cells),
            answer=_get_corrected_answer(row, cells),
            options=[option for option in row.options if option],
            clip=row.clip,
            original_window=row.window,
            proposed_window=row.new_window if row.new_window != row.window else None,
            proposed_answer=row.new_answer,
            suspicion=row.noise_score if has_finite_score else None,
            action=row.action,
            verdict=cells.get("verdict", ""),
            version=_compute_version(row, cells),
        )

    def _get_text_corrections(
        self, item: ReviewItem, text: str | None, answer: str | None
    ) -> dict[str, str]:
        """Returns the text and the answer by column, each only if it has to be saved as corrected.

        A value that the run was already trained with as a correction is saved again, because the
        audit has it but the dataset may not.
        """
        row = self._read_audit_row(item.position)
        applied_cells = self._verdict_file.applied_verdicts.get(item.qid, {})
        text_column = self.label_type.TEXT_COLUMN
        new_values = {
            text_column: item.text if text is None else format_text_cell(text_column, text)
        }
        if item.answer is not None:
            answer = item.answer if answer is None else format_text_cell("answer", answer)
            new_values["answer"] = _resolve_option(answer, row.options) if item.options else answer
        elif answer is not None:
            raise UserError("this label has no answer to correct")
        audit_values = {text_column: row.text, "answer": row.answer}
        return {
            column: value
            for column, value in new_values.items()
            if value != audit_values[column] or f"corrected_{column}" in applied_cells
        }

    def _get_window_corrections(
        self, item: ReviewItem, window: Sequence[float] | None, duration: float | None
    ) -> dict[str, str]:
        """Returns `start` and `end` under the same condition as `_get_text_corrections`, or {}."""
        if item.window is None:
            if window is not None:
                raise UserError("this label has no window to correct")
            return {}
        new_window = item.window if window is None else tuple(window)
        applied_cells = self._verdict_file.applied_verdicts.get(item.qid, {})
        was_corrected = any(column in applied_cells for column in CORRECTED_TIME_COLUMNS)
        if new_window and (new_window != item.original_window or was_corrected):
            return format_window_cells(new_window, duration)
        return {}

    def _save_verdict(self, item: ReviewItem, verdict_cells: RowCells) -> ReviewItem:
        """Replaces the verdict of `item`, and keeps the other cells of its row, such as notes."""
        previous_cells = self._verdict_file.verdicts_by_qid.get(item.qid)
        retained_cells = {
            column: value
            for column, value in (previous_cells or {}).items()
            if column != COPIED_FROM_COLUMN and not is_reviewer_column(column)
        }
        identity_cells = self._verdict_file.get_identity_cells(item.qid)
        self._verdict_file.save_verdict(
            item.qid, {**retained_cells, **identity_cells, **verdict_cells}
        )
        self._get_undo_stack(item.qid).append(previous_cells)
        return self._build_item(item.position)

    def _get_undo_stack(self, qid: str) -> list[RowCells | None]:
        """Returns the stack of `qid`. It starts empty again if the qid refers to a new label."""
        return self._undo_stacks[tuple(self._verdict_file.get_identity_cells(qid).values())]


def _get_corrected_window(row: AuditRow, cells: RowCells) -> WindowSeconds | None:
    if row.window is None:
        return None
    start, end = row.window
    return float(cells.get("corrected_start", start)), float(cells.get("corrected_end", end))


def _get_corrected_answer(row: AuditRow, cells: RowCells) -> str | None:
    """Returns the answer with any correction applied. An option's letter becomes its text."""
    answer = cells.get("corrected_answer", row.answer)
    if not (answer and row.options):
        return answer
    option_index = find_option_by_text_or_letter(answer, row.options)
    return answer if option_index is None else row.options[option_index]


def _compute_version(row: AuditRow, cells: RowCells) -> str:
    content = [row.video, row.text, row.window, select_verdict_cells(cells)]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _resolve_option(answer: str, options: Sequence[str]) -> str:
    """Returns the option whose text or letter is `answer`, or raises `UserError`."""
    option_index = find_option_by_text_or_letter(answer, options)
    if option_index is None:
        raise UserError(f"the answer must be one of the options, not {answer[:80]!r}")
    return options[option_index]
