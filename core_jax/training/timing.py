"""Measures the speed of a stage's steps, and records them with the JAX profiler."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

# The host sees that a step has finished up to a few dispatches late, which would dominate the
# speed over a shorter interval.
MIN_SPEED_INTERVAL_SECONDS = 1.0
COMPILATION_EVENT_PREFIX = "/jax/core/compile/"


class StepTimer:
    """A stopwatch for a stage's steps, which never waits for the devices. It starts when created.

    Args:
        start_step: The number of steps that earlier attempts have run.

    Attributes:
        has_just_compiled: Whether the last `exclude_compilation` context compiled a function.
    """

    def __init__(self, start_step: int) -> None:
        self.has_just_compiled = False
        self._start_time = time.perf_counter()  # Moved forward by each excluded duration.
        self._interval_start_seconds = 0.0
        self._interval_start_step = start_step
        self._last_interval_speed: float | None = None

    @property
    def elapsed_seconds(self) -> float:
        """The time since the timer was created, less the excluded durations."""
        return time.perf_counter() - self._start_time

    @contextlib.contextmanager
    def exclude_time(self) -> Iterator[None]:
        """Excludes the duration of the context."""
        entry_time = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - entry_time

    @contextlib.contextmanager
    def exclude_compilation(self) -> Iterator[None]:
        """Excludes the duration of the context if JAX traces or compiles a function inside it."""

        def record_event(event: str, duration_secs: float, **_: Any) -> None:
            self.has_just_compiled |= event.startswith(COMPILATION_EVENT_PREFIX)

        self.has_just_compiled = False
        entry_time = time.perf_counter()
        jax.monitoring.register_event_duration_secs_listener(record_event)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(record_event)
        if self.has_just_compiled:
            self._start_time += time.perf_counter() - entry_time

    def measure_speed(self, finished_step: int) -> float:
        """Returns the steps per second, given that `finished_step` steps have finished.

        The speed is the mean since the previous call. If that is too recent, it is the mean over
        the last interval of `MIN_SPEED_INTERVAL_SECONDS` or more, or else over all steps so far.
        """
        elapsed_seconds = self.elapsed_seconds
        interval_seconds = elapsed_seconds - self._interval_start_seconds
        speed = (finished_step - self._interval_start_step) / interval_seconds
        if interval_seconds >= MIN_SPEED_INTERVAL_SECONDS:
            self._interval_start_seconds = elapsed_seconds
            self._interval_start_step = finished_step
            self._last_interval_speed = speed
        return self._last_interval_speed or speed


class StepProfiler:
    """Records one trace of consecutive steps with the JAX profiler.

    Args:
        step_count: The number of steps to record. With 0, nothing is recorded.

    Attributes:
        remaining_step_count: The number of steps that are still to be recorded.
        is_recording: Whether a trace has been started and not yet stopped.
    """

    def __init__(self, step_count: int) -> None:
        self.remaining_step_count = step_count
        self.is_recording = False

    def start_trace(self, directory: epath.Path) -> None:
        """Starts a trace, which will be written under the local `directory`."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Tracing every Python call would slow the host.
        jax.profiler.start_trace(directory, profiler_options=options)
        self.is_recording = True

    def stop_trace(self) -> None:
        """Writes the trace, even if it has fewer steps than requested."""
        self.is_recording = False
        self.remaining_step_count = 0
        jax.profiler.stop_trace()
