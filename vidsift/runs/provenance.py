"""Collects the commit, library versions and hardware that a run records when it starts."""

import datetime
import json
import platform
import shutil
import subprocess
from importlib import metadata
from typing import Any

import jax

from vidsift.runs.source_digests import SOURCE_ROOT

RECORDED_LIBRARIES = ("vidsift", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def collect_provenance() -> dict[str, Any]:
    """Returns the current UTC time, vidsift's commit, library versions and hardware, for JSON."""
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": _find_commit(),
        "versions": {
            "python": platform.python_version(),
            **{library: metadata.version(library) for library in RECORDED_LIBRARIES},
        },
        "hardware": {
            "machine": platform.machine(),
            "device": jax.devices()[0].device_kind,
            "devices": jax.device_count(),
            "hosts": jax.process_count(),
        },
    }


def _find_commit() -> str | None:
    """Returns the commit of the checkout, or the one that pip installed from, or None."""
    if (SOURCE_ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        result = subprocess.run(command, cwd=SOURCE_ROOT, capture_output=True, text=True)
        return result.stdout.strip()
    direct_url = json.loads(metadata.distribution("vidsift").read_text("direct_url.json") or "{}")
    return direct_url.get("vcs_info", {}).get("commit_id")
