"""The environment, markers and fixtures that all tests share."""

import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

# JAX reads these variables when it starts. The sharding tests need several simulated devices.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Tolerances assume float32 on every processor. A test of bfloat16 requests it explicitly.
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "float32")
# The test models are tiny, so compilation takes more time than execution.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# The pytest workers already occupy all cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Tracing allocates millions of objects, which would trigger frequent collections.
gc.set_threshold(100_000, 20, 20)
# Workers and subprocesses inherit one temporary compilation cache, and leave the user's untouched.
COMPILATION_CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", COMPILATION_CACHE.name)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

TESTS_DIRECTORY = Path(__file__).parent
RESEARCH_DATA_DIRECTORY = TESTS_DIRECTORY.parents[1] / "shared" / "data"
MARKED_DIRECTORIES = ("integration", "browser")


def pytest_itemcollected(item):
    """Marks each test in one of `MARKED_DIRECTORIES` with the name of that directory."""
    directory_name = item.path.relative_to(TESTS_DIRECTORY).parts[0]
    if directory_name in MARKED_DIRECTORIES:
        item.add_marker(directory_name)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The directory of the unpacked research data: `charades/`, `formats/` and `videos/`."""
    if not RESEARCH_DATA_DIRECTORY.is_dir():
        pytest.skip("needs the research-only data: cp -r YOUR_COPY ../shared/data")
    session_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session_directory = session_directory.parent
    directory = session_directory / "shared"
    with FileLock(directory.with_suffix(".lock")):  # The first worker unpacks it for all.
        if not (directory / "videos").exists():
            script = RESEARCH_DATA_DIRECTORY / "unpack.py"
            subprocess.run([sys.executable, script, directory], check=True)
            (directory / "videos").symlink_to(RESEARCH_DATA_DIRECTORY / "videos")
    return directory


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    """The path of a tiny dataset for each task, with the splits `train` and `test`."""
    from tests.helpers.tiny_runs import write_learnable_dataset

    return {
        task: write_learnable_dataset(tmp_path_factory.mktemp(task), task)
        for task in ("moments", "qa")
    }


@pytest.fixture(scope="module")
def private_caches(tmp_path_factory):
    """Redirects vidsift's caches to a temporary directory for one test module."""
    from core_jax.distributed import initialization

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(initialization, "enable_compilation_cache", lambda: None)
        yield
