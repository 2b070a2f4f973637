"""Analyzes and inflects verb groups: tense, auxiliaries, agreement and do-support."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spacy.tokens import Token

# The singular and plural forms of each auxiliary.
_PRESENT_AUXILIARIES = {"be": ("is", "are"), "have": ("has", "have"), "do": ("does", "do")}
_PAST_AUXILIARIES = {"be": ("was", "were"), "have": ("had", "had"), "do": ("did", "did")}


@dataclass(frozen=True)
class VerbGroup:
    """A main verb with its auxiliaries, split for subject-auxiliary inversion.

    "Has been running" has the auxiliary "have" and the nonfinite text "been running". "Ran" takes
    do-support, so it has the auxiliary "do", the nonfinite text "run" and the surface form "ran".

    Attributes:
        lemma: The lemma of the main verb.
        auxiliary: The lemma of the word that precedes the subject in a question.
        nonfinite_text: The words that follow the subject in a question.
        is_past: Whether the tense is past.
        surface_form: With do-support in the past tense, the verb as it appears in a statement.
    """

    lemma: str
    auxiliary: str
    nonfinite_text: str = ""
    is_past: bool = False
    surface_form: str = ""

    @property
    def is_passive_or_copular(self) -> bool:
        """Whether it uses "be" and is not progressive: "is bitten" or "is", but not "is biting"."""
        return self.auxiliary == "be" and not self.nonfinite_text.endswith("ing")

    def inflect_auxiliary(self, is_plural: bool) -> str:
        """Returns the auxiliary for a subject, such as "does", or "do" if `is_plural`."""
        forms = _PAST_AUXILIARIES if self.is_past else _PRESENT_AUXILIARIES
        singular, plural = forms[self.auxiliary]
        return plural if is_plural else singular

    def format_declarative(self, is_plural: bool) -> str:
        """Returns the group as it follows a subject, such as "runs", or "run" if `is_plural`."""
        if self.auxiliary != "do":
            return f"{self.inflect_auxiliary(is_plural)} {self.nonfinite_text}".strip()
        if self.is_past:
            return self.surface_form
        verb, *other_words = self.nonfinite_text.split()
        return " ".join([verb if is_plural else _inflect_third_person(verb), *other_words])


def extract_verb_group(verb: Token) -> VerbGroup:
    """Returns the group of the main verb `verb`.

    A bare participle gets the auxiliary "be": "a man carrying a box" gives "is carrying".
    """
    lemma = verb.lemma_.lower()
    if verb.tag_ == "VBZ" and lemma == verb.lower_:  # The lemmatizer misses some, such as "leafs".
        lemma = lemma.removesuffix("s")
    auxiliaries = [
        token
        for token in verb.lefts
        if token.dep_.startswith("aux") and token.lemma_ in _PRESENT_AUXILIARIES
    ]
    passive_auxiliary = find_dependent(verb, "auxpass")
    if passive_auxiliary is None or passive_auxiliary.lemma_ != "get":
        return _build_verb_group(verb, lemma, verb, auxiliaries)
    # In "gets dressed", "get" is inflected like a main verb: "Does he get dressed?".
    group = _build_verb_group(verb, "get", passive_auxiliary, auxiliaries)
    return replace(
        group,
        lemma=lemma,
        nonfinite_text=f"{group.nonfinite_text} {verb.lower_}",
        surface_form=f"{group.surface_form} {verb.lower_}",
    )


def find_dependent(head: Token, *relations: str) -> Token | None:
    """Returns the first child of `head` whose dependency relation is in `relations`, or None."""
    return next((child for child in head.children if child.dep_ in relations), None)


def _build_verb_group(
    verb: Token, lemma: str, inflected_token: Token, auxiliaries: list[Token]
) -> VerbGroup:
    """Returns the group of `inflected_token`, which is `verb` or the "gets" of "gets dressed"."""
    form = inflected_token.lower_
    if auxiliaries:
        finite_auxiliary, *other_auxiliaries = auxiliaries
        nonfinite_text = " ".join([*(token.lower_ for token in other_auxiliaries), form])
        is_past = finite_auxiliary.tag_ == "VBD"
        return VerbGroup(lemma, finite_auxiliary.lemma_, nonfinite_text, is_past, f"did {form}")
    if lemma == "be":
        return VerbGroup(lemma, "be", is_past=verb.tag_ == "VBD")

    is_past_participle = inflected_token.tag_ == "VBN"
    is_reduced_passive = is_past_participle and verb.dep_ in ("acl", "advcl", "pcomp")
    if form != lemma and (form.endswith("ing") or is_reduced_passive):
        return VerbGroup(lemma, "be", form, _has_past_context(verb))
    if is_past_participle and verb.dep_ == "conj" and verb.head.tag_ == "VBN":
        # In "is washed and dried", the second participle uses the auxiliary of the first.
        head_group = extract_verb_group(verb.head)
        if head_group.auxiliary != "do" and not find_dependent(verb, "nsubj", "dobj"):
            return replace(head_group, lemma=lemma, nonfinite_text=form)

    is_past = inflected_token.tag_ in ("VBD", "VBN")
    # "Put" and "set" are often tagged as past in a description that is in the present tense.
    if is_past and form == lemma and verb.dep_ != "ROOT":
        is_past = _has_past_context(verb)
    return VerbGroup(lemma, "do", lemma, is_past, form)


def _has_past_context(verb: Token) -> bool:
    """Returns whether the nearest tensed ancestor is past, as for "smiling" in "left smiling"."""
    for ancestor in verb.ancestors:
        finite_verb = find_dependent(ancestor, "aux", "auxpass") or ancestor
        if finite_verb.tag_ in ("VBZ", "VBP", "VBD") and finite_verb.lower_ not in ("put", "set"):
            return bool(finite_verb.tag_ == "VBD")
    return False


def _inflect_third_person(lemma: str) -> str:
    """Returns the third person singular of `lemma`: "runs", "washes", "carries"."""
    if lemma == "have":
        return "has"
    if lemma.endswith(("s", "sh", "ch", "x", "z", "o")):
        return lemma + "es"
    return re.sub(r"(?<=[^aeiou])y$", "ie", lemma) + "s"
