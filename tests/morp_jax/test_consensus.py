import jax
import jax.numpy as jnp
import numpy as np
import pytest

from core_jax.data.ragged import Ragged
from core_jax.mesh import Devices
from morp_jax.candidates import Candidates, compute_expected_iou
from morp_jax.consensus import (
    FIRST_BANK_KEY,
    allocate_memory_banks,
    create_memory_banks,
    insert_prediction,
    make_consensus_objective,
    select_consensus_span,
)
from tests.helpers.tiny_runs import make_random_batch

FIRST_QUARTER = [0.0, 0.25]
THIRD_QUARTER = [0.5, 0.75]
LAST_QUARTER = [0.75, 1.0]
SECOND_HALF = [0.5, 1.0]
EMPTY = [0.0, 0.0]


def make_batch(valid_mask):
    """Returns a batch whose labels each have the window `FIRST_QUARTER` and their own bank."""
    label_count = len(valid_mask)
    target = {
        "windows": np.float32([[FIRST_QUARTER]] * label_count),
        FIRST_BANK_KEY: np.arange(label_count, dtype=np.int32),
    }
    return make_random_batch([0] * label_count, valid_mask)._replace(target=target)


def compute_inserted_spans(objective, candidates, batch, progress):
    """Returns the second slot of each label's bank after one update."""

    def update_banks(banks, batch):
        return objective.update_memory(candidates, batch, banks, progress)

    banks = create_memory_banks(batch.target["windows"], epoch_count=1)
    return np.asarray(Devices(1).compile(update_banks)(banks, batch))[:, 0, 1].tolist()


@pytest.mark.parametrize(
    ("bank", "expected"),
    [
        ([FIRST_QUARTER, EMPTY, EMPTY], FIRST_QUARTER),
        ([FIRST_QUARTER, THIRD_QUARTER, EMPTY], FIRST_QUARTER),
        ([FIRST_QUARTER, SECOND_HALF, THIRD_QUARTER], SECOND_HALF),
        ([FIRST_QUARTER, SECOND_HALF, THIRD_QUARTER, THIRD_QUARTER], THIRD_QUARTER),
        ([EMPTY, EMPTY], EMPTY),
    ],
)
def test_select_consensus_span_returns_oldest_span_with_highest_score(bank, expected):
    assert jax.jit(select_consensus_span)(np.float32(bank)).tolist() == expected


def test_allocate_memory_banks_gives_each_window_a_bank():
    rows = [[FIRST_QUARTER]] * 10 + [[SECOND_HALF, THIRD_QUARTER, LAST_QUARTER], [SECOND_HALF]]
    banks, first_bank_indices = allocate_memory_banks(Ragged.from_rows(rows, np.float32, (2,)), 1)
    flat_banks = banks.reshape(-1, 2, 2).tolist()
    for windows, first_index in zip(rows, first_bank_indices):
        label_banks = flat_banks[first_index : first_index + len(windows)]
        assert label_banks == [[window, EMPTY] for window in windows]


def test_insert_prediction_appends_to_nearest_window():
    [banks] = create_memory_banks(np.array([[FIRST_QUARTER, SECOND_HALF, EMPTY]]), epoch_count=2)
    assert jax.jit(insert_prediction)(banks, np.array(THIRD_QUARTER)).tolist() == [
        [FIRST_QUARTER, EMPTY, EMPTY],
        [SECOND_HALF, THIRD_QUARTER, EMPTY],
        [EMPTY, EMPTY, EMPTY],
    ]


def test_consensus_objective_mixes_consensus_and_label_losses():
    def get_window_ends(outputs, target):
        return target["windows"][:, 0, 1]

    objective = make_consensus_objective(get_window_ends, consensus_weight=0.7)
    banks = np.float32([[[FIRST_QUARTER, THIRD_QUARTER, THIRD_QUARTER]]])
    loss = jax.jit(objective.loss)(None, make_batch([True]), banks)
    assert loss == pytest.approx(0.7 * 0.75 + 0.3 * 0.25)


@pytest.mark.parametrize(("progress", "expected"), [(0.1, EMPTY), (0.6, THIRD_QUARTER)])
def test_consensus_objective_skips_warm_up_and_padding_labels(progress, expected):
    candidates = Candidates(jnp.array([SECOND_HALF, THIRD_QUARTER]), jnp.array([[0.0, 1.0]] * 2))
    objective = make_consensus_objective(None, warm_up_fraction=0.5)
    spans = compute_inserted_spans(objective, candidates, make_batch([True, False]), progress)
    assert spans == [expected, EMPTY]


def test_consensus_objective_inserts_top_span_by_ranking_function():
    # The first quarter is the most probable span, but the second half has the highest expected IoU.
    anchors = jnp.array([FIRST_QUARTER, THIRD_QUARTER, SECOND_HALF, LAST_QUARTER])
    candidates = Candidates(anchors, np.log(np.float32([[4, 3, 3, 3]])))
    objective = make_consensus_objective(None, ranking_function=compute_expected_iou)
    assert compute_inserted_spans(objective, candidates, make_batch([True]), 0.0) == [SECOND_HALF]
