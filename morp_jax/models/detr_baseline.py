"""The inputs and the post-norm transformer layer that `moment_detr` and `qd_detr` share.

As in DETR, a position embedding is added to the queries and keys of every attention layer, and
never to its values.
"""

import functools
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from core_jax.batch import Batch
from core_jax.data.preprocessing import UnscaledFeatures, compute_relative_clips
from core_jax.layers import Dropout, Tokens
from core_jax.products import Dense
from morp_jax.defaults import MomentDetrHyperparameters
from morp_jax.models.detr_layers import (
    AttentionBias,
    HiddenStates,
    apply_attention_weights,
    compute_attention_weights,
    compute_clip_centers,
    compute_sinusoidal_embedding,
    validate_head_count,
)

PositionEmbedding = Float[Array, "*labels steps width"] | float
LabelIds = Int[Array, " labels"]

# DETR's angular frequencies in multiples of π: from 2π down by a factor of 10,000.
FREQUENCY_RANGE = (2, 2e-4)

# The last layer of a residual branch starts small, so that the clips' states stay distinct.
ResidualDense = functools.partial(
    Dense, kernel_init=nn.initializers.variance_scaling(0.1, "fan_in", "truncated_normal")
)
# A score starts at 0. With random scores, the loss falls fastest by making all states equal.
ScoreDense = functools.partial(Dense, kernel_init=nn.initializers.zeros)


class EmbeddedSequence(NamedTuple):
    """The input of an attention layer.

    Attributes:
        states: The hidden states.
        position: Added to `states` in the queries and keys.
        bias: Added to the logits of any attention to this sequence, such as a padding mask.
    """

    states: HiddenStates
    position: PositionEmbedding = 0.0
    bias: AttentionBias | None = None


class DetrBaseline(nn.Module):
    """The base class of the two models. `MomentDetrHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings, for a dataset without text features.
        unscaled: Gives access to the features before standardization. The trainer sets it.

    Raises:
        UserError: If `width` is not a multiple of `heads`.
    """

    vocabulary: int
    width: int = MomentDetrHyperparameters.width
    heads: int = MomentDetrHyperparameters.heads
    feed_forward_width: int = MomentDetrHyperparameters.feed_forward_width
    encoder_layers: int = MomentDetrHyperparameters.encoder_layers
    decoder_layers: int = MomentDetrHyperparameters.decoder_layers
    queries: int = MomentDetrHyperparameters.queries
    dropout: float = MomentDetrHyperparameters.dropout
    input_dropout: float = MomentDetrHyperparameters.input_dropout
    text_dropout: float = MomentDetrHyperparameters.text_dropout
    projection_dropout: float = MomentDetrHyperparameters.projection_dropout
    relative: bool = MomentDetrHyperparameters.relative
    unscaled: UnscaledFeatures | None = None

    needs_tokens: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_head_count(self.width, self.heads)
        super().__post_init__()

    @nn.nowrap
    def embed_clips(self, batch: Batch, train: bool | None) -> EmbeddedSequence:
        """Returns each label's projected clips. Each video of `batch` is projected only once."""
        clips = compute_relative_clips(batch, self.unscaled) if self.relative else batch.clips
        projection = InputProjection(
            self.width, self.input_dropout, self.projection_dropout, name="video"
        )
        states = projection(append_temporal_endpoints(clips), batch.video_id, train)
        clip_centers = compute_clip_centers(clips.shape[1])[:, None]
        position = compute_sinusoidal_embedding(clip_centers, self.width, FREQUENCY_RANGE)
        return EmbeddedSequence(states[batch.video], position)

    @nn.nowrap
    def embed_tokens(
        self, batch: Batch, train: bool | None
    ) -> tuple[HiddenStates, Bool[Array, "labels tokens"]]:
        """Returns the projected tokens of `batch`, and a mask that is False for padding."""
        tokens, token_mask = Tokens(self.vocabulary)(batch)
        projection = InputProjection(
            self.width, self.text_dropout, self.projection_dropout, name="text"
        )
        return projection(tokens, batch.label_id, train), token_mask

    @nn.nowrap
    def make_layer(self, name: str, has_self_attention: bool = True) -> PostNormLayer:
        """Returns a `PostNormLayer` of this model's size, with its parameters under `name`."""
        return PostNormLayer(
            self.heads, self.feed_forward_width, self.dropout, has_self_attention, name=name
        )


