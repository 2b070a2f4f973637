"""The saved state from which `label`, `ask` and `harvest` resume: a writer lock and JSON records.

A record is a dataclass whose fields declare their stored keys as pydantic aliases, so that renaming
a field does not invalidate existing files.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import pydantic

from core_jax.errors import UserError
from core_jax.io import files

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def acquire_exclusive_lock(lock_path: Path, busy_message: str) -> Iterator[None]:
    """Holds a file lock for the duration of the context, without waiting for it.

    The operating system releases the lock if the process is killed.

    Args:
        lock_path: The lock file. Its directory is created if necessary.
        busy_message: The start of the error message if another process holds the lock.

    Raises:
        UserError: If the lock is held, or if an `OSError`, such as a full disk, is raised inside
            the context. The message then explains how to resume.
    """
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock_path).acquire(blocking=False):
            yield
    except filelock.Timeout:
        raise UserError(f"{busy_message}. Wait for it to end, or choose another --out.") from None
    except OSError as error:
        raise UserError(
            f"{error.filename or lock_path.parent}: {error.strerror or error}. Free disk space or "
            "make the directory writable, then run the command again to resume."
        ) from None


def serialize_record(record: Any) -> dict[str, Any]:
    """Returns the fields of the dataclass `record` under their stored keys."""
    return _get_type_adapter(type(record)).dump_python(record, by_alias=True)


def read_saved_record[Record](path: Path, record_class: type[Record]) -> Record | None:
    """Reads a record from a JSON file. An invalid file is deleted with a warning.

    Args:
        path: A file that holds the result of `serialize_record`.
        record_class: The dataclass against which the file is validated.

    Returns:
        The record, or None if `path` does not exist or is invalid.
    """
    if not path.exists():
        return None
    with contextlib.suppress(UserError, pydantic.ValidationError):
        adapter = _get_type_adapter(record_class)
        return adapter.validate_python(files.read_json(path), extra="forbid")
    logger.warning("%s is damaged and was deleted. Its content is fetched again if needed.", path)
    path.unlink(missing_ok=True)
    return None


# Building an adapter takes far longer than using it, and a harvest may have thousands of records.
_get_type_adapter: Callable[[type], pydantic.TypeAdapter[Any]] = functools.cache(
    pydantic.TypeAdapter
)
