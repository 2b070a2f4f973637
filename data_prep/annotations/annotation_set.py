"""The result of reading an annotation file: its labels, and its rejected rows with their causes."""

import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from etils import epath

from core_jax.errors import UserError
from core_jax.io.key_map import KeyMap
from core_jax.io.records import InvalidFieldError, Record
from core_jax.schema import Label, Pair, Qid
from data_prep.annotations import qids, time_units
from data_prep.annotations.columns import ColumnMap
from data_prep.annotations.windows import get_label_windows
from data_prep.video.id_aliases import look_up_videos

MAX_TEXT_LENGTH = 20_000  # Characters in a query, a question or an option.
MAX_LISTED_ROWS_PER_CAUSE = 10
LATE_START_CAUSE = "starts after the video ends"

logger = logging.getLogger(__name__)


class RejectedRow(NamedTuple):
    """A row of an annotation file that yields no usable label.

    Attributes:
        source_location: The file and the line, item or entry.
        qid: The qid that was assigned to the row.
        video: The video id, or "" if the row has none.
        cause: The reason for the rejection. Rows are grouped by it in the log.
        detail: The offending value, if the cause has one.
    """

    source_location: str
    qid: Qid
    video: str
    cause: str
    detail: str = ""


# The columns of a dataset's `rejected.csv`.
REJECTED_ROW_KEY_MAP = KeyMap(
    RejectedRow, source_location="where", qid="qid", video="video", cause="cause", detail="detail"
)


class AnnotationParser(Protocol):
    """Converts records to labels, with the columns and formats that were detected for one file."""

    @property
    def columns(self) -> ColumnMap:
        """The column of each role."""

    @property
    def is_labeled(self) -> bool:
        """Whether the rows have ground truth: windows, ratings or answers."""

    def parse_label(self, record: Record) -> Label:
        """Returns the label in `record`, or raises `InvalidFieldError`."""

    def parse_partial_label(self, record: Record) -> Label:
        """Returns a label with the readable fields of the rejected `record`."""

    def log_detected_format(self, qid_note: str) -> None:
        """Logs the detected columns and formats, with `qid_note` on how qids were assigned."""


