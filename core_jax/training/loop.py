"""The training loop of one stage. It is independent of the task, the model and the method.

The loop dispatches several steps at a time, and reads their metrics a few dispatches later, so
the devices never wait for the host. The grouping of steps into dispatches affects no result.
"""

import collections
import dataclasses
import logging
import math
import operator
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from etils import epath
from tqdm import tqdm

from core_jax.data.collation import StepChunk
from core_jax.distributed.initialization import is_primary_host, sync_hosts
from core_jax.errors import UserError
from core_jax.mesh import Devices
from core_jax.step import UNSUMMED_METRICS, TrainState, Variables
from core_jax.training.checkpoints import StageCheckpointer, load_weights, save_weights
from core_jax.training.monitoring import RunMonitor, StageMonitor
from core_jax.training.preemption import CheckpointAction, PreemptionHandler
from core_jax.training.stage_files import STAGE_CHECKPOINTS_DIRNAME, STAGE_WEIGHTS_FILENAME

logger = logging.getLogger(__name__)

# The host reads a dispatch's metrics after this many further dispatches.
MAX_PENDING_DISPATCHES = 3
# A dispatch lasts about this long, or one step. A signal is handled within a few dispatches.
TARGET_DISPATCH_SECONDS = 0.05


class StageResult(NamedTuple):
    """The result of one stage of training.

    Attributes:
        weights: The variables of the best epoch on the validation split, or else of the last epoch.
        memory: The objective's auxiliary state after the last step.
    """

    weights: Variables
    memory: Any


@dataclasses.dataclass(frozen=True)
class TrainingStage:
    """The functions and settings that define one stage of training.

    Attributes:
        name: The name of the stage's directory and of its curves.
        run_steps: The compiled result of `collation.make_multi_step`.
        create_state: Returns the state before the first step.
        iterate_step_chunks: Returns the steps from a step index on. They must depend on nothing
            else, so that a resumed stage gets the same batches.
        compute_validation_score: Scores the variables after each epoch. Higher is better.
        initial_memory: Provides the pytree structure of the memory, whose leaves alone are stored.
        early_stopping_epochs: The stage stops after this many epochs without a better validation
            score. 0 disables early stopping.
        get_variables: Selects the variables to validate and to return, such as a moving average.
    """

    name: str
    run_steps: Callable[..., tuple[TrainState, dict[str, Any]]]
    create_state: Callable[[], TrainState]
    iterate_step_chunks: Callable[[int], Iterator[StepChunk]]
    compute_validation_score: Callable[[Variables], float] | None = None
    initial_memory: Any = None
    early_stopping_epochs: int = 0
    get_variables: Callable[[TrainState], Variables] = operator.attrgetter("variables")


def train_stage(
    stage: TrainingStage,
    devices: Devices,
    workdir: epath.Path,
    checkpoint_seconds: float,
    monitor: RunMonitor,
) -> StageResult:
    """Trains a stage, resumes it from its checkpoint, or reads its result if it is finished.

    Args:
        stage: The stage.
        devices: The run's devices.
        workdir: The run directory. The stage's files are in `stages/NAME`.
        checkpoint_seconds: The interval between checkpoints.
        monitor: The run's step logging, profiling and trackers.

    Returns:
        The weights, on the devices, and the memory, on the host.

    Raises:
        UserError: If the loss or the weights become non-finite, or a checkpoint cannot be used.
    """
    stage_directory = workdir / "stages" / stage.name
    result_path = stage_directory / STAGE_WEIGHTS_FILENAME
    checkpointer = StageCheckpointer(stage_directory / STAGE_CHECKPOINTS_DIRNAME)
    if result_path.exists():
        result = _load_stage_result(result_path, stage.initial_memory)
    else:
        with PreemptionHandler(checkpoint_seconds) as preemption_handler, checkpointer:
            runner = _StageRunner(stage, devices, checkpointer, preemption_handler)
            result = runner.run_epochs(workdir, monitor)
            if is_primary_host():
                arrays = (runner.state, runner.best_variables)
                checkpointer.save_final_state(arrays, runner.loop_state)
                _save_stage_result(result_path, result)
        sync_hosts(stage.name)
    if is_primary_host():
        checkpointer.directory.rmtree(missing_ok=True)
    return StageResult(devices.replicate_arrays(result.weights), jax.device_get(result.memory))


