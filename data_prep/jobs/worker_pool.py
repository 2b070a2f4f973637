"""Runs network tasks in parallel threads, with an orderly shutdown after an error or Ctrl-C."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Collection, Sequence

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

# A thread with no request in flight exits within this time, so no message about waiting is needed.
IDLE_EXIT_TIMEOUT_SECONDS = 0.2

logger = logging.getLogger(__name__)


class WorkerStoppedError(Exception):
    """Raised by a task that abandons its work because the stop event is set."""


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Collection[Item],
    worker_count: int,
    stop_event: threading.Event,
    progress_unit: str = "video",
    pending_work_name: str = "responses",
) -> list[Result]:
    """Applies `function` to every item in parallel, with a progress bar.

    The first exception or Ctrl-C sets `stop_event`, and is raised again once the running calls have
    returned. A second Ctrl-C ends that wait.

    Args:
        function: The task. It may poll `stop_event` and raise `WorkerStoppedError`.
        items: The arguments of `function`.
        worker_count: The number of threads.
        stop_event: Cleared at the start, and set when no further task may begin.
        progress_unit: What the progress bar calls one item.
        pending_work_name: What the shutdown message calls the work in progress, in the plural.

    Returns:
        The results, in the order of `items`.
    """
    task_queue: queue.SimpleQueue[tuple[int, Item]] = queue.SimpleQueue()
    result_queue: queue.SimpleQueue[tuple[int, Result] | BaseException] = queue.SimpleQueue()
    for indexed_item in enumerate(items):
        task_queue.put(indexed_item)

    def run_worker() -> None:
        try:
            with contextlib.suppress(queue.Empty, WorkerStoppedError):
                while not stop_event.is_set():
                    index, item = task_queue.get_nowait()
                    result_queue.put((index, function(item)))
        except BaseException as error:
            stop_event.set()
            result_queue.put(error)

    # Python joins a ThreadPoolExecutor's threads at exit, so a second Ctrl-C could not stop them.
    threads = [threading.Thread(target=run_worker, daemon=True) for _ in range(worker_count)]
    results_by_index: dict[int, Result] = {}
    stop_event.clear()
    try:
        with logging_redirect_tqdm():
            for thread in threads:
                thread.start()
            for _ in tqdm(range(len(items)), unit=progress_unit, disable=None):
                outcome = result_queue.get()
                if isinstance(outcome, BaseException):
                    raise outcome
                index, result = outcome
                results_by_index[index] = result
    except BaseException:
        stop_event.set()
        _join_threads(threads, pending_work_name)
        raise
    return [results_by_index[index] for index in range(len(items))]


def _join_threads(threads: Sequence[threading.Thread], pending_work_name: str) -> None:
    """Waits for `threads`, so that the results of requests that may be billed are still saved."""
    has_warned = False
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(IDLE_EXIT_TIMEOUT_SECONDS)
        if thread.is_alive() and not has_warned:
            logger.warning(
                "Waiting to save the %s in progress. Ctrl-C stops immediately.", pending_work_name
            )
            has_warned = True
        thread.join()
