"""Tests that training configures the allocator before JAX starts its threads."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import pathlib, resource, sys

import jax
import numpy as np

from tests.helpers.tiny_runs import train_tiny_run

train_tiny_run("qa", sys.argv[1], pathlib.Path(sys.argv[2]), epochs=1)
step = jax.jit(lambda x: (x @ x.T) @ x * 0)  # It needs 100 MB of scratch space, or 24,000 pages.
x = np.zeros((5000, 8), np.float32)
page_fault_counts = []
for _ in range(9):
    previous_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    x = step(x).block_until_ready()
    page_fault_counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - previous_count)
print(np.median(page_fault_counts))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_training_process_reuses_scratch_memory(datasets, tmp_path, request):
    command = [sys.executable, "-c", PROGRAM, datasets["qa"], tmp_path / "run"]
    median_page_faults = float(subprocess.check_output(command, cwd=request.config.rootpath))
    assert median_page_faults < 2000
