"""Tests that different answer options get different bags of words."""

import numpy as np
import pytest

from core_jax.data.answer_options import encode_answer_options
from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Split
from core_jax.schema import Pair


@pytest.mark.parametrize("tokenizer", ["words", "one_number"])
@pytest.mark.parametrize(
    "options",
    [
        ("1", "2", "3", "4"),
        ("2 times", "3 times"),
        ("cat then dog", "dog then cat"),
        ("1/2", "2/1"),
        ("?", "!", "..."),
        ("C", "C#", "c"),
    ],
)
def test_encode_answer_options_distinguishes_similar_options(options, tokenizer):
    split = Split(
        name="train",
        video_ids=["v"],
        duration_seconds=np.array([4.0]),
        row_counts=np.array([4]),
        labels=[Pair(qid, "v", "which of 5", options=options) for qid in range(2)],
        video_index=np.zeros(2, int),
        sentence_embeddings=np.zeros((2, 0)),
        frames=lambda video_index: np.eye(4),
    )
    encoded = encode_answer_options(split, Preprocessor.fit(split, 4, False, tokenizer))
    word_ids = encoded.words.to_padded()[0]
    option_indices = encoded.owner.to_padded()[0]
    bags = {frozenset(word_ids[option_indices == index].tolist()) for index in range(len(options))}
    assert len(bags) == len(options)
