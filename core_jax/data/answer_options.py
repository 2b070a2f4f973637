"""Encodes the answer options of multiple-choice questions for `Batch.options`."""

from typing import Any

import numpy as np

from core_jax.batch import BatchOptions
from core_jax.data.preprocessing import MAX_WORDS_PER_TEXT, Preprocessor, stack_option_embeddings
from core_jax.data.ragged import Ragged, compute_row_starts
from core_jax.data.tokenizers import encode_option
from core_jax.dataset import Split
from core_jax.errors import UserError


def encode_answer_options(split: Split, preprocessor: Preprocessor) -> BatchOptions | None:
    """Returns the options of every label of a split, or None if the labels have no options.

    Each field is a `Ragged` table, so a question with many or long options pads no other question.

    Args:
        split: The questions.
        preprocessor: Provides the vocabulary and the standardization of option embeddings.

    Raises:
        UserError: If only one of `split` and the run's training split is multiple-choice.
    """
    label_options = [label.canonical_options for label in split.labels]
    standardizer = preprocessor.option_standardizer
    if standardizer is None:
        if any(label_options):
            raise UserError("the run was trained on open questions, so it takes no options")
        return None
    if not any(label_options):
        raise UserError(
            "the run was trained on multiple-choice questions, so each needs its options"
        )

    texts = sorted({text for options in label_options for text in options})
    index_by_text = {text: index for index, text in enumerate(texts)}
    text_indices = Ragged.from_rows(
        [[index_by_text[text] for text in options] for options in label_options], np.int32
    )
    embeddings = standardizer(stack_option_embeddings(split, texts)).astype(np.float16)

    # `option_words` has one row for each option of each label. The result joins a label's rows.
    word_ids = [encode_option(text, preprocessor.token_ids)[:MAX_WORDS_PER_TEXT] for text in texts]
    option_words = Ragged.from_rows(word_ids, np.int32).select_rows(text_indices.flat_values)
    word_counts = text_indices.reduce_rows(np.add, option_words.lengths).astype(np.int32)
    word_starts = compute_row_starts(word_counts)
    option_indices = text_indices.column_indices[option_words.row_ids].astype(np.int32)
    tables: dict[str, Any] = {
        "mask": text_indices.with_flat_values(np.ones(len(text_indices.values), bool)),
        "sentence": text_indices.with_flat_values(embeddings[text_indices.values]),
        "words": Ragged(option_words.flat_values, word_starts, word_counts),
        "owner": Ragged(option_indices, word_starts, word_counts),
    }
    return BatchOptions(**tables)
