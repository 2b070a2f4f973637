"""Records the code that a run depends on, and detects later changes to it.

A manifest has a digest of each source file, both vidsift's and the user's. The user's files are
also copied into the run directory. This module does not import JAX.
"""

import dataclasses
import hashlib
import json
import logging
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from core_jax.errors import UserError
from core_jax.io import files
from core_jax.packages import is_builtin_module
from vidsift.runs import migrations, source_digests, user_code
from vidsift.runs.directory import (
    USER_CODE_NAMES,
    USER_CONFIG_FILENAME,
    USER_MODULES_DIRNAME,
    RunDirectory,
    RunManifest,
)
from vidsift.runs.source_digests import compute_source_digest
from vidsift.runs.source_usage import normalize_reachable_code

UNRECORDED_CODE_DESCRIPTION = "vidsift itself (a run of format 1 does not say which files it used)"
OTHER_VERSION_DESCRIPTION = "vidsift itself (another version)"
# The key in the provenance of a run that was resumed with changed code. It lists the files.
CODE_CHANGED_MIDWAY_KEY = "code_changed_midway"
MAX_REPORTED_FILES = 8

logger = logging.getLogger(__name__)


def compute_builtin_code_digests(task: Any, *components: Any) -> dict[str, str]:
    """Returns a digest of each of vidsift's files that training imports, by relative path.

    Imports are followed to any depth from `vidsift.training`, the task and `components`. The task's
    other models, losses and methods are left out unless another module imports them.

    Args:
        task: The run's `Task` instance.
        *components: The model class, loss function and method that the run uses.
    """
    root_modules = {"vidsift.training"}
    root_modules.update(component.__module__ for component in (*components, *type(task).__mro__))
    registered = (*task.models.values(), *task.losses.values(), *task.methods.values())
    unused_modules = {component.__module__ for component in registered} - root_modules

    def should_follow(importer: str, module_name: str) -> bool:
        is_only_registered = importer.endswith(".task") and module_name in unused_modules
        return is_builtin_module(module_name) and not is_only_registered

    module_paths: dict[str, Path] = {}
    for root in filter(is_builtin_module, root_modules):
        root_path = Path(sys.modules[root].__file__ or "")
        module_paths |= source_digests.find_transitive_imports(root, root_path, should_follow)
    file_names = sorted(
        source_digests.get_module_relative_path(name, path) for name, path in module_paths.items()
    )
    return {name: _compute_builtin_digest(name) for name in file_names}


def compute_user_code_digests(sources: Mapping[str, bytes], format_version: int) -> dict[str, str]:
    """Returns a digest of each of `sources` by file name, as `format_version` records them."""
    digests = {name: compute_source_digest(source) for name, source in sources.items()}
    has_code_digests = migrations.get_format_features(format_version).has_code_digests
    if not has_code_digests and USER_CONFIG_FILENAME in sources:
        file_hash = hashlib.sha256(sources[USER_CONFIG_FILENAME]).hexdigest()
        digests[migrations.FORMAT_1_CONFIG_DIGEST_KEY] = file_hash
    return digests


def record_code(run: RunDirectory, manifest: RunManifest, config: Mapping[str, Any]) -> None:
    """Copies the user's files into `run`, and updates its digests if the code has changed.

    Args:
        run: A locked run that has a manifest. If it resumes with code that behaves differently, its
            provenance lists the changed files from then on.
        manifest: The manifest with the current digests.
        config: The requested config, with its classes and functions.
    """
    stored = run.read_manifest()
    if find_changed_files(stored, manifest.code):
        provenance = dict(stored.provenance)
        changed_files = find_effective_changes(stored, run, config)
        if changed_files:
            earlier_changes = provenance.get(CODE_CHANGED_MIDWAY_KEY, [])
            provenance[CODE_CHANGED_MIDWAY_KEY] = sorted({*earlier_changes, *changed_files})
        run.write_manifest(dataclasses.replace(stored, code=manifest.code, provenance=provenance))
    for name, source in user_code.collect_user_sources(config).items():
        if _is_copied_file(name):
            files.write_bytes(run.path / name, source)


def find_changed_files(stored: RunManifest, user_digests: Mapping[str, str]) -> dict[str, str]:
    """Returns the current digest of each recorded file whose digest has changed.

    Args:
        stored: The manifest with the recorded digests.
        user_digests: The current digests of the user's files. Any that it lacks are not compared.
    """
    current_digests = {
        name: _compute_builtin_digest(name) for name in stored.code if _is_builtin_file(name)
    }
    current_digests.update(user_digests)
    return {
        name: current_digests[name]
        for name, stored_digest in stored.code.items()
        if current_digests.get(name, stored_digest) != stored_digest
    }


