"""Computes a digest of a class or function that has no source file, as in a notebook.

A run cannot copy such a definition, but it can detect that the definition has changed. The digest
covers the bytecode, and the definitions and values that the bytecode refers to.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from vidsift.introspection.bytecode import find_global_names, normalize_bytecode
from vidsift.runs.source_digests import is_library_file


class DefinitionSummary(NamedTuple):
    """The result of `summarize_definition`.

    Attributes:
        digest: A hexadecimal digest of the code and values that are in no file.
        references: The modules, classes and functions with a file that this code refers to.
    """

    digest: str
    references: list[Any]


def is_interactive(module_name: str | None) -> bool:
    """Returns whether the code of `module_name` is from a cell, a prompt or a string."""
    module = sys.modules.get(module_name or "")
    if module is None:  # Code from `exec`, or from a module that has been unloaded.
        return True
    path = Path(getattr(module, "__file__", None) or "")
    if module_name == "__main__":  # The file of an installed program, such as a kernel, is not it.
        return path.suffix != ".py" or not path.is_file() or is_library_file(path)
    return module.__spec__ is None and path.suffix != ".py"


def summarize_definition(definition: Any) -> DefinitionSummary:
    """Returns the digest and the references of the class or function `definition`."""
    describer = _Describer()
    description = repr(describer.describe_value(definition))
    return DefinitionSummary(hashlib.sha256(description.encode()).hexdigest(), describer.references)


class _Describer:
    """Converts objects to nested lists whose `repr` is the same in every process."""

    def __init__(self) -> None:
        self.references: list[Any] = []
        # Holds each visited object, so that its `id` is not reused.
        self._visited: dict[int, tuple[int, Any]] = {}

    def describe_value(self, value: Any) -> Any:
        """Returns the description of `value`. An object of an unknown type has only its type."""
        if value is None or isinstance(value, int | float | complex | str | bytes | range | Path):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe_value(type(value)), *map(self.describe_value, value)]
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = (len(self._visited), value)
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        match value:
            case ModuleType():
                self.references.append(value)
                return value.__name__
            case type():
                return self._describe_class(value)
            case FunctionType():
                return self._describe_function(value)
            case MethodType():
                return self.describe_value((value.__func__, value.__self__))
            case functools.partial():
                return self.describe_value((value.func, value.args, value.keywords))
            case property():
                return self.describe_value(value.fget)
            case functools.cached_property():
                return self.describe_value(value.func)
            case list():
                return list(map(self.describe_value, value))
            case set() | frozenset():
                return sorted(repr(_Describer().describe_value(member)) for member in value)
            case Mapping() | ConfigDict():
                return list(map(self.describe_value, value.items()))
            case np.dtype():
                return str(value)
        if hasattr(type(value), "__array__"):
            with contextlib.suppress(TypeError, RuntimeError):  # A PRNG key, or a deleted array.
                array = np.asarray(value)
                content = b"" if array.dtype.hasobject else array.tobytes()
                return [array.shape, str(array.dtype), hashlib.sha256(content).hexdigest()]
        return self._describe_instance(value)

    def _describe_instance(self, value: Any) -> Any:
        description = [self.describe_value(type(value))]
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, staticmethod | classmethod) or "__wrapped__" in attributes:
            description.append(self.describe_value(value.__wrapped__))  # As from `jax.jit`.
        elif dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            description += [self.describe_value(getattr(value, name, None)) for name in names]
        elif isinstance(value, SimpleNamespace) or is_interactive(type(value).__module__):
            description.append(self.describe_value(attributes))
        elif isinstance(value, np.ufunc):
            description.append(value.__name__)
        return description

    def _describe_class(self, cls: type) -> Any:
        if not is_interactive(cls.__module__):
            self.references.append(cls)
            return cls.__qualname__
        # Python and Flax add special attributes, such as the line number and the docstring.
        members = {
            name: member
            for name, member in sorted(vars(cls).items())
            if not name.startswith("__") or (inspect.isfunction(member) and "annotate" not in name)
        }
        return self.describe_value((cls.__name__, cls.__bases__, members))

    def _describe_function(self, function: FunctionType) -> Any:
        captured_values = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is not assigned.
                captured_values.append(cell.cell_contents)
        # `functools.wraps` copies `__module__`, so only the globals show whose code this is.
        if not is_interactive(function.__globals__.get("__name__")):
            if hasattr(function, "__wrapped__"):
                return self.describe_value(function.__wrapped__)
            self.references.append(function)
            return self.describe_value((function.__qualname__, captured_values))
        global_names = sorted(find_global_names(function.__code__) & function.__globals__.keys())
        global_values = [function.__globals__[name] for name in global_names]
        values = (function.__defaults__, function.__kwdefaults__, captured_values, global_values)
        return [normalize_bytecode(function.__code__), self.describe_value(values)]
