"""Interleaved timing of several implementations of one computation."""

import contextlib
import fcntl
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

# A thread pool spins for a short time after a call, which would slow the next implementation.
COOLDOWN_SECONDS = 0.05
# A shorter call is repeated, so that it is timed with warm CPU caches as in a training loop.
WARM_CACHE_THRESHOLD_SECONDS = 0.3

TimedFunction = Callable[[], Any]


class Timing(NamedTuple):
    """The time of one implementation.

    Attributes:
        seconds: The median duration of a call.
        compile_seconds: The amount by which the first call exceeded the median.
    """

    seconds: float
    compile_seconds: float

    def to_dict(self) -> dict[str, float]:
        """Returns the timing as details.json stores it."""
        return {"seconds": self.seconds, "compile_seconds": self.compile_seconds}


class BenchmarkLock:
    """A file lock with which processes compile concurrently, and are then timed one at a time.

    A process holds a shared lock on `path` from construction, and an exclusive one while timing.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a")
        fcntl.flock(self._file, fcntl.LOCK_SH)

    @contextlib.contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        """Blocks until no other process holds the lock, and returns to a shared lock on exit."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        yield
        fcntl.flock(self._file, fcntl.LOCK_SH)


def measure_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """Returns the wall time of `function(*arguments)`."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def time_interleaved(
    implementations: Mapping[str, TimedFunction],
    round_count: int = 5,
    lock: BenchmarkLock | None = None,
) -> dict[str, Timing]:
    """Times implementations in round-robin order, so that varying system load affects them all.

    Args:
        implementations: Functions by name. Each must block until its result is ready.
        round_count: The number of timed calls of each, after one warm-up call.
        lock: If given, it is held exclusively after the warm-up calls.

    Returns:
        The timing of each implementation, by name.
    """
    warm_up_seconds = {name: measure_seconds(call) for name, call in implementations.items()}
    samples: dict[str, list[float]] = {name: [] for name in implementations}
    with lock.acquire_exclusive() if lock else contextlib.nullcontext():
        for _ in range(round_count):
            for name, function in implementations.items():
                time.sleep(COOLDOWN_SECONDS)
                seconds = measure_seconds(function)
                if seconds < WARM_CACHE_THRESHOLD_SECONDS:
                    seconds = measure_seconds(function)
                samples[name].append(seconds)
    medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
    return {
        name: Timing(median, max(warm_up_seconds[name] - median, 0))
        for name, median in medians.items()
    }
