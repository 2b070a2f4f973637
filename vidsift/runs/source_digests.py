"""Finds the source files that a module depends on, and computes a digest of each one's behavior.

Imports are found by parsing, so no module is executed. Digests are stored in runs, so the output
of `normalize_ast` is part of the file format. This module does not import JAX.
"""

import ast
import functools
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterator
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from core_jax.packages import BUILTIN_PACKAGES

SOURCE_ROOT = Path(__file__).parents[2]  # The directory that contains vidsift's packages.
# This package has no digests, because a run records a config's values instead.
CONFIGS_PACKAGE = "vidsift.configs"
_STANDARD_LIBRARY_DIRECTORY = sysconfig.get_path("stdlib")


@functools.lru_cache(maxsize=512)
def compute_source_digest(source: bytes) -> str:
    """Returns a 16-digit hexadecimal digest of the Python code `source`.

    It ignores comments, docstrings, formatting and the config values that `get_config` assigns.
    """
    try:
        content = repr(normalize_ast(ast.parse(source))).encode()
    except SyntaxError:
        content = source
    return hashlib.sha256(content).hexdigest()[:16]


@functools.cache  # The code that this process runs does not change if the file is edited later.
def read_builtin_source(relative_path: str) -> bytes:
    """Returns the content of vidsift's file at `relative_path`, or no bytes if it is missing."""
    path = SOURCE_ROOT / relative_path
    return path.read_bytes() if path.is_file() else b""


def find_transitive_imports(
    module_name: str,
    module_path: Path,
    should_follow: Callable[[str, str], bool] = lambda importer, imported: True,
) -> dict[str, Path]:
    """Returns the paths of a module and of all that it imports at any depth, by module name.

    The standard library and installed packages other than vidsift's are excluded.

    Args:
        module_name: The dotted name of the first module.
        module_path: Its source file.
        should_follow: Returns whether to include an import, given the names of the importing and
            the imported module.
    """
    module_paths = {module_name: module_path}
    pending_names = [module_name]
    while pending_names:
        importer = pending_names.pop()
        for imported in _iterate_imported_names(importer, module_paths[importer]):
            if imported in module_paths or not should_follow(importer, imported):
                continue
            if path := _find_module_path(imported):
                module_paths[imported] = path
                pending_names.append(imported)
    return module_paths


def is_library_file(path: Path) -> bool:
    """Returns whether `path` is in the standard library or in a directory that pip installs to."""
    return path.is_relative_to(_STANDARD_LIBRARY_DIRECTORY) or any(
        map(_has_installed_packages, path.parents)
    )


def get_module_relative_path(module_name: str, module_path: Path) -> str:
    """Returns `module_path`, the file of `module_name`, relative to its entry in `sys.path`."""
    suffix = "/__init__.py" if module_path.name == "__init__.py" else ".py"
    return module_name.replace(".", "/") + suffix


def normalize_ast(node: Any) -> Any:
    """Returns the syntax tree `node` as nested tuples and lists, without docstrings.

    Empty fields are omitted, because each Python version adds some. In a `get_config` function,
    plain assignments to config fields are omitted too.
    """
    match node:
        case list():
            return [normalize_ast(child) for child in node if not _is_constant_statement(child)]
        case ast.FunctionDef(name="get_config", body=[*body, ast.Return(ast.Name(id=config_name))]):
            return normalize_ast(
                [statement for statement in body if not _assigns_field(statement, config_name)]
            )
        case ast.AST():
            fields = [
                (name, normalize_ast(value))
                for name, value in ast.iter_fields(node)
                if value is not None and value != []
            ]
            return type(node).__name__, *fields
    return node


def _is_constant_statement(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _assigns_field(statement: ast.stmt, config_name: str) -> bool:
    """Returns whether `statement` only sets config fields, whose values a run compares directly."""
    if not isinstance(statement, ast.Assign):
        return False
    field_prefixes = (f"{config_name}.", f"{config_name}[")
    has_code = any(isinstance(node, ast.Lambda | ast.Call) for node in ast.walk(statement))
    return not has_code and all(
        ast.unparse(target).startswith(field_prefixes) for target in statement.targets
    )


@functools.cache
def _has_installed_packages(directory: Path) -> bool:
    if directory.name in ("site-packages", "dist-packages"):
        return True
    return str(directory) in sys.path and any(directory.glob("*.dist-info"))


def _find_module_path(module_name: str) -> Path | None:
    """Returns the source file of vidsift's or the user's module, and None for any other name."""
    package_name, *submodule_names = module_name.split(".")
    if package_name in BUILTIN_PACKAGES:
        # A top-level `__init__` computes nothing, and that of `vidsift` imports the inference API.
        if not submodule_names or module_name.startswith(CONFIGS_PACKAGE):
            return None
        path = SOURCE_ROOT.joinpath(package_name, *submodule_names)
        return next(filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py")), None)
    if package_name in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(package_name)
    except ImportError, ValueError:
        return None
    for submodule_name in submodule_names:
        spec = _find_submodule_spec(spec, submodule_name)
    if spec is None or not spec.origin:
        return None
    path = Path(spec.origin)
    return path if path.suffix == ".py" and not is_library_file(path) else None


def _find_submodule_spec(package_spec: ModuleSpec | None, name: str) -> ModuleSpec | None:
    """Returns the spec of the submodule `name`, without executing its package."""
    if package_spec is None:
        return None
    for directory in package_spec.submodule_search_locations or ():
        if spec := FileFinder(directory, (SourceFileLoader, [".py"])).find_spec(name):
            return spec
    return None


def _iterate_imported_names(module_name: str, module_path: Path) -> Iterator[str]:
    """Yields each absolute name that may be a module which this one imports, and its packages."""
    is_package = module_path.name == "__init__.py"
    package_name = module_name if is_package else module_name.rpartition(".")[0]
    for imported in (module_name, *_parse_imported_names(module_path.read_bytes())):
        if package_name or not imported.startswith("."):
            parts = importlib.util.resolve_name(imported, package_name).split(".")
            for length in range(1, len(parts) + 1):
                yield ".".join(parts[:length])


@functools.lru_cache(maxsize=512)
def _parse_imported_names(source: bytes) -> list[str]:
    """Returns the names in the import statements and constant dynamic imports of `source`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom(module=module, level=level):
                prefix = "." * level + (f"{module}." if module else "")
                names += [prefix + alias.name for alias in node.names]
            case ast.Call(func=function, args=[ast.Constant(value=str(name))]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    names.append(name)
    return names
