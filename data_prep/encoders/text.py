"""Encodes texts as unit vectors: tokenization, truncation, padding and batching around a tower."""

import itertools
import logging
import textwrap
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
from jaxtyping import Float
from tqdm import tqdm

from core_jax.kernels.normalization import normalize_l2
from core_jax.schema import FORMAT_VERSION
from data_prep.encoders.data_parallel import compute_batch_multiplier, make_data_parallel_apply
from data_prep.encoders.names import LAST_LEGACY_FORMAT_VERSION
from data_prep.encoders.settings.text import (
    TextModelSpec,
    differs_from_legacy_model,
    load_legacy_text_model,
    load_text_model,
)
from data_prep.encoders.text_towers import BertTower, SiglipTextTower
from data_prep.encoders.weights import TowerParams, read_tower_params

logger = logging.getLogger(__name__)

CPU_TOKENS_PER_BATCH = 1024
MIN_PADDED_LENGTH = 16  # The smallest power of two to which a text is padded, in tokens.
# Up to this many texts of one padded length are encoded one at a time, instead of in a full batch.
MAX_UNBATCHED_TEXT_COUNT = 8
# On a CPU, this many batches of padding take longer than the compilation of another input shape.
MIN_SAVED_BATCHES_PER_COMPILATION = 6
# The fraction of a text's characters that may be lost to unknown tokens and dropped marks.
MAX_LOST_CHARACTER_FRACTION = 0.1
# Lost accents that do not count. An uncased model reads "café" as "cafe", as it did in training,
# whereas a Vietnamese text loses more.
MAX_IGNORED_ACCENT_COUNT = 2
# The encoders that an error message recommends in place of a text-only or a contrastive model.
MULTILINGUAL_TEXT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MULTILINGUAL_CONTRASTIVE_ENCODER = "google/siglip2-base-patch16-224"


class _TokenizedText(NamedTuple):
    text: str
    token_ids: list[int]


