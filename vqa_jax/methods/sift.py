"""`sift` for QA: reweights or relabels each pair by its out-of-fold odds of being wrong.

This method is vidsift's own. The answer of a wrong pair is plausible for the question, but is not
about the video. It is therefore no more probable with the pair's video than with other videos,
which is the idea of the ratio test. It is also improbable for a model that has not memorized it,
which is the idea of selecting labels by their loss. Bayes' rule combines the two.

1. Train one model for each cross-validation fold. For a pair's original answer, let p be its
   out-of-fold probability, p' its mean out-of-fold probability with 8 random videos, and p_in its
   mean probability under the models that trained on it.
2. The likelihood of that answer is p if the pair is correct. If the pair is wrong, the true answer
   is another one, and the original answer was drawn from the remaining plausible ones:

        L_wrong = min((1 - p) p' / (1 - p'), 1)

   Select the noise rate ρ, and a softmax temperature for the probabilities, that maximize
   Σ log((1 - ρ) p + ρ L_wrong).
3. Rescore the original answer and its 4 most probable alternatives by their consistency with the
   video's other pairs (`vqa_jax.methods.consistency`). With the resulting p, a refitted temperature
   and ρ clipped to [0.01, 0.25], a pair's odds of being wrong are

        odds = ρ L_wrong / ((1 - ρ) p)

4. Rank the pairs by odds · (1 - p_in) / p_in, and reassign the same set of odds in that order.
5. The posterior of the original answer is 1 / (1 + 1.5 odds), or 1 if a review has confirmed it.
   The alternatives divide the remainder by the softmax of their consistency logits.
6. Train the final model on each pair's most probable answer, weighted by the margin of its
   posterior over that of the second most probable answer.
"""

import dataclasses
import functools
import logging
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from core_jax.audit import Audit, format_weight_actions
from core_jax.batch import Batch
from core_jax.label_noise.noise_rate import MAX_NOISE_RATE, NoiseRateEstimate
from core_jax.mesh import shardable
from core_jax.modeling.modes import apply_model
from core_jax.step import Variables
from core_jax.trainer import Outcome, Trainer
from vqa_jax.answers import YES_NO_ANSWERS, normalize_answer
from vqa_jax.defaults import QASiftHyperparameters
from vqa_jax.loss import compute_answer_probabilities
from vqa_jax.methods.consistency import (
    compute_consistency_logits,
    compute_softmax,
    list_candidate_answers,
)

logger = logging.getLogger(__name__)

# The calibrations among which step 2 selects. The first leaves the probabilities unchanged.
INVERSE_TEMPERATURES = np.array([1, 0.35, 0.5, 0.7, 1.4, 2, 3], np.float32)
NOISE_RATE_GRID = np.linspace(0, MAX_NOISE_RATE, 101)
MIN_NOISE_RATE = 0.01  # At ρ = 0, all odds would be 0, and the pairs could not be ranked.
# Fold models that learn nothing from the video estimate ρ = 0.5, which would flip every yes and no.
MAX_PRIOR_NOISE_RATE = 0.25
# The 95% profile likelihood interval has the rates within this distance of the maximum.
INTERVAL_LOG_LIKELIHOOD_DROP = 1.92
VIDEO_SHUFFLE_COUNT = 8
ALTERNATIVE_ANSWER_COUNT = 4
PROBABILITY_EPSILON = 1e-4  # Smooths p, 1 - p, p' and 1 - p'.
IN_FOLD_EPSILON = 1e-3  # Smooths p_in and 1 - p_in.
MIN_LEARNED_PROBABILITY = 0.5  # A pair with a lower p_in was not learned even by training on it.
# The odds at which the original answer's posterior is 0.5. They are below 1 because a wrong pair
# harms training more than a correct pair helps it.
NOISE_ODDS_THRESHOLD = 2 / 3


class FoldAnswerPredictions(NamedTuple):
    """The fold models' predictions for each training pair.

    Attributes:
        answer_ids: The original answer, then the most probable alternatives out of fold. If a
            question has too few answers, the original one is repeated as padding.
        log_probabilities: Their out-of-fold log probabilities, which are -inf for padding.
        out_of_fold_probability: p, at each of `INVERSE_TEMPERATURES`.
        shuffled_video_probability: p', at each of `INVERSE_TEMPERATURES`.
        in_fold_probability: p_in.
    """

    answer_ids: Int[np.ndarray, "pairs answers"]
    log_probabilities: Float[np.ndarray, "pairs answers"]
    out_of_fold_probability: Float[np.ndarray, "pairs temperatures"]
    shuffled_video_probability: Float[np.ndarray, "pairs temperatures"]
    in_fold_probability: Float[np.ndarray, " pairs"]


