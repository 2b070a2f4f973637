"""Finds the video files under a directory, and maps between their paths and video ids."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from unicodedata import normalize
from urllib.parse import quote

from core_jax.errors import UserError
from core_jax.io.video_ids import VIDEO_SUFFIXES, look_up_video

# Files with these suffixes are often stored next to videos, and are skipped without a warning.
_SIDECAR_SUFFIX_PATTERN = re.compile(
    r"\.([ct]sv|jsonl?|txt|md|xml|srt|vtt|jpe?g|png|wav|mp3|np[yz]|h5)"
)
_MAX_EXAMPLE_NAMES = 5

logger = logging.getLogger(__name__)


def list_videos(
    directory: str | Path, suffixes: Collection[str] = VIDEO_SUFFIXES
) -> dict[str, Path]:
    """Returns the path of every video under `directory` by its id, sorted by path.

    The id of `day1/a.mp4` is the first of `a`, `day1/a` and `day1/a.mp4` that is unique.

    Args:
        directory: The directory to search recursively. Hidden files are ignored.
        suffixes: The lowercase suffixes, with their dots, of the files to list.

    Raises:
        UserError: If `directory` is not a directory, or has no file with one of `suffixes`.
    """
    relative_paths = {
        path: PurePosixPath(get_path_id(directory, path))
        for path in _list_video_files(Path(directory), suffixes)
    }
    stem_counts = Counter(path.stem for path in relative_paths.values())
    suffixless_counts = Counter(str(path.with_suffix("")) for path in relative_paths.values())
    paths_by_id = {}
    for path, relative_path in relative_paths.items():
        suffixless_path = str(relative_path.with_suffix(""))
        if stem_counts[relative_path.stem] == 1:
            video_id = relative_path.stem
        elif suffixless_counts[suffixless_path] == 1:
            video_id = suffixless_path
        else:
            video_id = str(relative_path)
        paths_by_id[video_id] = path
    return paths_by_id


def get_path_id(directory: str | Path, path: Path) -> str:
    """Returns `path` relative to `directory`, as an id that stays unique when files are added."""
    return normalize_file_name(path.relative_to(directory).as_posix())


def find_videos(directory: str | Path, video_ids: Iterable[str]) -> dict[str, Path]:
    """Returns the path under `directory` of each of `video_ids` that has a file.

    Args:
        directory: The directory to search recursively.
        video_ids: Ids from an annotation file. An id matches a file if it equals the last
            components of the file's path, with or without the suffix.

    Raises:
        UserError: If `directory` has no videos, or an id matches several files equally well.
    """
    id_paths = {
        video_id: PurePosixPath(normalize_file_name(video_id).replace("\\", "/"))
        for video_id in video_ids
    }
    # For the directory components of each id, the files under such a directory, by stem.
    files_by_parent: dict[tuple[str, ...], dict[str, list[Path]]] = {
        id_path.parts[:-1]: defaultdict(list) for id_path in id_paths.values()
    }
    for path in _list_video_files(Path(directory)):
        absolute_path = Path(normalize_file_name(os.path.abspath(path)))
        for start in range(len(absolute_path.parts)):
            files_by_stem = files_by_parent.get(absolute_path.parts[start:-1])
            if files_by_stem is not None:
                files_by_stem[absolute_path.stem].append(path)
    paths_by_id = {}
    for video_id, id_path in id_paths.items():
        if candidates := look_up_video(id_path.name, files_by_parent[id_path.parts[:-1]]):
            paths_by_id[video_id] = _select_unique_path(candidates, id_path, Path(directory))
    return paths_by_id


def normalize_file_name(name: str) -> str:
    """Returns `name` in NFC, with each byte that is not UTF-8 percent-encoded, as in `caf%E9`.

    Python decodes such a byte to a lone surrogate, which no CSV file or URL can hold.
    """
    escaped_name = re.sub("[\udc80-\udcff]", lambda match: quote(os.fsencode(match[0])), name)
    return normalize("NFC", escaped_name)


def _select_unique_path(paths: list[Path], id_path: PurePosixPath, directory: Path) -> Path:
    """Returns the file for `id_path`, preferring an equal suffix, then an equal relative path."""
    paths = [path for path in paths if path.suffix.lower() == id_path.suffix.lower()] or paths
    depth = len(directory.parts) + len(id_path.parts)
    paths = [path for path in paths if len(path.parts) == depth] or paths
    if len(paths) > 1:
        first, second = (path.relative_to(directory).as_posix() for path in paths[:2])
        raise UserError(
            f"{directory}: the video id {id_path} matches {len(paths)} files, such as {first} and "
            f"{second}. Use one of those paths as the id."
        )
    return paths[0]


def _list_video_files(directory: Path, suffixes: Collection[str] = VIDEO_SUFFIXES) -> list[Path]:
    """Returns the sorted files with one of `suffixes`, and warns about unrecognized files."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory")
    video_paths = []
    skipped_paths = []
    for path in sorted(_walk_files(directory)):
        if path.suffix.lower() in suffixes:
            video_paths.append(path)
        elif not _SIDECAR_SUFFIX_PATTERN.fullmatch(path.suffix.lower()):
            skipped_paths.append(path)
    if not video_paths:
        raise UserError(f"{directory} contains no video ({' '.join(sorted(suffixes))})")
    if skipped_paths:
        names_by_suffix = {path.suffix.lower(): path.name for path in skipped_paths}
        example_names = list(names_by_suffix.values())[:_MAX_EXAMPLE_NAMES]
        logger.warning(
            "%s: skipped %d file(s) without a video suffix, such as %s",
            directory,
            len(skipped_paths),
            ", ".join(example_names),
        )
    return video_paths


def _walk_files(directory: Path) -> Iterator[Path]:
    """Yields every non-hidden file. Directory symlinks are followed unless they repeat files."""

    def log_error(error: OSError) -> None:
        logger.warning("Skipped %s: %s", error.filename, error.strerror)

    root = directory.resolve()
    visited: set[Path] = set()
    for parent, subdirectories, names in os.walk(directory, onerror=log_error, followlinks=True):
        resolved = Path(parent).resolve()
        overlaps_root = root.is_relative_to(resolved) or resolved.is_relative_to(root)
        if resolved in visited or (visited and overlaps_root and os.path.islink(parent)):
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        yield from (Path(parent, name) for name in names if not name.startswith("."))
