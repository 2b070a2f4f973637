"""Takes a snapshot of `config.labels.review`, which reviewers may edit while a run trains.

An unfinished run resumes with its snapshot, so its labels stay the same. It does not import JAX.
"""

import contextlib
import dataclasses
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from etils import epath

from core_jax.io import files
from vidsift.runs.directory import RunDirectory, RunManifest

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _CopyPath(os.PathLike[str]):
    """A path that opens `copy_path`, but is displayed as `original_path` in messages."""

    copy_path: Path
    original_path: str

    def __fspath__(self) -> str:
        return os.fspath(self.copy_path)

    def __str__(self) -> str:
        return self.original_path


class FrozenReview(NamedTuple):
    """The review file that a run trains with.

    Attributes:
        path: A temporary copy that does not change while it is read, or "" if there is no review.
        save_snapshot: Writes the same content into the run directory.
    """

    path: epath.PathLike
    save_snapshot: Callable[[], None]


@contextlib.contextmanager
def freeze_review(
    review_path: str, run: RunDirectory, stored_manifest: RunManifest | None
) -> Iterator[FrozenReview]:
    """Yields a copy of `review_path`, or of the snapshot with which `run` started.

    Args:
        review_path: `config.labels.review` as an absolute path, or "".
        run: Only an unfinished run uses its snapshot. New verdicts make a finished one stale.
        stored_manifest: The manifest of `run` if that is being resumed, and otherwise None.
    """
    source_path = epath.Path(review_path)
    if not review_path or not source_path.exists() or source_path.is_dir():
        yield FrozenReview(review_path, lambda: None)  # The reader reports an invalid path.
        return
    contents = _read_review_files(source_path)
    snapshot_path = run.get_review_snapshot_path(source_path.suffix)
    if (
        stored_manifest is not None
        and stored_manifest.config["labels"]["review"] == review_path
        and not run.is_finished
        and snapshot_path.exists()
    ):
        if snapshot_path.read_bytes() != contents[source_path.suffix]:
            logger.warning(
                "%s has changed since this run began. The run resumes with its copy, %s. To use "
                "the newer verdicts, train in another --workdir.",
                review_path,
                snapshot_path,
            )
        contents = _read_review_files(snapshot_path)

    def save_snapshot() -> None:
        for suffix, content in contents.items():
            with run.output_files.replace_file(run.get_review_snapshot_path(suffix)) as path:
                files.write_bytes(path, content)

    with tempfile.TemporaryDirectory() as directory:
        for suffix, content in contents.items():
            Path(directory, source_path.stem + suffix).write_bytes(content)
        yield FrozenReview(_CopyPath(Path(directory, source_path.name), review_path), save_snapshot)


def _read_review_files(review_path: epath.Path) -> dict[str, bytes]:
    """Returns, by suffix, `review_path` and any `.jsonl` beside it, which reveals edited cells."""
    paths = (review_path, review_path.with_suffix(".jsonl"))
    return {path.suffix: path.read_bytes() for path in paths if path.exists()}
