"""Tests the memory limit against mock cgroup files."""

import pytest

from core_jax import allocator
from core_jax.io import files


@pytest.mark.parametrize(
    ("cgroups", "limit_files", "expected_bytes"),
    [
        (
            "0::/slurm/job_7/step_0/user/task_0",
            {
                "slurm/job_7/memory.max": "9000",
                "slurm/job_7/step_0/user/memory.max": "5000",
                "slurm/job_7/step_0/user/task_0/memory.max": "max",
                "slurm/job_8/memory.max": "1",
            },
            5000,
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": "7000",
                "memory/slurm/job_7/step_0/memory.limit_in_bytes": "9223372036854771712",
            },
            7000,
        ),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {"memory.max": "max", "memory.high": "2000"}, 2000),
        ("0::/", {"memory.max": "max"}, 10_000),
    ],
)
def test_memory_limit_is_minimum_over_cgroup_ancestors(
    cgroups, limit_files, expected_bytes, tmp_path, monkeypatch
):
    for name, content in {"cgroup": cgroups, **limit_files}.items():
        files.write_text(tmp_path / name, content + "\n")
    monkeypatch.setattr(allocator, "PROCESS_CGROUPS_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(allocator, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(allocator.os, "sysconf", lambda name: 100)  # 100 pages of 100 bytes.
    assert allocator.get_memory_limit_bytes() == expected_bytes
