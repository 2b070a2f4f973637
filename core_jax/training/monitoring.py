"""Everything that observes a training loop: step rows, epoch rows, speed and profiling.

Step rows are built from the metrics that the loop reads anyway, so they add no synchronization.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from etils import epath

from core_jax.distributed.initialization import is_primary_host
from core_jax.step import UNSUMMED_METRICS
from core_jax.training import stage_files
from core_jax.training.metric_writers import MetricRow, StageMetricWriter
from core_jax.training.timing import StepProfiler, StepTimer
from core_jax.training.trackers import Tracker

logger = logging.getLogger(__name__)


class RunMonitor:
    """The monitoring settings and state that all stages of a run share.

    Args:
        log_every_steps: The interval between step rows. With 0, there are none.
        profile_steps: The number of steps to record with the profiler, once in the run.

    Attributes:
        tracker: Receives the rows of every stage. By default, it discards them.
    """

    def __init__(self, log_every_steps: int, profile_steps: int) -> None:
        self.log_every_steps = log_every_steps
        self.profiler = StepProfiler(profile_steps)
        self.tracker = Tracker()


class StageMonitor:
    """A context manager that observes one stage. It writes only on the primary host.

    Args:
        run_monitor: The run's settings.
        workdir: The run directory.
        stage_name: The name of the stage.
        start_step: The step at which the stage starts or resumes.
        steps_per_epoch: The number of steps in an epoch.

    Attributes:
        timer: The time that this attempt has spent on steps.
    """

    def __init__(
        self,
        run_monitor: RunMonitor,
        workdir: epath.Path,
        stage_name: str,
        start_step: int,
        steps_per_epoch: int,
    ) -> None:
        self._workdir = workdir
        self._stage_name = stage_name
        self._steps_per_epoch = steps_per_epoch
        self._log_every_steps = run_monitor.log_every_steps
        self._profiler = run_monitor.profiler
        self._is_compiled = False
        self._writer = None
        if is_primary_host():
            self._writer = StageMetricWriter(workdir, stage_name, start_step, run_monitor.tracker)
        self.timer = StepTimer(start_step)

    def __enter__(self) -> StageMonitor:
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            with contextlib.closing(self._writer):
                if self._profiler.is_recording:
                    self._stop_trace()

    def limit_step_count(self, step_count: int) -> int:
        """Returns `step_count`, reduced so that a dispatch does not run past the end of a trace."""
        if not (self._writer and self._profiler.remaining_step_count):
            return step_count
        return min(step_count, self._profiler.remaining_step_count) if self._is_compiled else 1

    @contextlib.contextmanager
    def observe_dispatch(self, step_count: int, get_state: Callable[[], Any]) -> Iterator[None]:
        """Times the dispatch inside the context, and profiles it if it follows the compilation.

        Args:
            step_count: The number of steps in the dispatch.
            get_state: Returns the result of all steps so far. Only a trace's ends wait for it.
        """
        profiler = self._profiler
        should_record = self._is_compiled and profiler.remaining_step_count
        if self._writer and should_record and not profiler.is_recording:
            jax.block_until_ready(get_state())
            with self.timer.exclude_time():
                profiler.start_trace(self._writer.events_directory)
        with self.timer.exclude_compilation():
            yield
        self._is_compiled |= not self.timer.has_just_compiled
        if profiler.is_recording:
            profiler.remaining_step_count -= step_count
            if not profiler.remaining_step_count:
                jax.block_until_ready(get_state())
                self._stop_trace()

    def log_steps(self, start_step: int, metrics: Mapping[str, Sequence[float]]) -> None:
        """Writes the step rows that are due in a finished dispatch.

        Args:
            start_step: The number of steps before the dispatch.
            metrics: The metrics of `make_step` by name, with a value for each step.
        """
        interval = self._log_every_steps
        if not (self._writer and interval):
            return
        stop_step = start_step + len(metrics["count"])
        due_steps = range((start_step // interval + 1) * interval, stop_step + 1, interval)
        if not due_steps:
            return
        steps_per_second = self.timer.measure_speed(stop_step)
        rows = []
        for step in due_steps:
            values = {name: column[step - start_step - 1] for name, column in metrics.items()}
            label_count = values.pop("count")
            unsummed = {name: values.pop(name) for name in UNSUMMED_METRICS if name in values}
            means = {name: total / label_count for name, total in values.items()}
            position = {"epoch": (step - 1) // self._steps_per_epoch + 1, "step": step}
            rows.append(position | means | unsummed | {"steps_per_second": steps_per_second})
        self._writer.write_steps(rows)

    def log_epoch(self, history: Sequence[MetricRow]) -> None:
        """Writes the last of `history`, which has a row for each finished epoch of the stage."""
        if self._writer:
            self._writer.write_epochs(history)

    def log_seconds(self, seconds: float) -> None:
        """Stores `seconds`, the time that the stage's steps took in all attempts together."""
        if self._writer:
            stage_files.record_stage_seconds(self._workdir, self._stage_name, seconds)

    def flush_files(self) -> None:
        """Returns when all rows so far are in the run directory, as a checkpoint requires."""
        if self._writer:
            self._writer.flush_files()

    def _stop_trace(self) -> None:
        with self.timer.exclude_time():
            self._profiler.stop_trace()
        directory = self._workdir / stage_files.TENSORBOARD_DIRNAME / self._stage_name
        logger.info("%s: wrote a profiler trace to %s/plugins/profile", self._stage_name, directory)
