"""Caches features on disk, under keys made from the content of the video and of the model."""

import contextlib
import hashlib
import logging
import os
import platform
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from filelock import FileLock
from safetensors import SafetensorError

from core_jax.io.files import get_cache_directory, write_bytes, write_text
from core_jax.io.key_map import KeyMap
from data_prep.jobs.output_guard import compute_file_checksum

# The digest of a more recently changed file is not cached. The file could change again within one
# tick of the file system's clock, and so keep its signature.
MIN_FILE_AGE_NANOSECONDS = 20_000_000
_SHA256_HEX_LENGTH = 64
_WEIGHTS_HASH_LENGTH = 16

NamedArrays = dict[str, np.ndarray]

logger = logging.getLogger(__name__)


class FeatureCacheEntry(NamedTuple):
    """The result of one encoder on one video.

    Attributes:
        features: The feature rows, of shape `(rows, width)`.
        duration_seconds: The video's duration.
        damage_description: The video's damage, or "" if it is intact.
    """

    features: np.ndarray
    duration_seconds: float
    damage_description: str = ""


_ENTRY_KEY_MAP = KeyMap(
    FeatureCacheEntry, features="features", duration_seconds="duration", damage_description="damage"
)


class FeatureCache:
    """A directory of cached arrays and file digests.

    Several processes and hosts can use it concurrently, and any of them can be killed at any time.
    If the directory is not writable, existing entries are still read, and one warning is logged.
    A key is a tuple, and the SHA-256 of its `repr` is the file name.

    Args:
        directory: The cache directory, or None for the default one.
    """

    def __init__(self, directory: str | Path | None = None) -> None:
        self.directory = Path(directory or get_cache_directory("features"))
        self._has_warned = False

    def get_file_digest(self, path: Path) -> str:
        """Returns the SHA-256 of the file at `path`, which is read only if it has changed."""
        now_nanoseconds = time.time_ns()
        signature = get_file_signature(path)
        digest_path = self._get_entry_path((os.path.abspath(path), *signature), ".sha256")
        with contextlib.suppress(OSError, ValueError):
            digest = digest_path.read_text()
            if len(digest) == _SHA256_HEX_LENGTH:  # A power failure can leave the file empty.
                return digest
        digest = compute_file_checksum(path)
        change_time_nanoseconds = signature[-1]
        if abs(now_nanoseconds - change_time_nanoseconds) >= MIN_FILE_AGE_NANOSECONDS:
            with self._suppress_write_errors():
                write_text(digest_path, digest)
        return digest

    def read_entry(self, key: tuple) -> FeatureCacheEntry | None:
        """Returns the entry for `key`, or None if it is missing or corrupt."""
        try:
            with self._get_entry_path(key, ".npz").open("rb") as file, np.load(file) as arrays:
                # NumPy stores the scalar fields as arrays with no axes.
                stored = {
                    name: array if array.ndim else array.item() for name, array in arrays.items()
                }
            return _ENTRY_KEY_MAP.from_dict(stored)
        except OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile:
            return None

    def get_or_compute_entry(
        self, key: tuple, compute_entry: Callable[[], FeatureCacheEntry]
    ) -> FeatureCacheEntry:
        """Returns the entry for `key`. If there is none, calls `compute_entry` and stores it.

        Only one process computes an entry. Others that need it wait for the result.
        """
        if entry := self.read_entry(key):
            return entry
        path = self._get_entry_path(key, ".npz")
        with contextlib.ExitStack() as stack:
            with self._suppress_write_errors():
                path.parent.mkdir(parents=True, exist_ok=True)
                # The operating system releases the lock if this process is killed.
                stack.enter_context(FileLock(path.with_suffix(".lock")))
            if entry := self.read_entry(key):
                return entry
            entry = compute_entry()
            with self._suppress_write_errors():
                _write_entry(path, entry)
        return entry

    def get_or_compute_arrays(
        self, key: tuple, compute_arrays: Callable[[], NamedArrays]
    ) -> NamedArrays:
        """Returns the arrays for `key`. If there are none, calls `compute_arrays` and stores them.

        This is for arrays that are cheap to compute and are read by the thousand. It takes no lock,
        and uses the safetensors format, which is fast to read.
        """
        path = self._get_entry_path(key, ".safetensors")
        with contextlib.suppress(OSError, SafetensorError):
            return safetensors.numpy.load_file(path)
        arrays = {name: np.array(array, order="C") for name, array in compute_arrays().items()}
        with self._suppress_write_errors():
            write_bytes(path, safetensors.numpy.save(arrays))
        return arrays

    @contextlib.contextmanager
    def _suppress_write_errors(self) -> Iterator[None]:
        """Suppresses any `OSError` inside the context, and logs a warning for the first."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                logger.warning(
                    "Warning: the cache %s cannot be written to (%s), so videos will be encoded "
                    "again next time. Use --cache to select another directory.",
                    self.directory,
                    error.strerror or error,
                )
            self._has_warned = True

    def _get_entry_path(self, key: tuple, suffix: str) -> Path:
        """Returns the file for `key`, in one of 256 subdirectories."""
        name = hashlib.sha256(repr(key).encode()).hexdigest()
        return self.directory / f"{name[:2]}/{name[2:]}{suffix}"


def get_file_signature(path: Path) -> tuple[int, int, int, int]:
    """Returns the inode, size, mtime and ctime of `path`, with the times in nanoseconds.

    Any change to the file changes the signature, since a program cannot set the ctime back.
    """
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def compute_weights_hash(
    weights_path: str | Path | None, cache_directory: str | Path | None
) -> str | None:
    """Returns the hash by which a dataset identifies a user's encoder weights.

    Args:
        weights_path: The weights file, if there is one.
        cache_directory: The cache of file digests, or None for the default one.

    Returns:
        The first 16 hexadecimal digits of the file's SHA-256, or None without a file.
    """
    if not weights_path:
        return None
    return FeatureCache(cache_directory).get_file_digest(Path(weights_path))[:_WEIGHTS_HASH_LENGTH]


def _write_entry(path: Path, entry: FeatureCacheEntry) -> None:
    """Writes `entry` to `path` atomically. The caller must hold the entry's lock."""
    # The temporary name is not random, so that a retry replaces the file of a killed process. It
    # includes the host, because some network file systems lock only within one host.
    temporary_path = path.with_suffix(f".{platform.node()}.partial")
    try:
        with temporary_path.open("wb") as file:
            np.savez(file, **_ENTRY_KEY_MAP.to_dict(entry))
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
