"""Decides whether a sentence asserts the event of a verb, or only denies, plans or supposes it.

A question is generated only from an asserted event, since its answer must be true of the video.
"""

from typing import TYPE_CHECKING

from data_prep.questions import lexicon
from data_prep.questions.verbs import find_dependent

if TYPE_CHECKING:
    from spacy.tokens import Token


def is_asserted(verb: Token) -> bool:
    """Returns whether the sentence states that the event of `verb` happens.

    "Run" is asserted in "He runs" and "He starts to run". It is not asserted in "He does not run",
    "He wants to run" or "If he runs, he falls".
    """
    if _is_negated_or_hedged(verb) or _is_disjunct(verb) or _has_nonfactual_conjunction(verb):
        return False
    head = verb.head
    is_infinitive = any(token.tag_ == "TO" for token in verb.lefts)
    match verb.dep_:
        case "ROOT":
            return not is_infinitive
        case "conj" | "dep":
            if head.pos_ not in ("VERB", "AUX"):
                return verb.tag_ in ("VBZ", "VBD", "VBG") and not _is_in_nonfactual_clause(verb)
            if verb.tag_ in ("VBZ", "VBD"):
                return not _is_in_nonfactual_clause(verb)
            # In "does not sit and read", the uninflected "read" is negated with its head.
            return not is_infinitive and is_asserted(head)
        case "xcomp" if verb.left_edge.lower_ != "how":  # "Starts to run" or "sits reading".
            is_simultaneous = verb.tag_ == "VBG" and head.lemma_ in ("sit", "stand", "walk", "lie")
            is_entailed = head.lemma_ in lexicon.ASPECTUAL_VERBS or is_simultaneous
            return is_entailed and is_asserted(head)
        case "pcomp":  # "After closing the door", but not "without closing the door".
            is_entailed = head.lower_ in lexicon.FACTUAL_CONJUNCTIONS
            return is_entailed and not _is_in_nonfactual_clause(verb)
        case "advcl" | "acl" | "relcl":  # "While he eats", "a man eating" or "a man who eats".
            return not is_infinitive and verb.tag_ != "VB" and not _is_in_nonfactual_clause(verb)
        case "ccomp":
            # In "He sits, he eats", the parser makes the first clause a complement of the second.
            is_comma_splice = verb.i < head.i and head.lemma_ not in lexicon.REPORTING_VERBS
            is_entailed = is_comma_splice or head.lemma_ in ("see", "show")
            return is_entailed and not _is_in_nonfactual_clause(verb)
    return False


def _is_negated_or_hedged(verb: Token) -> bool:
    """Returns True for "eat" in "does not eat", "almost eats", "might eat" and "eats if he can"."""
    for child in verb.children:
        if child.dep_ == "neg" or child.lower_ in lexicon.NEGATION_AND_HEDGE_WORDS:
            return True
        if child.tag_ == "MD" and verb.lower_ != "seen":  # "Can be seen" states a fact.
            return True
        if child.dep_ == "advcl" and _is_condition(child):
            return True
    return False


def _is_condition(verb: Token) -> bool:
    """Returns True for "rains" in "if it rains" and "unless it rains"."""
    conjunction = find_dependent(verb, "mark")
    return conjunction is not None and conjunction.lower_ in ("if", "unless")


def _is_disjunct(verb: Token) -> bool:
    """Returns True for both verbs in "sits or stands"."""
    conjuncts = [verb, verb.head] if verb.dep_ == "conj" else [verb]
    return any(token.lower_ in ("or", "nor") for conjunct in conjuncts for token in conjunct.rights)


def _has_nonfactual_conjunction(verb: Token) -> bool:
    """Returns True for "eats" in "whether he eats", but not in "while he eats"."""
    conjunction = find_dependent(verb, "mark")
    return conjunction is not None and conjunction.lower_ not in lexicon.FACTUAL_CONJUNCTIONS


def _is_in_nonfactual_clause(verb: Token) -> bool:
    """Returns True for "eats" in "if he sits and eats" and "she says he sits and eats"."""
    for ancestor in verb.ancestors:
        is_reported = ancestor.dep_ == "ccomp" and ancestor.head.lemma_ in lexicon.REPORTING_VERBS
        if is_reported or _has_nonfactual_conjunction(ancestor):
            return True
    return False
