"""Defines `Batch`, the input of every model."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# The id of the all-zero dummy video. As an index it wraps around, so it is always safe to gather.
DUMMY_VIDEO_ID = -1
# An optional boolean target. The model gets zeros for the text of the labels where it is True.
NO_TEXT_KEY = "no_text"


class BatchOptions(NamedTuple):
    """The answer options of multiple-choice questions, sorted by their texts.

    Attributes:
        mask: False for padding, which follows a question's options.
        sentence: The standardized embedding of each option. It has no columns if the dataset has
            no text encoder.
        words: The word ids of all of a question's options, concatenated and padded with 0.
        owner: For each entry of `words`, the index of the option that it belongs to.
    """

    mask: Bool[Array, "labels options"]
    sentence: Float[Array, "labels options text_width"]
    words: Int[Array, "labels words"]
    owner: Int[Array, "labels words"]


class Batch(NamedTuple):
    """The input of a step, or one shard of it: some labels, and their videos.

    Several labels usually share a video, so the fields have two leading axes, `videos` and
    `labels`. A model computes whatever does not depend on the text once for each video, and then
    gathers the result for each label:

    ```python
    clips = nn.Dense(width)(batch.clips)[batch.video]  # [labels, clips, width]
    ```

    A chunk of a long video, or a question's clip, counts as a video of its own.

    Attributes:
        clips: Standardized features, with all streams concatenated. Padding clips and the dummy
            video are zero.
        clip_mask: False for padding, which follows a video's clips.
        seconds: The duration of each video, or 0 if it is unknown.
        video_id: The index of each video in its split, or `DUMMY_VIDEO_ID`.
        video: For each label, the row of `clips` that holds its video.
        label_id: The index of each label in its split, or -1 for padding.
        mask: False for padding labels, which the train step excludes from the loss.
        words: Word ids in the run's vocabulary, padded at the end with 0.
        sentence: The text encoder's standardized embedding. It has no columns if the dataset has
            no text encoder. `layers.Sentence` handles both cases.
        target: The task's targets in training, and the labels' extra fields in every split.
        tokens: The text encoder's embedding of each token, if the model sets `needs_tokens = True`
            and the dataset has a text encoder. `layers.Tokens` handles both cases.
        token_mask: False for padding in `tokens`.
        options: The answer options, if the questions are multiple-choice.
    """

    clips: Float[Array, "videos clips width"]
    clip_mask: Bool[Array, "videos clips"]
    seconds: Float[Array, " videos"]
    video_id: Int[Array, " videos"]

    video: Int[Array, " labels"]
    label_id: Int[Array, " labels"]
    mask: Bool[Array, " labels"]
    words: Int[Array, "labels words"]
    sentence: Float[Array, "labels text_width"]
    target: dict[str, Array]
    tokens: Float[Array, "labels tokens token_width"] | None = None
    token_mask: Bool[Array, "labels tokens"] | None = None
    options: BatchOptions | None = None

    @property
    def video_mask(self) -> Bool[Array, " videos"]:
        """False for the padding rows of `clips`, which no valid label refers to."""
        return jnp.zeros(len(self.video_id), bool).at[self.video].max(self.mask)
