"""Self-paced learning (Zeng et al., "Self-paced learning" and its implementation details).

1. Train the model f on all pairs.
2. Compute each pair's ratio r with `vqa_jax.ratio_test`. In the first round, set the threshold γ so
   that 10% of the pairs have r < γ. Later rounds use the same γ.
3. Replace the video of each pair with r < γ by the dummy video, and train f again.
4. Repeat from step 2 until no additional pair has r < γ.

The paper leaves some details open. Here, each round starts from new weights, a pair never gets its
video back, and other pairs of the same video keep theirs. The number of rounds is limited, and
pairs that a review has confirmed always keep their video.
"""

import functools
import itertools
import logging

import numpy as np

from core_jax.audit import Audit
from core_jax.mesh import shardable
from core_jax.trainer import Outcome, Trainer
from vqa_jax.defaults import SelfPacedHyperparameters
from vqa_jax.ratio_test import ratio_test

logger = logging.getLogger(__name__)


@shardable
def train_self_paced(
    trainer: Trainer,
    share: float = SelfPacedHyperparameters.share,
    max_rounds: int = SelfPacedHyperparameters.max_rounds,
) -> Outcome:
    """Trains the model with self-paced learning.

    Args:
        trainer: Supplies the model, the loss and the training pairs.
        share: The fraction of the pairs that have r < γ in the first round.
        max_rounds: The maximum number of times that the model is trained. A warning is logged if
            additional pairs have r < γ after the last round.

    Returns:
        The last round's weights, and an audit. A pair's suspicion is -log r in the first round, and
        its action is `blanked` if it was trained on with the dummy video.
    """
    train = trainer.train
    is_trainable = train.target["weight"] > 0
    compute_ratios = functools.partial(ratio_test, trainer.model, loss=trainer.loss)

    weights = trainer.fit("round1", train).weights
    first_ratios = trainer.per_label(compute_ratios, weights, train)
    gamma = np.quantile(first_ratios[is_trainable], share)

    ratios = first_ratios
    uses_dummy_video = np.zeros(len(train), bool)
    for round_count in itertools.count(1):
        is_newly_flagged = is_trainable & ~trainer.trusted & ~uses_dummy_video & (ratios < gamma)
        flagged_count = is_newly_flagged.sum()
        logger.info("ratio test: %d more pairs fall below γ = %.3f", flagged_count, gamma)
        if not flagged_count:
            break
        if round_count >= max_rounds:
            logger.warning(
                "Warning: self_paced has not converged at config.method.max_rounds=%d: %d pairs "
                "that were trained on with their video still fail the ratio test",
                max_rounds,
                flagged_count,
            )
            break
        uses_dummy_video |= is_newly_flagged
        weights = trainer.fit(f"round{round_count + 1}", train.mask_video(uses_dummy_video)).weights
        ratios = trainer.per_label(compute_ratios, weights, train)

    actions = np.where(uses_dummy_video, "blanked", "kept")
    return Outcome(weights, Audit(-np.log(first_ratios), actions))
