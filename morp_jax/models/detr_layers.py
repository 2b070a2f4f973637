"""The attention, position embeddings and span parameterization that all DETR models share."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from core_jax.errors import UserError

HiddenStates = Float[Array, "labels steps width"]
AttentionWeights = Float[Array, "labels heads steps sources"]
# An additive term of the attention logits. It is the same for all heads.
AttentionBias = Float[Array, "#labels #steps sources"]
# The logits of a span's center and length, which are fractions of the video.
BoxLogits = Float[Array, "labels queries 2"]

# A logit whose softmax and sigmoid are exactly 0.
MASKED_LOGIT = -1e9
# The initial lengths of the query boxes, which alternate, as fractions of the video.
INITIAL_BOX_LENGTHS = (0.15, 0.35)


def validate_head_count(width: int, head_count: int) -> None:
    """Raises `UserError` if `width` is not a multiple of `head_count`."""
    if width % head_count:
        raise UserError(
            f"config.model.width is {width}, and must be a multiple of "
            f"config.model.heads, which is {head_count}"
        )


def compute_attention_weights(
    query: HiddenStates, key: HiddenStates, head_count: int, bias: AttentionBias | None
) -> AttentionWeights:
    """Returns each head's softmax of the scaled products of `query` and `key`, plus `bias`."""
    return nn.dot_product_attention_weights(
        _split_heads(query, head_count),
        _split_heads(key, head_count),
        None if bias is None else bias[:, None],
    )


def apply_attention_weights(weights: AttentionWeights, value: HiddenStates) -> HiddenStates:
    """Returns each head's sum of `value` under `weights`, with the heads concatenated."""
    attended = jnp.einsum("...hqk,...khd->...qhd", weights, _split_heads(value, weights.shape[1]))
    return attended.reshape(*attended.shape[:2], -1)


def convert_mask_to_bias(valid_mask: Bool[Array, "labels sources"]) -> AttentionBias:
    """Returns a bias that excludes the sources for which `valid_mask` is False."""
    return jnp.where(valid_mask, 0, MASKED_LOGIT)[:, None]


def compute_clip_centers(clip_count: int) -> Float[np.ndarray, " clips"]:
    """Returns the center of each of `clip_count` equal clips, in fractions of the video."""
    return (np.arange(clip_count) + 0.5) / clip_count


def compute_sinusoidal_embedding(
    times: Float[Array | np.ndarray, "... times"],
    width: int,
    frequency_range: tuple[float, float] = (1, 16),
) -> Float[Array, "... width"]:
    """Returns `width` sines and cosines of `times`.

    Args:
        times: In fractions of the video. The entries of the last axis share one embedding.
        width: The size of the embedding.
        frequency_range: The first and last of a geometric sequence of angular frequencies, in
            multiples of π.
    """
    frequency_count = -(-width // (2 * times.shape[-1]))
    frequencies = np.geomspace(*frequency_range, frequency_count, dtype=np.float32)
    angles = times[..., None] * np.pi * frequencies
    embedding = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return embedding.reshape(*times.shape[:-1], -1)[..., :width]


def convert_boxes_to_spans(boxes: BoxLogits) -> Float[Array, "labels queries 2"]:
    """Returns `boxes` as (start, end) in fractions of the video, without clipping them to it."""
    centers, lengths = jnp.split(nn.sigmoid(boxes), 2, axis=-1)
    return jnp.concatenate([centers - lengths / 2, centers + lengths / 2], axis=-1)


def initialize_query_boxes(key: Array, query_count: int) -> Float[Array, "queries 2"]:
    """Returns the logits of `query_count` evenly spaced boxes. Flax's random `key` is not used."""
    lengths = np.resize(INITIAL_BOX_LENGTHS, query_count)
    return jax.scipy.special.logit(jnp.stack([compute_clip_centers(query_count), lengths], axis=1))


def _split_heads(states: HiddenStates, head_count: int) -> Array:
    """Returns `states` with the shape `[labels, steps, head_count, width / head_count]`."""
    return states.reshape(*states.shape[:2], head_count, -1)
