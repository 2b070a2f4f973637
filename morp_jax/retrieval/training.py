"""Fits a retriever to a run's labels, so that it can reject queries whose event is absent.

1. For each video stream, a ridge regression maps a query to the mean frame of its moment.
2. These projections are combined with an aligned stream's cosine and a pretrained run's projection,
   if there are any. The nonnegative weights come from a logistic regression that separates each
   moment from the rest of its video, and from the same moment with random queries.
3. `morp_jax.retrieval.calibration` converts the combined similarity to log odds.

Steps 2 and 3 score each video with projections that were fitted on the other four of five folds.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from core_jax.data.clip_features import map_videos
from core_jax.data.preprocessing import Preprocessor
from core_jax.data.ragged import Ragged
from core_jax.data.text_embeddings import compute_text_embeddings
from core_jax.dataset import Split
from core_jax.label_noise.density_ratio import fit_logistic_regression
from core_jax.schema import DatasetMetadata
from core_jax.splits.subsets import filter_split
from morp_jax.long_video.chunking import ChunkingConfig, compute_moment_lengths
from morp_jax.retrieval.calibration import (
    NEGATIVES_PER_LABEL,
    calibrate_retriever,
    collect_calibration_samples,
)
from morp_jax.retrieval.retriever import Retriever, normalize_and_append_ones, to_row_ranges
from morp_jax.retrieval.ridge_regression import fit_out_of_fold_projections
from morp_jax.spans import compute_span_coverage

# A projection for each fold, followed by one that is fitted on all labels, for new videos.
FoldProjections = Float[np.ndarray, "folds+1 text_width+1 width"]

FOLD_COUNT = 5
# The arguments of `fit_out_of_fold_projections`.
RIDGE_PENALTY = 0.005
WHITENING_REGULARIZER = 1.5
# The number of index rows that the median moment covers.
INDEX_ROWS_PER_MOMENT = 4
# A window that covers a smaller fraction of a frame overlaps it only because of rounding.
MIN_FRAME_COVERAGE = 1e-3
# To bound the time and memory, whole videos are sampled up to about these numbers of labels.
MAX_TRAINING_LABELS = 30_000
MAX_CALIBRATION_LABELS = 3_000
# Token sequences are padded to a multiple of this length, so that few shapes are compiled.
TOKEN_PADDING_MULTIPLE = 32


def compute_text_features(
    split: Split, preprocessor: Preprocessor
) -> Float[np.ndarray, "labels text_width"]:
    """Returns the retriever's input for each label's text.

    Args:
        split: The labels. If it has sentence embeddings, they are the features.
        preprocessor: Provides the vocabulary for bag-of-words features, which are used otherwise.
    """
    if split.sentence_embeddings.shape[1]:
        return split.sentence_embeddings.astype(np.float32)
    token_ids = preprocessor.encode_texts([label.text for label in split.labels]).to_padded()
    token_ids = np.pad(token_ids, ((0, 0), (0, -token_ids.shape[1] % TOKEN_PADDING_MULTIPLE)))
    features = np.asarray(compute_text_embeddings(split.sentence_embeddings, token_ids))
    return features[:, : len(preprocessor.vocabulary)]


def fit_retriever(
    train: Split,
    get_windows: Callable[[Split], Ragged],
    chunking_config: ChunkingConfig,
    preprocessor: Preprocessor,
    metadata: DatasetMetadata,
    pretrained: Retriever | None = None,
) -> Retriever:
    """Returns a retriever that is fitted to the training labels.

    Like the preprocessor, it depends only on the labels and not on the run's seed.

    Args:
        train: The training labels, on their whole videos.
        get_windows: Returns the windows of a split's labels, in fractions of their videos.
        chunking_config: Defines the chunks for which the logits are calibrated.
        preprocessor: Provides the mean frame and the vocabulary.
        metadata: Describes the dataset's streams.
        pretrained: The retriever of the run that is being fine-tuned, if there is one.
    """
    rng = np.random.default_rng(0)
    video_ranks = rng.permutation(len(train.video_ids))
    train, video_ranks = _sample_videos(train, video_ranks, MAX_TRAINING_LABELS)
    folds = video_ranks[train.video_index] % FOLD_COUNT

    text_features = compute_text_features(train, preprocessor)
    if pretrained:
        pretrained = _extend_text_width(pretrained, text_features.shape[1])
    text_mean = pretrained.text_mean if pretrained else text_features.mean(axis=0)
    texts = normalize_and_append_ones(text_features - text_mean)
    frame_mean = preprocessor.video_standardizer.mean
    inside_means, outside_means = _compute_mean_frames(train, get_windows(train), frame_mean)

    # Steps 1 and 2.
    components = _fit_stream_projections(texts, inside_means, folds, metadata)
    if pretrained:
        components.append(np.broadcast_to(pretrained.projection, components[0].shape))
    if metadata.aligned_columns:
        cosine_retriever = Retriever.from_reference_embeddings(
            text_features[:1], metadata.aligned_columns, len(frame_mean)
        )
        components.append(np.broadcast_to(cosine_retriever.projection, components[0].shape))
    projections = _combine_projections(components, texts, inside_means, outside_means, folds, rng)
    median_moment_seconds = float(np.median(compute_moment_lengths(train.labels)))
    retriever = Retriever(
        text_mean=text_mean,
        projection=projections[-1],
        frame_mean=frame_mean,
        reference_embeddings=np.zeros((0, len(frame_mean)), frame_mean.dtype),
        index_stride_seconds=median_moment_seconds / INDEX_ROWS_PER_MOMENT,
        calibration=np.zeros(3),
    )

    # Step 3.
    calibration_split, video_ranks = _sample_videos(train, video_ranks, MAX_CALIBRATION_LABELS)
    fold_retrievers = [
        dataclasses.replace(retriever, projection=projection) for projection in projections[:-1]
    ]
    samples = collect_calibration_samples(
        calibration_split,
        get_windows(calibration_split),
        compute_text_features(calibration_split, preprocessor),
        chunking_config,
        video_retrievers=[fold_retrievers[rank % FOLD_COUNT] for rank in video_ranks],
    )
    return calibrate_retriever(retriever, samples)


def average_frames(
    frames: Float[np.ndarray, "frames width"],
    frame_sum: Float[np.ndarray, " width"],
    windows: Float[np.ndarray, "windows 2"],
) -> Float[np.ndarray, "2 width"]:
    """Returns the mean of the frames inside the windows, and of those that no window overlaps.

    A frame that is partly inside is weighted by its coverage. A mean over no frames is replaced by
    the video's mean.

    Args:
        frames: The video's features.
        frame_sum: The sum of `frames`. With it, only the frames near the windows need to be read.
        windows: As (start, end), in fractions of the video.
    """
    row_ranges = to_row_ranges(windows, len(frames))
    start = row_ranges.min()
    stop = row_ranges.max()
    local_windows = (windows.astype(float) * len(frames) - start) / (stop - start)
    coverage = compute_span_coverage(local_windows, stop - start).sum(axis=0)
    weights = np.stack([coverage, coverage > MIN_FRAME_COVERAGE]).astype(np.float32)
    inside_sum, overlapped_sum = weights @ frames[start:stop]
    inside_count, overlapped_count = weights.sum(axis=1)
    outside_count = len(frames) - overlapped_count

    video_mean = frame_sum / len(frames)
    inside_mean = inside_sum / inside_count if inside_count else video_mean
    outside_mean = (frame_sum - overlapped_sum) / outside_count if outside_count else video_mean
    return np.stack([inside_mean, outside_mean])


def _sample_videos(
    split: Split, video_ranks: Int[np.ndarray, " videos"], label_count: int
) -> tuple[Split, Int[np.ndarray, " sampled_videos"]]:
    """Returns the lowest-ranked videos that have about `label_count` labels, and their ranks."""
    label_ranks = video_ranks[split.video_index]
    max_rank = np.sort(label_ranks)[:label_count][-1]
    return filter_split(split, label_ranks <= max_rank), video_ranks[video_ranks <= max_rank]


def _extend_text_width(retriever: Retriever, text_width: int) -> Retriever:
    """Returns `retriever` with zero weights for the words that fine-tuning appended."""
    added_count = text_width - len(retriever.text_mean)
    word_rows = np.pad(retriever.projection[:-1], ((0, added_count), (0, 0)))
    bias_row = retriever.projection[-1]
    return dataclasses.replace(
        retriever,
        text_mean=np.pad(retriever.text_mean, (0, added_count)),
        projection=np.vstack([word_rows, bias_row]),
    )


def _compute_mean_frames(
    split: Split, windows: Ragged, frame_mean: Float[np.ndarray, " width"]
) -> Float[np.ndarray, "2 labels width"]:
    """Returns each label's `average_frames`, with `frame_mean` subtracted."""

    def average_video(_: int, frames: np.ndarray, label_indices: np.ndarray) -> np.ndarray:
        centered_frames = frames - frame_mean
        frame_sum = centered_frames.sum(axis=0, dtype=float)
        label_means = [
            average_frames(centered_frames, frame_sum, windows.select_rows(index[None]).flat_values)
            for index in label_indices
        ]
        return np.stack(label_means, axis=1, dtype=np.float32)

    means = np.empty((2, len(windows), len(frame_mean)), np.float32)
    for label_indices, video_means in map_videos(split, average_video):
        means[:, label_indices] = video_means
    return means


