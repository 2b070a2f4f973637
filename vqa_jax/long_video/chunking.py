"""Selects the parts of a video that a question is run on. This method is vidsift's own.

A question is about an interval of its video: its `clip`, or the whole video. A model averages its
input into a fixed number of clips, so it cannot resolve a brief event in a long interval. A long
interval is therefore also divided into chunks that overlap by half.

Let D be the 90th percentile of the training intervals' durations, and E the lengths of the training
evidence, or {D} if there is none. All times are in seconds. A chunk length that resolves E is

    S = max(min(D, 12 median(E)), 2 percentile_90(E))

If 1.5 S < D, chunks last S, and intervals longer than 1.5 S are chunked. Otherwise chunks last D,
and an interval is chunked only if it is longer than both 1.5 D and every training interval that is
not an outlier.

In training, each question is run on one chunk or on its whole interval. In prediction, it is run on
the whole interval and on every chunk, and `vqa_jax.long_video.chunk_merging` merges the results.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from core_jax.dataset import Split
from core_jax.schema import Pair
from core_jax.splits.chunks import (
    MAX_UNCHUNKED_RATIO,
    compute_chunk_ranges,
    compute_duration_limits,
    fit_chunk_seconds,
    partition_by_chunk_count,
)
from core_jax.splits.question_clips import compute_clip_rows, crop_split
from core_jax.temporal_iou import compute_intersection
from vqa_jax.answers import is_negative_answer

# A question trains on a chunk only if the chunk contains at least this fraction of its evidence.
MIN_EVIDENCE_FRACTION = 0.5

RowRanges = Int[np.ndarray, "chunks 2"]


class QuestionChunking(NamedTuple):
    """How long intervals are divided into chunks. With the defaults, none is divided.

    Attributes:
        chunk_seconds: The length of a chunk, or 0 to disable chunking.
        max_unchunked_seconds: An interval of up to this length is not divided.
    """

    chunk_seconds: float = 0.0
    max_unchunked_seconds: float = 0.0

    @classmethod
    def fit(cls, train: Split) -> QuestionChunking:
        """Returns the chunking for `train`, which is disabled if no duration is known."""
        interval_bounds = cls().make_prediction_split(train).compute_label_bounds()
        durations = np.diff(interval_bounds)[:, 0]
        if not durations.any():
            return cls()
        typical_duration, max_duration = compute_duration_limits(durations[durations > 0])
        evidence_seconds = [end - start for label in train.labels for start, end in label.evidence]
        chunk_seconds = fit_chunk_seconds(
            typical_duration, np.array(evidence_seconds or [typical_duration])
        )
        if MAX_UNCHUNKED_RATIO * chunk_seconds < typical_duration:
            return cls(chunk_seconds, MAX_UNCHUNKED_RATIO * chunk_seconds)
        return cls(typical_duration, max(MAX_UNCHUNKED_RATIO * typical_duration, max_duration))

    def make_prediction_split(self, split: Split) -> Split:
        """Returns `split` with each label on its whole interval, and then on each of its chunks."""
        return crop_split(split, list(self._iterate_row_ranges(split)))

    def make_training_split(self, train: Split, rng: np.random.Generator) -> Split:
        """Returns `train` with each label on one chunk, or on its whole interval.

        A label with evidence uses the chunk that contains the most of it, if that is at least half.
        A label without evidence uses a random chunk if its answer is "no". All other labels use
        their whole interval.

        Args:
            train: The training split.
            rng: Selects among equally suitable chunks.
        """
        seconds_per_row = (train.duration_seconds / train.row_counts)[train.video_index]
        selected_ranges = []
        for label, row_ranges, row_seconds in zip(
            train.labels, self._iterate_row_ranges(train), seconds_per_row
        ):
            index = _select_training_range(label, row_ranges * row_seconds, rng)
            selected_ranges.append(row_ranges[index : index + 1])
        return crop_split(train, selected_ranges)

    def partition_split(self, split: Split) -> list[Split]:
        """Returns `split` in parts, each of which has a bounded number of chunks in prediction."""
        chunk_counts = np.fromiter(map(len, self._iterate_row_ranges(split)), int)
        return partition_by_chunk_count(split, chunk_counts)

    def _iterate_row_ranges(self, split: Split) -> Iterator[RowRanges]:
        """Yields for each label the feature rows of its interval, then those of any chunks."""
        for label, video_index in zip(split.labels, split.video_index):
            row_count = int(split.row_counts[video_index])
            duration = float(split.duration_seconds[video_index])
            first_row, stop_row = compute_clip_rows(label, row_count, duration)
            interval_row_count = stop_row - first_row
            interval_seconds = interval_row_count / row_count * duration
            chunk_ranges = first_row + compute_chunk_ranges(
                interval_row_count, interval_seconds, self.chunk_seconds, self.max_unchunked_seconds
            )
            if len(chunk_ranges) == 1:  # The only range is the whole interval.
                yield chunk_ranges
            else:
                yield np.vstack([[first_row, stop_row], chunk_ranges])


def _select_training_range(
    label: Pair, bounds: Float[np.ndarray, "chunks 2"], rng: np.random.Generator
) -> int:
    """Returns the row of `bounds`, in seconds, to train on. Row 0 is the whole interval."""
    if len(bounds) == 1:
        return 0
    if not label.evidence:
        # "No" is true in every chunk. If it occurred only on whole intervals, a model could
        # predict it from the length of its input.
        return int(rng.integers(1, len(bounds))) if is_negative_answer(label.answer) else 0
    intersections = compute_intersection(bounds[:, None], np.array(label.evidence)).clip(0)
    interval_overlap, *chunk_overlaps = intersections.sum(axis=1)
    max_overlap = max(chunk_overlaps)
    if not interval_overlap or max_overlap < MIN_EVIDENCE_FRACTION * interval_overlap:
        return 0
    return 1 + int(rng.choice(np.flatnonzero(np.isclose(chunk_overlaps, max_overlap))))
