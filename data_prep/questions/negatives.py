"""Generates questions whose answer is "no" by exchanging yes questions between videos.

Two videos each receive a yes question of the other as a "no" question. Every question text and
every video therefore has as many "no" answers as "yes" answers, and neither predicts the answer by
itself. The exchange in pairs is vidsift's own.
"""

import itertools
import random
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from data_prep.questions import lexicon
from data_prep.questions.simplify import Clause

if TYPE_CHECKING:
    from spacy.tokens import Token

# The number of unpaired questions that each question is compared with. It keeps the time linear.
MAX_PAIRING_CANDIDATES = 200
# A concept is common if more than half of the videos, and more than this many, mention it.
MIN_COMMON_CONCEPT_VIDEO_COUNT = 10
# Each pairing pass sorts the questions by this many elements of `syntactic_pattern`: all of them,
# then only the subject, then none, which leaves two passes in random order.
_PATTERN_PREFIX_LENGTHS = (None, 1, 0, 0)
_CONTENT_POS_TAGS = ("NOUN", "PROPN", "ADJ", "NUM")
_UNSPECIFIC_LEMMAS = lexicon.VAGUE_NOUNS | lexicon.GENERIC_PERSON_WORDS | lexicon.HYPERNYM_NOUNS


@dataclass(frozen=True, slots=True)
class PositiveQuestion:
    """A question whose answer is "yes" for its video.

    Attributes:
        video: The video's id.
        question: The text, such as "Does a man sit on a couch?".
        concepts: The concepts of the verb and its complements, such as "sit" and "sofa".
        syntactic_pattern: The subject's lemma ("" if it is anonymous), the auxiliary and the prefix
            of each complement, such as ("man", "Does", "on").
    """

    video: str
    question: str
    concepts: frozenset[str]
    syntactic_pattern: tuple[str, ...]


def make_positive_question(video_id: str, question: str, clause: Clause) -> PositiveQuestion:
    """Returns the concepts and the pattern of the yes `question` from `clause` of `video_id`."""
    lemmas = {clause.verb.lemma}
    for phrase in clause.phrases:
        tokens = phrase.noun.tokens if phrase.noun else ()
        lemmas.update(token.lemma_.lower() for token in tokens if token.pos_ in _CONTENT_POS_TAGS)
        if phrase.role == "predicate" and phrase.prefix:
            lemmas.add(phrase.prefix)
    concepts = _map_to_concepts(lemmas - _UNSPECIFIC_LEMMAS)
    subject = "" if clause.subject.is_anonymous else clause.subject.lemma
    auxiliary = question.split()[0]
    pattern = (subject, auxiliary, *(phrase.prefix for phrase in clause.phrases))
    return PositiveQuestion(video_id, question, concepts, pattern)


def extract_concepts(sentence: str, tokens: Iterable[Token]) -> frozenset[str]:
    """Returns every concept that a sentence might mention.

    A wrong tag gives a wrong lemma, so suffixes are also removed by rule: "closing" gives
    "closing", "clos" and "close".

    Args:
        sentence: The original text, including any parentheses that the parser did not see.
        tokens: Its parse.
    """
    lemmas = {token.lemma_.lower() for token in tokens}
    if re.search(r"\b(get|gets|getting|got) (back )?up\b", sentence.lower()):
        lemmas.add("stand")
    for word in re.findall(r"\w+", sentence.lower()):
        lemmas.add(word)
        stem = re.sub(r"(ing|ed|es|s)$", "", word)
        if stem != word:
            lemmas.update((stem, stem + "e"))
    return _map_to_concepts(lemmas)


def pair_negative_questions(
    questions: Sequence[PositiveQuestion], concepts_by_video: Mapping[str, set[str]], seed: int
) -> Iterator[tuple[PositiveQuestion, PositiveQuestion]]:
    """Yields pairs of similar questions, each of which is false for the other's video.

    A question is assumed false for a video whose descriptions mention none of its concepts. Common
    concepts are ignored. Otherwise, a dataset about one activity would have no pairs.

    Args:
        questions: The yes questions of one split. Each is in at most one pair.
        concepts_by_video: The concepts that the descriptions of each video mention.
        seed: The seed of the order in which questions are compared.
    """
    common_concepts = _find_common_concepts(concepts_by_video)
    assigned_questions = {(question.video, question.question) for question in questions}

    def is_negative_for(video_id: str, question: PositiveQuestion) -> bool:
        is_unmentioned = (question.concepts & concepts_by_video[video_id]) <= common_concepts
        return is_unmentioned and (video_id, question.question) not in assigned_questions

    remaining = [question for question in questions if question.concepts - common_concepts]
    rng = random.Random(seed)
    for prefix_length in _PATTERN_PREFIX_LENGTHS:
        rng.shuffle(remaining)
        remaining.sort(key=lambda question: question.syntactic_pattern[:prefix_length])
        unpaired: deque[PositiveQuestion] = deque()
        for first in remaining:
            candidates = itertools.islice(reversed(unpaired), MAX_PAIRING_CANDIDATES)
            for distance, second in enumerate(candidates, start=1):
                if is_negative_for(first.video, second) and is_negative_for(second.video, first):
                    assigned_questions.add((first.video, second.question))
                    assigned_questions.add((second.video, first.question))
                    del unpaired[-distance]
                    yield first, second
                    break
            else:
                unpaired.append(first)
        remaining = list(unpaired)


def _find_common_concepts(concepts_by_video: Mapping[str, set[str]]) -> set[str]:
    """Returns the concepts that most videos mention."""
    video_counts = Counter(itertools.chain.from_iterable(concepts_by_video.values()))
    threshold = max(MIN_COMMON_CONCEPT_VIDEO_COUNT, len(concepts_by_video) / 2)
    return {concept for concept, count in video_counts.items() if count > threshold}


def _map_to_concepts(lemmas: Iterable[str]) -> frozenset[str]:
    """Replaces each lemma by the name of its synonym group, such as "couch" by "sofa"."""
    return frozenset(lexicon.CONCEPT_BY_LEMMA.get(lemma, lemma) for lemma in lemmas)
