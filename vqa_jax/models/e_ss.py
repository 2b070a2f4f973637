"""E-SS, the Extended Sequence-to-sequence model (Zeng et al., Figure 4d).

Two stacked LSTMs, as in S2VT (Venugopalan et al., 2015), first encode the video and then the
question:

| steps | input of the lower LSTM | input of the upper LSTM |
|---|---|---|
| one for each clip | the projected clip | the lower LSTM's output |
| then one for each word | zeros | the lower LSTM's output, and the word's embedding |

A linear layer classifies the final state of the upper LSTM.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from core_jax.batch import Batch
from core_jax.layers import make_word_embedding
from core_jax.mesh import shardable
from core_jax.products import Dense
from vqa_jax.defaults import ESSHyperparameters
from vqa_jax.models.lstm import LSTM
from vqa_jax.models.options import answer_logits


@shardable
class ESS(nn.Module):
    """E-SS. `ESSHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings.
        answers: The number of answer classes, which is 0 for multiple-choice questions.
    """

    vocabulary: int
    answers: int
    input_width: int = ESSHyperparameters.input_width
    width: int = ESSHyperparameters.width

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> Float[Array, "labels answers"]:
        """Returns the answer logits for `batch`.

        Args:
            batch: The labels and their videos.
            train: Unused, since the model has no dropout or batch normalization.
        """
        clip_count = batch.clips.shape[1]
        word_ids = batch.words.T
        gate_width = 4 * self.width
        lower_outputs = self._run_lower_lstm(batch, word_count=len(word_ids))
        upper_gate_inputs = Dense(gate_width, name="upper_input")(lower_outputs)

        # First encode the video. No word is involved yet, so this runs once for each video.
        upper_lstm = LSTM(self.width, name="upper")
        video_state, _ = upper_lstm(upper_gate_inputs[:clip_count], batch.clip_mask.T)

        # Then encode each question, starting from the state of its video.
        words = make_word_embedding(self.vocabulary, self.input_width)(word_ids)
        word_gate_inputs = Dense(gate_width, use_bias=False, name="word_input")(words)
        initial_state = jax.tree.map(lambda state: state[batch.video], video_state)
        question_gate_inputs = upper_gate_inputs[clip_count:, batch.video] + word_gate_inputs
        final_state, _ = upper_lstm(question_gate_inputs, word_ids > 0, initial_state)
        return answer_logits(final_state.hidden, batch, self.answers, self.vocabulary)

    def _run_lower_lstm(self, batch: Batch, word_count: int) -> Float[Array, "steps videos width"]:
        """Returns the outputs for the clips and then for `word_count` steps of zero input.

        The lower LSTM never reads a word, so it runs once for each video.
        """
        gate_width = 4 * self.width
        clips = Dense(self.input_width, name="clips")(batch.clips.swapaxes(0, 1))
        gate_inputs = Dense(gate_width, use_bias=False, name="lower_input")(clips)
        gate_inputs = jnp.pad(gate_inputs, ((0, word_count), (0, 0), (0, 0)))
        gate_inputs += self.param("lower_bias", nn.initializers.zeros, (gate_width,))
        valid_mask = jnp.pad(batch.clip_mask.T, ((0, word_count), (0, 0)), constant_values=True)
        _, outputs = LSTM(self.width, name="lower")(gate_inputs, valid_mask)
        return outputs
