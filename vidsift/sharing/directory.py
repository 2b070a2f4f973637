"""Opens a model wherever it is stored: in a run, in an export or on the Hugging Face Hub.

`ExportDirectory` reads an export through the interface of `RunDirectory`, so the code that loads a
model does not distinguish the two. This module does not import JAX.
"""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from core_jax.data.migrations import parse_dataset_metadata, require_supported_version
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.schema import FORMAT_VERSION
from vidsift.runs import migrations
from vidsift.runs.directory import (
    USER_CONFIG_FILENAME,
    USER_MODULES_DIRNAME,
    USER_SCRIPT_FILENAME,
    RunDirectory,
    RunManifest,
    to_absolute_path,
)
from vidsift.task_registry import TASK_REGISTRY

HUB_SCHEME = "hf://"
EXPORT_CONFIG_FILENAME = "config.json"
EXPORT_WEIGHTS_FILENAME = "model.safetensors"
MODEL_CARD_FILENAME = "README.md"
# The `library_name` in an export's config and in its model card.
LIBRARY_NAME = "vidsift"
EXPORT_RECOVERY_HINT = "Copy or download the model again, or export it again"

_HUB_REFERENCE_PATTERN = re.compile(rf"{HUB_SCHEME}([\w.-]+/[\w.-]+)/?(?:@(\w[\w./-]*))?")
_DOWNLOADED_PATTERNS = [
    EXPORT_CONFIG_FILENAME,
    EXPORT_WEIGHTS_FILENAME,
    USER_CONFIG_FILENAME,
    USER_SCRIPT_FILENAME,
    f"{USER_MODULES_DIRNAME}/*.py",
]


class HubReference(NamedTuple):
    """The parts of `hf://OWNER/NAME[@REVISION]`.

    Attributes:
        repository: `OWNER/NAME`.
        revision: A branch, a tag or a commit, or None for the default branch.
    """

    repository: str
    revision: str | None

    @classmethod
    def parse(cls, source: epath.PathLike) -> HubReference | None:
        """Returns the reference in `source`, or None if `source` does not start with `hf://`.

        Raises:
            UserError: If the rest of `source` has another form.
        """
        text = os.fspath(source)
        if not text.startswith(HUB_SCHEME):
            return None
        match = _HUB_REFERENCE_PATTERN.fullmatch(text)
        if not match or ".." in text:
            raise UserError(f"{text}: expected hf://OWNER/NAME or hf://OWNER/NAME@REVISION")
        return cls(*match.groups())


class ExportDirectory(RunDirectory):
    """The files that `vidsift export` wrote. It is a finished run without data or results.

    Args:
        path: A local directory or a bucket URL.
    """

    def __init__(self, path: epath.PathLike) -> None:
        super().__init__(path)
        self.manifest_path = self.path / EXPORT_CONFIG_FILENAME
        self.inputs_path = self.manifest_path
        self.metrics_path = self.manifest_path
        self.weights_path = self.path / EXPORT_WEIGHTS_FILENAME

    def read_manifest(self) -> RunManifest:
        """Returns the config and the dataset metadata, migrated to the current form.

        Raises:
            UserError: If `config.json` is damaged, or of a newer format.
        """
        stored = self.read_config_file()
        with files.report_corruption(self.manifest_path, EXPORT_RECOVERY_HINT):
            config = migrations.migrate_config(stored["config"], stored["format_version"])
            metadata = parse_dataset_metadata(stored["dataset"])
            is_known_task = config["task"] in TASK_REGISTRY or config["task"].find(":") > 0
            if not is_known_task or metadata.task not in TASK_REGISTRY:
                raise ValueError("its task is unknown")
            return RunManifest(
                config=config,
                dataset_metadata=metadata,
                inputs={},
                provenance=stored["provenance"],
                code=stored["code"],
                format_version=stored["format_version"],
            )

    def read_inputs(self) -> dict[str, Any]:
        """Returns the fitted task and preprocessor, as a run's `inputs.json` has them."""
        stored = self.read_config_file()
        with files.report_corruption(self.manifest_path, EXPORT_RECOVERY_HINT):
            return {**stored["inputs"], "videos": []}

    def read_metrics(self) -> dict[str, dict[str, Any]]:
        """Returns the metrics of the run that was exported, by split name and metric name."""
        return self.read_config_file().get("metrics", {})

    def read_config_file(self) -> dict[str, Any]:
        """Returns the content of `config.json`, or raises `UserError` unless it is an export's."""
        with files.report_corruption(self.manifest_path, EXPORT_RECOVERY_HINT):
            stored = files.read_json(self.manifest_path)
        if not isinstance(stored, dict) or stored.get("library_name") != LIBRARY_NAME:
            raise UserError(f"{self.path} holds a model that `vidsift export` did not write")
        require_supported_version(stored.get("format_version"), self.path)
        return stored

    def write_config_file(self, manifest: RunManifest, entries: Mapping[str, Any]) -> None:
        """Writes `config.json` from `manifest`, in the current format, and the other `entries`."""
        stored = {
            "library_name": LIBRARY_NAME,
            "format_version": FORMAT_VERSION,
            "config": manifest.config,
            "dataset": manifest.dataset_metadata.to_json(),
            "provenance": manifest.provenance,
            "code": manifest.code,
            **entries,
        }
        files.write_json(self.manifest_path, stored)


