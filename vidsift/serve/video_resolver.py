"""Maps video IDs to files, and restricts the app to the directories that it was started with."""

import functools
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from core_jax.errors import UserError
from core_jax.io.video_ids import look_up_video
from data_prep.video.discovery import find_videos, get_path_id, list_videos

# An unknown ID causes a rescan of a directory only if its last scan is older than this.
MIN_RESCAN_INTERVAL_SECONDS = 10


class VideoNotFoundError(UserError):
    """No served directory has a video with the requested ID."""


class _DirectoryListing(NamedTuple):
    """The videos that one scan of a directory found."""

    scan_time: float  # From `time.monotonic`.
    paths_by_id: dict[str, Path]
    paths_by_path_id: dict[str, Path]


class VideoResolver:
    """Looks videos up in cached directory listings, so that no path is built from a request.

    A video has two IDs. Its ID in the listing, such as `clip`, is short, but can come to mean
    another file when files are added. Its path ID, such as `day1/clip.mp4`, is stable.

    Args:
        directories: The directories whose files may be served.
        follow_links: Whether to also serve symbolic links to files outside `directories`.
    """

    def __init__(self, directories: Sequence[Path], follow_links: bool = False) -> None:
        self._allowed_directories = [directory.resolve() for directory in directories]
        self._follow_links = follow_links
        self._listings: dict[Path, _DirectoryListing] = {}
        self._lock = threading.Lock()

    def get_video_paths(self, directory: Path, refresh: bool = False) -> dict[str, Path]:
        """Returns the videos in `directory` by ID, after a rescan if `refresh` is set.

        The result is empty for a directory of feature files.
        """
        return self._get_listing(directory, refresh).paths_by_id

    def resolve_path(self, video: str, directories: Sequence[Path]) -> Path:
        """Returns the resolved path of the ID `video` in the first of `directories` that has it.

        Raises:
            VideoNotFoundError: If none has it, or if it links outside the allowed directories.
        """
        for directory in directories:
            path = self._find_video(video, directory)
            if path is None:
                continue
            resolved_path = path.resolve()
            is_allowed = any(map(resolved_path.is_relative_to, self._allowed_directories))
            if not (is_allowed or self._follow_links):
                raise VideoNotFoundError(
                    f"{video} is a link to a file outside the served directories. To serve such "
                    "files, start the server with --follow-links."
                )
            return resolved_path
        message = (
            "To play the videos, specify their directory: vidsift serve VIDEOS --run RUN. "
            "Files are matched by video ID, as in ID.mp4."
        )
        if directories:
            directory_names = " or ".join(map(str, directories))
            message = f"There is no video {video} in {directory_names}. {message}"
        raise VideoNotFoundError(message)

    def get_video_ids(self, video: str, directory: Path) -> list[str]:
        """Returns the path ID of `video`, followed by its ID in the listing of `directory`.

        If `directory` does not have the video, the result is `[video]`.
        """
        path = self._find_video(video, directory)
        if path is None:
            return [video]
        paths_by_id = self.get_video_paths(directory)
        listed_ids = [video_id for video_id in paths_by_id if paths_by_id[video_id] == path]
        return [get_path_id(directory, path), *listed_ids]

    def _get_listing(self, directory: Path, refresh: bool = False) -> _DirectoryListing:
        with self._lock:
            if refresh or directory not in self._listings:
                self._listings[directory] = _scan_directory(directory)
            return self._listings[directory]

    def _find_video(self, video: str, directory: Path) -> Path | None:
        """Tries `video` as a path ID, as a listed ID, and then as any ID that `prepare` accepts."""
        listing = self._get_listing(directory)
        path = listing.paths_by_path_id.get(video)
        if path and path.is_file():
            return path
        path = look_up_video(video, listing.paths_by_id)
        if path and path.is_file():
            return path
        is_outdated = time.monotonic() - listing.scan_time > MIN_RESCAN_INTERVAL_SECONDS
        listing = self._get_listing(directory, refresh=is_outdated)
        path = look_up_video(video, listing.paths_by_id)
        if not path and listing.paths_by_id:
            path = _find_video_by_alias(video, directory, listing.scan_time)
        return path if path and path.is_file() else None


def _scan_directory(directory: Path) -> _DirectoryListing:
    scan_time = time.monotonic()
    try:
        paths_by_id = list_videos(directory)
    except UserError:
        paths_by_id = {}
    paths_by_path_id = {get_path_id(directory, path): path for path in paths_by_id.values()}
    return _DirectoryListing(scan_time, paths_by_id, paths_by_path_id)


@functools.lru_cache(maxsize=1024)
def _find_video_by_alias(video: str, directory: Path, scan_time: float) -> Path | None:
    """Walks `directory` as `prepare` does. `scan_time` invalidates the cache at each rescan."""
    return find_videos(directory, [video]).get(video)
