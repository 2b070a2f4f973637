"""The ReCorrect algorithm (Vid-Morp, section 4.1).

Its three modules, which section 5.4.3 ablates, run in this order:

1. Label cleaning drops the labels with the lowest contrastive score (`morp_jax.refinement`).
2. Boundary adjustment moves each window on its similarity curve (`morp_jax.refinement`).
3. Memory consensus correction changes the targets during training (`morp_jax.consensus`).
"""

import numpy as np

from core_jax.audit import Audit
from core_jax.errors import UserError
from core_jax.mesh import shardable
from core_jax.trainer import Outcome, Trainer
from morp_jax.consensus import fit_with_consensus
from morp_jax.defaults import ReCorrectHyperparameters
from morp_jax.methods.window_updates import CONTRAST_FUNCTIONS, refine_training_windows
from morp_jax.refinement import compute_keep_mask


@shardable
def train_with_recorrect(
    trainer: Trainer,
    clean: bool = ReCorrectHyperparameters.clean,
    adjust: bool = ReCorrectHyperparameters.adjust,
    correct: bool = ReCorrectHyperparameters.correct,
    ratio: float = ReCorrectHyperparameters.ratio,
    contrast: str = ReCorrectHyperparameters.contrast,
    frames: int = ReCorrectHyperparameters.frames,
    step: int = ReCorrectHyperparameters.step,
    shrink: float = ReCorrectHyperparameters.shrink,
    grow: float = ReCorrectHyperparameters.grow,
    trust: float = ReCorrectHyperparameters.trust,
    warm_up: float = ReCorrectHyperparameters.warm_up,
) -> Outcome:
    """Trains a model with ReCorrect. Reviewed labels are neither dropped nor moved.

    Args:
        trainer: Provides the training labels, the model and the loss.
        clean: Whether to apply label cleaning.
        adjust: Whether to apply boundary adjustment.
        correct: Whether to apply memory consensus correction.
        ratio: R, the fraction of the unreviewed labels that cleaning drops.
        contrast: The form of γ: `sums`, `means`, `inside` or `auto`.
        frames: T, the number of frames on which boundaries are adjusted.
        step: δ, in frames.
        shrink: α₁.
        grow: α₂.
        trust: λ.
        warm_up: The fraction of training before predictions enter the memory bank.

    Returns:
        The trained weights, and an audit with -γ as each label's noise score and its final windows.

    Raises:
        UserError: If `contrast` is unknown.
    """
    if contrast == "auto":
        contrast = "inside" if trainer.metadata.aligned_columns else "means"
    if contrast not in CONTRAST_FUNCTIONS:
        raise UserError(
            f"config.method.contrast must be one of {', '.join(CONTRAST_FUNCTIONS)} or auto, "
            f"not {contrast!r}"
        )

    # Semantics-guided refinement, section 4.1.1.
    original_windows = trainer.train.target["windows"]
    contrast_scores, adjusted_windows = refine_training_windows(
        trainer, original_windows, frames, contrast=contrast, step=step, shrink=shrink, grow=grow
    )
    keep_mask = trainer.train.target["weight"] > 0
    is_unverified = keep_mask & ~trainer.trusted
    drop_fraction = ratio if clean else 0
    keep_mask[is_unverified] = compute_keep_mask(contrast_scores[is_unverified], drop_fraction)
    windows = adjusted_windows if adjust else original_windows
    train = trainer.train.with_target(windows=windows, weight=keep_mask)

    # Memory consensus correction, section 4.1.2.
    if correct:
        variables, windows = fit_with_consensus(trainer, train, trust, warm_up)
    else:
        variables = trainer.fit("train", train).weights

    is_window_moved = (windows.flat_values != original_windows.flat_values).any(axis=1)
    is_label_moved = original_windows.reduce_rows(np.logical_or, is_window_moved)
    actions = np.where(keep_mask, np.where(is_label_moved, "moved", "kept"), "dropped")
    return Outcome(variables, Audit(-contrast_scores, actions, windows))
