"""Applies per-window functions to a training set. `recorrect` and `sift` both use this module.

`refine_windows` is the batched form of semantics-guided refinement (Vid-Morp, section 4.1.1), whose
formulas are in `morp_jax.refinement`. Windows are in fractions of their video.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from core_jax.data.ragged import Ragged
from core_jax.trainer import Trainer
from morp_jax import refinement
from morp_jax.defaults import ReCorrectHyperparameters
from morp_jax.methods.similarity import ClipQuerySimilarity

# The number of windows that are processed together. Their loops run until the slowest one ends.
WINDOW_BATCH_SIZE = 2048

# The values of `config.method.contrast`, other than `auto`.
CONTRAST_FUNCTIONS = {
    "means": lambda similarity, span: refinement.compute_mean_contrast(
        refinement.rescale_similarity(similarity), span
    ),
    "sums": refinement.compute_sum_contrast,
    "inside": refinement.compute_inside_mean,
}


@functools.partial(jax.jit, static_argnames=("contrast", "step", "frame_count"))
def refine_windows(
    similarity: Float[Array, "labels clips"],
    windows: Float[Array, "labels windows 2"],
    contrast: str = "means",
    step: int = ReCorrectHyperparameters.step,
    shrink: float = ReCorrectHyperparameters.shrink,
    grow: float = ReCorrectHyperparameters.grow,
    frame_count: int = 0,
) -> tuple[Float[Array, " labels"], Float[Array, "labels windows 2"]]:
    """Returns each label's highest contrastive score γ, and its adjusted windows b̂.

    Args:
        similarity: The similarity of each clip to the label's query.
        windows: Each label's windows, padded with empty ones.
        contrast: A key of `CONTRAST_FUNCTIONS`.
        step: δ, in frames.
        shrink: α₁.
        grow: α₂.
        frame_count: T. Each frame takes the similarity of its clip. If 0, a frame is a clip.
    """
    clip_count = similarity.shape[1]
    frame_count = frame_count or clip_count
    if frame_count != clip_count:
        clip_indices = (2 * np.arange(frame_count) + 1) * clip_count // (2 * frame_count)
        similarity = similarity[:, clip_indices]

    def refine_window(curve: Array, window: Array) -> tuple[Array, Array]:
        span = refinement.to_frame_span(window, frame_count)
        is_valid = window[1] > window[0]
        adjusted_span = refinement.adjust_boundaries(
            refinement.rescale_similarity(curve), span, step, shrink, grow
        )
        # A boundary that does not move keeps its exact time, and is not rounded to a frame.
        has_moved = is_valid & (adjusted_span != span)
        adjusted_window = jnp.where(has_moved, adjusted_span / frame_count, window)
        score = jnp.where(is_valid, CONTRAST_FUNCTIONS[contrast](curve, span), -jnp.inf)
        return score, adjusted_window

    refine_label = jax.vmap(refine_window, in_axes=(None, 0))
    scores, adjusted_windows = jax.lax.map(
        lambda arguments: refine_label(*arguments),
        (similarity, windows),
        batch_size=WINDOW_BATCH_SIZE,
    )
    return scores.max(axis=1), adjusted_windows


def refine_training_windows(
    trainer: Trainer,
    windows: Ragged,
    frame_count: int = ReCorrectHyperparameters.frames,
    **options: Any,
) -> tuple[Float[np.ndarray, " labels"], Ragged]:
    """Computes the training labels' similarity curves, and applies `refine_windows` to them.

    Args:
        trainer: Provides the training labels.
        windows: The windows of each training label.
        frame_count: T.
        **options: Further arguments of `refine_windows`.

    Returns:
        Each label's contrastive score, and its adjusted windows. A reviewed label keeps its
        original windows.
    """
    curves = ClipQuerySimilarity(trainer).map_curves(lambda curves, batch: curves[..., 0])
    if not trainer.metadata.aligned_columns:
        # A fitted similarity is 0 for an average clip, and α₁ assumes that this is the minimum.
        np.maximum(curves, 0, out=curves)

    def refine_batch(batch_curves: np.ndarray, batch_windows: np.ndarray) -> tuple[Array, Array]:
        single_windows = batch_windows[:, None]
        return refine_windows(batch_curves, single_windows, frame_count=frame_count, **options)

    window_scores, adjusted_values = map_windows(refine_batch, curves, windows)
    label_scores = windows.reduce_rows(np.maximum, window_scores)
    adjusted_windows = windows.with_flat_values(adjusted_values[:, 0])
    return label_scores, restore_trusted_windows(trainer, adjusted_windows)


def map_windows(
    function: Callable[..., Any], curves: Float[np.ndarray, "labels clips"], windows: Ragged
) -> Any:
    """Returns the results of `function` for every window, in the order of `windows.flat_values`.

    Args:
        function: Takes a batch of curves and one window for each, and returns a pytree of arrays.
        curves: Each label's curve.
        windows: Each label's windows.
    """
    flat_windows = windows.flat_values
    label_indices = windows.row_ids
    window_count = len(flat_windows)
    batch_size = min(WINDOW_BATCH_SIZE, window_count)
    batch_count = -(-window_count // batch_size)
    # The last batch is filled with repeated windows, so that only one shape is compiled.
    batches = np.resize(np.arange(window_count), (batch_count, batch_size))
    results = [
        jax.device_get(function(curves[label_indices[indices]], flat_windows[indices]))
        for indices in batches
    ]
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:window_count], *results)


def restore_trusted_windows(trainer: Trainer, moved_windows: Ragged) -> Ragged:
    """Returns `moved_windows`, with the original windows for the reviewed labels of `trainer`."""
    original_windows = trainer.train.target["windows"]
    is_trusted = trainer.trusted[original_windows.row_ids, None]
    return original_windows.with_flat_values(
        np.where(is_trusted, original_windows.flat_values, moved_windows.flat_values)
    )
