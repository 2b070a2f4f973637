"""E-SA, the Extended Soft Attention model (Zeng et al., Figure 4c).

An LSTM encodes the question. At each word t, it attends over the projected clips v_c with the
additive attention of Yao et al. (2015):

    α_t = softmax over c of (w · tanh(W h_(t-1) + U v_c + b))
    φ_t = Σ_c α_(t,c) v_c
    h_t = LSTM(word_t, φ_t, h_(t-1))

A linear layer classifies the final state.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from core_jax.batch import Batch
from core_jax.layers import Dropout, make_word_embedding
from core_jax.mesh import shardable
from core_jax.products import Dense
from vqa_jax.defaults import ESAHyperparameters
from vqa_jax.evidence import QAOutputs, with_attention
from vqa_jax.models.lstm import LSTM
from vqa_jax.models.options import answer_logits


class AdditiveAttentionInputs(NamedTuple):
    """The terms of the attention that are the same for every word, and so are computed once.

    Attributes:
        keys: U v_c + b.
        values: v_c.
        padding_bias: 0 for a valid clip, and -inf for padding.
        query_kernel: W.
        score_weights: w.
    """

    keys: Float[Array, "labels clips attention_width"]
    values: Float[Array, "labels clips width"]
    padding_bias: Float[Array, "labels clips"]
    query_kernel: Float[Array, "width attention_width"]
    score_weights: Float[Array, " attention_width"]


def compute_attention_weights(
    hidden: Float[Array, "labels width"], inputs: AdditiveAttentionInputs
) -> Float[Array, "labels clips"]:
    """Returns α_t over the clips in `inputs`, where `hidden` is h_(t-1)."""
    query = hidden @ inputs.query_kernel
    attention_logits = jnp.tanh(inputs.keys + query[:, None]) @ inputs.score_weights
    return nn.softmax(attention_logits + inputs.padding_bias)


def compute_attention_context(
    hidden: Float[Array, "labels width"], inputs: AdditiveAttentionInputs
) -> Float[Array, "labels 2*width"]:
    """Returns the LSTM's recurrent input: `hidden`, concatenated with φ_t over `inputs`."""
    attention = compute_attention_weights(hidden, inputs)
    attended_clips = jnp.einsum("lc,lcw->lw", attention, inputs.values)
    return jnp.concatenate([hidden, attended_clips], axis=-1)


@shardable
class ESA(nn.Module):
    """E-SA. `ESAHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings.
        answers: The number of answer classes, which is 0 for multiple-choice questions.
    """

    vocabulary: int
    answers: int
    word_width: int = ESAHyperparameters.word_width
    width: int = ESAHyperparameters.width
    attention_width: int = ESAHyperparameters.attention_width
    dropout: float = ESAHyperparameters.dropout

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> QAOutputs:
        """Returns the answer logits for `batch`, with the attention at the last word.

        Every word's α is sown as `attention`, of shape `[labels, words, clips]`.

        Args:
            batch: The labels and their videos.
            train: Whether dropout is active. By default it is if there is a "dropout" RNG.
        """
        clips = Dense(self.width, name="clips")(batch.clips)
        initializer = nn.initializers.lecun_normal()
        attention_inputs = AdditiveAttentionInputs(
            keys=Dense(self.attention_width, name="keys")(clips)[batch.video],
            values=clips[batch.video],
            padding_bias=jnp.where(batch.clip_mask, 0, -jnp.inf)[batch.video],
            query_kernel=self.param("query", initializer, (self.width, self.attention_width)),
            score_weights=self.param("relevance", initializer, (self.attention_width, 1))[:, 0],
        )

        word_ids = batch.words.T
        words = make_word_embedding(self.vocabulary, self.word_width)(word_ids)
        gate_inputs = Dense(4 * self.width, name="input")(words)
        lstm = LSTM(self.width, compute_attention_context, name="lstm")
        final_state, outputs = lstm(gate_inputs, word_ids > 0, context=attention_inputs)
        state = Dropout(self.dropout)(final_state.hidden, batch.label_id, train)
        logits = answer_logits(state, batch, self.answers, self.vocabulary)

        # The evidence is α at the last word, which is conditioned on all of the other words.
        word_counts = (batch.words > 0).sum(axis=1)
        previous_outputs = jnp.pad(outputs, ((1, 0), (0, 0), (0, 0)))  # h_(t-1) at index t.
        penultimate_output = previous_outputs[word_counts - 1, jnp.arange(len(word_counts))]
        attention = compute_attention_weights(penultimate_output, attention_inputs)
        if self.is_mutable_collection("intermediates"):
            attend_at_each_word = jax.vmap(compute_attention_weights, (0, None), out_axes=1)
            word_attention = attend_at_each_word(previous_outputs[:-1], attention_inputs)
            self.sow("intermediates", "attention", word_attention)
        return with_attention(logits, attention[:, None], batch)
