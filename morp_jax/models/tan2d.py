"""2D-TAN, the 2D Temporal Adjacent Network (Zhang et al., AAAI 2020).

1. The clips are projected, and averaged in groups of `stride` into N segments.
2. Cell (a, b) of an N × N map holds the maximum over the segments a to b. Every span of up to 16
   segments is a candidate, and longer ones lie on coarser grids. The other cells are zero.
3. Each cell is fused with the sentence as normalize(W_m cell ⊙ W_s sentence).
4. 2D convolutions mix each candidate with those that have a similar start and end.
5. A linear layer scores each candidate.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from core_jax.batch import Batch
from core_jax.convolution import convolve_sequence
from core_jax.data.preprocessing import UnscaledFeatures, compute_relative_clips
from core_jax.errors import UserError
from core_jax.kernels.normalization import normalize_l2
from core_jax.layers import Dropout, Sentence
from core_jax.mesh import shardable
from core_jax.products import Dense
from morp_jax.candidates import Candidates
from morp_jax.defaults import Tan2dHyperparameters
from morp_jax.spans import build_span_grid

# Spans of up to this many segments start at every segment, as in the paper's sparse sampling.
MAX_DENSE_SPAN_SEGMENTS = 16
# The initial logit of every candidate. Few candidates have a nonzero target.
INITIAL_LOGIT = -3.0


@shardable
class Tan2d(nn.Module):
    """The 2D-TAN network. `Tan2dHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings, for a dataset without text features.
        unscaled: Gives access to the features before standardization. The trainer sets it.
    """

    vocabulary: int
    fusion_width: int = Tan2dHyperparameters.fusion_width
    width: int = Tan2dHyperparameters.width
    layers: int = Tan2dHyperparameters.layers
    kernel_size: int = Tan2dHyperparameters.kernel_size
    stride: int = Tan2dHyperparameters.stride
    input_dropout: float = Tan2dHyperparameters.input_dropout
    text_dropout: float = Tan2dHyperparameters.text_dropout
    relative: bool = Tan2dHyperparameters.relative
    unscaled: UnscaledFeatures | None = None

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> Candidates:
        """Returns the map's candidates with their logits for the labels of `batch`.

        Args:
            batch: The labels and their videos.
            train: Whether dropout is active. By default it is if there is a "dropout" RNG.

        Raises:
            UserError: If `stride` does not divide the number of clips, or `kernel_size` is even.
        """
        video_count, clip_count, _ = batch.clips.shape
        if self.stride < 1 or clip_count % self.stride:
            raise UserError(
                f"config.model.stride is {self.stride}, and must be a divisor of the "
                f"{clip_count} clips of a video (config.clips)"
            )
        if self.kernel_size % 2 == 0:
            raise UserError(f"config.model.kernel_size is {self.kernel_size}, and must be odd")
        segment_count = clip_count // self.stride
        spans = build_span_grid(segment_count, MAX_DENSE_SPAN_SEGMENTS)
        starts = spans[:, 0]
        ends = spans[:, 1] - 1
        candidate_mask = np.zeros((segment_count, segment_count), bool)
        candidate_mask[starts, ends] = True

        # Steps 1 and 2, once for each video.
        clips = compute_relative_clips(batch, self.unscaled) if self.relative else batch.clips
        clips = Dropout(self.input_dropout, broadcast_dims=(1,))(clips, batch.video_id, train)
        clips = nn.relu(Dense(self.fusion_width, name="video")(clips))
        segments = clips.reshape(video_count, segment_count, self.stride, -1).mean(axis=2)
        moment_map = Dense(self.fusion_width, name="moment")(build_moment_map(segments))

        # Step 3. The factor gives the channels a mean square of 1, which the initializers assume.
        text = Dropout(self.text_dropout)(Sentence(self.vocabulary)(batch), batch.label_id, train)
        text = Dense(self.fusion_width, bias_init=nn.initializers.ones, name="text")(text)
        hidden = normalize_l2(moment_map[batch.video] * text[:, None, None])
        hidden *= self.fusion_width**0.5

        # Steps 4 and 5.
        for index in range(self.layers):
            convolution = MapConvolution(self.width, self.kernel_size, name=f"conv{index}")
            hidden = nn.relu(convolution(hidden, candidate_mask))
        score_layer = Dense(1, bias_init=nn.initializers.constant(INITIAL_LOGIT), name="score")
        logits = score_layer(hidden)[:, starts, ends, 0]
        return Candidates(jnp.asarray(spans / segment_count), logits)


class MapConvolution(nn.Module):
    """A 2D convolution that reads only the cells of a map that are candidates.

    Attributes:
        width: The number of output channels.
        kernel_size: The number of cells that the kernel covers along each axis. It must be odd.
    """

    width: int
    kernel_size: int

    @nn.compact
    def __call__(
        self,
        cells: Float[Array, "labels starts ends _"],
        candidate_mask: Bool[np.ndarray, "starts ends"],
    ) -> Float[Array, "labels starts ends width"]:
        """Returns the convolution of `cells`, which count as zero outside `candidate_mask`."""
        label_count, size, _, input_width = cells.shape
        kernel_shape = (self.kernel_size, self.kernel_size, input_width, self.width)
        kernel = self.param("kernel", nn.initializers.he_normal(), kernel_shape)
        bias = self.param("bias", nn.initializers.zeros, (self.width,))

        # With the adjacent starts concatenated as channels, this is a 1-D convolution along the
        # ends. Unlike `nn.Conv`, it follows `config.precision` on a CPU too.
        padding = (self.kernel_size // 2,) * 2
        padded = jnp.pad(cells * candidate_mask[..., None], ((0, 0), padding, (0, 0), (0, 0)))
        neighbors = [padded[:, offset : offset + size] for offset in range(self.kernel_size)]
        rows = jnp.concatenate(neighbors, axis=-1).reshape(label_count * size, size, -1)
        row_kernel = kernel.swapaxes(0, 1).reshape(self.kernel_size, -1, self.width)
        return convolve_sequence(rows, row_kernel).reshape(label_count, size, size, -1) + bias


def build_moment_map(
    segments: Float[Array, "videos segments width"],
) -> Float[Array, "videos starts ends width"]:
    """Returns the maximum of the non-negative `segments` a to b at [a, b], and 0 where b < a."""
    is_after_start = np.triu(np.ones((segments.shape[1],) * 2, bool))
    return jax.lax.cummax(segments[:, None] * is_after_start[..., None], axis=2)
