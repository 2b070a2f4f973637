"""Defines a sweep: its rows, its seeds, and one trial for each pair of a row and a seed."""

import dataclasses
import importlib
import inspect
import itertools
import math
import pkgutil
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from etils import epath

from core_jax.errors import UserError
from vidsift.runs.directory import RunDirectory
from vidsift.runs.user_code import load_config_file

BUILTIN_SWEEPS_PACKAGE = "vidsift.configs.sweeps"
MAX_TRIAL_COUNT = 10_000
MAX_DIRECTORY_NAME_LENGTH = 80


@dataclass(frozen=True)
class Row:
    """One row of a sweep's table, which is run once for each seed.

    Attributes:
        name: The row's name in the table, by which other rows refer to it.
        config: A config as `vidsift train --config` takes it. If None, the row trains nothing, and
            evaluates the model of `start` on `data`.
        data: The dataset directory.
        overrides: Config values by dotted field name. They take precedence over `Sweep.overrides`.
        start: The name of an earlier row. This row starts from its run with the same seed.
        drop_like: The name of an earlier row. This row is its control: it removes the same
            fraction of the labels at random, and trains with the same batch size and epochs.
        baseline: The name of the row to compare with. The default is the first row of the table.
        shown: False for a row that is left out of the table, such as a pretraining run.
        point: The name of a curve and the row's x value on it, to include the row in the plot.
        latex: LaTeX source that replaces `name` in `table.tex`, unescaped, as in `r"$p=0.7$"`.
        group: In `table.tex`, the best value of a column is bold within each group of rows that
            have the same `group`. A row that is alone in its group, such as an upper bound, has no
            bold value.
    """

    name: str
    config: str | None
    data: epath.PathLike
    overrides: Mapping[str, Any] = field(default_factory=dict)
    start: str = ""
    drop_like: str = ""
    baseline: str = ""
    shown: bool = True
    point: tuple[str, float] | None = None
    latex: str = ""
    group: str = ""

    @property
    def directory_name(self) -> str:
        """`name` in lower case, with `-` for punctuation and `minus` for a negative sign."""
        signed_name = re.sub(r"(?<![\w.])-(?=\.?\d)", "minus", self.name.casefold())
        slug = re.sub(r"[^\w.+]+", "-", signed_name).strip("-.")
        truncated_slug = slug[:MAX_DIRECTORY_NAME_LENGTH]
        # Names that list FIELD=VALUE pairs may differ only in the part that is truncated.
        if truncated_slug != slug and "=" in self.name:
            return f"{truncated_slug}-{zlib.crc32(slug.encode()):08x}"
        return truncated_slug

    @property
    def dependency_names(self) -> list[str]:
        """The names of the rows that must finish before this one starts."""
        return [name for name in (self.start, self.drop_like) if name]


class Trial(NamedTuple):
    """One run of a sweep: a `row` with one `seed`. The `--cell` flag selects a trial by index."""

    row: Row
    seed: int

    def __str__(self) -> str:
        return f"{self.row.name}, seed {self.seed}"

    @property
    def relative_path(self) -> str:
        """The path of the trial's run directory, relative to the sweep's directory."""
        return f"runs/{self.row.directory_name}/seed{self.seed}"

    def get_run_directory(self, workdir: Path) -> RunDirectory:
        """Returns the trial's run directory in the sweep directory `workdir`."""
        return RunDirectory(workdir / self.relative_path)

    def get_failure_path(self, workdir: Path) -> Path:
        """Returns the file in `workdir` for the error of the trial's last attempt.

        It is outside the run directory, because a trial can fail before that is created.
        """
        return workdir / f"{self.relative_path}.failed.txt"

    def get_status(self, workdir: Path) -> str:
        """Returns "finished", "failed" or "pending" for this trial in `workdir`."""
        if self.get_failure_path(workdir).exists():
            return "failed"
        return "finished" if self.get_run_directory(workdir).is_finished else "pending"


