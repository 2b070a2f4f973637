"""The sources of a dataset's text vectors: a frozen encoder, or precomputed files."""

import functools
import logging
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from core_jax.errors import UserError
from core_jax.schema import LEARNED_WORDS_ENCODER, PRECOMPUTED_TEXT_ENCODER, Label
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.encoders import registry
from data_prep.features.readers import find_features, read_text_vectors

# Up to this fraction of a split's labels may be rejected because the encoder does not support their
# text. A higher fraction means that the encoder does not suit the data, which is an error.
MAX_UNENCODABLE_FRACTION = 0.05
# A split with at least this many labels may always have one such label.
MIN_LABELS_FOR_ONE_UNENCODABLE = 11

logger = logging.getLogger(__name__)


class LabelTextVectors(NamedTuple):
    """The embeddings of one label's text. Both are empty if models learn word embeddings."""

    sentence_vector: Float[np.ndarray, " text_width"]
    token_vectors: Float[np.ndarray, "tokens token_width"]


class TextFeatureSource(NamedTuple):
    """Provides the text vectors of a dataset's labels.

    Attributes:
        get_label_vectors: Returns the vectors of a label's text.
        is_lowercased: Whether texts were lowercased for an encoder that does not do so itself.
        get_option_vector: Returns the sentence vector of an answer option. None if options have no
            vectors, so that models learn their words.
        differs_from_legacy: Whether dataset formats 1 to 3 read the encoder's settings differently.
    """

    get_label_vectors: Callable[[Label], LabelTextVectors]
    is_lowercased: bool = False
    get_option_vector: Callable[[str], Float[np.ndarray, " text_width"]] | None = None
    differs_from_legacy: bool = False


class _EmbeddingStore:
    """Holds float16 sentence vectors in memory, and token vectors in a temporary file.

    The token vectors of a large dataset would not fit in memory.
    """

    def __init__(self) -> None:
        self._sentence_vectors: dict[str, np.ndarray] = {}
        self._token_locations: dict[str, tuple[int, int, int]] = {}  # Byte offset, tokens, width.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (The finalizer closes it.)
        weakref.finalize(self, self._file.close)

    def add_sentence_vector(self, text: str, vector: np.ndarray) -> None:
        self._sentence_vectors[text] = vector.astype(np.float16)

    def add_token_vectors(self, text: str, vectors: np.ndarray) -> None:
        """Appends `vectors` to the file. All must be added before any are read."""
        token_count, width = vectors.shape
        self._token_locations[text] = (self._file.tell(), token_count, width)
        try:
            self._file.write(vectors.astype(np.float16).tobytes())
            self._file.flush()
        except OSError as error:
            self._file.raw.close()  # Otherwise the finalizer flushes again, and prints a traceback.
            raise UserError(
                f"cannot write token vectors to {tempfile.gettempdir()} ({error.strerror}). "
                "Free some disk space, or set TMPDIR."
            ) from None

    def get_sentence_vector(self, text: str) -> np.ndarray:
        return self._sentence_vectors[text]

    def read_label_vectors(self, label: Label) -> LabelTextVectors:
        offset, token_count, width = self._token_locations[label.text]
        self._file.seek(offset)
        data = self._file.read(token_count * width * np.dtype(np.float16).itemsize)
        token_vectors = np.frombuffer(data, np.float16).reshape(token_count, width)
        return LabelTextVectors(self._sentence_vectors[label.text], token_vectors)


def encode_label_texts(
    encoder_name: str,
    splits: Sequence[AnnotationSet],
    should_encode_text: Callable[[Label], bool] = lambda label: True,
) -> TextFeatureSource:
    """Encodes the texts and answer options of all labels. Each distinct text is encoded once.

    Args:
        encoder_name: The text encoder, or "words" for empty vectors.
        splits: The labels of all splits. Labels that the encoder does not support are rejected
            in place.
        should_encode_text: Selects the labels whose text is encoded. Options are always encoded.

    Raises:
        UserError: If the encoder does not support more than 5% of a split's labels, or the token
            vectors cannot be written to a temporary file.
    """
    if encoder_name == LEARNED_WORDS_ENCODER:
        empty_vectors = LabelTextVectors(np.zeros(0, np.float16), np.zeros((0, 0), np.float16))
        return TextFeatureSource(lambda label: empty_vectors)

    def list_texts(label: Label) -> tuple[str, ...]:
        if should_encode_text(label):
            return (label.text, *label.canonical_options)
        return label.canonical_options

    encoder = registry.load_text_encoder(encoder_name)
    get_text_error = functools.cache(encoder.get_unsupported_text_error)
    for annotations in splits:
        _reject_unencodable_labels(annotations, list_texts, get_text_error)

    labels = [label for annotations in splits for label in annotations.labels]
    texts = sorted({text for label in labels for text in list_texts(label)})
    label_texts = {label.text for label in labels}  # Options need no token vectors.
    logger.info("Encoding %s texts with %s", f"{len(texts):,}", encoder_name)
    store = _EmbeddingStore()
    for text, sentence_vector, token_vectors in encoder.iterate_embeddings(texts):
        store.add_sentence_vector(text, sentence_vector)
        if text in label_texts:
            store.add_token_vectors(text, token_vectors)
    return TextFeatureSource(
        get_label_vectors=store.read_label_vectors,
        is_lowercased=encoder.lowercases_text,
        get_option_vector=store.get_sentence_vector,
        differs_from_legacy=encoder.differs_from_legacy,
    )


