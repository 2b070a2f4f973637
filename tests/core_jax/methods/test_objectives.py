"""Compares the objectives of `mean_teacher`, `co_teaching` and `elr` with their formulas."""

import inspect
import types

import jax
import numpy as np
import pytest

from core_jax.errors import UserError
from core_jax.mesh import AXIS, bind_axis
from core_jax.methods import co_teaching, mean_teacher
from core_jax.methods.common import add_regularizer
from core_jax.methods.elr import allocate_running_predictions, make_elr_objective
from core_jax.step import LossFunction, StepContext
from core_jax.training.loop import StageResult
from tests.helpers.tiny_runs import assert_close, make_random_batch
from vqa_jax.task import QA

LOGITS, OTHER_LOGITS = np.random.default_rng(0).standard_normal((2, 2, 6, 3), np.float32)
IS_TRUSTED = np.array([True, False, False, False, False, False])
BATCH = make_random_batch([0] * 6, mask=[True] * 5 + [False])._replace(
    label_id=np.array([4, 0, 2, 1, 3, -1]), target={"trusted": IS_TRUSTED}
)


class MockTrainer:
    """Records the arguments of `fit`. Its model returns the variable `logits`."""

    def __init__(self, loss, **config):
        self.task = QA(answers=["a", "b", "c"])
        self.loss = LossFunction(loss)
        self.config = config
        self.train = np.zeros(6)
        self.compute_label_losses = None

    def apply(self, weights, batch):
        return weights["logits"]

    def fit(self, name, examples, **arguments):
        self.fit_arguments = arguments
        return StageResult({}, arguments.get("memory"))

    def per_label(self, function, weights, examples):
        return np.zeros(len(examples))


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def make_context(progress, params=None, averaged_variables=None):
    return StepContext(params, averaged_variables, 0, np.float32(progress), None, BATCH, {})


def get_progress_term(outputs, target, context):
    return {"progress": context.progress}


@pytest.mark.parametrize("module", [mean_teacher, co_teaching])
def test_method_module_has_under_60_lines(module):
    assert len(inspect.getsource(module).splitlines()) < 60


@pytest.mark.parametrize(("progress", "ramp"), [(0.25, np.exp(-5 / 4)), (0.75, 1)])
def test_mean_teacher_penalizes_each_members_distance_from_its_teacher(progress, ramp):
    trainer = MockTrainer(get_progress_term, ema_decay=0.9)
    mean_teacher.train_with_mean_teacher(trainer, consistency=2, ramp_up=0.5)
    assert trainer.fit_arguments["ema_decay"] == 0.9
    context = make_context(progress, averaged_variables={"logits": OTHER_LOGITS})
    terms = jax.jit(trainer.fit_arguments["objective"].loss)(LOGITS, BATCH, None, context)
    distances = np.square(compute_softmax(LOGITS) - compute_softmax(OTHER_LOGITS)).sum(-1).mean(0)
    assert_close(terms, {"progress": progress, "consistency": 2 * ramp * distances * ~IS_TRUSTED})


@pytest.mark.parametrize(
    ("progress", "first_selection", "second_selection"),
    [
        (0.0, [1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 0]),
        (0.25, [1, 1, 1, 1, 0, 0], [1, 0, 1, 1, 1, 0]),
        (0.9, [1, 1, 1, 0, 0, 0], [1, 0, 0, 1, 1, 0]),
    ],
)
def test_co_teaching_trains_each_network_on_its_peers_small_losses(
    progress, first_selection, second_selection
):
    trainer = MockTrainer(lambda outputs, target, params: {"error": outputs, "size": params})
    co_teaching.train_with_co_teaching(trainer, forget_rate=0.5, ramp_up=0.5)
    objective = trainer.fit_arguments["objective"]
    # The trusted label and the padding have the highest losses, and take no part in the ranking.
    first_losses = np.float32([9, 4, 3, 2, 1, 8])
    second_losses = np.float32([9, 1, 2, 3, 4, 8])
    outputs = (first_losses, second_losses)
    context = make_context(progress, params=(1.0, 10.0))

    terms = jax.jit(objective.loss)(outputs, BATCH, None, context)
    selected_losses = first_losses * first_selection + second_losses * second_selection
    assert_close(terms, {"error": selected_losses * 5 / sum(first_selection), "size": 11})
    update_memory = jax.jit(bind_axis(objective.update_memory))
    is_kept = update_memory(outputs, BATCH, np.ones(6, bool), progress, context)
    assert is_kept[BATCH.label_id].tolist() == [*first_selection[:5], True]


def test_elr_rewards_agreement_with_the_running_prediction():
    objective = make_elr_objective(MockTrainer(get_progress_term), regularization=3, momentum=0.7)
    # The batch has fewer options than the memory has classes.
    memory = np.random.default_rng(0).dirichlet(np.ones(4), 6).astype(np.float32)
    probabilities = np.pad(compute_softmax(LOGITS), ((0, 0), (0, 0), (0, 1)))
    targets = 0.7 * memory[BATCH.label_id] + 0.3 * probabilities.mean(0)
    expected = 3 * np.log(1 - (probabilities * targets).sum(-1)).mean(0) * ~IS_TRUSTED
    terms = jax.jit(objective.loss)(LOGITS, BATCH, memory, make_context(0.5))
    assert_close(terms, {"progress": 0.5, "elr": expected}, 1e-3)

    def update_memory(logits, label_id, mask):
        shard = BATCH._replace(label_id=label_id, mask=mask)
        return objective.update_memory(logits, shard, jax.numpy.asarray(memory), 0.5)

    shards = (LOGITS.reshape(2, 2, 3, 3), BATCH.label_id.reshape(2, 3), BATCH.mask.reshape(2, 3))
    memories = jax.jit(jax.vmap(update_memory, (1, 0, 0), axis_name=AXIS))(*shards)
    expected_memory = memory.copy()
    expected_memory[BATCH.label_id[:5]] = targets[:5]
    assert_close(memories, np.stack([expected_memory] * 2))


def test_elr_refuses_running_predictions_above_the_limit():
    class Examples(list):
        options = types.SimpleNamespace(mask=np.ones((1000, 5)))

    trainer = MockTrainer(get_progress_term)
    trainer.train = Examples(range(1000))
    trainer.initialize_variables = lambda key: {"logits": LOGITS}
    trainer.get_batch = lambda: BATCH
    assert allocate_running_predictions(trainer, 1).shape == (1000, 5)
    with pytest.raises(UserError, match=r"2e-05 GB .* 1,000 labels and 5 classes.*max_memory_gb"):
        allocate_running_predictions(trainer, 1e-5)


def test_add_regularizer_extends_an_explicit_total():
    terms = add_regularizer({"loss": np.ones(6), "accuracy": 0.5}, "elr", np.full(6, 2.0), BATCH)
    regularizer = 2.0 * ~IS_TRUSTED
    expected = {"supervised": 1, "accuracy": 0.5, "elr": regularizer, "loss": 1 + regularizer}
    assert_close(terms, expected)


def test_class_probabilities_refuse_a_regression_output():
    with pytest.raises(UserError, match=r"define QA\.compute_class_probabilities"):
        QA(answers=[]).compute_class_probabilities(np.zeros(6))
