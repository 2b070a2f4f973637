"""The output layer of the QA models, for open and for multiple-choice questions.

Zeng et al. have only open questions, which a linear layer classifies. For a multiple-choice
question, vidsift scores each option by a scaled dot product with the option's embedding.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from core_jax.batch import Batch, BatchOptions
from core_jax.layers import make_word_embedding
from core_jax.products import Dense

MASKED_LOGIT = -1e9  # The logit of a padding option. Unlike -inf, it keeps gradients finite.
OPTION_WORD_EMBEDDING_STD = 0.1


class OptionEncoder(nn.Module):
    """Embeds each option with the frozen text encoder, or as a normalized sum of learned words.

    Attributes:
        vocabulary: The number of word ids.
        width: The size of the learned word embeddings.
        use_frozen_encoder: If False, words are learned even if the dataset has a text encoder.
    """

    vocabulary: int
    width: int = 256
    use_frozen_encoder: bool = True

    @nn.compact
    def __call__(self, options: BatchOptions) -> Float[Array, "labels options width"]:
        """Returns one vector for each of `options`."""
        if self.use_frozen_encoder and options.sentence.shape[-1]:
            return options.sentence
        embedding = make_word_embedding(self.vocabulary, self.width, OPTION_WORD_EMBEDDING_STD)
        word_vectors = embedding(options.words)
        return nn.LayerNorm()(compute_option_word_mask(options) @ word_vectors)


def compute_option_word_mask(options: BatchOptions) -> Float[Array, "labels options words"]:
    """Returns 1 where a word of `options.words` belongs to an option, and 0 elsewhere."""
    option_mask = jax.nn.one_hot(options.owner, options.mask.shape[1], axis=1)
    return option_mask * (options.words > 0)[:, None]


def masked(logits: Float[Array, "... labels options"], options: BatchOptions) -> Array:
    """Returns `logits` with -1e9 for the padding in `options`, whose probability is then 0."""
    return jnp.where(options.mask, logits, MASKED_LOGIT)


def answer_logits(
    state: Float[Array, "labels width"], batch: Batch, answers: int, vocabulary: int, **dense: Any
) -> Float[Array, "labels answers"]:
    """Returns the logits of the answer classes or, if `batch` has options, of its options.

    This is the last layer of the paper's four models. It creates the submodules `answer` and
    `options`, so it must be called inside a compact method.

    Args:
        state: The model's joint representation of each question and its video.
        batch: The model's input.
        answers: The number of answer classes, for open questions.
        vocabulary: The number of word ids, for the options' learned word embeddings.
        **dense: Keyword arguments of the `Dense` layer, such as `kernel_init`.
    """
    if batch.options is None:
        return Dense(answers, name="answer", **dense)(state)
    option_encoder = OptionEncoder(vocabulary, use_frozen_encoder=False, name="options")
    option_vectors = option_encoder(batch.options)
    option_width = option_vectors.shape[-1]
    query_vectors = Dense(option_width, name="answer", **dense)(state)
    logits = jnp.einsum("lw,low->lo", query_vectors, option_vectors) / option_width**0.5
    return masked(logits, batch.options)
