"""Splits texts into words, for models that learn their own word embeddings."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import regex

from core_jax.schema import Label

NUMBER_TOKEN = "<number>"
UNKNOWN_TOKEN_ID = 1
# These words are in every vocabulary, and do not describe any content of a video.
FUNCTION_WORDS = frozenset(
    {"a", "an", "the", "some", "this", "that", "it", "there", "and", "or"}
    | {"is", "are", "was", "were", "of", "to", "at", "in", "on", "with"}
)

# Scripts without spaces between words get one token for each character and its combining marks.
_UNSPACED_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}--\p{M}]"
_TOKEN_PATTERN = regex.compile(
    r"(?:(?<!\S)-)?\d+(?:[.,]\d+)*"  # A number, with a minus sign only at the start of a word.
    rf"|[{_UNSPACED_CHARACTER}\p{{S}}]\p{{M}}*"  # One such character, or a symbol.
    rf"|[\p{{L}}\p{{M}}\p{{N}}--\d--{_UNSPACED_CHARACTER}]+",  # A word.
    regex.VERSION1,
)
_IGNORED_CHARACTER_PATTERN = regex.compile(r"['’\p{Cf}\p{Variation_Selector}]")


def tokenize_words(text: str) -> list[str]:
    """Returns the case-folded words, numbers and symbols of `text`, without punctuation."""
    normalized = unicodedata.normalize("NFKC", text).casefold()
    return _TOKEN_PATTERN.findall(_IGNORED_CHARACTER_PATTERN.sub("", normalized))


def _replace_numbers(tokens: list[str]) -> list[str]:
    """Returns `tokens` with every number replaced by `NUMBER_TOKEN`."""
    return [NUMBER_TOKEN if token[-1].isdigit() else token for token in tokens]


def _tokenize_format_1(text: str) -> list[str]:
    """Returns the tokens of `text` as in format 1, whose stored vocabularies depend on them."""
    words = re.findall(r"\d+(?:[.,]\d+)*|[^\W\d_]+", re.sub("['’]", "", text.casefold()))
    return [NUMBER_TOKEN if word[0].isdigit() else word for word in words]


# The values of `config.tokenizer`.
TOKENIZERS: dict[str, Callable[[str], list[str]]] = {
    "words": tokenize_words,
    "one_number": lambda text: _replace_numbers(tokenize_words(text)),  # As in Zeng et al. (2017).
    "format_1": _tokenize_format_1,
}


def count_tokens(
    labels: Sequence[Label], tokenizer: str, distinguish_options: bool = True
) -> Counter[str]:
    """Returns how often each token occurs in the texts and options of the labels.

    Args:
        labels: The labels.
        tokenizer: A key of `TOKENIZERS`.
        distinguish_options: If True, options keep their numbers with every `tokenizer`. Options of
            one question that have the same words, such as "cat then dog" and "dog then cat", also
            count their positional tokens. False gives the vocabulary of formats before 4.
    """
    tokenize_text = functools.cache(TOKENIZERS[tokenizer])
    tokenize_option = functools.cache(tokenize_words) if distinguish_options else tokenize_text
    counts = Counter[str]()
    for label in labels:
        counts.update(tokenize_text(label.text))
        word_sets = {
            option: frozenset(tokenize_option(option)) for option in label.canonical_options
        }
        word_set_counts = Counter(word_sets.values())
        for option, word_set in word_sets.items():
            counts.update(tokenize_option(option))
            if distinguish_options and (word_set_counts[word_set] > 1 or not word_set):
                counts.update(_make_positional_tokens(option))
    return counts


def encode_option(option: str, token_ids: Mapping[str, int]) -> list[int]:
    """Returns the ids of the words of `option`, then of its positional tokens in `token_ids`."""
    words = tokenize_words(option)
    # In a "one_number" vocabulary, an unknown number falls back to the number token.
    fallback_ids = [token_ids.get(token, UNKNOWN_TOKEN_ID) for token in _replace_numbers(words)]
    word_ids = list(map(token_ids.get, words, fallback_ids))
    positional_ids = [
        token_ids[token] for token in _make_positional_tokens(option) if token in token_ids
    ]
    return [*word_ids, *positional_ids] or [UNKNOWN_TOKEN_ID]


def _make_positional_tokens(text: str) -> list[str]:
    """Returns each word with its index, case and punctuation, which `tokenize_words` discards."""
    return [f"<{index}>{word}" for index, word in enumerate(text.split())]
