"""Moment-DETR (Lei et al., 2021).

The clips and the text's tokens form one sequence in a transformer encoder. A linear layer scores
the saliency of each encoded clip. In the decoder, learned queries attend to the whole sequence, and
each predicts a span and a foreground score.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from core_jax.batch import Batch
from core_jax.mesh import shardable
from morp_jax.candidates import Candidates
from morp_jax.models.detr_baseline import DetrBaseline, EmbeddedSequence, Mlp, ScoreDense
from morp_jax.models.detr_layers import convert_boxes_to_spans, convert_mask_to_bias


@shardable
class MomentDetr(DetrBaseline):
    """Moment-DETR. `MomentDetrHyperparameters` documents its hyperparameters."""

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> dict[str, Any]:
        """Returns the candidates for the labels of `batch`.

        Args:
            batch: The videos and texts.
            train: Whether dropout is active. By default it is if there is a "dropout" RNG.

        Returns:
            A dict with the last decoder layer's `Candidates` under `prediction`, and a list of
            every layer's under `layers`, for the auxiliary losses.
        """
        label_ids = batch.label_id
        clip_count = batch.clips.shape[1]

        # Encoder. The tokens follow the clips, and have no position embedding.
        clips = self.embed_clips(batch, train)
        tokens, token_mask = self.embed_tokens(batch, train)
        valid_mask = jnp.pad(token_mask, ((0, 0), (clip_count, 0)), constant_values=True)
        memory = EmbeddedSequence(
            states=jnp.concatenate([clips.states, tokens], axis=1),
            position=jnp.pad(clips.position, ((0, tokens.shape[1]), (0, 0))),
            bias=convert_mask_to_bias(valid_mask),
        )
        for index in range(self.encoder_layers):
            memory = self.make_layer(f"encoder{index}")(memory, label_ids, train)
        saliency_logits = ScoreDense(1, name="saliency")(memory.states[:, :clip_count])[..., 0]

        # Decoder. All layers share the heads.
        # DETR's query states start at zero, with which a short training predicts ten equal spans.
        embedding = self.param("queries", nn.initializers.normal(1.0), (self.queries, self.width))
        states = jnp.broadcast_to(embedding, (len(label_ids), *embedding.shape))
        queries = EmbeddedSequence(states, position=embedding)
        decoder_norm = nn.LayerNorm(name="decoder_norm")
        span_head = Mlp((self.width, self.width, 2), name="span_head")
        score_head = ScoreDense(1, name="score_head")
        layer_candidates = []
        for index in range(self.decoder_layers):
            queries = self.make_layer(f"decoder{index}")(queries, label_ids, train, memory)
            hidden = decoder_norm(queries.states)
            spans = convert_boxes_to_spans(span_head(hidden))
            logits = score_head(hidden)[..., 0]
            layer_candidates.append(Candidates.of(spans, logits, saliency_logits))
        return {"prediction": layer_candidates[-1], "layers": layer_candidates}
