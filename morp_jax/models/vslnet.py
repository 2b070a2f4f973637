"""VSLNet, the Video Span Localizing Network (Zhang et al., ACL 2020).

It treats the video as the passage of extractive question answering.

1. One encoder, of convolutions and self-attention, is applied to the clips and to the tokens.
2. Context-query attention gives each clip a summary of the tokens that are relevant to it.
3. Query-guided highlighting multiplies each clip by its probability of being near the moment.
4. Two stacked LSTMs give each clip a start logit and an end logit.

The logit of the span from clip a to clip b is

    start_a + end_b + highlight_weight * mean(log highlight_c for a <= c <= b)

The last term is vidsift's own. If a query has several windows, the first two terms alone score the
span from one window's start to a later window's end as highly as either window.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from core_jax.batch import Batch
from core_jax.data.preprocessing import UnscaledFeatures, compute_relative_clips
from core_jax.errors import UserError
from core_jax.layers import Dropout, Tokens
from core_jax.mesh import shardable
from core_jax.products import Dense
from morp_jax.candidates import Candidates
from morp_jax.defaults import VslNetHyperparameters
from morp_jax.models.span import compute_cosine_basis
from morp_jax.spans import build_span_grid, compute_span_coverage

ClipStates = Float[Array, "labels clips width"]
TokenStates = Float[Array, "labels tokens width"]
TokenMask = Bool[Array, "labels tokens"]

# Spans of up to this many clips start at every clip. Longer spans lie on coarser grids.
MAX_DENSE_SPAN_CLIPS = 32
# The attention logit of a padding token. Unlike -inf, it is safe for a query with no tokens.
MASKED_LOGIT = -1e9


@shardable
class VslNet(nn.Module):
    """The VSLNet network. `VslNetHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings, for a dataset without text features.
        unscaled: Gives access to the features before standardization. The trainer sets it.
    """

    vocabulary: int
    width: int = VslNetHyperparameters.width
    heads: int = VslNetHyperparameters.heads
    layers: int = VslNetHyperparameters.layers
    kernel_size: int = VslNetHyperparameters.kernel_size
    dropout: float = VslNetHyperparameters.dropout
    input_dropout: float = VslNetHyperparameters.input_dropout
    text_dropout: float = VslNetHyperparameters.text_dropout
    highlight_weight: float = VslNetHyperparameters.highlight_weight
    relative: bool = VslNetHyperparameters.relative
    unscaled: UnscaledFeatures | None = None

    needs_tokens: ClassVar[bool] = True

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> dict[str, Any]:
        """Returns the candidates and the boundary logits for the labels of `batch`.

        Args:
            batch: The labels and their videos.
            train: Whether dropout is active. By default it is if there is a "dropout" RNG.

        Returns:
            A dict with `Candidates` under `prediction`, whose saliency is the highlighting. The
            `boundary` loss reads `start_logits` and `end_logits`, of shape `[labels, clips]`.

        Raises:
            UserError: If `heads` does not divide `width`.
        """
        if self.heads < 1 or self.width % self.heads:
            raise UserError(
                f"config.model.heads is {self.heads}, and must be a divisor of "
                f"config.model.width, which is {self.width}"
            )
        clip_count = batch.clips.shape[1]

        # Step 1. Whole channels are dropped, since adjacent clips have nearly the same values.
        encoder = FeatureEncoder(
            self.heads, self.layers, self.kernel_size, self.dropout, name="encoder"
        )
        video = compute_relative_clips(batch, self.unscaled) if self.relative else batch.clips
        video = Dropout(self.input_dropout, broadcast_dims=(1,))(video, batch.video_id, train)
        positions = compute_cosine_basis((np.arange(clip_count) + 0.5) / clip_count)
        video = Dense(self.width, name="video")(video)
        video += Dense(self.width, name="position")(positions)
        video = encoder(video, jnp.ones(video.shape[:2], bool), batch.video_id, train)[batch.video]
        tokens, token_mask = Tokens(self.vocabulary)(batch)
        tokens = Dropout(self.text_dropout, broadcast_dims=(1,))(tokens, batch.label_id, train)
        tokens = encoder(Dense(self.width, name="text")(tokens), token_mask, batch.label_id, train)

        # Steps 2 and 3.
        hidden = ContextQueryAttention(name="context_query")(video, tokens, token_mask)
        hidden, highlight_logits = QueryGuidedHighlighting(name="highlighting")(
            hidden, tokens, token_mask
        )

        # Step 4.
        start_states, start_logits = BoundaryPredictor(name="start")(hidden, hidden)
        _, end_logits = BoundaryPredictor(name="end")(start_states, hidden)

        spans = build_span_grid(clip_count, MAX_DENSE_SPAN_CLIPS)
        anchors = spans / clip_count
        averaging_weights = compute_span_coverage(anchors, clip_count) / np.diff(spans)
        logits = start_logits[:, spans[:, 0]] + end_logits[:, spans[:, 1] - 1]
        logits += self.highlight_weight * nn.log_sigmoid(highlight_logits) @ averaging_weights.T
        return {
            "prediction": Candidates(jnp.asarray(anchors), logits, saliency=highlight_logits),
            "start_logits": start_logits,
            "end_logits": end_logits,
        }


class FeatureEncoder(nn.Module):
    """Depthwise separable convolutions, self-attention and a linear layer, each a residual block.

    `VslNetHyperparameters` documents the attributes. Each call sows one entry of `attention`, of
    shape `[rows, heads, steps, steps]`.
    """

    heads: int
    layers: int
    kernel_size: int
    dropout: float

    @nn.compact
    def __call__(
        self,
        states: Float[Array, "rows steps width"],
        valid_mask: Bool[Array, "rows steps"],
        row_ids: Int[Array, " rows"],
        train: bool | None,
    ) -> Float[Array, "rows steps width"]:
        """Returns the encoded `states`, with zeros where `valid_mask` is False."""
        width = states.shape[-1]
        dropout = Dropout(self.dropout)
        for index in range(self.layers):
            kernel_shape = (self.kernel_size, width)
            kernel = self.param(f"depthwise{index}", nn.initializers.lecun_normal(), kernel_shape)
            branch = convolve_depthwise(nn.LayerNorm()(states) * valid_mask[..., None], kernel)
            branch = nn.relu(Dense(width, name=f"pointwise{index}")(branch))
            states += dropout(branch, row_ids, train)

        projections = Dense(3 * width, name="query_key_value")(nn.LayerNorm()(states))
        query, key, value = jnp.split(projections.reshape(*states.shape[:2], self.heads, -1), 3, -1)
        attention = nn.dot_product_attention_weights(query, key, mask=valid_mask[:, None, None])
        self.sow("intermediates", "attention", attention)
        attended = jnp.einsum("rhqk,rkhw->rqhw", attention, value).reshape(states.shape)
        states += dropout(attended, row_ids, train)
        states += dropout(Dense(width, name="output")(nn.LayerNorm()(states)), row_ids, train)
        return nn.LayerNorm()(states) * valid_mask[..., None]


class ContextQueryAttention(nn.Module):
    """Attention between clips V and tokens Q in both directions.

    With the trilinear similarity S = w · [v; q; v ⊙ q], and its softmax S_r over the tokens and S_c
    over the clips, the output is a linear layer on [V; A; V ⊙ A; V ⊙ B], where A = S_r Q and
    B = S_r S_cᵀ V. S_r is sown as `attention`, of shape `[labels, clips, tokens]`.
    """

    @nn.compact
    def __call__(self, video: ClipStates, tokens: TokenStates, token_mask: TokenMask) -> ClipStates:
        width = video.shape[-1]
        clip_weights, token_weights, product_weights = self.param(
            "similarity", nn.initializers.normal(width**-0.5), (3, width)
        )
        similarity = jnp.einsum("lcw,ltw->lct", video * product_weights, tokens)
        similarity += (video @ clip_weights)[:, :, None] + (tokens @ token_weights)[:, None]
        token_attention = nn.softmax(jnp.where(token_mask[:, None], similarity, MASKED_LOGIT))
        self.sow("intermediates", "attention", token_attention)
        clip_attention = nn.softmax(similarity, axis=1)
        attended_tokens = token_attention @ tokens
        attended_clips = token_attention @ (clip_attention.mT @ video)
        features = [video, attended_tokens, video * attended_tokens, video * attended_clips]
        return Dense(width, name="output")(jnp.concatenate(features, axis=-1))


class QueryGuidedHighlighting(nn.Module):
    """Joins each clip with the pooled query, and scales it by a foreground probability.

    The pooling weights are sown as `attention`, of shape `[labels, tokens]`.
    """

    @nn.compact
    def __call__(
        self, video: ClipStates, tokens: TokenStates, token_mask: TokenMask
    ) -> tuple[ClipStates, Float[Array, "labels clips"]]:
        """Returns the highlighted clips, and the logit of each clip's foreground probability."""
        width = video.shape[-1]
        pooling_logits = Dense(1, use_bias=False, name="pooling")(tokens)[..., 0]
        attention = nn.softmax(jnp.where(token_mask, pooling_logits, MASKED_LOGIT))
        self.sow("intermediates", "attention", attention)
        query = jnp.einsum("lt,ltw->lw", attention, tokens)
        hidden = Dense(width, name="clip")(video)
        hidden += Dense(width, use_bias=False, name="query")(query)[:, None]
        logits = Dense(1, name="score")(hidden)
        return hidden * nn.sigmoid(logits), logits[..., 0]


class BoundaryPredictor(nn.Module):
    """A unidirectional LSTM, and an MLP that scores each clip as the start or the end."""

    @nn.compact
    def __call__(
        self, inputs: ClipStates, video: ClipStates
    ) -> tuple[ClipStates, Float[Array, "labels clips"]]:
        """Returns the LSTM's outputs for `inputs`, and the logits from those and from `video`."""
        width = video.shape[-1]
        states: Any = nn.RNN(nn.OptimizedLSTMCell(width, name="lstm"))(inputs)
        hidden = nn.relu(Dense(width, name="hidden")(jnp.concatenate([states, video], axis=-1)))
        return states, Dense(1, name="score")(hidden)[..., 0]


def convolve_depthwise(
    states: Float[Array, "rows steps width"], kernel: Float[Array, "kernel_size width"]
) -> Float[Array, "rows steps width"]:
    """Returns each channel of `states` convolved with its column of `kernel`, with zero padding.

    It is a sum of shifted copies, which XLA fuses into one element-wise kernel.
    """
    kernel_size = len(kernel)
    step_count = states.shape[1]
    padded = jnp.pad(states, ((0, 0), ((kernel_size - 1) // 2, kernel_size // 2), (0, 0)))
    terms = [padded[:, index : index + step_count] * kernel[index] for index in range(kernel_size)]
    return sum(terms[1:], start=terms[0])
