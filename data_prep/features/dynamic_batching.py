"""Decodes several videos in parallel, and packs their frames into fixed-size encoder batches.

A fixed batch size compiles the encoder once. Filling each batch from several videos avoids padding
the last batch of every video.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from core_jax.distributed.cluster import count_usable_cores

# More videos are open than are decoding. A video that waits for its last batch holds no frames.
OPEN_VIDEOS_PER_CORE = 4
MAX_DECODER_CORES = 32
MAX_IN_FLIGHT_BATCHES = 2  # One runs while the other is transferred to or from the devices.

# In the worker threads of `parallel_map_videos`, this has the attribute `cancellation_event`.
_worker_state = threading.local()


def parallel_map_videos[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result]:
    """Yields `function(item)` for each of `items` in order, computed in a thread pool.

    Closing the generator cancels the work. A call that is inside a `DynamicBatcher` then stops at
    its next frame, and does not decode the rest of its video.

    Args:
        function: Processes one video.
        items: Its arguments. They are read lazily, `OPEN_VIDEOS_PER_CORE` per core in advance.
    """
    cancellation_event = threading.Event()

    def initialize_worker() -> None:
        _worker_state.cancellation_event = cancellation_event

    thread_count = OPEN_VIDEOS_PER_CORE * _count_decoder_cores()
    pool = ThreadPoolExecutor(thread_count, "video", initialize_worker)
    try:
        yield from pool.map(function, items, buffersize=thread_count)
    finally:
        cancellation_event.set()
        pool.shutdown(cancel_futures=True)


@dataclass(eq=False)
class _Batch:
    """The inputs of one encoder call, and the future of its outputs."""

    inputs: list[np.ndarray] = field(default_factory=list)
    outputs: Future[np.ndarray] = field(default_factory=Future)


class DynamicBatcher:
    """Runs an encoder on fixed-size batches that any number of threads fill.

    An incomplete batch is padded and submitted only when no video remains to fill it.

    Args:
        encode_batch: Maps `batch_size` stacked inputs to an array of shape `(batch_size, width)`.
        batch_size: The number of inputs in every batch.
    """

    def __init__(self, encode_batch: Callable[[np.ndarray], Any], batch_size: int) -> None:
        self._encode_batch = encode_batch
        self._batch_size = batch_size
        self._core_count = _count_decoder_cores()
        self._pending_batch = _Batch()
        self._active_video_count = 0
        self._state_lock = threading.Lock()  # Guards the two attributes above.
        self._dispatch_lock = threading.Lock()
        self._decoder_semaphore = threading.Semaphore(self._core_count)
        self._in_flight_semaphore = threading.Semaphore(MAX_IN_FLIGHT_BATCHES)
        self._encoder_pool = ThreadPoolExecutor(MAX_IN_FLIGHT_BATCHES, "tower")

    def __call__(
        self, read_inputs: Callable[[bool], Iterable[np.ndarray]]
    ) -> Float[np.ndarray, "inputs width"]:
        """Returns the encoder's output for each input of one video.

        Args:
            read_inputs: Yields the video's inputs. Its argument is True if enough cores are idle
                for it to decode in several threads.

        Raises:
            CancelledError: If the enclosing `parallel_map_videos` was closed.
        """
        rows_by_batch: dict[_Batch, list[int]] = collections.defaultdict(list)
        with self._track_active_video(), self._decoder_semaphore:
            _raise_if_cancelled()
            has_idle_cores = 2 * self._active_video_count <= self._core_count
            for encoder_input in read_inputs(has_idle_cores):
                _raise_if_cancelled()
                with self._state_lock:
                    batch = self._pending_batch
                    rows_by_batch[batch].append(len(batch.inputs))
                    batch.inputs.append(encoder_input)
                    if len(batch.inputs) >= self._batch_size:
                        self._submit_pending_batch()
                first_outputs = next(iter(rows_by_batch)).outputs
                if first_outputs.done():
                    first_outputs.result()  # Raises an encoder error before decoding the rest.
        outputs = [batch.outputs.result()[rows] for batch, rows in rows_by_batch.items()]
        return np.concatenate(outputs)

    @contextlib.contextmanager
    def _track_active_video(self) -> Iterator[None]:
        """Counts a video as active inside the context. The last to exit submits the batch."""
        with self._state_lock:
            self._active_video_count += 1
        try:
            yield
        finally:
            with self._state_lock:
                self._active_video_count -= 1
                if not self._active_video_count and self._pending_batch.inputs:
                    self._submit_pending_batch()

    def _submit_pending_batch(self) -> None:
        """Submits the pending batch. The caller must hold `_state_lock`.

        While the encoder is behind, this blocks every decoder, which bounds the memory in use.
        """
        self._in_flight_semaphore.acquire()
        batch = self._pending_batch
        self._pending_batch = _Batch()
        batch.outputs.add_done_callback(lambda _: self._in_flight_semaphore.release())
        try:
            self._encoder_pool.submit(self._run_batch, batch)
        except RuntimeError as error:
            # The interpreter is exiting. It joins all threads, so none may keep waiting for this.
            batch.outputs.set_exception(error)
            raise

    def _run_batch(self, batch: _Batch) -> None:
        """Pads `batch` with copies of its last input, encodes it and resolves its future."""
        try:
            padding = [batch.inputs[-1]] * (self._batch_size - len(batch.inputs))
            inputs = np.stack(batch.inputs + padding)
            batch.inputs.clear()
            with self._dispatch_lock:  # Only the first call compiles, while the others wait.
                outputs = self._encode_batch(inputs)
            batch.outputs.set_result(np.array(outputs))
        except BaseException as error:
            batch.outputs.set_exception(error)


def _raise_if_cancelled() -> None:
    """Raises `CancelledError` in a worker thread whose `parallel_map_videos` was closed."""
    cancellation_event = getattr(_worker_state, "cancellation_event", None)
    if cancellation_event is not None and cancellation_event.is_set():
        raise CancelledError


def _count_decoder_cores() -> int:
    """Returns the number of videos that can be decoded at the same time."""
    return min(count_usable_cores(), MAX_DECODER_CORES)
