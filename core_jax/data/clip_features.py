"""Loads a split's videos as clip features: resident on the devices, or streamed for each batch."""

import contextlib
import functools
import itertools
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from core_jax.allocator import get_memory_limit_bytes
from core_jax.batch import DUMMY_VIDEO_ID
from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Split
from core_jax.distributed.cluster import count_usable_cores
from core_jax.distributed.multihost import all_gather_object, get_local_shard, open_node_shared_file
from core_jax.mesh import Devices

# The default fraction of a device's memory for the resident clips of all of a run's splits.
RESIDENT_MEMORY_FRACTION = 0.3
# The fraction of the temporary directory's free space that a disk cache may use.
DISK_CACHE_FRACTION = 0.5
MAX_THREADS = 16
CLIP_DTYPE = np.dtype(np.float16)


class ClipLoader:
    """Reads a split's videos, resampled to the number of clips that the model takes.

    If the clips fit in the memory budget, they are copied to every device once. Otherwise they are
    streamed. A multi-host job always streams, so that each host reads only its own shard.

    Args:
        split: The split whose videos are read.
        preprocessor: Defines the resampling and the standardization.
        devices: The run's devices, which track the memory that its splits have reserved.
        resident_gb: The budget in GiB on each device. If it is negative, the budget is
            `RESIDENT_MEMORY_FRACTION` of the device's memory.
        use_disk_cache: Whether to cache streamed clips in a temporary file. Use it for a split
            that is read many times.

    Attributes:
        video_shape: The `(clips, width)` of one video.
        is_resident: Whether all clips are held on the devices.
    """

    def __init__(
        self,
        split: Split,
        preprocessor: Preprocessor,
        devices: Devices,
        resident_gb: float = -1,
        use_disk_cache: bool = False,
    ) -> None:
        self.split = split
        self.preprocessor = preprocessor
        self.devices = devices
        self.video_shape = (preprocessor.clip_count, len(preprocessor.video_standardizer.mean))
        size_bytes = CLIP_DTYPE.itemsize * len(split.video_ids) * math.prod(self.video_shape)
        if resident_gb >= 0:
            budget_bytes = resident_gb * 2**30
        else:
            budget_bytes = RESIDENT_MEMORY_FRACTION * _get_device_memory_bytes()
        is_single_host = devices.local_device_mask.all()
        self.is_resident = is_single_host and devices.reserve_memory(self, size_bytes, budget_bytes)
        self._disk_cache: _DiskCache | None = None
        if use_disk_cache and not self.is_resident:
            # Opening the cache is a collective operation, so a host without space opens it too.
            disk_cache = _DiskCache(len(split.video_ids))
            if size_bytes <= DISK_CACHE_FRACTION * _get_free_temporary_bytes():
                self._disk_cache = disk_cache

    def read_clips(
        self, video_indices: Sequence[int] | np.ndarray
    ) -> Float[np.ndarray, "videos clips width"]:
        """Returns the unstandardized clips of `video_indices`, and zeros for the dummy video."""
        batch = np.zeros((len(video_indices), *self.video_shape), CLIP_DTYPE)
        for clips, video_index in zip(batch, map(int, video_indices)):
            if video_index == DUMMY_VIDEO_ID:
                continue
            if self._disk_cache and self._disk_cache.read_into(video_index, clips):
                continue
            clips[:] = self.preprocessor.resample_video(self.split.frames(video_index))
            if self._disk_cache:
                self._disk_cache.write_clips(video_index, clips)
        return batch

    @functools.cached_property
    def device_arrays(self) -> dict[str, Any]:
        """The arrays that every device holds. "clips" is None if the clips are streamed.

        "lengths" and "seconds" have an extra last entry for the dummy video, whose index is -1.
        """
        clip_counts = self.preprocessor.compute_clip_counts(self.split.row_counts)
        arrays = {
            "clips": self._read_all_clips() if self.is_resident else None,
            "lengths": np.array([*clip_counts, self.preprocessor.clip_count]),
            "seconds": np.append(self.split.duration_seconds, 0).astype(np.float32),
            "scale": self.preprocessor.video_standardizer,
        }
        return self.devices.replicate_arrays(arrays)

    def _read_all_clips(self) -> Float[np.ndarray, "videos clips width"]:
        """Returns the clips of every video of the split."""
        clips = np.empty((len(self.split.video_ids), *self.video_shape), CLIP_DTYPE)

        def copy_video(video_index: int) -> None:
            clips[video_index] = self.read_clips([video_index])[0]

        list(parallel_map(copy_video, range(len(clips))))
        return clips


