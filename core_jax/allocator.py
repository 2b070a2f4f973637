"""Tunes the C memory allocator and reads the process's memory limit. It does not import JAX."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import platform
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from core_jax.distributed.cluster import may_have_accelerators

# The fraction of the memory limit that is marked for transparent huge pages.
HUGE_PAGE_MEMORY_FRACTION = 0.25
PROCESS_CGROUPS_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# The parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


@functools.cache
def keep_freed_memory() -> None:
    """Configures glibc to reuse large freed blocks, and to back them with huge pages.

    On the CPU, XLA allocates a step's scratch space on every call. By default glibc returns such a
    block to the kernel, and the page faults on its next use can take as long as the arithmetic.

    This does nothing on a host with an accelerator, where the threads that feed the device would
    contend for a single heap.

    Call it before JAX starts its threads. A thread that has already allocated keeps its own arena,
    to which these settings do not apply.
    """
    if platform.libc_ver()[0] != "glibc" or may_have_accelerators():
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_ARENA_MAX, 1)
    # Mark the next region of the heap and free it. It uses no memory until it is written to.
    size = ctypes.c_size_t(int(HUGE_PAGE_MEMORY_FRACTION * get_memory_limit_bytes()))
    libc.valloc.restype = ctypes.c_void_p
    region = ctypes.c_void_p(libc.valloc(size))
    libc.madvise(region, size, mmap.MADV_HUGEPAGE)
    libc.free(region)


def get_memory_limit_bytes() -> int:
    """Returns the minimum of the physical memory and the limits of this process's cgroups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _iterate_cgroup_limit_paths():
        with contextlib.suppress(OSError, ValueError):  # The file is missing, or contains "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _iterate_cgroup_limit_paths() -> Iterator[Path]:
    """Yields the memory limit files of this process's cgroups and of all their ancestors.

    Slurm sets the limit on the job and the step, above the task's cgroup. In a container, the
    listed path may not exist, and the limit is at the root of the mount.
    """
    if not PROCESS_CGROUPS_PATH.exists():
        return
    for line in PROCESS_CGROUPS_PATH.read_text().splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers:  # cgroup v2.
            mount = CGROUP_ROOT
            filenames = ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount = CGROUP_ROOT / controllers
            filenames = ["memory.limit_in_bytes"]
        else:
            continue
        cgroup = PurePosixPath(cgroup_name.lstrip("/"))
        for ancestor, filename in itertools.product((cgroup, *cgroup.parents), filenames):
            yield mount / ancestor / filename
