"""Fixed text embeddings, with which methods compare texts without a trained model."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from core_jax.data.examples import Examples

HASH_BUCKET_COUNT = 1024
TEXT_CHUNK_SIZE = 4096  # The number of texts that are embedded in one call.


@jax.jit
def compute_text_embeddings(
    sentence: Float[ArrayLike, "labels text_width"], words: Int[ArrayLike, "labels words"]
) -> Float[Array, "labels width"]:
    """Returns a unit-length vector for each text.

    Args:
        sentence: The text encoder's embeddings, which are used if they have any columns.
        words: Word ids, padded with 0. Without a text encoder, a text's vector holds its word
            counts, hashed into `HASH_BUCKET_COUNT` columns.
    """
    vectors = jnp.asarray(sentence)
    words = jnp.asarray(words)
    if not vectors.shape[1]:
        rows = jnp.arange(len(words))[:, None]
        vectors = jnp.zeros((len(words), HASH_BUCKET_COUNT))
        vectors = vectors.at[rows, words % HASH_BUCKET_COUNT].add(words > 0)
    return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


class CenteredTextEmbeddings:
    """Mean-centered, unit-length text embeddings, whose dot products are cosine similarities.

    They are computed in chunks and stored in float16, since a run may have millions of labels.

    Args:
        examples: The labels to embed, usually `trainer.train`.
    """

    def __init__(self, examples: Examples) -> None:
        # Hash buckets beyond the vocabulary size are always zero.
        width = examples.sentence.shape[1] or len(examples.clip_loader.preprocessor.vocabulary)
        chunk_count = math.ceil(len(examples) / TEXT_CHUNK_SIZE)
        chunks = []
        for rows in np.array_split(np.arange(len(examples)), chunk_count):
            words = examples.words.select_rows(rows).to_padded()
            embeddings = compute_text_embeddings(examples.sentence[rows], words)
            chunks.append(np.asarray(embeddings)[:, :width].astype(np.float16))
        self._embeddings = np.concatenate(chunks)
        self._mean = self._embeddings.mean(axis=0, dtype=np.float32)

    def __getitem__(self, label_indices: np.ndarray) -> Float[np.ndarray, "... width"]:
        """Returns the centered and normalized embeddings of the labels at `label_indices`."""
        centered = self._embeddings[label_indices] - self._mean
        return centered / (np.linalg.norm(centered, axis=-1, keepdims=True) + 1e-9)
