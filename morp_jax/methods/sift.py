"""`sift`, vidsift's own method for training on noisy moment labels.

A machine annotator's errors are consistent, so a model that is trained on them reproduces them.
`sift` instead checks each label against a clip-query similarity that is fitted on other videos, and
is therefore independent of the annotator's error in the label's own video.

1. `mismatch_detection` estimates the probability p that each query describes its window. The label
   gets the loss weight p. If p < 0.4, it is trained without its query, with the weight 1 - p.
2. `window_correction` moves each window to the span that maximizes
   10 IoU(span, window) + Σ_{c in span} log odds(c), over the clips c of its similarity curve.
3. The model is trained once, toward the soft target that `morp_jax.loss` defines.

Steps 1 and 2 each apply only if the labels as a whole show errors of that type. If they show
neither, `sift` trains exactly as `plain` does.
"""

import logging

import numpy as np

from core_jax.audit import QUERY_DROPPED_ACTION, Audit, format_weight_actions
from core_jax.batch import NO_TEXT_KEY
from core_jax.label_noise.noise_rate import NoiseRateEstimate
from core_jax.mesh import shardable
from core_jax.trainer import Outcome, Trainer
from morp_jax.consensus import fit_with_consensus
from morp_jax.loss import BOUNDARY_ACCURACY_KEY, CLIP_LOG_ODDS_KEY, UNVERIFIED_WINDOW_KEY
from morp_jax.methods.mismatch_detection import detect_mismatched_queries
from morp_jax.methods.similarity import ClipQuerySimilarity
from morp_jax.methods.window_correction import WindowCorrection, correct_windows
from morp_jax.methods.window_updates import refine_training_windows
from morp_jax.posterior import IOU_SHARPNESS

logger = logging.getLogger(__name__)

# A query with a lower clean probability is dropped. The value is below 0.5, because uninformative
# evidence can give every label a probability of 0.5.
MIN_CLEAN_PROBABILITY = 0.4
# With a few dozen labels, the interval of the mismatch rate always includes 0. The rate then counts
# if its estimate is high and its upper bound shows that the similarity is informative.
MIN_UNCERTAIN_MISMATCH_RATE = 0.1
MAX_INFORMATIVE_UPPER_BOUND = 0.75


@shardable
def train_with_sift(trainer: Trainer) -> Outcome:
    """Trains a model with `sift`. Reviewed labels are neither reweighted nor moved.

    A loss function can declare that it has no use for a soft target, with the attribute
    `needs_hard_targets`. It then gets ReCorrect's boundary adjustment and consensus instead.

    Args:
        trainer: Provides the training labels, the model and the loss.

    Returns:
        The trained weights, and an audit with each label's noise score, action and final windows.
    """
    # Step 1: reweight the queries.
    train = trainer.train
    similarity = ClipQuerySimilarity(trainer, force_fit=True)
    mismatch = detect_mismatched_queries(trainer, similarity)
    logger.info("sift: mismatched queries: %s", mismatch.noise_rate)
    clean_probability = np.ones(len(train))
    if _has_significant_mismatch_rate(mismatch.noise_rate):
        clean_probability = np.maximum(mismatch.clean_probability, trainer.trusted)
    is_mismatched = clean_probability < MIN_CLEAN_PROBABILITY
    query_weights = np.where(is_mismatched, 0, clean_probability) * train.target["weight"]
    # A window with a wrong query still shows what moments look like and where they occur.
    loss_weights = np.where(is_mismatched, 1 - clean_probability, clean_probability)
    train = train.with_target(weight=loss_weights * train.target["weight"])
    if is_mismatched.any():
        train = train.with_target(**{NO_TEXT_KEY: is_mismatched})

    # Step 2: correct the windows.
    similarity.refit_for_localization(query_weights)
    correction = correct_windows(trainer, similarity, query_weights)
    if correction:
        soft_targets = _build_soft_targets(correction, trainer.trusted)
        train = train.with_target(windows=correction.windows, **soft_targets)

    # Step 3: train.
    windows = train.target["windows"]
    if correction and getattr(trainer.loss.function, "needs_hard_targets", False):
        _, adjusted_windows = refine_training_windows(trainer, windows)
        train = train.with_target(windows=adjusted_windows)
        variables, windows = fit_with_consensus(trainer, train)
    else:
        variables = trainer.fit("train", train).weights
    actions = np.where(is_mismatched, QUERY_DROPPED_ACTION, format_weight_actions(query_weights))
    return Outcome(variables, Audit(mismatch.noise_scores, actions, windows))


def _has_significant_mismatch_rate(rate: NoiseRateEstimate) -> bool:
    """Returns whether the estimated `rate` of mismatched queries justifies reweighting them."""
    is_high = rate.estimate >= MIN_UNCERTAIN_MISMATCH_RATE
    return rate.lower_bound > 0 or (is_high and rate.upper_bound < MAX_INFORMATIVE_UPPER_BOUND)


def _build_soft_targets(
    correction: WindowCorrection, is_trusted: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the targets from which `softmax_loss` builds its soft target."""
    # Rescale each row so that its positive entries sum to at most IOU_SHARPNESS / 2. Otherwise a
    # second occurrence of the event could outweigh the IoU term of the soft target.
    positive_sums = correction.clip_log_odds.clip(0).sum(axis=1, keepdims=True)
    clip_log_odds = correction.clip_log_odds / np.maximum(positive_sums / (IOU_SHARPNESS / 2), 1)
    return {
        CLIP_LOG_ODDS_KEY: clip_log_odds,
        UNVERIFIED_WINDOW_KEY: (~is_trusted).astype(np.float32),
        BOUNDARY_ACCURACY_KEY: np.full(len(is_trusted), correction.boundary_accuracy, np.float32),
    }
