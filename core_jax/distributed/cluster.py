"""Reads a process's rank, GPUs and cores from the cluster environment. It does not import JAX."""

import glob
import os
import re
from importlib.util import find_spec

from core_jax.errors import UserError


def get_process_rank_and_count(
    host: int | None = None, hosts: int | None = None
) -> tuple[int, int]:
    """Returns this process's rank and the number of processes in the job.

    Without arguments they come from Slurm or from a GKE TPU pod, and are (0, 1) elsewhere.

    Args:
        host: The value of `--host`: the rank.
        hosts: The value of `--hosts`: the number of processes.

    Raises:
        UserError: If only one argument is set, or `host` is out of range.
    """
    if host is not None or hosts is not None:
        if host is None or hosts is None or not 0 <= host < hosts:
            raise UserError("give both --hosts N and --host I, with I from 0 to N - 1")
        return host, hosts
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_STEP_NUM_TASKS"])
    tpu_hostnames = os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")
    if len(tpu_hostnames) > 1:
        return int(os.environ["TPU_WORKER_ID"]), len(tpu_hostnames)
    return 0, 1


def get_local_gpu_ids() -> list[int] | None:
    """Returns the visible GPUs that belong to this Slurm task, or None to let JAX choose.

    JAX's default is the GPU numbered `SLURM_LOCALID`. That GPU does not exist under
    `--gpus-per-task=1`, and it leaves the others idle if a task has several.
    """
    if "SLURM_STEP_NUM_TASKS" not in os.environ or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    visible_count = count_visible_gpus()
    if not visible_count:
        return None
    node_task_count = _count_slurm_tasks_on_node()
    local_rank = int(os.environ["SLURM_LOCALID"])
    # The value may include a GPU type, as in "h100:2".
    requested_count = int(os.environ.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2])
    if visible_count < node_task_count or visible_count <= requested_count:
        return list(range(visible_count))  # Slurm exposes only this task's GPUs.
    gpus_per_task = requested_count or visible_count // node_task_count
    return list(range(local_rank * gpus_per_task, (local_rank + 1) * gpus_per_task))


def _count_slurm_tasks_on_node() -> int:
    """Parses a layout such as "4(x2),3", which means 4, 4 and 3 tasks, for this node's count."""
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", os.environ["SLURM_STEP_NUM_TASKS"])
    task_counts = []
    for task_count, node_count in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        task_counts += [int(task_count)] * int(node_count or 1)
    return task_counts[int(os.environ.get("SLURM_NODEID", 0))]


def count_visible_gpus() -> int:
    """Returns the number of GPUs in `CUDA_VISIBLE_DEVICES` or, if it is unset, in `/dev`."""
    device_list = os.environ.get("CUDA_VISIBLE_DEVICES")
    if device_list is None:
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return sum(name not in ("", "-1", "NoDevFiles") for name in device_list.split(","))


def may_have_accelerators() -> bool:
    """Returns whether JAX could use a TPU or a GPU, without initializing JAX."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return False
    if find_spec("libtpu"):
        return True
    return bool(find_spec("jax_plugins")) and count_visible_gpus() > 0


def count_usable_cores() -> int:
    """Returns the number of cores in this process's affinity mask, which Slurm may restrict."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
