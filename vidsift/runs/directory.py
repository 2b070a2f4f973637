"""The layout of a run directory, its manifest, and the rules for writing in it.

This module is the only one that names a run's files. It does not import JAX.
"""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from core_jax.audit import is_audit_unedited
from core_jax.data.migrations import parse_dataset_metadata, require_supported_version
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.io.checksums import CHECKSUM_KEY, compute_json_checksum, verify_checksum
from core_jax.io.key_map import KeyMap
from core_jax.schema import FORMAT_VERSION, DatasetMetadata
from core_jax.training.stage_files import (
    COST_FILENAME,
    EPOCH_LOG_FILENAME,
    EVENT_FILE_SUFFIX,
    STAGE_CHECKPOINTS_DIRNAME,
    STAGE_FINAL_STATE_FILENAME,
    STAGE_WEIGHTS_FILENAME,
    STEP_LOG_FILENAME,
    TENSORBOARD_DIRNAME,
    RunCost,
    read_epoch_log,
    read_run_cost,
    read_step_log,
)
from vidsift.runs import migrations
from vidsift.runs.output_files import OutputFiles
from vidsift.runs.source_digests import compute_source_digest

RUN_MANIFEST_FILENAME = "run.json"
LOCK_FILENAME = ".lock"
# The run's copies of the user's config file, main script and imported modules.
USER_CONFIG_FILENAME = "config.py"
USER_SCRIPT_FILENAME = "script.py"
USER_MODULES_DIRNAME = "code"
USER_CODE_NAMES = (USER_CONFIG_FILENAME, USER_SCRIPT_FILENAME, USER_MODULES_DIRNAME)
# The names of the event files and profiler traces that training writes for TensorBoard.
TENSORBOARD_FILE_PATTERNS = (
    rf"events\.out\.tfevents\.\d+(\..*{re.escape(EVENT_FILE_SUFFIX)})?",
    r".*\.(xplane\.pb|trace\.json\.gz)",
)

# The key in `metrics.json` for the `val` split after `labels.spoil` has added noise to it.
NOISY_VAL_KEY = "noisy_val"
# The keys of `RunManifest.inputs`.
DATASET_INPUT_KEY = "dataset"
REVIEW_INPUT_KEY = "review"
PRETRAINED_RUN_KEY = "pretrained run"
EVALUATED_RUN_KEY = "evaluated run"  # Replaces the former in a run that only evaluates `init_from`.

RUN_RECOVERY_HINT = "Copy the run again, or train it again with --fresh"
# Config fields that affect how a run is executed but not its results. They may differ on resuming.
EXECUTION_ONLY_FIELDS = {
    "devices",
    "eval_batch_size",
    "resident_gb",
    "checkpoint_seconds",
    "log_every_steps",
    "trackers",
    "profile_steps",
}
# Config fields that are compared by the digest of their content, in `RunManifest.inputs`.
PATH_FIELDS = {"data", "init_from", "labels.review"}
MAX_REPORTED_DIFFERENCES = 5


@dataclasses.dataclass(frozen=True)
class RunManifest:
    """The content of `run.json`.

    Attributes:
        config: The resolved config, with classes and functions as `module:name`.
        dataset_metadata: The encoders, rates and widths of the training dataset.
        inputs: A digest of the dataset, and of any review file and pretrained weights.
        provenance: The commit, library versions and hardware with which the run started.
        code: A digest of each source file that the run depends on, by relative path.
        format_version: The format with which the run was created.
    """

    config: dict[str, Any]
    dataset_metadata: DatasetMetadata
    inputs: dict[str, str]
    provenance: dict[str, Any]
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def has_builtin_code_digests(self) -> bool:
        """Whether the run's format records which of vidsift's files it used."""
        return migrations.get_format_features(self.format_version).has_code_digests

    def describe_differences(self, requested: RunManifest) -> list[str]:
        """Returns a message for each config field and input in which `requested` differs.

        Code digests are not compared. `vidsift.runs.code_changes` does that.
        """
        stored_fields = flatten_config(self.config)
        requested_fields = flatten_config(requested.config)
        field_names = stored_fields.keys() | requested_fields.keys()
        differences = [
            f"config.{name} is {stored_fields.get(name)!r} in {RUN_MANIFEST_FILENAME}, but "
            f"{requested_fields.get(name)!r} was requested"
            for name in sorted(field_names - EXECUTION_ONLY_FIELDS - PATH_FIELDS)
            if stored_fields.get(name) != requested_fields.get(name)
        ]
        differences += [
            f"the {name} differs"
            for name in sorted(self.inputs.keys() | requested.inputs.keys())
            if self.inputs.get(name) != requested.inputs.get(name)
        ]
        return differences