@dataclass(frozen=True)
class Sweep:
    """The rows and seeds to run, and how to present their results.

    Attributes:
        title: The title of the table. A sweep directory accepts only the title that it began with.
        rows: The rows, each after those that it depends on.
        seeds: The distinct, non-negative seeds with which every row is run.
        overrides: Config values for every row that has the field and does not override it.
        metrics: The metric columns of the table. The default depends on the task and the labels.
        headline: The primary metric, which is compared between rows and plotted. The default is
            the task's, such as `mIoU` or `accuracy`.
        axis: The label of the plot's x axis.
        log_axis: Whether the plot's x axis is logarithmic.
        notes: Sentences to print under the table.
        choose: Whether to select a row on `val`. All rows are then shown on `val`, and only the
            best one on the other splits.
        minimized_metrics: The metrics of a user's task for which lower is better, such as an error.
            `table.tex` has their lowest value in bold.

    Raises:
        UserError: If the seeds or a row are invalid, or there are over 10,000 trials.
    """

    title: str
    rows: Sequence[Row]
    seeds: Sequence[int] = (0,)
    overrides: Mapping[str, Any] = field(default_factory=dict)
    metrics: Sequence[str] = ()
    headline: str = ""
    axis: str = "x"
    log_axis: bool = False
    notes: Sequence[str] = ()
    choose: bool = False
    minimized_metrics: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.seeds or len(set(self.seeds)) < len(self.seeds) or min(self.seeds) < 0:
            raise UserError(f"seeds must be distinct and non-negative, but are {list(self.seeds)}")
        _validate_trial_count(len(self.rows) * len(self.seeds))
        self._validate_rows()

    @property
    def trials(self) -> list[Trial]:
        """All trials, ordered by seed first, so that an interrupted sweep has every row early."""
        return [Trial(row, seed) for seed in self.seeds for row in self.rows]

    def get_trial(self, row_name: str, seed: int) -> Trial:
        """Returns the trial of the row called `row_name` with `seed`."""
        return Trial(next(row for row in self.rows if row.name == row_name), seed)

    def _validate_rows(self) -> None:
        """Checks the rows' names, their references to other rows, and their overrides."""
        table_row_names = {row.name for row in self.rows if row.shown}
        earlier_training_names = set()
        directory_names = set()
        for row in self.rows:
            prefix = f"row {row.name!r}"
            if not row.directory_name or row.directory_name in directory_names:
                raise UserError(
                    f"{prefix}: its directory name, {row.directory_name!r}, is empty or is another "
                    "row's. Give it a name with different letters or digits."
                )
            for name in row.dependency_names:
                if name not in earlier_training_names:
                    raise UserError(f"{prefix}: {name!r} is not an earlier row that trains")
            if row.config is None and (not row.start or row.overrides or row.drop_like):
                raise UserError(
                    f"{prefix}: config=None requires `start`, and no `overrides` or `drop_like`"
                )
            if row.baseline and row.baseline not in table_row_names:
                raise UserError(f"{prefix}: its baseline, {row.baseline!r}, is not in the table")
            for name in ("seed", "data"):
                if name in row.overrides or name in self.overrides:
                    raise UserError(
                        f"config.{name} cannot be overridden: the sweep sets it for each trial"
                    )
            if row.config is not None:
                earlier_training_names.add(row.name)
            directory_names.add(row.directory_name)


def controls(plain: Row, cleaner: Row) -> list[Row]:
    """Returns two control rows that test where the gain of a label cleaning method comes from.

    Args:
        plain: A row that trains on the labels as they are.
        cleaner: A row whose method removes labels.

    Returns:
        `plain` trained without the video, and `plain` trained after removing at random as many
        labels as `cleaner` removes.
    """
    control = dataclasses.replace(plain, name="Control: random drop", point=None, latex="")
    return [make_no_video_control(plain), dataclasses.replace(control, drop_like=cleaner.name)]


def make_no_video_control(row: Row) -> Row:
    """Returns a control that is trained as `row` is, but without the video."""
    overrides = {**row.overrides, "visual": False}
    return dataclasses.replace(
        row, name="Control: no video", overrides=overrides, point=None, latex=""
    )


def is_config_file(spec: str) -> bool:
    """Returns whether `spec` has the form `FILE.py[:OPTIONS]`."""
    return spec.partition(":")[0].endswith(".py")


