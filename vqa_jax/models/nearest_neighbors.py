"""The question retrieval baseline (Zeng et al., "Baseline method", and "ST" in Table 1).

It answers by a majority vote of the 10 training questions with the highest cosine similarity, and
does not use the video. The dataset's text encoder replaces the paper's Skip-Thought vectors.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from core_jax.batch import Batch, BatchOptions
from core_jax.data.text_embeddings import compute_text_embeddings
from core_jax.mesh import shardable
from core_jax.step import Variables
from core_jax.trainer import Outcome, Trainer
from vqa_jax.defaults import RetrievalHyperparameters
from vqa_jax.models.options import compute_option_word_mask, masked

# A vote's weight falls by up to this much with the neighbor's rank, which only breaks ties.
TIE_BREAKING_WEIGHT = 1e-3
VOTE_EPSILON = 1e-6  # Keeps the logit of an option without votes finite.


@shardable
class Retrieval(nn.Module):
    """The baseline. Its variables are the training pairs, from `memorize_training_pairs`.

    For a multiple-choice question, a neighbor's vote for an option is the cosine between that
    option and the neighbor's answer, or 0 if the cosine is negative.

    Attributes:
        answers: The number of answer classes, which is 0 for multiple-choice questions.
        neighbours: The number of nearest training questions that vote.
    """

    answers: int
    neighbours: int = RetrievalHyperparameters.neighbours

    def __call__(self, batch: Batch, train: bool | None = None) -> Float[Array, "labels answers"]:
        """Returns the logarithm of the votes for each answer to the questions in `batch`.

        Args:
            batch: The labels and their videos.
            train: Unused, since the model is not trained.
        """
        train_questions = self.variables["pairs"]["questions"]
        train_answers = self.variables["pairs"]["answers"]
        cosines = compute_text_embeddings(batch.sentence, batch.words) @ train_questions.T
        neighbor_count = min(self.neighbours, len(train_answers))
        _, neighbor_indices = jax.lax.top_k(cosines, neighbor_count)
        vote_weights = 1 - TIE_BREAKING_WEIGHT * jnp.arange(neighbor_count) / self.neighbours
        neighbor_answers = train_answers[neighbor_indices]
        if batch.options is None:
            return jnp.log(vote_weights @ jax.nn.one_hot(neighbor_answers, self.answers))
        option_cosines = jnp.einsum("lnw,low->nlo", neighbor_answers, _embed_options(batch.options))
        votes = jnp.tensordot(vote_weights, jnp.maximum(option_cosines, 0), 1)
        return masked(jnp.log(votes + VOTE_EPSILON), batch.options)


@shardable
def memorize_training_pairs(trainer: Trainer) -> Outcome:
    """Returns the variables of `Retrieval` for the pairs of `trainer`. It is the method `memorise`.

    A question is stored as a unit vector. An answer is stored as its class or, for a
    multiple-choice question, as the unit vector of the true option.
    """
    train = trainer.train
    is_trainable = train.target["weight"] > 0
    words = train.words.select_rows(is_trainable).to_padded()
    questions = np.asarray(compute_text_embeddings(train.sentence[is_trainable], words))
    if train.options is None:
        answers = train.target["answer"][is_trainable]
    else:
        answers = trainer.per_label(_embed_true_option, {}, train, is_trainable)
    return Outcome({"pairs": {"questions": questions, "answers": answers}})


def _embed_true_option(variables: Variables, batch: Batch) -> Float[Array, "labels width"]:
    """Returns the unit vector of each label's true option."""
    assert batch.options is not None
    return _embed_options(batch.options)[jnp.arange(len(batch.video)), batch.target["answer"]]


def _embed_options(options: BatchOptions) -> Float[Array, "labels options width"]:
    """Returns a unit vector for each of `options`."""
    word_ids = compute_option_word_mask(options).astype(int) * options.words[:, None]
    return jax.vmap(compute_text_embeddings)(options.sentence, word_ids)
