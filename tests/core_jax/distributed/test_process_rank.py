"""Tests where `get_process_rank_and_count` takes its values from."""

import pytest

from core_jax.distributed.cluster import get_process_rank_and_count
from core_jax.errors import UserError


def test_process_rank_prefers_arguments_then_slurm_then_tpu_variables(monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "one,two")
    monkeypatch.setenv("TPU_WORKER_ID", "1")
    assert get_process_rank_and_count() == (1, 2)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "3")
    assert get_process_rank_and_count() == (3, 4)
    assert get_process_rank_and_count(0, 1) == (0, 1)


def test_process_rank_rejects_an_index_without_a_count():
    with pytest.raises(UserError, match="give both"):
        get_process_rank_and_count(1, None)
