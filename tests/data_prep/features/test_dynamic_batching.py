"""Tests the batches that several decoding threads fill, and the cancellation of those threads."""

import itertools
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from data_prep.features import dynamic_batching
from data_prep.features.dynamic_batching import DynamicBatcher, parallel_map_videos

TIMEOUT_SECONDS = 60
BATCH_SIZE = 4


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(dynamic_batching, "count_usable_cores", lambda: 2)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_batcher_packs_videos_together_despite_one_that_fails():
    row_counts = [3, 1, 9, 4, 2]
    failing_index = 3
    batch_sizes = []
    all_started = threading.Event()
    decoder_barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    decoder_indices = itertools.count()

    def negate_batch(inputs):
        batch_sizes.append(len(inputs))
        return -inputs

    batcher = DynamicBatcher(negate_batch, BATCH_SIZE)

    def encode_video(video_index):
        def read_inputs(has_idle_cores):
            if next(decoder_indices) < 2:  # Two videos decode concurrently, while the others wait.
                decoder_barrier.wait()
                wait_until(
                    lambda: all_started.is_set() or batcher._active_video_count == len(row_counts)
                )
                all_started.set()
            yield from (np.array([video_index, row]) for row in range(row_counts[video_index]))
            if video_index == failing_index:
                raise ValueError

        try:
            return (-batcher(read_inputs)).tolist()
        except ValueError:
            return None

    expected = [[[index, row] for row in range(count)] for index, count in enumerate(row_counts)]
    expected[failing_index] = None
    assert list(parallel_map_videos(encode_video, range(len(row_counts)))) == expected
    assert batch_sizes == [BATCH_SIZE] * 5  # Without packing, the 19 rows would take 7 batches.


def test_batcher_blocks_decoders_while_the_encoder_is_behind():
    encoder_released = threading.Event()
    row_indices = itertools.count()

    def encode_when_released(inputs):
        assert encoder_released.wait(TIMEOUT_SECONDS)
        return inputs

    batcher = DynamicBatcher(encode_when_released, BATCH_SIZE)

    def encode_video(video_index):
        if video_index == 0:
            return 0
        return batcher(lambda _: (np.array([row]) for row in row_indices))

    results = parallel_map_videos(encode_video, itertools.count())
    assert next(results) == 0
    wait_until(
        lambda: (
            len(batcher._pending_batch.inputs) == BATCH_SIZE
            and not batcher._in_flight_semaphore._value
        )
    )
    time.sleep(0.05)
    assert next(row_indices) <= BATCH_SIZE * (dynamic_batching.MAX_IN_FLIGHT_BATCHES + 1) + 1
    encoder_released.set()
    results.close()  # The videos are infinite, so this returns only if it cancels them.


def test_batcher_raises_an_encoder_error_before_the_video_ends():
    batcher = DynamicBatcher(lambda _: 1 / 0, BATCH_SIZE)
    with pytest.raises(ZeroDivisionError):
        batcher(lambda _: itertools.repeat(np.zeros(1)))


def test_parallel_map_videos_lets_the_interpreter_exit_during_decoding():
    code = """
import itertools, numpy
from data_prep.features.dynamic_batching import DynamicBatcher, parallel_map_videos

batcher = DynamicBatcher(lambda inputs: inputs, 4)

def encode_video(index):
    return batcher(lambda _: itertools.repeat(numpy.zeros(1))) if index else None

results = parallel_map_videos(encode_video, range(9))
next(results)
"""
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS)
    assert (process.returncode, process.stderr) == (0, b"")
