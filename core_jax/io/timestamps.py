"""Parses times in the notations that people type: 83.5, 83,5, 83.5 s, 01:23.5 and 0:01:23,500."""

import math
import re
import unicodedata
from collections.abc import Iterable

_UNIT_SUFFIX_PATTERN = re.compile(r"(?<=[\d ])(s|secs?|seconds?)$", re.IGNORECASE)
# Matches [HOURS:]MINUTES:SECONDS.
_TIMECODE_PATTERN = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:[.,]\d+)?)")
_DECIMAL_PATTERN = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
# Matches a number with thousands separators, such as 1,234.5. Group 1 is the separator.
_GROUPED_PATTERN = re.compile(r"[1-9]\d{0,2}([,.'’ ])\d{3}(?:\1\d{3})*(?P<fraction>(?!\1)[.,]\d+)?")
# Matches 1,234 and 1.234, where group 1 is either a decimal mark or a thousands separator.
_AMBIGUOUS_PATTERN = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")


class AmbiguousTimeError(ValueError):
    """Raised for a time such as `1,234`, if it is unknown which decimal mark the file uses."""


def detect_decimal_mark(texts: Iterable[str], default: str = ".") -> str:
    """Returns the decimal mark that the numbers among `texts` use.

    Args:
        texts: Cells of a file. Those that are not numbers, or are ambiguous, are ignored.
        default: The result if no number has a decimal mark.

    Returns:
        "." or ",", or "" if both occur.
    """
    marks = set()
    for text in texts:
        if match := _GROUPED_PATTERN.fullmatch(text):
            if match["fraction"]:
                marks.add(match["fraction"][0])
        elif _DECIMAL_PATTERN.fullmatch(text):
            marks.update(set(text) & {".", ","})
    if len(marks) > 1:
        return ""
    return marks.pop() if marks else default


def parse_seconds(text: str, decimal_mark: str = ".") -> float:
    """Returns the time in `text`, in seconds.

    Args:
        text: A number with an optional unit, or a timecode.
        decimal_mark: The decimal mark of the file's other numbers. It only matters for a text such
            as `1,234`, which is accepted if its separator is `decimal_mark`.

    Raises:
        AmbiguousTimeError: If the separator in `text` may be a thousands separator.
        ValueError: If `text` is not a finite time.
    """
    normalized_text = " ".join(unicodedata.normalize("NFKC", text).split())
    number = _UNIT_SUFFIX_PATTERN.sub("", normalized_text).strip()
    if match := _TIMECODE_PATTERN.fullmatch(number):
        hours, minutes, seconds = map(_parse_decimal, match.groups("0"))
        value = round(3600 * hours + 60 * minutes + seconds, 9)
    elif (match := _AMBIGUOUS_PATTERN.fullmatch(number)) and match[1] != decimal_mark:
        integer_part, fractional_part = number.split(match[1])
        raise AmbiguousTimeError(
            f"{text!r} could mean {integer_part}{fractional_part} seconds or a little over "
            f"{integer_part}. Write all times with the same decimal mark and no thousands "
            "separator."
        )
    elif _DECIMAL_PATTERN.fullmatch(number):
        value = _parse_decimal(number)
    elif match := _GROUPED_PATTERN.fullmatch(number):
        value = _parse_decimal(number.replace(match[1], ""))
    else:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"not a time such as 83.5 or 01:23.5: {text[:40]!r}")
    return value


def _parse_decimal(text: str) -> float:
    return float(text.replace(",", "."))
