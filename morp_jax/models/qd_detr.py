"""QD-DETR (Moon et al., 2023).

The clips first attend to the text's tokens, and then to one another and to a saliency token. A
clip's saliency is its scaled dot product with that token. The decoder's queries are (center,
length) anchors, which every layer refines, as in DAB-DETR (Liu et al., 2022).

In training, each video is also encoded with the text of another label. These negative pairs depend
on the whole batch, so the model is not `shardable`.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from core_jax.batch import Batch
from core_jax.products import Dense
from morp_jax.candidates import Candidates
from morp_jax.defaults import QdDetrHyperparameters
from morp_jax.matching_loss import NEGATIVE_SALIENCY_KEY
from morp_jax.models.detr_baseline import (
    FREQUENCY_RANGE,
    DetrBaseline,
    EmbeddedSequence,
    LabelIds,
    Mlp,
    ScoreDense,
)
from morp_jax.models.detr_layers import (
    MASKED_LOGIT,
    HiddenStates,
    compute_sinusoidal_embedding,
    convert_boxes_to_spans,
    convert_mask_to_bias,
    initialize_query_boxes,
)

SaliencyLogits = Float[Array, "labels clips"]

# Bounds the factor by which a short anchor sharpens its attention, in fractions of the video.
MIN_ANCHOR_LENGTH = 1e-3


class QdDetr(DetrBaseline):
    """QD-DETR. `QdDetrHyperparameters` documents its hyperparameters."""

    fusion_layers: int = QdDetrHyperparameters.fusion_layers

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> dict[str, Any]:
        """Returns the candidates for the labels of `batch`.

        Args:
            batch: The videos and texts.
            train: Whether to apply dropout and to encode negative pairs. By default it is True if
                there is a "dropout" RNG.

        Returns:
            A dict with the last decoder layer's `Candidates` under `prediction`, and a list of
            every layer's under `layers`. In training, it also has the saliency logits of each
            label's negative pair under `negative_saliency`. They are `MASKED_LOGIT` if it has none.
        """
        if train is None:
            train = self.has_rng("dropout")
        label_count = len(batch.label_id)
        clips = self.embed_clips(batch, train)
        tokens, token_mask = self.embed_tokens(batch, train)

        # The encoder's rows are the labels, followed in training by their negative pairs.
        label_indices = text_indices = jnp.arange(label_count)
        if train:
            negative_indices, has_negative = select_negative_texts(batch, self.make_rng("dropout"))
            text_indices = jnp.concatenate([label_indices, negative_indices])
            label_indices = jnp.tile(label_indices, 2)
        text_bias = convert_mask_to_bias(token_mask)[text_indices]
        encoded_clips, saliency_logits = self._encode_pairs(
            clips._replace(states=clips.states[label_indices]),
            EmbeddedSequence(tokens[text_indices], bias=text_bias),
            jnp.asarray(batch.label_id)[label_indices],
            train,
        )

        memory = clips._replace(states=encoded_clips[:label_count])
        layers = self._decode_spans(memory, saliency_logits[:label_count], batch.label_id, train)
        outputs: dict[str, Any] = {"prediction": layers[-1], "layers": layers}
        if train:
            outputs[NEGATIVE_SALIENCY_KEY] = jnp.where(
                has_negative[:, None], saliency_logits[label_count:], MASKED_LOGIT
            )
        return outputs

    @nn.nowrap
    def _encode_pairs(
        self, clips: EmbeddedSequence, text: EmbeddedSequence, label_ids: LabelIds, train: bool
    ) -> tuple[HiddenStates, SaliencyLogits]:
        """Returns the states and the saliency logits of `clips`, given each row's `text`."""
        for index in range(self.fusion_layers):
            fusion_layer = self.make_layer(f"fusion{index}", has_self_attention=False)
            clips = fusion_layer(clips, label_ids, train, text)

        initializer = nn.initializers.normal(1.0)
        token = self.param("saliency_token", initializer, (1, self.width))
        token_position = self.param("saliency_position", initializer, (1, self.width))
        token = jnp.broadcast_to(token, (len(label_ids), 1, self.width))
        sequence = EmbeddedSequence(
            states=jnp.concatenate([token, clips.states], axis=1),
            position=jnp.concatenate([token_position, clips.position]),
        )
        for index in range(self.encoder_layers):
            sequence = self.make_layer(f"encoder{index}")(sequence, label_ids, train)

        token, clip_states = jnp.split(sequence.states, [1], axis=1)
        query = ScoreDense(self.width, name="saliency_query")(token)
        keys = Dense(self.width, name="saliency_key")(clip_states)
        return clip_states, (query * keys).sum(axis=-1) * self.width**-0.5

    @nn.nowrap
    def _decode_spans(
        self,
        memory: EmbeddedSequence,
        saliency_logits: SaliencyLogits,
        label_ids: LabelIds,
        train: bool,
    ) -> list[Candidates]:
        """Returns each decoder layer's candidates. All layers share the heads and anchor MLPs."""
        width = self.width
        position_mlp = Mlp((width, width), name="anchor_position")
        scale_mlp = Mlp((width, width), nn.initializers.zeros, name="anchor_scale")
        length_mlp = Mlp((width, 1), name="reference_length")
        decoder_norm = nn.LayerNorm(name="decoder_norm")
        span_head = Mlp((width, width, 2), nn.initializers.zeros, name="span_head")
        score_head = ScoreDense(1, name="score_head")

        # The label axis has size 1 until the first layer has refined the anchors.
        anchors = self.param("anchors", initialize_query_boxes, self.queries)[None]
        states = jnp.zeros((len(label_ids), self.queries, width))
        layer_candidates = []
        for index in range(self.decoder_layers):
            centers, lengths = jnp.split(nn.sigmoid(anchors), 2, axis=-1)
            center_embedding = compute_sinusoidal_embedding(centers, width, FREQUENCY_RANGE)
            length_embedding = compute_sinusoidal_embedding(lengths, width, FREQUENCY_RANGE)
            position = position_mlp(jnp.concatenate([center_embedding, length_embedding], axis=-1))

            # DAB-DETR's modulated positional attention: a shorter anchor has a narrower peak.
            sharpness = nn.sigmoid(length_mlp(states)) / jnp.maximum(lengths, MIN_ANCHOR_LENGTH)
            position_query = center_embedding * (1 + scale_mlp(states)) * sharpness
            bias = jnp.einsum("lqd,cd->lqc", position_query, memory.position) * width**-0.5

            if index == 0:
                states += position  # As in `MomentDetr`, the initial states are distinct.
            states = self.make_layer(f"decoder{index}")(
                EmbeddedSequence(states, position), label_ids, train, memory._replace(bias=bias)
            ).states
            hidden = decoder_norm(states)
            boxes = anchors + span_head(hidden)
            spans = convert_boxes_to_spans(boxes)
            logits = score_head(hidden)[..., 0]
            layer_candidates.append(Candidates.of(spans, logits, saliency_logits))
            anchors = jax.lax.stop_gradient(boxes)
        return layer_candidates


def select_negative_texts(
    batch: Batch, key: Array
) -> tuple[Int[Array, " labels"], Bool[Array, " labels"]]:
    """Pairs each label with a random label of `batch` that has another video and another text.

    Padding and labels without a text are never selected. The choice depends on the labels' ids and
    not on their order, which varies with the number of devices.

    Args:
        batch: The whole batch.
        key: The step's random key.

    Returns:
        The row of each label's negative text, and a mask that is False if no row is eligible.
    """
    video_ids = batch.video_id[batch.video]
    has_text = batch.mask & batch.words.any(axis=1)
    # Overlapping chunks of a long video have different ids, but their labels have the same words.
    is_other_text = (batch.words[:, None] != batch.words).any(axis=-1)
    is_eligible = has_text & is_other_text & (video_ids[:, None] != video_ids)

    # Select the next eligible label in a random cyclic order. The unsigned difference wraps around.
    sort_keys = jax.vmap(lambda label_id: jax.random.bits(jax.random.fold_in(key, label_id)))(
        batch.label_id
    )
    distances = jnp.where(is_eligible, sort_keys - sort_keys[:, None], ~jnp.uint32(0))
    return distances.argmin(axis=1), is_eligible.any(axis=1) & batch.mask
