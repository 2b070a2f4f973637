"""Reads the per-clip saliency ratings of QVHighlights, TVSum and YouTube Highlights.

Every layout is converted to the same extra fields of a label:

- `saliency_scores`: for each rated clip, each rater's score.
- `relevant_clip_ids`: the indices of the rated clips. All other clips score 0. If this field is
  absent, every clip is rated.
- `clip_seconds`: the length of a clip. If it is absent, the clips divide the video evenly.
- `clip_count`: with `relevant_clip_ids`, the number of clips in the video, if that is known.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from core_jax.io.records import InvalidFieldError, Record, RecordFile, parse_cell
from core_jax.schema import DEFAULT_RATED_CLIP_SECONDS, SALIENCY_FIELD
from data_prep.annotations.columns import ColumnMap, find_column

MAX_CLIP_COUNT = 1_000_000
# Columns that have no role, but are read together with the ratings.
SALIENCY_METADATA_KEYS = ("relevant_clip_ids", "clip_seconds", "domain")
TVSUM_RATER_COUNT = 20


def find_ratings_column(file: RecordFile) -> str | None:
    """Returns the column `label` of `file` if it contains lists, as Lighthouse's ratings are."""
    name = find_column(file.column_names, "label")
    if name and any(isinstance(parse_cell(value), list) for value in file.get_values(name)):
        return name
    return None


def is_duration_clip_count(records: Sequence[Record], columns: ColumnMap) -> bool:
    """Returns whether `duration` counts clips, as it does in Lighthouse's TVSum files.

    In those, most `records` have ratings of shape `[duration, TVSUM_RATER_COUNT]`. The result is
    False if `columns` has `clip_seconds`, or if `--column` selected the duration.
    """
    if "duration" in columns.explicit_roles or find_column(columns.column_names, "clip_seconds"):
        return False
    match_count = 0
    for record in records:
        ratings = parse_cell(record["saliency"])
        if isinstance(ratings, list) and ratings and isinstance(ratings[0], list):
            shape = (len(ratings), len(ratings[0]))
            if shape == (parse_cell(record["duration"]), TVSUM_RATER_COUNT):
                match_count += 1
    return 2 * match_count > len(records)


def read_ratings(record: Record, extra_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that this module's docstring lists.

    Args:
        record: A row with the field `saliency`, and optionally `duration`.
        extra_fields: The row's parsed extra fields, which may include `relevant_clip_ids` and
            `clip_seconds`.

    Raises:
        InvalidFieldError: If the ratings are malformed, or do not fit the video.
    """
    scores = parse_numeric_array(
        parse_cell(record["saliency"]), (1, 2), "saliency is not a list of each clip's scores"
    )
    fields: dict[str, Any] = {SALIENCY_FIELD: scores.reshape(len(scores), -1).tolist()}
    clip_seconds = extra_fields.get("clip_seconds", DEFAULT_RATED_CLIP_SECONDS)
    if type(clip_seconds) not in (int, float) or not 0 < clip_seconds < math.inf:
        raise InvalidFieldError(f"clip_seconds is not a positive number: {clip_seconds}")
    if "relevant_clip_ids" not in extra_fields:
        return fields

    clip_ids = _parse_clip_ids(extra_fields["relevant_clip_ids"], len(scores))
    fields["relevant_clip_ids"] = clip_ids
    fields["clip_seconds"] = clip_seconds
    if record["duration"] is not None:
        duration = record.parse_seconds(record["duration"])
        fields["clip_count"] = _count_clips(duration, clip_seconds, max(clip_ids))
    return fields


def parse_numeric_array(value: Any, ranks: tuple[int, ...], error_message: str) -> np.ndarray:
    """Returns nested lists as a non-empty array of finite numbers.

    Args:
        value: Lists of numbers, Booleans, or numbers as text.
        ranks: The accepted numbers of dimensions.
        error_message: The message to raise.

    Raises:
        InvalidFieldError: If `value` is anything else.
    """
    try:
        array = np.array(value)
        if array.dtype.kind == "U":
            array = array.astype(float)
    except ValueError:
        raise InvalidFieldError(error_message) from None
    is_finite = array.dtype.kind in "biuf" and np.isfinite(array).all()
    if not is_finite or not array.size or array.ndim not in ranks:
        raise InvalidFieldError(error_message)
    return array + 0  # Converts Booleans to integers.


def _parse_clip_ids(value: Any, rated_clip_count: int) -> list[int]:
    clip_ids = parse_numeric_array(value, (1,), "relevant_clip_ids is not a list of numbers")
    if len(clip_ids) != rated_clip_count:
        raise InvalidFieldError(
            f"lists of unequal length: {len(clip_ids)} clips, {rated_clip_count} saliency scores"
        )
    is_in_range = clip_ids.min() >= 0 and clip_ids.max() < MAX_CLIP_COUNT
    if (clip_ids % 1).any() or not is_in_range or len(set(clip_ids)) < len(clip_ids):
        raise InvalidFieldError("relevant_clip_ids are not distinct whole numbers from 0")
    return clip_ids.astype(int).tolist()


def _count_clips(duration: float, clip_seconds: float, last_clip_id: int) -> int:
    """Returns the number of clips in a video. A final partial clip counts only if it is rated."""
    if last_clip_id * clip_seconds >= duration:
        raise InvalidFieldError(
            f"rates a clip after the video ends: clip {last_clip_id}, in {duration:g} s"
        )
    if duration / clip_seconds > MAX_CLIP_COUNT:
        raise InvalidFieldError(
            f"more than {MAX_CLIP_COUNT:,} clips: {clip_seconds:g} s each, in {duration:g} s"
        )
    return max(int(duration / clip_seconds), last_clip_id + 1)
