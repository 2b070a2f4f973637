"""E-VQA, the Extended VQA model (Zeng et al., Figure 4b).

Video and question are encoded separately into a joint space, and fused by element-wise
multiplication:

    v = tanh(W_v h)                       h: the final state of a one-layer LSTM over the clips
    q = tanh(W_q [h_1; c_1; h_2; c_2])    the final states of a two-layer LSTM over the words
    logits = W (v ⊙ q)

The question encoder is that of the VQA model (Antol et al., 2015).
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from core_jax.batch import Batch
from core_jax.layers import Dropout, make_word_embedding
from core_jax.mesh import shardable
from core_jax.products import Dense
from vqa_jax.defaults import EVQAHyperparameters
from vqa_jax.models.lstm import LstmEncoder
from vqa_jax.models.options import answer_logits


@shardable
class EVQA(nn.Module):
    """E-VQA. `EVQAHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings.
        answers: The number of answer classes, which is 0 for multiple-choice questions.
    """

    vocabulary: int
    answers: int
    word_width: int = EVQAHyperparameters.word_width
    width: int = EVQAHyperparameters.width
    joint_width: int = EVQAHyperparameters.joint_width
    dropout: float = EVQAHyperparameters.dropout

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> Float[Array, "labels answers"]:
        """Returns the answer logits for `batch`.

        Args:
            batch: The labels and their videos.
            train: Whether dropout is active. By default it is if there is a "dropout" RNG.
        """
        video = self._encode_videos(batch, train)
        question = self._encode_questions(batch, train)
        joint = Dropout(self.dropout)(video[batch.video] * question, batch.label_id, train)
        return answer_logits(joint, batch, self.answers, self.vocabulary)

    def _encode_videos(
        self, batch: Batch, train: bool | None
    ) -> Float[Array, "videos joint_width"]:
        """Returns v. Its LSTM is the red box in Figure 4b."""
        clips = batch.clips.swapaxes(0, 1)
        final_state, _ = LstmEncoder(self.width, name="video")(clips, batch.clip_mask.T)
        video = Dropout(self.dropout)(final_state.hidden, batch.video_id, train)
        return jnp.tanh(Dense(self.joint_width, name="video_joint")(video))

    def _encode_questions(
        self, batch: Batch, train: bool | None
    ) -> Float[Array, "labels joint_width"]:
        """Returns q."""
        word_ids = batch.words.T
        word_mask = word_ids > 0
        words = jnp.tanh(make_word_embedding(self.vocabulary, self.word_width)(word_ids))
        lower_state, lower_outputs = LstmEncoder(self.width, name="lower")(words, word_mask)
        upper_state, _ = LstmEncoder(self.width, name="upper")(lower_outputs, word_mask)
        question = jnp.concatenate([*lower_state, *upper_state], axis=-1)
        question = Dropout(self.dropout)(question, batch.label_id, train)
        return jnp.tanh(Dense(self.joint_width, name="question_joint")(question))
