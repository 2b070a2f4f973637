"""Distinguishes a run's result files from files that the user added or edited, by checksum.

It does not import JAX.
"""

import contextlib
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator

from etils import epath

from core_jax.errors import UserError
from core_jax.io import files

OUTPUT_CHECKSUMS_FILENAME = ".outputs.json"

logger = logging.getLogger(__name__)


class OutputFiles:
    """The checksum of each result file in `directory`, as vidsift last wrote it."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._checksums_path = directory / OUTPUT_CHECKSUMS_FILENAME

    @property
    def is_recorded(self) -> bool:
        """Whether checksums exist. They do not before the first result, or before format 4."""
        return self._checksums_path.exists()

    @contextlib.contextmanager
    def replace_file(self, path: epath.Path) -> Iterator[epath.Path]:
        """Yields `path` for writing, and records its checksum afterward.

        An existing file that vidsift did not write, or that was edited, is kept as `STEM.N.SUFFIX`
        unless the new content equals it.
        """
        backup_path = None
        if path.exists() and not self._is_unedited(path):
            backup_path = files.find_backup_path(path)
            files.write_bytes(backup_path, path.read_bytes())
        yield path
        self.record_checksums([path])
        if backup_path is None:
            return
        if _compute_checksum(backup_path) == _compute_checksum(path):
            backup_path.unlink()
        else:
            logger.warning("%s may have been edited, and is kept as %s", path, backup_path.name)

    def record_checksums(self, paths: Iterable[epath.Path]) -> None:
        """Records the current content of `paths` as written by vidsift."""
        checksums = {self._get_relative_path(path): _compute_checksum(path) for path in paths}
        files.write_json(self._checksums_path, self._read_checksums() | checksums)

    def remove_unedited_files(self) -> None:
        """Deletes each recorded file that still has its recorded content."""
        for relative_path, checksum in self._read_checksums().items():
            path = self._directory / relative_path
            is_inside = not os.path.isabs(relative_path) and ".." not in relative_path.split("/")
            if is_inside and path.exists() and _compute_checksum(path) == checksum:
                path.unlink()

    def _is_unedited(self, path: epath.Path) -> bool:
        return self._read_checksums().get(self._get_relative_path(path)) == _compute_checksum(path)

    def _get_relative_path(self, path: epath.Path) -> str:
        return path.relative_to(self._directory).as_posix()

    def _read_checksums(self) -> dict[str, str]:
        """Returns no checksums if their file is missing or damaged, so that every file is kept."""
        try:
            return dict(files.read_json(self._checksums_path))
        except UserError, TypeError, ValueError:
            return {}


def _compute_checksum(path: epath.Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
