"""Predicted answers, answer normalization and the answer vocabulary. It does not import JAX.

Zeng et al. ("Implementation Details") remove stop words from answers, and classify among the
K = 1,000 most frequent ones. vidsift also ignores case and punctuation, so "Yes." equals "yes".
"""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

YES_NO_ANSWERS = ("yes", "no")
# Standard stop word lists are unsuitable: they contain answers such as "no", "two" and "before".
STOP_WORDS = frozenset(
    {"a", "an", "the", "some", "his", "her", "its", "their", "my", "your", "our"}
    | {"am", "is", "are", "was", "were", "be", "been", "of", "to", "at", "in", "and"}
)
# After one of these nouns, or before a word of the pattern, "a" is a letter and not an article.
NOUNS_BEFORE_LETTER = frozenset(
    {"vitamin", "plan", "team", "type", "option", "group", "class", "player"}
)
_WORD_AFTER_LETTER_PATTERN = re.compile(r"and|or|to|is|vs|[b-e]")
_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety "
    "hundred thousand million half"
)
_NUMBER_PATTERN = re.compile(rf"-?\.?\d.*|{_NUMBER_WORDS.replace(' ', '|')}")
# A period before a digit is a decimal point, so the pattern does not match it.
_LEADING_PUNCTUATION_PATTERN = re.compile(r"""^(?:[,;:!?"'“”‘’()\[\]¿¡…。]|\.(?!\d))+""")
_TRAILING_PUNCTUATION = ".,;:!?\"'“”‘’()[]…。"


class Evidence(NamedTuple):
    """The window of a video that shows an answer.

    Attributes:
        start: The start of the window, in seconds.
        end: The end of the window, in seconds.
        score: The window's expected IoU with the true evidence, or None if it has no estimate.
    """

    start: float
    end: float
    score: float | None = None


class _AnswerTuple(NamedTuple):
    answer: str
    probability: float | None


class Answer(_AnswerTuple):
    """A predicted answer, which unpacks as `(answer, probability)`.

    `choice` and `evidence` are attributes only, and not elements of the tuple.

    Attributes:
        answer (str): The text of the answer.
        probability (float | None): Its probability, or None if it came from a remote endpoint.
        choice: Its index among the question's options, or None for an open question.
        evidence: The window that shows it, or None if the model predicts none.
    """

    choice: int | None = None
    evidence: Evidence | None = None

    @classmethod
    def from_fields(
        cls, answer: str, probability: float | None, choice: int | None, evidence: Evidence | None
    ) -> Answer:
        """Returns the tuple `(answer, probability)` with the attributes `choice` and `evidence`."""
        result = cls(answer, probability)
        result.choice = choice
        result.evidence = evidence
        return result

    def to_record(self) -> dict[str, Any]:
        """Returns the keys that this answer contributes to a line of a predictions file."""
        record: dict[str, Any] = {"answer": self.answer}
        if self.choice is not None:
            record["choice"] = self.choice
        if self.evidence:
            window = [value for value in self.evidence if value is not None]
            record["pred_relevant_windows"] = [window]
        return record


def normalize_answer(answer: str) -> str:
    """Returns `answer` in lower case, without stop words or punctuation around its words.

    A stop word is retained where it carries meaning: at the end ("logs in", "9 am"), between two
    numbers ("2 to 3"), and where "a" is a letter ("A and B", "vitamin A pills").
    """
    tokens = unicodedata.normalize("NFKC", answer).casefold().replace("’", "'").split()
    # An answer that consists only of punctuation retains it.
    words = [word for word in map(_strip_punctuation, tokens) if word] or tokens
    output_words: list[str] = []
    pending_stop_words: list[str] = []
    for word, next_word in itertools.zip_longest(words, words[1:], fillvalue=""):
        previous_word = output_words[-1] if output_words else ""
        if word in STOP_WORDS and next_word and not _is_letter_a(word, previous_word, next_word):
            pending_stop_words.append(word)
            continue
        if previous_word == "a" or (_is_number(previous_word) and _is_number(word)):
            output_words.extend(pending_stop_words)
        output_words.append(word)
        pending_stop_words = []
    return " ".join(output_words)


def is_negative_answer(answer: str) -> bool:
    """Returns whether `answer` normalizes to "no"."""
    return normalize_answer(answer) == "no"


def select_frequent_answers(answers: Iterable[str], max_count: int) -> list[str]:
    """Returns the `max_count` most frequent of `answers`, in descending order of frequency.

    Answers that normalize to the same text count as one, which is returned in its most frequent
    spelling. Ties are broken by first occurrence.
    """
    spelling_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for answer, count in Counter(answers).items():
        spelling_counts[normalize_answer(answer)][answer] = count
    ranked_counts = sorted(spelling_counts.values(), key=Counter.total, reverse=True)
    return [counts.most_common(1)[0][0] for counts in ranked_counts[:max_count]]


def _strip_punctuation(token: str) -> str:
    """Returns `token` without leading and trailing punctuation."""
    return _LEADING_PUNCTUATION_PATTERN.sub("", token).rstrip(_TRAILING_PUNCTUATION)


def _is_letter_a(word: str, previous_word: str, next_word: str) -> bool:
    """Returns whether `word` is the letter "a", as opposed to the article."""
    if word != "a":
        return False
    if previous_word in NOUNS_BEFORE_LETTER:
        return True
    return _WORD_AFTER_LETTER_PATTERN.fullmatch(next_word) is not None


def _is_number(word: str) -> bool:
    """Returns whether `word` is a number, in digits or spelled out."""
    return _NUMBER_PATTERN.fullmatch(word) is not None
