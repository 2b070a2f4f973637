"""Similarity curves: how well each clip of a training video matches a label's query.

If one encoder produced the texts and one of the video streams, the similarity is the cosine s_t of
Vid-Morp (section 4.1.1). For any other features, vidsift fits a similarity from the labels:

    s_c = v_c · ([q - mean(q), 1] P)

Here v_c is a clip, q is the query's embedding, and P is a ridge regression from a query to the
whitened mean clip of its moment. Each label uses a P that is fitted on the other folds of videos,
so no label is evidence for itself.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from core_jax.batch import Batch
from core_jax.data.examples import Examples
from core_jax.data.extra_fields import INTERNAL_TARGET_PREFIX
from core_jax.data.preprocessing import UnscaledFeatures
from core_jax.data.text_embeddings import compute_text_embeddings
from core_jax.trainer import Trainer
from morp_jax.retrieval.ridge_regression import fit_out_of_fold_projections
from morp_jax.spans import compute_union_coverage

# The last axis has the cosine if there is one, and then the fitted similarity if there is one.
SimilarityCurves = Float[Array, "labels clips curves"]

# The target that holds each label's cross-validation fold.
FOLD_KEY = f"{INTERNAL_TARGET_PREFIX}fold"
MAX_FOLD_COUNT = 10
# The projections and a method's statistics are estimated from about this many labels at most.
MAX_SAMPLE_LABELS = 20_000
# The arguments of `fit_out_of_fold_projections`.
RIDGE_PENALTY = 0.01
WHITENING_REGULARIZER = 3.0
LOCALIZATION_WHITENING_REGULARIZER = 30.0
# The fraction of a video's mean clip that `refit_for_localization` subtracts from its moments.
LOCALIZATION_VIDEO_MEAN_FRACTION = 0.8


class ClipQuerySimilarity:
    """Computes functions of the training labels' similarity curves on the devices, in batches.

    Args:
        trainer: Provides the training labels and the devices.
        force_fit: Whether to fit a similarity even if there is a cosine. It needs two videos.

    Attributes:
        sample_indices: The labels from which the projections and statistics are estimated.
        train_examples: The training examples, with each label's fold if a similarity is fitted.
        projection_params: The fitted `text_mean` and `projections`. Empty if nothing is fitted.
    """

    def __init__(self, trainer: Trainer, force_fit: bool = False) -> None:
        aligned_columns = trainer.metadata.aligned_columns
        preprocessor = trainer.preprocessor
        self._trainer = trainer
        self._unscaled = UnscaledFeatures(
            preprocessor.video_standardizer, preprocessor.text_standardizer, aligned_columns
        )
        self._step_functions: dict[Callable[..., Any], Callable[..., Any]] = {}
        self.sample_indices = _sample_labels_by_video(trainer)
        self.train_examples = trainer.train
        self.projection_params: dict[str, Array] = {}

        source_split, _ = trainer.train_split.origin
        video_count = len(source_split.video_ids)
        if not aligned_columns or (force_fit and video_count > 1):
            fold_count = min(MAX_FOLD_COUNT, max(video_count, 2))
            folds = trainer.assign_folds(fold_count, group_by_video=True)
            self.train_examples = self.train_examples.with_target(**{FOLD_KEY: folds})
            self._fit_projections(np.ones(len(self.train_examples)), 0.0, WHITENING_REGULARIZER)

    def refit_for_localization(self, label_weights: Float[np.ndarray, " labels"]) -> None:
        """Fits the projections again with `label_weights`, to locate events within a video.

        Most of each video's mean clip is subtracted. It shows whether a query matches the video,
        but not when. This does nothing if there is only a cosine.
        """
        if self.projection_params:
            self._fit_projections(
                label_weights, LOCALIZATION_VIDEO_MEAN_FRACTION, LOCALIZATION_WHITENING_REGULARIZER
            )

    def map_curves(
        self, function: Callable[..., Any], examples: Examples | None = None, *constants: Any
    ) -> Any:
        """Returns `function(curves, batch, *constants)`, concatenated over all batches.

        Args:
            function: A JAX function that returns a pytree with a leading label axis. It is compiled
                once for each function object.
            examples: `train_examples`, which is the default, or examples derived from them.
            *constants: Pytrees that are the same for every batch.
        """

        def apply_to_batch(arguments: tuple, batch: Batch) -> Any:
            projection_params, *batch_constants = arguments
            return function(self.compute_curves(projection_params, batch), batch, *batch_constants)

        step_function = self._step_functions.setdefault(function, apply_to_batch)
        arguments: Any = (self.projection_params, *constants)
        examples = self.train_examples if examples is None else examples
        return self._trainer.per_label(step_function, arguments, examples)

    def compute_curves(self, projection_params: dict[str, Array], batch: Batch) -> SimilarityCurves:
        """Returns the curves of `batch`, with a fitted one unless `projection_params` is empty."""
        curves = []
        if self._unscaled.aligned:
            curves.append(self._unscaled.cosine(batch))
        if projection_params:
            texts = _compute_regression_inputs(batch) - projection_params["text_mean"]
            fold_embeddings = jnp.einsum("lt,ftw->flw", texts, projection_params["projections"])
            query_embeddings = fold_embeddings[batch.target[FOLD_KEY], jnp.arange(len(batch.mask))]
            curves.append(jnp.einsum("lcw,lw->lc", batch.clips[batch.video], query_embeddings))
        return jnp.stack(curves, axis=-1)

    def _fit_projections(
        self,
        label_weights: Float[np.ndarray, " labels"],
        video_mean_fraction: float,
        whitening_regularizer: float,
    ) -> None:
        """Sets `projection_params` by weighted ridge regression on the sampled labels."""
        texts, moments = self._trainer.per_label(
            _compute_regression_pairs,
            {"video_mean_fraction": np.float32(video_mean_fraction)},
            self.train_examples.select_labels(self.sample_indices),
        )
        # The constant last column is not centered.
        text_mean = np.append(texts[:, :-1].mean(axis=0), np.float32(0))
        weights = label_weights[self.sample_indices]
        sqrt_weights = np.sqrt(weights / (weights.mean() + 1e-12), dtype=np.float32)[:, None]
        folds = self.train_examples.target[FOLD_KEY]
        projections = fit_out_of_fold_projections(
            sqrt_weights * (texts - text_mean),
            sqrt_weights * moments,
            folds[self.sample_indices],
            RIDGE_PENALTY,
            whitening_regularizer,
            fold_count=folds.max() + 1,
        )
        self.projection_params = self._trainer.devices.replicate_arrays(
            {"text_mean": text_mean, "projections": projections.astype(np.float32)}
        )


def compute_weighted_clip_mean(
    clip_weights: Float[Array, "labels clips"], values: Float[Array, "labels clips width"]
) -> Float[Array, "labels width"]:
    """Returns each label's mean of `values` with `clip_weights`, or 0 if its weights are all 0."""
    normalized_weights = clip_weights / (clip_weights.sum(axis=1, keepdims=True) + 1e-6)
    return jnp.einsum("lc,lcw->lw", normalized_weights, values)


