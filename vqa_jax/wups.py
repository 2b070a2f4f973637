"""WUPS (Malinowski and Fritz, 2014), which gives partial credit by similarity in WordNet.

For the words T of the true answer and A of the predicted answer,

    WUPS = min(Π_{a in A} max_{t in T} μ(a, t), Π_{t in T} max_{a in A} μ(a, t))

μ is the Wu-Palmer similarity, multiplied by 0.1 where it is strictly below a threshold. Zeng et al.
("Evaluation Metrics") report the thresholds 0.0 and 0.9.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

BELOW_THRESHOLD_WEIGHT = 0.1
WORDNET_DOWNLOAD_COMMAND = "python -m nltk.downloader wordnet"


class WordNetUnavailableError(Exception):
    """NLTK or WordNet is not installed. The message is the shell command that installs it."""


def compute_wups(true_answer: str, predicted_answer: str, threshold: float) -> float:
    """Returns the WUPS of two answers, from 0 to 1. It is 0 if either answer is empty.

    Args:
        true_answer: The normalized true answer.
        predicted_answer: The normalized predicted answer.
        threshold: A word similarity below this is multiplied by 0.1.
    """
    true_words = true_answer.split()
    predicted_words = predicted_answer.split()
    if not true_words or not predicted_words:
        return 0.0
    return min(
        _multiply_best_similarities(true_words, predicted_words, threshold),
        _multiply_best_similarities(predicted_words, true_words, threshold),
    )


def _multiply_best_similarities(
    words: Sequence[str], reference_words: Sequence[str], threshold: float
) -> float:
    """Returns the product over `words` of the highest μ with any of `reference_words`."""
    product = 1.0
    for word in words:
        similarity = max(
            compute_wu_palmer_similarity(word, reference_word) for reference_word in reference_words
        )
        if similarity < threshold:
            similarity *= BELOW_THRESHOLD_WEIGHT
        product *= similarity
    return product


@functools.lru_cache(maxsize=1 << 20)
def compute_wu_palmer_similarity(first_word: str, second_word: str) -> float:
    """Returns the highest Wu-Palmer similarity of noun senses of `first_word` and `second_word`.

    It is 1 for equal words, and otherwise 0 if either word has no noun sense.
    """
    if first_word == second_word:
        return 1.0
    wordnet = load_wordnet()
    sense_pairs = itertools.product(
        wordnet.synsets(first_word, "n"), wordnet.synsets(second_word, "n")
    )
    return max((first.wup_similarity(second) or 0.0 for first, second in sense_pairs), default=0.0)


@functools.cache
def load_wordnet() -> Any:
    """Returns NLTK's reader of the English WordNet, which is loaded once.

    Raises:
        WordNetUnavailableError: If NLTK or the corpus is not installed.
    """
    try:
        from nltk.corpus import LazyCorpusLoader, WordNetCorpusReader
    except ImportError:
        raise WordNetUnavailableError(f"pip install nltk && {WORDNET_DOWNLOAD_COMMAND}") from None

    class EnglishWordNetReader(WordNetCorpusReader):
        def map_wn(self, version: str = "") -> None:
            """Skips the mapping to other languages' senses, which is half of the loading time."""

    wordnet = LazyCorpusLoader("wordnet", EnglishWordNetReader, omw_reader=False)
    try:
        wordnet.ensure_loaded()
    except LookupError:
        raise WordNetUnavailableError(WORDNET_DOWNLOAD_COMMAND) from None
    return wordnet
