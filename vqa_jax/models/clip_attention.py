"""Dot-product attention of each question over the clips of its own video."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# With at least this many labels for each video, one matrix product with the clips of all videos is
# faster than a batched product with a copy of the clips for each label.
MIN_LABELS_PER_VIDEO_FOR_SHARED_MATMUL = 3


class ClipMemory(NamedTuple):
    """The clip vectors that labels attend to, in the faster of two equivalent layouts.

    Attributes:
        values: One row for each video or, if `video_index` is None, one row for each label.
        video_index: Each label's row of `values`.
    """

    values: Float[Array, "rows clips width"]
    video_index: Int[Array, " labels"] | None

    @classmethod
    def from_videos(
        cls, values: Float[Array, "videos clips width"], video_index: Int[Array, " labels"]
    ) -> ClipMemory:
        """Returns the memory in which label i attends to `values[video_index[i]]`."""
        if len(video_index) >= MIN_LABELS_PER_VIDEO_FOR_SHARED_MATMUL * len(values):
            return cls(values, video_index)
        return cls(values[video_index], None)

    def compute_attention_logits(
        self, query: Float[Array, "labels width"]
    ) -> Float[Array, "labels clips"]:
        """Returns the dot product of each label's `query` with each clip of its video."""
        if self.video_index is None:
            return jnp.einsum("lw,lcw->lc", query, self.values)
        all_logits = query @ self.values.reshape(-1, query.shape[-1]).T
        all_logits = all_logits.reshape(len(query), len(self.values), -1)  # [labels, videos, clips]
        return all_logits[jnp.arange(len(query)), self.video_index]

    def compute_weighted_sum(
        self, attention: Float[Array, "labels clips"]
    ) -> Float[Array, "labels width"]:
        """Returns the sum of the clips of each label's video, weighted by `attention`."""
        if self.video_index is None:
            return jnp.einsum("lc,lcw->lw", attention, self.values)
        video_mask = jax.nn.one_hot(self.video_index, len(self.values))
        weights = video_mask[:, :, None] * attention[:, None]  # [labels, videos, clips]
        return weights.reshape(len(attention), -1) @ self.values.reshape(-1, self.values.shape[-1])
