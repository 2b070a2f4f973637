"""Resolves URLs to videos with yt-dlp, and downloads those that are new and short enough.

This is the video collection step of Vid-Morp (section 3.2). Each video has one of five outcomes:
"downloaded", "fetched before", "duplicate", "too long" or "failed".
"""

import contextlib
import errno
import itertools
import logging
import re
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from core_jax.errors import UserError
from core_jax.io.video_ids import VIDEO_SUFFIXES
from data_prep.harvest.state import DownloadRecord, HarvestDirectory
from data_prep.harvest.url_lists import HarvestSource
from data_prep.jobs.output_guard import compute_file_checksum
from data_prep.jobs.state import acquire_exclusive_lock
from data_prep.jobs.worker_pool import WorkerStoppedError, map_in_threads
from data_prep.video.decoding import read_video_duration

# Stops a download with no declared duration, such as an endless stream.
MAX_DOWNLOAD_BYTES = 2 << 30
MAX_LINK_DEPTH = 4  # A channel contains tabs, which contain playlists, which contain videos.
DEFAULT_WORKER_COUNT = 4  # Fewer connections than a browser opens to one site.
DISK_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)

YtDlpInfo = dict[str, Any]  # yt-dlp's metadata for a link, a playlist or a video.

logger = logging.getLogger(__name__)


def harvest_videos(
    sources: Sequence[HarvestSource],
    output_directory: Path,
    max_seconds: float,
    js_runtimes: Sequence[str] = (),
    worker_count: int = DEFAULT_WORKER_COUNT,
) -> Counter[str]:
    """Downloads the new videos of `sources`, and rewrites `descriptions.csv`.

    A failed download is logged and does not stop the others.

    Args:
        sources: The URLs and searches to visit.
        output_directory: The harvest's directory. An earlier harvest in it is resumed.
        max_seconds: Longer videos and live streams are skipped.
        js_runtimes: JavaScript runtimes that yt-dlp may use besides Deno, as `NAME` or `NAME:PATH`.
        worker_count: The number of sources to visit concurrently.

    Returns:
        The number of videos with each outcome.

    Raises:
        UserError: If yt-dlp is not installed, another harvest is using `output_directory`,
            `descriptions.csv` was edited, or the disk cannot be written.
    """
    try:
        import yt_dlp
    except ImportError as error:
        raise UserError('harvesting needs yt-dlp: pip install "yt-dlp[default,deno]"') from error
    options = _build_client_options(js_runtimes)
    directory = HarvestDirectory(output_directory)
    busy_message = f"{output_directory}: another harvest is writing here"
    with (
        acquire_exclusive_lock(directory.state_directory / "lock", busy_message),
        contextlib.ExitStack() as open_clients,
    ):

        def create_client() -> Any:
            return open_clients.enter_context(yt_dlp.YoutubeDL(dict(options)))

        harvester = _Harvester(create_client, directory, max_seconds)
        return harvester.visit_sources(sources, worker_count)


def _build_client_options(js_runtimes: Sequence[str]) -> dict[str, Any]:
    """Returns the options for `yt_dlp.YoutubeDL`."""
    runtimes = (runtime.partition(":") for runtime in ("deno", *js_runtimes))
    return {
        "format": "bv*/b",  # A single file, so that FFmpeg is not needed to merge streams.
        "format_sort": ["res:720", "vcodec:h264"],
        "noplaylist": True,  # The URL of a video within a playlist selects only that video.
        "skip_unavailable_fragments": False,
        "fixup": "never",
        "force_keyframes_at_cuts": True,  # Otherwise a clip starts at the preceding keyframe.
        "js_runtimes": {name.lower(): {"path": path or None} for name, _, path in runtimes},
        "retries": 3,
        "fragment_retries": 3,
        "socket_timeout": 30,
        "noprogress": True,
        "color": "no_color",
        "logger": _YtDlpLogger(),
        "quiet": True,  # Silences FFmpeg, which writes directly to the terminal.
        "outtmpl": "video.%(ext)s",  # Keeps text from the site out of file paths.
    }


