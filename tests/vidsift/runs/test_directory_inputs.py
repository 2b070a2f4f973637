"""Tests the checksum of a run's `inputs.json`."""

import pytest

from core_jax.errors import UserError
from vidsift.runs.directory import RunDirectory


def test_read_inputs_detects_changed_digit(tmp_path):
    run = RunDirectory(tmp_path)
    run.write_inputs({"scale": (0.25, 1.0), "videos": ["é"]})
    assert run.read_inputs() == {"scale": [0.25, 1.0], "videos": ["é"]}
    run.inputs_path.write_text(run.inputs_path.read_text().replace("0.25", "0.35"))
    with pytest.raises(UserError, match=r"inputs\.json is damaged \(its checksum"):
        run.read_inputs()
