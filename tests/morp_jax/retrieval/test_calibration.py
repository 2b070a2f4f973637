import numpy as np
import pytest

from morp_jax.retrieval.calibration import measure_recall


@pytest.mark.parametrize(
    ("positive_logits", "expected"),
    [
        ([5] * 100, (0, True)),
        ([5] * 10, (0, False)),  # There are too few labels.
        ([5] * 90 + [-9] * 10, (0.2, False)),
        ([5] * 99 + [-4.5], (0, False)),  # The negative at 0 would cause the last to be skipped.
    ],
)
def test_measure_recall_allows_skipping_only_without_misses(positive_logits, expected):
    assert measure_recall(np.array(positive_logits), np.array([-8, -5, 0])) == expected
