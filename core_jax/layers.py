"""Flax layers for models that take a `Batch`.

`Dropout` and `BatchNorm` are the forms of Flax's layers for a `mesh.shardable` model. `Sentence`
and `Tokens` embed the text with or without a text encoder.

Flax derives parameter paths from class names, so stored weights depend on the names here.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from core_jax.batch import Batch
from core_jax.errors import UserError
from core_jax.kernels.fused_pyramid import (
    LevelLengths,
    broadcast_levels_to_steps,
    compute_level_sums,
    get_stacked_shape,
)
from core_jax.mesh import AXIS, bind_axis


class Dropout(nn.Module):
    """Dropout whose mask for a row depends only on the step's key and the row's id.

    Attributes:
        rate: The probability that an element is zeroed. The others are divided by 1 - `rate`.
        broadcast_dims: The axes along which the mask is shared. Axis 0 is not allowed.
    """

    rate: float
    broadcast_dims: tuple[int, ...] = ()

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows ..."], ids: Int[Array, " rows"], train: bool | None = None
    ) -> Float[Array, "rows ..."]:
        """Returns `x` with dropout applied.

        Args:
            x: The activations.
            ids: An id for each row: `batch.label_id` or `batch.video_id`.
            train: Whether dropout is active. By default it is if the module has a "dropout" RNG,
                which the train step provides.
        """
        if train is None:
            train = self.has_rng("dropout")
        if not self.rate or not train:
            return x
        shape = [1 if axis in self.broadcast_dims else size for axis, size in enumerate(x.shape)]
        row_hashes = _hash_bits(ids.astype(jnp.uint32) ^ jax.random.bits(self.make_rng("dropout")))
        element_hashes = _hash_bits(jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32))
        random_bits = _hash_bits(row_hashes[:, None] + element_hashes)
        keep_mask = random_bits >= jnp.uint32(self.rate * 2**32)
        return jnp.where(keep_mask.reshape(shape), x / (1 - self.rate), 0)


def _hash_bits(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Applies MurmurHash3's finalizer, which is far cheaper than Threefry and which XLA fuses."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


class BatchNorm(nn.Module):
    """Batch normalization with statistics over the non-padding rows of all devices.

    In training, it uses the batch's statistics and updates the running ones, in the collection
    "stats". Otherwise it uses the running statistics.

    Attributes:
        momentum: The decay rate of the running mean and variance.
        epsilon: Added to the variance.
        level_lengths: The lengths of the pyramid levels that are concatenated in the input, each
            normalized separately. See `kernels.fused_pyramid`. Empty for an ordinary sequence.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5
    level_lengths: LevelLengths = ()

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "rows steps width"],
        mask: Bool[Array, " rows"],
        train: bool | None = None,
    ) -> Float[Array, "rows steps width"]:
        """Returns `x` normalized for each channel.

        Args:
            x: The activations.
            mask: False for padding rows: `batch.mask` or `batch.video_mask`.
            train: The mode. By default it is training if "stats" is mutable, as in the train step.
        """
        if train is None:
            train = self.is_mutable_collection("stats")
        shape = get_stacked_shape(self.level_lengths, x.shape[-1])
        running_mean = self.variable("stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("stats", "variance", jnp.ones, shape)
        if train and not self.is_initializing():
            mean, variance = _compute_batch_statistics(x, mask, self.level_lengths)
            running_mean.value += (1 - self.momentum) * (mean - running_mean.value)
            running_variance.value += (1 - self.momentum) * (variance - running_variance.value)
        else:
            mean = running_mean.value
            variance = running_variance.value
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        scale = scale * jax.lax.rsqrt(variance + self.epsilon)
        shift = bias - mean * scale
        scale = broadcast_levels_to_steps(scale, self.level_lengths)
        shift = broadcast_levels_to_steps(shift, self.level_lengths)
        return x * scale + shift


def _compute_batch_statistics(
    x: Float[Array, "rows steps width"], mask: Bool[Array, " rows"], level_lengths: LevelLengths
) -> tuple[Array, Array]:
    """Returns the mean and variance of each level and channel, over all devices' valid rows."""
    masked = x * mask[:, None, None]
    squares = masked * x
    sums = compute_level_sums(masked, level_lengths)
    square_sums = compute_level_sums(squares, level_lengths)
    sum_over_shards = bind_axis(lambda tree: jax.lax.psum(tree, AXIS))
    row_count, sums, square_sums = sum_over_shards((mask.sum(), sums, square_sums))
    count = row_count * np.array(level_lengths or x.shape[1])[..., None]
    mean = sums / count
    return mean, jnp.maximum(square_sums / count - mean**2, 0)


class Sentence(nn.Module):
    """Embeds each label's text as one vector.

    The vector is the frozen text encoder's. If the dataset has no encoder, it is the
    layer-normalized sum of learned word embeddings.

    Attributes:
        vocabulary: The size of the run's vocabulary.
        width: The width of the learned embeddings. It does not apply to an encoder's vectors.
    """

    vocabulary: int
    width: int = 256

    @nn.compact
    def __call__(self, batch: Batch) -> Float[Array, "labels width"]:
        """Returns an embedding for each label of `batch`."""
        if batch.sentence.shape[-1]:
            return batch.sentence
        embedding = make_word_embedding(self.vocabulary, self.width, 0.1)
        return nn.LayerNorm()(sum_word_embeddings(embedding, batch.words))


class Tokens(nn.Module):
    """Embeds each token of each label's text.

    The vectors are the frozen text encoder's, for which the model's class must set
    `needs_tokens = True`. If the dataset has no encoder, they are learned word embeddings.

    Attributes:
        vocabulary: The size of the run's vocabulary.
        width: The width of the learned embeddings. It does not apply to an encoder's vectors.
    """

    vocabulary: int
    width: int = 256

    @nn.compact
    def __call__(
        self, batch: Batch
    ) -> tuple[Float[Array, "labels tokens width"], Bool[Array, "labels tokens"]]:
        """Returns the token embeddings of `batch`, and a mask that is False for padding.

        Raises:
            UserError: If the dataset has a text encoder and the model does not set `needs_tokens`.
        """
        if batch.tokens is not None and batch.token_mask is not None:
            return batch.tokens, batch.token_mask
        if batch.sentence.shape[-1]:
            raise UserError("a model that reads tokens must set `needs_tokens = True` in its class")
        return make_word_embedding(self.vocabulary, self.width)(batch.words), batch.words > 0


def make_word_embedding(vocabulary_size: int, width: int, init_std: float = 1.0) -> nn.Embed:
    """Returns a `vocabulary_size` by `width` embedding, initialized with the std `init_std`.

    The module is named "words", by which stored runs are recognized as having learned words.
    """
    initializer = nn.initializers.normal(init_std)
    return nn.Embed(vocabulary_size, width, embedding_init=initializer, name="words")


def sum_word_embeddings(
    embedding: nn.Embed, words: Int[Array, "labels words"]
) -> Float[Array, "labels width"]:
    """Returns the sum of `embedding` over each row of `words`, excluding the padding id 0."""
    return (embedding(words) * (words > 0)[..., None]).sum(axis=1)


def make_ensemble(member_class: type[nn.Module], member_count: int) -> type[nn.Module]:
    """Returns a module class that runs `member_count` copies of `member_class` on the same inputs.

    Each copy has its own initial weights and dropout masks. The variables and the outputs get a
    leading axis for the members.
    """
    return nn.vmap(
        member_class,
        variable_axes={"params": 0, "stats": 0, "intermediates": 0},
        split_rngs={"params": True, "dropout": True},
        in_axes=None,
        axis_size=member_count,
    )


def average_members(x: Float[Array, "..."], member_ndim: int) -> Array:
    """Returns the mean of `x` over ensemble members: all axes before the last `member_ndim`."""
    return x.mean(axis=range(x.ndim - member_ndim))
