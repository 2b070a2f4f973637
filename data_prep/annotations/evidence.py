"""Reads a question's evidence: the windows of the video that show its answer.

The evidence is in the question's own row or, as in NExT-GQA, in a separate file. That file is
`gsub_val.json` for the questions in `val.csv`.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from core_jax.errors import UserError
from core_jax.io import files
from core_jax.io.records import InvalidFieldError, Record
from core_jax.io.video_ids import look_up_video
from core_jax.schema import WindowSeconds
from data_prep.annotations.windows import WindowRoles, parse_window_list, parse_windows

EVIDENCE_ROLES = {
    "evidence_start": ("evidence_start",),
    "evidence_end": ("evidence_end",),
    "evidence_windows": ("evidence_windows", "windows", "relevant_windows", "timestamps"),
}
EVIDENCE_WINDOW_ROLES = WindowRoles("evidence_windows", "evidence_start", "evidence_end")
EVIDENCE_FILENAME_MARKER = "gsub_"
MAX_LISTED_ROWS = 10

# The field in which `merge_evidence_file` stores a record's parsed windows.
_MERGED_EVIDENCE_FIELD = "merged_evidence"

logger = logging.getLogger(__name__)


def read_evidence(record: Record) -> tuple[WindowSeconds, ...]:
    """Returns the evidence of `record` in seconds, or raises `InvalidFieldError`.

    Windows from a separate evidence file take precedence over those in the row.
    """
    return record[_MERGED_EVIDENCE_FIELD] or parse_windows(record, EVIDENCE_WINDOW_ROLES)


def log_invalid_evidence(error_messages: Sequence[str]) -> None:
    """Logs a warning that lists `error_messages`, one for each question with invalid evidence."""
    if not error_messages:
        return
    lines = list(error_messages[:MAX_LISTED_ROWS])
    if len(error_messages) > MAX_LISTED_ROWS:
        lines.append(f"and {len(error_messages) - MAX_LISTED_ROWS:,} more")
    logger.warning(
        "%s question(s) are kept without their evidence:\n    %s",
        f"{len(error_messages):,}",
        "\n    ".join(lines),
    )


def merge_evidence_file(path: epath.PathLike, records: list[Record]) -> list[Record]:
    """Adds the evidence and durations of a `gsub_` file, if the directory of `path` has one.

    Args:
        path: The question file.
        records: Its rows.

    Returns:
        The records, in the same order, for `read_evidence`.

    Raises:
        UserError: If the evidence file is malformed.
    """
    questions_path = epath.Path(path)
    evidence_path = _find_evidence_file(questions_path)
    if evidence_path is None:
        return records
    entries = files.read_json(evidence_path)
    if not isinstance(entries, dict) or not all(map(_is_video_entry, entries.values())):
        raise UserError(
            f"{evidence_path}: expected an entry for each video, with a `location` by qid, as in "
            '{"VIDEO": {"location": {"QID": [[start, end]]}}}'
        )
    records = [_merge_entry(record, entries, evidence_path) for record in records]
    matched_count = sum(bool(record[_MERGED_EVIDENCE_FIELD]) for record in records)
    logger.log(
        logging.INFO if matched_count else logging.WARNING,
        "%s has the evidence for %s of the %s questions in %s",
        evidence_path,
        f"{matched_count:,}",
        f"{len(records):,}",
        questions_path.name,
    )
    return records


def find_questions_file(path: epath.PathLike) -> epath.PathLike:
    """Returns the question table that belongs to `path` if that is a `gsub_` file, or else `path`.

    Raises:
        UserError: If that table does not exist.
    """
    file = epath.Path(path)
    if EVIDENCE_FILENAME_MARKER not in file.name or file.suffix != ".json":
        return path
    questions_path = file.with_name(f"{_get_questions_stem(file)}.csv")
    if not questions_path.exists():
        raise UserError(f"{path} contains only evidence. Put its questions in {questions_path}")
    return questions_path


def _find_evidence_file(questions_path: epath.Path) -> epath.Path | None:
    candidates = questions_path.parent.glob(f"*{EVIDENCE_FILENAME_MARKER}*.json")
    matches = [path for path in candidates if _get_questions_stem(path) == questions_path.stem]
    return min(matches, default=None)


def _get_questions_stem(evidence_path: epath.Path) -> str:
    return evidence_path.stem.replace(EVIDENCE_FILENAME_MARKER, "", 1)


def _is_video_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("location"), dict)


def _merge_entry(record: Record, entries: Mapping[str, Any], evidence_path: epath.Path) -> Record:
    """Returns `record` with the windows and the duration from its video's entry."""
    try:
        video = record.get_id("video")
        file_qid = record.get_id("qid")
    except InvalidFieldError:
        return record  # The parser reports an invalid video later.
    entry = look_up_video(video, entries)
    if not entry:
        return record
    source_location = f"{evidence_path}, entry {video}, qid {file_qid}"
    raw_windows = entry["location"].get(record.get_qid()) or []
    fields = {
        **record.fields,
        _MERGED_EVIDENCE_FIELD: _parse_published_windows(raw_windows, source_location),
        "duration": record["duration"] or entry.get("duration"),
    }
    return dataclasses.replace(record, fields=fields)


def _parse_published_windows(value: Any, source_location: str) -> tuple[WindowSeconds, ...]:
    """Returns the windows without requiring 0 <= start < end, as NExT-GQA's scorer reads them."""
    record = Record({}, source_location)
    try:
        return tuple(
            (record.parse_seconds(start), record.parse_seconds(end))
            for start, end in parse_window_list(value)
        )
    except InvalidFieldError as error:
        raise UserError(
            f"{source_location}: {error}. Write the windows as [[start, end], ...] in seconds."
        ) from None
