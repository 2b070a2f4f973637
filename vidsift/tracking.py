"""Creates the trackers that `config.trackers` names, and defines the one for Weights & Biases."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

from etils import epath

from core_jax.distributed.initialization import is_primary_host
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.training.trackers import Tracker, TrackerGroup
from vidsift.runs.directory import RunDirectory, flatten_config

__all__ = ["Tracker", "WandbTracker", "create_tracker", "track_run"]

WANDB_TRACKER_NAME = "wandb"
WANDB_IDENTITY_FIELDS = ("id", "project", "entity")
TRACKER_METHOD_NAMES = [name for name in vars(Tracker) if not name.startswith("_")]


class WandbTracker(Tracker):
    """Logs to Weights & Biases. `config.trackers = "wandb"` selects it, with no options.

    If `wandb.init` has already been called, it logs to that run and leaves it open. Otherwise it
    starts a run, which it continues whenever training resumes in the same run directory.

    Args:
        **init_options: Arguments of `wandb.init`, such as `project` and `tags`. W&B's environment
            variables, such as `WANDB_PROJECT`, apply to the others.

    Raises:
        UserError: If `wandb` is not installed.
    """

    def __init__(self, **init_options: Any) -> None:
        _require_wandb()
        self._init_options = init_options

    def start_run(self, workdir: epath.Path, config: dict[str, Any]) -> None:
        """Starts, resumes or joins a W&B run, and records `config` in it."""
        import wandb

        self._run_directory = RunDirectory(workdir)
        self._stage_names: set[str] = set()
        self._owns_run = wandb.run is None
        try:
            self._wandb_run: Any = wandb.run or wandb.init(**self._build_init_options())
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases could not start a run: {str(error).rstrip('.')}. "
                "To log without a connection or an account, set WANDB_MODE=offline."
            ) from error
        self._wandb_run.config.update(config, allow_val_change=True)
        if self._owns_run and not self._wandb_run.disabled:
            identity = {name: getattr(self._wandb_run, name) for name in WANDB_IDENTITY_FIELDS}
            files.write_json(self._run_directory.wandb_run_path, identity)

    def log_step(self, row: dict[str, Any]) -> None:
        """Logs each value of `row` as `STAGE/steps/NAME`."""
        self._log_row(row, "steps/")

    def log_epoch(self, row: dict[str, Any]) -> None:
        """Logs each value of `row` as `STAGE/NAME`."""
        self._log_row(row, "")

    def finish_run(self, metrics: dict[str, dict[str, Any]] | None) -> None:
        """Adds `metrics` and the run's cost to the summary, and finishes a run that it started."""
        try:
            if metrics is not None:
                summary = {
                    f"{split}/{name}": value
                    for split, split_metrics in metrics.items()
                    for name, value in flatten_config(split_metrics).items()
                }
                self._wandb_run.summary.update(summary | self._run_directory.read_cost()._asdict())
        finally:
            if self._owns_run:
                self._wandb_run.finish(exit_code=int(metrics is None))

    def _build_init_options(self) -> dict[str, Any]:
        """Returns the user's options, and a default for each that no environment variable sets."""
        run = self._run_directory
        defaults = {"name": f"{run.path.parent.name}/{run.path.name}"}
        if not files.is_bucket_path(run.path):
            defaults["dir"] = str(run.path)
        if run.wandb_run_path.exists():
            with files.report_corruption(run.wandb_run_path, "Delete it to start a new W&B run"):
                stored = files.read_json(run.wandb_run_path)
                defaults |= {name: stored[name] for name in WANDB_IDENTITY_FIELDS}
            defaults["resume"] = "allow"
        options = {
            name: value
            for name, value in defaults.items()
            if value and not os.environ.get(f"WANDB_{'RUN_ID' if name == 'id' else name.upper()}")
        }
        return options | self._init_options

    def _log_row(self, row: dict[str, Any], prefix: str) -> None:
        """Logs `row` against its stage's own step, since W&B's global step cannot restart."""
        stage_name = row["stage"]
        step_key = f"{stage_name}/step"
        if stage_name not in self._stage_names:
            self._stage_names.add(stage_name)
            self._wandb_run.define_metric(f"{stage_name}/*", step_metric=step_key)
        values = {
            f"{stage_name}/{prefix}{name}": value
            for name, value in row.items()
            if name not in ("stage", "step")
        }
        self._wandb_run.log({step_key: row["step"], **values})


def create_tracker(specs: Any) -> Tracker:
    """Returns one tracker that forwards to those of `specs`. Only the primary host creates any.

    Args:
        specs: The value of `config.trackers`: `"wandb"`, a tracker, a class or function that
            returns one when called without arguments, or a list or tuple of those.

    Raises:
        UserError: If an entry is none of those, or needs `wandb` and that is not installed.
    """
    entries = specs if isinstance(specs, list | tuple) else [specs]
    factories = [_resolve_tracker_name(entry) for entry in entries if entry not in ("", None)]
    return TrackerGroup(map(_instantiate_tracker, factories) if is_primary_host() else ())


@contextlib.contextmanager
def track_run(tracker: Tracker, run: RunDirectory) -> Iterator[None]:
    """Starts `tracker` for the locked `run`, and finishes it with the metrics that `run` gets."""
    if not is_primary_host():
        yield
        return
    metrics = None
    try:
        tracker.start_run(run.path, run.read_manifest().config)
        yield
        metrics = run.read_metrics()
    finally:
        tracker.finish_run(metrics)


def _resolve_tracker_name(entry: Any) -> Any:
    """Returns the class that a string `entry` names, and any other `entry` as it is."""
    if not isinstance(entry, str):
        return entry
    if entry != WANDB_TRACKER_NAME:
        raise UserError(
            f"config.trackers has the unknown name {entry!r}. Use {WANDB_TRACKER_NAME}, or set a "
            "tracker of your own in a config file. TensorBoard events are always written."
        )
    _require_wandb()
    return WandbTracker


def _instantiate_tracker(entry: Any) -> Any:
    """Returns `entry` if it is a tracker, or else the tracker that calling it returns."""
    tracker = entry() if callable(entry) and not _is_tracker(entry) else entry
    if not _is_tracker(tracker):
        raise UserError(
            f"config.trackers has a {type(tracker).__name__}, which has none of a tracker's "
            f"methods: {', '.join(TRACKER_METHOD_NAMES)}"
        )
    return tracker


def _is_tracker(value: Any) -> bool:
    has_method = any(hasattr(value, name) for name in TRACKER_METHOD_NAMES)
    return has_method and not isinstance(value, type)


def _require_wandb() -> None:
    if not importlib.util.find_spec("wandb"):
        raise UserError("the wandb tracker needs its extra: pip install 'vidsift[wandb]'")
