"""Runs the trials of a sweep, in one process or in several that share the sweep's directory."""

import dataclasses
import logging
import traceback
from pathlib import Path

from etils import epath
from filelock import FileLock
from ml_collections import ConfigDict

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.io import files
from vidsift.config_resolution import resolve_config
from vidsift.runs.audit_reader import DROP_ACTIONS, read_audit_summary
from vidsift.runs.directory import RunDirectory, to_absolute_path
from vidsift.sweep import staleness
from vidsift.sweep.aggregation import collect_results
from vidsift.sweep.grid import Sweep, Trial
from vidsift.sweep.results import RESULTS_FILENAME, Results
from vidsift.sweep.tables import write_tables
from vidsift.sweep.trial_config import build_trial_config, validate_sweep

LOCK_DIRECTORY_NAME = ".sweep"  # Its presence also identifies a sweep's directory.

logger = logging.getLogger(__name__)


def run_sweep(
    sweep: Sweep, workdir: epath.PathLike, *, fresh: bool = False, allow_code_change: bool = False
) -> Results:
    """Runs every unfinished trial, and writes the tables and plots.

    A trial that fails does not stop the others, and raises no error: check `Results.failures`.

    Args:
        sweep: The rows and seeds to run.
        workdir: A local directory that is new, empty or from an earlier call for this sweep.
        fresh: Whether to train again the runs whose config or code has changed.
        allow_code_change: Whether to keep the runs whose code has changed, with a note under the
            table.

    Returns:
        The results, which are also saved as `results.json`.

    Raises:
        UserError: If a row is invalid, `workdir` is unsuitable, or it holds runs with another
            config or other code that `fresh` and `allow_code_change` do not permit.
    """
    sweep_directory = prepare_sweep_directory(sweep, workdir)
    run_trials(sweep, sweep.trials, sweep_directory, fresh, allow_code_change)
    return write_sweep_results(sweep, sweep_directory, allow_code_change)


