"""Reads moment annotations.

There are three layouts:

- Rows with one query each: tables, JSON, JSON Lines (as in Lighthouse) and Parquet.
- Charades-STA's lines, `VIDEO START END##QUERY`.
- JSON keyed by video, as in ActivityNet Captions, Charades-CD, Charades-CG and TACoS.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from etils import epath

from core_jax.errors import UserError
from core_jax.io import files
from core_jax.io.records import (
    MISSING_TIME_CAUSE,
    InvalidFieldError,
    Record,
    RecordFile,
    is_json,
    is_parquet,
    iterate_json_items,
    parse_table_file,
    read_parquet_file,
)
from core_jax.io.timestamps import detect_decimal_mark
from core_jax.schema import DEFAULT_RATED_CLIP_SECONDS, SALIENCY_FIELD, Moment, WindowSeconds
from data_prep.annotations import column_aliases, durations, saliency
from data_prep.annotations.annotation_set import AnnotationSet, select_split_records
from data_prep.annotations.columns import (
    ColumnMap,
    ColumnOverrides,
    get_header_columns,
    select_columns,
)
from data_prep.annotations.durations import DurationSemantics
from data_prep.annotations.windows import WindowRoles, parse_windows

MOMENT_ROLES = {
    "qid": ("qid", *column_aliases.QID_ALIASES),
    "video": ("video", *column_aliases.VIDEO_ALIASES),
    "query": ("query", *column_aliases.QUERY_ALIASES),
    "start": ("start", *column_aliases.START_ALIASES),
    "end": ("end", *column_aliases.END_ALIASES),
    "windows": ("windows", *column_aliases.WINDOWS_ALIASES),
    "saliency": (SALIENCY_FIELD,),
    "duration": column_aliases.DURATION_ALIASES,
    "split": ("split", *column_aliases.SPLIT_ALIASES),
}

_WINDOW_ROLES = WindowRoles("windows", "start", "end")
_GROUND_TRUTH_ROLES = (*_WINDOW_ROLES, "saliency")
# The field that holds the error message of a row that is malformed in its layout.
_LAYOUT_ERROR_FIELD = "layout_error"
# In a file that is keyed by video, the column that is added for the key of each entry.
_KEY_COLUMN = "(key)"
_KEYED_ROLES = {
    "video": (_KEY_COLUMN,),
    "query": ("sentences",),
    "windows": ("timestamps",),
    "saliency": (SALIENCY_FIELD,),
    "duration": column_aliases.DURATION_ALIASES,
    "fps": ("fps",),
    "frame_count": ("num_frames",),
}
_STA_COLUMNS = ("video", "start", "end", "query")
_STA_LINE_PATTERN = re.compile(r"^[^\n#]{0,500}[^\s#]([ \t]+[-\d.,:]+){2}[ \t]*##", re.MULTILINE)
_STA_DETECTION_LENGTH = 10_000  # A Charades-STA file has a valid line within this many characters.


@dataclass(frozen=True)
class MomentParser:
    """The `AnnotationParser` of one moment file.

    Attributes:
        columns: The column of each role.
        is_labeled: Whether the rows have windows or ratings.
        has_windows: False if the file has ratings and no windows.
        duration_semantics: What the `duration` column contains.
    """

    columns: ColumnMap
    is_labeled: bool
    has_windows: bool
    duration_semantics: DurationSemantics

    def parse_label(self, record: Record) -> Moment:
        """Returns the moment in `record`, with qid 0, or raises `InvalidFieldError`."""
        fields = record.parse_extra_fields()
        windows: tuple[WindowSeconds, ...] = ()
        if self.is_labeled:
            if record[_LAYOUT_ERROR_FIELD]:
                raise InvalidFieldError(record[_LAYOUT_ERROR_FIELD])
            fields |= self._read_ratings(record, fields)
        if self.is_labeled and self.has_windows:
            windows = parse_windows(record, _WINDOW_ROLES, record["fps"] or 1.0)
            if not windows:
                raise InvalidFieldError(MISSING_TIME_CAUSE)
        video = record.get_required_id("video")
        query = record.get_required_text("query")
        return Moment(0, video, query, windows, fields=fields)

    def parse_partial_label(self, record: Record) -> Moment:
        """Returns a moment with only the video, query and domain of the rejected `record`."""
        extra_fields = record.parse_extra_fields()
        fields = {"domain": extra_fields["domain"]} if "domain" in extra_fields else {}
        video = record.get_optional_id("video")
        query = record.get_optional_id("query")
        return Moment(0, video, query, fields=fields)

    def log_detected_format(self, qid_note: str) -> None:
        """Logs the roles, `qid_note`, the unit of the times and the meaning of `duration`."""
        notes = [qid_note]
        if self.is_labeled and self.has_windows:
            notes.append("times in frames" if "fps" in self.columns else "times in seconds")
        notes.append(self.duration_semantics.value)
        other_used_names = saliency.SALIENCY_METADATA_KEYS if "saliency" in self.columns else ()
        self.columns.log_roles(notes, other_used_names)

    def _read_ratings(self, record: Record, extra_fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the saliency fields of `record`. They are optional if the file has windows."""
        if record["saliency"] in (None, []):
            if not self.has_windows:
                raise InvalidFieldError("no saliency, where other rows have it")
            return {}
        fields = saliency.read_ratings(record, extra_fields)
        if self.duration_semantics is DurationSemantics.CLIP_COUNT:
            fields["clip_seconds"] = DEFAULT_RATED_CLIP_SECONDS
        return fields


