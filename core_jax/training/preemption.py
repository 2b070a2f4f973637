"""Decides when the training loop writes a checkpoint: on a timer, and on SIGTERM or SIGINT."""

import enum
import signal
import threading
import time
from typing import Any


class CheckpointAction(enum.IntEnum):
    """What a host requests of the training loop. The maximum of all hosts' requests applies."""

    CONTINUE = 0
    SAVE = 1
    SAVE_AND_STOP = 2


class PreemptionHandler:
    """A context manager that defers the first SIGTERM or SIGINT until a checkpoint is written.

    A second signal goes to the previous handler. Outside the main thread, only the timer works.

    Args:
        checkpoint_interval_seconds: The interval between periodic checkpoints.

    Attributes:
        exit_signal: The signal that determines the exit status. It is SIGTERM on a host that stops
            because another host received a signal.
    """

    def __init__(self, checkpoint_interval_seconds: float) -> None:
        self.checkpoint_interval_seconds = checkpoint_interval_seconds
        self.exit_signal = signal.SIGTERM
        self._has_received_signal = False
        self._last_checkpoint_time = time.monotonic()
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> PreemptionHandler:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        self._restore_handlers()
        if self._has_received_signal and exception_type is None:
            self.exit_process()

    def get_requested_action(self) -> CheckpointAction:
        """Returns the action that this host's signals and timer call for."""
        if self._has_received_signal:
            return CheckpointAction.SAVE_AND_STOP
        if time.monotonic() - self._last_checkpoint_time >= self.checkpoint_interval_seconds:
            return CheckpointAction.SAVE
        return CheckpointAction.CONTINUE

    def reset_checkpoint_timer(self) -> None:
        """Starts the interval until the next periodic checkpoint."""
        self._last_checkpoint_time = time.monotonic()

    def exit_process(self) -> None:
        """Raises `KeyboardInterrupt` for SIGINT, or `SystemExit` with the signal's exit status."""
        if self.exit_signal == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + self.exit_signal)

    def _handle_signal(self, number: int, frame: object) -> None:
        """Records the signal, and lets the next one through."""
        self._has_received_signal = True
        self.exit_signal = signal.Signals(number)
        self._restore_handlers()

    def _restore_handlers(self) -> None:
        """Reinstalls the handlers from before `__enter__`."""
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
