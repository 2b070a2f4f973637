"""E-MN, the Extended End-to-End Memory Network (Zeng et al., Figure 4a).

A bidirectional LSTM encodes each clip c as h_c, which replaces a statement of MemN2N (Sukhbaatar et
al., 2015). The question is a bag of words, whose embeddings sum to u_0. Hop k computes

    m_c^k = A_k h_c + T_k[c]                 the memories, with temporal encoding T
    p^k = softmax over c of (u_k · m_c^k)
    u_(k+1) = u_k + Σ_c p_c^k m_c^(k+1)

and a linear layer classifies the last u. The memories that hop k reads out are those that hop k + 1
matches against, which is MemN2N's adjacent weight tying. Unlike in MemN2N, the question and answer
embeddings are not tied to the memories, which contain no words.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from core_jax.batch import Batch
from core_jax.errors import UserError
from core_jax.layers import make_word_embedding, sum_word_embeddings
from core_jax.mesh import shardable
from vqa_jax.defaults import EMNHyperparameters
from vqa_jax.evidence import QAOutputs, with_attention
from vqa_jax.models.clip_attention import ClipMemory
from vqa_jax.models.lstm import LstmEncoder
from vqa_jax.models.options import answer_logits

# The speed of plain SGD depends on the magnitude of the features, so memories and words are
# initialized larger than in MemN2N. Otherwise training takes several times as many epochs.
MEMORY_INITIALIZER = nn.initializers.variance_scaling(9, "fan_in", "normal")
WORD_EMBEDDING_STD = 0.3
ANSWER_INITIALIZER = nn.initializers.variance_scaling(0.01, "fan_in", "normal")
TEMPORAL_ENCODING_INITIALIZER = nn.initializers.normal(0.02)


@shardable
class EMN(nn.Module):
    """E-MN. `EMNHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings.
        answers: The number of answer classes, which is 0 for multiple-choice questions.
    """

    vocabulary: int
    answers: int
    width: int = EMNHyperparameters.width
    hops: int = EMNHyperparameters.hops
    memories: int = EMNHyperparameters.memories

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> QAOutputs:
        """Returns the answer logits for `batch`, with the attention of the last hop.

        Each hop's p is sown as one entry of `attention`, of shape `[labels, clips]`.

        Args:
            batch: The labels and their videos.
            train: Unused, since the model has no dropout or batch normalization.
        """
        clip_count = batch.clips.shape[1]
        if clip_count > self.memories:
            raise UserError(
                f"config.model.memories is {self.memories}, and must be at least the "
                f"{clip_count} clips of a video (config.clips)"
            )
        clip_states = ClipMemory.from_videos(self._encode_clips(batch), batch.video)  # h

        encodings_shape = (self.hops + 1, self.memories, self.width)
        time_encodings = self.param("time", TEMPORAL_ENCODING_INITIALIZER, encodings_shape)  # T
        time_encodings = time_encodings[:, :clip_count]
        kernels = [  # A
            self.param(f"memory{index}", MEMORY_INITIALIZER, (2 * self.width, self.width))
            for index in range(self.hops + 1)
        ]
        embedding = make_word_embedding(self.vocabulary, self.width, WORD_EMBEDDING_STD)
        state = sum_word_embeddings(embedding, batch.words)  # u

        # The memories m are never materialized. They are linear in h, so A is applied to the one
        # state and the one weighted sum, instead of to every clip.
        for hop in range(self.hops):
            attention_logits = clip_states.compute_attention_logits(state @ kernels[hop].T)
            attention_logits += state @ time_encodings[hop].T
            attention = nn.softmax(attention_logits, where=batch.clip_mask[batch.video])  # p
            self.sow("intermediates", "attention", attention)
            output = clip_states.compute_weighted_sum(attention) @ kernels[hop + 1]
            output += attention @ time_encodings[hop + 1]
            state += output

        logits = answer_logits(
            state, batch, self.answers, self.vocabulary, kernel_init=ANSWER_INITIALIZER
        )
        return with_attention(logits, attention[:, None], batch)

    def _encode_clips(self, batch: Batch) -> Float[Array, "videos clips 2*width"]:
        """Returns the outputs of the bidirectional LSTM, the green box in Figure 4a."""
        clips = batch.clips.swapaxes(0, 1)
        clip_mask = batch.clip_mask.T
        _, forward_states = LstmEncoder(self.width, name="forward")(clips, clip_mask)
        _, backward_states = LstmEncoder(self.width, name="backward")(clips[::-1], clip_mask[::-1])
        return jnp.concatenate([forward_states, backward_states[::-1]], axis=-1).swapaxes(0, 1)
