"""Rescores each pair's candidate answers by their consistency with the video's other pairs.

This is a step of `sift`, and is vidsift's own. For example, the pair "Is someone lying on a bed?
Yes" supports the answer "bed" to "What is the person lying on?", and "No" would contradict it.

Every answer has one of three types: yes, no or other. For candidate answer a of pair i, there are
2 × 3 × 3 = 18 vote features, one for each similarity s, exponent e and answer type k:

    vote(i, a) = log(1 + Σ_j max(s(i, a, j), 0)^e)

The sum runs over the video's other pairs j whose answer has type k, and e is 1, 2 or 4. The first
similarity is the cosine between the centered embeddings of the questions i and j. The second is the
cosine between the IDF-weighted bags of words of (question i, a) and of (question j, answer j). Then

    logit(i, a) = w_0 log p(a) + w_type(a) · vote(i, a)

where p is the out-of-fold probability. The weights are fitted as a conditional logit model of the
original answers, so the votes have no effect on a dataset whose pairs are mutually uninformative.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from core_jax.data.clip_features import group_labels_by_video
from core_jax.data.text_embeddings import CenteredTextEmbeddings
from core_jax.data.tokenizers import tokenize_words
from core_jax.kernels.normalization import normalize_l2
from core_jax.label_noise.newton import minimize_with_newton
from core_jax.trainer import Trainer
from vqa_jax.answers import YES_NO_ANSWERS, normalize_answer

OTHER_ANSWER_TYPE = len(YES_NO_ANSWERS)  # The types of yes and no are their indices in that tuple.
ANSWER_TYPE_COUNT = OTHER_ANSWER_TYPE + 1
SIMILARITY_EXPONENTS = (1, 2, 4)  # A higher exponent counts only the most similar pairs.
VOTE_FEATURE_COUNT = 2 * len(SIMILARITY_EXPONENTS) * ANSWER_TYPE_COUNT
MAX_COMPARED_PAIRS = 256  # A video with more pairs is divided into groups of at most this size.
MAX_FIT_PAIRS = 20_000  # The weights are fitted to a random sample of at most this size.
L2_PENALTY = 3.0
NEWTON_STEP_COUNT = 10


def compute_consistency_logits(
    trainer: Trainer,
    answer_ids: Int[np.ndarray, "pairs answers"],
    log_probabilities: Float[np.ndarray, "pairs answers"],
) -> Float[np.ndarray, "pairs answers"]:
    """Returns logit(i, a) for each candidate answer, and -inf for padding.

    Args:
        trainer: Supplies the training pairs and their text embeddings.
        answer_ids: Each pair's original answer, then its alternatives by descending probability.
        log_probabilities: Their out-of-fold log probabilities, which are -inf for padding.
    """
    answer_types, votes = _compute_votes(trainer, answer_ids)
    valid_mask = np.isfinite(log_probabilities)

    def build_features(rows: np.ndarray) -> Float[np.ndarray, "rows answers features"]:
        model_scores = np.where(valid_mask[rows], log_probabilities[rows], 0)
        # Each answer type has its own block of features, and so its own weights.
        typed_votes = _encode_one_hot(answer_types[rows])[..., None] * votes[rows, :, None]
        return np.dstack([model_scores, typed_votes.reshape(*model_scores.shape, -1)])

    # An original answer is a candidate even if it is less probable than every alternative. Fitting
    # to those pairs would teach that the least probable candidate is the correct one.
    is_among_most_probable = log_probabilities[:, 0] >= log_probabilities[:, -1]
    is_eligible = (trainer.train.target["weight"] > 0) & is_among_most_probable
    fit_rows = trainer.rng("peers").permutation(np.flatnonzero(is_eligible))[:MAX_FIT_PAIRS]
    weights = fit_conditional_logit(build_features(fit_rows), valid_mask[fit_rows])

    row_groups = _split_evenly(np.arange(len(answer_ids)), MAX_FIT_PAIRS)
    logits = np.concatenate([build_features(rows) @ weights for rows in row_groups])
    return np.where(valid_mask, logits, -np.inf)


def fit_conditional_logit(
    features: Float[np.ndarray, "pairs answers features"],
    valid_mask: Bool[np.ndarray, "pairs answers"],
) -> Float[np.ndarray, " features"]:
    """Returns the weights w under which softmax(`features` · w) best predicts each first answer.

    It maximizes the posterior under a Gaussian prior with mean (1, 0, ..., 0), which uses the first
    feature alone.

    Args:
        features: The features of each candidate answer. The observed answer has index 0.
        valid_mask: False for candidates that are padding.
    """
    feature_count = features.shape[-1]

    def compute_derivatives(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = np.where(valid_mask, features @ weights, -np.inf)
        probabilities = compute_softmax(logits)[..., None].astype(np.float32)
        centered = features - (probabilities * features).sum(axis=1, keepdims=True)
        gradient = -centered[:, 0].sum(axis=0)
        weighted = (probabilities * centered).reshape(-1, feature_count)
        hessian = weighted.T @ centered.reshape(-1, feature_count)
        return gradient, hessian

    prior_mean = np.eye(feature_count)[0]
    weights = minimize_with_newton(compute_derivatives, prior_mean, L2_PENALTY, NEWTON_STEP_COUNT)
    return weights.astype(np.float32)


def list_candidate_answers(trainer: Trainer) -> list[Sequence[str]]:
    """Returns for each training pair of `trainer` the texts that its answer ids index."""
    task: Any = trainer.task
    return [task.get_candidate_answers(label) for label in trainer.train_split.labels]


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Returns the softmax of `logits` along the last axis, in NumPy."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def _compute_votes(
    trainer: Trainer, answer_ids: Int[np.ndarray, "pairs answers"]
) -> tuple[Int[np.ndarray, "pairs answers"], Float[np.ndarray, "pairs answers votes"]]:
    """Returns each candidate answer's type, and its features vote(i, a)."""
    labels = trainer.train_split.labels
    question_embeddings = CenteredTextEmbeddings(trainer.train)
    candidate_answers = list_candidate_answers(trainer)
    statement_encoder = _BagOfWordsEncoder([f"{label.text} {label.answer}" for label in labels])

    answer_types = np.zeros(answer_ids.shape, np.int8)
    votes = np.zeros((*answer_ids.shape, VOTE_FEATURE_COUNT), np.float16)
    for rows in _iterate_comparison_groups(trainer):
        questions = [labels[row].text for row in rows]
        answers = [[candidate_answers[row][index] for index in answer_ids[row]] for row in rows]
        answer_types[rows] = [list(map(_get_answer_type, texts)) for texts in answers]
        statements = statement_encoder.encode_statements(questions, answers)
        question_cosines = question_embeddings[rows] @ question_embeddings[rows].T
        statement_cosines = statements @ statements[:, 0].T
        votes[rows] = _sum_similarities(question_cosines, statement_cosines, answer_types[rows, 0])
    return answer_types, np.log1p(votes)


