"""The retriever, which estimates whether a video or a chunk of it contains a queried event.

This method is vidsift's own. Unlike a moment model's scores, its results are comparable across
videos and queries, and they need only one matrix product with the query.

    query embedding   e = [normalize(text - text_mean), 1] projection
    curve             s_r = e · row_r, for the index rows r of a video
    chunk logit       z = a max(s_r) + b mean(s_r) + c, over the chunk's rows
    video logit       log(mean(exp(z))), over the video's chunks
    probability       sigmoid(z - log(chunk count)) for a chunk, and sigmoid(logit) for a video

The coefficients (a, b, c) are the `calibration`. `morp_jax.retrieval.training` fits a retriever to
a run's labels. `Retriever.from_reference_embeddings` needs no labels, but its encoder must embed
texts and frames in the same space. This module does not import JAX.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from core_jax.data.resampling import resample_frames
from core_jax.io.key_map import KeyMap
from core_jax.kernels.normalization import normalize_l2

# Half-open (start, stop) ranges of rows.
RowRanges = Int[np.ndarray, "ranges 2"]

# Without training, logit = 2.2 (z - 1.45), where z is the peak similarity in standard deviations of
# the reference texts' similarities. docs/methods/search.md describes how these were chosen.
UNTRAINED_LOGIT_SLOPE = 2.2
UNTRAINED_Z_SCORE_THRESHOLD = 1.45
# A chunk may be skipped if its log probability is this far below the best chunk's.
SKIP_LOG_PROBABILITY_MARGIN = 4.0
# The maximum number of row-query products that are held in memory together.
MAX_BLOCK_ELEMENTS = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class Retriever:
    """A calibrated linear similarity between texts and frames.

    The last three attributes are measured on held-out training videos. Their defaults apply to a
    retriever without that measurement. `can_skip_chunks` defaults to True because the predictions
    of runs of format 3 depend on it.

    Attributes:
        text_mean: Subtracted from a text's features.
        projection: Maps a normalized text to the frames' space. Its last row is a bias.
        frame_mean: Subtracted from a frame's features.
        reference_embeddings: Embeddings of diverse texts. If there are any, each frame is divided
            by the standard deviation of its products with them.
        index_stride_seconds: The duration of one index row.
        calibration: The logit's coefficients for the peak and for the mean, and its intercept.
        miss_rate: The estimated fraction of events that the retriever cannot detect.
        can_skip_chunks: Whether the model may skip a video's improbable chunks. A fitted retriever
            allows this only if it detected every held-out event.
        can_skip_videos: Whether a library may search only its most probable videos. A fitted
            retriever allows this under the same condition.
    """

    text_mean: Float[np.ndarray, " text_width"]
    projection: Float[np.ndarray, "text_width+1 width"]
    frame_mean: Float[np.ndarray, " width"]
    reference_embeddings: Float[np.ndarray, "texts width"]
    index_stride_seconds: float
    calibration: Float[np.ndarray, "3"]
    miss_rate: float = 0.0
    can_skip_chunks: bool = True
    can_skip_videos: bool = False

    @classmethod
    def from_reference_embeddings(
        cls,
        reference_texts: Float[np.ndarray, "texts text_width"],
        aligned_columns: slice = slice(None),
        frame_width: int = 0,
    ) -> Retriever:
        """Returns a training-free retriever whose curve is a z-score of the encoder's cosine.

        Some frames have a high cosine with any text. The query's cosine is therefore standardized
        by the mean and standard deviation of the reference texts' cosines with the same frame.

        Args:
            reference_texts: The encoder's embeddings of texts on diverse subjects.
            aligned_columns: The columns of a frame that are in the same space as the texts.
            frame_width: The number of columns of a frame. It defaults to the texts' width.
        """
        text_width = reference_texts.shape[1]
        frame_width = frame_width or text_width
        text_mean = reference_texts.mean(axis=0)
        projection = np.zeros((text_width + 1, frame_width), np.float32)
        projection[:-1, aligned_columns] = np.eye(text_width)
        intercept = -UNTRAINED_LOGIT_SLOPE * UNTRAINED_Z_SCORE_THRESHOLD
        return cls(
            text_mean=text_mean,
            projection=projection,
            frame_mean=np.zeros(frame_width, np.float32),
            reference_embeddings=normalize_and_append_ones(reference_texts - text_mean)
            @ projection,
            index_stride_seconds=1.0,
            calibration=np.array([UNTRAINED_LOGIT_SLOPE, 0, intercept]),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Retriever:
        """Returns the retriever whose `to_arrays` gave `arrays`."""
        return _KEY_MAP.from_dict(arrays)

    def to_arrays(self) -> dict[str, Any]:
        """Returns the attributes under the keys that they have in `weights.msgpack`."""
        return _KEY_MAP.to_dict(self)

    def embed_queries(
        self, texts: Float[np.ndarray, "texts text_width"]
    ) -> Float[np.ndarray, "texts width"]:
        """Returns the query embeddings for the text features `texts`."""
        return normalize_and_append_ones(texts - self.text_mean) @ self.projection

    def standardize_frames(
        self, frames: Float[np.ndarray, "frames width"]
    ) -> Float[np.ndarray, "frames width"]:
        """Returns `frames` centered and scaled for multiplication with a query embedding."""
        frames = frames.astype(np.float32) - self.frame_mean
        if len(self.reference_embeddings):
            frames /= (frames @ self.reference_embeddings.T).std(axis=1, keepdims=True) + 1e-6
        return frames

    def build_index_rows(
        self,
        frames: Float[np.ndarray, "frames width"],
        duration_seconds: float,
        chunk_frame_ranges: RowRanges,
    ) -> tuple[Float[np.ndarray, "rows width"], RowRanges]:
        """Returns all that the retriever needs of a video.

        Args:
            frames: The video's features.
            duration_seconds: The video's duration.
            chunk_frame_ranges: The (start, stop) of each chunk in `frames`.

        Returns:
            The index rows, and the range of those rows that each chunk overlaps. There is a row
            for each `index_stride_seconds`, smoothed with the kernel (1, 2, 1) / 4 and
            standardized. The values are rounded to float16, so an index can store them exactly.
        """
        row_count = min(max(round(duration_seconds / self.index_stride_seconds), 1), len(frames))
        rows = resample_frames(frames, row_count).astype(np.float32)
        padded = np.pad(rows, ((1, 1), (0, 0)), "edge")
        rows = self.standardize_frames((padded[:-2] + 2 * padded[1:-1] + padded[2:]) / 4)
        rows = rows.astype(np.float16).astype(np.float32)
        return rows, to_row_ranges(chunk_frame_ranges / len(frames), len(rows))

    def compute_presence_logits(
        self, curves: Float[np.ndarray, " rows *texts"], row_ranges: RowRanges
    ) -> Float[np.ndarray, " ranges *texts"]:
        """Returns the log odds that each of `row_ranges` of `curves` contains the event.

        They assume prior odds of 1:1 for each range.
        """
        return self.apply_calibration(compute_peak_and_mean(curves, row_ranges))

    def apply_calibration(self, peak_and_mean: Float[np.ndarray, "... 2"]) -> np.ndarray:
        """Returns the presence logit for each pair in `peak_and_mean`."""
        return peak_and_mean @ self.calibration[:2] + self.calibration[2]

    def compute_row_logits(self, peak_distances: np.ndarray, chunk_logit: Any) -> np.ndarray:
        """Returns the logit that a chunk would have if each of its rows were its peak.

        The odds are multiplied by at least `miss_rate`, since that fraction of the events is not at
        the peak.

        Args:
            peak_distances: How far each row's value is below the chunk's peak.
            chunk_logit: The chunk's presence logit.
        """
        decrease = max(self.calibration[0], 0) * peak_distances
        return chunk_logit + np.maximum(-decrease, self._log_miss_rate)

    def compute_weights(self, logits: np.ndarray, chunk_count: Any) -> np.ndarray:
        """Returns the presence probabilities by which a model's scores are multiplied.

        The odds are at least `miss_rate`, since that fraction of the events does not raise the
        logits. Chunks without evidence then get equal weights, and the model alone ranks them.

        Args:
            logits: The presence logits of chunks, or of their rows.
            chunk_count: The number of chunks in the video, which sets the prior.
        """
        return compute_presence_probabilities(np.maximum(logits, self._log_miss_rate), chunk_count)

    def select_chunks(self, logits: Float[np.ndarray, " chunks"]) -> Int[np.ndarray, " selected"]:
        """Returns the sorted indices of the chunks to run the model on, given their `logits`."""
        if not self.can_skip_chunks:
            return np.arange(len(logits))
        weights = self.compute_weights(logits, len(logits))
        return np.flatnonzero(weights >= weights.max() * math.exp(-SKIP_LOG_PROBABILITY_MARGIN))

    @property
    def _log_miss_rate(self) -> float:
        return math.log(self.miss_rate) if self.miss_rate else -math.inf


_KEY_MAP = KeyMap(
    Retriever,
    text_mean="text_centre",
    projection="projection",
    frame_mean="centre",
    reference_embeddings="background",
    index_stride_seconds="grain",
    calibration="calibration",
    miss_rate="miss_rate",
    can_skip_chunks="can_skip_chunks",
    can_skip_videos="can_skip_videos",
)


def compute_peak_and_mean(
    curves: Float[np.ndarray, " rows *texts"], row_ranges: RowRanges
) -> Float[np.ndarray, " ranges *texts 2"]:
    """Returns the maximum and the mean of `curves` in each of `row_ranges`."""
    # `reduceat` needs every stop to be a valid index. Its odd results lie between the ranges.
    padded = np.concatenate([curves, curves[-1:]])
    peaks = np.maximum.reduceat(padded, row_ranges.ravel())[::2]
    sums = np.add.reduceat(padded, row_ranges.ravel())[::2]
    means = (sums.T / (row_ranges[:, 1] - row_ranges[:, 0])).T
    return np.stack([peaks, means], axis=-1)


def to_row_ranges(spans: Float[np.ndarray, "ranges 2"], row_count: int) -> RowRanges:
    """Returns the nonempty range of rows that each span overlaps.

    Args:
        spans: As (start, end), in fractions of the video.
        row_count: The number of equally long rows in the video.
    """
    starts = np.floor(spans[:, 0] * row_count + 1e-4).clip(0, row_count - 1)
    stops = np.ceil(spans[:, 1] * row_count - 1e-4).clip(starts + 1, row_count)
    return np.stack([starts, stops], axis=1).astype(int)


def compute_presence_probabilities(logits: np.ndarray, chunk_count: Any = 1) -> np.ndarray:
    """Returns sigmoid(`logits` - log(`chunk_count`)), the probability that a chunk has the event.

    The prior odds are 1:1 for the video, divided equally among its `chunk_count` chunks.
    """
    return np.exp(-np.logaddexp(0, np.log(chunk_count) - logits))


def compute_video_logits(
    chunk_logits: Float[np.ndarray, " chunks *texts"], first_chunk_indices: Any = (0,)
) -> Float[np.ndarray, " videos *texts"]:
    """Returns the log odds that each video contains the event.

    A video's odds are the mean of its chunks' odds. The maximum would favor long videos, in which
    some chunk has a high logit only because of noise.

    Args:
        chunk_logits: The presence logits of the chunks of consecutive videos.
        first_chunk_indices: The index of each video's first chunk. The default is one video.
    """
    chunk_counts = np.diff(first_chunk_indices, append=len(chunk_logits))
    log_sums = np.logaddexp.reduceat(chunk_logits, first_chunk_indices)
    return (log_sums.T - np.log(chunk_counts)).T


def iterate_curve_blocks(
    rows: Float[np.ndarray, "rows width"], query_embeddings: Float[np.ndarray, "texts width"]
) -> Iterator[Float[np.ndarray, "rows block_texts"]]:
    """Yields `rows @ query_embeddings.T` in consecutive blocks of columns.

    A long video has many rows and many queries, so the whole product is quadratic in its length.
    """
    block_size = max(MAX_BLOCK_ELEMENTS // len(rows), 1)
    for start in range(0, len(query_embeddings), block_size):
        yield rows @ query_embeddings[start : start + block_size].T


def iterate_curves(
    rows: Float[np.ndarray, "rows width"], query_embeddings: Float[np.ndarray, "texts width"]
) -> Iterator[Float[np.ndarray, " rows"]]:
    """Yields the product of `rows` with each of `query_embeddings`."""
    for block in iterate_curve_blocks(rows, query_embeddings):
        yield from block.T


def normalize_and_append_ones(
    texts: Float[np.ndarray, "texts width"],
) -> Float[np.ndarray, "texts width+1"]:
    """Returns the L2-normalized `texts` in float32, with a last column of ones for the bias."""
    return np.column_stack([normalize_l2(texts), np.ones(len(texts))]).astype(np.float32)
