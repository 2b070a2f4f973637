"""Writes new moments and questions to CSV files that `vidsift prepare` reads."""

import json
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path

from core_jax.errors import UserError
from core_jax.io.option_parsing import find_option_by_text
from core_jax.io.records import InvalidFieldError, Record, parse_table_records
from data_prep.label_readers import MOMENT_READER, QA_READER
from vidsift.serve.csv_store import (
    CsvStore,
    RowCells,
    RowsByQid,
    format_text_cell,
    format_window_cells,
)
from vidsift.serve.retraining import format_shell_command

_TIME_COLUMNS = ("start", "end", "duration")


class LabelFile:
    """A CSV file of one type of label. Several threads and processes can use it concurrently.

    Args:
        path: The file, which is created with its first label.
        task_name: The task of `vidsift prepare` that reads the file.
        text_columns: The columns between `video` and `start`.
    """

    def __init__(self, path: Path, task_name: str, text_columns: Sequence[str]) -> None:
        self.path = path
        self._task_name = task_name
        self._header = ("qid", "video", *text_columns, *_TIME_COLUMNS)
        self._store = CsvStore(path, self._header, self._parse_rows)
        self._removed_rows: dict[str, tuple[int, RowCells]] = {}  # By qid: (row index, cells).

    def read_rows(self) -> list[RowCells]:
        """Returns the cells of each label, in the order of the file."""
        return list(self._store.read_rows().values())

    def add_label(self, cells: RowCells, video_aliases: Collection[str] = ()) -> str:
        """Appends a label.

        Args:
            cells: The row, without a qid.
            video_aliases: Other IDs of the same video. Existing rows that use one of them get
                `cells["video"]` instead, so that the dataset has the video under one ID.

        Returns:
            The label's qid. It is random, so that files can be concatenated without collisions.

        Raises:
            UserError: If the file already has the same label.
        """
        qid = f"q{uuid.uuid4().hex[:12]}"
        with self._store.acquire_lock():
            rows = [
                {**row, "video": cells["video"]} if row["video"] in video_aliases else row
                for row in self.read_rows()
            ]
            self._insert_row(rows, len(rows), {"qid": qid, **cells})
        return qid

    def remove_label(self, qid: str) -> None:
        """Removes the label `qid` from the file. `restore_label` reverses that."""
        with self._store.acquire_lock():
            rows = dict(self._store.read_rows())
            if qid not in rows:
                raise UserError(f"{self.path.name} has no qid {qid}")
            row_index = list(rows).index(qid)
            removed_row = rows.pop(qid)
            self._store.write_rows(rows)
            self._removed_rows[qid] = (row_index, removed_row)

    def restore_label(self, qid: str) -> None:
        """Inserts the label `qid`, which this object removed, at its previous row index."""
        with self._store.acquire_lock():
            if qid not in self._removed_rows:
                raise UserError(f"this server has not removed qid {qid} from {self.path.name}")
            row_index, row = self._removed_rows[qid]
            self._insert_row(self.read_rows(), row_index, row)
            del self._removed_rows[qid]

    def format_prepare_command(self, video_directory: Path) -> str:
        """Returns the shell command that builds a dataset from this file and `video_directory`."""
        flags = [
            f"--split=train={self.path}",
            f"--videos={video_directory}",
            f"--out={self.path.with_suffix('')}",
        ]
        return format_shell_command(["vidsift", "prepare", self._task_name, *flags])

    def _insert_row(self, rows: list[RowCells], index: int, new_row: RowCells) -> None:
        """Writes `rows` with `new_row` at `index`, unless a row has the same qid or content."""
        new_cells = {name: value for name, value in new_row.items() if name != "qid"}
        for row in rows:
            if row["qid"] == new_row["qid"] or new_cells.items() <= row.items():
                raise UserError(f"{self.path.name} has this label already")
        rows.insert(index, new_row)
        self._store.write_rows({row["qid"]: row for row in rows})

    def _parse_rows(self, text: str) -> RowsByQid:
        """Parses the file's `text`. A row without a qid gets one from its line number."""
        rows: dict[str, RowCells] = {}
        for record in parse_table_records(text, self.path, dict.fromkeys(self._header, ())):
            qid = record["qid"] or f"line{record.line_number}"
            if qid in rows:
                raise UserError(f"{record.source_location}: duplicate qid {qid}")
            times = {name: _normalize_time(record, name) for name in _TIME_COLUMNS if record[name]}
            rows[qid] = {**record.fields, "qid": qid, **times, **record.unmapped_fields}
        return rows