class _DiskCache:
    """Caches clips in a file, so that each machine parses and resamples a video only once.

    The file starts with one flag byte for each video, which is set after its clips are written.
    """

    def __init__(self, video_count: int) -> None:
        file = open_node_shared_file()
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        self._header_bytes = video_count
        self._cached_indices: set[int] = set()

    def read_into(self, video_index: int, clips: np.ndarray) -> bool:
        """Fills `clips` and returns True if the video at `video_index` is cached."""
        if video_index not in self._cached_indices:
            if os.pread(self._descriptor, 1, video_index) != b"\1":
                return False
            self._cached_indices.add(video_index)
        offset = self._header_bytes + video_index * clips.nbytes
        return os.preadv(self._descriptor, [clips.data], offset) > 0

    def write_clips(self, video_index: int, clips: np.ndarray) -> None:
        """Caches `clips`. If the disk is full, the video is read from the dataset again."""
        offset = self._header_bytes + video_index * clips.nbytes
        with contextlib.suppress(OSError):
            if os.pwrite(self._descriptor, clips.data, offset) == clips.nbytes:
                os.pwrite(self._descriptor, b"\1", video_index)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], prefetch_count: int | None = None
) -> Iterator[Result]:
    """Yields `function(item)` for each of `items` in order, computed in a thread pool.

    Threads suffice because file reads and NumPy release the GIL.

    Args:
        function: The function to apply.
        items: Its arguments.
        prefetch_count: The maximum number of results that are computed ahead of the consumer,
            with one thread each. If None, there is no limit, and one thread for each core.
    """
    if len(items) == 1:  # For a single query, a thread would only add latency.
        yield function(items[0])
        return
    with ThreadPoolExecutor(prefetch_count or min(count_usable_cores(), MAX_THREADS)) as pool:
        yield from pool.map(function, items, buffersize=prefetch_count)


def map_videos[Result](
    split: Split, function: Callable[[int, np.ndarray, np.ndarray], Result]
) -> list[tuple[np.ndarray, Result]]:
    """Applies `function` to each video that has labels. Every process of a job must call this.

    Each process reads one shard of the videos, and all processes get every result.

    Args:
        split: The split whose videos are read.
        function: Called as `function(video_index, frames, label_indices)`.

    Returns:
        The label indices and the result of each video, in order of video index.
    """
    labels_by_video = group_labels_by_video(split.video_index)
    video_indices = np.unique(split.video_index)
    local_indices = [video_indices[index] for index in get_local_shard(len(video_indices))]

    def process_video(video_index: int) -> Result:
        return function(video_index, split.frames(video_index), labels_by_video[video_index])

    local_results = list(parallel_map(process_video, local_indices))
    results = itertools.chain.from_iterable(all_gather_object(local_results))
    return [(labels_by_video[index], result) for index, result in zip(video_indices, results)]


def group_labels_by_video(video_indices: Int[np.ndarray, " labels"]) -> list[np.ndarray]:
    """Returns the label indices of each video, given each label's entry in `video_indices`."""
    boundaries = np.cumsum(np.bincount(video_indices))[:-1]
    return np.split(np.argsort(video_indices, kind="stable"), boundaries)


def _get_free_temporary_bytes() -> int:
    """Returns the free space of the temporary directory."""
    return shutil.disk_usage(tempfile.gettempdir()).free


def _get_device_memory_bytes() -> int:
    """Returns one device's memory. CPU devices divide the host's memory equally."""
    if memory_stats := jax.local_devices()[0].memory_stats():
        return memory_stats["bytes_limit"]
    return get_memory_limit_bytes() // jax.local_device_count()