def prepare_sweep_directory(sweep: Sweep, workdir: epath.PathLike) -> Path:
    """Validates `sweep`, creates `workdir` if necessary, and returns its absolute path.

    Raises:
        UserError: If a row is invalid, or `workdir` is a bucket or holds anything but this sweep.
    """
    if files.is_bucket_path(workdir):
        raise UserError(f"{workdir}: a sweep needs a directory with file locks, not a bucket")
    path = Path(to_absolute_path(workdir))
    if path.exists() and any(path.iterdir()) and not (path / LOCK_DIRECTORY_NAME).exists():
        raise UserError(f"{workdir} is not empty and holds no sweep. Choose another --workdir.")
    if (path / RESULTS_FILENAME).exists():
        stored_title = Results.from_directory(path).title
        if stored_title != sweep.title:
            raise UserError(
                f"{workdir} holds another sweep, {stored_title!r}. Choose another --workdir."
            )
    validate_sweep(sweep, path)
    (path / LOCK_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    return path


def run_trials(
    sweep: Sweep,
    trials: list[Trial],
    workdir: Path,
    fresh: bool = False,
    allow_code_change: bool = False,
) -> None:
    """Runs each trial after its dependencies. A trial's error is saved to its failure file.

    Args:
        sweep: The sweep.
        trials: The trials to run. Their dependencies are run too.
        workdir: The result of `prepare_sweep_directory`.
        fresh: Whether to train again the runs whose config or code has changed.
        allow_code_change: Whether to keep the runs whose code has changed.

    Raises:
        UserError: If `fresh` is False and a stored run is out of date.
    """
    if not fresh:
        staleness.require_up_to_date_runs(
            sweep, workdir, is_training=True, allow_code_change=allow_code_change
        )
    attempted_paths: set[str] = set()

    def run_with_dependencies(trial: Trial) -> None:
        if trial.relative_path in attempted_paths:
            return
        attempted_paths.add(trial.relative_path)
        for row_name in trial.row.dependency_names:
            run_with_dependencies(sweep.get_trial(row_name, trial.seed))
        # In a job array, a task waits here while another task runs the same dependency.
        with FileLock(workdir / LOCK_DIRECTORY_NAME / f"{trial.row.directory_name}.{trial.seed}"):
            logger.info("== %s ==", trial)
            try:
                _run_trial(sweep, trial, workdir, fresh, allow_code_change)
                trial.get_failure_path(workdir).unlink(missing_ok=True)
            except Exception as error:
                _record_failure(trial, workdir, error)

    for trial in trials:
        run_with_dependencies(trial)


def write_sweep_results(sweep: Sweep, workdir: Path, allow_code_change: bool = False) -> Results:
    """Writes `results.json`, the tables and the plots for the trials that have finished.

    Args:
        sweep: The sweep.
        workdir: The result of `prepare_sweep_directory`.
        allow_code_change: Whether a table may mix runs from different versions of the code.

    Returns:
        The results that were written.

    Raises:
        UserError: If a stored run has another config, or versions are mixed without permission.
    """
    with FileLock(workdir / LOCK_DIRECTORY_NAME / "table"):
        code_change_notes = staleness.require_up_to_date_runs(
            sweep, workdir, is_training=False, allow_code_change=allow_code_change
        )
        for note in code_change_notes:
            logger.warning(note)
        results = collect_results(sweep, workdir, code_change_notes)
        results.write_json(workdir)
        write_tables(results, workdir)
        if any(row.point for row in sweep.rows):
            from vidsift.sweep.plots import write_plots  # Matplotlib is slow to import.

            write_plots(results, workdir)
    return results


def _record_failure(trial: Trial, workdir: Path, error: Exception) -> None:
    """Saves and logs `error` on one line, followed by its traceback unless it is a `UserError`."""
    message = " ".join(str(error).split())
    if not isinstance(error, UserError):
        stack_trace = "".join(traceback.format_exception(error))
        message = f"{type(error).__name__}: {message}\n\n{stack_trace}"
    files.write_text(trial.get_failure_path(workdir), message + "\n")
    logger.error("%s failed: %s", trial, message)


def _run_trial(
    sweep: Sweep, trial: Trial, workdir: Path, fresh: bool, allow_code_change: bool
) -> None:
    """Trains, resumes or evaluates `trial`, unless its run is finished and may be kept."""
    for row_name in trial.row.dependency_names:
        if sweep.get_trial(row_name, trial.seed).get_status(workdir) != "finished":
            raise UserError(f"it needs {row_name!r}, which failed")
    config = build_trial_config(sweep, trial, workdir)
    run = trial.get_run_directory(workdir)
    comparison = staleness.compare_trial_manifest(sweep, trial, workdir)
    if trial.row.drop_like:
        if comparison and not fresh:
            staleness.restore_control_settings(config, comparison.stored_manifest)
        else:
            treatment_trial = sweep.get_trial(trial.row.drop_like, trial.seed)
            _configure_control(config, treatment_trial.get_run_directory(workdir))

    overwrite = fresh
    if comparison and fresh:
        # Keep a run that is identical to the one that a new start would produce.
        new_manifest = staleness.build_trial_manifest(
            trial, resolve_config(config, run.path, fresh=True)
        )
        overwrite = comparison._replace(expected_manifest=new_manifest).is_stale
    if comparison and run.is_finished and not overwrite:
        run.check_compatibility(comparison.expected_manifest)
        return

    import jax

    from vidsift.training import train_and_evaluate

    if trial.row.config:
        train_and_evaluate(config, run.path, fresh=overwrite, allow_code_change=allow_code_change)
    else:
        _evaluate_trial(trial, config, run, overwrite)
    jax.clear_caches()  # Otherwise the compiled programs of all trials stay in memory.


def _configure_control(config: ConfigDict, treatment_run: RunDirectory) -> None:
    """Sets `config` to drop and blank at random as many labels as `treatment_run`'s method did.

    The control also gets the random seeds of the treatment's last training stage.
    """
    audit = read_audit_summary(treatment_run)
    if audit is None:
        raise UserError(f"{treatment_run.path} has no audit, which drop_like needs")
    # Both runs drop `labels.drop` first. The audit's fractions are of the labels that remain.
    remaining_fraction = 1 - config.labels.drop
    config.labels.drop += remaining_fraction * audit.compute_action_fraction(*DROP_ACTIONS)
    config.labels.blank += remaining_fraction * audit.compute_action_fraction("blanked")
    config.seeds_of = treatment_run.read_last_stage_name()


def _evaluate_trial(trial: Trial, config: ConfigDict, run: RunDirectory, overwrite: bool) -> None:
    """Evaluates the model of `config.init_from` on `config.data`, with `run` as the output."""
    from vidsift.runs.loading import load_run

    source_manifest = RunDirectory(config.init_from).read_manifest()
    resolved_config = resolve_config(
        config, run.path, fresh=True, format_version=source_manifest.format_version
    )
    expected_manifest = staleness.build_trial_manifest(trial, resolved_config)
    manifest = dataclasses.replace(
        source_manifest, config=expected_manifest.config, inputs=expected_manifest.inputs
    )
    with run.acquire_lock(manifest, overwrite):
        # The run's code is trusted, because it comes from a config that the user gave this sweep.
        source_run = load_run(
            config.init_from, trust_code=True, eval_batch_size=config.eval_batch_size
        )
        source_run.evaluate_dataset(Dataset(config.data), output_run=run)