def read_moment_annotations(
    path: epath.PathLike,
    split: str | None = None,
    allow_unlabeled: bool = False,
    overrides: ColumnOverrides | None = None,
) -> AnnotationSet:
    """Returns the moments of an annotation file, and its rejected rows.

    Args:
        path: A file in any of this module's layouts.
        split: The value that selects rows, if the file has a `split` column with several.
        allow_unlabeled: Whether to accept a split in which no row has windows or ratings.
        overrides: The user's `--column` options.

    Raises:
        UserError: If the file as a whole is unreadable or ambiguous.
    """
    optional_roles = _GROUND_TRUTH_ROLES if allow_unlabeled else ()
    columns, records = _read_records(path, overrides or {}, optional_roles)
    has_windows = _has_values(records, _WINDOW_ROLES)
    has_ratings = _has_values(records, ["saliency"])
    is_labeled = True
    if allow_unlabeled:
        is_labeled = _has_values(select_split_records(path, records, split), _GROUND_TRUTH_ROLES)
    if is_labeled and not has_ratings and "windows" not in columns:
        columns.require_roles(MOMENT_ROLES, "start", "end")

    semantics = durations.detect_duration_semantics(records, columns, _WINDOW_ROLES)
    if not has_windows and saliency.is_duration_clip_count(records, columns):
        semantics = DurationSemantics.CLIP_COUNT
    if semantics is DurationSemantics.WINDOW_LENGTH:
        records = [_replace_fields(record, duration=None) for record in records]
    video_durations = durations.collect_durations(records)
    if semantics is DurationSemantics.CLIP_COUNT:
        video_durations = {
            video: clip_count * DEFAULT_RATED_CLIP_SECONDS
            for video, clip_count in video_durations.items()
        }
    parser = MomentParser(columns, is_labeled, has_windows or not has_ratings, semantics)
    return AnnotationSet.from_records(records, parser, video_durations, split)


def _read_records(
    path: epath.PathLike, overrides: ColumnOverrides, optional_roles: Sequence[str]
) -> tuple[ColumnMap, list[Record]]:
    """Detects the layout of the file, and returns its roles and a record for each annotation."""
    if is_parquet(path):
        return _assign_roles(read_parquet_file(path), overrides, optional_roles)
    text = files.read_text(path)
    if is_json(text, path):
        items = list(iterate_json_items(text, path))
        objects = [item for _, item in items]
        if objects and all(map(_is_keyed_by_video, objects)):
            return _read_keyed_records(path, objects, overrides, optional_roles)
        return _assign_roles(RecordFile.from_objects(path, items), overrides, optional_roles)
    if match := _STA_LINE_PATTERN.search(text, 0, _STA_DETECTION_LENGTH):
        columns_by_role = {name: (name,) for name in _STA_COLUMNS}
        columns = ColumnMap(path, _STA_COLUMNS, columns_by_role, frozenset(overrides))
        leading_line_count = text.count("\n", 0, match.start())
        return columns, list(_parse_sta_lines(text, path, leading_line_count))
    header_columns = get_header_columns(MOMENT_ROLES, overrides, "video", "query")
    return _assign_roles(parse_table_file(text, path, header_columns), overrides, optional_roles)


def _assign_roles(
    file: RecordFile, overrides: ColumnOverrides, optional_roles: Sequence[str]
) -> tuple[ColumnMap, list[Record]]:
    """Returns the roles and the records of a file that has one query in each row."""
    columns = select_columns(file, MOMENT_ROLES, overrides, optional_roles)
    columns.require_roles(MOMENT_ROLES, "video", "query")
    columns = durations.drop_non_numeric_duration(file, columns)
    records = file.to_records(columns.columns_by_role)
    # A list of windows takes precedence over a start and an end, unless `--column` selected those.
    if columns.explicit_roles & {"start", "end"} and "windows" not in columns.explicit_roles:
        columns = columns.drop_roles(["windows"])
    elif any(record["windows"] is not None and record["start"] is not None for record in records):
        columns = columns.drop_roles(["start", "end"])
    elif not _has_values(records, _GROUND_TRUTH_ROLES) and (
        ratings_column := saliency.find_ratings_column(file)
    ):
        columns_by_role = {**columns.columns_by_role, "saliency": (ratings_column,)}
        columns = dataclasses.replace(columns, columns_by_role=columns_by_role)
    else:
        return columns, records
    return columns, file.to_records(columns.columns_by_role)


def _has_values(records: Sequence[Record], roles: Sequence[str]) -> bool:
    return any(record[role] not in (None, []) for record in records for role in roles)