class _Harvester:
    """Visits sources in parallel threads, and records the outcome of each video."""

    def __init__(
        self, create_client: Callable[[], Any], directory: HarvestDirectory, max_seconds: float
    ) -> None:
        self._create_client = create_client
        self._directory = directory
        self._max_seconds = max_seconds
        self._known_checksums = set(directory.read_records_by_checksum())
        self._stop_event = threading.Event()
        self._thread_state = threading.local()
        self._locks: dict[str, threading.Lock] = {}

    def visit_sources(self, sources: Sequence[HarvestSource], worker_count: int) -> Counter[str]:
        """Returns the count of each outcome. The table is written even after an interruption."""

        def visit_source(source: HarvestSource) -> list[str]:
            return list(self._visit_entry({"_type": "url", "url": source.url}, source))

        try:
            outcomes = map_in_threads(
                visit_source, sources, worker_count, self._stop_event, "source", "downloads"
            )
        except BaseException:
            with contextlib.suppress(OSError, UserError):  # Report the original error instead.
                self._directory.write_descriptions()
            raise
        self._directory.write_descriptions()
        return Counter(itertools.chain.from_iterable(outcomes))

    @property
    def _client(self) -> Any:
        """The current thread's yt-dlp client. A client holds the state of only one download."""
        if not hasattr(self._thread_state, "client"):
            with self._get_lock("client creation"):
                self._thread_state.client = self._create_client()
            self._thread_state.client.add_progress_hook(_enforce_size_limit)
            self._thread_state.client.add_progress_hook(lambda _: self._raise_if_stopped())
        return self._thread_state.client

    def _get_lock(self, key: str) -> threading.Lock:
        return self._locks.setdefault(key, threading.Lock())

    def _raise_if_stopped(self) -> None:
        if self._stop_event.is_set():
            raise WorkerStoppedError

    def _visit_entry(
        self, info: YtDlpInfo, source: HarvestSource, parent_urls: tuple[str, ...] = ()
    ) -> Iterator[str]:
        """Yields the outcome of each video under `info`, which is a link, a playlist or a video."""
        link_url = info["url"] if info.get("_type") in ("url", "url_transparent") else None
        # A video is also recorded under its link, so that a later run needs no request to skip it.
        link_key = link_url + _format_section(info) if link_url else None
        try:
            self._raise_if_stopped()
            if link_key and (outcome := self._find_recorded_outcome(link_key)):
                yield outcome
                return
            if link_url in parent_urls or len(parent_urls) > MAX_LINK_DEPTH:
                raise UserError(f"its links form a cycle or are nested over {MAX_LINK_DEPTH} deep")
            if link_url:
                info = self._resolve_link(info)
                parent_urls = (*parent_urls, link_url)
            if info.get("_type", "video") == "video":
                yield self._process_video(info, source, link_key)
            elif "entries" in info:
                yield from self._visit_playlist(info, source, parent_urls)
            else:
                yield from self._visit_entry(info, source, parent_urls)
        except Exception as error:  # yt-dlp's extractors raise any exception type on unusual pages.
            self._raise_if_stopped()
            # A full disk would fail every other download too, so it ends the harvest.
            if disk_error := _find_disk_error(error):
                raise disk_error from None
            self._directory.check_free_space()  # FFmpeg's errors do not identify a full disk.
            source_name = source.keyword or _sanitize_url(link_url or source.url)
            logger.warning("%s: %s", source_name, _remove_credentials(str(error)))
            yield "failed"

    def _visit_playlist(
        self, playlist: YtDlpInfo, source: HarvestSource, parent_urls: tuple[str, ...]
    ) -> Iterator[str]:
        """Yields the outcomes for the first `source.max_entries` entries of `playlist`."""
        inherited_keys = ("extractor", "extractor_key", "webpage_url")
        inherited_fields = {key: playlist.get(key) for key in inherited_keys}
        is_empty = True
        for entry in itertools.islice(filter(None, playlist["entries"]), source.max_entries):
            is_empty = False
            yield from self._visit_entry(inherited_fields | entry, source, parent_urls)
        if is_empty:
            raise UserError("no videos found")

    def _resolve_link(self, link: YtDlpInfo) -> YtDlpInfo:
        """Returns the metadata of the target of `link`, without downloading it."""
        info = self._client.extract_info(
            link["url"], download=False, ie_key=link.get("ie_key"), process=False
        )
        # A transparent link overrides its target's metadata, as a feed item does for a media file.
        if link["_type"] == "url_transparent":
            keys = ["title", "description"]
            if _format_section(link):  # A clip counts as a separate video.
                keys += ["id", "webpage_url", "section_start", "section_end", "_format_sort_fields"]
            info |= {key: link[key] for key in keys if link.get(key) not in (None, "")}
            if info.get("_type") == "url":  # Carry the overrides through the next link too.
                info["_type"] = "url_transparent"
        return info

    def _find_recorded_outcome(self, key: str) -> str | None:
        """Returns the outcome that the record of `key` implies, or None if it must be fetched."""
        record = self._directory.read_record(key)
        if record is None:
            return None
        if record.checksum:
            return "fetched before"
        return "too long" if record.duration_seconds > self._max_seconds else None

    def _process_video(self, info: YtDlpInfo, source: HarvestSource, link_key: str | None) -> str:
        """Downloads and records one video unless it is already recorded. Returns its outcome."""
        url = _sanitize_url(info.get("webpage_url") or source.url)
        # Ids are unique within a site, but the generic extractor derives them from file names.
        namespace = url if info.get("extractor_key") == "Generic" else info.get("extractor_key")
        video_key = f"{namespace} {info['id']}{_format_section(info)}"
        with self._get_lock(video_key):  # Two sources may lead to the same video.
            if outcome := self._find_recorded_outcome(video_key):
                return outcome
            if info.get("is_live") or info.get("live_status") in ("is_live", "is_upcoming"):
                return "too long"

            # An interrupted download resumes from its partial file in this directory.
            staging_directory = self._directory.get_staging_directory(video_key)
            record = DownloadRecord(url, _get_declared_duration(info))
            outcome = "too long"
            if record.duration_seconds <= self._max_seconds:
                record = replace(record, keyword=source.keyword)
                record, outcome = self._download_video(info, staging_directory, record)
            for key in filter(None, (video_key, link_key)):
                self._directory.write_record(key, record)
            shutil.rmtree(staging_directory, ignore_errors=True)
            return outcome

    def _download_video(
        self, info: YtDlpInfo, staging_directory: Path, record: DownloadRecord
    ) -> tuple[DownloadRecord, str]:
        """Downloads and checks a video. Returns the completed `record` and the outcome."""
        self._client.params["paths"] = {"home": str(staging_directory)}
        result = self._client.process_ie_result(info, download=True)
        path = Path(result["requested_downloads"][0]["filepath"])
        try:
            # Many sites declare no duration, so the file's own duration takes precedence.
            record = replace(record, duration_seconds=round(read_video_duration(path), 3))
        except UserError:
            path.unlink(missing_ok=True)
            raise UserError("the downloaded file is not a readable video") from None
        if record.duration_seconds > self._max_seconds:
            return record, "too long"
        record = replace(record, checksum=compute_file_checksum(path))
        with self._get_lock(record.checksum):
            if record.checksum in self._known_checksums:
                return record, "duplicate"
            return self._store_video(path, info, record), "downloaded"

    def _store_video(self, path: Path, info: YtDlpInfo, record: DownloadRecord) -> DownloadRecord:
        """Moves `path` into `videos/`, and returns `record` with the video's id and text."""
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", str(info["id"]))[:40].strip("_-") or "video"
        video_id = f"{stem}-{record.checksum[:10]}"
        # FFmpeg detects the format from the content, but directory listings filter by suffix.
        suffix = path.suffix.lower() if path.suffix.lower() in VIDEO_SUFFIXES else ".mp4"
        target_path = self._directory.video_directory / f"{video_id}{suffix}"
        # The file exists only if its record was lost. The user may have edited it since.
        if not target_path.exists():
            path.replace(target_path)
        self._known_checksums.add(record.checksum)
        return replace(
            record,
            video_id=video_id,
            description=info.get("description") or "",
            title=info.get("title") or "",
        )