def _fit_stream_projections(
    texts: Float[np.ndarray, "labels text_width+1"],
    moments: Float[np.ndarray, "labels width"],
    folds: Int[np.ndarray, " labels"],
    metadata: DatasetMetadata,
) -> list[FoldProjections]:
    """Returns the projections of each stream, which are 0 in the columns of the other streams."""
    stream_projections = []
    for start, stop in metadata.stream_column_ranges.values():
        projections = np.zeros((FOLD_COUNT + 1, texts.shape[1], moments.shape[1]), np.float32)
        projections[..., start:stop] = fit_out_of_fold_projections(
            texts,
            moments[:, start:stop],
            folds,
            RIDGE_PENALTY,
            WHITENING_REGULARIZER,
            fold_count=FOLD_COUNT + 1,
        )
        stream_projections.append(projections)
    return stream_projections


def _combine_projections(
    components: list[FoldProjections],
    texts: Float[np.ndarray, "labels text_width+1"],
    inside_means: Float[np.ndarray, "labels width"],
    outside_means: Float[np.ndarray, "labels width"],
    folds: Int[np.ndarray, " labels"],
    rng: np.random.Generator,
) -> FoldProjections:
    """Returns the weighted sum of `components` that best separates moments from negatives."""
    negative_indices = rng.integers(len(texts), size=(NEGATIVES_PER_LABEL, len(texts)))
    # Axis 1 has the moment, the rest of its video, and then the moment with each random query.
    scores = np.zeros((len(components), 2 + NEGATIVES_PER_LABEL, len(texts)))
    for projections, component_scores in zip(components, scores):
        query_embeddings = np.zeros_like(inside_means)
        # A random query also uses the moment's fold, whose projection was not fitted to its frames.
        moments_in_text_space = np.zeros_like(texts)
        for fold in range(FOLD_COUNT):
            mask = folds == fold
            query_embeddings[mask] = texts[mask] @ projections[fold]
            moments_in_text_space[mask] = inside_means[mask] @ projections[fold].T
        component_scores[0] = np.vecdot(query_embeddings, inside_means)
        component_scores[1] = np.vecdot(query_embeddings, outside_means)
        component_scores[2:] = [
            np.vecdot(moments_in_text_space, texts[indices]) for indices in negative_indices
        ]
    positive_scores = scores[:, 0].T
    negative_scores = scores[:, 1:].reshape(len(components), -1).T
    coefficients = fit_logistic_regression(positive_scores, negative_scores)
    weights = coefficients[:-1].clip(0).astype(np.float32)
    return np.einsum("p,p...->...", weights, np.array(components), optimize=True)
