"""SimBase, the network that Vid-Morp pretrains (sections 4.1.2 and 5.2).

The paper does not describe the architecture, so this follows the authors' released code:

1. The clips pass through a convolution and a linear layer, and the query through a linear layer.
   The two are fused by an element-wise product.
2. A convolution and a block, both with kernel size 5, are followed by max pooling by 2. A block is
   batch normalization, ReLU and a convolution.
3. Six blocks with stride 2 form a pyramid. For 128 clips its levels have 32, 16, ..., 1 cells.
4. Each cell has five anchors, 315 in all. On each level, one head predicts the anchors' scores and
   another their offsets.
5. An anchor is refined as center += 0.3 width tanh(offset₁) and width *= exp(0.3 tanh(offset₂)).
"""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from core_jax.batch import Batch
from core_jax.convolution import Conv, convolve_sequence
from core_jax.data.preprocessing import UnscaledFeatures
from core_jax.kernels.fused_pyramid import LevelLengths, apply_per_level
from core_jax.kernels.normalization import normalize_l2
from core_jax.layers import BatchNorm, Sentence
from core_jax.mesh import shardable
from core_jax.products import Dense, matmul
from morp_jax.candidates import Candidates
from morp_jax.defaults import SimBaseHyperparameters

# The widths of a cell's anchors, as fractions of the cell.
ANCHOR_WIDTHS = np.array([0.2, 0.4, 0.6, 0.8, 1.0])
# The maximum shift of an anchor's center in anchor widths, and the maximum change of its log width.
OFFSET_SCALE = 0.3


@shardable
class SimBase(nn.Module):
    """The SimBase network. `SimBaseHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings, for a dataset without text features.
        unscaled: Gives access to the features before standardization. The trainer sets it.
    """

    vocabulary: int
    fusion_width: int = SimBaseHyperparameters.fusion_width
    width: int = SimBaseHyperparameters.width
    levels: int = SimBaseHyperparameters.levels
    unit_clips: bool = SimBaseHyperparameters.unit_clips
    unscaled: UnscaledFeatures | None = None

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> Candidates:
        """Returns the anchors with their logits and refined spans for the labels of `batch`.

        Args:
            batch: The labels and their videos.
            train: Whether batch normalization uses and updates the batch's statistics. By default
                it does if the collection "stats" is mutable.
        """
        clips = batch.clips
        if self.unit_clips:
            clips = normalize_l2(self.unscaled.get_bounded_clips(batch) if self.unscaled else clips)

        # Steps 1 and 2. `gate` multiplies each label's video by its text before the convolution.
        video = VideoBranch(self.fusion_width, name="video")(clips)
        text = Dense(self.fusion_width, name="text")(Sentence(self.vocabulary)(batch))
        hidden = Conv(self.width, 5, name="fuse")(video, gate=(batch.video, text))
        hidden = PreActivationConvBlock(self.width, 5, name="stem")(hidden, batch.mask, train)
        label_count = len(hidden)
        hidden = jnp.pad(hidden, ((0, 0), (0, hidden.shape[1] % 2), (0, 0)), "edge")
        hidden = hidden.reshape(label_count, -1, 2, self.width).max(axis=2)

        # Step 3.
        pyramid = []
        for level_index in range(self.levels):
            block = PreActivationConvBlock(self.width, 3, stride=2, name=f"level{level_index}")
            hidden = block(hidden, batch.mask, train)
            pyramid.append(hidden)

        # Step 4.
        score_head = functools.partial(AnchorHead, len(ANCHOR_WIDTHS))
        offset_head = functools.partial(AnchorHead, 2 * len(ANCHOR_WIDTHS))
        logits = apply_per_level(score_head, "score", pyramid, batch.mask, train)
        offsets = apply_per_level(offset_head, "offset", pyramid, batch.mask, train)

        # Step 5.
        anchors = np.concatenate([build_level_anchors(level.shape[1]) for level in pyramid])
        centers, widths = anchors.T
        offsets = OFFSET_SCALE * jnp.tanh(offsets).reshape(label_count, -1, 2)
        center_offsets, log_width_offsets = jnp.moveaxis(offsets, -1, 0)
        regressed_spans = _convert_to_spans(
            centers + widths * center_offsets, widths * jnp.exp(log_width_offsets)
        )
        anchor_spans = _convert_to_spans(centers, widths)
        return Candidates(anchor_spans, logits.reshape(label_count, -1), regressed_spans)


class VideoBranch(nn.Module):
    """A convolution with kernel size 3 followed by a linear layer, computed as one convolution.

    There is no nonlinearity between the two, so multiplying their weights together is exact.
    """

    width: int

    @nn.compact
    def __call__(
        self, clips: Float[Array, "videos clips features"]
    ) -> Float[Array, "videos clips width"]:
        kernel_init = nn.initializers.lecun_normal()
        bias_init = nn.initializers.zeros
        conv_kernel = self.param("conv_kernel", kernel_init, (3, clips.shape[-1], self.width))
        conv_bias = self.param("conv_bias", bias_init, (self.width,))
        linear_kernel = self.param("linear_kernel", kernel_init, (self.width, self.width))
        linear_bias = self.param("linear_bias", bias_init, (self.width,))
        outputs = convolve_sequence(clips, matmul(conv_kernel, linear_kernel))
        return outputs + (conv_bias @ linear_kernel + linear_bias)


class PreActivationConvBlock(nn.Module):
    """Batch normalization, ReLU and a convolution.

    Attributes:
        width: The number of output channels.
        kernel_size: The convolution's kernel size, in cells.
        stride: The convolution's stride.
        lengths: The number of cells in each level, if the input is a fused pyramid.
    """

    width: int
    kernel_size: int
    stride: int = 1
    lengths: LevelLengths = ()

    @nn.compact
    def __call__(
        self,
        inputs: Float[Array, "labels cells _"],
        valid_mask: Bool[Array, " labels"],
        train: bool | None = None,
    ) -> Array:
        batch_norm = BatchNorm(level_lengths=self.lengths, name="norm")
        hidden = nn.relu(batch_norm(inputs, valid_mask, train))
        return Conv(self.width, self.kernel_size, self.stride, self.lengths, name="conv")(hidden)


class AnchorHead(nn.Module):
    """Two blocks with kernel size 3 that predict `output_width` values for each cell."""

    output_width: int
    lengths: LevelLengths = ()

    @nn.compact
    def __call__(
        self,
        inputs: Float[Array, "labels cells _"],
        valid_mask: Bool[Array, " labels"],
        train: bool | None = None,
    ) -> Array:
        make_block = functools.partial(PreActivationConvBlock, kernel_size=3, lengths=self.lengths)
        hidden = make_block(inputs.shape[-1], name="hidden")(inputs, valid_mask, train)
        return make_block(self.output_width, name="output")(hidden, valid_mask, train)


def build_level_anchors(cell_count: int) -> Float[np.ndarray, "anchors 2"]:
    """Returns the anchors of `cell_count` cells as (center, width), in fractions of the video."""
    centers, widths = np.meshgrid(np.arange(cell_count) + 0.5, ANCHOR_WIDTHS, indexing="ij")
    return np.stack([centers.ravel(), widths.ravel()], axis=1) / cell_count


def _convert_to_spans(centers: Array, widths: Array) -> Float[Array, "... 2"]:
    """Returns the (start, end) of the spans with these `centers` and `widths`."""
    return jnp.stack([centers - widths / 2, centers + widths / 2], axis=-1)