def _sample_labels_by_video(trainer: Trainer) -> Int[np.ndarray, " sample"]:
    """Returns about `MAX_SAMPLE_LABELS` labels at most. Whole videos are sampled, to read fewer."""
    split = trainer.train_split
    video_ranks = trainer.rng("sample").permutation(len(split.video_ids))
    label_ranks = video_ranks[split.video_index]
    is_used = trainer.train.target["weight"] > 0
    max_rank = np.sort(label_ranks[is_used])[:MAX_SAMPLE_LABELS][-1]
    return np.flatnonzero(is_used & (label_ranks <= max_rank))


def _compute_regression_pairs(options: dict[str, Array], batch: Batch) -> tuple[Array, Array]:
    """Returns each label's text, and its moment's mean clip minus a fraction of its video's."""
    coverage = compute_union_coverage(batch.target["windows"], batch.clips.shape[1])
    video_offsets = options["video_mean_fraction"] * batch.clips.mean(axis=1)[batch.video]
    moments = compute_weighted_clip_mean(coverage, batch.clips[batch.video]) - video_offsets
    return _compute_regression_inputs(batch), moments


def _compute_regression_inputs(batch: Batch) -> Float[Array, "labels text_width+1"]:
    """Returns the text embeddings with a column of ones, for what all moments have in common."""
    embeddings = compute_text_embeddings(batch.sentence, batch.words)
    return jnp.pad(embeddings, ((0, 0), (0, 1)), constant_values=1)
