"""Turns a config into the values that a run trains with and stores in its manifest.

Training and a sweep's check for stale runs both call `resolve_config`, so they cannot disagree. JAX
is imported only to resolve `precision="auto"` for a run that has not started.
"""

import copy
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from core_jax.errors import UserError
from core_jax.schema import FORMAT_VERSION
from vidsift.config import validate_config
from vidsift.configs.common import build_common_defaults
from vidsift.label_defaults import apply_label_defaults
from vidsift.runs import migrations
from vidsift.runs.directory import RunDirectory, RunManifest, flatten_config, to_absolute_path
from vidsift.runs.user_code import serialize_config
from vidsift.sharing.directory import open_model_directory, pin_model_source
from vidsift.task_registry import get_task_name


class ResolvedConfig(NamedTuple):
    """The result of `resolve_config`.

    Attributes:
        values: The config as a nested dict. The user's classes and functions are still objects.
        format_version: The format of the run.
        stored_manifest: The manifest of the run that is reused or resumed, or None for a new run.
    """

    values: dict[str, Any]
    format_version: int
    stored_manifest: RunManifest | None


def resolve_config(
    config: ConfigDict,
    workdir: epath.PathLike | None,
    *,
    fresh: bool = False,
    format_version: int = FORMAT_VERSION,
) -> ResolvedConfig:
    """Validates `config`, and resolves every value that depends on the data or on a stored run.

    In order, it pins `init_from` to an absolute path or a Hub commit, applies the defaults for the
    type of the training labels, makes the other paths absolute, resolves `precision`, completes a
    built-in model's fields, restores the defaults with which a resumed or pretrained run was
    trained, and migrates the result to the run's format.

    Args:
        config: The requested config. It is not changed.
        workdir: The run directory, or None if there is none. If a run has started there, its
            format and defaults apply.
        fresh: Whether to ignore any run in `workdir`.
        format_version: The format of a new run.

    Raises:
        UserError: If `config` is invalid, or `init_from` is `workdir` itself.
    """
    validate_config(config.to_dict())
    run = None if workdir is None else RunDirectory(workdir)
    stored_manifest = None
    if run and not fresh and run.has_manifest and run.is_started:
        stored_manifest = run.read_manifest()
        format_version = stored_manifest.format_version
    if config.init_from:
        previous_source = stored_manifest.config["init_from"] if stored_manifest else ""
        config = copy.deepcopy(config)
        config.init_from = pin_model_source(config.init_from, previous_source)
        if run and open_model_directory(config.init_from).path == run.path:
            raise UserError("a run cannot start from itself. Choose another --workdir.")

    values = _order_fields(apply_label_defaults(config, format_version).to_dict())
    values = _resolve_paths(values)
    values = _resolve_precision(values, stored_manifest)
    values = _resolve_defaults(values, stored_manifest)
    values = migrations.migrate_config(values, format_version)
    return ResolvedConfig(values, format_version, stored_manifest)


def _order_fields(values: dict[str, Any]) -> dict[str, Any]:
    """Returns `values` with the common fields first, in the order in which `run.json` has them."""
    common_defaults = build_common_defaults()
    ordered = dict.fromkeys(common_defaults) | values
    for name, default in common_defaults.items():
        if isinstance(default, dict):
            ordered[name] = dict.fromkeys(default) | values[name]
    return ordered


def _resolve_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Returns `values` with absolute paths, so that `run.json` is valid in any directory."""
    resolved = values | {"data": to_absolute_path(values["data"])}
    review_path = values["labels"]["review"]
    if review_path:
        resolved["labels"] = values["labels"] | {"review": to_absolute_path(review_path)}
    return resolved


def _resolve_precision(
    values: dict[str, Any], stored_manifest: RunManifest | None
) -> dict[str, Any]:
    """Replaces `auto` by the precision of the resumed run, or else by that of the hardware."""
    if values["precision"] != "auto":
        return values
    if stored_manifest:
        return values | {"precision": stored_manifest.config["precision"]}
    from core_jax.kernels.precision import resolve_precision

    return values | {"precision": resolve_precision()}


def _resolve_defaults(
    values: dict[str, Any], stored_manifest: RunManifest | None
) -> dict[str, Any]:
    """Returns `values` with the defaults that the resumed run or the pretrained weights need."""
    pretrained_run = open_model_directory(values["init_from"]) if values["init_from"] else None
    pretrained_config = None
    if pretrained_run and pretrained_run.is_finished:
        pretrained_config = pretrained_run.read_manifest().config
    defaults = _get_current_defaults(values)
    stored_config = stored_manifest.config if stored_manifest else pretrained_config
    values = _complete_model_fields(values, defaults, stored_config)
    if pretrained_config:
        values = migrations.restore_previous_defaults(
            values, pretrained_config, defaults, field_prefixes=("model.", "clips")
        )
    if stored_manifest:
        features = migrations.get_format_features(stored_manifest.format_version)
        if not features.has_current_defaults:
            values = migrations.restore_previous_defaults(values, stored_manifest.config, defaults)
    return values


def _get_current_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the presets of the built-in model and method in `values`, by dotted field name."""
    module = importlib.import_module(f"vidsift.configs.{get_task_name(values['task'])}")
    model_name = migrations.get_builtin_model_name(serialize_config(values["model"]["name"]))
    method_name = serialize_config(values["method"]["name"])
    return (
        flatten_config(module.TASK_DEFAULTS)
        | flatten_config(module.MODEL_PRESETS.get(model_name, {}))
        | flatten_config(module.METHOD_PRESETS.get(method_name, {}))
    )


def _complete_model_fields(
    values: dict[str, Any], defaults: Mapping[str, Any], stored_config: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Adds each field of a built-in model that `values` lacks, so that the run records all.

    A field gets its current default, unless `stored_config` has the same model with the value that
    older runs used for an absent field.
    """
    model_name = serialize_config(values["model"]["name"])
    stored_fields = {}
    if stored_config and stored_config["model"]["name"] == model_name:
        stored_fields = stored_config["model"]
    preset_name = migrations.get_builtin_model_name(model_name)
    previous_defaults = migrations.UNRECORDED_MODEL_FIELDS.get(preset_name, {})

    model_fields = dict(values["model"])
    for field, default in defaults.items():
        group, _, name = field.partition(".")
        if group != "model" or name in model_fields:
            continue
        if name in previous_defaults and stored_fields.get(name) == previous_defaults[name]:
            model_fields[name] = previous_defaults[name]
        else:
            model_fields[name] = default

    # A user's subclass of a built-in model inherits its defaults, which are recorded too.
    model = values["model"]["name"]
    for name in migrations.get_unrecorded_inherited_fields(model):
        model_fields.setdefault(name, getattr(model, name))
    return values | {"model": model_fields}
