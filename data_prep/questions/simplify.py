"""Splits a description into the simple clauses that it asserts: Heilman and Smith's first step.

Each conjoined verb, relative clause, participle and appositive becomes a separate clause. Implicit
subjects are filled in, and pronouns are replaced by their antecedents.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from data_prep.questions import lexicon
from data_prep.questions.factuality import is_asserted
from data_prep.questions.nouns import NounPhrase, extract_noun_phrase
from data_prep.questions.phrases import ComplementPhrase, extract_complements
from data_prep.questions.verbs import VerbGroup, extract_verb_group, find_dependent

if TYPE_CHECKING:
    from spacy.tokens import Doc, Token

_SUBJECT_RELATIONS = ("nsubj", "nsubjpass")
_RELATIVE_PRONOUNS = ("who", "which", "that")
_MAX_ANTECEDENTS = 4  # A subject pronoun can refer to one of this many preceding subjects.


@dataclass(frozen=True)
class Clause:
    """A simple statement, such as "a man opens a door".

    Attributes:
        subject: The subject, with any pronoun resolved if possible.
        verb: The verb with its auxiliaries.
        phrases: The complements that follow the verb.
        verb_token: The verb in the parse, or None for the implicit "is" of an appositive.
    """

    subject: NounPhrase
    verb: VerbGroup
    phrases: tuple[ComplementPhrase, ...]
    verb_token: Token | None = field(default=None, compare=False)

    @property
    def has_object(self) -> bool:
        """Whether the verb has a direct object."""
        return any(phrase.role == "object" for phrase in self.phrases)

    @property
    def takes_plural_verb(self) -> bool:
        """Whether the subject is plural. An anonymous "they" is written as one person."""
        return self.subject.is_plural and not self.subject.is_anonymous


def extract_clauses(sentences: Sequence[Doc]) -> list[list[Clause]]:
    """Returns the asserted clauses of each sentence.

    "A man takes a cup and fills it" gives "a man takes a cup" and "a man fills the cup".

    Args:
        sentences: The parsed sentences of one description, in order. A pronoun can refer to an
            earlier sentence.
    """
    clauses_by_sentence = []
    recent_subjects: list[NounPhrase] = []
    previous_clause: Clause | None = None
    for doc in sentences:
        clauses = []
        for verb in _list_main_verbs(doc):
            subject = _resolve_subject(verb, recent_subjects)
            if subject is None:
                previous_clause = None
                continue
            recent_subjects = [*recent_subjects, subject][-_MAX_ANTECEDENTS:]
            phrases = tuple(_resolve_object_pronouns(extract_complements(verb), previous_clause))
            clause = Clause(subject, extract_verb_group(verb), phrases, verb)
            if is_asserted(verb) and not _is_aspectual_head(verb):
                clauses.append(clause)
            if phrases or previous_clause is None:
                previous_clause = clause
        clauses.extend(_extract_appositive_clauses(doc))
        clauses_by_sentence.append(clauses)
    return clauses_by_sentence


def _list_main_verbs(doc: Doc) -> list[Token]:
    """Returns the verbs that are not auxiliaries, or none if `doc` is a question."""
    if doc.text.endswith("?"):
        return []
    return [
        token for token in doc if token.pos_ in ("VERB", "AUX") and not token.dep_.startswith("aux")
    ]


def _is_aspectual_head(verb: Token) -> bool:
    """Returns True for "starts" in "starts to run", where the clause of "run" states the event."""
    has_clausal_complement = find_dependent(verb, "xcomp", "ccomp") is not None
    return verb.lemma_ in lexicon.ASPECTUAL_VERBS and has_clausal_complement


def _find_subject_head(verb: Token) -> Token | None:
    """Returns the explicit or implicit subject: "man" for both verbs of "A man sits and eats"."""
    explicit_subject = find_dependent(verb, *_SUBJECT_RELATIONS)
    if verb.dep_ == "relcl":
        if explicit_subject is not None and explicit_subject.lower_ in _RELATIVE_PRONOUNS:
            return verb.head
        # "The room where she sits" has a complete clause. "The cup that she holds" lacks an object.
        return explicit_subject if verb.left_edge.lower_ in ("where", "when") else None
    if explicit_subject is not None:
        # In "places blanket in lap, picks up food", "places" is parsed as the subject of "picks".
        has_agreement_error = explicit_subject.tag_ == "NNS" and verb.tag_ == "VBZ"
        return None if has_agreement_error and verb.dep_ != "ROOT" else explicit_subject
    if verb.dep_ == "acl":
        if _can_be_participle_subject(verb.head):
            return verb.head
        if not _is_transitive_action_participle(verb):
            return None
    return _find_inherited_subject(verb)


def _can_be_participle_subject(head: Token) -> bool:
    """Returns True for "man" in "sees a man eating", but not "room" in "enters a room eating"."""
    noun = extract_noun_phrase(head)
    if noun is None:
        return False
    is_depicted = head.dep_ == "dobj" and head.head.lemma_ in ("see", "show")
    return noun.is_animate or is_depicted or head.dep_ in (*_SUBJECT_RELATIONS, "ROOT", "attr")


def _is_transitive_action_participle(verb: Token) -> bool:
    """Returns True for "carrying a box", but not for "containing a box" or "painted red"."""
    if verb.tag_ != "VBG" or verb.lemma_ in lexicon.STATIVE_VERBS:
        return False
    return find_dependent(verb, "dobj") is not None


def _find_inherited_subject(verb: Token) -> Token | None:
    """Returns the subject from the governing clause: "man" for "run" in "A man starts to run"."""
    for ancestor in verb.ancestors:
        if _is_misattached_conjunct(verb, ancestor):
            continue
        if ancestor.pos_ in ("VERB", "AUX"):
            if find_dependent(ancestor, "expl"):  # "There is a man eating".
                return find_dependent(ancestor, "attr")
            if verb.dep_ == "xcomp" and ancestor.lemma_ in ("see", "show", "keep"):
                return find_dependent(ancestor, "dobj") or _find_subject_head(ancestor)
            return _find_subject_head(ancestor)
        if ancestor.dep_ == "ROOT" and ancestor.i < verb.i:  # The caption has no main verb.
            return ancestor
    return None


def _is_misattached_conjunct(verb: Token, ancestor: Token) -> bool:
    """Returns whether `verb` was wrongly conjoined to a clause that modifies an inanimate noun.

    In "takes a glass that was there and sweeps", "sweeps" is conjoined to "takes", not to "was".
    """
    if verb.dep_ != "conj" or ancestor.dep_ not in ("relcl", "acl"):
        return False
    if ancestor.dep_ == "acl" and verb.tag_ == ancestor.tag_:  # Two parallel participles.
        return False
    modified_noun = extract_noun_phrase(ancestor.head)
    return modified_noun is None or not modified_noun.is_animate


def _resolve_subject(verb: Token, recent_subjects: list[NounPhrase]) -> NounPhrase | None:
    """Returns the subject of `verb`: "the cat" for "licks" in "A cat sleeps. It licks its paw"."""
    head = _find_subject_head(verb)
    if head is None:
        # A sentence such as "Then sits down" continues with the previous subject.
        is_continuation = verb.dep_ == "ROOT" and verb.doc[0].lower_ in ("then", "and")
        return recent_subjects[-1] if is_continuation and recent_subjects else None
    noun = extract_noun_phrase(head)
    if noun is None or head.lower_ not in ("he", "she", "they", "it"):
        return noun
    for candidate in reversed(recent_subjects):
        if _agrees_with_pronoun(candidate, head.lower_):
            return replace(candidate, is_definite=True)
    return noun


def _agrees_with_pronoun(noun: NounPhrase, pronoun: str) -> bool:
    """Returns whether `pronoun` can refer to `noun`: "she" to "a chef", but not to "a boy"."""
    is_collective = noun.lemma in lexicon.COLLECTIVE_NOUNS
    if pronoun == "they":
        return noun.is_plural or noun.is_anonymous or is_collective
    if pronoun == "it":
        return not noun.is_plural and not noun.is_human
    opposite_gender_nouns = lexicon.FEMALE_NOUNS if pronoun == "he" else lexicon.MALE_NOUNS
    is_one_person = noun.is_human and not noun.is_plural and not is_collective
    return is_one_person and noun.lemma not in opposite_gender_nouns


def _resolve_object_pronouns(
    phrases: list[ComplementPhrase], previous_clause: Clause | None
) -> Iterator[ComplementPhrase]:
    """Yields `phrases`, with "it" or "them" replaced by the first noun after the previous verb.

    "Takes a cup and fills it" gives "the cup". An object "it" without an antecedent becomes
    "something". The phrases end before a prepositional one whose noun is not well formed.
    """
    previous_phrases = previous_clause.phrases if previous_clause else ()
    antecedent = next((phrase.noun for phrase in previous_phrases if phrase.noun), None)
    for phrase in phrases:
        head_word = phrase.noun.head.lower_ if phrase.noun else ""
        # In "shuts it behind them", "them" refers to the subject.
        is_reflexive = head_word == "them" and phrase.role == "oblique"
        if head_word in ("it", "them") and not is_reflexive:
            if antecedent is not None and antecedent.is_plural == (head_word == "them"):
                phrase = replace(phrase, noun=replace(antecedent, is_definite=True))
                antecedent = None
            elif head_word == "it" and phrase.role == "object":
                phrase = ComplementPhrase("object", "something")
        if phrase.role == "oblique":
            if phrase.noun is not None and not phrase.noun.is_well_formed:
                return
            antecedent = None  # In "with food on it", "it" refers to a noun in this clause.
        yield phrase


def _extract_appositive_clauses(doc: Doc) -> Iterator[Clause]:
    """Yields "Maria is a nurse" for "Maria, a nurse, waves" and for "A nurse, Maria, waves"."""
    for token in doc:
        if token.dep_ != "appos":
            continue
        follows_comma = token.left_edge.i > 0 and token.left_edge.nbor(-1).text == ","
        has_one_name = (token.pos_ == "PROPN") != (token.head.pos_ == "PROPN")
        if not follows_comma or not has_one_name:
            continue
        is_name = token.pos_ == "PROPN"
        name = extract_noun_phrase(token if is_name else token.head)
        predicate = extract_noun_phrase(token.head if is_name else token)
        if name is None or predicate is None:
            continue
        if predicate.head.pos_ == "NOUN" and predicate.find_modifier("det", "poss"):
            phrase = ComplementPhrase("predicate", noun=predicate)
            yield Clause(name, VerbGroup("be", "be"), (phrase,))
