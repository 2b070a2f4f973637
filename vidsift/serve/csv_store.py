"""CSV files that the app writes, and that users and other processes may also modify.

`format_text_cell` and `format_window_cells` validate user input by the rules with which the file is
read later, so that the app never saves a value that `prepare` or `train` would reject.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from core_jax.errors import UserError
from core_jax.io import files
from core_jax.io.records import InvalidFieldError, Record
from core_jax.io.tables import format_csv
from data_prep.annotations.annotation_set import MAX_TEXT_LENGTH

LOCK_TIMEOUT_SECONDS = 10

RowCells = Mapping[str, str]  # By column name.
RowsByQid = Mapping[str, RowCells]  # In the order of the file.


class CsvStore:
    """A CSV file with one row for each qid. Writes are atomic and survive a power failure.

    To modify the file, call `read_rows` and then `write_rows` within one `acquire_lock` context.

    Args:
        path: The file, which does not have to exist.
        header: The columns that are always written, in order.
        parse_text: Converts the file's text to rows.
    """

    def __init__(
        self, path: Path, header: Sequence[str], parse_text: Callable[[str], RowsByQid]
    ) -> None:
        self.path = path
        self._header = header
        self._parse_text = parse_text
        self._rows: RowsByQid = {}
        self._current_text = ""  # The file's text at the last read or write.
        self._last_written_text = ""
        self._lock = threading.RLock()

    def read_rows(self) -> RowsByQid:
        """Returns the file's rows. The same object is returned until the file changes."""
        with self._lock:
            text = files.read_text(self.path) if self.path.exists() else ""
            if text != self._current_text:
                self._rows = self._parse_text(text) if text.strip() else {}
                self._current_text = text
            return self._rows

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Excludes other threads, and other processes that use a `CsvStore` on the same file."""
        with self._lock, files.add_path_to_os_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock_path = self.path.with_name(f".{self.path.name}.lock")
            with FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS):
                yield

    def write_rows(self, rows: RowsByQid, keep_backup: bool = False) -> None:
        """Replaces the file's content.

        Args:
            rows: All rows of the new file.
            keep_backup: Whether to copy the old file to `STEM.N.csv` first. A file that was edited
                outside the app is always copied.
        """
        if keep_backup or self._was_edited_externally():
            _write_file_durably(files.find_backup_path(self.path), self.path.read_bytes())
        text = self._format_rows(rows)
        # Spreadsheets need a byte order mark to recognize UTF-8.
        encoding = "utf-8" if text.isascii() else "utf-8-sig"
        _write_file_durably(self.path, text.encode(encoding))
        self._rows = rows
        self._current_text = text
        self._last_written_text = text

    def _was_edited_externally(self) -> bool:
        """Returns whether rewriting the rows that were last read would alter the file's text."""
        if self._current_text in ("", self._last_written_text):
            return False
        return self._current_text != self._format_rows(self._rows)

    def _format_rows(self, rows: RowsByQid) -> str:
        """Returns `rows` as CSV text. Columns that users added follow those of the header."""
        header = list(dict.fromkeys(itertools.chain(self._header, *rows.values())))
        cells = ([row.get(name) for name in header] for row in rows.values())
        return format_csv(header, cells).removeprefix("\ufeff")


def format_text_cell(name: str, text: str) -> str:
    """Returns `text` normalized as the file readers normalize it: on one line, with single spaces.

    Args:
        name: What the text is, such as "query", for the error message.
        text: The user's input.

    Raises:
        UserError: If `text` is blank, or longer than `MAX_TEXT_LENGTH`.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise UserError(f"the {name} is longer than the limit of {MAX_TEXT_LENGTH:,} characters")
    normalized_text = Record({name: text}, "").get_text(name)
    if not normalized_text:
        raise UserError(f"the {name} is empty")
    return normalized_text


def format_window_cells(window: Sequence[float], duration: float | None) -> dict[str, str]:
    """Returns the cells `start` and `end`, rounded to 0.01 s like the times in an audit.

    Args:
        window: (start, end) in seconds.
        duration: The video's duration in seconds, to which the end is clipped, or None if unknown.

    Raises:
        UserError: If the rounded window is empty or reversed, or starts outside the video.
    """
    start, end = (round(float(time), 2) for time in window)
    if duration:
        if start >= duration:
            raise UserError(f"the window starts after the video ends, at {duration:.1f} s")
        end = min(end, round(duration, 2))
    try:
        start, end = Record({}, "").parse_window(start, end)
    except InvalidFieldError as error:
        raise UserError(f"the window {error}") from None
    return {"start": repr(start), "end": repr(end)}


def _write_file_durably(path: Path, content: bytes) -> None:
    """Replaces `path` atomically, and syncs both the content and the directory entry to disk."""
    with files.use_temporary_path(path) as temporary_path:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