class Labels:
    """New labels, in one file for each type, since `vidsift prepare` reads one type at a time.

    Args:
        directory: The directory of the files. It is created with the first label.

    Attributes:
        moment_file: `new_moments.csv`.
        question_file: `new_questions.csv`, with the open-ended questions.
        multiple_choice_file: `new_choices.csv`.
    """

    def __init__(self, directory: str | Path) -> None:
        directory = Path(directory).absolute()
        self.moment_file = LabelFile(
            directory / "new_moments.csv", MOMENT_READER.task_name, ["query"]
        )
        self.question_file = LabelFile(
            directory / "new_questions.csv", QA_READER.task_name, ["question", "answer"]
        )
        self.multiple_choice_file = LabelFile(
            directory / "new_choices.csv",
            QA_READER.task_name,
            ["question", "options", "answer_text"],
        )

    @property
    def files_by_type(self) -> dict[str, LabelFile]:
        """The three files, by the names that the app's requests use."""
        return {
            "moments": self.moment_file,
            "questions": self.question_file,
            "choices": self.multiple_choice_file,
        }

    def add_moment(
        self,
        video: str,
        query: str,
        window: Sequence[float],
        duration: float | None = None,
        video_aliases: Collection[str] = (),
    ) -> str:
        """Appends a moment to `new_moments.csv`.

        Args:
            video: The video's ID.
            query: The text that describes the moment.
            window: (start, end) in seconds. It is rounded to 0.01 s.
            duration: The video's duration in seconds, to which `window` is clipped.
            video_aliases: Other IDs of the same video, which existing rows are changed from.

        Returns:
            The new label's qid.

        Raises:
            UserError: If `query` or `window` is invalid, or the file already has the label.
        """
        cells = {"query": format_text_cell("query", query)}
        cells |= _format_video_cells(video, window, duration)
        return self.moment_file.add_label(cells, video_aliases)

    def add_question(
        self,
        video: str,
        question: str,
        answer: str,
        wrong_answers: Sequence[str] = (),
        evidence: Sequence[float] | None = None,
        duration: float | None = None,
        video_aliases: Collection[str] = (),
    ) -> str:
        """Appends a question to `new_questions.csv`, or to `new_choices.csv` if it has options.

        Args:
            video: The video's ID.
            question: The question's text.
            answer: The correct answer.
            wrong_answers: The other options of a multiple-choice question.
            evidence: The (start, end) in seconds at which the video shows the answer.
            duration: The video's duration in seconds, to which `evidence` is clipped.
            video_aliases: Other IDs of the same video, which existing rows are changed from.

        Returns:
            The new label's qid.

        Raises:
            UserError: If a text or `evidence` is invalid, `answer` is among `wrong_answers`, or the
                file already has the label.
        """
        cells = {"question": format_text_cell("question", question)}
        cells |= _format_video_cells(video, evidence, duration)
        answer = format_text_cell("answer", answer)
        if not wrong_answers:
            return self.question_file.add_label(cells | {"answer": answer}, video_aliases)
        distractors = {format_text_cell("wrong answer", option) for option in wrong_answers}
        if find_option_by_text(answer, list(distractors)) is not None:
            raise UserError(f"{answer!r} is both the answer and a wrong answer")
        # The options are sorted so that the answer is not always the first.
        cells["options"] = json.dumps(sorted({answer, *distractors}), ensure_ascii=False)
        cells["answer_text"] = answer
        return self.multiple_choice_file.add_label(cells, video_aliases)


def _format_video_cells(
    video: str, window: Sequence[float] | None, duration: float | None
) -> dict[str, str]:
    """Returns the cells `video`, `start`, `end` and `duration`. Unknown times are empty."""
    cells = {"video": video, "start": "", "end": "", "duration": ""}
    if window is not None:
        cells |= format_window_cells(window, duration)
    if duration:
        cells["duration"] = repr(round(duration, 3))
    return cells


def _normalize_time(record: Record, column: str) -> str:
    """Returns the time in `column` as decimal seconds, whichever notation the file uses."""
    try:
        return repr(record.parse_seconds(record[column]))
    except InvalidFieldError as error:
        raise UserError(f"{record.source_location}: {column}: {error}") from None
