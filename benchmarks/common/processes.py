"""Measures the wall time and peak memory of a Python subprocess."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class ResourceUsage(NamedTuple):
    """The resources that a subprocess used.

    Attributes:
        seconds: The wall time.
        peak_gib: The peak resident memory. It is at least that of the parent process, so callers
            generate large inputs in a separate process.
    """

    seconds: float
    peak_gib: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_gib:.2f} GiB"


def measure_process(arguments: list[str], working_directory: Path) -> ResourceUsage:
    """Runs Python with `arguments` in `working_directory`, and exits with its log if it fails."""
    log_path = working_directory / "log"
    with log_path.open("w+") as log_file:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=working_directory, stdout=log_file, stderr=log_file
        )
        _, exit_status, usage = os.wait4(process.pid, 0)
        if exit_status:
            sys.exit(f"{shlex.join(arguments)} failed:\n{log_path.read_text()}")
    return ResourceUsage(time.perf_counter() - start_time, usage.ru_maxrss / 2**20)
