"""Lets a command replace its own earlier output, but never a file that the user wrote or edited.

For each output that it writes, a command creates an empty marker file named `SHA256.receipt` after
the output's checksum. A file whose current checksum has no marker is treated as the user's.
"""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

from core_jax.errors import UserError
from core_jax.io import files

MARKER_SUFFIX = ".receipt"
BACKUP_NUMBER_PREFIX = "kept-"

logger = logging.getLogger(__name__)


def compute_file_checksum(path: Path) -> str:
    """Returns the SHA-256 digest of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_replaceable_output(path: Path, marker_directory: Path) -> None:
    """Checks that `path` is absent, or is an unmodified output of this command.

    Args:
        path: The output file.
        marker_directory: The directory of the command's checksum markers.

    Raises:
        UserError: If `path` is a directory, or a file whose checksum has no marker.
    """
    if _is_unmarked_file(path, marker_directory):
        raise UserError(
            f"{path} was edited or damaged, or not written by this command, and would be "
            "replaced. Move it to another name, and run the command again."
        )


@contextlib.contextmanager
def replace_output(
    path: Path, marker_directory: Path, *, back_up_edits: bool = False
) -> Iterator[Path]:
    """Yields a temporary path to write, which atomically replaces `path` when the context exits.

    Args:
        path: The output file.
        marker_directory: The directory of the command's checksum markers.
        back_up_edits: If True, an existing file with no marker is renamed to `STEM.kept-N.SUFFIX`.
            If False, such a file is an error.

    Raises:
        UserError: If `path` cannot be replaced. See `require_replaceable_output`.
    """
    with files.use_temporary_path(path) as temporary_path:
        with files.add_path_to_os_errors(path):
            yield temporary_path
        # Write the marker before the rename, so that no interruption leaves an unmarked output.
        files.write_text(_compute_marker_path(temporary_path, marker_directory), "")
        if back_up_edits and _is_unmarked_file(path, marker_directory):
            backup_path = path.rename(files.find_backup_path(path, BACKUP_NUMBER_PREFIX))
            logger.warning("%s may hold edits, so it is kept as %s", path, backup_path)
        require_replaceable_output(path, marker_directory)
        temporary_path.replace(path)


def _is_unmarked_file(path: Path, marker_directory: Path) -> bool:
    """Returns whether `path` exists and its checksum has no marker."""
    if path.is_dir():
        raise UserError(f"{path}: expected a file, but this is a directory")
    return path.exists() and not _compute_marker_path(path, marker_directory).exists()


def _compute_marker_path(path: Path, marker_directory: Path) -> Path:
    """Returns the marker path for the content of `path`. A marker's own content is never read."""
    return marker_directory / f"{compute_file_checksum(path)}{MARKER_SUFFIX}"
