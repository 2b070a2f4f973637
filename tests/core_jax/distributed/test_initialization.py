"""Tests process startup on clusters. JAX's initialization and name resolution are mocked."""

from types import SimpleNamespace
from unittest import mock

import jax
import pytest

from core_jax.distributed import initialization
from core_jax.distributed.initialization import (
    initialize_distributed,
    initialize_independent_worker,
)
from core_jax.errors import UserError


@pytest.fixture
def mock_jax(monkeypatch):
    """A mock that records the calls that would initialize or configure JAX."""
    recorder = mock.Mock()
    monkeypatch.setattr(jax.distributed, "initialize", recorder.initialize)
    monkeypatch.setattr(jax.distributed, "shutdown", recorder.shutdown)
    monkeypatch.setattr(jax.config, "update", recorder.update_config)
    return recorder


@pytest.fixture
def cloud_tpu_vm(monkeypatch):
    monkeypatch.setattr(initialization.cloud_tpu_init, "running_in_cloud_tpu_vm", True)


@pytest.fixture
def mock_resolver(monkeypatch):
    def resolve_hostname(hostname, port):
        if hostname == "typo":
            raise OSError("Name or service not known")
        address = {"debian": "127.0.1.1", "node0": "10.0.0.5"}.get(hostname, hostname)
        return [(None, None, None, "", (address, 0))]

    monkeypatch.setattr(initialization.socket, "getaddrinfo", resolve_hostname)
    monkeypatch.delenv(initialization.BIND_ADDRESS_VARIABLE, raising=False)


@pytest.fixture(
    params=[
        ("3", "4(x2)", 3, "1", [0]),  # --gpus-per-task=1
        ("0", "4(x2)", 3, None, [0]),  # --gpu-bind=single:1
        ("0,1,2,3", "4(x2)", 3, None, [3]),  # --gpus-per-node=4
        ("0,1,2,3", "4(x2)", 3, "1", [3]),  # --gpus-per-task=1 --gpu-bind=none
        ("2,3", "2(x2)", 1, "h100:2", [0, 1]),
        ("0,1,2,3", "1(x2)", 0, None, [0, 1, 2, 3]),
        ("0,1,2,3", "4,2", 1, None, [2, 3]),
        ("", "4(x2)", 3, None, None),
    ],
    ids=str,
)
def slurm_task(request, monkeypatch):
    """The environment of task 5 of 8, on the second node of a Slurm step."""
    visible_devices, tasks_per_node, local_rank, gpus_per_task, expected_gpu_ids = request.param
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "5")
    monkeypatch.setenv("SLURM_NODEID", "1")
    monkeypatch.setenv("SLURM_LOCALID", str(local_rank))
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", tasks_per_node)
    if gpus_per_task:
        monkeypatch.setenv("SLURM_GPUS_PER_TASK", gpus_per_task)
    return SimpleNamespace(expected_gpu_ids=expected_gpu_ids)


def test_independent_worker_selects_slurm_task_gpus(slurm_task, mock_jax):
    assert initialize_independent_worker(None, None) == (5, 8)
    expected_calls = []
    if slurm_task.expected_gpu_ids:
        device_list = ",".join(map(str, slurm_task.expected_gpu_ids))
        expected_calls.append(mock.call.update_config("jax_cuda_visible_devices", device_list))
    assert mock_jax.mock_calls == expected_calls


def test_initialize_distributed_selects_slurm_task_gpus(slurm_task, mock_jax):
    initialize_distributed(None, None, None)
    assert mock_jax.initialize.call_args.kwargs["local_device_ids"] == slurm_task.expected_gpu_ids


def test_initialize_distributed_skips_single_process(mock_jax):
    initialize_distributed(None, None, None)
    mock_jax.initialize.assert_not_called()


def test_initialize_distributed_skips_explicit_single_tpu_host(cloud_tpu_vm, mock_jax):
    initialize_distributed(None, 1, 0)
    mock_jax.initialize.assert_not_called()


def test_initialize_distributed_tolerates_tpu_outside_cluster(cloud_tpu_vm, mock_jax):
    mock_jax.initialize.side_effect = ValueError("coordinator_address should be defined.")
    initialize_distributed(None, None, None)
    mock_jax.initialize.assert_called_once()


def test_independent_worker_queries_rank_in_tpu_pod(cloud_tpu_vm, mock_jax, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 2)
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    assert initialize_independent_worker(None, None) == (2, 4)
    mock_jax.initialize.assert_called_once()
    mock_jax.shutdown.assert_called_once()


def test_independent_worker_starts_tpus_of_gke_pod(cloud_tpu_vm, mock_jax, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", mock_jax.local_devices)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "one,two")
    monkeypatch.setenv("TPU_WORKER_ID", "1")
    assert initialize_independent_worker(None, None) == (1, 2)
    assert mock_jax.mock_calls == [mock.call.local_devices()]


@pytest.mark.parametrize("coordinator", ["node0:12", "localhost:12", "127.0.0.1:12", "[::1]:12"])
def test_initialize_distributed_binds_to_coordinator(coordinator, mock_jax, mock_resolver):
    initialize_distributed(coordinator, 2, 0)
    assert mock_jax.initialize.call_args.kwargs["coordinator_bind_address"] == coordinator


@pytest.mark.parametrize(
    ("coordinator", "message"),
    [
        ("debian:12", r"resolves to the loopback address 127\.0\.1\.1"),
        ("typo:12", "cannot resolve typo"),
        ("node0", "must be HOST:PORT"),
    ],
)
def test_initialize_distributed_rejects_unreachable_address(
    coordinator, message, mock_jax, mock_resolver
):
    with pytest.raises(UserError, match=message):
        initialize_distributed(coordinator, 2, 0)
    mock_jax.initialize.assert_not_called()


def test_initialize_distributed_defers_to_bind_address_variable(
    mock_jax, mock_resolver, monkeypatch
):
    monkeypatch.setenv(initialization.BIND_ADDRESS_VARIABLE, "10.0.0.5:12")
    initialize_distributed("debian:12", 2, 0)
    assert mock_jax.initialize.call_args.kwargs["coordinator_bind_address"] is None


@pytest.mark.parametrize("process_count", [1, 2])
def test_default_compilation_cache_needs_single_process(process_count, monkeypatch):
    mock_module = mock.Mock(process_count=lambda: process_count)
    mock_module.config.values = {"jax_compilation_cache_dir": None}
    monkeypatch.setattr(initialization, "jax", mock_module)
    initialization.enable_compilation_cache()
    assert mock_module.config.update.called == (process_count == 1)
