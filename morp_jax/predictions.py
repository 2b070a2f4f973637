"""The prediction for one query and one video, in seconds. This module does not import JAX."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from morp_jax.highlights.ratings import resample_to_clip_grid

# Completes the error messages of features that need a retriever.
RETRIEVER_REQUIREMENT_MESSAGE = "a run that learned from video and windows, in vidsift 0.3 or later"
# An event is reported as absent if its presence probability is below this.
PRESENCE_THRESHOLD = 0.5


class MomentPrediction(NamedTuple):
    """The prediction of a trained or training-free model.

    Attributes:
        windows: Rows of (start, end, score), best first. A score is the window's expected IoU times
            the probability that the event is present.
        presence_probability: The probability that the video contains the event, if it is estimated.
        saliency: From 0 to 1 for equally long clips that cover the video, if it is predicted.
    """

    windows: Float[np.ndarray, "windows 3"]
    presence_probability: float | None
    saliency: Float[np.ndarray, " clips"] | None

    def to_rounded_windows(self) -> list[list[float]]:
        """Returns `windows` as lists, with times rounded to 3 decimals and scores to 6."""
        return np.hstack([self.windows[:, :2].round(3), self.windows[:, 2:].round(6)]).tolist()


class Window(NamedTuple):
    """A scored part of a video.

    Attributes:
        start: In seconds from the beginning of the video.
        end: In seconds from the beginning of the video.
        score: From 0 to 1. Higher is better.
    """

    start: float
    end: float
    score: float


class Result(NamedTuple):
    """The result of searching one video for a query, as the Python API returns it.

    Attributes:
        windows: The predicted moments, best first.
        match: The probability that the video contains the event, or None if it is not estimated.
        clips: Consecutive clips that cover the video, each with its saliency as the score. The list
            is empty if the model predicts no saliency.
    """

    windows: list[Window]
    match: float | None
    clips: list[Window]

    @classmethod
    def from_prediction(
        cls,
        prediction: MomentPrediction,
        duration_seconds: float,
        max_window_count: int,
        clip_seconds: float,
    ) -> Result:
        """Returns `prediction` with rounded values.

        Args:
            prediction: The model's prediction for one video.
            duration_seconds: The video's duration, to which the windows are clipped.
            max_window_count: The maximum number of windows to keep.
            clip_seconds: The length of each of `clips`. The last one may be shorter.
        """
        windows = [
            Window(start, min(end, duration_seconds), score)
            for start, end, score in prediction.to_rounded_windows()[:max_window_count]
        ]
        match = None
        if prediction.presence_probability is not None:
            match = round(prediction.presence_probability, 6)
        clips = []
        if prediction.saliency is not None:
            clips = _build_scored_clips(prediction.saliency, duration_seconds, clip_seconds)
        return cls(windows, match, clips)

    @property
    def is_absent(self) -> bool:
        """Whether the model estimates that the video does not contain the event."""
        return self.match is not None and self.match < PRESENCE_THRESHOLD

    def highlights(self, count: int = 5) -> list[Window]:
        """Returns the `count` most salient clips, best first."""
        return sorted(self.clips, key=lambda clip: -clip.score)[:count]


def _build_scored_clips(
    saliency: Float[np.ndarray, " clips"], duration_seconds: float, clip_seconds: float
) -> list[Window]:
    """Returns consecutive clips of `clip_seconds`, scored by the resampled `saliency`."""
    clip_count = max(math.ceil(round(duration_seconds, 3) / clip_seconds), 1)
    scores = resample_to_clip_grid(saliency, clip_count, duration_seconds / clip_seconds).round(6)
    starts = [index * clip_seconds for index in range(clip_count)]
    ends = [*starts[1:], duration_seconds]
    return list(map(Window, starts, ends, scores.tolist()))
