"""Loads the user's config files, collects the sources that they use, and imports a run's copies.

A config may hold the user's own classes and functions. A run stores them as `module:name`, with a
copy of their source files, so that it can be loaded where the originals are missing or changed. Of
a definition with no file, as in a notebook, it stores only a digest.
"""

import contextlib
import functools
import hashlib
import importlib
import logging
import re
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from core_jax.errors import UserError
from core_jax.io import files
from core_jax.packages import is_builtin_module
from vidsift.introspection.definitions import is_interactive, summarize_definition
from vidsift.introspection.loaded_files import LoadedFile
from vidsift.runs import source_digests
from vidsift.runs.directory import (
    EXECUTION_ONLY_FIELDS,
    USER_CONFIG_FILENAME,
    USER_MODULES_DIRNAME,
    USER_SCRIPT_FILENAME,
    RunDirectory,
    flatten_config,
)
from vidsift.sharing.directory import open_model_directory

# The module name of a loaded config file is this prefix and a hash of its path and content.
USER_MODULE_PREFIX = "vidsift_config_"
# The first path component of a source that is recorded by digest but not copied, as a library's is.
INSTALLED_SOURCE_PREFIX = "installed"
# This prefix and a component's name are the key of the digest of a definition that has no file.
DEFINITION_KEY_PREFIX = "the definition of "
# The file name in a run directory of each module that is loaded by path instead of by import.
_FILENAMES_BY_MODULE = {
    USER_CONFIG_FILENAME: USER_CONFIG_FILENAME,
    "__main__": USER_SCRIPT_FILENAME,
}

# The path and content, at import time, of each module that the last config file imported.
_imported_sources: dict[str, tuple[Path, bytes]] = {}
# The directories that `load_config_file` has added to `sys.path`.
_added_import_paths: list[str] = []
# The runs whose copies of the user's code are being imported.
_importing_runs: list[RunDirectory] = []
# The files of each class, function or module, by their keys in `RunManifest.code`. `load_config`
# fills this, so a later edit is not mistaken for loaded code.
_loaded_files: dict[Any, dict[str, LoadedFile]] = {}

logger = logging.getLogger(__name__)


def load_config_file(path: Path) -> ModuleType:
    """Executes the config or sweep file at `path`, which may import modules in its directory.

    Raises:
        UserError: If `path` is not a file.
    """
    if not path.is_file():
        raise UserError(f"{path}: no such config file")
    path = path.resolve()
    is_run_copy = (
        path.name == USER_CONFIG_FILENAME and open_model_directory(path.parent).has_manifest
    )
    import_path = str(path.parent / USER_MODULES_DIRNAME if is_run_copy else path.parent)
    has_edited_module = any(
        not module_path.is_file() or module_path.read_bytes() != source
        for module_path, source in _imported_sources.values()
    )
    if has_edited_module or import_path not in sys.path:
        _unload_user_modules()
    if import_path not in sys.path:
        _added_import_paths.append(import_path)
        sys.path.append(import_path)  # Last, so that none of the user's files shadows a library.
    importlib.invalidate_caches()

    preloaded_names = set(sys.modules)
    module = _execute_file(path)
    for name, module_path in source_digests.find_transitive_imports(module.__name__, path).items():
        if name not in preloaded_names and not is_builtin_module(name):
            _imported_sources.setdefault(name, (module_path, module_path.read_bytes()))
    return module


def serialize_config(value: Any) -> Any:
    """Returns the config or config value `value` for JSON, with callables as `module:name`."""
    if isinstance(value, Mapping) and "trackers" in value:
        value = {**value, "trackers": ()}  # They are not part of the run, and may be any object.
    return _serialize_value(value)


def _serialize_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _serialize_value(child) for name, child in value.items()}
    if isinstance(value, tuple | list):
        return [_serialize_value(child) for child in value]
    return get_component_name(value) if callable(value) else value


def get_component_name(component: Any) -> str:
    """Returns the `module:name` under which `run.json` stores the class or function `component`.

    Raises:
        UserError: If `component` has no qualified name, as a `functools.partial` has none.
    """
    if not hasattr(component, "__qualname__"):
        raise UserError(
            "a config takes a named class or function, not an instance of "
            f"{type(component).__name__}, which cannot be saved with the run. Pass the arguments "
            'of a model, loss or method as fields, as in config.model = {"name": Net, "width": 8}. '
            "In any other field, use a function that calls the instance."
        )
    return f"{_get_stored_module_name(component.__module__)}:{component.__qualname__}"


