"""Filters and ranks the candidate questions: Heilman and Smith's third step.

Their ranker is a regression on human ratings, which are not available. This one is vidsift's own.
It rejects clauses that look misparsed, and sums fixed penalties for each remaining question.
"""

from collections.abc import Iterable

from data_prep.questions import lexicon
from data_prep.questions.nouns import DETERMINER_RELATIONS, NounPhrase
from data_prep.questions.simplify import Clause
from data_prep.questions.transform import (
    YES_NO_QUESTION_TYPE,
    CandidateQuestion,
    generate_clause_questions,
)

MAX_QUESTIONS_PER_SENTENCE = 12
REJECTION_PENALTY = 1.0  # A question whose total penalty is at least this is dropped.

_MAX_UNPENALIZED_QUESTION_WORDS = 9
_QUESTION_WORD_PENALTY = 0.1  # For each further word.
_MAX_UNPENALIZED_ANSWER_WORDS = 4
_ANSWER_WORD_PENALTY = 0.15  # For each further word.
_NO_COMPLEMENT_PENALTY = 0.2
_WH_QUESTION_PENALTY = 0.1


def select_best_questions(
    clauses: Iterable[Clause], max_count: int = MAX_QUESTIONS_PER_SENTENCE
) -> list[tuple[CandidateQuestion, Clause]]:
    """Returns the acceptable questions about one sentence, in order of increasing penalty.

    Args:
        clauses: The clauses of the sentence.
        max_count: The maximum number of questions to return.

    Returns:
        Each question with the clause that it was generated from.
    """
    candidates = [
        (question, clause)
        for clause in clauses
        if is_well_formed_clause(clause)
        for question in generate_clause_questions(clause)
    ]
    penalties = [compute_question_penalty(question, clause) for question, clause in candidates]
    indices = [index for index, penalty in enumerate(penalties) if penalty < REJECTION_PENALTY]
    indices.sort(key=lambda index: penalties[index])
    return [candidates[index] for index in indices[:max_count]]


def compute_question_penalty(question: CandidateQuestion, clause: Clause) -> float:
    """Returns the penalty of `question` about `clause`. It is 0 for "Does a man open a door?"."""
    excess_question_words = max(0, len(question.text.split()) - _MAX_UNPENALIZED_QUESTION_WORDS)
    excess_answer_words = max(0, len(question.answer.split()) - _MAX_UNPENALIZED_ANSWER_WORDS)
    penalty = _QUESTION_WORD_PENALTY * excess_question_words
    penalty += _ANSWER_WORD_PENALTY * excess_answer_words
    if not clause.phrases:
        penalty += _NO_COMPLEMENT_PENALTY
    if question.question_type != YES_NO_QUESTION_TYPE:
        penalty += _WH_QUESTION_PENALTY
    if _has_uninformative_answer(question):
        penalty += REJECTION_PENALTY
    return penalty


def is_well_formed_clause(clause: Clause) -> bool:
    """Returns whether `clause` is meaningful out of context, and shows no sign of a wrong parse.

    "A man opens a door" is well formed. "A man takes" and "it falls" are not.
    """
    return (
        _has_well_formed_nouns(clause)
        and not _has_misparsed_subject(clause)
        and not _has_misparsed_object(clause)
        and clause.verb.lemma.isalpha()
        and _has_valid_complements(clause)
    )


def _has_uninformative_answer(question: CandidateQuestion) -> bool:
    """Returns True for "Who sits? A person", and for an answer whose noun is in the question."""
    noun = question.answer_noun
    if noun is None:
        return False
    is_vague = noun.is_anonymous or noun.lemma in lexicon.VAGUE_NOUNS or noun.head.pos_ == "PRON"
    return is_vague or noun.head.lower_ in question.text.lower().rstrip("?").split()


def _has_well_formed_nouns(clause: Clause) -> bool:
    """Returns False for "it falls" and "takes no cup", and if two complements have one noun."""
    subject = clause.subject
    is_human_pronoun = subject.is_anonymous and subject.head.pos_ == "PRON"  # Becomes "someone".
    if not is_human_pronoun and not subject.is_well_formed:
        return False
    nouns = [phrase.noun for phrase in clause.phrases if phrase.noun is not None]
    are_distinct = len({noun.head for noun in nouns}) == len(nouns)
    return are_distinct and all(noun.is_well_formed for noun in nouns)


def _has_misparsed_subject(clause: Clause) -> bool:
    """Returns True for the clause "bathroom door walked in" of "opened bathroom door walked in"."""
    subject = clause.subject
    return _is_bare_noun(subject) and not subject.is_animate and subject.tokens[0].i > 0


def _has_misparsed_object(clause: Clause) -> bool:
    """Returns True for "sits up grabs a phone", if "grabs" was parsed as the object of "sits"."""
    first_noun = next((phrase.noun for phrase in clause.phrases if phrase.noun is not None), None)
    if clause.verb.lemma not in lexicon.BODILY_ACTION_VERBS:
        return False
    if first_noun is None or not _is_bare_noun(first_noun):
        return False
    first_phrase = clause.phrases[0]
    if first_phrase.noun is not None and first_phrase.prefix in ("", "up", "down"):
        return True
    return [phrase.role for phrase in clause.phrases[:2]] == ["particle", "object"]


def _has_valid_complements(clause: Clause) -> bool:
    """Returns False if the verb has two objects or lacks a complement, as in "a man puts a cup"."""
    verb = clause.verb
    roles = [phrase.role for phrase in clause.phrases]
    if roles.count("object") > 1:
        return False
    if not roles and verb.lemma in lexicon.COMPLEMENT_REQUIRING_VERBS:
        # "The door opens" is complete, but "the man opens" is not.
        return verb.lemma in ("open", "close", "stop") and not clause.subject.is_animate
    requires_object = verb.lemma in lexicon.TRANSITIVE_VERBS and not verb.is_passive_or_copular
    if requires_object and not clause.has_object:
        # The parser reads the particles of "puts on a coat" and "takes off a hat" as prepositions.
        is_phrasal = "oblique" in roles and clause.phrases[0].prefix in ("on", "off", "up", "down")
        return is_phrasal or verb.lemma == "get"
    if verb.lemma in ("put", "place") and roles == ["object"]:
        return False
    has_noun = any(phrase.noun is not None for phrase in clause.phrases)
    return has_noun or verb.lemma not in lexicon.REPORTING_VERBS


def _is_bare_noun(noun: NounPhrase) -> bool:
    """Returns True for a common noun without a determiner: "door", but not "his door"."""
    return noun.head.pos_ == "NOUN" and not noun.find_modifier(*DETERMINER_RELATIONS)
