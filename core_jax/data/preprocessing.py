"""Converts stored features and texts to model inputs, with statistics from the training split.

`Preprocessor` holds the vocabulary and the standardization. `UnscaledFeatures` inverts the
standardization inside a model, for computations that need the encoders' original geometry.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from core_jax.batch import Batch
from core_jax.data.ragged import Ragged
from core_jax.data.resampling import resample_frames
from core_jax.data.tokenizers import FUNCTION_WORDS, TOKENIZERS, UNKNOWN_TOKEN_ID, count_tokens
from core_jax.dataset import Split
from core_jax.io.key_map import KeyMap
from core_jax.kernels.normalization import normalize_l2
from core_jax.schema import DatasetMetadata

logger = logging.getLogger(__name__)

PAD_TOKEN = "<pad>"
UNKNOWN_TOKEN = "<unknown>"
MAX_VOCABULARY_SIZE = 20_000
MAX_WORDS_PER_TEXT = 128
# The mean and std of the video features are estimated from this many videos and rows of each.
STANDARDIZER_SAMPLE_VIDEO_COUNT = 500
STANDARDIZER_SAMPLE_ROW_COUNT = 16


class Standardizer(NamedTuple):
    """Standardizes each column of a set of vectors.

    Attributes:
        mean: The mean of each column.
        std: The standard deviation of each column, including the variance floor of `fit`.
    """

    mean: Float[np.ndarray, " width"]
    std: Float[np.ndarray, " width"]

    @classmethod
    def fit(cls, rows: Float[np.ndarray, "rows width"]) -> Standardizer:
        """Returns the statistics of `rows`, with 10% of the mean variance added to each variance.

        This floor keeps a column that is nearly constant in training from exploding on other data.
        """
        rows = rows.astype(np.float32)
        variance = rows.var(axis=0)
        # A column of unit-length rows has a variance of at most 1. The cap therefore only keeps a
        # stream that is stored unnormalized from raising the floor of the other streams.
        variance_floor = 0.1 * np.minimum(variance, 1).sum() / max(len(variance), 1)
        std = np.sqrt(variance + (variance_floor if variance_floor > 1e-12 else 1))
        return cls(rows.mean(axis=0), std)

    def __call__(self, rows: Any) -> Any:
        """Returns (`rows` - mean) / std, for NumPy or JAX arrays."""
        return (rows - self.mean) / self.std


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """The input transformations of a trained model. A run stores them in `inputs.json`.

    Attributes:
        clip_count: The number of clips for each video in a batch.
        resample_to_fixed_length: Whether a video with fewer rows is resampled to `clip_count`. If
            False, it is padded.
        vocabulary: The token of each word id. Id 0 is padding, and id 1 is an unknown word.
        video_standardizer: Standardizes clip features.
        text_standardizer: Standardizes sentence embeddings.
        tokenizer: A key of `tokenizers.TOKENIZERS`.
        field_specs: The result of `extra_fields.infer_field_specs`.
        option_standardizer: Standardizes option embeddings. None for open questions.
    """

    clip_count: int
    resample_to_fixed_length: bool
    vocabulary: tuple[str, ...]
    video_standardizer: Standardizer
    text_standardizer: Standardizer
    tokenizer: str = "words"
    field_specs: dict[str, Any] = dataclasses.field(default_factory=dict)
    option_standardizer: Standardizer | None = None

    @classmethod
    def fit(
        cls,
        train: Split,
        clip_count: int,
        resample_to_fixed_length: bool,
        tokenizer: str = "words",
        distinguish_options: bool = True,
    ) -> Preprocessor:
        """Returns a preprocessor with the vocabulary and the statistics of a training split.

        Args:
            train: The training split.
            clip_count: The number of clips for each video. Without `resample_to_fixed_length`, it
                is limited to the row count of the longest video.
            resample_to_fixed_length: Whether shorter videos are resampled instead of padded.
            tokenizer: A key of `tokenizers.TOKENIZERS`.
            distinguish_options: Passed to `tokenizers.count_tokens`.
        """
        if not resample_to_fixed_length:
            clip_count = min(clip_count, int(train.row_counts.max()))
        video_standardizer = Standardizer.fit(_sample_frames(train))
        text_standardizer = Standardizer.fit(train.sentence_embeddings)
        options = sorted({text for label in train.labels for text in label.canonical_options})
        option_standardizer = None
        if options:
            option_standardizer = Standardizer.fit(stack_option_embeddings(train, options))
        words = _find_common_words(train, tokenizer, distinguish_options)
        return cls(
            clip_count,
            resample_to_fixed_length,
            (PAD_TOKEN, UNKNOWN_TOKEN, *words),
            video_standardizer,
            text_standardizer,
            tokenizer,
            option_standardizer=option_standardizer,
        )

    @classmethod
    def create_identity(cls, metadata: DatasetMetadata) -> Preprocessor:
        """Returns an identity transform for the widths in `metadata`, for a training-free model."""
        video_identity = Standardizer(np.zeros(metadata.video_width), np.ones(metadata.video_width))
        text_identity = Standardizer(np.zeros(metadata.text_width), np.ones(metadata.text_width))
        return cls(1, False, (PAD_TOKEN, UNKNOWN_TOKEN), video_identity, text_identity)

    def extend_vocabulary(self, train: Split) -> Preprocessor:
        """Returns a copy with the common words of `train` appended, so that no id changes."""
        words = dict.fromkeys((*self.vocabulary, *_find_common_words(train, self.tokenizer)))
        return dataclasses.replace(self, vocabulary=tuple(words))

    def compute_clip_counts(self, row_counts: Int[np.ndarray, "..."]) -> Int[np.ndarray, "..."]:
        """Returns the number of valid clips of videos that have `row_counts` feature rows."""
        if self.resample_to_fixed_length:
            return np.full_like(row_counts, self.clip_count)
        return np.minimum(row_counts, self.clip_count)

    def resample_video(
        self, frames: Float[np.ndarray, "frames width"]
    ) -> Float[np.ndarray, "clips width"]:
        """Returns `frames` resampled to clips and zero-padded, in float16 and unstandardized."""
        clips = np.zeros((self.clip_count, frames.shape[1]), np.float16)
        valid_count = int(self.compute_clip_counts(np.array(len(frames))))
        clips[:valid_count] = resample_frames(frames, valid_count)
        return clips

    def encode_texts(self, texts: Sequence[str]) -> Ragged:
        """Returns 1 to `MAX_WORDS_PER_TEXT` word ids for each of `texts`. No id is 0."""
        tokenize_text = functools.cache(TOKENIZERS[self.tokenizer])
        rows = []
        for text in texts:
            word_ids = [self.token_ids.get(word, UNKNOWN_TOKEN_ID) for word in tokenize_text(text)]
            rows.append(word_ids or [UNKNOWN_TOKEN_ID])
        if truncated_count := sum(len(row) > MAX_WORDS_PER_TEXT for row in rows):
            logger.warning(
                "%d texts are cut to their first %d words", truncated_count, MAX_WORDS_PER_TEXT
            )
        return Ragged.from_rows([row[:MAX_WORDS_PER_TEXT] for row in rows], np.int32)

    def find_unknown_words(self, text: str) -> tuple[list[str], bool]:
        """Returns the out-of-vocabulary words of `text`, and whether it has any known word.

        If some words are unknown, function words such as "the" do not count as known.
        """
        words = TOKENIZERS[self.tokenizer](text)
        unknown_words = [word for word in words if word not in self.token_ids]
        known_words = set(words).difference(unknown_words)
        if unknown_words:
            known_words -= FUNCTION_WORDS
        return unknown_words, bool(known_words)

    @functools.cached_property
    def token_ids(self) -> dict[str, int]:
        """The id of each token of the vocabulary."""
        return {token: index for index, token in enumerate(self.vocabulary)}

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form, in which a `Standardizer` is the list `[mean, std]`."""
        stored = _PREPROCESSOR_KEYS.to_dict(self)
        for key in _STANDARDIZER_KEYS:
            if stored[key]:
                stored[key] = np.array([stored[key].mean, stored[key].std]).tolist()
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Preprocessor:
        """Returns the preprocessor for which `to_json` returned `stored`."""
        values = {**stored, "vocabulary": tuple(stored["vocabulary"])}
        for key in _STANDARDIZER_KEYS:
            if stored.get(key):
                mean, std = np.array(stored[key], np.float32)
                values[key] = Standardizer(mean, std)
        return _PREPROCESSOR_KEYS.from_dict(values)


