"""Matches numeric video ids across their different spellings.

The questions of MSVD-QA and MSRVTT-QA refer to videos as `1` and `2`, but the files of those
datasets are named `vid1` and `video2`.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from core_jax.io.video_ids import look_up_video, strip_video_extension

_NUMERIC_ID_PATTERN = re.compile(r"(vid|video)?0*(\d+)")


def find_by_id_aliases[T](
    find_entries: Callable[[Collection[str]], Mapping[str, T]], video_ids: Collection[str]
) -> dict[str, T]:
    """Returns the entry of each video, found under its id or else under an alias of that id.

    Args:
        find_entries: Returns the entries that exist for the given names. It is called once.
        video_ids: The videos to look up. None of these is used as an alias of another.

    Returns:
        The entries by video id. Videos without an entry are omitted.
    """
    reserved_names = set(video_ids)
    names_by_video = {}
    for video_id in video_ids:
        aliases = [alias for alias in _list_aliases(video_id) if alias not in reserved_names]
        names_by_video[video_id] = [video_id, *aliases]
    entries_by_name = find_entries(set(itertools.chain.from_iterable(names_by_video.values())))
    entries_by_video = {}
    for video_id, names in names_by_video.items():
        matching_names = [name for name in names if name in entries_by_name]
        if matching_names:
            entries_by_video[video_id] = entries_by_name[matching_names[0]]
    return entries_by_video


def look_up_videos[T](table: Mapping[str, T], video_ids: Collection[str]) -> dict[str, T]:
    """Returns the entry of `table` for each of `video_ids` that has one under any spelling.

    A key also matches without its video extension, unless that would make two keys equal.
    """
    stems = {key: strip_video_extension(key) for key in table}
    stem_counts = Counter(stems.values())
    entries_by_name = {stem: table[key] for key, stem in stems.items() if stem_counts[stem] == 1}
    entries_by_name.update(table)

    def find_entries(names: Collection[str]) -> dict[str, T]:
        return {name: entry for name in names if (entry := look_up_video(name, entries_by_name))}

    return find_by_id_aliases(find_entries, video_ids)


def _list_aliases(video_id: str) -> list[str]:
    """Returns the other spellings of `video_id` in order of preference, if it is numeric."""
    match = _NUMERIC_ID_PATTERN.fullmatch(video_id)
    if not match:
        return []
    # The number has no leading zeros, since ids that are stored in an integer array lose them.
    prefix, number = match.groups()
    return [number] if prefix else [number, f"vid{number}", f"video{number}"]
