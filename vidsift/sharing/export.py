"""Writes a finished run as a model to share: its weights, a config, a model card and its code."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from core_jax.errors import UserError
from core_jax.io import files
from core_jax.packages import is_builtin_module
from vidsift.runs.directory import RunDirectory, RunManifest, flatten_config
from vidsift.runs.loading import TASK_ARRAYS_KEY, StoredRun, read_stored_run
from vidsift.runs.outputs import open_run_dataset
from vidsift.runs.source_digests import compute_source_digest
from vidsift.runs.user_code import DEFINITION_KEY_PREFIX
from vidsift.sharing.directory import (
    MODEL_CARD_FILENAME,
    ExportDirectory,
    HubReference,
    require_not_export,
)
from vidsift.sharing.encoders import list_encoder_names, remove_encoder_paths
from vidsift.sharing.model_card import collect_scores, render_model_card
from vidsift.sharing.redaction import PathRedactor, redact_categories
from vidsift.sharing.weights import save_safetensors

# The entries of a run's provenance that say nothing about its machine or its user.
EXPORTED_PROVENANCE_KEYS = ("commit", "versions")

logger = logging.getLogger(__name__)


def export_run(run: epath.PathLike, out: epath.PathLike) -> epath.Path:
    """Exports a finished run, without local paths or video ids. It runs none of the run's code.

    Args:
        run: The run directory.
        out: A directory that has none of the export's files. It may have others, as a cloned
            repository does.

    Returns:
        The path of the export, which serves wherever a run does.

    Raises:
        UserError: If `run` is not a finished run or lacks its model's code, or if `out` holds a
            run or one of the files.
    """
    require_not_export(run, "another export")
    if HubReference.parse(out):
        raise UserError(f"--out {out}: export to a directory, and upload that with `hf upload`")
    run_directory = RunDirectory(run)
    export = ExportDirectory(out)
    stored = read_stored_run(run, {})
    manifest = run_directory.read_manifest()
    _require_stored_definitions(manifest)
    component_modules = [name.partition(":")[0] for name in _list_component_names(stored.config)]
    has_user_code = not all(map(is_builtin_module, component_modules))
    code_filenames = run_directory.list_user_code_files() if has_user_code else []
    _require_unused_paths(export, code_filenames)

    recorded_paths = [stored.config["data"], stored.config["init_from"], str(run_directory.path)]
    recorded_paths += [stored.config["labels"]["review"], str(Path.home())]
    redactor = PathRedactor([*recorded_paths, *list_encoder_names(stored.metadata)])
    sources = {
        name: redactor.redact_source((run_directory.path / name).read_bytes(), name)
        for name in code_filenames
    }
    manifest = dataclasses.replace(
        manifest,
        config=redactor.redact_values(_clear_local_fields(stored.config), "config"),
        dataset_metadata=remove_encoder_paths(stored.metadata),
        provenance={key: manifest.provenance.get(key) for key in EXPORTED_PROVENANCE_KEYS},
        code=_select_code_digests(manifest.code, component_modules, sources),
    )
    inputs = _build_inputs(run_directory, stored, redactor, has_user_code)
    weights = dict(stored.variables)
    if inputs["task"].get("arrays"):
        weights[TASK_ARRAYS_KEY] = inputs["task"].pop("arrays")
    scores = collect_scores(run_directory)
    parameter_count = run_directory.read_cost().parameter_count
    card = render_model_card(manifest, scores, bool(component_modules), parameter_count)

    save_safetensors(export.weights_path, weights)
    for name, source in sources.items():
        files.write_bytes(export.path / name, source)
    files.write_text(export.path / MODEL_CARD_FILENAME, card)
    metrics = {split_scores.split_name: split_scores.metrics for split_scores in scores}
    export.write_config_file(manifest, {"metrics": metrics, "inputs": inputs})

    _log_requirements(manifest, code_filenames)
    return export.path


def _list_component_names(config: Mapping[str, Any]) -> list[str]:
    """Returns each `module:name` that loading the model of `config` imports."""
    values = [config["task"], *flatten_config(config["model"]).values()]
    return [value for value in values if re.fullmatch(r"[\w.]+:[\w.<>]+", str(value))]


def _require_stored_definitions(manifest: RunManifest) -> None:
    """Raises `UserError` if loading the model needs a definition that cannot be imported."""
    for name in _list_component_names(manifest.config):
        if "<" in name or DEFINITION_KEY_PREFIX + name in manifest.code:
            raise UserError(
                f"{name} is not defined at the top level of a .py file, so an export could not be "
                "loaded. Define it there, and train again."
            )


def _select_code_digests(
    digests: Mapping[str, str], component_modules: list[str], sources: Mapping[str, bytes]
) -> dict[str, str]:
    """Returns the run's code `digests` that loading needs to recognize the model's components.

    Those of vidsift's other files are left out, since each new version would be reported as a
    change. The user's files get the digests of their redacted `sources`.
    """
    if not component_modules:
        return {}
    selected = {}
    for name, digest in digests.items():
        module_name = name.removesuffix(".py").replace("/", ".")
        if module_name in component_modules or not is_builtin_module(module_name):
            selected[name] = compute_source_digest(sources[name]) if name in sources else digest
    return selected


def _log_requirements(manifest: RunManifest, code_filenames: list[str]) -> None:
    """Logs what the export needs that its author must check, or share separately."""
    if code_filenames:
        filenames = ", ".join(code_filenames)
        logger.info("The model needs your code. Before you share it, read %s.", filenames)
    for name in list_encoder_names(manifest.dataset_metadata):
        if name.startswith("./"):
            logger.warning("The encoder %s is a local directory. Share it separately.", name)


def _require_unused_paths(export: ExportDirectory, code_filenames: list[str]) -> None:
    """Raises `UserError` if writing `export` would replace a file, or mix it with other code."""
    if export.path.exists() and not export.path.is_dir():
        raise UserError(f"{export.path} is a file. Choose another --out.")
    paths = [export.manifest_path, export.weights_path, export.path / MODEL_CARD_FILENAME]
    paths += [export.path / name.partition("/")[0] for name in code_filenames]
    paths.append(RunDirectory(export.path).manifest_path)
    for path in paths:
        if path.exists():
            raise UserError(f"{path} exists. Choose another --out.")


def _clear_local_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Returns `config` without the fields that refer to its user's files and accounts."""
    init_from = config["init_from"] if HubReference.parse(config["init_from"]) else ""
    labels = config["labels"] | {"review": ""}
    return config | {"data": "", "init_from": init_from, "labels": labels, "trackers": []}


