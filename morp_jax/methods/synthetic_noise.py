"""Injects noise into clean moment labels, to study methods at a known noise rate.

It simulates two of the errors that Vid-Morp (section 4) reports in machine-generated labels:
queries that do not match their video, and imprecise boundaries. `config.labels.spoil` is the rate.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float

from core_jax.dataset import Split
from core_jax.splits.subsets import select_text_features

# The standard deviation of a boundary's error at a noise rate of 1, in window lengths.
BOUNDARY_JITTER_STD = 1.1
# A window keeps at least this fraction of its length.
MIN_LENGTH_FRACTION = 0.1


def inject_label_noise(
    split: Split, rate: float, rng: np.random.Generator
) -> tuple[Split, Bool[np.ndarray, " labels"]]:
    """Replaces some queries with those of random labels, and adds noise to every boundary.

    Args:
        split: The clean labels.
        rate: The probability that a query is replaced. It also scales the boundary noise.
        rng: The source of all random numbers.

    Returns:
        The noisy split, and True for each label whose text has changed.
    """
    label_count = len(split.labels)
    is_replaced = rng.random(label_count) < rate
    random_indices = rng.integers(label_count, size=label_count)
    query_indices = np.where(is_replaced, random_indices, np.arange(label_count))
    durations = split.duration_seconds[split.video_index]

    noisy_labels = []
    for label, query_index, duration in zip(split.labels, query_indices, durations):
        windows = np.reshape(label.windows, (-1, 2))
        windows = jitter_boundaries(windows, duration, BOUNDARY_JITTER_STD * rate, rng)
        noisy_label = dataclasses.replace(
            label, text=split.labels[query_index].text, windows=tuple(map(tuple, windows.tolist()))
        )
        noisy_labels.append(noisy_label)
    is_mismatched = np.array([new.text != old.text for new, old in zip(noisy_labels, split.labels)])
    noisy_split = select_text_features(split, query_indices)
    return dataclasses.replace(noisy_split, labels=noisy_labels), is_mismatched


def jitter_boundaries(
    windows: Float[np.ndarray, "windows 2"],
    duration_seconds: float,
    relative_std: float,
    rng: np.random.Generator,
) -> Float[np.ndarray, "windows 2"]:
    """Returns `windows` with Gaussian noise on each boundary, clipped to the video.

    Args:
        windows: As (start, end), in seconds.
        duration_seconds: The duration of the video.
        relative_std: The standard deviation of the noise, in lengths of the window.
        rng: The source of the noise.
    """
    lengths = windows[:, 1] - windows[:, 0]
    noise = relative_std * lengths[:, None] * rng.normal(size=windows.shape)
    starts, ends = np.sort(windows + noise).T
    min_lengths = MIN_LENGTH_FRACTION * lengths
    starts = np.clip(starts, 0, duration_seconds - min_lengths)
    ends = np.clip(ends, starts + min_lengths, duration_seconds)
    return np.stack([starts, ends], axis=1)
