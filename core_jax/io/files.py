"""Reads and writes text and JSON files, on a local disk or in a bucket.

Writes are atomic, so a reader never sees a partial file. Malformed input raises a `UserError` that
names the file and the line.
"""

import contextlib
import itertools
import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from etils import epath

from core_jax.errors import UserError

MAX_TEXT_FILE_BYTES = 1 << 30
# Concatenating files leaves byte-order marks between JSON values, so they count as whitespace.
_NON_WHITESPACE_PATTERN = re.compile(r"[^\s\ufeff]")


def is_bucket_path(path: epath.PathLike) -> bool:
    """Returns whether `path` has a URL scheme, such as `gs://`."""
    return "://" in os.fspath(path)


def get_cache_directory(name: str) -> Path:
    """Returns the default directory of the cache `name`, `$XDG_CACHE_HOME/vidsift/NAME`."""
    cache_root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_root) / "vidsift" / name


def read_text(path: epath.PathLike) -> str:
    """Returns the text of the UTF-8, UTF-16 or UTF-32 file at `path`, with LF line endings.

    Raises:
        UserError: If the file is missing, is a directory, exceeds `MAX_TEXT_FILE_BYTES` or has
            another encoding.
    """
    file = epath.Path(path)
    if not file.exists():
        raise UserError(f"{path}: no such file")
    _require_not_directory(path)
    if file.stat().length > MAX_TEXT_FILE_BYTES:
        raise UserError(
            f"{path}: larger than the limit of {MAX_TEXT_FILE_BYTES >> 30} GiB for a text file. "
            "Split it into smaller files."
        )
    data = file.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line_number}: not UTF-8 text. Save it with the UTF-8 encoding "
            '(from a spreadsheet, as "CSV UTF-8").'
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: epath.PathLike, text: str) -> None:
    """Writes `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode())


def write_bytes(path: epath.PathLike, data: bytes) -> None:
    """Writes `data` to `path` atomically, and creates missing parent directories.

    Raises:
        UserError: If `path` is a directory.
    """
    _require_not_directory(path)
    file = epath.Path(path)
    if is_bucket_path(file):  # Object stores write atomically.
        file.write_bytes(data)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with use_temporary_path(file) as temporary_path, add_path_to_os_errors(path):
        temporary_path.write_bytes(data)
        temporary_path.replace(file)


@contextlib.contextmanager
def use_temporary_path[P: (Path, epath.Path)](path: P) -> Iterator[P]:
    """Yields a unique hidden path in the directory of `path`, and deletes any file there on exit.

    For an atomic write, write the yielded path and rename it to `path` inside the context.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def find_backup_path[P: (Path, epath.Path)](path: P, number_prefix: str = "") -> P:
    """Returns `STEM.{number_prefix}N.SUFFIX` next to `path`, for the lowest unused N from 1."""
    names = (f"{path.stem}.{number_prefix}{number}{path.suffix}" for number in itertools.count(1))
    return next(backup for backup in map(path.with_name, names) if not backup.exists())


@contextlib.contextmanager
def add_path_to_os_errors(path: epath.PathLike) -> Iterator[None]:
    """Sets the filename of any `OSError` to `path`. The error for a full disk has none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


@contextlib.contextmanager
def report_corruption(path: epath.PathLike, recovery_hint: str) -> Iterator[None]:
    """Converts any error inside the context to a `UserError` about a damaged or missing file.

    Each library raises its own errors for a truncated or corrupt file, so all are caught, except
    `MemoryError` and `PermissionError`.

    Args:
        path: The file that is read inside the context.
        recovery_hint: A sentence, without its period, that tells the user what to do.
    """
    try:
        yield
    except MemoryError, PermissionError:
        raise
    except Exception as error:
        if not epath.Path(path).exists():
            raise UserError(f"{path} is missing. {recovery_hint}.") from error
        message = str(error).replace(os.fspath(path), "").lstrip(":, ")
        cause = message.partition("\n")[0][:100] or type(error).__name__
        raise UserError(f"{path} is damaged ({cause}). {recovery_hint}.") from error


def iterate_json_values(text: str, path: epath.PathLike) -> Iterator[tuple[int, Any]]:
    """Yields the first line number and the value of each top-level JSON value in `text`.

    Args:
        text: JSON, JSON Lines, or several JSON files concatenated.
        path: The file that `text` was read from, for error messages.

    Raises:
        UserError: If `text` is not valid JSON, is nested too deeply, or repeats an object's key.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_build_object)
    line_number = 1
    start = end = 0
    while match := _NON_WHITESPACE_PATTERN.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            source_location = f"{path}, line {error.lineno}, column {error.colno}"
            raise UserError(f"{source_location}: not valid JSON: {error.msg}") from None
        except RecursionError:
            raise UserError(f"{path}, JSON from line {line_number}: nested too deeply") from None
        except ValueError as error:
            raise UserError(f"{path}, JSON from line {line_number}: {error}") from None
        yield line_number, value


def read_json(path: epath.PathLike) -> Any:
    """Returns the value in the JSON file at `path`, or raises `UserError` unless it has one."""
    values = read_jsonl(path)
    if len(values) != 1:
        raise UserError(f"{path}: expected one JSON value, found {len(values)}")
    return values[0]


def read_jsonl(path: epath.PathLike) -> list[Any]:
    """Returns the values in the JSON Lines file at `path`."""
    return [value for _, value in iterate_json_values(read_text(path), path)]


def write_json(path: epath.PathLike, value: Any) -> None:
    """Writes `value` to `path` atomically, as indented JSON."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_jsonl(path: epath.PathLike, values: Iterable[Any]) -> None:
    """Writes `values` to `path` atomically, as JSON Lines."""
    write_text(path, format_jsonl(values))


def format_jsonl(values: Iterable[Any]) -> str:
    """Returns `values` as JSON Lines."""
    return "".join(json.dumps(value) + "\n" for value in values)


def _require_not_directory(path: epath.PathLike) -> None:
    if epath.Path(path).is_dir():
        raise UserError(f"{path}: this is a directory. Pass the path of a file.")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns `pairs` as a dict, and refuses a repeated key, whose first value `json` drops."""
    entries = dict(pairs)
    if len(entries) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice in one object. Merge its entries.")
    return entries
