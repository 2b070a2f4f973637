"""Compares an imported module with its source file, which may have been edited since the import.

Python does not keep the source that it imported. The comparison is therefore between the file and
the loaded functions, literal defaults and literal constants.
"""

import ast
import contextlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FunctionType
from typing import Any

from vidsift.introspection.bytecode import iterate_code_objects, normalize_bytecode

# Appended to a run's copy of a file that is not the code that trained. It changes the digest, so
# the run is not mistaken for a result of that file.
MISMATCH_FOOTER = b"""

__import__("warnings").warn(f"The run was trained with an earlier version of {__name__}.")
"""
_LITERAL_TYPES = (bool, int, float, str)


class LoadedFile:
    """The content of a module's file at the time of construction.

    Args:
        path: The source file.
        module_name: The name of its module, which need not be imported yet. If it is empty, the
            file is not expected to change, and is never compared.
        definitions: Objects by name that replace those of the module in comparisons, since a class
            that was imported before a reload remains the old one.

    Attributes:
        path: The source file.
        content: The content to record. It ends in `MISMATCH_FOOTER` if it is not the loaded code.
    """

    def __init__(
        self, path: Path, module_name: str = "", definitions: Mapping[str, Any] | None = None
    ) -> None:
        self.path = path
        self.content = path.read_bytes()
        self._module_name = module_name
        self._module = sys.modules.get(module_name)
        self._spec = getattr(self._module, "__spec__", None)
        self._definitions = dict(definitions or {})
        if not self._is_loaded(self.content):
            self.content += MISMATCH_FOOTER

    def is_edited(self) -> bool:
        """Returns whether the file on disk differs from the code that was imported."""
        return self._module is not None and self._read_file() != self.content

    def is_reloaded(self) -> bool:
        """Returns whether the module has loaded a newer version of the file than `content`."""
        source = self._read_file()
        if source == self.content:
            return False
        # A module that is imported inside a function may have been imported at any time since.
        if self._module is None or self._module.__spec__ is not self._spec:
            return True
        # IPython's autoreload replaces the code of functions without importing the module again.
        is_outdated = self.content.endswith(MISMATCH_FOOTER) or not self._is_loaded(self.content)
        return is_outdated and self._is_loaded(source)

    def _read_file(self) -> bytes:
        can_change = self._module_name and self.path.is_file()
        return self.path.read_bytes() if can_change else self.content

    def _is_loaded(self, source: bytes) -> bool:
        """Returns False if the module is known to have other code than `source`."""
        # Another loader, such as pytest's, may rewrite the code.
        if not self._module or type(self._module.__loader__) is not SourceFileLoader:
            return True
        try:
            comparison = _SourceComparison(source, self._module.__file__ or "")
        except SyntaxError:
            return False
        return comparison.matches_body(comparison.tree.body, vars(self._module) | self._definitions)


class _SourceComparison:
    """Compares the statements of `source` with the objects that were loaded from `filename`."""

    def __init__(self, source: bytes, filename: str) -> None:
        self.tree = ast.parse(source)
        self._filename = filename
        module_code = compile(self.tree, filename, "exec", dont_inherit=True)
        self._code_objects = list(iterate_code_objects(module_code))
        self._mutated_names = set()
        for node in ast.walk(self.tree):
            match node:
                case ast.Global(names=names):
                    self._mutated_names.update(names)
                case ast.Attribute(attr=name, ctx=ast.Store()):
                    self._mutated_names.add(name)

    def matches_body(self, body: Sequence[ast.stmt], namespace: Mapping[str, Any]) -> bool:
        """Returns whether the last statement of `body` that binds each name fits its value."""
        statements: dict[str, ast.stmt] = {}
        for statement in body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                statements[statement.name] = statement
                continue
            for node in ast.walk(statement):
                match node:
                    case ast.Name(id=name, ctx=ast.Store()):
                        statements[name] = statement
                    case ast.alias():
                        statements[node.asname or node.name] = statement
        return all(
            self._matches_statement(statements[name], namespace[name])
            for name in (statements.keys() & namespace.keys()) - self._mutated_names
        )

    def _matches_statement(self, statement: ast.stmt, value: Any) -> bool:
        match statement:
            case ast.Assign(targets=[ast.Name()]) | ast.AnnAssign():
                return _matches_literal(statement.value, value)
            case ast.ClassDef() if isinstance(value, type):
                return self.matches_body(statement.body, vars(value))
            case ast.FunctionDef():
                function = _unwrap_function(value)
                if inspect.isfunction(function) and function.__code__.co_filename == self._filename:
                    return self._matches_function(statement, function)
        return True

    def _matches_function(self, statement: ast.FunctionDef, function: FunctionType) -> bool:
        code = function.__code__
        candidates = [other for other in self._code_objects if other.co_name == code.co_name]
        if normalize_bytecode(code) not in map(normalize_bytecode, candidates):
            return False
        is_decorator_result = code.co_name != statement.name
        defaults = function.__defaults__ or ()
        return is_decorator_result or all(map(_matches_literal, statement.args.defaults, defaults))


def _unwrap_function(function: Any) -> Any:
    """Returns the innermost function that the decorated `function` calls.

    IPython's autoreload replaces a wrapper's `__wrapped__`, but not the function in its closure.
    """
    while hasattr(function, "__wrapped__"):
        inner_function = function.__wrapped__
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError, AttributeError):  # Empty, or not a function.
                captured = cell.cell_contents
                if captured is not function and captured.__qualname__ == function.__qualname__:
                    inner_function = captured
        function = inner_function
    return function


def _matches_literal(expression: ast.expr | None, value: Any) -> bool:
    """Returns False if `expression` and `value` are different literals."""
    if not isinstance(expression, ast.Constant) or type(value) not in _LITERAL_TYPES:
        return True
    return expression.value is None or expression.value == value
