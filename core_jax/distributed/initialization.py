"""Initializes JAX for a process: the compilation cache, and the connection to other hosts."""

import ipaddress
import os
import socket
import warnings

import jax
from jax._src import cloud_tpu_init
from jax.experimental import multihost_utils

from core_jax.distributed.cluster import get_local_gpu_ids, get_process_rank_and_count
from core_jax.errors import UserError
from core_jax.io.files import get_cache_directory

MAX_COMPILATION_CACHE_BYTES = 2**30
BIND_ADDRESS_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"


def enable_compilation_cache() -> None:
    """Enables the persistent compilation cache, unless the user has configured a directory.

    A multi-process job gets none by default. JAX writes the cache from process 0 alone, so with
    separate home directories that process would skip compilations and then wait for the others.
    """
    if jax.distributed.is_initialized() and jax.process_count() > 1:
        return
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory("xla")))
        jax.config.update("jax_compilation_cache_max_size", MAX_COMPILATION_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        # A full or read-only cache only causes recompilation.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def initialize_distributed(coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Connects to the job's other processes. It does nothing in a single-process job.

    Arguments that are None are detected from Slurm or from the TPU pod.

    Args:
        coordinator: The `HOST:PORT` on which process 0 listens.
        hosts: The number of processes.
        host: The rank of this process.

    Raises:
        UserError: If the arguments are invalid, or incomplete and cannot be detected.
    """
    process_index, process_count = get_process_rank_and_count(host, hosts)
    is_single_process = process_count == 1 and not coordinator
    # The environment of a Cloud TPU VM does not show whether it is in a pod, so JAX must query it.
    may_be_in_tpu_pod = not hosts and cloud_tpu_init.running_in_cloud_tpu_vm
    if is_single_process and not may_be_in_tpu_pod:
        return
    # The training loop handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    is_fully_specified = None not in (coordinator, hosts, host)
    bind_address = _get_bind_address(coordinator, process_index) if coordinator else None
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host,
            local_device_ids=get_local_gpu_ids(),
            cluster_detection_method="deactivate" if is_fully_specified else None,
            coordinator_bind_address=bind_address,
        )
    except ValueError as error:
        # A single process gets here on a TPU outside any cluster, such as a notebook's.
        if not is_single_process:
            raise UserError(f"{error} Give all of --coordinator, --hosts and --host.") from error


def _get_bind_address(coordinator: str, process_index: int) -> str | None:
    """Returns the address on which process 0 listens, or None to let JAX read its variable.

    It is `coordinator` itself: JAX's default exposes an unauthenticated service on every interface.
    """
    hostname, _, port = coordinator.rpartition(":")
    if not (hostname and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator={coordinator} must be HOST:PORT, such as 10.0.0.5:1234")
    if BIND_ADDRESS_VARIABLE in os.environ:
        return None
    hostname = hostname.strip("[]")
    if process_index != 0 or hostname == "localhost":
        return coordinator
    try:
        addresses = {str(entry[4][0]) for entry in socket.getaddrinfo(hostname, None)}
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"--coordinator={coordinator}: cannot resolve {hostname}: {error}"
        ) from None
    # Debian and Ubuntu map a machine's own name to 127.0.1.1 in /etc/hosts.
    is_loopback = all(ipaddress.ip_address(address).is_loopback for address in addresses)
    if is_loopback and hostname not in addresses:
        raise UserError(
            f"--coordinator={coordinator}: on host 0, {hostname} resolves to the loopback address "
            f"{min(addresses)}, which other machines cannot reach. Give host 0's network IP "
            f"address, or set {BIND_ADDRESS_VARIABLE}=0.0.0.0:{port}. For processes on one "
            f"machine, give localhost:{port}."
        )
    return coordinator


def initialize_independent_worker(hosts: int | None, host: int | None) -> tuple[int, int]:
    """Initializes a process that does one shard of a job on its own devices, without collectives.

    Args:
        hosts: The number of processes, or None to detect it.
        host: The rank of this process, or None to detect it.

    Returns:
        The rank of this process and the number of processes.
    """
    process_index, process_count = get_process_rank_and_count(host, hosts)
    if gpu_ids := get_local_gpu_ids():
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, gpu_ids)))
    if not cloud_tpu_init.running_in_cloud_tpu_vm:
        return process_index, process_count
    if process_count == 1 and not hosts:
        initialize_distributed(None, None, None)
        process_index = jax.process_index()
        process_count = jax.process_count()
        # Otherwise the processes that finish first would time out while waiting for host 0.
        jax.distributed.shutdown()
    else:
        # A pod's TPUs must start together, including those of a host that has no work.
        jax.local_devices()
    return process_index, process_count


def is_primary_host() -> bool:
    """Returns whether this is process 0, the only one that writes a run's results."""
    return jax.process_index() == 0


def sync_hosts(name: str) -> None:
    """Blocks until every process has reached the barrier called `name`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)