def find_effective_changes(
    stored: RunManifest, run: RunDirectory, config: Mapping[str, Any]
) -> dict[str, str]:
    """Returns `find_changed_files`, less the user's files in which only unused definitions differ.

    Args:
        stored: The manifest with the recorded digests.
        run: The run that has the copies of the user's files from that time.
        config: The requested config, with its classes and functions.
    """
    sources = user_code.collect_user_sources(config)
    user_digests = compute_user_code_digests(sources, stored.format_version)
    changed_files = find_changed_files(stored, user_digests)
    if not any(map(_is_copied_file, changed_files)):
        return changed_files
    copies = {
        name: (run.path / name).read_bytes()
        for name in run.list_user_code_files()
        if name in stored.code
    }
    if any(compute_source_digest(copy) != stored.code[name] for name, copy in copies.items()):
        return changed_files  # An edited copy does not show what the run was trained with.

    current_sources = {name: source for name, source in sources.items() if _is_copied_file(name)}
    configs = [stored.config, user_code.serialize_config(config)]
    root_names = re.findall(r"\w+", json.dumps(configs, ensure_ascii=False))
    user_modules = {
        Path(name.split("/")[1]).stem for name in (*copies, *current_sources) if "/" in name
    }
    stored_trees = normalize_reachable_code(copies, root_names, user_modules)
    current_trees = normalize_reachable_code(current_sources, root_names, user_modules)
    return {
        name: digest
        for name, digest in changed_files.items()
        if name not in stored_trees or repr(stored_trees[name]) != repr(current_trees[name])
    }


def format_changed_files(
    changed_files: Mapping[str, str], config: Mapping[str, Any] | None = None
) -> str:
    """Returns the names of `changed_files` for a message, with the user's files first.

    If one of vidsift's files no longer exists, the run is from a version with another layout, and
    one phrase replaces the list of vidsift's files.

    Args:
        changed_files: The result of `find_changed_files` or `find_effective_changes`.
        config: The requested config, from which the original name of the config file is taken.
    """
    names = []
    for name in changed_files:
        if name == USER_CONFIG_FILENAME:
            names.append(f"its config file {user_code.get_config_filename(config or {})}".strip())
        elif not _is_builtin_file(name):
            names.append(name.removeprefix(f"{USER_MODULES_DIRNAME}/"))
    builtin_names = list(filter(_is_builtin_file, changed_files))
    if all((source_digests.SOURCE_ROOT / name).is_file() for name in builtin_names):
        names += builtin_names
    else:
        names.append(OTHER_VERSION_DESCRIPTION)
    description = ", ".join(names[:MAX_REPORTED_FILES])
    if len(names) > MAX_REPORTED_FILES:
        description += f" and {len(names) - MAX_REPORTED_FILES} more"
    return description


def require_same_code(
    run: RunDirectory, config: Mapping[str, Any], allow_code_change: bool
) -> None:
    """Checks that the code of `run` is unchanged, before the run is reused or resumed.

    Args:
        run: A run that has started.
        config: The requested config, with its classes and functions.
        allow_code_change: Whether a change is only a warning.

    Raises:
        UserError: If the code has changed and `allow_code_change` is False.
    """
    stored = run.read_manifest()
    changed_files = find_effective_changes(stored, run, config)
    if changed_files:
        description = format_changed_files(changed_files, config)
        message = f"the code of {run.path} has changed since it was trained: {description}"
        if not allow_code_change:
            raise UserError(
                f"{message}. Train it again with --fresh, or keep its weights and checkpoints "
                "with --allow-code-change (in Python, fresh=True or allow_code_change=True)."
            )
        logger.warning("Warning: %s", message)
    elif not stored.has_builtin_code_digests:
        logger.warning(
            "Warning: %s is from an earlier version of %s", run.path, UNRECORDED_CODE_DESCRIPTION
        )


def _compute_builtin_digest(file_name: str) -> str:
    return compute_source_digest(source_digests.read_builtin_source(file_name))


def _is_copied_file(file_name: str) -> bool:
    """Returns whether `file_name` is one of the user's files, of which the run has a copy."""
    return file_name.partition("/")[0] in USER_CODE_NAMES


def _is_builtin_file(file_name: str) -> bool:
    """Returns whether `file_name` is inside one of vidsift's packages, other than its configs."""
    dotted_name = file_name.replace("/", ".")
    return (
        is_builtin_module(dotted_name)
        and not dotted_name.startswith(source_digests.CONFIGS_PACKAGE)
        and ".." not in file_name
    )