@shardable
def train_with_sift(
    trainer: Trainer,
    folds: int = QASiftHyperparameters.folds,
    fold_length: float = QASiftHyperparameters.fold_length,
) -> Outcome:
    """Trains the fold models, corrects the pairs, and then trains the final model.

    Args:
        trainer: Supplies the model and the training pairs.
        folds: The number of cross-validation folds.
        fold_length: The training length of each fold model, as a fraction of `config.epochs`.

    Returns:
        The final weights, and an audit in which a pair's suspicion is its log odds of being wrong.
    """
    train = trainer.train
    is_trainable = train.target["weight"] > 0
    predictions = _cross_validate_answers(trainer, folds, fold_length)
    noise_rate = _estimate_noise_rate(predictions, is_trainable)
    logger.info("sift: wrong pairs: %s", noise_rate)

    logits = compute_consistency_logits(
        trainer, predictions.answer_ids, predictions.log_probabilities
    )
    noise_odds = _compute_final_odds(predictions, logits, noise_rate.estimate, is_trainable)
    clean_probability = np.maximum(1 / (1 + noise_odds / NOISE_ODDS_THRESHOLD), trainer.trusted)
    posterior = compute_answer_posterior(clean_probability, logits)

    # The targets are hard. Soft targets would also teach the fold models' errors, which are as
    # harmful as the labels' errors.
    best_columns = posterior.argmax(axis=1)
    margins = np.diff(np.sort(posterior))[:, -1]
    best_answer_ids = predictions.answer_ids[np.arange(len(train)), best_columns]
    answer_ids = np.where(is_trainable, best_answer_ids, train.target["answer"])
    corrected_train = train.with_target(answer=answer_ids, weight=margins * train.target["weight"])

    actions = np.where(best_columns == 0, format_weight_actions(margins), "relabelled")
    audit = Audit(np.log(noise_odds), actions, answers=answer_ids)
    return Outcome(trainer.fit("train", corrected_train).weights, audit)


def predict_answer_probabilities(
    model: nn.Module, variables: Variables, batch: Batch
) -> tuple[Array, Array, Array]:
    """Applies `model` with `variables` to `batch`, and compares each answer with its alternatives.

    Returns:
        Three arrays. The first is the original answer's probability at each inverse temperature,
        of shape `[labels, 7]`. The second has the ids of that answer and of its 4 most probable
        alternatives, of shape `[labels, 5]`. The third has the probabilities of those ids.
    """
    probabilities = compute_answer_probabilities(apply_model(model, variables, batch))
    original_ids = batch.target["answer"]
    rows = jnp.arange(len(probabilities))
    tempered_logits = jnp.log(probabilities + 1e-12)[:, None] * INVERSE_TEMPERATURES[:, None]
    calibrated_probabilities = jax.nn.softmax(tempered_logits)[rows, :, original_ids]

    # The padding supplies alternatives if there are too few answers.
    probabilities = jnp.pad(probabilities, ((0, 0), (0, ALTERNATIVE_ANSWER_COUNT)))
    without_original = probabilities.at[rows, original_ids].set(-1)
    _, alternative_ids = jax.lax.top_k(without_original, ALTERNATIVE_ANSWER_COUNT)
    answer_ids = jnp.column_stack([original_ids, alternative_ids])
    return calibrated_probabilities, answer_ids, probabilities[rows[:, None], answer_ids]


