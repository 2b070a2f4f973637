"""Reads and writes a run's `verdicts.csv`, which training never modifies or deletes.

The file also receives a copy of every *external* verdict, so that it is sufficient as the only
input of `--review`. External verdicts have three sources, in increasing order of precedence:

1. The verdicts that the run was trained with, which its audit records.
2. The verdicts that were added to the run's `labels.review` file after training began.
3. The verdicts that a user typed into the run's `audit.csv`.

A verdict that was entered in the app takes precedence over all three.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from core_jax.errors import UserError
from core_jax.io.records import Record
from core_jax.label_noise.audit_edits import require_no_overwritten_cells
from core_jax.label_noise.review import is_reviewer_column, is_row_for_label, iterate_verdict_rows
from core_jax.schema import Label
from data_prep.features.cache import get_file_signature
from vidsift.runs.audit_reader import AuditReader, get_audit_path, read_verdict_rows
from vidsift.runs.directory import RunDirectory
from vidsift.serve.csv_store import CsvStore, RowCells, RowsByQid

# The column that names the source of an external verdict. It is empty for one entered in the app.
COPIED_FROM_COLUMN = "copied_from"
_EARLIER_REVIEW_SOURCE = "an earlier review"

_FileSignature = tuple[int, ...]


class VerdictFile:
    """A run's audit and all verdicts on it, as of the last reload. It is not thread-safe.

    Args:
        run: A run that has an audit.
        label_type: The class of the run's labels.

    Attributes:
        path: The run's `verdicts.csv`.
        audit_reader: The run's audit.
        applied_verdicts: The verdict cells that the run was trained with, by qid.
        external_verdicts: The rows of the external verdicts, by qid.
        verdicts_by_qid: The rows of all verdicts that are in effect, with the most recent last.
    """

    def __init__(self, run: RunDirectory, label_type: type[Label]) -> None:
        self.path = Path(run.verdicts_path)
        self._run = run
        self._label_type = label_type
        self._audit_csv_path = Path(run.audit_csv_path)
        header = (
            "qid",
            "video",
            label_type.TEXT_COLUMN,
            "verdict",
            *label_type.CORRECTION_COLUMNS,
            COPIED_FROM_COLUMN,
        )
        self._store = CsvStore(self.path, header, self._parse_rows)
        self.verdicts_by_qid: RowsByQid = {}
        self._stored_rows: RowsByQid | None = (
            None  # The file's rows, or None until they are merged.
        )
        self._has_mismatched_labels = False  # Whether the file was written for another dataset.
        self._audit_signature: _FileSignature | None = None
        self._source_signatures: list[_FileSignature | None] = []
        self.reload_changed_files()

    @property
    def warning_messages(self) -> list[str]:
        """Descriptions of the verdicts that are on disk but not in effect."""
        return [*self._source_warnings, *self._merge_warnings]

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Locks the file against other writers, and reloads whatever has changed."""
        with self._store.acquire_lock():
            self.reload_changed_files()
            yield

    def save_verdict(self, qid: str, cells: RowCells | None) -> None:
        """Sets the row of `qid` to `cells`, or removes it for None. Call it in `acquire_lock`."""
        verdicts = dict(self.verdicts_by_qid)
        verdicts.pop(qid, None)  # The most recent verdict is last.
        if cells:
            verdicts[qid] = cells
        self._write_verdicts(verdicts)

    def write_external_verdicts(self) -> None:
        """Rewrites the file if it differs from the verdicts that are in effect."""
        if self.verdicts_by_qid != self._stored_rows:
            with self.acquire_lock():
                self._write_verdicts(self.verdicts_by_qid)

    def get_identity_cells(self, qid: str) -> dict[str, str]:
        """Returns the qid, video and text of the label `qid`, by which `--review` verifies it."""
        row = self.audit_reader[self.audit_reader.index_by_qid[qid]]
        return {"qid": qid, "video": row.video, self._label_type.TEXT_COLUMN: row.text}

    def reload_changed_files(self) -> None:
        """Reloads the audit, the external verdicts and the file, if they have changed."""
        audit_signature = get_file_signature(Path(get_audit_path(self._run)))
        if audit_signature != self._audit_signature:
            self._load_audit()
            self._audit_signature = audit_signature
        source_signatures = [
            audit_signature,
            _get_optional_signature(self._audit_csv_path),
            _get_optional_signature(self._review_path),
        ]
        if source_signatures != self._source_signatures:
            self._load_external_verdicts()
            self._source_signatures = source_signatures
            self._stored_rows = None
        stored_rows = self._store.read_rows()
        if stored_rows is not self._stored_rows:
            self._merge_verdicts(stored_rows)

    def _write_verdicts(self, verdicts: RowsByQid) -> None:
        self._store.write_rows(verdicts, keep_backup=self._has_mismatched_labels)
        self._stored_rows = verdicts
        self.verdicts_by_qid = verdicts
        self._has_mismatched_labels = False
        self._merge_warnings = self._build_merge_warnings()

    def _load_audit(self) -> None:
        self.audit_reader = AuditReader(self._run)
        self.applied_verdicts = {
            row.qid: row.reviewer_cells for row in self.audit_reader.iterate_reviewed_rows()
        }
        self._review_path = self._get_review_path()

    def _get_review_path(self) -> Path | None:
        """Returns the run's `labels.review`, unless it is unset, relative or a file of this run."""
        path = Path(self._run.read_manifest().config["labels"]["review"] or "")
        if not path.is_absolute() or path in (self.path, self._audit_csv_path):
            return None
        return path

    def _load_external_verdicts(self) -> None:
        """Sets `external_verdicts`. A source that is invalid is skipped with a warning."""
        self._source_warnings: list[str] = []
        try:
            review_verdicts = self._read_review_verdicts()
        except UserError as error:
            review_verdicts = {}
            self._source_warnings.append(
                f"Verdicts added after training began are ignored: {error}"
            )
        audit_csv_name = self._audit_csv_path.name
        try:
            self._audit_csv_verdicts = self._read_audit_csv_verdicts()
        except UserError as error:
            self._audit_csv_verdicts = {}
            self._source_warnings.append(f"All verdicts in {audit_csv_name} are ignored: {error}")

        sources = [
            (_EARLIER_REVIEW_SOURCE, self.applied_verdicts),
            (_EARLIER_REVIEW_SOURCE, self._drop_applied_verdicts(review_verdicts)),
            (audit_csv_name, self._drop_applied_verdicts(self._audit_csv_verdicts)),
        ]
        self.external_verdicts: RowsByQid = {
            qid: {**self.get_identity_cells(qid), **cells, COPIED_FROM_COLUMN: source_name}
            for source_name, verdicts in sources
            for qid, cells in verdicts.items()
        }

    def _drop_applied_verdicts(self, verdicts: RowsByQid) -> RowsByQid:
        """Returns those of `verdicts` that differ from what the run was trained with."""
        return {
            qid: cells for qid, cells in verdicts.items() if cells != self.applied_verdicts.get(qid)
        }

    def _read_review_verdicts(self) -> RowsByQid:
        """Returns the current verdicts in the `labels.review` file that match this run's labels."""
        if self._review_path is None or not self._review_path.exists():
            return {}
        rows = self._read_source_rows(self._review_path)
        return {qid: cells for qid, cells, record in rows if self._matches_audit(qid, record)}

    def _read_audit_csv_verdicts(self) -> RowsByQid:
        """Returns the verdicts in `audit.csv`. Raises `UserError` if one is on an unknown label."""
        if not self._audit_csv_path.exists():
            return {}
        verdicts = {}
        for qid, cells, record in self._read_source_rows(self._audit_csv_path):
            if not self._matches_audit(qid, record):
                raise UserError(
                    f"its qid {qid} is not in this run's audit, or has a different text"
                )
            verdicts[qid] = cells
        return verdicts

    def _read_source_rows(self, path: Path) -> list[tuple[str, dict[str, str], Record]]:
        """Returns (qid, verdict cells, record) for each verdict, validated as by `--review`."""
        rows = [
            (self._resolve_qid(record), cells, record)
            for _, cells, record in read_verdict_rows(path, self._label_type)
        ]
        if any(cells != self.applied_verdicts.get(qid) for qid, cells, _ in rows):
            require_no_overwritten_cells(path)
        return rows

    def _merge_verdicts(self, stored_rows: RowsByQid) -> None:
        """Sets `verdicts_by_qid` from the file's `stored_rows` and the external verdicts.

        A row whose qid is not in the audit is kept unchanged. But if any qid now refers to a
        different label, the directory holds a run on another dataset. Then only the rows that match
        the audit are used, and the next write makes a backup of the file.
        """
        known_qids = stored_rows.keys() & self.audit_reader.index_by_qid.keys()
        matching_qids = {
            qid for qid in known_qids if self._matches_audit(qid, Record(stored_rows[qid], ""))
        }
        self._has_mismatched_labels = matching_qids != known_qids
        valid_rows = stored_rows
        if self._has_mismatched_labels:
            valid_rows = {qid: cells for qid, cells in stored_rows.items() if qid in matching_qids}
        # An external verdict replaces an earlier copy, but not a verdict entered in the app.
        external_rows = {
            qid: cells
            for qid, cells in self.external_verdicts.items()
            if qid not in valid_rows or COPIED_FROM_COLUMN in valid_rows[qid]
        }
        other_rows = {qid: cells for qid, cells in valid_rows.items() if qid not in external_rows}
        self._stored_rows = stored_rows
        self.verdicts_by_qid = external_rows | other_rows
        self._merge_warnings = self._build_merge_warnings()
        if self._has_mismatched_labels:
            self._merge_warnings.append(
                f"{len(stored_rows) - len(valid_rows):,} of the verdicts in {self.path.name} are "
                "on labels that this run does not have. They are kept in a numbered backup."
            )

    def _build_merge_warnings(self) -> list[str]:
        """Returns warnings about overridden verdicts in `audit.csv`, and about unknown qids."""
        warnings = []
        overridden_count = sum(
            cells != select_verdict_cells(self.verdicts_by_qid.get(qid, {}))
            for qid, cells in self._drop_applied_verdicts(self._audit_csv_verdicts).items()
        )
        if overridden_count:
            warnings.append(
                f"{self._audit_csv_path.name} has a different verdict on {overridden_count:,} of "
                "the labels reviewed in the app. The app's verdicts are used."
            )
        # The run may have excluded these labels, or a spreadsheet may have reformatted their qids.
        unknown_qids = [
            qid for qid in self.verdicts_by_qid if qid not in self.audit_reader.index_by_qid
        ]
        if unknown_qids:
            warnings.append(
                f"{len(unknown_qids):,} of the verdicts in {self.path.name} have a qid that is not "
                f"in the audit, such as {unknown_qids[0]}. They stay in the file."
            )
        return warnings

    def _resolve_qid(self, record: Record) -> str:
        """Returns the qid of `record`. `1.0` means `1`, unless the audit has the qid `1.0`."""
        raw_qid = record.get_id("qid")
        return raw_qid if raw_qid in self.audit_reader.index_by_qid else record.get_qid()

    def _matches_audit(self, qid: str, record: Record) -> bool:
        """Returns whether the audit has `qid`, with the video and text that `record` states."""
        if qid not in self.audit_reader.index_by_qid:
            return False
        row = self.audit_reader[self.audit_reader.index_by_qid[qid]]
        label = self._label_type(qid, row.video, row.text)
        return is_row_for_label(record, label, label.text)

    def _parse_rows(self, text: str) -> RowsByQid:
        """Parses the text of `verdicts.csv`, including any columns that users added."""
        text_column = self._label_type.TEXT_COLUMN
        rows = {}
        for _, verdict_cells, record in iterate_verdict_rows(self.path, self._label_type, text):
            qid = self._resolve_qid(record)
            identity_cells = {
                "qid": qid,
                "video": record.get_id("video"),
                text_column: record.get_text(text_column),
            }
            user_cells = {name: value for name, value in record.unmapped_fields.items() if value}
            rows[qid] = identity_cells | verdict_cells | user_cells
        return rows


def select_verdict_cells(cells: RowCells) -> RowCells:
    """Returns the `verdict` and `corrected_*` entries of `cells`."""
    return {name: value for name, value in cells.items() if is_reviewer_column(name)}


def _get_optional_signature(path: Path | None) -> _FileSignature | None:
    return get_file_signature(path) if path and path.exists() else None
