"""The step of `sift` that moves windows toward the event in their held-out similarity curves.

1. Test whether the boundaries have errors: a systematic offset (`boundary_bias`), or events that
   continue past them (`boundary_errors`). If neither is found, no window moves.
2. Remove any systematic offset from all windows.
3. Move each window to its most probable span (`morp_jax.posterior`), in two rounds of calibration.
4. Discard all changes if the events start or end gradually, since step 3 assumes a step function
   and would shrink such an event to its strongest part. Keep them if step 2 removed margins that
   show nothing of the event.
"""

import logging
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from core_jax.data.ragged import Ragged
from core_jax.trainer import Trainer
from morp_jax.methods.boundary_bias import (
    UNBIASED_EXTENT,
    correct_boundary_bias,
    estimate_boundary_bias,
)
from morp_jax.methods.boundary_errors import (
    MAX_GRADUALNESS,
    has_empty_margins,
    measure_gradualness,
    measure_spillover,
)
from morp_jax.methods.similarity import ClipQuerySimilarity
from morp_jax.methods.similarity_calibration import (
    SimilarityCalibration,
    compute_clip_log_odds,
    compute_curve_statistics,
    mix_curves,
)
from morp_jax.methods.window_updates import map_windows, restore_trusted_windows
from morp_jax.posterior import likeliest

logger = logging.getLogger(__name__)

# Inaccurate windows bias the calibration, so it is repeated after they have moved.
CALIBRATION_ROUND_COUNT = 2

_select_most_probable_windows = jax.jit(jax.vmap(likeliest))


class WindowCorrection(NamedTuple):
    """The result of `correct_windows`.

    Attributes:
        windows: Each label's corrected windows, in fractions of the video.
        clip_log_odds: The log odds that each clip is part of the label's event.
        boundary_accuracy: `Spillover.boundary_accuracy` of the original windows.
    """

    windows: Ragged
    clip_log_odds: Float[np.ndarray, "labels clips"]
    boundary_accuracy: float


def correct_windows(
    trainer: Trainer, similarity: ClipQuerySimilarity, query_weights: Float[np.ndarray, " labels"]
) -> WindowCorrection | None:
    """Returns the training labels' corrected windows, or None if they should not change.

    Args:
        trainer: Provides the training labels. The reviewed ones are never moved.
        similarity: The held-out similarity, after `refit_for_localization`.
        query_weights: The probability that each label's query is correct. At 0, the label's curve
            is ignored.
    """
    sample_indices = similarity.sample_indices
    sampled_examples = similarity.train_examples.select_labels(sample_indices)
    # The statistical tests use the sampled labels that have a query and are not reviewed.
    is_tested = ((query_weights > 0) & ~trainer.trusted)[sample_indices]
    if not is_tested.any():
        return None

    def fit_calibration(windows: Ragged) -> SimilarityCalibration:
        examples = sampled_examples.with_target(windows=windows.select_rows(sample_indices))
        statistics = similarity.map_curves(compute_curve_statistics, examples)
        return SimilarityCalibration.from_statistics(statistics, query_weights[sample_indices])

    def get_tested_windows(windows: Ragged) -> np.ndarray:
        return windows.values[windows.starts[sample_indices[is_tested]]]

    def compute_tested_curves(windows: Ragged) -> tuple[np.ndarray, np.ndarray]:
        examples = sampled_examples.with_target(windows=windows.select_rows(sample_indices))
        curves, is_outside = similarity.map_curves(mix_curves, examples, fit_calibration(windows))
        return curves[is_tested], is_outside[is_tested]

    # Step 1.
    original_windows = trainer.train.target["windows"]
    tested_windows = get_tested_windows(original_windows)
    curves, is_outside = compute_tested_curves(original_windows)
    extent = estimate_boundary_bias(curves, tested_windows)
    spillover = measure_spillover(curves, tested_windows, is_outside)
    if tuple(extent) == UNBIASED_EXTENT and not spillover.is_significant:
        logger.info("sift: no window is moved, since the boundaries show no errors")
        return None

    # Step 2.
    unbiased_values = correct_boundary_bias(original_windows.flat_values, extent)
    unbiased_windows = restore_trusted_windows(
        trainer, original_windows.with_flat_values(unbiased_values)
    )
    is_too_wide = has_empty_margins(curves, get_tested_windows(unbiased_windows), tested_windows)

    # Step 3. Every round starts from the unbiased windows, with a better calibration.
    windows = unbiased_windows
    for _ in range(CALIBRATION_ROUND_COUNT):
        examples = similarity.train_examples.with_target(windows=windows)
        log_odds = similarity.map_curves(compute_clip_log_odds, examples, fit_calibration(windows))
        log_odds[query_weights == 0] = 0
        moved_values = map_windows(_select_most_probable_windows, log_odds, unbiased_windows)
        windows = restore_trusted_windows(trainer, original_windows.with_flat_values(moved_values))

    # Step 4.
    curves, _ = compute_tested_curves(windows)
    gradualness = measure_gradualness(curves, get_tested_windows(windows), tested_windows)
    logger.debug("%s, gradualness %.3f, extent %s", spillover, gradualness, extent)
    if gradualness > MAX_GRADUALNESS and not is_too_wide:
        logger.info("sift: no window is moved, since the events start or end gradually")
        return None
    logger.info(
        "sift: windows are corrected. Events lie from %.0f%% to %.0f%% of their windows",
        100 * extent[0],
        100 * extent[1],
    )
    return WindowCorrection(windows, log_odds, spillover.boundary_accuracy)