def _save_stage_result(path: epath.Path, result: StageResult) -> None:
    """Writes the weights and the leaves of the memory. The file marks the stage as finished."""
    save_weights(path, {"weights": result.weights, "memory": jax.tree.leaves(result.memory)})


def _load_stage_result(path: epath.Path, initial_memory: Any) -> StageResult:
    """Reads a finished stage's result, with a memory of the same structure as `initial_memory`."""
    stored = load_weights(path)
    memory_leaves = jax.tree.leaves(stored["memory"])
    memory = jax.tree.unflatten(jax.tree.structure(initial_memory), memory_leaves)
    return StageResult(stored["weights"], memory)


class _DispatchSizeTuner:
    """Estimates how many steps take `target_seconds`. It errs toward too few."""

    def __init__(self, target_seconds: float) -> None:
        self.step_count = 1
        self._target_seconds = target_seconds
        self._start_time: float | None = None
        self._start_step = 0

    def record_dispatch(self, step: int) -> None:
        """Starts the timer if it is stopped. It starts after a dispatch, which may compile."""
        if self._start_time is None:
            self._start_time = time.perf_counter()
            self._start_step = step

    def record_completion(self, step: int) -> None:
        """Updates `step_count`, given that the devices have finished the steps up to `step`."""
        if self._start_time is not None and step > self._start_step:
            steps_per_second = (step - self._start_step) / (time.perf_counter() - self._start_time)
            self.step_count = max(int(steps_per_second * self._target_seconds), 1)

    def stop_timer(self) -> None:
        """Excludes the time until the next dispatch, such as that of a validation."""
        self._start_time = None


class _PendingDispatch(NamedTuple):
    """A dispatch whose results the host has not read yet."""

    start_step: int
    metric_rows: slice  # The rows of `metrics` that the dispatch wrote.
    metrics: dict[str, Any]
    action: Any  # The maximum `CheckpointAction` of all hosts, possibly still on the devices.


