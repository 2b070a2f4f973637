"""Tests source digests and the search for imported modules."""

import pytest

from vidsift.runs.source_digests import compute_source_digest, find_transitive_imports

CONFIG_SOURCE = b"""
from vidsift.configs import qa
from nets.mean import Mean

def get_config():
    config = qa.get_config()
    config.model = {"name": Mean}
    config.epochs, config.devices = 2, 1
    return config
"""


def compute_digest_with_statement(statement):
    return compute_source_digest(CONFIG_SOURCE.replace(b"return", statement + b"\n    return"))


def test_source_digest_matches_stored_runs():
    assert compute_source_digest(CONFIG_SOURCE) == "d968d7bfe629236c"


def test_source_digest_ignores_config_values():
    assert compute_digest_with_statement(b"config.seed = 4") == compute_source_digest(CONFIG_SOURCE)


@pytest.mark.parametrize("statement", [b"Mean.gain = 4", b"config.loss.name = lambda x, y: x"])
def test_source_digest_includes_other_statements_of_get_config(statement):
    assert compute_digest_with_statement(statement) != compute_source_digest(CONFIG_SOURCE)


def test_source_digest_distinguishes_int_from_float():
    assert compute_source_digest(b"x = 1") != compute_source_digest(b"x = 1.0")


def test_find_transitive_imports_skips_libraries_on_import_path(tmp_path, monkeypatch):
    (tmp_path / "target/library-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "target/library.py").touch()
    (tmp_path / "layers.py").touch()
    (tmp_path / "net.py").write_text("import library, layers, json, numpy")
    for directory in (tmp_path, tmp_path / "target"):
        monkeypatch.syspath_prepend(directory)
    assert set(find_transitive_imports("net", tmp_path / "net.py")) == {"net", "layers"}