@dataclass
class AnnotationSet:
    """The labels and the rejected rows of one split of an annotation file.

    Later checks, such as for missing features, move labels from `labels` to `rejected_rows`.

    Attributes:
        path: The annotation file.
        labels: The accepted labels in file order, either all `Moment` or all `Pair`.
        durations: The known durations in seconds, by video id.
        source_locations: The location of each label in the file, by qid.
        rejected_rows: The rejected rows, with their causes.
        rejected_labels: The labels of `rejected_rows`, which an evaluator counts as missing. Their
            qids are unique. A duplicate row has no label here, and nor has a row with neither text
            nor ground truth, such as a table's footer.
        clipped_count: The number of labels that `clip_to_duration` has shortened.
        late_evidence_locations: The locations of questions from which it has removed evidence.
        parser: The parser that read the file.
        ends_and_durations: For each label with windows that `clip_to_duration` has seen, its latest
            end and its video's duration. They show whether the times are percentages.
        legacy_qids: The current qid for each qid of dataset formats 1 to 3, if those differ.
        duplicate_qids: The qids that occur on several rows, which were merged or dropped.
    """

    path: epath.PathLike
    labels: list[Any] = field(default_factory=list)
    durations: dict[str, float] = field(default_factory=dict)
    source_locations: dict[Qid, str] = field(default_factory=dict)
    rejected_rows: list[RejectedRow] = field(default_factory=list)
    rejected_labels: list[Any] = field(default_factory=list)
    clipped_count: int = 0
    late_evidence_locations: list[str] = field(default_factory=list)
    parser: AnnotationParser | None = None
    ends_and_durations: list[tuple[float, float]] = field(default_factory=list)
    legacy_qids: dict[str, Qid] = field(default_factory=dict)
    duplicate_qids: set[Qid] = field(default_factory=set)

    @classmethod
    def from_records(
        cls,
        records: Sequence[Record],
        parser: AnnotationParser,
        durations: dict[str, float],
        split: str | None = None,
    ) -> AnnotationSet:
        """Parses the records of one split, and gives each label a unique qid.

        Args:
            records: All rows of the file.
            parser: The parser for these rows.
            durations: The durations in seconds that the file states, by video id.
            split: The value that selects rows, if the file has a `split` column with several.

        Raises:
            UserError: If the file has no such split, many qids conflict, or the times look like
                fractions of the video.
        """
        path = parser.columns.path
        labels, errors = _parse_labels(records, parser, split)

        all_file_qids = [qids.read_file_qid(record) for record in records]
        file_qids = [all_file_qids[row_index] for row_index in labels]
        videos = [label.video for label in labels.values()]
        assigned_qids = qids.assign_qids(file_qids, videos, list(labels))
        parser.log_detected_format(qids.describe_qid_changes(file_qids, assigned_qids))
        qids_by_row = dict(zip(labels, assigned_qids))
        for row_index, qid in qids_by_row.items():
            labels[row_index] = dataclasses.replace(labels[row_index], qid=qid)
        duplicate_rows = qids.resolve_duplicate_qids(path, labels, errors)

        legacy_qids = qids.map_legacy_qids(all_file_qids, qids_by_row)
        annotations = cls(path, durations=durations, parser=parser, legacy_qids=legacy_qids)
        for row_index, label in labels.items():
            source_location = records[row_index].source_location
            if row_index in duplicate_rows:
                annotations._add_duplicate(label, source_location, duplicate_rows[row_index])
            else:
                annotations._add_label(label, source_location, errors.get(row_index))
        annotations._require_seconds(
            time_units.diagnose_fraction_unit(annotations.labels, list(durations.values()))
        )
        return annotations

    @property
    def is_labeled(self) -> bool:
        """False if no row has windows, ratings or an answer."""
        return self.parser is None or self.parser.is_labeled

    def update_durations(self, durations: Mapping[str, float]) -> None:
        """Overrides the file's durations with `durations`, which are seconds by video id."""
        self.durations |= look_up_videos(durations, self.group_by_video())

    def group_by_video(self) -> dict[str, dict[int, Any]]:
        """Returns each video's labels, keyed by their indices in `labels`."""
        groups: dict[str, dict[int, Label]] = defaultdict(dict)
        for index, label in enumerate(self.labels):
            groups[label.video][index] = label
        return groups

    def split_off_videos(self, videos: Collection[str]) -> AnnotationSet:
        """Removes the labels of `videos`, and returns them as a new set."""
        moved_labels = [label for label in self.labels if label.video in videos]
        self.labels = [label for label in self.labels if label.video not in videos]
        return AnnotationSet(
            self.path, moved_labels, dict(self.durations), self.source_locations, parser=self.parser
        )

    def record_rejection(self, label: Label, cause: str, detail: str = "") -> None:
        """Records `label` as rejected for `cause` and `detail`, but leaves `labels` unchanged."""
        source_location = self.source_locations[label.qid]
        row = RejectedRow(source_location, label.qid, label.video, cause, detail)
        self.rejected_rows.append(row)
        if label.text or label.ground_truth:
            self.rejected_labels.append(label)

    def reject_labels(self, details_by_qid: Mapping[Qid, str], cause: str) -> None:
        """Removes the labels whose qids are in `details_by_qid`, and rejects them for `cause`."""
        for label in self.labels:
            if label.qid in details_by_qid:
                self.record_rejection(label, cause, details_by_qid[label.qid])
        self.labels = [label for label in self.labels if label.qid not in details_by_qid]

    def clip_to_duration(self, label: Label, duration: float | None) -> Label | None:
        """Clips a label to the end of its video, and records the change for the summary.

        Args:
            label: One of `labels`. That list is not modified.
            duration: The duration of the video in seconds, or None if it is unknown.

        Returns:
            The clipped label, or None if it starts after the video ends and is therefore rejected.
        """
        windows = get_label_windows(label)
        if duration and windows:
            self.ends_and_durations.append((max(end for _, end in windows), duration))
        clipped_label = label.clip_to_duration(duration)
        if clipped_label is None:
            detail = f"{_get_start_time(label):g} s of {duration:g} s"
            self.record_rejection(label, LATE_START_CAUSE, detail)
        elif _get_evidence(clipped_label) != _get_evidence(label):
            self.late_evidence_locations.append(self.source_locations[label.qid])
        elif clipped_label != label:
            self.clipped_count += 1
        return clipped_label

    def validate_and_log_summary(self, title: str) -> None:
        """Logs the numbers of accepted, clipped and rejected rows, with examples of each cause.

        Args:
            title: The name of this set in the log, such as that of its split.

        Raises:
            UserError: If no label remains, or the times do not seem to be in seconds.
        """
        self._require_seconds(time_units.diagnose_percent_unit(self.ends_and_durations))
        if self.late_evidence_locations:
            logger.warning(
                "Warning: evidence that %s is left out of %s question(s), as at %s. "
                "Times must be in seconds.",
                LATE_START_CAUSE,
                f"{len(self.late_evidence_locations):,}",
                self.late_evidence_locations[0],
            )

        rejection_lines = _format_rejections(self.rejected_rows)
        late_start_count = sum(row.cause == LATE_START_CAUSE for row in self.rejected_rows)
        if late_start_count > max(len(self.labels), MAX_LISTED_ROWS_PER_CAUSE):
            problem = "most moments start after their video ends. Times must be in seconds."
            raise UserError("\n".join([f"{self.path}: {problem}", *rejection_lines]))
        if not self.labels:
            problem = f"no usable labels for {title}"
            raise UserError("\n".join([f"{self.path}: {problem}", *rejection_lines]))

        summary = f"{title}: {len(self.labels):,} labels, {len(self.rejected_rows):,} rejected"
        if not self.is_labeled:
            summary += ". None has times or an answer, so they will get predictions and no metrics"
        if self.clipped_count:
            summary += f", {self.clipped_count:,} clipped to the end of the video"
        level = logging.WARNING if self.rejected_rows or not self.is_labeled else logging.INFO
        logger.log(level, "\n".join([summary, *rejection_lines]))

    def _add_label(self, label: Label, source_location: str, error_message: str | None) -> None:
        """Accepts `label`, or rejects it if there is an `error_message`."""
        self.source_locations[label.qid] = source_location
        if error_message is None:
            self.labels.append(label)
        else:
            cause, _, detail = error_message.partition(": ")
            self.record_rejection(label, cause, detail)

    def _add_duplicate(self, label: Label, source_location: str, cause: str) -> None:
        """Records a row with a repeated qid. `cause` is empty if the row was merged."""
        self.duplicate_qids.add(label.qid)
        if cause:
            self.rejected_rows.append(RejectedRow(source_location, label.qid, label.video, cause))

    def _require_seconds(self, problem: str | None) -> None:
        """Raises `UserError` for a `problem` with the unit, unless `--column` set the times."""
        if not problem or not self.parser:
            return
        columns = self.parser.columns
        time_roles = [role for role in columns.columns_by_role if role.endswith(("end", "windows"))]
        if time_roles and columns.explicit_roles.isdisjoint(time_roles):
            option = f"--column {time_roles[0]}={columns.get_column_name(time_roles[0])}"
            raise columns.make_error(
                problem, f"Write the times in seconds. If they are, confirm it with {option}"
            )


