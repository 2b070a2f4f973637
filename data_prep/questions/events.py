"""Extracts the events of a description in temporal order, as queries for moment pseudo-labels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from data_prep.questions.rank import is_well_formed_clause
from data_prep.questions.simplify import Clause, extract_clauses
from data_prep.questions.verbs import find_dependent

if TYPE_CHECKING:
    from spacy.tokens import Doc, Token

# The time of a subordinate clause relative to its main clause. In "sits after he eats", the
# subordinate clause "he eats" is earlier.
_EARLIER = -1
_SIMULTANEOUS = 0
_LATER = 1
TEMPORAL_ORDER_BY_CONJUNCTION = {
    **dict.fromkeys(("after", "once", "upon"), _EARLIER),
    **dict.fromkeys(("as", "because", "when", "while", "whilst"), _SIMULTANEOUS),
    **dict.fromkeys(("before", "until"), _LATER),
}
STATE_VERB_LEMMAS = ("be", "have", "wear")  # These describe a state, which has no moment.


class DescriptionEvent(NamedTuple):
    """One event of a description.

    Attributes:
        text: The event as a separate sentence, such as "a man fills the cup".
        order_index: Its index in temporal order, from 0. Simultaneous events have the same index.
    """

    text: str
    order_index: int


def extract_events(sentences: Sequence[Doc]) -> list[DescriptionEvent]:
    """Returns the distinct events in the parsed `sentences` of one description, earliest first.

    "A man sits down after he closes the door" gives the event with "closes", then that with "sits".
    """
    keyed_texts = []
    for sentence_index, clauses in enumerate(extract_clauses(sentences)):
        for clause in clauses:
            if clause.verb_token is None or clause.verb.lemma in STATE_VERB_LEMMAS:
                continue
            if is_well_formed_clause(clause):
                key = (sentence_index, *_compute_temporal_key(clause.verb_token))
                keyed_texts.append((key, _format_statement(clause)))
    keyed_texts.sort()
    distinct_keys = dict.fromkeys(key for key, _ in keyed_texts)
    order_indices = {key: index for index, key in enumerate(distinct_keys)}
    events = [DescriptionEvent(text, order_indices[key]) for key, text in keyed_texts]
    return list(dict.fromkeys(events))


def _format_statement(clause: Clause) -> str:
    """Returns `clause` as a statement, such as "a person opens a door"."""
    subject = "a person" if clause.subject.is_anonymous else clause.subject.text
    verb = clause.verb.format_declarative(clause.takes_plural_verb)
    return " ".join([subject, verb, *(phrase.text for phrase in clause.phrases)])


def _compute_temporal_key(verb: Token) -> tuple[int, ...]:
    """Returns a key that sorts the verbs of a sentence by time, and by default in written order.

    Every key ends in 0. A subordinate verb replaces that 0 in its main verb's key by -1 or 1, to
    sort directly before or after it. In "He sits after he eats", the keys are (1, 0) for "sits" and
    (1, -1, 4, 0) for "eats".
    """
    # In "after he eats and drinks", the conjunction of "eats" also applies to "drinks".
    first_conjunct = verb
    while first_conjunct.dep_ == "conj" and not find_dependent(first_conjunct, "mark"):
        first_conjunct = first_conjunct.head
    order = _get_relative_order(first_conjunct)
    ancestors = first_conjunct.ancestors
    main_verb = next((token for token in ancestors if token.pos_ in ("VERB", "AUX")), None)
    if order is None or main_verb is None:
        return verb.i, 0
    main_key = _compute_temporal_key(main_verb)
    if order == _SIMULTANEOUS:
        return main_key
    return (*main_key[:-1], order, verb.i, 0)


def _get_relative_order(verb: Token) -> int | None:
    """Returns `_EARLIER` for "eating" in "after eating", or None if no order is stated."""
    conjunction = verb.head if verb.dep_ == "pcomp" else find_dependent(verb, "mark", "advmod")
    if conjunction is not None and conjunction.lower_ in TEMPORAL_ORDER_BY_CONJUNCTION:
        return TEMPORAL_ORDER_BY_CONJUNCTION[conjunction.lower_]
    if verb.tag_ == "VBG" and verb.dep_ in ("advcl", "acl", "xcomp"):
        return _SIMULTANEOUS  # "Walks in carrying a box".
    return None
