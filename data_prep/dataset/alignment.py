"""Temporal alignment of a video's feature streams.

Datasets and models assume that the rows of every stream are evenly spaced over the video's
duration. `align_streams` resamples the streams so that this holds, both in `vidsift prepare` and
at inference time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from core_jax.errors import UserError

# The maximum number of output rows per input row, however long the gaps between rows are.
MAX_UPSAMPLING_FACTOR = 8
# Extractors lose a row or two at the edges of a video, through rounding and their window length.
# A gap of at most this many rows is filled with the nearest row, and a longer one with zeros.
MAX_EDGE_GAP_ROWS = 2
# The fraction by which a stream's row count may differ from duration × fps.
RATE_TOLERANCE_FRACTION = 0.1

RowIntervals = Float[np.ndarray, "rows 2"]  # The start and end of each row, in seconds.


class VideoFeatures(NamedTuple):
    """One feature stream of one video.

    Attributes:
        features: The rows in temporal order, `[rows, width]`.
        source_location: The file that they come from, for error messages.
        fps: The stated rate in rows per second, if any.
        duration_seconds: The duration over which the rows are evenly spaced. Before alignment, it
            is known only for a decoded video.
        row_intervals: The rows' timestamps, if their file has any.
        is_vector: Whether the file has a 1-D array, which was read as a single row.
        padding_start_seconds: After alignment, the time from which the rows are zero padding, if
            there is any.
    """

    features: Float[np.ndarray, "rows width"]
    source_location: str
    fps: float | None
    duration_seconds: float | None = None
    row_intervals: RowIntervals | None = None
    is_vector: bool = False
    padding_start_seconds: float | None = None


class RateMismatchError(UserError):
    """The row count of `stream` contradicts its stated rate and the video's `duration` in seconds.

    Attributes:
        actual_fps: The row count divided by the duration.
        expected_fps: The stated rate.
    """

    def __init__(self, stream: VideoFeatures, duration: float) -> None:
        row_count = len(stream.features)
        self.actual_fps = row_count / duration
        self.expected_fps = stream.fps
        super().__init__(
            f"{stream.source_location} has {self.actual_fps:.3g} rows a second ({row_count:,} in "
            f"{duration:g} s), but the expected rate is {stream.fps:g}"
        )


def parse_timestamps(
    timestamps: np.ndarray, row_count: int, source_location: str
) -> RowIntervals | None:
    """Converts the timestamps in a feature file to an interval for each row.

    Args:
        timestamps: In seconds, either a start and an end for each row, or one time for each row.
            Single times are the rows' starts if the first is 0, and otherwise their centers.
        row_count: The number of feature rows.
        source_location: The file, for error messages.

    Returns:
        The intervals, or None if the timestamps carry no information: all zero, or for single
        times all equal.

    Raises:
        UserError: If `timestamps` has the wrong shape, or is not finite, non-negative and sorted.
    """
    if timestamps.shape not in ((row_count,), (row_count, 1), (row_count, 2)):
        raise UserError(
            f"{source_location}: times of shape {timestamps.shape} beside {row_count} rows"
        )
    times = timestamps.reshape(row_count, -1)
    is_sorted = all((np.diff(times, axis=axis) >= 0).all() for axis in (0, 1))
    if not (np.isfinite(times).all() and times.min() >= 0 and is_sorted):
        raise UserError(f"{source_location}: the rows' times must be seconds from 0 up, in order")
    if times.shape[1] == 2:
        return times if times[-1, 1] > 0 else None
    if times[-1, 0] == times[0, 0]:
        return None
    step = np.median(np.diff(np.unique(times)))
    offsets = np.array([0, 1]) if times[0, 0] == 0 else np.array([-0.5, 0.5])
    return times + step * offsets


def align_streams(
    streams: Sequence[VideoFeatures], stated_duration: float | None, needs_times: bool = False
) -> list[VideoFeatures]:
    """Resamples the streams of a video so that each is evenly spaced over the same duration.

    A row's time comes from its timestamp, or else from the stream's stated rate. A stream with
    neither, and a stream of a decoded video, is assumed to span the video already.

    Args:
        streams: All streams of one video.
        stated_duration: The video's duration in seconds according to the user, if known.
        needs_times: Whether the task predicts times, so that the duration must be known.

    Returns:
        The aligned streams. Their `duration_seconds` is the first that is known of the decoded
        video's duration, `stated_duration` and the end of the last timed row, or else None.

    Raises:
        RateMismatchError: If a stream's row count contradicts its stated rate.
        UserError: If a stream's timestamps contradict the duration, if a 1-D array is ambiguous,
            or if `needs_times` is set and the duration is unknown.
    """
    for stream in streams:
        if stream.is_vector and (needs_times or stream.fps):
            size = stream.features.size
            raise UserError(
                f"{stream.source_location}: a 1-D array of {size:,} values is ambiguous. Save it "
                f"with shape ({size}, 1) for one value per row, or (1, {size}) for a single row."
            )
    stream_intervals = [_get_row_intervals(stream) for stream in streams]
    end_times = [float(intervals[-1, 1]) for intervals in stream_intervals if intervals is not None]
    decoded_duration = max(stream.duration_seconds or 0.0 for stream in streams)
    duration = decoded_duration or stated_duration or round(max(end_times, default=0.0), 3)
    if not duration:
        if needs_times:
            raise UserError(
                f"{streams[0].source_location}: no times beside the rows, and no stated duration"
            )
        return list(streams)
    aligned_streams = []
    for stream, intervals in zip(streams, stream_intervals):
        if intervals is None:
            aligned_streams.append(stream._replace(duration_seconds=duration))
        else:
            aligned_streams.append(_resample_stream(stream, intervals, duration))
    return aligned_streams


def _get_row_intervals(stream: VideoFeatures) -> RowIntervals | None:
    """Returns the interval of each row, or None if the rows are assumed to span the video."""
    if stream.row_intervals is not None or stream.duration_seconds or not stream.fps:
        return stream.row_intervals
    return (np.arange(len(stream.features))[:, None] + np.array([0, 1])) / stream.fps


def _resample_stream(
    stream: VideoFeatures, intervals: RowIntervals, duration: float
) -> VideoFeatures:
    """Divides `duration` into equal steps, and takes the row nearest to the center of each."""
    rows = stream.features
    start = float(intervals[0, 0])
    end = float(intervals[-1, 1])
    row_centers = intervals.mean(axis=1)
    spacings = np.diff(np.unique(row_centers))
    step = float(np.median(spacings)) if len(spacings) else end - start
    max_gap = MAX_EDGE_GAP_ROWS * step
    if stream.row_intervals is None:
        if abs(end - duration) > max_gap + RATE_TOLERANCE_FRACTION * end:
            raise RateMismatchError(stream, duration)
    elif not duration / 2 - step <= end <= (1 + RATE_TOLERANCE_FRACTION) * duration + max_gap:
        raise UserError(
            f"{stream.source_location}: its rows' times end at {end:g}, and the video lasts "
            f"{duration:g} s. They must be in seconds, or be called timestamps_ms."
        )

    rate = stream.fps or 1 / (step or duration)
    max_count = MAX_UPSAMPLING_FACTOR * len(rows)
    output_count = int(np.clip(np.floor(duration * rate + 0.5), 1, max_count))
    output_centers = (np.arange(output_count) + 0.5) * duration / output_count
    stream = stream._replace(duration_seconds=duration, row_intervals=None)
    if output_count == len(rows) and (np.abs(row_centers - output_centers) < step / 2).all():
        return stream
    boundaries = (intervals[:-1, 1] + intervals[1:, 0]) / 2
    resampled = rows[np.searchsorted(boundaries, output_centers)]
    if start > max_gap:
        resampled[output_centers < start] = 0
    if duration - end > max_gap:
        resampled[output_centers > end] = 0
        stream = stream._replace(padding_start_seconds=end)
    return stream._replace(features=resampled)
