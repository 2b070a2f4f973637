"""Assigns a unique qid to each annotation.

Predictions, review verdicts and text features are all joined to labels on the qid. In this module,
a row index is the index of a row among all rows of its file, including rejected ones.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from etils import epath

from core_jax.errors import UserError
from core_jax.io.records import Record
from core_jax.schema import Label, Moment, Pair, Qid

DUPLICATE_ROW_CAUSE = "a copy of an earlier row"


def read_file_qid(record: Record) -> Qid:
    """Returns the qid in `record`, or "" if it has none. A JSON integer remains an integer."""
    value = record["qid"]
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    return "" if isinstance(value, list | dict) else record.get_qid()


def assign_qids(
    file_qids: Sequence[Qid], videos: Sequence[str], row_indices: Sequence[int]
) -> list[Qid]:
    """Returns a qid for each row. If no row has one in the file, the qids are the row indices.

    A qid that occurs in several videos becomes `VIDEO_QID`, which is NExT-QA's key. If that applies
    to more than half of the rows, the file counts within each video, and all qids take that form.

    Args:
        file_qids: Each row's qid in the file, or "".
        videos: Each row's video id, or "".
        row_indices: Each row's index in the file.
    """
    if all(qid == "" for qid in file_qids):
        return list(row_indices)
    videos_by_qid = defaultdict(set)
    for qid, video in zip(file_qids, videos):
        if qid != "" and video:
            videos_by_qid[str(qid)].add(video)
    shared_mask = [len(videos_by_qid[str(qid)]) > 1 for qid in file_qids]
    counts_per_video = 2 * sum(shared_mask) > len(shared_mask)

    qids: list[Qid] = []
    for qid, video, row_index, is_shared in zip(file_qids, videos, row_indices, shared_mask):
        if qid == "":
            qids.append(make_row_qid(row_index))
        elif is_shared or counts_per_video:
            qids.append(f"{video}_{qid}")
        else:
            qids.append(qid)
    return qids


def describe_qid_changes(file_qids: Sequence[Qid], qids: Sequence[Qid]) -> str:
    """Returns a note for the log on how `qids` differ from `file_qids`, or "" if they do not."""
    if all(qid == "" for qid in file_qids):
        return "qids are positions from 0"
    changed_qids = [qid for file_qid, qid in zip(file_qids, qids) if qid != file_qid]
    if not changed_qids:
        return ""
    if len(changed_qids) == len(qids):
        return f"qids count within each video, and become VIDEO_QID, as in {changed_qids[0]}"
    return f"{len(changed_qids):,} empty or shared qid(s) are renamed, as in {changed_qids[0]}"


def make_row_qid(row_index: int) -> str:
    """Returns a qid for the row at `row_index`, which cannot collide with a numeric qid."""
    return f"row{row_index}"


def map_legacy_qids(file_qids: Sequence[Qid], qids_by_row: dict[int, Qid]) -> dict[str, Qid]:
    """Returns the current qid for each qid of dataset formats 1 to 3, or {} if they are the same.

    Those formats used the row indices if any qid in the file was repeated or empty.

    Args:
        file_qids: The qid of every row in the file, or "".
        qids_by_row: The current qids, by row index.
    """
    texts = [str(qid) for qid in file_qids]
    are_all_unique = all(texts) and len(set(texts)) == len(texts)
    if are_all_unique or not any(texts):
        return {}
    return {str(row_index): qid for row_index, qid in qids_by_row.items()}


def resolve_duplicate_qids(
    path: epath.PathLike, labels: dict[int, Label], errors: dict[int, str]
) -> dict[int, str]:
    """Resolves rows that repeat the qid of an earlier row, by modifying `labels` and `errors`.

    An exact copy is dropped. A row that differs only in its windows is merged into the earlier row.
    Any other row gets a new qid and an error.

    Args:
        path: The file, for the error message.
        labels: The label of each row, by row index.
        errors: The error message of each invalid row, by row index.

    Returns:
        By row index, the cause for each dropped row, and "" for each merged row.

    Raises:
        UserError: If more than one row, and more than a quarter of the rows, conflict.
    """
    first_row_by_qid: dict[str, int] = {}
    duplicate_rows: dict[int, str] = {}
    conflicting_qids: list[Qid] = []
    # Valid rows are visited first, so that they keep their qids.
    for row_index in sorted(labels, key=errors.__contains__):
        label = labels[row_index]
        first_row_index = first_row_by_qid.setdefault(str(label.qid), row_index)
        if first_row_index == row_index:
            continue
        first_label = labels[first_row_index]
        if first_label == label and first_label.ground_truth == label.ground_truth:
            duplicate_rows[row_index] = DUPLICATE_ROW_CAUSE
        elif row_index not in errors and (merged_label := _merge_windows(first_label, label)):
            labels[first_row_index] = merged_label
            duplicate_rows[row_index] = ""
        else:
            if row_index not in errors:
                errors[row_index] = f"its qid belongs to an earlier row: {label.qid}"
                conflicting_qids.append(label.qid)
            new_qid = make_row_qid(row_index)
            while first_row_by_qid.setdefault(new_qid, row_index) != row_index:
                new_qid += "_"
            labels[row_index] = _replace_qid(label, new_qid)
    if len(conflicting_qids) > max(1, len(labels) / 4):
        raise UserError(
            f"{path}: {len(conflicting_qids):,} of {len(labels):,} rows reuse the qid of another "
            f"text of their video, such as {conflicting_qids[0]}. Select the column of unique ids "
            "with --column qid=NAME, or number the rows with --column qid="
        )
    return duplicate_rows


def _replace_qid(label: Label, qid: Qid) -> Label:
    """Returns `label` with `qid`, and without the file's qid, so that no prediction joins on it."""
    if isinstance(label, Pair):
        return dataclasses.replace(label, qid=qid, source_qid="")
    return dataclasses.replace(label, qid=qid)


def _merge_windows(first: Label, second: Label) -> Label | None:
    """Returns one label with the windows or evidence of both, if they differ in nothing else."""
    field_name = "windows" if isinstance(first, Moment) else "evidence"
    windows = tuple(dict.fromkeys(getattr(first, field_name) + getattr(second, field_name)))
    changes: dict[str, Any] = {field_name: windows}
    merged_label = dataclasses.replace(first, **changes)
    if windows and merged_label == dataclasses.replace(second, **changes):
        return merged_label
    return None