_MANIFEST_KEY_MAP = KeyMap(
    RunManifest,
    config="config",
    dataset_metadata="card",
    inputs="inputs",
    provenance="provenance",
    code="code",
    format_version="format_version",
)


class RunDirectory:
    """The files of one run. The directory need not exist.

    Args:
        path: A local directory or a bucket URL.

    Attributes:
        path: The absolute path, which Orbax requires.
        manifest_path: The stored `RunManifest`.
        weights_path: The final variables.
        inputs_path: The fitted task and preprocessor, which turn text and features into a batch.
        audit_csv_path: The audit, in which reviewers type their verdicts.
        audit_jsonl_path: The same rows as the method wrote them. Statistics come from this file.
        verdicts_path: The verdicts from the app. Training never writes or deletes this file.
        noise_key_path: Which labels `labels.spoil` made mismatched.
        log_path: A row for each epoch of each stage.
        step_log_path: A row for every `config.log_every_steps` steps of each stage.
        cost_path: The model's parameter and FLOP counts, and the duration of each stage.
        wandb_run_path: Identifies the Weights & Biases run that a resumed run continues.
        stages_directory: A subdirectory with the checkpoints and weights of each stage.
        metrics_path: The metrics by split. It is written last, and so marks a finished run.
        output_files: The checksums that distinguish result files from the user's own.
    """

    def __init__(self, path: epath.PathLike) -> None:
        self.path = epath.Path(to_absolute_path(path))
        self.manifest_path = self.path / RUN_MANIFEST_FILENAME
        self.weights_path = self.path / "weights.msgpack"
        self.inputs_path = self.path / "inputs.json"
        self.audit_csv_path = self.path / "audit.csv"
        self.audit_jsonl_path = self.path / "audit.jsonl"
        self.verdicts_path = self.path / "verdicts.csv"
        self.noise_key_path = self.path / "key.csv"
        self.log_path = self.path / EPOCH_LOG_FILENAME
        self.step_log_path = self.path / STEP_LOG_FILENAME
        self.cost_path = self.path / COST_FILENAME
        self.wandb_run_path = self.path / "wandb_run.json"
        self.stages_directory = self.path / "stages"
        self.metrics_path = self.path / "metrics.json"
        self.output_files = OutputFiles(self.path)

    def get_predictions_path(self, split: str) -> epath.Path:
        """Returns the path of the predictions for the split named `split`."""
        return self.path / "predictions" / f"{split}.jsonl"

    def get_scores_path(self, split: str) -> epath.Path:
        """Returns the path of the per-label scores for the split named `split`."""
        return self.path / "scores" / f"{split}.csv"

    def get_review_snapshot_path(self, suffix: str) -> epath.Path:
        """Returns the path of the run's copy of a review file whose name ends in `suffix`."""
        return self.path / f"review_snapshot{suffix}"

    @property
    def has_manifest(self) -> bool:
        """Whether the directory holds a run, finished or not."""
        return self.manifest_path.exists()

    @property
    def has_audit(self) -> bool:
        """Whether the run has an `audit.csv`."""
        return self.audit_csv_path.exists()

    @property
    def is_finished(self) -> bool:
        """Whether training and evaluation have completed."""
        return self.metrics_path.exists()

    @property
    def is_started(self) -> bool:
        """Whether the run has weights or checkpoints that a restart would discard."""
        if self.is_finished or self.weights_path.exists():
            return True
        patterns = (
            f"*/{STAGE_WEIGHTS_FILENAME}",
            f"*/{STAGE_FINAL_STATE_FILENAME}",
            f"*/{STAGE_CHECKPOINTS_DIRNAME}/*",
        )
        return any(list(self.stages_directory.glob(pattern)) for pattern in patterns)

    def read_manifest(self) -> RunManifest:
        """Returns the manifest, migrated to the current form.

        Raises:
            UserError: If `run.json` is missing, damaged, or of a newer format.
        """
        if not self.has_manifest:
            exists = self.path.exists()
            cause = f"it has no {RUN_MANIFEST_FILENAME}" if exists else "no such directory"
            raise UserError(f"{self.path} is not a run ({cause}). Create one with `vidsift train`.")
        with files.report_corruption(self.manifest_path, RUN_RECOVERY_HINT):
            stored = files.read_json(self.manifest_path)
            format_version = stored["format_version"]
        require_supported_version(format_version, self.path)
        with files.report_corruption(self.manifest_path, RUN_RECOVERY_HINT):
            config_copy_digests = {}
            has_code_digests = migrations.get_format_features(format_version).has_code_digests
            if not has_code_digests and (self.path / USER_CONFIG_FILENAME).exists():
                digest = self._compute_user_code_digest(USER_CONFIG_FILENAME)
                config_copy_digests[USER_CONFIG_FILENAME] = digest
            stored = migrations.migrate_manifest(stored, config_copy_digests)
            stored["card"] = parse_dataset_metadata(stored["card"])
            return _MANIFEST_KEY_MAP.from_dict(stored)

    def write_manifest(self, manifest: RunManifest) -> None:
        """Writes `manifest` to `run.json`."""
        stored = _MANIFEST_KEY_MAP.to_dict(manifest)
        stored["card"] = manifest.dataset_metadata.to_json()
        files.write_json(self.manifest_path, stored)

    def write_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Writes `inputs` to `inputs.json`, with a checksum."""
        stored = {**inputs, CHECKSUM_KEY: compute_json_checksum(inputs)}
        files.write_jsonl(self.inputs_path, [stored])

    def read_inputs(self) -> dict[str, Any]:
        """Returns the content of `inputs.json`. Runs before format 4 have no checksum to verify."""
        with files.report_corruption(self.inputs_path, RUN_RECOVERY_HINT):
            inputs = files.read_json(self.inputs_path)
            stored_checksum = inputs.pop(CHECKSUM_KEY, None)
            verify_checksum(stored_checksum, compute_json_checksum(inputs))
            return inputs

    def read_metrics(self) -> dict[str, dict[str, Any]]:
        """Returns the metrics of a finished run, by split name and then by metric name."""
        recovery_hint = "Delete it, and repeat the run's command to evaluate again"
        with files.report_corruption(self.metrics_path, recovery_hint):
            stored = files.read_json(self.metrics_path)
            return {split: dict(metrics) for split, metrics in stored.items()}

    def read_log(self) -> list[dict[str, Any]]:
        """Returns a row for each epoch of each stage, or an empty list if there is no log."""
        return read_epoch_log(self.log_path)

    def read_step_log(self) -> list[dict[str, Any]]:
        """Returns the rows of `steps.jsonl`, or an empty list if the run has none."""
        return read_step_log(self.step_log_path)

    def read_cost(self) -> RunCost:
        """Returns the parameter count, FLOP count and training time, as far as they are stored."""
        return read_run_cost(self.path)

    def read_last_stage_name(self) -> str:
        """Returns the name of the stage that trained last."""
        with files.report_corruption(self.log_path, RUN_RECOVERY_HINT):
            return self.read_log()[-1]["stage"]

    def compute_weights_digest(self) -> str:
        """Returns the SHA-256 of the weights file, by which other runs identify this one."""
        return hashlib.sha256(self.weights_path.read_bytes()).hexdigest()

    def list_user_code_files(self) -> list[str]:
        """Returns the relative paths of the run's copies of the user's Python files."""
        return [file for name in USER_CODE_NAMES for file in self._list_python_files(name)]

    def check_compatibility(self, requested: RunManifest) -> None:
        """Checks that the run that `requested` describes can be trained or resumed here.

        Raises:
            UserError: If the directory holds a different run that has started, or holds files but
                no run.
        """
        if not self.has_manifest:
            paths = self.path.iterdir() if self.path.exists() else ()
            if any(not path.name.startswith(".") for path in paths):
                raise UserError(
                    f"{self.path} is not empty and holds no run. Choose another --workdir."
                )
        elif self.is_started:
            differences = self.read_manifest().describe_differences(requested)
            if differences:
                summary = "; ".join(differences[:MAX_REPORTED_DIFFERENCES])
                raise UserError(
                    f"{self.path} holds a different run: {summary}. "
                    "Choose another --workdir, or replace that run with --fresh."
                )

    @contextlib.contextmanager
    def acquire_lock(self, requested: RunManifest, overwrite: bool = False) -> Iterator[None]:
        """Locks the directory, and prepares it to start, resume or extend a run.

        The operating system releases the lock however the process ends.

        Args:
            requested: The manifest of the run to train. It is written unless a run has started.
            overwrite: Whether to delete the files of any existing run first.

        Raises:
            UserError: If another process holds the lock, or `check_compatibility` fails.
        """
        with self._acquire_file_lock():
            if self.has_manifest and (overwrite or not self.is_started):
                self._delete_training_outputs()
            elif self.can_extend_to(requested):
                self._reopen_last_stage(requested)
            self.check_compatibility(requested)
            if not self.is_started:
                self.write_manifest(requested)
            yield

    def can_extend_to(self, requested: RunManifest) -> bool:
        """Returns whether the run is finished, and `requested` only adds epochs to it.

        `config.patience` may differ too.

        Raises:
            UserError: If so, but the run has no optimizer state to continue from.
        """
        if not self.is_finished:
            return False
        stored = self.read_manifest()
        if requested.config["epochs"] <= stored.config["epochs"]:
            return False
        length_fields = {name: requested.config[name] for name in ("epochs", "patience")}
        extended = dataclasses.replace(stored, config=stored.config | length_fields)
        if extended.describe_differences(requested):
            return False
        if not self._has_final_state():
            raise UserError(
                f"{self.path} has no optimizer state to continue from. Fine-tune it in another "
                "--workdir with --config.init_from, or train it again with --fresh."
            )
        return True

    def delete_earlier_stage_states(self) -> None:
        """Deletes the final state of every stage but the last, which alone can be extended."""
        for path in self.stages_directory.glob(f"*/{STAGE_FINAL_STATE_FILENAME}"):
            if self.log_path.exists() and path.parent.name != self.read_last_stage_name():
                path.unlink()

    def _has_final_state(self) -> bool:
        if not self.log_path.exists():
            return False
        stage_directory = self.stages_directory / self.read_last_stage_name()
        return (stage_directory / STAGE_FINAL_STATE_FILENAME).exists()

    def _reopen_last_stage(self, requested: RunManifest) -> None:
        """Archives the results in `after_N_epochs`, so that the last stage continues training."""
        stored = self.read_manifest()
        epoch_count = stored.config["epochs"]
        self._record_legacy_outputs()
        archive_directory = self.path / f"after_{epoch_count}_epochs"
        for path in (self.manifest_path, self.inputs_path, self.weights_path, self.metrics_path):
            files.write_bytes(archive_directory / path.name, path.read_bytes())
        cost_filenames = [COST_FILENAME] if self.cost_path.exists() else []
        for name in (*cost_filenames, *self.list_user_code_files()):
            files.write_bytes(archive_directory / name, (self.path / name).read_bytes())

        stage_directory = self.stages_directory / self.read_last_stage_name()
        stage_weights_path = stage_directory / STAGE_WEIGHTS_FILENAME
        for path in (self.metrics_path, self.weights_path, stage_weights_path):
            path.unlink(missing_ok=True)
        earlier_epoch_counts = [*stored.provenance.get("continued_after", []), epoch_count]
        provenance = stored.provenance | {"continued_after": earlier_epoch_counts}
        extended = dataclasses.replace(stored, config=requested.config, provenance=provenance)
        self.write_manifest(extended)

    def _delete_training_outputs(self) -> None:
        """Deletes the files that training wrote, except any that the user has edited."""
        unedited_paths = []
        with contextlib.suppress(UserError):
            code_digests = self.read_manifest().code
            for name in self.list_user_code_files():
                if code_digests.get(name) == self._compute_user_code_digest(name):
                    unedited_paths.append(self.path / name)
            self._record_legacy_outputs()
        if is_audit_unedited(self.audit_csv_path, self.audit_jsonl_path):
            unedited_paths.append(self.audit_csv_path)

        self.metrics_path.unlink(missing_ok=True)
        monitoring_paths = (self.log_path, self.step_log_path, self.cost_path, self.wandb_run_path)
        for path in (*unedited_paths, *monitoring_paths, self.audit_jsonl_path, self.inputs_path):
            path.unlink(missing_ok=True)
        self.output_files.remove_unedited_files()
        stage_patterns = (
            STAGE_WEIGHTS_FILENAME,
            STAGE_FINAL_STATE_FILENAME,
            STAGE_CHECKPOINTS_DIRNAME,
        )
        _delete_matching_paths(self.stages_directory, stage_patterns)
        _delete_matching_paths(self.path / TENSORBOARD_DIRNAME, TENSORBOARD_FILE_PATTERNS)
        # The weights are deleted last, so that a partly deleted run still counts as started.
        self.weights_path.unlink(missing_ok=True)

    def _record_legacy_outputs(self) -> None:
        """Records the checksums of a finished run's result files, if it has no record of them.

        Runs before format 4 have none. Training writes `metrics.json` last, so a result file that
        is newer than that has been edited, and is not recorded.
        """
        if self.output_files.is_recorded or not self.is_finished:
            return
        paths = [self.noise_key_path] if self.read_manifest().config["labels"]["spoil"] else []
        with contextlib.suppress(UserError):
            for split in self.read_metrics():
                paths += [self.get_predictions_path(split), self.get_scores_path(split)]
        finish_time = self.metrics_path.stat().mtime
        self.output_files.record_checksums(
            path for path in paths if path.exists() and path.stat().mtime <= finish_time
        )

    def _list_python_files(self, relative_path: str) -> Iterator[str]:
        """Yields the relative path of each `.py` file at or under `relative_path`."""
        path = self.path / relative_path
        if path.is_dir():
            for child in path.iterdir():
                yield from self._list_python_files(f"{relative_path}/{child.name}")
        elif relative_path.endswith(".py") and path.exists():
            yield relative_path

    def _compute_user_code_digest(self, relative_path: str) -> str:
        return compute_source_digest((self.path / relative_path).read_bytes())

    def _acquire_file_lock(self) -> contextlib.AbstractContextManager[Any]:
        import filelock

        if files.is_bucket_path(self.path):  # Object storage has no file locks.
            return contextlib.nullcontext()
        try:
            return filelock.FileLock(self.path / LOCK_FILENAME).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is training in {self.path}") from None


def to_absolute_path(path: epath.PathLike) -> str:
    """Returns a local `path` as an absolute path with `~` expanded, and a bucket URL unchanged."""
    text = os.fspath(path)
    return text if files.is_bucket_path(text) else os.path.abspath(os.path.expanduser(text))


def flatten_config(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of the nested `config` by dotted name, with `prefix` before each."""
    fields = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            fields.update(flatten_config(value, f"{prefix}{name}."))
        else:
            fields[f"{prefix}{name}"] = value
    return fields


def _delete_matching_paths(directory: epath.Path, name_patterns: Sequence[str]) -> None:
    """Deletes each path under `directory` whose name matches a regex, then empty directories."""
    if not directory.is_dir():
        return
    for path in list(directory.iterdir()):
        if not any(re.fullmatch(pattern, path.name) for pattern in name_patterns):
            if not os.path.islink(path):
                _delete_matching_paths(path, name_patterns)
        elif path.is_dir():
            path.rmtree()
        else:
            path.unlink()
    if directory.exists() and not os.path.islink(directory) and not any(directory.iterdir()):
        directory.rmdir()
