"""Extracts the complements of a verb: objects, predicates, particles and prepositional phrases."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from data_prep.questions import lexicon
from data_prep.questions.nouns import NounPhrase, extract_noun_phrase, join_tokens
from data_prep.questions.verbs import find_dependent

if TYPE_CHECKING:
    from spacy.tokens import Token

ComplementRole = Literal["object", "recipient", "predicate", "particle", "oblique", "time"]

_SPATIAL_WORDS = (
    lexicon.LOCATIVE_PREPOSITIONS | lexicon.SOURCE_PREPOSITIONS | lexicon.DIRECTIONAL_ADVERBS
)
_ROLE_BY_RELATION: dict[str, ComplementRole] = {
    "dobj": "object",
    "dative": "recipient",
    "attr": "predicate",
}


@dataclass(frozen=True)
class ComplementPhrase:
    """One phrase that follows the verb of a clause.

    Attributes:
        role: The phrase's function. "Hands the boy a cup at noon" has a recipient, an object and a
            time. "Sits down on a chair" has a particle and an oblique. "Is happy" has a predicate.
        prefix: The words before the noun, such as "in front of", or all words if there is no noun.
        noun: The noun phrase, if there is one.
        is_movable: Whether a question word can replace it. It is False if the phrase could be part
            of another one, as "on the table" in "sees a box on the table".
    """

    role: ComplementRole
    prefix: str = ""
    noun: NounPhrase | None = None
    is_movable: bool = True

    @property
    def text(self) -> str:
        """The phrase as it is written in a question."""
        return f"{self.prefix} {self.noun.text if self.noun else ''}".strip()


class _PhraseSpan(NamedTuple):
    """A complement and the tokens that it covers."""

    phrase: ComplementPhrase
    tokens: list[Token]


def extract_complements(verb: Token) -> list[ComplementPhrase]:
    """Returns the phrases that directly follow `verb`, then any time or location before it.

    For "In the kitchen, a man puts a cup down", they are "a cup", "down" and "in the kitchen".
    """
    phrases = _extract_contiguous_phrases(verb)
    conjunct = find_dependent(verb, "conj")
    lacks_object = not phrases and verb.lemma_ in lexicon.TRANSITIVE_VERBS
    if lacks_object and conjunct is not None and conjunct.i == verb.i + 2:
        # In "opens and closes a door", both verbs have the same object.
        return [phrase for phrase in extract_complements(conjunct) if phrase.role == "object"]
    for dependent in verb.lefts:
        if dependent.dep_ not in ("prep", "npadvmod"):
            continue
        for phrase, _ in _extract_dependent_phrases(dependent):
            if phrase.role == "time" or is_location_phrase(phrase):
                phrases.append(phrase)
                break
    return phrases


def is_location_phrase(phrase: ComplementPhrase) -> bool:
    """Returns whether `phrase` is like "in the kitchen", "to Paris" or "in front of a car"."""
    if phrase.noun is None or phrase.role != "oblique":
        return False
    prefix_words = phrase.prefix.split()
    if prefix_words[0] not in lexicon.LOCATIVE_PREPOSITIONS:
        return False
    if prefix_words[-1] in lexicon.SOURCE_PREPOSITIONS:
        return False
    is_named_location = phrase.noun.head.ent_type_ in ("GPE", "LOC", "FAC")
    is_location_noun = phrase.noun.lemma in lexicon.LOCATION_NOUNS
    return is_named_location or is_location_noun or "front" in prefix_words


def _extract_contiguous_phrases(verb: Token) -> list[ComplementPhrase]:
    """Returns the phrases after `verb`, up to the first gap that holds more than adverbs.

    After a comma or another clause, the parser's attachments are too often wrong.
    """
    spans = [span for dependent in verb.rights for span in _extract_dependent_phrases(dependent)]
    phrases = []
    end_index = verb.i + 1
    for phrase, tokens in sorted(spans, key=lambda span: span.tokens[0].i):
        if any(token.pos_ != "ADV" for token in verb.doc[end_index : tokens[0].i]):
            break
        phrases.append(phrase)
        end_index = tokens[-1].i + 1
    return phrases


def _extract_dependent_phrases(dependent: Token) -> Iterator[_PhraseSpan]:
    """Yields the phrases under one child of a verb: "a box" and "on the table" for "box"."""
    noun = extract_noun_phrase(dependent)
    if noun is not None and dependent.dep_ in _ROLE_BY_RELATION:
        phrase = ComplementPhrase(_ROLE_BY_RELATION[dependent.dep_], noun=noun)
        yield _PhraseSpan(phrase, list(noun.tokens))
        yield from _extract_trailing_locations(noun)
    elif noun is not None and dependent.dep_ == "npadvmod":
        if _is_time_expression(noun):
            yield _PhraseSpan(ComplementPhrase("time", noun=noun), list(noun.tokens))
    elif dependent.dep_ in ("prep", "agent", "dative", "prt", "advmod"):
        yield from _extract_prepositional_phrases(dependent, is_movable=True)
    elif dependent.dep_ in ("acomp", "oprd") and dependent.pos_ in ("ADJ", "VERB"):
        yield _PhraseSpan(ComplementPhrase("predicate", join_tokens([dependent])), [dependent])
        yield from _extract_attached_prepositions(dependent, is_movable=False)


def _extract_prepositional_phrases(preposition: Token, is_movable: bool) -> Iterator[_PhraseSpan]:
    """Yields a phrase such as "out of the room" or a particle such as "down", and those in it."""
    is_directional = preposition.lower_ in lexicon.DIRECTIONAL_ADVERBS
    if preposition.dep_ == "advmod" and not is_directional and preposition.lower_ != "next":
        return
    prefix_tokens = _list_prefix_tokens(preposition)
    object_head = find_dependent(prefix_tokens[-1], "pobj")
    if object_head is None:
        if is_directional and not find_dependent(preposition, "pcomp"):
            tokens = prefix_tokens[: prefix_tokens.index(preposition) + 1]
            yield _PhraseSpan(ComplementPhrase("particle", join_tokens(tokens)), tokens)
            yield from _extract_attached_prepositions(preposition, is_movable)
        return
    noun = extract_noun_phrase(object_head)
    if noun is None or object_head.i < preposition.i:
        return
    is_comparison = preposition.lower_ in ("like", "as", "than")
    if is_comparison or noun.lemma in lexicon.DURATION_NOUNS:
        return
    role: ComplementRole = "time" if _is_time_expression(noun) else "oblique"
    phrase = ComplementPhrase(role, join_tokens(prefix_tokens), noun, is_movable)
    yield _PhraseSpan(phrase, [*prefix_tokens, *noun.tokens])
    yield from _extract_trailing_locations(noun)


def _list_prefix_tokens(preposition: Token) -> list[Token]:
    """Returns the whole complex preposition: "back into", "out of" or "in front of"."""
    tokens = [
        token
        for token in preposition.lefts
        if token.lower_ in lexicon.DIRECTIONAL_ADVERBS and token.i == preposition.i - 1
    ]
    tokens.append(preposition)
    while True:
        child = find_dependent(tokens[-1], "prep", "pobj")
        if child is None or child.i != tokens[-1].i + 1:
            return tokens
        child_preposition = find_dependent(child, "prep")
        if child.dep_ == "prep" and preposition.dep_ != "prt":  # "Out of" or "next to".
            tokens.append(child)
        elif child.lower_ in ("front", "top") and child_preposition is not None:
            tokens += [child, child_preposition]
        else:
            return tokens


def _extract_attached_prepositions(head: Token, is_movable: bool) -> Iterator[_PhraseSpan]:
    """Yields the prepositional phrases after `head`: "of dogs" for "afraid" in "afraid of dogs"."""
    for child in head.rights:
        if child.dep_ == "prep":
            yield from _extract_prepositional_phrases(child, is_movable)


def _extract_trailing_locations(noun: NounPhrase) -> Iterator[_PhraseSpan]:
    """Yields the locations that the parser attached to `noun`, which can belong to the verb.

    In "puts a box on the table", "on the table" is often attached to "box".
    """
    for token in noun.tokens:
        for child in token.rights:
            is_trailing = child.i > noun.tokens[-1].i and child.dep_ in ("prep", "advmod", "prt")
            if is_trailing and child.lower_ in _SPATIAL_WORDS:
                yield from _extract_prepositional_phrases(child, is_movable=False)


def _is_time_expression(noun: NounPhrase) -> bool:
    """Returns True for a point in time such as "Monday", but not for a duration: "a minute"."""
    is_temporal = noun.head.ent_type_ in ("DATE", "TIME") or noun.lemma in lexicon.TIME_NOUNS
    return is_temporal and noun.lemma not in lexicon.DURATION_NOUNS
