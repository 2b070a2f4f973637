"""The audit: a method's assessment of each training label, and the files that record it.

`audit.csv` lists the labels by descending noise score, with empty columns for a reviewer's
verdicts. `audit.jsonl` has the same rows and is never edited, so statistics are computed from it.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from core_jax.errors import UserError
from core_jax.io import files
from core_jax.io.option_parsing import add_letter_prefixes
from core_jax.io.records import normalize_qid, read_records
from core_jax.io.tables import format_csv
from core_jax.label_noise.audit_edits import find_overwritten_cells
from core_jax.label_noise.review import IRRELEVANT_VERDICT, is_reviewer_column
from core_jax.schema import Label, Moment, Pair, VerdictsByQid

# The label's query is not trained on, but its window still is.
QUERY_DROPPED_ACTION = "query dropped"
# The label has no target, such as a pair whose answer is too rare to be one of the model's.
NOT_TRAINED_ACTION = "not trained on"
# Whether injected noise made the label wrong. `audit.csv` omits it, so that reviews are blind.
MISMATCHED_COLUMN = "mismatched"
OPTION_SEPARATOR = " | "  # Between the options of a question in `audit.csv`.

logger = logging.getLogger(__name__)


class Audit(NamedTuple):
    """A method's assessment of the training labels. Each field has one entry per label.

    Attributes:
        suspicion: The noise score. Higher means that the label is more likely wrong.
        action: What the method did to the label, such as `kept` or `dropped`.
        windows: The moments as they were trained on, in fractions of the video, if they changed.
        answers: The answers as they were trained on, as indices like `target["answer"]`, if they
            changed.
    """

    suspicion: np.ndarray
    action: Sequence[str] | np.ndarray
    windows: Any = None
    answers: Any = None


def convert_fraction_to_count(fraction: float, label_count: int) -> int:
    """Returns floor(`fraction` * `label_count`), equally for a method and for its control."""
    return int(fraction * label_count + 1e-6)  # In floating point, 0.29 * 100 is just under 29.


def format_weight_actions(weights: np.ndarray) -> np.ndarray:
    """Returns the action `weight W` for each of `weights`, with two decimals."""
    return np.char.mod("weight %.2f", weights)


def build_audit_rows(
    audit: Audit,
    labels: Sequence[Label],
    task_columns: Sequence[Mapping[str, Any]],
    trained_mask: np.ndarray,
    verdicts: VerdictsByQid,
) -> list[dict[str, Any]]:
    """Returns the rows of an audit in their stored form, as values by column name.

    Labels that have no verdict come first, by descending noise score. The others repeat their
    verdicts, so that this audit alone can serve as the next review file.

    Args:
        audit: The method's assessment of `labels`.
        labels: The training labels.
        task_columns: For each label, the columns between its text and its verdict, from
            `Task.build_audit_columns`. `options`, if present, is a list of strings.
        trained_mask: False for each label that could not be trained on.
        verdicts: The verdicts that were applied before training. A label that one of them removed
            gets a row at the end.
    """
    reviewed_mask = np.array([str(label.qid) in verdicts for label in labels])
    rows = []
    for index in np.lexsort((-audit.suspicion, ~trained_mask, reviewed_mask)):
        label = labels[index]
        rows.append(
            {
                "qid": label.qid,
                "suspicion": float(f"{audit.suspicion[index]:.6g}"),
                "action": str(audit.action[index]) if trained_mask[index] else NOT_TRAINED_ACTION,
                "video": label.video,
                label.TEXT_COLUMN: label.text,
                **task_columns[index],
                **dict.fromkeys(("verdict", *label.CORRECTION_COLUMNS), ""),
                **verdicts.get(str(label.qid), {}),
            }
        )
    for qid, cells in verdicts.items():
        if cells["verdict"] == IRRELEVANT_VERDICT:
            rows.append({"qid": qid, "action": IRRELEVANT_VERDICT, **cells})
    return rows


def write_audit(
    csv_path: epath.Path, jsonl_path: epath.Path, rows: Sequence[Mapping[str, Any]]
) -> None:
    """Writes both files of an audit, unless they exist and the rows have not changed.

    Args:
        csv_path: The file for reviewers. If one has edited it, it is first copied to `STEM.N.csv`,
            and its verdicts are transferred to the new file.
        jsonl_path: The file that statistics are computed from.
        rows: The result of `build_audit_rows`.
    """
    if csv_path.exists() and _has_same_rows(jsonl_path, rows):
        return
    csv_rows = [dict(row) for row in rows]
    if csv_path.exists() and not is_audit_unedited(csv_path, jsonl_path):
        _transfer_verdicts(csv_path, csv_rows)
        backup_path = files.find_backup_path(csv_path)
        files.write_bytes(backup_path, csv_path.read_bytes())
        logger.warning("%s was edited, and is kept as %s", csv_path, backup_path.name)
    files.write_text(csv_path, _format_audit_csv(csv_rows))
    files.write_jsonl(jsonl_path, rows)


def is_audit_unedited(csv_path: epath.Path, jsonl_path: epath.Path) -> bool:
    """Returns whether `csv_path` has exactly the bytes that the rows of `jsonl_path` give."""
    try:
        return csv_path.read_bytes() == _format_audit_csv(files.read_jsonl(jsonl_path)).encode()
    except UserError, OSError, LookupError:
        return False


def _has_same_rows(jsonl_path: epath.Path, rows: Sequence[Mapping[str, Any]]) -> bool:
    """Returns whether `jsonl_path` holds `rows`, with options as lists or, if older, as text."""
    if not jsonl_path.exists():
        return False
    text = jsonl_path.read_text()
    return text == files.format_jsonl(rows) or text == files.format_jsonl(map(_join_options, rows))


def _join_options(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `row` with any list of options as one cell: `A. red | B. green`."""
    options = row.get("options")
    if not isinstance(options, list | tuple):
        return row
    return {**row, "options": OPTION_SEPARATOR.join(add_letter_prefixes(options))}


