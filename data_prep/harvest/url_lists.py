"""Reads the inputs of a harvest: a file of URLs, or a file of search keywords."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from core_jax.errors import UserError
from core_jax.io import files


@dataclass(frozen=True)
class HarvestSource:
    """One input line of a harvest.

    Attributes:
        url: A URL, or a yt-dlp search such as `ytsearch20:making tea`.
        keyword: The search keyword, or "" for a URL that the user listed.
        max_entries: The maximum number of entries to visit in a playlist, or None for all.
    """

    url: str
    keyword: str = ""
    max_entries: int | None = None


def read_url_sources(path: Path) -> list[HarvestSource]:
    """Returns a source for each distinct line of the file `path`.

    Raises:
        UserError: If the file lists nothing, or a line is not a single HTTP(S) URL.
    """
    sources = []
    for line, line_number in _read_distinct_lines(path).items():
        if not re.fullmatch(r"https?://\S+", line, re.IGNORECASE):
            raise UserError(
                f"{path}, line {line_number}: {line!r:.80} is not a single http(s):// URL"
            )
        sources.append(HarvestSource(line))
    return sources


def read_keyword_sources(path: Path, search: str, result_count: int) -> list[HarvestSource]:
    """Returns a search for each distinct keyword in a file.

    Args:
        path: A text file with one keyword on each line.
        search: A yt-dlp search prefix such as `ytsearch`, or a URL with `{}` for the keyword.
        result_count: The number of search results to visit for each keyword.

    Raises:
        UserError: If `search` has neither form, or the file lists nothing.
    """
    is_url_template = re.match(r"https?://.*\{\}", search) is not None
    if not is_url_template and not re.fullmatch(r"[a-z]+search[a-z]*", search):
        raise UserError(f"--search {search}: expected a name such as ytsearch, or a URL with {{}}")
    sources = []
    for keyword in _read_distinct_lines(path):
        if is_url_template:
            url = search.replace("{}", quote(keyword, safe=""))
        else:
            url = f"{search}{result_count}:{keyword}"
        sources.append(HarvestSource(url, keyword, result_count))
    return sources


def _read_distinct_lines(path: Path) -> dict[str, int]:
    """Returns the first line number of each distinct line, without blank lines and comments."""
    line_numbers: dict[str, int] = {}
    for line_number, raw_line in enumerate(files.read_text(path).split("\n"), 1):
        line = raw_line.lstrip("\ufeff").strip()
        if line and not line.startswith("#"):
            line_numbers.setdefault(line, line_number)
    if not line_numbers:
        raise UserError(f"{path}: the list is empty")
    return line_numbers
