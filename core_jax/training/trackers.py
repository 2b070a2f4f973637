"""Defines `Tracker`, through which a run reports to an experiment tracker. It imports no JAX."""

import copy
import logging
from collections.abc import Iterable
from typing import Any

from etils import epath

logger = logging.getLogger(__name__)


class Tracker:
    """Receives a run's config and metrics. Name one in `config.trackers`.

    Override the methods that you need. Any object that has some of them works too. They are called
    on the primary host, by the thread that dispatches the steps, so they should return quickly.

    An exception in `start_run` stops the run before it trains. Any later one is logged, and
    training continues.
    """

    def start_run(self, workdir: epath.Path, config: dict[str, Any]) -> None:
        """Called before training, and again each time that the run resumes.

        Args:
            workdir: The run directory.
            config: The resolved config, as `run.json` stores it.
        """

    def log_step(self, row: dict[str, Any]) -> None:
        """Called every `config.log_every_steps` steps.

        Args:
            row: The new row of `steps.jsonl`. A run that was killed repeats the rows that followed
                its last checkpoint.
        """

    def log_epoch(self, row: dict[str, Any]) -> None:
        """Called after each epoch of each stage.

        Args:
            row: The new row of `log.jsonl`.
        """

    def finish_run(self, metrics: dict[str, dict[str, Any]] | None) -> None:
        """Called once after `start_run`, however the run ends.

        Args:
            metrics: The content of `metrics.json`, or None if the run failed or was interrupted.
        """


class TrackerGroup(Tracker):
    """Forwards each call to several trackers, and isolates the run from their exceptions.

    Args:
        trackers: Objects that have some of the methods of `Tracker`.
    """

    def __init__(self, trackers: Iterable[Any] = ()) -> None:
        self._trackers = list(trackers)
        self._started_trackers: list[Any] = []
        self._reported_failures: set[tuple[int, str]] = set()

    def start_run(self, workdir: epath.Path, config: dict[str, Any]) -> None:
        """Starts each tracker. After an exception, only the earlier ones get further calls."""
        for tracker in self._trackers:
            if hasattr(tracker, "start_run"):
                tracker.start_run(workdir, copy.deepcopy(config))
            self._started_trackers.append(tracker)

    def log_step(self, row: dict[str, Any]) -> None:
        """Forwards the step's `row`."""
        self._call_trackers("log_step", row)

    def log_epoch(self, row: dict[str, Any]) -> None:
        """Forwards the epoch's `row`."""
        self._call_trackers("log_epoch", row)

    def finish_run(self, metrics: dict[str, dict[str, Any]] | None) -> None:
        """Forwards the final `metrics`."""
        self._call_trackers("finish_run", metrics)

    def _call_trackers(self, method_name: str, argument: Any) -> None:
        """Passes each tracker its own copy of `argument`, and logs a method's first exception."""
        for index, tracker in enumerate(self._started_trackers):
            if not hasattr(tracker, method_name):
                continue
            try:
                getattr(tracker, method_name)(copy.deepcopy(argument))
            except Exception:
                if (index, method_name) not in self._reported_failures:
                    self._reported_failures.add((index, method_name))
                    logger.warning(
                        "Warning: %s.%s failed. The run continues, and its files are complete",
                        type(tracker).__name__,
                        method_name,
                        exc_info=True,
                    )
