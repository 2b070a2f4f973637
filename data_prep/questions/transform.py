"""Generates every question that a simple clause answers: Heilman and Smith's second step.

A question word replaces one phrase, which becomes the answer. Unless that phrase is the subject,
the auxiliary moves before the subject. Inversion alone gives a question whose answer is "yes".
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from data_prep.questions import lexicon
from data_prep.questions.nouns import NounPhrase, join_tokens
from data_prep.questions.phrases import ComplementPhrase, is_location_phrase
from data_prep.questions.simplify import Clause

YES_NO_QUESTION_TYPE = "yes/no"
# After these verbs, any noun can be a location, as in "sits on a box".
_LOCATIVE_VERBS = lexicon.PLACEMENT_VERBS | {"sit", "stand", "lie", "throw", "toss"}


@dataclass(frozen=True)
class CandidateQuestion:
    """A question that has not been ranked yet.

    Attributes:
        text: The question.
        answer: Its answer.
        question_type: "yes/no", "who", "what", "where", "when", "whose" or "how many".
        answer_noun: For "who", "what" and "where", the noun phrase in the answer.
    """

    text: str
    answer: str
    question_type: str
    answer_noun: NounPhrase | None = None


def generate_clause_questions(clause: Clause) -> Iterator[CandidateQuestion]:
    """Yields the yes question of `clause`, then questions about its subject and its complements.

    "A man opens a door" gives "Does a man open a door?", "Who opens a door?" and "What does the man
    open?".
    """
    subject_text = "someone" if clause.subject.is_anonymous else clause.subject.text
    text = _format_inverted_question("", subject_text, clause, clause.phrases)
    yield CandidateQuestion(text, "yes", YES_NO_QUESTION_TYPE)
    yield from _generate_subject_questions(clause)
    for index, phrase in enumerate(clause.phrases):
        if phrase.noun is None:
            continue
        match phrase.role:
            case "time":
                yield from _generate_time_questions(clause, index)
            case "object":
                yield from _generate_object_questions(clause, index, phrase.noun)
            case "oblique":
                yield from _generate_oblique_questions(clause, index, phrase.noun)


def _generate_subject_questions(clause: Clause) -> Iterator[CandidateQuestion]:
    """Yields "Who is playing?" and "How many men are playing?" for "two men are playing"."""
    subject = clause.subject
    complements = [phrase.text for phrase in clause.phrases]
    question_word = _select_question_word(subject)
    singular_verb = clause.verb.format_declarative(is_plural=False)
    text = _format_question(question_word, singular_verb, *complements)
    yield CandidateQuestion(text, subject.text, question_word, subject)
    for question_type, wh_phrase, answer in _extract_modifier_answers(subject):
        verb = clause.verb.format_declarative(subject.is_plural)
        text = _format_question(wh_phrase, verb, *complements)
        yield CandidateQuestion(text, answer, question_type)


def _generate_time_questions(clause: Clause, index: int) -> Iterator[CandidateQuestion]:
    """Yields "When did Maria leave?" for "Maria left on Monday"."""
    phrase = clause.phrases[index]
    if phrase.prefix in ("", "at", "in", "on", "during"):
        other_phrases = clause.phrases[:index] + clause.phrases[index + 1 :]
        text = _format_wh_question("when", clause, other_phrases)
        yield CandidateQuestion(text, phrase.text, "when")


def _generate_object_questions(
    clause: Clause, index: int, noun: NounPhrase
) -> Iterator[CandidateQuestion]:
    """Yields "What did Tom wash?" and "Whose cup did Tom wash?" for "Tom washed Anna's cup"."""
    if noun.lemma in lexicon.LIGHT_VERB_OBJECTS:
        return
    other_phrases = clause.phrases[:index]
    later_phrases = clause.phrases[index + 1 :]
    # A later phrase that can be part of the object is omitted with it: "sees a man in a hat".
    are_independent = all(phrase.is_movable for phrase in later_phrases)
    if are_independent or clause.verb.lemma in lexicon.TRANSITIVE_VERBS:
        other_phrases += later_phrases
    question_word = _select_question_word(noun)
    text = _format_wh_question(question_word, clause, other_phrases)
    yield CandidateQuestion(text, noun.text, question_word, noun)
    for question_type, wh_phrase, answer in _extract_modifier_answers(noun):
        text = _format_wh_question(wh_phrase, clause, other_phrases)
        yield CandidateQuestion(text, answer, question_type)


def _generate_oblique_questions(
    clause: Clause, index: int, noun: NounPhrase
) -> Iterator[CandidateQuestion]:
    """Yields a question such as "Where does the man sit?" or "What does the man drink from?"."""
    phrase = clause.phrases[index]
    earlier_phrases = clause.phrases[:index]
    is_first_oblique = all(earlier.role != "oblique" for earlier in earlier_phrases)
    # In "puts a box on the table", the location belongs to the verb wherever it is attached.
    is_destination = is_first_oblique and clause.verb.lemma in lexicon.PLACEMENT_VERBS
    if not phrase.is_movable and not is_destination:
        return
    if _answers_where(clause, phrase):
        if not any(_answers_where(clause, earlier) for earlier in earlier_phrases):
            text = _format_wh_question("where", clause, earlier_phrases)
            yield CandidateQuestion(text, phrase.text, "where", noun)
    elif is_first_oblique and _can_strand_preposition(clause, phrase):
        question_word = _select_question_word(noun)
        preposition = ComplementPhrase("particle", phrase.prefix)
        text = _format_wh_question(question_word, clause, (*earlier_phrases, preposition))
        yield CandidateQuestion(text, noun.text, question_word, noun)


def _extract_modifier_answers(noun: NounPhrase) -> Iterator[tuple[str, str, str]]:
    """Yields the question type, wh-phrase and answer for the possessor and the count of `noun`.

    "Anna's plates" gives ("whose", "whose plates", "Anna"), and "two men" gives ("how many",
    "how many men", "two").
    """
    if noun.is_coordinated:
        return
    possessor = noun.find_modifier("poss")
    if (
        possessor is not None
        and possessor.pos_ in ("NOUN", "PROPN")
        and possessor.lemma_ not in lexicon.GENERIC_PERSON_WORDS
    ):
        head_text = join_tokens(token for token in noun.tokens if token.i > possessor.right_edge.i)
        answer = join_tokens(token for token in possessor.subtree if token.tag_ != "POS")
        yield "whose", f"whose {head_text}", answer
    number = noun.find_modifier("nummod")
    if (
        number is not None
        and number.like_num
        and noun.is_plural
        and not noun.find_modifier("det", "poss")
    ):
        head_text = join_tokens(token for token in noun.tokens if token.i > number.right_edge.i)
        yield "how many", f"how many {head_text}", join_tokens(number.subtree)


def _answers_where(clause: Clause, phrase: ComplementPhrase) -> bool:
    """Returns True for "sits on a box" and "eats in the kitchen", but not "looks at the wall"."""
    if phrase.role != "oblique":
        return False
    verb = clause.verb.lemma
    if verb in lexicon.PREPOSITIONAL_VERBS and phrase.prefix in ("at", "to", "into", "through"):
        return False
    preposition = phrase.prefix.split()[0]
    if preposition in ("up", "down"):
        return False
    is_phrasal_verb = verb in lexicon.PLACEMENT_VERBS and not clause.has_object  # "Puts on a coat".
    if verb in _LOCATIVE_VERBS and not is_phrasal_verb:
        return preposition in lexicon.LOCATIVE_PREPOSITIONS
    return is_location_phrase(phrase)


def _can_strand_preposition(clause: Clause, phrase: ComplementPhrase) -> bool:
    """Returns whether the preposition can end a question, as in "What does she drink from?"."""
    verb = clause.verb
    if phrase.prefix == "by":  # "What was John bitten by?", but not "What does he walk by?".
        return verb.is_passive_or_copular
    if phrase.prefix in ("in", "for") and verb.lemma not in ("look", "search", "reach"):
        return False
    is_posture_or_motion = verb.lemma in lexicon.POSTURE_AND_MOTION_VERBS and not clause.has_object
    if phrase.prefix == "with" and is_posture_or_motion:  # Not "What does he stand with?".
        return False
    return phrase.prefix.split()[0] in lexicon.STRANDABLE_PREPOSITIONS


def _select_question_word(noun: NounPhrase) -> str:
    """Returns "who" for "a chef", and "what" for "a dog"."""
    return "who" if noun.is_human else "what"


def _format_wh_question(wh_phrase: str, clause: Clause, phrases: Sequence[ComplementPhrase]) -> str:
    """Returns an inverted question with a definite subject, such as "What does the man open?"."""
    subject = replace(clause.subject, is_definite=True)
    subject_text = "the person" if subject.is_anonymous else subject.text
    return _format_inverted_question(wh_phrase, subject_text, clause, phrases)


def _format_inverted_question(
    wh_phrase: str, subject_text: str, clause: Clause, phrases: Sequence[ComplementPhrase]
) -> str:
    """Returns a question with the auxiliary before the subject: "Does a man open a door?"."""
    auxiliary = clause.verb.inflect_auxiliary(clause.takes_plural_verb)
    complements = [phrase.text for phrase in phrases]
    return _format_question(
        wh_phrase, auxiliary, subject_text, clause.verb.nonfinite_text, *complements
    )


def _format_question(*parts: str) -> str:
    """Joins the nonempty `parts`, with an initial capital and a question mark."""
    text = " ".join(part for part in parts if part)
    return f"{text[0].upper()}{text[1:]}?"
