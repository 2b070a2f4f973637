"""Tests the provenance that a run records."""

import subprocess
from pathlib import Path

import pytest

from vidsift.runs.provenance import collect_provenance

REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.mark.skipif(not (REPOSITORY_ROOT / ".git").exists(), reason="needs a checkout: git clone")
def test_collect_provenance_records_checkout_commit():
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=REPOSITORY_ROOT, text=True)
    assert collect_provenance()["commit"].removesuffix("-dirty") == head.strip()
