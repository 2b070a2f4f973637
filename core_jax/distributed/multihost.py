"""Host-side collective operations, with which a job's processes divide their work.

Every process must call the collective functions, in the same order.
"""

import math
import os
import pickle
import platform
import tempfile
import uuid
from pathlib import Path
from typing import IO

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from core_jax.distributed.initialization import sync_hosts

# Each process sends this many bytes at a time. The limit exists because they pass through devices.
ALL_GATHER_CHUNK_BYTES = 2**22


def get_local_shard(count: int) -> range:
    """Returns this process's contiguous shard of the indices `range(count)`."""
    process_index = jax.process_index()
    process_count = jax.process_count()
    start = count * process_index // process_count
    stop = count * (process_index + 1) // process_count
    return range(start, stop)


def all_gather_object[Value](value: Value) -> list[Value]:
    """Returns the picklable `value` of every process, in order of rank."""
    if jax.process_count() == 1:
        return [value]
    payload = pickle.dumps(value)
    local_chunk_count = math.ceil(len(payload) / ALL_GATHER_CHUNK_BYTES)
    chunk_count = int(process_allgather(np.int32(local_chunk_count)).max())
    buffers = [bytearray() for _ in range(jax.process_count())]
    for index in range(chunk_count):
        chunk = payload[index * ALL_GATHER_CHUNK_BYTES : (index + 1) * ALL_GATHER_CHUNK_BYTES]
        padded_chunk = np.frombuffer(chunk.ljust(ALL_GATHER_CHUNK_BYTES, b"\0"), np.uint8)
        for buffer, received_chunk in zip(buffers, process_allgather(padded_chunk)):
            buffer += received_chunk.data
    # `pickle.loads` ignores the padding. Each buffer is released as soon as it is parsed.
    return [pickle.loads(buffers.pop(0)) for _ in range(len(buffers))]


def open_node_shared_file() -> IO[bytes]:
    """Returns an unlinked temporary file that all the job's processes on this machine share."""
    job_token = all_gather_object(uuid.uuid4().hex)[0]
    path = Path(tempfile.gettempdir(), f"vidsift-{job_token}-{platform.node()}")
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
    sync_hosts("node file")
    path.unlink(missing_ok=True)
    return file