def derive_row_name(spec: str) -> str:
    """Returns the default name of a row with the config `spec`: its file's stem and its options."""
    name, _, options = spec.partition(":")
    parts = [Path(name).stem] if is_config_file(spec) or not options else []
    return ", ".join(parts + [option.strip() for option in options.split(",") if option.strip()])


def varying(config: str, data: epath.PathLike, values: Mapping[str, Sequence[Any]]) -> Sweep:
    """Returns a grid search: a sweep that selects the best combination of `values` on `val`.

    Args:
        config: A config as `vidsift train --config` takes it.
        data: The dataset directory. It must have a `val` split.
        values: The values to try, by dotted field name.

    Raises:
        UserError: If there are no combinations, or over 10,000.
    """
    _validate_trial_count(math.prod(map(len, values.values())))
    rows = []
    for combination in itertools.product(*values.values()):
        overrides = dict(zip(values, combination))
        name = ", ".join(f"{field_name}={value}" for field_name, value in overrides.items())
        rows.append(Row(name, config, data, overrides))
    return Sweep(f"Choosing {', '.join(values)}", rows, choose=True)


def list_builtin_sweeps() -> list[str]:
    """Returns the names of the sweeps in `vidsift.configs.sweeps`."""
    modules = pkgutil.iter_modules(importlib.import_module(BUILTIN_SWEEPS_PACKAGE).__path__)
    return [module.name for module in modules if not module.name.startswith("_")]


def load_sweep(
    spec: str, extra_configs: Mapping[str, str] | None = None, /, **datasets: str
) -> Sweep:
    """Returns the result of `get_sweep` in a built-in sweep module or in a user's file.

    Args:
        spec: `NAME[:OPTIONS]` or `FILE.py[:OPTIONS]`.
        extra_configs: Further configs to train, by row name. A `get_sweep` that has a parameter of
            this name builds their rows. Otherwise each is appended as one row on `data`.
        **datasets: The dataset directories, by parameter name of `get_sweep`, such as `data`.

    Raises:
        UserError: If there is no such sweep, or the arguments do not match its `get_sweep`.
    """
    name, _, options = spec.partition(":")
    module = _import_sweep_module(name)
    if not hasattr(module, "get_sweep"):
        raise UserError(f"{name} does not define get_sweep()")
    arguments: dict[str, Any] = datasets | ({"options": options} if options else {})
    signature = inspect.signature(module.get_sweep)
    if "extra_configs" in signature.parameters:
        arguments["extra_configs"] = extra_configs or {}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        flags = " ".join(
            "--data DIR" if parameter == "data" else f"--data {parameter}=DIR"
            for parameter in signature.parameters
            if parameter not in ("options", "extra_configs")
        )
        raise UserError(f"the sweep {name}: {error}. It takes {flags or 'no --data'}.") from None
    sweep = module.get_sweep(**arguments)
    if not extra_configs or "extra_configs" in arguments:
        return sweep
    if "data" not in datasets:
        raise UserError("--row needs a dataset to train on: pass --data DIR")
    extra_rows = make_rows(extra_configs, datasets["data"])
    return dataclasses.replace(sweep, rows=[*sweep.rows, *extra_rows])


def make_rows(configs_by_name: Mapping[str, str], data: epath.PathLike) -> list[Row]:
    """Returns a row on the dataset `data` for each of `configs_by_name`."""
    return [Row(name, config, data) for name, config in configs_by_name.items()]


def _import_sweep_module(name: str) -> ModuleType:
    """Imports the built-in sweep or the `.py` file `name`."""
    builtin_names = list_builtin_sweeps()
    if name.lower() in builtin_names:
        return importlib.import_module(f"{BUILTIN_SWEEPS_PACKAGE}.{name.lower()}")
    if is_config_file(name):
        return load_config_file(Path(name))
    raise UserError(f"no sweep called {name!r}. Use {', '.join(builtin_names)}, or a .py file.")


def _validate_trial_count(trial_count: int) -> None:
    if not 0 < trial_count <= MAX_TRIAL_COUNT:
        raise UserError(
            f"a sweep must have from 1 to {MAX_TRIAL_COUNT:,} trials, but has {trial_count:,}"
        )
