"""Summarizes the shape and rate of each stream, so that a wrong axis or rate is easy to notice."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from core_jax.schema import StreamMetadata
from data_prep.dataset.builder import VideoExample


class StreamStatistics:
    """Collects the duration of each video, and its row count in each of `streams`."""

    def __init__(self, streams: Sequence[StreamMetadata]) -> None:
        self._streams = streams
        self._durations: dict[str, float] = {}  # In seconds, by video id. 0 if it is unknown.
        self._row_counts: dict[str, list[int]] = {}  # By video id, a count for each stream.

    def track_examples(self, examples: Iterable[VideoExample]) -> Iterator[VideoExample]:
        """Yields `examples` unchanged, and records their shapes."""
        for example in examples:
            video_id = example.video_id
            # A video in several splits is counted once, with a duration if any split has one.
            if example.duration_seconds or video_id not in self._durations:
                self._durations[video_id] = example.duration_seconds
                self._row_counts[video_id] = [len(rows) for rows in example.stream_features]
            yield example

    def format_summary_lines(self) -> Iterator[str]:
        """Yields a line for each stream, with the range of its row counts and rates."""
        durations = np.array(list(self._durations.values()))
        has_duration = durations > 0
        stream_row_counts = np.array(list(self._row_counts.values())).T
        for stream, row_counts in zip(self._streams, stream_row_counts):
            shape = f"{_format_range(row_counts, ',.0f')} rows × {stream.width:,}"
            if has_duration.any():
                rates = row_counts[has_duration] / durations[has_duration]
                rate = f"{_format_range(rates, '.3g')} rows a second"
            else:
                rate = "at an unknown rate"
            yield f"Stream {stream.name}: {len(row_counts):,} videos of {shape}, {rate}"


def _format_range(values: np.ndarray, format_spec: str) -> str:
    """Returns "MIN to MAX (median MEDIAN)", or one number if all `values` format equally."""
    minimum, median, maximum = (
        format(quantile, format_spec) for quantile in np.quantile(values, [0, 0.5, 1])
    )
    return minimum if minimum == maximum else f"{minimum} to {maximum} (median {median})"