def open_model_directory(source: epath.PathLike) -> RunDirectory:
    """Returns the run or the export at `source`, after downloading it if it is on the Hub.

    Args:
        source: A directory, which need not exist, or `hf://OWNER/NAME[@REVISION]`.

    Raises:
        UserError: If the download fails, or the repository has no exported model.
    """
    if reference := HubReference.parse(source):
        return _download_export(reference)
    return ExportDirectory(source) if is_export(source) else RunDirectory(source)


def is_export(source: epath.PathLike) -> bool:
    """Returns whether `source` names an exported model. It downloads nothing."""
    if os.fspath(source).startswith(HUB_SCHEME):
        return True
    export = ExportDirectory(source)
    if not export.has_manifest or RunDirectory(source).has_manifest:
        return False
    # Many directories have a `config.json`. It is not parsed here, since it may be damaged.
    content = export.manifest_path.read_bytes().decode(errors="replace")
    return export.weights_path.exists() or f'"library_name": "{LIBRARY_NAME}"' in content


def require_not_export(source: epath.PathLike, purpose: str) -> None:
    """Raises `UserError` if `source` is an exported model, which has none of a run's data.

    Args:
        source: A directory or a Hub reference.
        purpose: What needs that data, such as "a report".
    """
    if is_export(source):
        raise UserError(
            f"{source} is an exported model, which has no labels, predictions or logs. For "
            f"{purpose}, name the directory of the run that was trained."
        )


def pin_model_source(source: str, previous_source: str = "") -> str:
    """Returns `source` as an absolute path, or as a Hub reference whose revision is a commit.

    Args:
        source: A directory or a Hub reference.
        previous_source: This function's result when the run that is now resumed started. It is
            returned if `source` names the same repository without a revision.
    """
    reference = HubReference.parse(source)
    if not reference:
        return to_absolute_path(source)
    prefix = f"{HUB_SCHEME}{reference.repository}@"
    if not reference.revision and previous_source.startswith(prefix):
        return previous_source
    commit = _download_export(reference).path.name  # The Hub's cache names a snapshot by commit.
    return prefix + commit


def _download_export(reference: HubReference) -> ExportDirectory:
    from data_prep.encoders.hub import download_snapshot  # Slow to import.

    name = HUB_SCHEME + "@".join(filter(None, reference))
    directory = download_snapshot(
        reference.repository,
        _DOWNLOADED_PATTERNS,
        reference.revision,
        error_prefix=f"{name} could not be downloaded",
    )
    export = ExportDirectory(directory)
    for path in (export.manifest_path, export.weights_path):
        if not path.exists():
            raise UserError(f"{name} is not a model from `vidsift export`: it has no {path.name}")
    return export