def select_split_records(
    path: epath.PathLike, records: Sequence[Record], split: str | None
) -> list[Record]:
    """Returns the `records` of the file `path` that belong to `split`.

    All records are returned unless `split` is set and the `split` column has several values.

    Raises:
        UserError: If that column has several values, and `split` is not among them.
    """
    selected_rows = _select_rows(path, records, split)
    return [records[row_index] for row_index, has_split in selected_rows.items() if has_split]


def require_same_time_roles(annotation_sets: Iterable[AnnotationSet]) -> None:
    """Raises `UserError` if two `annotation_sets` read one column as a clip and as evidence."""
    column_maps = [
        annotations.parser.columns for annotations in annotation_sets if annotations.parser
    ]
    for columns, other_columns in itertools.permutations(column_maps, 2):
        clip_start_names = columns.columns_by_role.get("clip_start")
        evidence_start_names = other_columns.columns_by_role.get("evidence_start")
        if clip_start_names and clip_start_names == evidence_start_names:
            start = columns.get_column_name("clip_start")
            end = columns.get_column_name("clip_end")
            raise columns.make_error(
                f"{start} and {end} are read as the clip here, and as evidence in "
                f"{other_columns.path}",
                f"Select one with --column clip_start={start} --column clip_end={end}, or with "
                f"--column evidence_start={start} --column evidence_end={end}",
            )


