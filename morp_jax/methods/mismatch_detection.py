"""The step of `sift` that detects queries which do not describe their moment.

A negative sample is a label's video and window with a random label's query, so it is distributed
like a mismatched label. A logistic regression separates the labels from the negative samples by
these features:

- the mean similarity inside the window, and the mean and maximum similarity over the video;
- the query's highest cosine with the video's other queries, without and with the IoU of their
  windows as a factor, and the log of the video's label count.

The density ratio that it estimates gives the mismatch rate and each label's clean probability.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from core_jax.batch import Batch
from core_jax.data.clip_features import group_labels_by_video
from core_jax.data.text_embeddings import CenteredTextEmbeddings
from core_jax.label_noise.density_ratio import NoiseEstimate, estimate_density_ratio
from core_jax.temporal_iou import compute_iou
from core_jax.trainer import Trainer
from morp_jax.methods.similarity import (
    ClipQuerySimilarity,
    SimilarityCurves,
    compute_weighted_clip_mean,
)
from morp_jax.spans import compute_union_coverage

# The number of negative samples for each sampled label.
NEGATIVES_PER_LABEL = 8
# A label is compared with at most this many labels of its video.
MAX_SAME_VIDEO_LABELS = 256


def detect_mismatched_queries(trainer: Trainer, similarity: ClipQuerySimilarity) -> NoiseEstimate:
    """Returns the estimated mismatch rate, and each training label's clean probability.

    Args:
        trainer: Provides the training labels and the random numbers.
        similarity: The held-out similarity of the training labels.
    """
    all_indices = np.arange(len(trainer.train))
    sample_indices = similarity.sample_indices
    # The name of the generator determines its seed, so it must not change.
    negative_query_indices = trainer.rng("decoys").integers(
        len(all_indices), size=(NEGATIVES_PER_LABEL, len(sample_indices))
    )

    sampled_examples = similarity.train_examples.select_labels(sample_indices)
    negative_curve_features = []
    for query_indices in negative_query_indices:
        queries = trainer.train.select_labels(query_indices)
        negatives = dataclasses.replace(
            sampled_examples, sentence=queries.sentence, words=queries.words
        )
        negative_curve_features.append(similarity.map_curves(_compute_curve_features, negatives))

    consistency = _SameVideoConsistency(trainer)
    label_features = np.hstack(
        [
            similarity.map_curves(_compute_curve_features),
            consistency.compute_features(all_indices, all_indices[None])[0],
        ]
    )
    negative_features = np.dstack(
        [
            np.array(negative_curve_features),
            consistency.compute_features(sample_indices, negative_query_indices),
        ]
    )
    negative_features = negative_features.reshape(-1, label_features.shape[1])
    return estimate_density_ratio(label_features, negative_features, sample_indices)


def _compute_curve_features(
    curves: SimilarityCurves, batch: Batch
) -> Float[Array, "labels features"]:
    """Returns each curve's mean inside the windows, and its mean and maximum over the video."""
    coverage = compute_union_coverage(batch.target["windows"], curves.shape[1])
    inside_mean = compute_weighted_clip_mean(coverage, curves)
    return jnp.hstack([inside_mean, curves.mean(axis=1), curves.max(axis=1)])


class _SameVideoConsistency:
    """Compares a query with the other labels of a training video."""

    def __init__(self, trainer: Trainer) -> None:
        windows = trainer.train.target["windows"]
        self._first_windows = windows.values[windows.starts]
        self._video_indices = trainer.train_split.video_index
        self._labels_by_video = group_labels_by_video(self._video_indices)
        self._embeddings = CenteredTextEmbeddings(trainer.train)

    def compute_features(
        self,
        label_indices: Int[np.ndarray, " labels"],
        query_indices: Int[np.ndarray, "queries labels"],
    ) -> Float[np.ndarray, "queries labels 3"]:
        """Returns the three same-video features of each label's window with each of its queries.

        Args:
            label_indices: The labels that provide the video and the window.
            query_indices: For each of those, the labels that provide the query.
        """
        features = np.empty((*query_indices.shape, 3), np.float32)
        for positions in filter(len, group_labels_by_video(self._video_indices[label_indices])):
            video_labels = label_indices[positions]
            video_index = self._video_indices[video_labels[0]]
            neighbors = self._labels_by_video[video_index][:MAX_SAME_VIDEO_LABELS]
            cosines = self._embeddings[query_indices[:, positions]] @ self._embeddings[neighbors].T
            cosines = cosines.clip(0) * (video_labels[:, None] != neighbors)
            iou = compute_iou(
                self._first_windows[video_labels, None], self._first_windows[neighbors]
            )
            features[:, positions, 0] = cosines.max(axis=-1)
            features[:, positions, 1] = (cosines * iou).max(axis=-1)
            # The expected maximum of random cosines grows with their number.
            features[:, positions, 2] = np.log(len(neighbors))
        return features