class _YtDlpLogger:
    """The logger for yt-dlp. Its errors are demoted, because they are also raised as exceptions."""

    debug = info = error = staticmethod(logger.debug)

    def __init__(self) -> None:
        self._logged_warnings: set[str] = set()
        self._lock = threading.Lock()

    def warning(self, message: str) -> None:
        """Logs `message` once. yt-dlp warns of a missing JavaScript runtime for every video."""
        with self._lock:
            if message not in self._logged_warnings:
                self._logged_warnings.add(message)
                logger.warning("yt-dlp: %s", _remove_credentials(message))


def _get_declared_duration(info: YtDlpInfo) -> float:
    """Returns the seconds that the site declares for a video or clip, or 0 if it declares none."""
    end_seconds = info.get("section_end") or info.get("duration") or 0.0
    return end_seconds - (info.get("section_start") or 0)


def _format_section(info: YtDlpInfo) -> str:
    """Returns the key suffix that distinguishes a clip from its video, or "" for a whole video."""
    start = info.get("section_start") or 0
    end = info.get("section_end")
    return f" from {start} to {end}" if start or end else ""


def _find_disk_error(error: BaseException | None) -> OSError | None:
    """Returns the disk write error in the context chain of `error`. yt-dlp wraps such errors."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in DISK_WRITE_ERRNOS:
            return error
        if isinstance(error, PermissionError) and error.filename:
            return error
        error = error.__context__
    return None


def _enforce_size_limit(progress: YtDlpInfo) -> None:
    """Aborts a download whose declared or received size exceeds `MAX_DOWNLOAD_BYTES`."""
    byte_count = max(progress.get("total_bytes") or 0, progress.get("downloaded_bytes") or 0)
    if byte_count > MAX_DOWNLOAD_BYTES:
        raise UserError(f"larger than the limit of {MAX_DOWNLOAD_BYTES >> 30} GiB for a video")


def _sanitize_url(url: str) -> str:
    """Returns `url` without its credentials and its fragment."""
    return _remove_credentials(url).partition("#")[0]


def _remove_credentials(text: str) -> str:
    """Removes `user:password@` from every URL in `text`."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