def get_config_filename(config: Mapping[str, Any]) -> str:
    """Returns the name of the config file that defines a class or function of `config`, or ""."""
    for component in _get_components(config).values():
        module_name = component.__module__
        if module_name.startswith(USER_MODULE_PREFIX) and module_name in sys.modules:
            return Path(sys.modules[module_name].__file__ or "").name
    return ""


def collect_user_sources(config: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns the sources that the classes and functions of `config` depend on.

    The keys are those of `RunManifest.code`. For the user's files they are paths in the run.
    """
    sources: dict[str, bytes] = {}
    for field, component in _get_components(config).items():
        key = DEFINITION_KEY_PREFIX + get_component_name(component)
        sources |= {name: file.content for name, file in _collect_files(component).items()}
        if _has_no_file(component):
            # All lambdas have the same name.
            sources[key] = sources.get(key, b"") + _format_definition_digest(component)
        # A closure, as from `make_loss(0.3)`, has a parameter that is in no field and no module.
        cells = getattr(component, "__closure__", None) or ()
        captured_values = [
            cell.cell_contents
            for cell in cells
            if isinstance(cell.cell_contents, int | float | str)
        ]
        if captured_values:
            sources[f"the values held by {field}"] = f"held = {captured_values}".encode()
    return sources


def warn_about_unsaved_code(config: Mapping[str, Any]) -> None:
    """Logs a warning for each class or function of `config` that a run cannot save or load."""
    edited_paths: set[Path] = set()
    for field, component in _get_components(config).items():
        name = get_component_name(component).partition(":")[2]
        if problem := _describe_saving_problem(field, component):
            logger.warning(
                "Warning: config.%s, %s, %s. Define it at the top level of a .py file, and import "
                "it from there. In a notebook, `%%%%writefile FILE.py` writes a cell to a file.",
                field,
                name,
                problem,
            )
        loaded_files = _collect_files(component).values()
        edited_paths.update(file.path for file in loaded_files if file.is_edited())
    for path in sorted(edited_paths):
        logger.warning(
            "Warning: %s differs from the code that was imported from it, and the run uses the "
            "imported code. To use the file, call `importlib.reload` on its module and set the "
            "config again, or restart Python.",
            path,
        )


def require_no_import_in_progress() -> None:
    """Raises `UserError` if the caller is running as part of the import of a run's code."""
    if _importing_runs:
        raise UserError(
            f"the code of {_importing_runs[-1].path} starts training when it is imported. "
            'Put that under `if __name__ == "__main__":`.'
        )


class StoredUserCode:
    """A run's copy of the user's code.

    Args:
        run: The run that has the copy.
        is_trusted: Whether the code may be executed.
    """

    def __init__(self, run: RunDirectory, is_trusted: bool) -> None:
        self._run = run
        self._is_trusted = is_trusted
        self._modules: dict[str, ModuleType] = {}

    def load_component(self, name: str) -> Any:
        """Returns the class or function for a `name` like `module:name`, or a built-in name as is.

        Raises:
            UserError: If `name` needs the run's code, and that is untrusted or fails to import.
        """
        module_name, _, qualified_name = name.rpartition(":")
        if not module_name:
            return name
        if not self._is_trusted:
            raise UserError(
                f"{self._run.path} uses {name}, and loading that runs its author's code. If you "
                "trust it, add --trust-code (in Python, trust_code=True)."
            )
        definition_digest = self._code_digests.get(DEFINITION_KEY_PREFIX + name)
        _importing_runs.append(self._run)
        try:
            with self.activate_modules():
                module = self._import_module(module_name)
                component = functools.reduce(getattr, qualified_name.split("."), module)
        except (ImportError, AttributeError, SyntaxError, OSError) as error:
            cause = str(error)
            if "<" in qualified_name:
                cause = "it is a lambda, or is defined inside a function"
            elif definition_digest:
                cause = "its definition was in no file. Execute that in this process first"
            raise UserError(f"{self._run.path}: {name} cannot be loaded: {cause}") from error
        finally:
            _importing_runs.pop()
        if definition_digest and definition_digest != source_digests.compute_source_digest(
            _format_definition_digest(component)
        ):
            logger.warning(
                "Warning: the definition of %s has changed since %s was trained. The run has no "
                "copy, so it uses the current one.",
                name,
                self._run.path,
            )
        return component

    def load_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a stored config group, such as `model`, with its classes and functions loaded.

        Raises:
            UserError: If `load_component` raises it for one of `fields`.
        """
        return {
            field: self.load_component(value)
            if field == "name" or self._is_component_name(value)
            else value
            for field, value in fields.items()
        }

    def _is_component_name(self, value: Any) -> bool:
        """Returns whether `value` is a `module:name` whose code the run records, and not text."""
        if not (isinstance(value, str) and re.fullmatch(r"[\w.]+:[\w.<>]+", value)):
            return False
        module_name = value.partition(":")[0]
        module_path = module_name.replace(".", "/")
        keys = {DEFINITION_KEY_PREFIX + value, _FILENAMES_BY_MODULE.get(module_name)}
        for directory in ("", f"{USER_MODULES_DIRNAME}/", f"{INSTALLED_SOURCE_PREFIX}/"):
            keys |= {f"{directory}{module_path}.py", f"{directory}{module_path}/__init__.py"}
        return not keys.isdisjoint(self._code_digests)

    @functools.cached_property
    def _code_digests(self) -> dict[str, str]:
        return self._run.read_manifest().code

    @contextlib.contextmanager
    def activate_modules(self) -> Iterator[None]:
        """Makes `import` find the run's copies, inside the context.

        Loaded modules of the same names, such as a newer version of the model, are restored after.
        """
        if not self._is_trusted or not (self._run.path / USER_MODULES_DIRNAME).exists():
            yield
            return
        import_path = self._local_directory / USER_MODULES_DIRNAME
        package_names = {path.stem for path in import_path.iterdir()}

        def pop_loaded_modules() -> dict[str, ModuleType]:
            names = [name for name in sys.modules if name.partition(".")[0] in package_names]
            return {name: sys.modules.pop(name) for name in names}

        shadowed_modules = pop_loaded_modules()
        sys.modules.update(self._modules)
        sys.path.insert(0, str(import_path))
        try:
            yield
        finally:
            sys.path.remove(str(import_path))
            self._modules = pop_loaded_modules()
            sys.modules.update(shadowed_modules)

    def _import_module(self, module_name: str) -> ModuleType:
        filename = _FILENAMES_BY_MODULE.get(module_name)
        if filename is None or (filename == USER_SCRIPT_FILENAME and self._can_use_main_module()):
            return importlib.import_module(module_name)
        return _execute_file(self._local_directory / filename)

    def _can_use_main_module(self) -> bool:
        """Returns whether the running script equals the run's copy, or the run has no copy."""
        copy_path = self._run.path / USER_SCRIPT_FILENAME
        if not copy_path.exists():
            return True
        main_path = Path(getattr(sys.modules["__main__"], "__file__", ""))
        return main_path.is_file() and main_path.read_bytes() == copy_path.read_bytes()

    @functools.cached_property
    def _local_directory(self) -> Path:
        """A temporary copy of the code. Python cannot import from a bucket, and writes caches."""
        self._temporary_directory = tempfile.TemporaryDirectory()
        directory = Path(self._temporary_directory.name)
        for name in self._run.list_user_code_files():
            files.write_bytes(directory / name, (self._run.path / name).read_bytes())
        return directory


def _get_components(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the classes and functions of `config` that affect its results, by dotted field."""
    return {
        field: value
        for field, value in flatten_config(config).items()
        if callable(value) and field not in EXECUTION_ONLY_FIELDS
    }


def _has_no_file(component: Any) -> bool:
    """Returns whether `component` was defined interactively. An unloaded module has had a file."""
    return component not in _loaded_files and is_interactive(component.__module__)


def _is_importable(component: Any) -> bool:
    """Returns whether the module of `component` has, or had when loaded, an object of its name."""
    first_name = component.__qualname__.partition(".")[0]
    module = sys.modules.get(component.__module__)
    return "<" not in component.__qualname__ and (module is None or hasattr(module, first_name))


def _format_definition_digest(component: Any) -> bytes:
    """Returns the Python statement that is recorded in place of the source of `component`."""
    return f"digest = {summarize_definition(component).digest!r}\n".encode()


def _describe_saving_problem(field: str, component: Any) -> str:
    """Returns what a run cannot do with `component`, the value of `field`, or "" if nothing."""
    is_needed_for_loading = field == "task" or field.startswith("model.")
    if is_needed_for_loading and not _is_importable(component):
        return (
            "cannot be imported by its name, as it is a lambda or was created inside a function. "
            "The run will train, but `vidsift.load` and the commands that predict will not open it"
        )
    if not _has_no_file(component):
        return ""
    problem = "is not defined in a file, so the run cannot store its code. The run will train, but "
    if is_needed_for_loading:
        return (
            f"{problem}the commands that predict will not open it, and `vidsift.load` will only "
            "in a process that has executed the same definition"
        )
    return f"{problem}resuming or repeating it will need the same definition"


def _collect_files(definition: Any) -> dict[str, LoadedFile]:
    """Returns the files that a class, function or module depends on, as `_read_files` does.

    For a definition with no file, they are the user's files that it refers to.
    """
    if not isinstance(definition, ModuleType) and _has_no_file(definition):
        references = filter(_is_in_user_file, summarize_definition(definition).references)
        return {
            name: file
            for files_by_name in map(_collect_files, references)
            for name, file in files_by_name.items()
        }
    loaded_files = _loaded_files.get(definition)
    if loaded_files is None or any(file.is_reloaded() for file in loaded_files.values()):
        # The files of a module that has been unloaded cannot be found again.
        _loaded_files[definition] = _read_files(definition) or loaded_files or {}
    return _loaded_files[definition]


def _get_module_name(definition: Any) -> str:
    return definition.__name__ if isinstance(definition, ModuleType) else definition.__module__


def _get_source_path(module_name: str) -> Path | None:
    """Returns the Python file of the loaded module `module_name`, or None if it has none."""
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    return path if path.suffix == ".py" and path.is_file() else None


def _is_in_user_file(definition: Any) -> bool:
    module_name = _get_module_name(definition)
    path = _get_source_path(module_name)
    return bool(
        path and not (source_digests.is_library_file(path) or is_builtin_module(module_name))
    )


def _read_files(definition: Any) -> dict[str, LoadedFile]:
    """Returns the file of a class, function or module, and those that it imports at any depth."""
    module_name = _get_module_name(definition)
    module_path = _get_source_path(module_name)
    if module_path is None:
        return {}
    if source_digests.is_library_file(module_path) and not is_builtin_module(module_name):
        relative_path = source_digests.get_module_relative_path(module_name, module_path)
        return {f"{INSTALLED_SOURCE_PREFIX}/{relative_path}": LoadedFile(module_path)}

    loaded_files = {}
    for name, path in source_digests.find_transitive_imports(module_name, module_path).items():
        relative_path = source_digests.get_module_relative_path(name, path)
        if is_builtin_module(name):
            loaded_files[relative_path] = LoadedFile(path)
            continue
        relative_path = f"{USER_MODULES_DIRNAME}/{relative_path}"
        definitions = {}
        if name == module_name:
            relative_path = _FILENAMES_BY_MODULE.get(_get_stored_module_name(name), relative_path)
            definitions = {getattr(definition, "__qualname__", ""): definition}
        loaded_files[relative_path] = LoadedFile(path, name, definitions)
    return loaded_files


def _get_stored_module_name(module_name: str) -> str:
    return USER_CONFIG_FILENAME if module_name.startswith(USER_MODULE_PREFIX) else module_name


def _execute_file(path: Path) -> ModuleType:
    """Returns the module for the file at `path`, which is executed once per path and content."""
    source = path.read_bytes()
    name = USER_MODULE_PREFIX + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        sys.modules[name] = module
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _unload_user_modules() -> None:
    """Unloads the last config's modules, so that edited ones or those of the same names load."""
    for name in _imported_sources:
        sys.modules.pop(name, None)
    _imported_sources.clear()
    sys.path[:] = [path for path in sys.path if path not in _added_import_paths]
    _added_import_paths.clear()
