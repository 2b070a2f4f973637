"""Extracts noun phrases, without the clauses and locations that are attached to them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from data_prep.questions import lexicon

if TYPE_CHECKING:
    from spacy.tokens import Token

DETERMINER_RELATIONS = ("det", "poss", "nummod")
_NOMINAL_POS_TAGS = ("NOUN", "PROPN", "PRON", "NUM")
_HUMAN_PRONOUNS = ("he", "she", "they")
_DETERMINERS_REPLACED_BY_THE = ("a", "an", "some", "another", "this", "that", "these")
# Finite verbs, wh-words and personal pronouns. Inside a noun phrase, they indicate a wrong parse.
_CLAUSAL_TAGS = ("VBZ", "VBP", "VBD", "WP", "WDT", "WP$", "PRP")


@dataclass(frozen=True)
class NounPhrase:
    """A noun with its determiners, modifiers and conjuncts.

    Attributes:
        head: The main noun.
        tokens: All tokens of the phrase, in order.
        is_definite: Whether it refers back to an earlier mention, so that "a cup" is written as
            "the cup".
    """

    head: Token
    tokens: tuple[Token, ...]
    is_definite: bool = False

    @property
    def lemma(self) -> str:
        """The lowercase lemma of the head."""
        return self.head.lemma_.lower()

    @property
    def is_coordinated(self) -> bool:
        """Whether it joins several nouns, as in "a cup and a plate"."""
        return any(token.dep_ == "conj" and token.head == self.head for token in self.tokens)

    @property
    def is_plural(self) -> bool:
        """Whether it takes a plural verb, as "the men", "two" and "Tom and Ann" do."""
        has_plural_head = self.head.tag_ in ("NNS", "NNPS") or self.head.lower_ in ("they", "both")
        is_plural_number = self.head.like_num and self.lemma not in ("one", "1")
        return has_plural_head or is_plural_number or self.is_coordinated

    @property
    def is_human(self) -> bool:
        """Whether it answers "who", as "Maria", "a chef" and "a group of people" do."""
        if self.lemma in lexicon.PERSON_NOUNS or self.lemma in _HUMAN_PRONOUNS:
            return True
        return self._is_personal_name or self._is_group_of_people

    @property
    def is_animate(self) -> bool:
        """Whether it is a person or an animal."""
        return self.is_human or self.lemma in lexicon.ANIMAL_NOUNS

    @property
    def is_anonymous(self) -> bool:
        """Whether it is no more specific than "someone", as "she" and "a person" are."""
        if self.head.lower_ in _HUMAN_PRONOUNS:
            return True
        return self.lemma in lexicon.GENERIC_PERSON_WORDS and not self.is_plural

    @property
    def is_well_formed(self) -> bool:
        """Whether it is meaningful out of context, and shows no sign of a wrong parse.

        "Himself" and "something" are well formed. "It", a bare "three" and "no person" are not.
        """
        head = self.head
        if head.pos_ == "PRON":
            is_reflexive = head.lower_.endswith(("self", "selves"))
            return is_reflexive or head.lower_.startswith(("some", "every"))
        if head.pos_ == "NUM" and head.ent_type_ not in ("DATE", "TIME"):
            return False
        return not self._ends_inside_compound and not any(map(self._is_invalid_token, self.tokens))

    @property
    def text(self) -> str:
        """The phrase as it is written in a question, with "the" if it needs that article."""
        first_token, *other_tokens = self.tokens
        if self.is_definite and first_token.lower_ in _DETERMINERS_REPLACED_BY_THE and other_tokens:
            return f"the {join_tokens(other_tokens)}"
        if self._lacks_article:
            return f"the {join_tokens(self.tokens)}"
        return join_tokens(self.tokens)

    def find_modifier(self, *relations: str) -> Token | None:
        """Returns the first dependent before the head whose relation is in `relations`, or None."""
        return next((token for token in self.head.lefts if token.dep_ in relations), None)

    @property
    def _is_personal_name(self) -> bool:
        """Whether it is a name such as "Maria", and not one such as "the Alps"."""
        head = self.head
        if head.pos_ != "PROPN" or not head.is_title or self.find_modifier("det"):
            return False
        # The small model often labels a first name as a location or an organization, so the
        # entity type of a subject is ignored.
        return head.ent_type_ in ("PERSON", "") or head.dep_.startswith("nsubj")

    @property
    def _is_group_of_people(self) -> bool:
        """Whether it is like "a crowd" or "a group of men", and not like "a group of trees"."""
        member_lemmas = {token.lemma_ for token in self.tokens if token.dep_ == "pobj"}
        return self.lemma in lexicon.COLLECTIVE_NOUNS and member_lemmas <= lexicon.PERSON_NOUNS

    @property
    def _ends_inside_compound(self) -> bool:
        """Whether a hyphen or slash directly follows it, as with "a cup" in "a cup/glass"."""
        last_token = self.tokens[-1]
        following_text = last_token.doc[last_token.i + 1 : last_token.i + 2].text
        return not last_token.whitespace_ and following_text in ("-", "/")

    @property
    def _lacks_article(self) -> bool:
        """Whether it is a singular count noun without an article, as "door" in "opens door"."""
        if self.head.tag_ != "NN" or self.head.pos_ != "NOUN":
            return False
        if self.lemma in lexicon.ZERO_ARTICLE_NOUNS or self.lemma in lexicon.TIME_NOUNS:
            return False
        is_gerund = self.lemma.endswith("ing") and self.lemma not in ("building", "ceiling", "ring")
        if is_gerund or self.tokens[0].tag_ in ("DT", "PRP$"):
            return False
        return not self.find_modifier(*DETERMINER_RELATIONS)

    def _is_invalid_token(self, token: Token) -> bool:
        """Returns whether `token` negates the phrase, or cannot belong to one noun phrase."""
        if token.lower_ in lexicon.NEGATION_AND_HEDGE_WORDS:
            return True
        if token.tag_ in _CLAUSAL_TAGS or token.is_quote:
            return True
        # A determiner after a noun starts a second phrase, as in "the box a towel".
        return token.tag_ == "DT" and token != self.tokens[0] and token.nbor(-1).pos_ == "NOUN"


def extract_noun_phrase(head: Token) -> NounPhrase | None:
    """Returns the phrase of `head`, or None if `head` is not a noun, pronoun or number.

    For "cup" in "a cup of tea on the table", the phrase is "a cup of tea".
    """
    if head.pos_ not in _NOMINAL_POS_TAGS:
        return None
    return NounPhrase(head, tuple(_list_phrase_tokens(head)))


def join_tokens(tokens: Iterable[Token]) -> str:
    """Returns the text of `tokens` for the middle of a sentence: lowercase, except for names."""
    text = ""
    previous_index = -1
    for token in tokens:
        is_adjacent = bool(text) and token.i == previous_index + 1
        if not is_adjacent or token.nbor(-1).whitespace_:
            text += " "
        has_inner_capital = token.text[1:] != token.lower_[1:]  # Such as "TV".
        text += token.text if token.pos_ == "PROPN" or has_inner_capital else token.lower_
        previous_index = token.i
    return text.strip()


def _list_phrase_tokens(head: Token) -> list[Token]:
    """Returns the tokens of the phrase of `head`, in sentence order."""
    return sorted(_collect_phrase_tokens(head), key=lambda token: token.i)


def _collect_phrase_tokens(head: Token) -> Iterator[Token]:
    """Yields `head` with its modifiers, complements with "of" or "about", and conjuncts."""
    yield head
    for child in head.lefts:
        if child.dep_ not in ("punct", "advmod", "cc", "mark", "prep") or child.tag_ == "HYPH":
            yield from child.subtree
    for child in head.rights:
        if child.dep_ == "prep" and child.lower_ in ("of", "about"):
            for grandchild in child.rights:
                if grandchild.dep_ == "pobj":
                    yield child
                    yield from _collect_phrase_tokens(grandchild)
        elif child.dep_ == "nummod":
            yield child
    yield from _list_conjunct_tokens(head)


def _list_conjunct_tokens(head: Token) -> list[Token]:
    """Returns "and a plate" for "cup" in "a cup and a plate", or [] if there is no conjunct."""
    conjunct = next((token for token in head.rights if token.dep_ == "conj"), None)
    if conjunct is None or conjunct.pos_ not in _NOMINAL_POS_TAGS:
        return []
    if _is_misparsed_verb(conjunct, head):
        return []
    tokens = _list_phrase_tokens(conjunct)
    separator = tokens[0].nbor(-1)
    is_list_comma = separator.text == "," and any(token.dep_ == "cc" for token in tokens)
    return [separator, *tokens] if separator.lower_ in ("and", "or") or is_list_comma else []


def _is_misparsed_verb(conjunct: Token, head: Token) -> bool:
    """Returns True for "drinks" in "takes a cup and drinks", if it was tagged as a noun."""
    if any(token.dep_ in DETERMINER_RELATIONS for token in conjunct.lefts):
        return False
    has_verb_ending = conjunct.left_edge.lower_.endswith(("s", "ing")) and conjunct.pos_ != "PROPN"
    if has_verb_ending and conjunct.tag_ != head.tag_:
        return True
    return any(token.dep_ in ("prep", "prt", "dobj") for token in conjunct.rights)