_PREPROCESSOR_KEYS = KeyMap(
    Preprocessor,
    clip_count="clips",
    resample_to_fixed_length="stretch",
    vocabulary="vocabulary",
    video_standardizer="video_scale",
    text_standardizer="text_scale",
    tokenizer="tokenizer",
    field_specs="fields",
    option_standardizer="option_scale",
)
_STANDARDIZER_KEYS = ("video_scale", "text_scale", "option_scale")


def stack_option_embeddings(
    split: Split, texts: Sequence[str]
) -> Float[np.ndarray, "texts text_width"]:
    """Returns the embeddings of the option `texts`, with no columns if `split` stores none."""
    if not split.option_embeddings:
        return np.zeros((len(texts), 0))
    return np.stack([split.option_embeddings[text] for text in texts])


def _sample_frames(train: Split) -> Float[np.ndarray, "rows width"]:
    """Returns evenly spaced feature rows of evenly spaced videos of `train`."""
    positions = np.linspace(0, len(train.video_ids) - 1, STANDARDIZER_SAMPLE_VIDEO_COUNT)
    samples = []
    for video_index in np.unique(positions.astype(int)):
        stride = max(train.row_counts[video_index] // STANDARDIZER_SAMPLE_ROW_COUNT, 1)
        # Without the copy, the strided slice would keep its whole video in memory.
        samples.append(train.frames(video_index)[::stride].copy())
    return np.concatenate(samples)


def _find_common_words(train: Split, tokenizer: str, distinguish_options: bool = True) -> list[str]:
    """Returns the words of the texts and options that occur at least twice, most frequent first.

    Words that occur once map to `UNKNOWN_TOKEN`, whose embedding would otherwise never be trained.
    """
    counts = count_tokens(train.labels, tokenizer, distinguish_options)
    return [word for word, count in counts.most_common(MAX_VOCABULARY_SIZE) if count > 1]


@dataclasses.dataclass(frozen=True, eq=False)
class UnscaledFeatures:
    """Recovers a batch's features as the encoders produced them, before standardization.

    A model gets an instance if it has a field named `unscaled`. The dummy video and padding clips
    are recovered as the mean clip of the training split.

    Attributes:
        video_standardizer: The standardization that was applied to `batch.clips`.
        text_standardizer: The standardization that was applied to `batch.sentence`.
        aligned: The columns of the stream that shares the text embedding space, or None.
    """

    video_standardizer: Standardizer
    text_standardizer: Standardizer
    aligned: slice | None = None

    def clips(
        self, batch: Batch, columns: slice | None = None
    ) -> Float[Array, "videos clips width"]:
        """Returns the unstandardized clips of `batch`, limited to `columns` if that is set."""
        columns = columns or slice(None)
        mean, std = self.video_standardizer
        return batch.clips[..., columns] * std[columns] + mean[columns]

    def get_bounded_clips(self, batch: Batch) -> Float[Array, "videos clips width"]:
        """Returns `clips(batch)`, with each column divided by max(|mean|, std, 1).

        Unit-length streams are unchanged, and a stream stored unnormalized cannot dominate them.
        """
        magnitude = np.maximum(np.abs(self.video_standardizer.mean), self.video_standardizer.std)
        return self.clips(batch) / np.maximum(magnitude, 1)

    def cosine(self, batch: Batch, centering: float = 0.0) -> Float[Array, "labels clips"]:
        """Returns the cosine similarity of each text to each clip of the aligned stream.

        Args:
            batch: The texts and their videos.
            centering: The fraction of the mean training text that is subtracted from each text.
        """
        mean, std = self.text_standardizer
        texts = batch.sentence * std + (1 - centering) * mean
        clips = normalize_l2(self.clips(batch, self.aligned))
        return jnp.einsum("lcd,ld->lc", clips[batch.video], normalize_l2(texts))


def compute_relative_clips(
    batch: Batch, unscaled: UnscaledFeatures | None
) -> Float[Array, "videos clips width"]:
    """Returns each clip minus its video's mean, with the columns in their original proportions.

    Standardization amplifies low-variance columns, such as the last components of PCA features, to
    the scale of the others. This undoes it, and keeps the mean variance of the columns.

    Args:
        batch: The videos.
        unscaled: Provides each column's original std. If None, the columns are not rescaled.
    """
    std = unscaled.video_standardizer.std if unscaled else np.ones(1, np.float32)
    # The cap only affects a stream that is stored unnormalized, which would dominate the others.
    std = np.minimum(std, 1)
    centered = batch.clips - batch.clips.mean(axis=1, keepdims=True)
    return centered * (std / np.sqrt(np.mean(std**2)))
