"""Finds the runs of a sweep that were trained with another config or with other code."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from vidsift.config_resolution import ResolvedConfig, resolve_config
from vidsift.runs import code_changes
from vidsift.runs.directory import RunDirectory, RunManifest
from vidsift.runs.manifest import build_manifest, copy_stored_inputs, to_evaluation_manifest
from vidsift.sweep.grid import Sweep, Trial
from vidsift.sweep.trial_config import build_trial_config

MAX_NOTES_IN_ERROR = 3
MAX_RUNS_IN_NOTE = 5


class ManifestComparison(NamedTuple):
    """A trial's stored run, compared with what the sweep now requests.

    Attributes:
        stored_manifest: The manifest in the run directory.
        expected_manifest: The manifest for the trial's current config.
        changed_source_digests: The current digest of each source file that has changed.
    """

    stored_manifest: RunManifest
    expected_manifest: RunManifest
    changed_source_digests: dict[str, str]

    @property
    def is_stale(self) -> bool:
        """Whether the config, inputs or code differ, or the run has no record of its code."""
        if self.changed_source_digests or not self.stored_manifest.has_builtin_code_digests:
            return True
        return bool(self.stored_manifest.describe_differences(self.expected_manifest))


def compare_trial_manifest(sweep: Sweep, trial: Trial, workdir: Path) -> ManifestComparison | None:
    """Compares the run of `trial` in `workdir` with `sweep`. Returns None if it has not started."""
    run = trial.get_run_directory(workdir)
    if not (run.has_manifest and run.is_started):
        return None
    stored_manifest = run.read_manifest()
    config = build_trial_config(sweep, trial, workdir)
    if trial.row.drop_like:
        restore_control_settings(config, stored_manifest)
    expected_manifest = build_trial_manifest(trial, resolve_config(config, run.path))
    if trial.row.start and not RunDirectory(config.init_from).is_finished:
        # The initial weights are compared once their run has finished.
        expected_manifest = copy_stored_inputs(expected_manifest, stored_manifest)
    # The copies of the user's code are in the run that trained, not in one that only evaluates.
    training_run = run if trial.row.config else RunDirectory(config.init_from)
    changed_digests = code_changes.find_effective_changes(
        stored_manifest, training_run, config.to_dict()
    )
    return ManifestComparison(stored_manifest, expected_manifest, changed_digests)


def build_trial_manifest(trial: Trial, resolved_config: ResolvedConfig) -> RunManifest:
    """Returns the manifest that a run of `trial` with `resolved_config` should have."""
    values = resolved_config.values
    manifest = build_manifest(values, Dataset(values["data"]), resolved_config.format_version)
    return manifest if trial.row.config else to_evaluation_manifest(manifest)


def restore_control_settings(config: ConfigDict, stored_manifest: RunManifest) -> None:
    """Copies the fields that a control took from its treatment from `stored_manifest` to `config`.

    They were computed from the audit of the treatment, when the control started training.
    """
    config.labels.drop = stored_manifest.config["labels"]["drop"]
    config.labels.blank = stored_manifest.config["labels"]["blank"]
    config.seeds_of = stored_manifest.config["seeds_of"]


def has_pending_trials(sweep: Sweep, workdir: Path, fresh: bool) -> bool:
    """Returns whether a trial of `sweep` in `workdir` is pending or, with `fresh`, is stale."""
    if any(trial.get_status(workdir) == "pending" for trial in sweep.trials):
        return True
    if not fresh:
        return False
    comparisons = (compare_trial_manifest(sweep, trial, workdir) for trial in sweep.trials)
    return any(comparison.is_stale for comparison in comparisons if comparison)


def require_up_to_date_runs(
    sweep: Sweep, workdir: Path, is_training: bool, allow_code_change: bool
) -> list[str]:
    """Checks that the stored runs of a sweep can be reused, or shown in one table.

    Args:
        sweep: The sweep.
        workdir: The sweep's directory.
        is_training: True before training, when any change to a run's code is an error. If False,
            it is an error only if the runs come from different versions of the code.
        allow_code_change: Whether to accept code changes in either case.

    Returns:
        Notes for the table that describe the accepted code changes.

    Raises:
        UserError: If a run has another config or dataset, or a code change is not accepted.
    """
    comparisons: dict[str, ManifestComparison] = {}
    trials_by_change: dict[str, list[Trial]] = defaultdict(list)
    for trial in sweep.trials:
        comparison = compare_trial_manifest(sweep, trial, workdir)
        if comparison is None:
            continue
        try:
            trial.get_run_directory(workdir).check_compatibility(comparison.expected_manifest)
        except UserError as error:
            raise UserError(f"row {trial.row.name!r}: {error}") from None
        comparisons[trial.relative_path] = comparison
        if change := _describe_code_change(sweep, trial, workdir, comparison):
            trials_by_change[change].append(trial)
    notes = [
        f"Code has changed since {len(trials)} run(s), such as {trials[0]}, were trained: {change}."
        for change, trials in trials_by_change.items()
    ]

    has_mixed_versions = _has_mixed_code_versions(comparisons.values())
    has_conflict = has_mixed_versions
    if is_training and notes:
        has_changed_files = any(run.changed_source_digests for run in comparisons.values())
        # Runs with no record of their code may be kept, but only if no new run would join them.
        adds_runs = any(trial.get_status(workdir) != "finished" for trial in sweep.trials)
        has_conflict = has_mixed_versions or has_changed_files or adds_runs
    if has_conflict and not allow_code_change:
        raise UserError(
            f"{' '.join(notes[:MAX_NOTES_IN_ERROR])} Train those again with --fresh, or include "
            "them in the table with --allow-code-change."
        )

    if resumed_paths := _find_runs_resumed_with_changed_code(comparisons):
        notes.append(f"Resumed with changed code: {', '.join(resumed_paths[:MAX_RUNS_IN_NOTE])}.")
    if has_mixed_versions:
        notes.append("The rows were trained with different versions of the code.")
    return notes


def _describe_code_change(
    sweep: Sweep, trial: Trial, workdir: Path, comparison: ManifestComparison
) -> str:
    """Returns a description of the code that has changed since `trial` was trained, or ""."""
    if comparison.changed_source_digests:
        config = build_trial_config(sweep, trial, workdir).to_dict()
        return code_changes.format_changed_files(comparison.changed_source_digests, config)
    if not comparison.stored_manifest.has_builtin_code_digests:
        return code_changes.UNRECORDED_CODE_DESCRIPTION
    return ""


def _find_runs_resumed_with_changed_code(
    comparisons: Mapping[str, ManifestComparison],
) -> list[str]:
    return [
        path
        for path, comparison in comparisons.items()
        if code_changes.CODE_CHANGED_MIDWAY_KEY in comparison.stored_manifest.provenance
    ]


def _has_mixed_code_versions(comparisons: Collection[ManifestComparison]) -> bool:
    """Returns whether two runs used different versions of a file, or only some recorded theirs."""
    if len({run.stored_manifest.has_builtin_code_digests for run in comparisons}) > 1:
        return True
    # The key includes the current digest, because rows may have different files with one name.
    stored_digests_by_file = defaultdict(set)
    for comparison in comparisons:
        for file_name, stored_digest in comparison.stored_manifest.code.items():
            current_digest = comparison.changed_source_digests.get(file_name, stored_digest)
            stored_digests_by_file[file_name, current_digest].add(stored_digest)
    return any(len(digests) > 1 for digests in stored_digests_by_file.values())