def _build_inputs(
    run: RunDirectory, stored: StoredRun, redactor: PathRedactor, has_user_code: bool
) -> dict[str, Any]:
    """Returns the content of a current `inputs.json`, without the ids of the training videos."""
    field_specs = {}
    for name, spec in stored.preprocessor.field_specs.items():
        if not spec["categories"]:
            field_specs[name] = spec
        elif has_user_code:  # No built-in model or task reads a column of texts.
            logger.info("The export lists the values of the annotation column %r.", name)
            categories = redact_categories(spec["categories"], stored.training_video_ids, redactor)
            field_specs[name] = spec | {"categories": categories}
    task_arguments = dict(stored.task_arguments)
    if has_user_code:
        for name in task_arguments.keys() - {"answers", "arrays"}:
            task_arguments[name] = redactor.redact_values(task_arguments[name], f"task.{name}")
    preprocessor = dataclasses.replace(stored.preprocessor, field_specs=field_specs)
    return {
        "task": task_arguments,
        "preprocessor": preprocessor.to_json(),
        "digests": sorted(_get_training_digests(run, stored) - {""}),
    }


def _get_training_digests(run: RunDirectory, stored: StoredRun) -> frozenset[str]:
    """Returns the training videos' digests. For formats 1 to 3, it reads them from the dataset."""
    if stored.training_video_digests or not stored.training_video_ids:
        return stored.training_video_digests
    try:
        digests = open_run_dataset(run).split("train").get_digests()
    except UserError as error:
        logger.warning("The export cannot detect its training videos in a test set: %s", error)
        return frozenset()
    return frozenset(digests[video] for video in stored.training_video_ids & digests.keys())
