"""Tests of the question retrieval baseline."""

import jax
import numpy as np

from tests.helpers.tiny_runs import make_random_batch
from vqa_jax.models.nearest_neighbors import Retrieval


def test_retrieval_predicts_majority_of_nearest_neighbors():
    angles = np.array([0.0, 0.1, 0.2, 2.0, 2.1])
    pairs = {
        "questions": np.stack([np.cos(angles), np.sin(angles)], axis=1),
        "answers": np.array([0, 1, 1, 2, 2]),
    }
    batch = make_random_batch([0, 0])._replace(sentence=np.array([[5.0, 0], [-1, 2]]))
    logits = jax.jit(Retrieval(answers=3, neighbours=3).apply)({"pairs": pairs}, batch)
    assert np.asarray(logits).argmax(axis=1).tolist() == [1, 2]
