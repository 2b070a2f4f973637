"""Parses the time windows of an annotation row."""

from typing import Any, NamedTuple

from core_jax.io.records import InvalidFieldError, Record, parse_cell
from core_jax.schema import Label, Moment, Pair, WindowSeconds

MAX_WINDOW_COUNT = 1000


class WindowRoles(NamedTuple):
    """The roles of the columns that can contain a row's windows.

    Attributes:
        windows: The role for a list of windows. It takes precedence.
        start: The role for the start of a single window.
        end: The role for the end of a single window.
    """

    windows: str
    start: str
    end: str


def parse_windows(
    record: Record, roles: WindowRoles, units_per_second: float = 1.0
) -> tuple[WindowSeconds, ...]:
    """Returns the windows of `record` in seconds, or () if it has none.

    Args:
        record: An annotation row.
        roles: The fields that contain the windows.
        units_per_second: The frame rate if the times are frame numbers, and otherwise 1.

    Raises:
        InvalidFieldError: Unless every window is a pair of times with 0 <= start < end.
    """
    return tuple(
        record.parse_window(start, end, units_per_second)
        for start, end in get_raw_windows(record, roles)
    )


def get_raw_windows(record: Record, roles: WindowRoles) -> list[list[Any]]:
    """Returns the windows in the `roles` of `record` as pairs of unparsed times, or []."""
    if record[roles.windows] is not None:
        return parse_window_list(record[roles.windows])
    boundaries = [record[roles.start], record[roles.end]]
    return [] if boundaries == [None, None] else [boundaries]


def parse_window_list(value: Any) -> list[list[Any]]:
    """Returns `[[start, end], ...]`, with unparsed times.

    Args:
        value: A list of windows or a single window, either as a list or as JSON text.

    Raises:
        InvalidFieldError: If `value` has another shape, or more than `MAX_WINDOW_COUNT` windows.
    """
    windows = parse_cell(value)
    if isinstance(windows, list) and windows and not isinstance(windows[0], list):
        windows = [windows]
    if not isinstance(windows, list) or not all(map(_is_pair, windows)):
        raise InvalidFieldError("the windows are not pairs of a start and an end")
    if len(windows) > MAX_WINDOW_COUNT:
        raise InvalidFieldError(
            f"more than the limit of {MAX_WINDOW_COUNT:,} windows: {len(windows):,}"
        )
    return windows


def get_label_windows(label: Label) -> tuple[WindowSeconds, ...]:
    """Returns all windows of `label`: a moment's windows, or a question's evidence and clip."""
    if isinstance(label, Pair):
        return (*label.evidence, label.clip) if label.clip else label.evidence
    return label.windows if isinstance(label, Moment) else ()


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2