class TextEncoder:
    """A frozen text tower with its tokenizer.

    Args:
        name: The model's name on the Hub, or its directory.
        keep_case: SigLIP 2 was trained on lowercase text, but its tokenizer does not lowercase, so
            this class does. True disables that, as in the datasets and runs of format 1.
        format_version: The format of the dataset whose vectors this encoder must reproduce.

    Attributes:
        name: The model's name.
        width: The size of a text's vector.
        max_token_count: The number of tokens to which a text is truncated.
        lowercases_text: Whether texts are lowercased because the model is a cased SigLIP.
        differs_from_legacy: Whether formats 1 to 3 could compute other vectors with this model.
    """

    def __init__(
        self, name: str, keep_case: bool = False, format_version: int = FORMAT_VERSION
    ) -> None:
        is_legacy = format_version <= LAST_LEGACY_FORMAT_VERSION
        model = load_legacy_text_model(name) if is_legacy else load_text_model(name)
        self.name = name
        self.width = model.tower.output_width
        self.max_token_count = model.max_token_count
        self.differs_from_legacy = not is_legacy and differs_from_legacy_model(name, model)
        self._model = model
        self._tokenizer = model.tokenizer
        self._apply_tower = make_data_parallel_apply(model.tower, _read_params(model), name)
        self._is_siglip = isinstance(model.tower, SiglipTextTower)
        uppercase_ids, lowercase_ids = self._tokenizer(["A", "a"])["input_ids"]
        is_cased = uppercase_ids != lowercase_ids
        self.lowercases_text = self._is_siglip and is_cased and not keep_case

    def get_unsupported_text_error(self, text: str) -> str:
        """Returns an error message if tokenization would destroy `text`, and otherwise ""."""
        if text.isascii() or self._can_tokenize(text):
            return ""
        if isinstance(self._model.tower, BertTower):
            alternative = MULTILINGUAL_TEXT_ENCODER
        else:
            alternative = MULTILINGUAL_CONTRASTIVE_ENCODER
        return (
            f"{self.name} cannot read {text[:60]!r}. "
            f"An encoder that reads other scripts is {alternative}"
        )

    def encode_texts(self, texts: Sequence[str]) -> Float[np.ndarray, "texts width"]:
        """Returns a float32 unit vector for each of `texts`. Equal texts are encoded once."""
        vectors = {text: vector for text, vector, _ in self.iterate_embeddings(texts)}
        return np.array([vectors[text] for text in texts], np.float32).reshape(-1, self.width)

    def iterate_embeddings(
        self, texts: Sequence[str]
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yields (text, its unit vector, its tokens' unit vectors) for the distinct `texts`.

        The order is unspecified. The arrays have the shapes `[width]` and `[tokens, hidden]`.
        """
        unique_texts = list(dict.fromkeys(texts))
        groups = self._group_by_padded_length(unique_texts)
        # A batch is read only after the next one is dispatched, so that the devices are never idle.
        batches = itertools.chain(self._dispatch_batches(groups), [([], ())])
        with tqdm(total=len(unique_texts), desc="texts", delay=5, disable=None) as progress_bar:
            for (batch, outputs), _ in itertools.pairwise(batches):
                text_vectors, token_vectors = map(normalize_l2, map(np.asarray, outputs))
                for row, (text, token_ids) in enumerate(batch):
                    yield text, text_vectors[row], token_vectors[row, : len(token_ids)]
                progress_bar.update(len(batch))

    def _can_tokenize(self, text: str) -> bool:
        """Returns whether enough characters of `text` survive tokenization and decoding."""
        token_ids = self._tokenizer(text, verbose=False, add_special_tokens=False)["input_ids"]
        character_counts = _count_characters(text)
        if not character_counts:  # It consists of symbols, such as emoji.
            return self._tokenizer.unk_token_id not in token_ids
        decoded_text = self._tokenizer.decode(token_ids, skip_special_tokens=True)
        lost_counts = character_counts - _count_characters(decoded_text)
        lost_accent_count = sum(
            count for character, count in lost_counts.items() if "\u0300" <= character <= "\u036f"
        )
        lost_count = lost_counts.total() - min(lost_accent_count, MAX_IGNORED_ACCENT_COUNT)
        return lost_count <= MAX_LOST_CHARACTER_FRACTION * character_counts.total()

    def _group_by_padded_length(self, texts: list[str]) -> dict[int, list[_TokenizedText]]:
        """Returns `texts` with their tokens, by the length to which they are padded."""
        all_token_ids = self._tokenize_texts(texts)
        padded_lengths = self._compute_padded_lengths(Counter(map(len, all_token_ids)))
        groups = defaultdict(list)
        for text, token_ids in zip(texts, all_token_ids):
            groups[padded_lengths[len(token_ids)]].append(_TokenizedText(text, token_ids))
        return groups

    def _compute_padded_lengths(self, text_counts: Counter[int]) -> dict[int, int]:
        """Returns the padded length for each length in `text_counts`.

        Each padded length costs a compilation, so it is normally a power of two. On a CPU, an
        additional length is used where the padding that it saves outweighs its compilation.
        """
        if self._is_siglip:
            return dict.fromkeys(text_counts, self.max_token_count)
        padded_lengths = {}
        for length in text_counts:
            power_of_two = 2 ** (length - 1).bit_length()
            padded_lengths[length] = min(max(MIN_PADDED_LENGTH, power_of_two), self.max_token_count)

        min_saved_token_count = MIN_SAVED_BATCHES_PER_COMPILATION * CPU_TOKENS_PER_BATCH
        for length in sorted(text_counts):
            movable_lengths = [
                other_length
                for other_length in text_counts
                if other_length <= length and padded_lengths[other_length] == padded_lengths[length]
            ]
            movable_text_count = sum(text_counts[other_length] for other_length in movable_lengths)
            saved_token_count = (padded_lengths[length] - length) * movable_text_count
            if saved_token_count >= min_saved_token_count and compute_batch_multiplier() == 1:
                padded_lengths |= dict.fromkeys(movable_lengths, length)
        return padded_lengths

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        """Returns the token ids of each of `texts`, and logs a warning if any is truncated."""
        if not texts:
            return []
        inputs = [self._model.prompt + text for text in texts]
        if self.lowercases_text or self._model.use_lowercase:
            inputs = [text.lower() for text in inputs]
        encoding = self._tokenizer(inputs, verbose=False, return_special_tokens_mask=True)
        all_token_ids = encoding["input_ids"]
        long_texts = [
            text
            for text, token_ids in zip(texts, all_token_ids)
            if len(token_ids) > self.max_token_count
        ]
        if long_texts:
            logger.warning(
                "%s accepts at most %d tokens, so %d longer text(s) were truncated, such as %r",
                self.name,
                self.max_token_count,
                len(long_texts),
                textwrap.shorten(long_texts[0], 60),
            )
        return list(map(self._truncate_tokens, all_token_ids, encoding["special_tokens_mask"]))

    def _truncate_tokens(self, token_ids: list[int], special_mask: list[int]) -> list[int]:
        """Returns at most `max_token_count` of `token_ids`, including all special tokens.

        The tokenizer's own truncation is not used, because it mutates state that threads share.
        """
        excess_count = len(token_ids) - self.max_token_count
        if excess_count <= 0:
            return token_ids
        indices = [index for index, is_special in enumerate(special_mask) if not is_special]
        if self._model.truncation_side == "right":
            indices.reverse()
        return np.delete(token_ids, indices[:excess_count]).tolist()

    def _dispatch_batches(
        self, groups: dict[int, list[_TokenizedText]]
    ) -> Iterator[tuple[list[_TokenizedText], Any]]:
        """Yields each batch of `groups` with the tower's outputs, which may not be ready yet."""
        for padded_length, group in groups.items():
            if len(group) <= MAX_UNBATCHED_TEXT_COUNT:
                batch_size = 1
            else:
                cpu_batch_size = max(1, CPU_TOKENS_PER_BATCH // padded_length)
                batch_size = cpu_batch_size * compute_batch_multiplier()
            for start in range(0, len(group), batch_size):
                batch = group[start : start + batch_size]
                yield batch, self._encode_batch(batch, batch_size, padded_length)

    def _encode_batch(
        self, batch: list[_TokenizedText], batch_size: int, padded_length: int
    ) -> Any:
        """Applies the tower to `batch`, padded to `batch_size` rows of `padded_length` tokens."""
        padded_ids = np.full((batch_size, padded_length), self._tokenizer.pad_token_id, np.int32)
        # A padding row has one valid token, so that its pooled vector is finite.
        token_counts = np.ones((batch_size, 1), np.int32)
        for row, (_, token_ids) in enumerate(batch):
            padded_ids[row, : len(token_ids)] = token_ids
            token_counts[row] = len(token_ids)
        return self._apply_tower(padded_ids, np.arange(padded_length) < token_counts)


def _read_params(model: TextModelSpec) -> TowerParams:
    """Returns the parameters of the transformer of `model`, and of its head's Dense layers."""
    params = read_tower_params(model.weight_paths, model.tower.PARAM_NAME_MAP)
    for subdirectory, paths in model.dense_weight_paths.items():
        params[subdirectory] = read_tower_params(paths, {"linear": "linear"}).get("linear", {})
    return params


def _count_characters(text: str) -> Counter[str]:
    """Returns the counts of the letters, digits and marks of `text`, decomposed and case-folded."""
    decomposed_text = unicodedata.normalize("NFKD", text).casefold()
    pattern = r"(?V1)[\p{L}\p{N}\p{M}--\p{Variation_Selector}]"
    return Counter(regex.findall(pattern, decomposed_text))