def _iterate_comparison_groups(trainer: Trainer) -> Iterator[Int[np.ndarray, " rows"]]:
    """Yields the indices of each video's trainable pairs, in groups of bounded size."""
    is_trainable = trainer.train.target["weight"] > 0
    for video_rows in group_labels_by_video(trainer.train_split.video_index):
        rows = video_rows[is_trainable[video_rows]]
        if len(rows):
            yield from _split_evenly(rows, MAX_COMPARED_PAIRS)


def _sum_similarities(
    question_cosines: Float[np.ndarray, "pairs pairs"],
    statement_cosines: Float[np.ndarray, "pairs answers pairs"],
    original_answer_types: Int[np.ndarray, " pairs"],
) -> Float[np.ndarray, "pairs answers votes"]:
    """Returns Σ_j max(s(i, a, j), 0)^e for each exponent, similarity and answer type."""
    pair_count, answer_count, _ = statement_cosines.shape
    cosines = np.broadcast_arrays(question_cosines[:, None], statement_cosines)
    is_other_pair = 1 - np.eye(pair_count, dtype=np.float32)
    similarities = np.stack(cosines, axis=2).clip(0) * is_other_pair[:, None, None]  # [i, a, s, j]
    type_mask = _encode_one_hot(original_answer_types)  # [j, k]
    return np.dstack(
        [
            (similarities**exponent @ type_mask).reshape(pair_count, answer_count, -1)
            for exponent in SIMILARITY_EXPONENTS
        ]
    )


def _split_evenly(rows: np.ndarray, max_size: int) -> list[np.ndarray]:
    """Returns `rows` in the fewest groups of nearly equal size that is at most `max_size`."""
    return np.array_split(rows, math.ceil(len(rows) / max_size))


def _encode_one_hot(answer_types: Int[np.ndarray, "..."]) -> Float[np.ndarray, "... types"]:
    """Returns `answer_types` as one-hot vectors."""
    return np.eye(ANSWER_TYPE_COUNT, dtype=np.float32)[answer_types]


@functools.lru_cache(4096)
def _get_answer_type(answer: str) -> int:
    """Returns 0 for yes, 1 for no, and `OTHER_ANSWER_TYPE` for any other answer."""
    normalized_answer = normalize_answer(answer)
    if normalized_answer in YES_NO_ANSWERS:
        return YES_NO_ANSWERS.index(normalized_answer)
    return OTHER_ANSWER_TYPE


class _BagOfWordsEncoder:
    """Encodes a statement, which is a question with an answer, as an IDF-weighted set of words.

    A word that occurs in n of the N `documents` has the weight log(1 + N / (1 + n)).
    """

    def __init__(self, documents: Sequence[str]) -> None:
        self._document_count = len(documents)
        self._document_frequencies = Counter(
            word for document in documents for word in set(tokenize_words(document))
        )

    def encode_statements(
        self, questions: Sequence[str], answers: Sequence[Sequence[str]]
    ) -> Float[np.ndarray, "pairs answers words"]:
        """Returns a unit vector for each of `questions` with each of its `answers`.

        The columns are the words of these texts only. The answers yes and no contribute no word.
        """
        word_columns: dict[str, int] = {}

        @functools.cache
        def get_columns(text: str) -> list[int]:
            if _get_answer_type(text) != OTHER_ANSWER_TYPE:
                return []
            words = tokenize_words(text)
            return [word_columns.setdefault(word, len(word_columns)) for word in words]

        statement_columns = [
            get_columns(question) + get_columns(answer)
            for question, question_answers in zip(questions, answers)
            for answer in question_answers
        ]
        row_indices = [row for row, columns in enumerate(statement_columns) for _ in columns]
        column_indices = [column for columns in statement_columns for column in columns]
        vectors = np.zeros((len(statement_columns), len(word_columns)), np.float32)
        vectors[row_indices, column_indices] = 1
        vectors *= [self._compute_idf(word) for word in word_columns]
        return normalize_l2(vectors).reshape(len(questions), len(answers[0]), len(word_columns))

    def _compute_idf(self, word: str) -> float:
        """Returns the inverse document frequency of `word`."""
        return math.log(1 + self._document_count / (1 + self._document_frequencies[word]))
