"""Checks the structure that docs/architecture.md describes, including that of `configs/`."""

import ast
import collections
import graphlib
from pathlib import Path

import pytest

from core_jax.packages import BUILTIN_PACKAGES

ROOT = Path(__file__).parents[1]
MAX_MODULES_PER_PACKAGE = 16


@pytest.fixture(scope="module")
def module_paths():
    """The source file of each module, by its installed name."""
    paths = {}
    for directory in (*BUILTIN_PACKAGES, "configs"):
        prefix = "vidsift." if directory == "configs" else ""
        for path in (ROOT / directory).rglob("*.py"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            paths[prefix + name.removesuffix(".__init__")] = path
    return paths


def list_imported_modules(path, module_names):
    """Returns the members of `module_names` that `path` imports, inside functions too."""
    imported = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported.add(submodule if submodule in module_names else node.module)
    return imported & module_names


def test_modules_have_no_import_cycle(module_paths):
    graph = {
        name: list_imported_modules(path, set(module_paths)) for name, path in module_paths.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises on a cycle.
    assert order.index("vidsift.configs.common") < order.index("vidsift.config")


def test_class_names_are_unique(module_paths):
    counts = collections.Counter(
        node.name
        for path in module_paths.values()
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in counts.items() if count > 1] == []


def test_packages_are_small(module_paths):
    counts = collections.Counter(
        path.parent for path in module_paths.values() if not path.stem.startswith("__")
    )
    assert [package for package, count in counts.items() if count > MAX_MODULES_PER_PACKAGE] == []
