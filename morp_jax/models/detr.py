"""A small detection transformer for moments, which combines ideas of `moment_detr` and `qd_detr`.

The clips attend to the text's tokens and then to one another. Learned queries, each with a (center,
length) box, attend to the clips, and every decoder layer refines their boxes.

Flax names an unnamed submodule after its class and its order of construction, as in `Attention_0`.
Stored weights and dropout keys depend on those names.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from core_jax.batch import Batch
from core_jax.data.preprocessing import UnscaledFeatures, compute_relative_clips
from core_jax.layers import Dropout, Tokens
from core_jax.mesh import shardable
from core_jax.products import Dense
from morp_jax.candidates import Candidates
from morp_jax.defaults import DetrHyperparameters
from morp_jax.models.detr_layers import (
    AttentionBias,
    BoxLogits,
    HiddenStates,
    apply_attention_weights,
    compute_attention_weights,
    compute_clip_centers,
    compute_sinusoidal_embedding,
    convert_boxes_to_spans,
    convert_mask_to_bias,
    initialize_query_boxes,
    validate_head_count,
)


@shardable
class Detr(nn.Module):
    """The detection transformer. `DetrHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings, for a dataset without text features.
        unscaled: Gives access to the features before standardization. The trainer sets it.

    Raises:
        UserError: If `width` is not a multiple of `heads`.
    """

    vocabulary: int
    width: int = DetrHyperparameters.width
    heads: int = DetrHyperparameters.heads
    fusion_layers: int = DetrHyperparameters.fusion_layers
    encoder_layers: int = DetrHyperparameters.encoder_layers
    decoder_layers: int = DetrHyperparameters.decoder_layers
    queries: int = DetrHyperparameters.queries
    dropout: float = DetrHyperparameters.dropout
    input_dropout: float = DetrHyperparameters.input_dropout
    text_dropout: float = DetrHyperparameters.text_dropout
    relative: bool = DetrHyperparameters.relative
    unscaled: UnscaledFeatures | None = None

    needs_tokens: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_head_count(self.width, self.heads)
        super().__post_init__()

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> dict[str, Any]:
        """Returns the candidates for the labels of `batch`.

        Args:
            batch: The videos and texts.
            train: Whether dropout is active. By default it is if there is a "dropout" RNG.

        Returns:
            A dict with the last decoder layer's `Candidates` under `prediction`, and a list of
            every layer's under `layers`, for the matching loss.
        """
        label_ids = batch.label_id
        clip_count = batch.clips.shape[1]

        # Inputs. Whole channels are dropped, since adjacent clips have nearly the same values.
        video = compute_relative_clips(batch, self.unscaled) if self.relative else batch.clips
        video = Dropout(self.input_dropout, broadcast_dims=(1,))(video, batch.video_id, train)
        video = nn.LayerNorm()(Dense(self.width, name="video")(video))[batch.video]
        tokens, token_mask = Tokens(self.vocabulary)(batch)
        tokens = Dropout(self.text_dropout, broadcast_dims=(1,))(tokens, label_ids, train)
        tokens = nn.LayerNorm()(Dense(self.width, name="text")(tokens))
        clip_centers = compute_clip_centers(clip_count)[:, None]
        position_embedding = compute_sinusoidal_embedding(clip_centers, self.width)

        # Encoder.
        for index in range(self.fusion_layers):
            fusion_layer = TextFusionLayer(self.heads, self.dropout, name=f"fusion{index}")
            video = fusion_layer(video, tokens, token_mask, label_ids, train)
        video += position_embedding
        for index in range(self.encoder_layers):
            encoder_layer = DetrLayer(self.heads, self.dropout, name=f"encoder{index}")
            video = encoder_layer(video, label_ids, train)
        video = nn.LayerNorm()(video)
        saliency_logits = Dense(1, name="saliency")(video)[..., 0]

        # Decoder. The queries are the same for all labels until they attend to the video, so they
        # start with a label axis of size 1.
        boxes = self.param("boxes", initialize_query_boxes, self.queries)[None]
        query_states = jnp.zeros((1, self.queries, self.width))
        layer_candidates = []
        for index in range(self.decoder_layers):
            box_embedding = compute_sinusoidal_embedding(convert_boxes_to_spans(boxes), self.width)
            query_states += Dense(self.width, name=f"place{index}")(box_embedding)
            attention_bias = compute_gaussian_attention_bias(boxes, clip_count)
            decoder_layer = DetrLayer(self.heads, self.dropout, name=f"decoder{index}")
            query_states = decoder_layer(query_states, label_ids, train, video, attention_bias)

            # The head predicts two box offsets and a score.
            hidden = nn.relu(Dense(self.width, name=f"hidden{index}")(nn.LayerNorm()(query_states)))
            outputs = Dense(3, kernel_init=nn.initializers.zeros, name=f"head{index}")(hidden)
            boxes += outputs[..., :2]
            spans = convert_boxes_to_spans(boxes)
            layer_candidates.append(Candidates.of(spans, outputs[..., 2], saliency_logits))
        return {"prediction": layer_candidates[-1], "layers": layer_candidates}


class TextFusionLayer(nn.Module):
    """Cross-attention from clips to tokens, whose output scales and shifts each clip."""

    heads: int
    dropout: float

    @nn.compact
    def __call__(
        self,
        video: HiddenStates,
        tokens: HiddenStates,
        token_mask: Bool[Array, "labels tokens"],
        label_ids: Int[Array, " labels"],
        train: bool | None,
    ) -> HiddenStates:
        padding_bias = convert_mask_to_bias(token_mask)
        attended = Attention(self.heads, output_width_multiplier=2)(video, tokens, padding_bias)
        scale, shift = jnp.split(attended, 2, axis=-1)
        return apply_feed_forward(video * scale + shift, self.dropout, label_ids, train)


class DetrLayer(nn.Module):
    """A pre-norm transformer layer. It has cross-attention if it is called with a `video`."""

    heads: int
    dropout: float

    @nn.compact
    def __call__(
        self,
        states: HiddenStates,
        label_ids: Int[Array, " labels"],
        train: bool | None,
        video: HiddenStates | None = None,
        attention_bias: AttentionBias | None = None,
    ) -> HiddenStates:
        normalized = nn.LayerNorm()(states)
        attended = Attention(self.heads)(normalized, normalized, label_count=len(label_ids))
        states += Dropout(self.dropout)(attended, label_ids, train)
        if video is not None:
            attended = Attention(self.heads)(nn.LayerNorm()(states), video, attention_bias)
            states += Dropout(self.dropout)(attended, label_ids, train)
        return apply_feed_forward(states, self.dropout, label_ids, train)


class Attention(nn.Module):
    """Multi-head attention with an optional additive bias that is the same for all heads.

    It sows its weights as `attention`. If it is called with a `label_count`, a label axis of size 1
    is broadcast to that size in the weights and in the result.

    Attributes:
        heads: The number of attention heads.
        output_width_multiplier: The output width, as a multiple of the input width.
    """

    heads: int
    output_width_multiplier: int = 1

    @nn.compact
    def __call__(
        self,
        states: HiddenStates,
        source: HiddenStates,
        bias: AttentionBias | None = None,
        label_count: int | None = None,
    ) -> Array:
        def broadcast_to_labels(array: Array) -> Array:
            return jnp.broadcast_to(array, (label_count or len(array), *array.shape[1:]))

        width = states.shape[-1]
        query = Dense(width, name="query")(states)
        key, value = jnp.split(Dense(2 * width, name="key_value")(source), 2, axis=-1)
        weights = compute_attention_weights(query, key, self.heads, bias)
        self.sow("intermediates", "attention", broadcast_to_labels(weights))
        output_layer = Dense(self.output_width_multiplier * width, name="output")
        return broadcast_to_labels(output_layer(apply_attention_weights(weights, value)))


def apply_feed_forward(
    states: HiddenStates, dropout_rate: float, label_ids: Int[Array, " labels"], train: bool | None
) -> HiddenStates:
    """Returns `states` after a pre-norm residual MLP, whose layers join the calling module."""
    width = states.shape[-1]
    hidden = nn.relu(Dense(2 * width)(nn.LayerNorm()(states)))
    return states + Dropout(dropout_rate)(Dense(width)(hidden), label_ids, train)


def compute_gaussian_attention_bias(
    boxes: BoxLogits, clip_count: int
) -> Float[Array, "labels queries clips"]:
    """Returns a log-Gaussian bias over `clip_count` clips that is centered on each of `boxes`.

    Its standard deviation is half of the box's length plus half a clip.
    """
    centers, lengths = jnp.split(nn.sigmoid(jax.lax.stop_gradient(boxes)), 2, axis=-1)
    clip_centers = compute_clip_centers(clip_count)
    return -2 * ((centers - clip_centers) / (lengths + 1 / clip_count)) ** 2
