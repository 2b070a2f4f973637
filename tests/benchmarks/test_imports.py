"""Tests that the benchmarks' imports resolve, since few other tests load these modules."""

import importlib
import pkgutil

import pytest

import benchmarks


def test_every_benchmark_module_imports():
    for dependency in ("torch", "transformers", "playwright", "spacy"):
        pytest.importorskip(dependency, reason='needs the dev extra: pip install ".[dev]"')
    names = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    assert "benchmarks.speed.serve" in names
    for name in names:
        importlib.import_module(name)
