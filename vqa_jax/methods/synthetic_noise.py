"""Synthetic answer noise, to evaluate methods at a known noise rate.

It imitates the errors of a question generator, whose wrong answers are plausible for the question.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool

from core_jax.data.tokenizers import tokenize_words
from core_jax.dataset import Split
from vqa_jax.answers import normalize_answer

MAX_POOL_SIZE = 50  # A wrong answer is drawn from at most this many of the most frequent ones.

# Answers with their frequencies.
type AnswerPool = Sequence[tuple[str, int]]


def inject_answer_noise(
    split: Split, rate: float, rng: np.random.Generator
) -> tuple[Split, Bool[np.ndarray, " labels"]]:
    """Replaces the answers of randomly selected pairs with plausible wrong answers.

    A multiple-choice question gets another of its options, drawn uniformly. An open question gets
    another answer that the same question has elsewhere in `split`, drawn by frequency. If there is
    none, the answer comes from the questions with the same first word. If there is still none, the
    pair is unchanged.

    Args:
        split: The clean pairs.
        rate: The probability that a pair is selected.
        rng: The source of the random draws.

    Returns:
        The noisy split, and the mask of the pairs whose answer changed.
    """
    pool_keys = [_get_pool_keys(label.text) for label in split.labels]
    answer_counts: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for label, keys in zip(split.labels, pool_keys):
        for key in keys:
            answer_counts[key][label.answer] += 1

    labels = list(split.labels)
    is_changed = np.zeros(len(labels), bool)
    for index in np.flatnonzero(rng.random(len(labels)) < rate):
        label = labels[index]
        pools: Iterable[AnswerPool]
        if label.canonical_options:
            pools = [[(option, 1) for option in label.canonical_options]]
        else:
            pools = (answer_counts[key].most_common(MAX_POOL_SIZE) for key in pool_keys[index])
        wrong_answer = _sample_wrong_answer(label.answer, pools, rng)
        if wrong_answer is not None:
            labels[index] = dataclasses.replace(label, answer=wrong_answer)
            is_changed[index] = True
    return dataclasses.replace(split, labels=labels), is_changed


def _get_pool_keys(question: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the keys of the answer pools of `question`: all of its words, and its first word."""
    words = tuple(tokenize_words(question))
    return words, words[:1]


def _sample_wrong_answer(
    true_answer: str, pools: Iterable[AnswerPool], rng: np.random.Generator
) -> str | None:
    """Returns a draw from the first of `pools` that has a wrong answer, or None if none has."""
    normalized_true_answer = normalize_answer(true_answer)
    for pool in pools:
        wrong_entries = [
            (answer, count)
            for answer, count in pool
            if normalize_answer(answer) != normalized_true_answer
        ]
        if wrong_entries:
            answers, counts = zip(*wrong_entries)
            return answers[rng.choice(len(answers), p=np.divide(counts, sum(counts)))]
    return None