def _format_audit_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    header = [name for name in rows[0] if name != MISMATCHED_COLUMN]
    cells = ([row.get(name) for name in header] for row in map(_join_options, rows))
    return format_csv(header, cells)


def _transfer_verdicts(csv_path: epath.Path, rows: list[dict[str, Any]]) -> None:
    """Copies the reviewer's cells in `csv_path` to those `rows` that have the same qid and text.

    A verdict is not copied if its row has other times or another answer, as after an edit in place.
    """
    text_column = Moment.TEXT_COLUMN if Moment.TEXT_COLUMN in rows[0] else Pair.TEXT_COLUMN
    reviewer_columns = list(filter(is_reviewer_column, rows[0]))
    target_columns = rows[0].keys() & {"start", "end", "answer"}
    target_cells = {
        normalize_qid(str(row["qid"])): {name: row[name] for name in target_columns & row.keys()}
        for row in rows
    }
    try:
        edits = find_overwritten_cells(csv_path, lambda row: target_cells.get(row.get_qid(), {}))
        edited_qids = {edit.qid for edit in edits}
        required_columns = dict.fromkeys(("qid", text_column), ())
        edited_rows = read_records(csv_path, required_columns, dict.fromkeys(reviewer_columns, ()))
    except UserError:
        return  # The caller keeps a copy of the unreadable file.

    reviewer_cells = {}
    for edited_row in edited_rows:
        qid = normalize_qid(edited_row.fields["qid"])
        if qid not in edited_qids:
            cells = {name: edited_row.fields.get(name, "") for name in reviewer_columns}
            reviewer_cells[qid, edited_row.fields[text_column]] = cells
    for row in rows:
        cells = reviewer_cells.get((normalize_qid(str(row["qid"])), row[text_column]), {})
        if any(cells.values()):
            row.update(cells)
