"""Encodes texts that are not in a dataset, such as queries, with that dataset's text encoder."""

import functools
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from core_jax.errors import UserError
from core_jax.io.option_parsing import MAX_OPTIONS, strip_letter_prefixes
from core_jax.schema import (
    FORMAT_VERSION,
    LEARNED_WORDS_ENCODER,
    PRECOMPUTED_TEXT_ENCODER,
    DatasetMetadata,
)
from data_prep.encoders import registry

if TYPE_CHECKING:
    from data_prep.encoders.text import TextEncoder

MAX_CACHED_TEXTS = 4096


def normalize_answer_options(options: Sequence[str]) -> tuple[str, ...]:
    """Returns `options` as a dataset stores them, with single spaces and no letter prefixes.

    Args:
        options: The answer options of one question. Empty for an open question.

    Raises:
        UserError: If `options` is a string, has an empty or repeated option, or has a single
            option or more than `MAX_OPTIONS`.
    """
    if isinstance(options, str):
        raise UserError("give the options as a list of texts")
    texts = strip_letter_prefixes([" ".join(str(option).split()) for option in options])
    if "" in texts or len(set(texts)) < len(texts):
        raise UserError("an option is empty, or is given twice")
    if texts and not 2 <= len(texts) <= MAX_OPTIONS:
        raise UserError(f"give from 2 to {MAX_OPTIONS:,} options, each in its own quotes")
    return texts


class QueryEncoder:
    """A text encoder that is loaded on first use and caches its results in memory.

    Args:
        encoder: The name or directory of the text encoder.
        keep_case: Whether to pass texts to the encoder without lowercasing them.
        cache_directory: The feature cache, or None for the default one.
        format_version: The format of the dataset whose embeddings must be reproduced.

    Attributes:
        encode_text: Maps a text to its sentence embedding `[text_width]` and its token embeddings
            `[tokens, token_width]`. Both are empty for a model that learns its word embeddings.
            Raises `UserError` for a text that the encoder does not support.
    """

    def __init__(
        self,
        encoder: str,
        keep_case: bool = False,
        cache_directory: str | Path | None = None,
        format_version: int = FORMAT_VERSION,
    ) -> None:
        self.encoder_name = encoder
        self.keep_case = keep_case
        self.cache_directory = cache_directory
        self.format_version = format_version
        self.encode_text = functools.lru_cache(MAX_CACHED_TEXTS)(self._encode_text)

    @classmethod
    def from_metadata(
        cls, metadata: DatasetMetadata, cache_directory: str | Path | None = None
    ) -> QueryEncoder:
        """Returns the encoder of the dataset with `metadata`, which caches in `cache_directory`."""
        keep_case = not metadata.lower_case
        return cls(metadata.text_encoder, keep_case, cache_directory, metadata.format_version)

    def load_reference_embeddings(self) -> np.ndarray:
        """Returns the embeddings `[texts, text_width]` of the built-in reference texts.

        The texts cover unrelated topics. The training-free retriever standardizes a query's
        similarity to a frame by theirs. The embeddings are stored in the feature cache.
        """
        from data_prep.features.cache import FeatureCache

        texts_path = resources.files("data_prep.encoders") / "background.txt"
        texts = texts_path.read_text("utf-8").splitlines()
        cache = FeatureCache(self.cache_directory)
        encoder_files = registry.list_text_encoder_files(self.encoder_name, self.format_version)
        cache_key = (*map(cache.get_file_digest, encoder_files), self.keep_case, *texts)
        arrays = cache.get_or_compute_arrays(
            cache_key, lambda: {"texts": self._encoder.encode_texts(texts)}
        )
        return arrays["texts"]

    def encode_sentences(self, texts: Iterable[str]) -> dict[str, np.ndarray]:
        """Returns a float16 sentence embedding for each of `texts` that the encoder supports."""
        supported_texts = sorted(
            text for text in texts if not self._encoder.get_unsupported_text_error(text)
        )
        return {
            text: sentence_embedding.astype(np.float16)
            for text, sentence_embedding, _ in self._encoder.iterate_embeddings(supported_texts)
        }

    def _encode_text(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sentence embedding and the token embeddings of `text`."""
        if self.encoder_name == LEARNED_WORDS_ENCODER:
            return np.zeros(0, np.float32), np.zeros((0, 0), np.float32)
        if error_message := self._encoder.get_unsupported_text_error(text):
            raise UserError(error_message)
        [(_, sentence_embedding, token_embeddings)] = self._encoder.iterate_embeddings([text])
        return sentence_embedding, token_embeddings

    @functools.cached_property
    def _encoder(self) -> TextEncoder:
        if self.encoder_name == PRECOMPUTED_TEXT_ENCODER:
            raise UserError(
                "the texts were prepared from --text-features, so a new text cannot be encoded in "
                "the same way. Give `prepare` the --text-encoder that computed those features."
            )
        return registry.load_text_encoder(self.encoder_name, self.keep_case, self.format_version)
