"""Splits descriptions into sentences, and parses them with spaCy.

The parser was trained on edited prose. Captions are therefore normalized before they are parsed,
and a caption whose verb was tagged as a noun is rewritten and parsed again.
"""

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from core_jax.errors import UserError
from data_prep.questions.lexicon import ANIMAL_NOUNS, PERSON_NOUNS

if TYPE_CHECKING:
    from spacy.language import Language
    from spacy.tokens import Doc, Token

SPACY_MODEL_NAME = "en_core_web_sm"
# A longer sentence is ignored. It is a list of tags, or prose that cannot be parsed reliably.
MAX_SENTENCE_WORDS = 120
_PARSER_BATCH_SIZE = 128

# A semicolon, or a line break that is not followed by a lowercase letter.
_SENTENCE_BREAK_PATTERN = re.compile(r";|\n(?![ \t]*[a-z])")
# Text in parentheses or brackets, a URL or a hashtag.
_ASIDE_PATTERN = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|https?://\S+|#\w+")
_SUBJECT_FIRST_WORDS = ("a", "an", "another", "he", "she", "the", "they")
_ANIMATE_NOUNS = PERSON_NOUNS | ANIMAL_NOUNS
_NOUNS_REQUIRING_ARTICLE = _ANIMATE_NOUNS - {"someone", "somebody", "people"}


@functools.cache
def load_spacy_pipeline() -> Language:
    """Returns spaCy's small English pipeline.

    Raises:
        UserError: If spaCy or the pipeline is not installed. The message has the install command.
    """
    download_command = f"python -m spacy download {SPACY_MODEL_NAME}"
    try:
        import spacy

        return spacy.load(SPACY_MODEL_NAME)
    except ImportError as error:
        raise UserError(f"questions need spaCy: pip install spacy && {download_command}") from error
    except OSError as error:
        raise UserError(f"questions need spaCy's English parser: {download_command}") from error


def split_sentences(description: str) -> list[str]:
    """Returns the sentences of `description`, unchanged except that whitespace is collapsed."""
    pipeline = load_spacy_pipeline()
    from spacy.pipeline import Sentencizer

    sentencizer = Sentencizer()
    sentences = []
    for part in _SENTENCE_BREAK_PATTERN.split(description):
        doc = sentencizer(pipeline.make_doc(" ".join(part.split())))
        sentences += [span.text for span in doc.sents]
    return sentences


def parse_sentences(sentences: Sequence[str]) -> list[Doc]:
    """Returns the parse of each of `sentences`. Its text can be normalized or disambiguated."""
    pipeline = load_spacy_pipeline()
    docs = list(pipeline.pipe(map(_normalize_sentence, sentences), batch_size=_PARSER_BATCH_SIZE))
    rewritten_texts = {}
    for index, doc in enumerate(docs):
        if text := _disambiguate_verb(doc):
            rewritten_texts[index] = text
    reparsed_docs = pipeline.pipe(rewritten_texts.values(), batch_size=_PARSER_BATCH_SIZE)
    for index, doc in zip(rewritten_texts, reparsed_docs):
        docs[index] = doc
    return docs


def _normalize_sentence(sentence: str) -> str:
    """Rewrites a caption as prose: "person opens a door (slowly)" as "A person opens a door."."""
    text = _ASIDE_PATTERN.sub("", sentence).replace("’", "'")
    text = re.sub(r",(?=[^\W\d])", ", ", text)
    words = (text.lower() if text.isupper() else text).split()
    if not words or len(words) > MAX_SENTENCE_WORDS:
        return ""
    if words[0].lower() == "person" and len(words) > 1 and words[1] in _SUBJECT_FIRST_WORDS:
        del words[0]  # Charades-STA has queries such as "person they open a door".
    first_word = words[0].lower()
    if first_word in _NOUNS_REQUIRING_ARTICLE:
        article = "An" if first_word[0] in "aeiou" else "A"
        words[:1] = [article, first_word]
    text = " ".join(words)
    if text[-1].isalnum():
        text += "."
    return text[0].upper() + text[1:]


def _disambiguate_verb(doc: Doc) -> str | None:
    """Returns the text with a word inserted before a verb that was parsed as a noun, or None.

    "A person drinks water" becomes "A person then drinks water", which has only one parse, and
    "A person eating food" becomes "A person is eating food".
    """
    for token in doc[2:]:
        if _is_plural_after_singular_article(token):
            return _insert_word(doc, token.i, "then")
    subject = _find_initial_noun(doc)
    if subject is None or not _is_followed_by_misparsed_verb(subject):
        return None
    verb = subject.nbor()
    if verb.text.endswith("ing"):
        return _insert_word(doc, verb.i, "are" if subject.tag_ == "NNS" else "is")
    return _insert_word(doc, verb.i, "then")


def _is_plural_after_singular_article(token: Token) -> bool:
    """Returns True for "moves" in "A red square moves", if it was tagged as a plural noun."""
    if token.tag_ != "NNS" or token.left_edge.i != 0 or token.left_edge.lower_ not in ("a", "an"):
        return False
    previous = token.nbor(-1)
    return previous.pos_ in ("NOUN", "ADJ") and previous.lower_ not in ("few", "couple", "dozen")


def _find_initial_noun(doc: Doc) -> Token | None:
    """Returns the first noun unless a verb or pronoun precedes it: "man" in "A tall man runs"."""
    for token in doc[:-1]:
        if token.pos_ in ("NOUN", "PROPN"):
            return token
        if token.pos_ in ("VERB", "AUX", "PRON"):
            return None
    return None


def _is_followed_by_misparsed_verb(noun: Token) -> bool:
    """Returns True for "person" in "A person drinks water", if it was parsed as a modifier."""
    following = noun.nbor()
    has_verb = any(token.pos_ in ("VERB", "AUX") for token in noun.doc)
    is_animate = noun.lemma_.lower() in _ANIMATE_NOUNS
    is_likely_subject = is_animate or (not has_verb and following.text.endswith("s"))
    if not is_likely_subject:
        return False
    if following.pos_ not in ("NOUN", "VERB", "ADJ") or not following.is_lower:
        return False
    if following.pos_ == "VERB" and noun.dep_ not in ("compound", "nmod", "npadvmod"):
        return False
    # In "A baby elephant walks", "elephant" is correctly parsed as the subject.
    return not following.dep_.startswith("nsubj") or following.text.endswith(("s", "ing"))


def _insert_word(doc: Doc, index: int, word: str) -> str:
    """Returns the text of `doc` with `word` before the token at `index`."""
    return f"{doc[:index].text} {word} {doc[index:].text}"