class _StageRunner:
    """Holds the state of a stage while it trains, starting from its checkpoint if it has one."""

    monitor: StageMonitor  # It exists during `run_epochs`.

    def __init__(
        self,
        stage: TrainingStage,
        devices: Devices,
        checkpointer: StageCheckpointer,
        preemption_handler: PreemptionHandler,
    ) -> None:
        self.stage = stage
        self.devices = devices
        self.checkpointer = checkpointer
        self.preemption_handler = preemption_handler

        new_state = stage.create_state()
        best_variables = stage.get_variables(new_state) if stage.compute_validation_score else None
        new_state, best_variables = _copy_arrays(
            devices.replicate_arrays((new_state, best_variables))
        )
        arrays, self.loop_state = checkpointer.restore_checkpoint((new_state, best_variables))
        state, self.best_variables = arrays
        if state.steps_per_epoch != new_state.steps_per_epoch:
            raise UserError(
                f"{checkpointer.directory} was trained in other batches: it has "
                f"{state.steps_per_epoch} steps in an epoch, not {new_state.steps_per_epoch}. "
                "Start again with --fresh."
            )
        # The run may have been resumed with more epochs.
        self.state = state._replace(epoch_count=new_state.epoch_count)
        self.earlier_step_seconds = self.loop_state.step_seconds
        self.pending_dispatches: collections.deque[_PendingDispatch] = collections.deque()
        self.dispatch_tuner = _DispatchSizeTuner(
            min(TARGET_DISPATCH_SECONDS, preemption_handler.checkpoint_interval_seconds)
        )

    def run_epochs(self, workdir: epath.Path, run_monitor: RunMonitor) -> StageResult:
        """Trains until the last epoch or an early stop, and writes the curves to `workdir`."""
        stage = self.stage
        loop_state = self.loop_state
        steps_per_epoch = int(self.state.steps_per_epoch)
        total_steps = steps_per_epoch * int(self.state.epoch_count)
        if loop_state.step:
            logger.info("%s: resuming at step %d of %d", stage.name, loop_state.step, total_steps)
        with (
            tqdm(
                desc=stage.name,
                total=total_steps,
                initial=loop_state.step,
                disable=not _should_show_progress(),
            ) as progress_bar,
            StageMonitor(
                run_monitor, workdir, stage.name, loop_state.step, steps_per_epoch
            ) as self.monitor,
        ):
            with self.monitor.timer.exclude_time():  # The first chunk uploads the labels.
                chunks = stage.iterate_step_chunks(loop_state.step)
                next_chunk = next(chunks, None)
            while next_chunk and not self._should_stop_early():
                step_count = self.monitor.limit_step_count(self.dispatch_tuner.step_count)
                chunk, remainder = next_chunk.split_at_step_count(step_count)
                self._dispatch_steps(chunk)
                next_chunk = remainder or next(chunks, None)  # Prepared while the devices work.
                progress_bar.update(chunk.stop_step - chunk.start_step)
                is_epoch_end = loop_state.step % steps_per_epoch == 0
                action = self._collect_results(0 if is_epoch_end else MAX_PENDING_DISPATCHES)
                if is_epoch_end:
                    with self.monitor.timer.exclude_time():
                        epoch_metrics = self._finish_epoch(loop_state.step // steps_per_epoch)
                        progress_bar.set_postfix(epoch_metrics)
                        self.monitor.log_epoch(loop_state.history)
                    self.dispatch_tuner.stop_timer()
                if action != CheckpointAction.CONTINUE:
                    self._save_checkpoint(action)
            if loop_state.step_seconds is not None:
                self.monitor.log_seconds(loop_state.step_seconds)
        self.checkpointer.wait_until_finished()
        self._require_finite(_is_finite(self.state.variables), loop_state.step)
        summary = ", ".join(f"{name} {value:.4g}" for name, value in loop_state.history[-1].items())
        logger.info("%s: %s", stage.name, summary)
        weights = self.best_variables or stage.get_variables(self.state)
        return StageResult(weights, self.state.memory)

    def _dispatch_steps(self, chunk: StepChunk) -> None:
        """Starts the steps of `chunk` on the devices, without waiting for them."""
        step_count = chunk.stop_step - chunk.start_step
        with self.monitor.observe_dispatch(step_count, lambda: self.state):
            self.state, metrics = self.stage.run_steps(self.state, *chunk)
        local_action = self.preemption_handler.get_requested_action()
        action = self.devices.compute_max_across_hosts(local_action)
        metric_rows = slice(chunk.start_step, chunk.stop_step)
        self.pending_dispatches.append(
            _PendingDispatch(self.loop_state.step, metric_rows, metrics, action)
        )
        self.loop_state.step += step_count
        self.dispatch_tuner.record_dispatch(self.loop_state.step)

    def _should_stop_early(self) -> bool:
        """Returns whether the best validation score is `early_stopping_epochs` epochs old."""
        stage = self.stage
        history = self.loop_state.history
        if not (stage.early_stopping_epochs and stage.compute_validation_score and history):
            return False
        best_epoch = max(history, key=lambda row: _get_sort_key(row["val"]))["epoch"]
        if len(history) - best_epoch < stage.early_stopping_epochs:
            return False
        logger.info(
            "%s: stopping early, with no gain on val since epoch %d", stage.name, best_epoch
        )
        return True

    def _collect_results(self, max_pending: int) -> CheckpointAction:
        """Reads all but the last `max_pending` dispatches, and returns their most urgent action."""
        action = CheckpointAction.CONTINUE
        while len(self.pending_dispatches) > max_pending:
            dispatch = self.pending_dispatches.popleft()
            self._accumulate_metrics(dispatch)
            action = max(action, CheckpointAction(int(dispatch.action)))
        return action

    def _accumulate_metrics(self, dispatch: _PendingDispatch) -> None:
        """Waits for `dispatch`, logs its steps, and adds its metrics to the epoch's sums."""
        loop_state = self.loop_state
        metrics = {
            name: rows[dispatch.metric_rows].tolist()
            for name, rows in jax.device_get(dispatch.metrics).items()
        }
        self.monitor.log_steps(dispatch.start_step, metrics)
        if self.earlier_step_seconds is not None:
            loop_state.step_seconds = self.earlier_step_seconds + self.monitor.timer.elapsed_seconds
        for name in UNSUMMED_METRICS:
            metrics.pop(name, None)
        loop_state.label_count += sum(metrics.pop("count"))
        # Values are added one at a time, so that the sums do not depend on the dispatch sizes.
        step = dispatch.start_step
        for loss in metrics.pop("loss"):
            step += 1
            loop_state.loss_sum += loss
            self._require_finite(math.isfinite(loop_state.loss_sum), step)
        for name, values in metrics.items():
            for value in values:
                loop_state.term_sums[name] = loop_state.term_sums.get(name, 0.0) + value
        self.dispatch_tuner.record_completion(step)

    def _finish_epoch(self, epoch: int) -> dict[str, float]:
        """Validates, appends the epoch's metrics to the history, and returns them."""
        loop_state = self.loop_state
        sums = {"loss": loop_state.loss_sum, **loop_state.term_sums}
        metrics = {name: total / loop_state.label_count for name, total in sums.items()}
        loop_state.loss_sum = 0.0
        loop_state.label_count = 0
        loop_state.term_sums = {}
        if self.stage.compute_validation_score:
            variables = self.stage.get_variables(self.state)
            score = self.stage.compute_validation_score(variables)
            metrics["val"] = score
            if _get_sort_key(score) >= _get_sort_key(loop_state.best_score):
                self.best_variables = _copy_arrays(variables)
                loop_state.best_score = score
        loop_state.history.append({"epoch": epoch, "step": loop_state.step, **metrics})
        return metrics

    def _save_checkpoint(self, action: CheckpointAction) -> None:
        """Starts to write a checkpoint. If any host received a signal, it finishes and exits."""
        action = max(action, self._collect_results(max_pending=0))
        with self.monitor.timer.exclude_time():
            self._require_finite(_is_finite(self.state.variables), self.loop_state.step)
            self.monitor.flush_files()
            arrays = (_copy_arrays(self.state), self.best_variables)
            self.checkpointer.save_checkpoint(arrays, self.loop_state)
        self.preemption_handler.reset_checkpoint_timer()
        self.dispatch_tuner.stop_timer()
        if action == CheckpointAction.SAVE_AND_STOP:
            self.checkpointer.wait_until_finished()
            logger.warning("saved at step %d; the same command resumes", self.loop_state.step)
            self.preemption_handler.exit_process()

    def _require_finite(self, is_finite: Any, step: int) -> None:
        """Raises `UserError` for divergence at `step`, unless `is_finite`."""
        if not is_finite:
            raise UserError(
                f"{self.stage.name}: the loss or the weights stopped being finite by step "
                f"{step}. The last good checkpoint, if one was due, is kept in "
                f"{self.checkpointer.directory}. "
                "Try a lower --config.optimizer.learning_rate, with --fresh"
            )


def _should_show_progress() -> bool:
    """Returns whether this is the primary host, and its output is a terminal or a notebook."""
    return is_primary_host() and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def _get_sort_key(score: float | None) -> float:
    """Returns a sort key in which a missing or NaN `score` is below every number."""
    return -math.inf if score is None or math.isnan(score) else score


@jax.jit
def _copy_arrays(tree: Any) -> Any:
    """Returns a copy of `tree` that stays valid when a dispatch donates the original's buffers."""
    return jax.tree.map(jnp.copy, tree)


@jax.jit
def _is_finite(tree: Any) -> jax.Array:
    """Returns whether every element of `tree` is finite."""
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
