"""Removes local paths and video ids from the config, the code and the columns of an export."""

import io
import logging
import os
import re
import tokenize
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from core_jax.io.video_ids import find_shared_videos

REMOVED_PATH = "PATH_REMOVED"
# The first components of local paths that may not exist on the machine that exports.
COMMON_ROOTS = ("/home", "/Users", "/mnt", "/scratch")

_PATH_TAIL = r"[^\s'\"`,;:(){}\[\]<>\\]*"
_TEXT_TOKEN_TYPES = (
    tokenize.STRING,
    tokenize.FSTRING_MIDDLE,
    tokenize.TSTRING_MIDDLE,
    tokenize.COMMENT,
)

logger = logging.getLogger(__name__)


class PathRedactor:
    """Replaces local paths by `REMOVED_PATH`, and logs where it found each.

    A text is a local path if it starts with one of `known_paths`, `~/`, `gs://`, `s3://` or a
    top-level directory of the file system. A parameter path such as `/video/kernel` is not one.

    Args:
        known_paths: The paths that the run records. Unlike others, they may contain spaces.
    """

    def __init__(self, known_paths: Iterable[str]) -> None:
        absolute_paths = [path for path in known_paths if os.path.isabs(path) and path != "/"]
        absolute_paths.sort(key=len, reverse=True)
        roots = {*COMMON_ROOTS, *(f"/{name}" for name in os.listdir("/"))}
        roots.update("/" + path.split("/")[1] for path in absolute_paths)
        prefixes = [*absolute_paths, *(f"{root}/" for root in roots), "~/", "gs://", "s3://"]
        alternatives = "|".join(map(re.escape, prefixes))
        self._pattern = re.compile(rf"(?:file://|(?<![\w./*}}-]))(?:{alternatives}){_PATH_TAIL}")

    def has_path(self, text: str) -> bool:
        """Returns whether `text` contains a local path."""
        return bool(self._pattern.search(text))

    def redact_values(self, value: Any, location: str) -> Any:
        """Returns the JSON `value` with its strings redacted. `location` names it in the log."""
        if isinstance(value, Mapping):
            return {key: self.redact_values(value[key], f"{location}.{key}") for key in value}
        if isinstance(value, list):
            return [self.redact_values(child, location) for child in value]
        return self._redact_text(value, location) if isinstance(value, str) else value

    def redact_source(self, source: bytes, filename: str) -> bytes:
        """Returns the Python `source` of `filename` with its strings and comments redacted."""
        encoding, _ = tokenize.detect_encoding(io.BytesIO(source).readline)
        text = source.decode(encoding)
        lines = io.StringIO(text).readlines()
        # From the last token to the first, so that a replacement moves no other token.
        for token in reversed(list(tokenize.generate_tokens(io.StringIO(text).readline))):
            if token.type not in _TEXT_TOKEN_TYPES or not self.has_path(token.string):
                continue
            first_row, first_column = token.start
            last_row, last_column = token.end
            for row in range(first_row, last_row + 1):
                line = lines[row - 1]
                start = first_column if row == first_row else 0
                end = last_column if row == last_row else len(line)
                redacted = self._redact_text(line[start:end], f"{filename}, line {row}")
                lines[row - 1] = line[:start] + redacted + line[end:]
        return "".join(lines).encode(encoding)

    def _redact_text(self, text: str, location: str) -> str:
        redacted, path_count = self._pattern.subn(REMOVED_PATH, text)
        if path_count:
            logger.warning("%s: a local path is replaced by %s", location, REMOVED_PATH)
        return redacted


def redact_categories(
    categories: list[str], video_ids: Collection[str], path_redactor: PathRedactor
) -> list[str]:
    """Returns `categories` with a placeholder for each that has a video id or a local path.

    The other categories keep their indices, which a model may have learned embeddings for.

    Args:
        categories: The distinct texts in one extra column of the training annotations.
        video_ids: The training videos.
        path_redactor: Recognizes local paths.
    """
    # An id may be the whole text, or a part of a URL or of a file name.
    parts_by_category = {text: {text, *re.findall(r"[\w-]+", text)} for text in categories}
    id_parts = find_shared_videos(set().union(*parts_by_category.values()), video_ids)
    return [
        f"<removed {index}>" if parts & id_parts or path_redactor.has_path(text) else text
        for index, (text, parts) in enumerate(parts_by_category.items())
    ]
