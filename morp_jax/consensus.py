"""Memory consensus correction (Vid-Morp, section 4.1.2).

Each labeled window has a memory bank. It starts with the refined span and gains the model's top
prediction in every epoch. The entry that agrees best with the others is a second training target.

| paper | here |
|---|---|
| M_i = {b̂_i}, the initial bank | `create_memory_banks` |
| c_r = Σ_{k≠r} IoU(m_r, m_k) and r* = argmax c_r | `select_consensus_span` |
| inserting the prediction u* = argmax f_u | `insert_prediction` |
| L_pretrain = λ L(p, m_r*) + (1 - λ) L(p, b̂) | `make_consensus_objective` |

This module departs from the paper in three ways:

1. A label may have several windows. Each has a bank, and a prediction goes to the nearest one.
2. Predictions from a warm-up period are not inserted. An undertrained model predicts the same span
   in every epoch, which would outvote the label and then become the target.
3. `fit_with_consensus` takes the score f_u from `config.decode.ranking`, so that the inserted span
   is the one that the model would return.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from core_jax.batch import Batch
from core_jax.data.examples import Examples
from core_jax.data.extra_fields import INTERNAL_TARGET_PREFIX
from core_jax.data.ragged import Ragged
from core_jax.mesh import AXIS
from core_jax.step import LossFunction, Objective, StepContext, Variables
from core_jax.task import get_prediction
from core_jax.temporal_iou import compute_iou
from core_jax.trainer import Trainer
from morp_jax.candidates import RANKING_FUNCTIONS, Candidates, compute_candidate_probabilities
from morp_jax.defaults import ReCorrectHyperparameters

# Spans in order of insertion. An unused slot holds an empty span, whose IoU with any span is 0.
MemoryBank = Float[Array, "slots 2"]
# The banks of all windows. A bank index counts along the rows: row * columns + column.
MemoryBanks = Float[Array, "rows columns slots 2"]

# The target that holds the bank index of a label's first window. Its other windows' banks follow.
FIRST_BANK_KEY = f"{INTERNAL_TARGET_PREFIX}first_bank"
# The bank index of a padding window. Reading it gives an empty bank, and writes to it are dropped.
INVALID_INDEX = 2**30
# The number of banks whose consensus is computed together.
BANK_BATCH_SIZE = 4096
# Consensus scores this close are tied. Equal spans sum the same numbers in different orders.
TIE_TOLERANCE = 1e-5


def create_memory_banks(
    refined_spans: Float[np.ndarray, "rows columns 2"], epoch_count: int
) -> Float[np.ndarray, "rows columns slots 2"]:
    """Returns a bank for each of `refined_spans` that holds it and `epoch_count` unused slots."""
    padding = ((0, 0), (0, 0), (0, epoch_count), (0, 0))
    return np.pad(np.asarray(refined_spans)[:, :, None], padding)


def allocate_memory_banks(
    windows: Ragged, epoch_count: int
) -> tuple[Float[np.ndarray, "rows columns slots 2"], Int[np.ndarray, " labels"]]:
    """Returns the initial banks of all labels, and each label's value of `FIRST_BANK_KEY`.

    A label takes one row of banks, or several rows if it has unusually many windows.

    Args:
        windows: Each label's refined spans, in fractions of the video.
        epoch_count: The number of predictions that a bank must be able to hold.
    """
    column_count = windows.typical_max_length
    bank_counts = -(-windows.lengths // column_count) * column_count
    first_bank_indices = np.cumsum(bank_counts) - bank_counts
    spans = np.zeros((bank_counts.sum(), 2), np.float32)
    spans[first_bank_indices[windows.row_ids] + windows.column_indices] = windows.flat_values
    banks = create_memory_banks(spans.reshape(-1, column_count, 2), epoch_count)
    return banks, first_bank_indices


def select_consensus_span(bank: MemoryBank) -> Float[Array, "2"]:
    """Returns m_r*, the span in `bank` with the highest summed IoU to the others.

    A tie goes to the oldest span.
    """
    pairwise_iou = compute_iou(bank[:, None], bank) * (1 - jnp.eye(len(bank)))
    consensus_scores = pairwise_iou.sum(axis=1)
    return bank[jnp.argmax(consensus_scores >= consensus_scores.max() - TIE_TOLERANCE)]


@jax.jit
def compute_consensus_spans(banks: Float[Array, "... slots 2"]) -> Float[Array, "... 2"]:
    """Returns the result of `select_consensus_span` for each of `banks`."""
    flat_banks = banks.reshape(-1, *banks.shape[-2:])
    spans = jax.lax.map(select_consensus_span, flat_banks, batch_size=BANK_BATCH_SIZE)
    return spans.reshape(*banks.shape[:-2], 2)


def insert_prediction(
    banks: Float[Array, "windows slots 2"], span: Float[Array, "2"]
) -> Float[Array, "windows slots 2"]:
    """Returns one label's `banks` with `span` appended to the bank of the nearest window.

    The distance is the L1 distance to a bank's first span. A full bank is not changed.
    """
    is_filled = banks[..., 1] > banks[..., 0]
    distances = jnp.abs(banks[:, 0] - span).sum(axis=1)
    window_index = jnp.argmin(jnp.where(is_filled[:, 0], distances, jnp.inf))
    slot_index = is_filled[window_index].sum()
    return banks.at[window_index, slot_index].set(span, mode="drop")


def make_consensus_objective(
    loss: Callable[..., Any],
    consensus_weight: float = ReCorrectHyperparameters.trust,
    warm_up_fraction: float = 0.0,
    ranking_function: Callable[[Candidates], Array] = compute_candidate_probabilities,
) -> Objective:
    """Returns the objective λ L(p, m_r*) + (1 - λ) L(p, b̂), whose memory is the `MemoryBanks`.

    The defaults give the paper's algorithm. A batch's targets must include `FIRST_BANK_KEY`. The
    banks of reviewed labels, whose target `trusted` is True, get no predictions.

    Args:
        loss: L, as a function of a model's outputs and the targets.
        consensus_weight: λ.
        warm_up_fraction: The fraction of the training before which no prediction is inserted.
        ranking_function: Gives the score f_u of each candidate.
    """

    def compute_loss(
        outputs: Any, batch: Batch, banks: MemoryBanks, context: StepContext | None = None
    ) -> Any:
        consensus_spans = compute_consensus_spans(_read_banks(banks, _compute_bank_indices(batch)))
        consensus_target = {**batch.target, "windows": consensus_spans}
        compute_terms = LossFunction(loss).compute_terms
        return jax.tree.map(
            lambda consensus_term, refined_term: (
                consensus_weight * consensus_term + (1 - consensus_weight) * refined_term
            ),
            compute_terms(outputs, consensus_target, context=context),
            compute_terms(outputs, batch.target, context=context),
        )

    def update_banks(outputs: Any, batch: Batch, banks: MemoryBanks, progress: Array) -> Array:
        candidates = get_prediction(outputs)
        top_indices = ranking_function(candidates).argmax(axis=1)
        top_spans = candidates.get_predicted_spans()[jnp.arange(len(batch.mask)), top_indices]
        is_trusted = batch.target.get("trusted", jnp.bool(0))
        is_updated = batch.mask & (progress >= warm_up_fraction) & ~is_trusted
        indices = jnp.where(is_updated[:, None], _compute_bank_indices(batch), INVALID_INDEX)
        # The banks are replicated, so every device applies the updates of all devices.
        indices, top_spans = jax.lax.all_gather((indices, top_spans), AXIS, tiled=True)
        updated_banks = jax.vmap(insert_prediction)(_read_banks(banks, indices), top_spans)
        return banks.at[jnp.divmod(indices, banks.shape[1])].set(updated_banks, mode="drop")

    return Objective(compute_loss, update_banks)


def fit_with_consensus(
    trainer: Trainer,
    train: Examples,
    consensus_weight: float = ReCorrectHyperparameters.trust,
    warm_up_fraction: float = ReCorrectHyperparameters.warm_up,
) -> tuple[Variables, Ragged]:
    """Trains the stage `train` with memory consensus correction.

    Args:
        trainer: Provides the model, the loss and the config.
        train: The training examples, with the refined spans b̂ as their target `windows`.
        consensus_weight: λ.
        warm_up_fraction: The fraction of the training before which no prediction is inserted.

    Returns:
        The trained variables, and each window's final consensus span in fractions of the video.
    """
    ranking_function = RANKING_FUNCTIONS[trainer.config["decode"]["ranking"]]
    objective = make_consensus_objective(
        trainer.loss, consensus_weight, warm_up_fraction, ranking_function
    )
    windows = train.target["windows"]
    banks, first_bank_indices = allocate_memory_banks(windows, trainer.config["epochs"])
    train = train.with_target(**{FIRST_BANK_KEY: first_bank_indices})
    variables, banks = trainer.fit("train", train, objective=objective, memory=banks)

    consensus_spans = np.asarray(compute_consensus_spans(banks)).reshape(-1, 2)
    bank_indices = first_bank_indices[windows.row_ids] + windows.column_indices
    return variables, windows.with_flat_values(consensus_spans[bank_indices])


def _compute_bank_indices(batch: Batch) -> Int[Array, "labels windows"]:
    """Returns the bank index of each window in `batch`, or `INVALID_INDEX` for padding."""
    windows = batch.target["windows"]
    first_indices = batch.target[FIRST_BANK_KEY]
    is_valid = (windows[..., 1] > windows[..., 0]) & batch.mask[:, None]
    return jnp.where(is_valid, first_indices[:, None] + jnp.arange(windows.shape[1]), INVALID_INDEX)


def _read_banks(banks: MemoryBanks, indices: Int[Array, "..."]) -> Float[Array, "... slots 2"]:
    """Returns the banks at `indices`, with an empty bank for `INVALID_INDEX`."""
    rows_and_columns = jnp.divmod(indices, banks.shape[1])
    return jnp.asarray(banks).at[rows_and_columns].get(mode="fill", fill_value=0)