def load_text_features(
    root: Path,
    splits: Sequence[AnnotationSet],
    encoder_name: str = PRECOMPUTED_TEXT_ENCODER,
    rewritten_labels: Sequence[Label] = (),
) -> TextFeatureSource:
    """Returns a source that reads precomputed text vectors.

    Args:
        root: Holds a file or a key for each qid, such as `7` or, as in QVHighlights, `qid7`.
        splits: The labels of all splits. Labels without usable vectors are rejected in place.
        encoder_name: The encoder that computed the files, if the user named it. It encodes the
            texts that have no file: answer options, and the texts of `rewritten_labels`.
        rewritten_labels: The labels whose text a review has changed, so that their file is stale.

    Raises:
        UserError: If a qid has different texts in two splits, or if a text was rewritten and
            there is no encoder.
    """
    has_encoder = encoder_name not in (PRECOMPUTED_TEXT_ENCODER, LEARNED_WORDS_ENCODER)
    if rewritten_labels and not has_encoder:
        raise UserError(
            f"the review changes the text of qid {rewritten_labels[0].qid}, but {root} has the "
            "vectors of the old text. Give the --text-encoder that made --text-features, or "
            "change the text in the annotation file and make its features again."
        )
    rewritten_keys = {(label.qid, label.text) for label in rewritten_labels}

    def is_rewritten(label: Label) -> bool:
        return (label.qid, label.text) in rewritten_keys

    qids = _list_unique_qids(splits, is_rewritten)
    locations = find_features(root, [*qids, *(f"qid{qid}" for qid in qids)])

    def read_vectors(label: Label) -> LabelTextVectors:
        location = locations.get(f"qid{label.qid}") or locations.get(str(label.qid))
        if not location:
            raise UserError(f"{root} has neither {label.qid} nor qid{label.qid}")
        return LabelTextVectors(*read_text_vectors(*location))

    for annotations in splits:
        errors_by_qid = {}
        for label in annotations.labels:
            if is_rewritten(label):
                continue
            try:
                read_vectors(label)
            except UserError as error:
                errors_by_qid[label.qid] = str(error)
        annotations.reject_labels(errors_by_qid, "no usable text features")

    has_options = any(
        label.canonical_options for annotations in splits for label in annotations.labels
    )
    if not (has_encoder and (has_options or rewritten_labels)):
        return TextFeatureSource(read_vectors)
    encoder_source = encode_label_texts(encoder_name, splits, is_rewritten)

    def get_label_vectors(label: Label) -> LabelTextVectors:
        if is_rewritten(label):
            return encoder_source.get_label_vectors(label)
        return read_vectors(label)

    return encoder_source._replace(get_label_vectors=get_label_vectors)


def _reject_unencodable_labels(
    annotations: AnnotationSet,
    list_texts: Callable[[Label], Sequence[str]],
    get_text_error: Callable[[str], str | None],
) -> None:
    """Rejects the labels for which a text has an error, or raises if there are too many."""
    errors_by_qid = {}
    for label in annotations.labels:
        for text in list_texts(label):
            if error_message := get_text_error(text):
                errors_by_qid[label.qid] = error_message
    label_count = len(annotations.labels)
    max_error_count = MAX_UNENCODABLE_FRACTION * label_count
    if label_count >= MIN_LABELS_FOR_ONE_UNENCODABLE:
        max_error_count = max(max_error_count, 1)
    if len(errors_by_qid) > max_error_count:
        first_error = next(iter(errors_by_qid.values()))
        raise UserError(
            f"{annotations.path}: {len(errors_by_qid):,} of {label_count:,} texts would lose their "
            f"meaning. {first_error}: give it, or `words`, as --text-encoder."
        )
    annotations.reject_labels(errors_by_qid, "a text that the encoder cannot read")


def _list_unique_qids(
    splits: Sequence[AnnotationSet], should_skip: Callable[[Label], bool]
) -> list[str]:
    """Returns the distinct qids as text. Raises `UserError` if one has two different texts."""
    text_by_qid: dict[str, str] = {}
    for annotations in splits:
        for label in annotations.labels:
            if should_skip(label):
                continue
            if text_by_qid.setdefault(str(label.qid), label.text) != label.text:
                raise UserError(
                    f"{annotations.source_locations[label.qid]}: another split has another text as "
                    f"qid {label.qid}. --text-features needs qids that are unique over all splits."
                )
    return list(text_by_qid)