def estimate_noise_odds(
    probability: Float[np.ndarray, "pairs temperatures"],
    shuffled_video_probability: Float[np.ndarray, " pairs #temperatures"],
    noise_rates: Float[np.ndarray, " rates"] = NOISE_RATE_GRID,
) -> tuple[Float[np.ndarray, " pairs"], NoiseRateEstimate]:
    """Fits the noise rate ρ and the temperature by maximum likelihood (step 2).

    Args:
        probability: p, at each candidate temperature.
        shuffled_video_probability: p', at each candidate temperature or at only one.
        noise_rates: The candidate values of ρ.

    Returns:
        Each pair's odds of being wrong, and ρ with its 95% interval.
    """
    correct_likelihood = probability + PROBABILITY_EPSILON
    wrong_likelihood = np.minimum(
        (1 - probability + PROBABILITY_EPSILON)
        * (shuffled_video_probability + PROBABILITY_EPSILON)
        / (1 - shuffled_video_probability + PROBABILITY_EPSILON),
        1,
    )
    log_likelihood = np.stack(  # [rates, temperatures]
        [
            np.log((1 - rate) * correct_likelihood + rate * wrong_likelihood).sum(axis=0)
            for rate in noise_rates
        ]
    )
    rate_index, temperature_index = np.unravel_index(log_likelihood.argmax(), log_likelihood.shape)
    best_rate = noise_rates[rate_index]
    min_log_likelihood = log_likelihood.max() - INTERVAL_LOG_LIKELIHOOD_DROP
    interval_rates = noise_rates[log_likelihood.max(axis=1) >= min_log_likelihood]
    estimate = NoiseRateEstimate.from_bounds(best_rate, interval_rates.min(), interval_rates.max())

    prior = max(best_rate, MIN_NOISE_RATE)
    wrong_joint = prior * wrong_likelihood[:, temperature_index]
    correct_joint = (1 - prior) * correct_likelihood[:, temperature_index]
    return wrong_joint / correct_joint, estimate


def compute_answer_posterior(
    clean_probability: Float[np.ndarray, " pairs"], logits: Float[np.ndarray, "pairs answers"]
) -> Float[np.ndarray, "pairs answers"]:
    """Returns the posterior of each candidate answer (step 5).

    Args:
        clean_probability: The posterior of the original answer, which is in column 0. It becomes 1
            if the pair has no alternative.
        logits: The alternatives divide the remainder by the softmax of these. Padding is -inf.
    """
    has_alternative = ~np.isinf(logits[:, 1:]).all(axis=1, keepdims=True)
    alternative_fractions = compute_softmax(np.where(has_alternative, logits[:, 1:], 0))
    alternatives = (1 - clean_probability[:, None]) * alternative_fractions * has_alternative
    return np.column_stack([1 - alternatives.sum(axis=1), alternatives]).astype(np.float32)


def _cross_validate_answers(
    trainer: Trainer, fold_count: int, fold_length: float
) -> FoldAnswerPredictions:
    """Trains the fold models, and returns their predictions (step 1)."""
    train = trainer.train
    split = trainer.train_split
    # Folds are not grouped by video, so a fold model has trained on the video's other pairs.
    fold_ids = trainer.assign_folds(fold_count, group_by_video=False)
    predict = functools.partial(predict_answer_probabilities, trainer.model)

    answer_ids = np.zeros((len(train), 1 + ALTERNATIVE_ANSWER_COUNT), np.int32)
    probabilities = np.zeros(answer_ids.shape, np.float32)
    out_of_fold_probability = np.zeros((len(train), len(INVERSE_TEMPERATURES)))
    shuffled_video_probability = np.zeros_like(out_of_fold_probability)
    in_fold_probability = np.zeros(len(train))
    for fold in range(fold_count):
        variables = trainer.fit_fold_model(fold, fold_ids, train, fold_length)
        is_held_out = fold_ids == fold
        calibrated, fold_answer_ids, fold_probabilities = trainer.per_label(
            predict, variables, train
        )
        out_of_fold_probability[is_held_out] = calibrated[is_held_out]
        answer_ids[is_held_out] = fold_answer_ids[is_held_out]
        probabilities[is_held_out] = fold_probabilities[is_held_out]
        in_fold_probability[~is_held_out] += calibrated[~is_held_out, 0] / (fold_count - 1)

        for shuffle_index in range(VIDEO_SHUFFLE_COUNT):
            rng = trainer.rng("other videos", shuffle_index)
            video_indices = rng.permutation(len(split.video_ids))[split.video_index]
            shuffled_train = dataclasses.replace(train, video_indices=video_indices)
            calibrated, _, _ = trainer.per_label(predict, variables, shuffled_train, is_held_out)
            shuffled_video_probability[is_held_out] += calibrated / VIDEO_SHUFFLE_COUNT

    answer_counts = np.array([len(answers) for answers in list_candidate_answers(trainer)])
    valid_mask = answer_ids < answer_counts[:, None]
    return FoldAnswerPredictions(
        answer_ids=np.where(valid_mask, answer_ids, answer_ids[:, :1]),
        log_probabilities=np.where(valid_mask, np.log(probabilities.clip(1e-9)), -np.inf),
        out_of_fold_probability=out_of_fold_probability,
        shuffled_video_probability=_pool_shuffled_probability(trainer, shuffled_video_probability),
        in_fold_probability=in_fold_probability,
    )