class InputProjection(nn.Module):
    """Two linear layers with a ReLU between them. Each follows a LayerNorm and dropout."""

    width: int
    input_dropout: float
    hidden_dropout: float

    @nn.compact
    def __call__(self, features: Array, ids: Int[Array, " rows"], train: bool | None) -> Array:
        # Whole channels are dropped, since adjacent clips have nearly the same values.
        channel_dropout = Dropout(self.input_dropout, broadcast_dims=(1,))
        features = channel_dropout(nn.LayerNorm()(features), ids, train)
        hidden = nn.relu(Dense(self.width, name="input")(features))
        hidden = Dropout(self.hidden_dropout)(nn.LayerNorm()(hidden), ids, train)
        return Dense(self.width, name="output")(hidden)


class PostNormLayer(nn.Module):
    """Self-attention, cross-attention if it is called with a `memory`, and a feed-forward block."""

    heads: int
    feed_forward_width: int
    dropout: float
    has_self_attention: bool = True

    @nn.compact
    def __call__(
        self,
        sequence: EmbeddedSequence,
        label_ids: LabelIds,
        train: bool | None,
        memory: EmbeddedSequence | None = None,
    ) -> EmbeddedSequence:
        def add_and_normalize(update: HiddenStates) -> EmbeddedSequence:
            states = sequence.states + Dropout(self.dropout)(update, label_ids, train)
            return sequence._replace(states=nn.LayerNorm()(states))

        if self.has_self_attention:
            attention = PositionalAttention(self.heads, self.dropout, name="self_attention")
            sequence = add_and_normalize(attention(sequence, sequence, label_ids, train))
        if memory is not None:
            attention = PositionalAttention(self.heads, self.dropout, name="cross_attention")
            sequence = add_and_normalize(attention(sequence, memory, label_ids, train))
        hidden = nn.relu(Dense(self.feed_forward_width, name="hidden")(sequence.states))
        hidden = Dropout(self.dropout)(hidden, label_ids, train)
        return add_and_normalize(ResidualDense(sequence.states.shape[-1], name="output")(hidden))


class PositionalAttention(nn.Module):
    """Multi-head attention from `sequence` to `source`. It sows its weights as `attention`."""

    heads: int
    dropout: float

    @nn.compact
    def __call__(
        self,
        sequence: EmbeddedSequence,
        source: EmbeddedSequence,
        label_ids: LabelIds,
        train: bool | None,
    ) -> HiddenStates:
        width = sequence.states.shape[-1]
        query = Dense(width, name="query")(sequence.states + sequence.position)
        key = Dense(width, name="key")(source.states + source.position)
        value = Dense(width, name="value")(source.states)
        weights = compute_attention_weights(query, key, self.heads, source.bias)
        self.sow("intermediates", "attention", weights)
        weights = Dropout(self.dropout)(weights, label_ids, train)
        return ResidualDense(width, name="output")(apply_attention_weights(weights, value))


class Mlp(nn.Module):
    """Linear layers of the output sizes `widths`, with a ReLU between each two."""

    widths: tuple[int, ...]
    output_init: nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, states: Array) -> Array:
        for width in self.widths[:-1]:
            states = nn.relu(Dense(width)(states))
        return Dense(self.widths[-1], kernel_init=self.output_init)(states)


def append_temporal_endpoints(
    clips: Float[Array, "videos clips width"],
) -> Float[Array, "videos clips width+2"]:
    """Returns the standardized `clips` with each clip's start and end, in fractions of the video.

    The features are scaled to about unit length first. That is their scale in the papers, and it
    determines the relative magnitude of the two endpoints.
    """
    video_count, clip_count, width = clips.shape
    boundaries = np.linspace(0, 1, clip_count + 1, dtype=np.float32)
    endpoints = np.stack([boundaries[:-1], boundaries[1:]], axis=1)
    endpoints = np.broadcast_to(endpoints, (video_count, clip_count, 2))
    return jnp.concatenate([clips * width**-0.5, endpoints], axis=-1)