def _replace_fields(record: Record, **fields: Any) -> Record:
    return dataclasses.replace(record, fields={**record.fields, **fields})


def _parse_sta_lines(text: str, path: epath.PathLike, leading_line_count: int) -> Iterator[Record]:
    """Yields a record for each line such as `AO8RW 0.0 6.9##a person puts a book on a shelf.`

    `leading_line_count` lines precede the first valid one. A title among them is skipped. A
    malformed annotation gets a record, so that it does not shift the qids of later lines.
    """
    lines = [line.strip().lstrip("\ufeff").partition("##") for line in text.split("\n")]
    prefixes = [prefix.rsplit(maxsplit=2) for prefix, _, _ in lines]  # [video, start, end]
    decimal_mark = detect_decimal_mark(time for prefix in prefixes for time in prefix[1:])
    for line_number, (prefix, (_, separator, query)) in enumerate(zip(prefixes, lines), 1):
        is_blank = not prefix and not separator
        is_title = line_number <= leading_line_count and not _is_sta_annotation(prefix, separator)
        if is_blank or is_title:
            continue
        fields = dict(zip(_STA_COLUMNS, prefix), query=query)
        if len(prefix) < 3 or not separator:
            fields[_LAYOUT_ERROR_FIELD] = "not of the form VIDEO START END##QUERY"
        yield Record(fields, f"{path}, line {line_number}", decimal_mark)


def _is_sta_annotation(prefix: list[str], separator: str) -> bool:
    """Returns whether a malformed line has text before `##`, or two consecutive numbers."""
    if prefix and separator:
        return True
    return len(prefix) == 3 and bool(re.search(r"\s[\d.]+\s+[\d.]+\b", " ".join(prefix)))


def _is_keyed_by_video(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(entry, dict) for entry in item.values())


def _read_keyed_records(
    path: epath.PathLike,
    objects: Sequence[dict[str, Any]],
    overrides: ColumnOverrides,
    optional_roles: Sequence[str],
) -> tuple[ColumnMap, list[Record]]:
    """Returns the roles and the records of `{video: {"timestamps": ..., "sentences": ...}}`."""
    items = (
        (f"{path}, entry {video}", {_KEY_COLUMN: video, **entry})
        for entries in objects
        for video, entry in entries.items()
    )
    file = RecordFile.from_objects(path, items)
    columns = select_columns(file, _KEYED_ROLES, overrides, optional_roles)
    # The times are frame numbers only in TACoS's layout, which has `num_frames` and no duration.
    if "duration" in columns or "frame_count" not in columns:
        columns = columns.drop_roles(["fps", "frame_count"])
    records: list[Record] = []
    for entry in file.to_records(columns.columns_by_role):
        if not isinstance(entry["query"], list) or not isinstance(entry["windows"] or [], list):
            entry_name = entry.source_location.removeprefix(f"{path}, ")
            raise columns.make_error(
                f"{entry_name}: expected the lists `timestamps` and `sentences`",
                "Select other lists with --column windows=NAME and --column query=NAME",
            )
        if "frame_count" in columns:
            entry = _convert_frame_count(entry)
        records.extend(_split_entry(entry))
    if not optional_roles:
        columns.require_roles(_KEYED_ROLES, "saliency" if "saliency" in columns else "windows")
    return columns, records


def _convert_frame_count(entry: Record) -> Record:
    """Returns `entry` with a numeric `fps`, and with the duration `frame_count / fps`."""
    try:
        fps = entry.parse_seconds(entry["fps"])
        duration = entry.parse_seconds(entry["frame_count"]) / fps
    except InvalidFieldError, ZeroDivisionError:
        raise UserError(
            f"{entry.source_location}: `fps` and `num_frames` must be positive numbers"
        ) from None
    return _replace_fields(entry, fps=fps, duration=duration)


def _split_entry(entry: Record) -> Iterator[Record]:
    """Yields a record for each sentence in the entry of one video."""
    sentences = entry["query"]
    windows = [None] * len(sentences) if entry["windows"] is None else entry["windows"]
    video_fields = dict(entry.fields)
    if len(windows) != len(sentences):  # No window can be paired with its sentence.
        video_fields[_LAYOUT_ERROR_FIELD] = (
            f"lists of unequal length: {len(windows)} times, {len(sentences)} sentences"
        )

    def get_sentence_value(value: Any, index: int) -> Any:
        """Returns `value[index]` if it has an item for each sentence, or else all of `value`."""
        has_item_per_sentence = isinstance(value, list) and len(value) == len(sentences)
        return value[index] if has_item_per_sentence and index < len(value) else value

    for index, (window, sentence) in enumerate(itertools.zip_longest(windows, sentences)):
        fields = {
            **video_fields,
            "windows": [window] if window else window,
            "query": sentence,
            "saliency": get_sentence_value(entry["saliency"], index),
        }
        unmapped_fields = {
            name: get_sentence_value(value, index) for name, value in entry.unmapped_fields.items()
        }
        source_location = f"{entry.source_location}, sentence {index + 1}"
        yield Record(fields, source_location, unmapped_fields=unmapped_fields)