def _pool_shuffled_probability(
    trainer: Trainer, probability: Float[np.ndarray, "pairs temperatures"]
) -> Float[np.ndarray, "pairs temperatures"]:
    """Returns p' averaged over the pairs that have the same question, options and answer.

    For an open yes/no question it is 0.5, so that L_wrong = 1 - p. However rare the answer is, it
    is the only wrong one if the other is true.
    """
    train = trainer.train
    labels = trainer.train_split.labels
    ids_by_options: dict[tuple[str, ...], int] = {}
    option_set_ids = [
        ids_by_options.setdefault(label.canonical_options, len(ids_by_options)) for label in labels
    ]
    pair_keys = np.column_stack([train.words.to_padded(), option_set_ids, train.target["answer"]])
    _, group_ids = np.unique(pair_keys, axis=0, return_inverse=True)
    group_sizes = np.bincount(group_ids)
    group_means = np.stack(
        [np.bincount(group_ids, column) / group_sizes for column in probability.T], axis=1
    )
    is_yes_no = np.array(
        [normalize_answer(label.answer) in YES_NO_ANSWERS and not label.options for label in labels]
    )
    return np.where(is_yes_no[:, None], 0.5, group_means[group_ids])


def _estimate_noise_rate(
    predictions: FoldAnswerPredictions, is_trainable: Bool[np.ndarray, " pairs"]
) -> NoiseRateEstimate:
    """Returns ρ and its interval from the fold models alone (step 2).

    The consistency weights are fitted to the wrong answers too, so they would conceal some of them.
    """
    odds, noise_rate = estimate_noise_odds(
        predictions.out_of_fold_probability[is_trainable],
        predictions.shuffled_video_probability[is_trainable],
    )
    # A fold model's own confident errors are indistinguishable from wrong pairs. The lower bound
    # therefore counts only the pairs that the models did not learn even by training on them.
    is_unlearned = predictions.in_fold_probability[is_trainable] < MIN_LEARNED_PROBABILITY
    lower_bound = min(noise_rate.lower_bound, np.mean((odds > 1) & is_unlearned))
    return NoiseRateEstimate.from_bounds(noise_rate.estimate, lower_bound, noise_rate.upper_bound)


def _compute_final_odds(
    predictions: FoldAnswerPredictions,
    consistency_logits: Float[np.ndarray, "pairs answers"],
    noise_rate: float,
    is_trainable: Bool[np.ndarray, " pairs"],
) -> Float[np.ndarray, " pairs"]:
    """Returns each pair's odds of being wrong (steps 3 and 4), or the median if it is untrained."""
    # The consistency logits redistribute only the probability mass of the candidate answers.
    candidate_mass = np.exp(predictions.log_probabilities).sum(axis=1, keepdims=True).clip(0, 1)
    tempered_logits = consistency_logits[:, None] * INVERSE_TEMPERATURES[:, None]
    probability = candidate_mass * compute_softmax(tempered_logits)[..., 0]
    odds, _ = estimate_noise_odds(
        probability[is_trainable],
        predictions.shuffled_video_probability[is_trainable, :1],
        noise_rates=np.array([min(noise_rate, MAX_PRIOR_NOISE_RATE)]),
    )

    # A low p_in is further evidence of a wrong pair. It is not calibrated, so it changes only the
    # order of the odds, and not their distribution.
    in_fold = predictions.in_fold_probability[is_trainable]
    ranking_scores = np.log(odds * (1 - in_fold + IN_FOLD_EPSILON) / (in_fold + IN_FOLD_EPSILON))
    ranks = np.argsort(np.argsort(ranking_scores))
    final_odds = np.full(len(is_trainable), np.median(odds))
    final_odds[is_trainable] = np.sort(odds)[ranks]
    return final_odds