def _parse_labels(
    records: Sequence[Record], parser: AnnotationParser, split: str | None
) -> tuple[dict[int, Label], dict[int, str]]:
    """Returns a label for each row of `split`, and a message for each invalid one, by row index."""
    labels = {}
    errors = {}
    for row_index, has_split in _select_rows(parser.columns.path, records, split).items():
        try:
            if not has_split:
                raise InvalidFieldError("no split, where other rows name theirs")
            label = parser.parse_label(records[row_index])
            if len(label.text) > MAX_TEXT_LENGTH:
                raise InvalidFieldError(
                    f"text longer than the limit of {MAX_TEXT_LENGTH:,} characters"
                )
        except InvalidFieldError as error:
            label = parser.parse_partial_label(records[row_index])
            errors[row_index] = str(error)
        labels[row_index] = label
    return labels, errors


def _select_rows(
    path: epath.PathLike, records: Sequence[Record], split: str | None
) -> dict[int, bool]:
    """Returns True for the index of each row of `split`, and False for each row with no split."""
    row_splits = [str(record["split"] or "").strip().casefold() for record in records]
    split_names = sorted(set(row_splits) - {""})
    if not split or len(split_names) < 2:
        return dict.fromkeys(range(len(records)), True)
    if split.casefold() not in split_names:
        raise UserError(
            f"{path}: its split column has {split_names[:10]}, and no {split!r}. "
            "Pass one of those names to --split."
        )
    return {
        row_index: bool(row_split)
        for row_index, row_split in enumerate(row_splits)
        if row_split in ("", split.casefold())
    }


def _get_start_time(label: Label) -> float:
    """Returns the start of a question's clip, or of a moment's earliest window."""
    if isinstance(label, Pair) and label.clip:
        return label.clip[0]
    return min(label.ground_truth)[0]


def _get_evidence(label: Label) -> tuple[tuple[float, float], ...]:
    return label.evidence if isinstance(label, Pair) else ()


def _format_rejections(rejected_rows: Sequence[RejectedRow]) -> list[str]:
    """Returns indented lines with the count of each cause, and examples of it."""
    rows_by_cause = defaultdict(list)
    for row in rejected_rows:
        rows_by_cause[row.cause].append(row)
    lines = []
    for cause, rows in rows_by_cause.items():
        lines.append(f"  {cause}: {len(rows):,}")
        examples = _select_examples(rows)
        for row in examples:
            video = f"video {row.video}" if row.video else ""
            lines.append("    " + ": ".join(filter(None, [row.source_location, video, row.detail])))
        if len(examples) < len(rows):
            lines.append(f"    and {len(rows) - len(examples):,} more")
    return lines


def _select_examples(rows: list[RejectedRow]) -> list[RejectedRow]:
    """Returns all `rows` if they are few, or else one for each video, so none hides the others."""
    if len(rows) <= MAX_LISTED_ROWS_PER_CAUSE:
        return rows
    first_rows = {row.video or row.source_location: row for row in reversed(rows)}
    return list(reversed(first_rows.values()))[:MAX_LISTED_ROWS_PER_CAUSE]
