"""Reads video durations, from a separate table or from a column of an annotation file."""

import contextlib
import enum
from collections.abc import Iterable, Sequence

from etils import epath

from core_jax.errors import UserError
from core_jax.io.records import InvalidFieldError, Record, RecordFile, read_records
from core_jax.io.video_ids import strip_video_extension
from data_prep.annotations.column_aliases import DURATION_ALIASES, VIDEO_ALIASES
from data_prep.annotations.columns import ColumnMap
from data_prep.annotations.windows import WindowRoles, get_raw_windows

MAX_DURATION_SECONDS = 1e7  # 115 days.
DURATION_TOLERANCE_SECONDS = 0.5  # The maximum difference between two durations of one video.
ROUNDING_TOLERANCE_SECONDS = 0.11  # The error in end - start, if both are rounded to 0.1 s.

_DURATION_TABLE_COLUMNS = {
    "video": (*VIDEO_ALIASES, "id"),
    "duration": (*DURATION_ALIASES, "length", "seconds", "duration_seconds", "duration_s"),
}


class DurationSemantics(enum.Enum):
    """What an annotation file's `duration` column contains. Each value is a note for the log."""

    VIDEO_SECONDS = ""
    WINDOW_LENGTH = "duration is end minus start, so it is not the video's"
    CLIP_COUNT = "duration counts clips of 2 s, as in Lighthouse's TVSum"


def read_durations(*paths: epath.PathLike) -> dict[str, float]:
    """Returns the duration in seconds by video id, from tables such as `Charades_v1_train.csv`.

    Args:
        *paths: Tables or JSON files with a video column and a duration column.

    Returns:
        The durations. An id with a video file extension is also listed without it.

    Raises:
        UserError: If a file has no usable row, or `collect_durations` refuses one.
    """
    records_by_file = [read_records(path, _DURATION_TABLE_COLUMNS) for path in paths]
    for path, records in zip(paths, records_by_file):
        if not collect_durations(records):
            raise UserError(
                f"{path}: no row has both a video and a duration. "
                "Write each duration as a positive number of seconds."
            )
    durations = collect_durations(record for records in records_by_file for record in records)
    durations_by_stem = {strip_video_extension(video): durations[video] for video in durations}
    return durations_by_stem | durations


def collect_durations(records: Iterable[Record]) -> dict[str, float]:
    """Returns the duration in seconds of each video for which `records` have a positive one.

    Raises:
        UserError: If a duration exceeds `MAX_DURATION_SECONDS`, or two for one video disagree.
    """
    durations: dict[str, float] = {}
    for record in records:
        try:
            video = record.get_id("video")
            duration = round(record.parse_seconds(record["duration"]), 3)
        except InvalidFieldError:
            continue  # If the duration is required, the video's labels are rejected later.
        if duration > MAX_DURATION_SECONDS:
            raise UserError(
                f"{record.source_location}: a duration above the limit of "
                f"{MAX_DURATION_SECONDS:.0f} s. Write durations in seconds."
            )
        if not video or duration <= 0:
            continue
        earlier_duration = durations.setdefault(video, duration)
        if abs(earlier_duration - duration) > DURATION_TOLERANCE_SECONDS:
            raise UserError(
                f"{record.source_location}: video {video} lasts {duration:g} s here and "
                f"{earlier_duration:g} s in an earlier row. Write the duration of the whole video "
                "in each of its rows."
            )
    return durations


def drop_non_numeric_duration(file: RecordFile, columns: ColumnMap) -> ColumnMap:
    """Returns `columns` without the `duration` role if its values in `file` contain no digit.

    Video-MME's durations are words, such as `short`.
    """
    if "duration" not in columns:
        return columns
    values = file.get_values(columns.get_column_name("duration"))
    texts = [str(value) for value in values if value is not None]
    has_digits = any(character.isdigit() for text in texts for character in text)
    return columns if has_digits or not texts else columns.drop_roles(["duration"])


def detect_duration_semantics(
    records: Sequence[Record], columns: ColumnMap, *window_roles: WindowRoles
) -> DurationSemantics:
    """Returns whether the `duration` column is the length of the window or of the video.

    It is `WINDOW_LENGTH` if it equals end - start in more than half of the rows that start after 0.

    Args:
        records: All rows of the file.
        columns: Their roles. A duration that `--column` selected is always the video's.
        *window_roles: The windows to compare it with.
    """
    if "duration" not in columns or "duration" in columns.explicit_roles:
        return DurationSemantics.VIDEO_SECONDS
    if any(_is_duration_window_length(records, roles) for roles in window_roles):
        return DurationSemantics.WINDOW_LENGTH
    return DurationSemantics.VIDEO_SECONDS


def _is_duration_window_length(records: Sequence[Record], roles: WindowRoles) -> bool:
    matches = []
    for record in records:
        with contextlib.suppress(InvalidFieldError):
            raw_windows = get_raw_windows(record, roles)
            if not raw_windows:
                continue
            start, end = map(record.parse_seconds, raw_windows[0])
            duration = record.parse_seconds(record["duration"])
            # A window that starts at 0 may be as long as its video, which proves nothing.
            if start > ROUNDING_TOLERANCE_SECONDS:
                matches.append(abs(end - start - duration) <= ROUNDING_TOLERANCE_SECONDS)
    return 2 * sum(matches) > len(matches)
