"""Matches video ids that different files spell differently."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping

VIDEO_SUFFIXES = frozenset(
    ".3g2 .3gp .asf .avi .dav .divx .dv .f4v .flv .gif .h264 .h265 .hevc .ivf .m1v .m2t .m2ts .m2v "  # noqa: SIM905
    ".m4v .mjpeg .mjpg .mkv .mod .mov .mp4 .mpe .mpeg .mpg .mts .mxf .nut .ogg .ogm .ogv .qt .rm "
    ".rmvb .tod .ts .vob .vro .webm .wmv .wtv .y4m".split()
)

_VIDEO_SUFFIX_PATTERN = re.compile(
    f"({'|'.join(map(re.escape, sorted(VIDEO_SUFFIXES)))})$", re.IGNORECASE
)
_FEATURE_SUFFIX_PATTERN = re.compile(r"\.(npy|npz|h5|hdf5)$")
_NUMBER_PATTERN = re.compile(r"\d+([.,]\d+)?(e[+-]?\d+)?", re.IGNORECASE)
# `vidsift harvest` appends a checksum to the id that a website gives a video.
_CHECKSUM_SUFFIX_PATTERN = re.compile(r"(?<=.)-[0-9a-f]{10}$")
# What a spreadsheet saves for an id that it evaluated as a formula, such as `-abc`.
_SPREADSHEET_FORMULA_ERROR = "#NAME?"


def look_up_video[T](video: str, table: Mapping[str, T]) -> T | None:
    """Returns the entry of `table` for the id `video`, or None.

    `video` may have a file extension that the key lacks, as in TACoS. Either one may have
    ActivityNet's prefix `v_`.
    """
    stem = strip_video_extension(video)
    candidate_keys = (video, stem, f"v_{stem}", stem.removeprefix("v_"))
    return next((table[key] for key in candidate_keys if key in table), None)


def is_same_video(copied_id: str, original_id: str) -> bool:
    """Returns whether `copied_id` may be `original_id`, even after a spreadsheet has saved it.

    A spreadsheet turns `00607` into `607`, `1E234` into `1.00E+234`, and `-abc` into `#NAME?`.
    """
    if _NUMBER_PATTERN.fullmatch(copied_id) and _NUMBER_PATTERN.fullmatch(original_id):
        copied_number = float(copied_id.replace(",", "."))
        original_number = float(original_id.replace(",", "."))
        # Scientific notation keeps three significant digits.
        tolerance = 0.005 if "e" in copied_id.lower() else 0
        return math.isclose(copied_number, original_number, rel_tol=tolerance)
    if copied_id == _SPREADSHEET_FORMULA_ERROR:
        return True
    return look_up_video(copied_id, {strip_video_extension(original_id): True}) is not None


def strip_video_extension(video: str) -> str:
    """Returns the id `video` without an extension in `VIDEO_SUFFIXES`, in any letter case."""
    return _VIDEO_SUFFIX_PATTERN.sub("", video)


def find_shared_videos(videos: Iterable[str], other_videos: Iterable[str]) -> set[str]:
    """Returns the ids in `videos` that refer to a video in `other_videos`.

    The comparison ignores letter case, file extensions, ActivityNet's `v_` and leading zeros. It
    also ignores a directory or a `harvest` checksum that only one of two ids has. Ids with
    different directories or different checksums are different videos.
    """
    full_ids = set()
    all_variants = set()
    for video in other_videos:
        variants = _list_id_variants(video)
        full_ids.add(variants[0])
        all_variants.update(variants)
    shared_videos = set()
    for video in videos:
        variants = _list_id_variants(video)
        if variants[0] in all_variants or not full_ids.isdisjoint(variants):
            shared_videos.add(video)
    return shared_videos


def _list_id_variants(video: str) -> list[str]:
    """Returns the normalized id, then its forms without the checksum or the outer directories."""
    *directories, filename = re.split(r"[/\\]", unicodedata.normalize("NFKC", video).casefold())
    stem = strip_video_extension(_FEATURE_SUFFIX_PATTERN.sub("", filename)).removeprefix("v_")
    # A YouTube id may start or end with `_` or `-`, which `harvest` strips.
    names = [name.strip("_-") for name in (stem, _CHECKSUM_SUFFIX_PATTERN.sub("", stem))]
    names = [name.lstrip("0") if name.isdigit() else name for name in names]
    return [
        "/".join([*directories[depth:], name])
        for depth in range(len(directories) + 1)
        for name in names
    ]
