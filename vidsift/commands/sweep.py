"""`vidsift sweep`: trains a grid of configs and seeds, and tabulates the results.

A trial is one row of the sweep with one seed. The option `--cell` selects one.
"""

import argparse
import dataclasses
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from core_jax.errors import UserError
from vidsift.commands.arguments.common import add_rerun_arguments, parse_named_values
from vidsift.commands.train import CONFIG_FLAG_PREFIX, parse_config_overrides

if TYPE_CHECKING:
    from vidsift.sweep import Sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.epilog = (
        "--config.FIELD=VALUE overrides a config field in every row that has the field and does "
        "not set it itself."
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME[:OPTIONS]",
        help="the sweep: benchmark, methods, video_qa, settings, ood, modules, cleaning_ratio, "
        "data_size, noise_rate or a .py file, with options after a colon, as in modules:simbase "
        "or methods:my_model.py,elr; with --vary, a config of `train`",
    )
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="[NAME=]DIR",
        help="the dataset; repeat it for each further dataset that the sweep names, as in "
        "pretrain=DIR",
    )
    row_group = parser.add_mutually_exclusive_group()
    row_group.add_argument(
        "--row",
        dest="rows",
        action="append",
        default=[],
        metavar="[NAME=]CONFIG",
        help="add a config of `train` to the sweep, as in Ours=my_model.py or moments:tan2d,elr; "
        "repeat it for several",
    )
    row_group.add_argument(
        "--vary",
        action="append",
        metavar="FIELD=A,B",
        help="train with each of these values of a config field, and select the best on the val "
        "split; repeat it for a grid over several fields",
    )
    parser.add_argument(
        "--workdir",
        required=True,
        metavar="DIR",
        help="the directory for the runs and the results; repeating the command resumes the sweep",
    )
    parser.add_argument(
        "--seeds",
        type=parse_seeds,
        nargs="+",
        metavar="N",
        help="the random seeds to train each row with, such as 0 1 2 (default: the sweep's own)",
    )
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument(
        "--cell",
        dest="trial_index",
        type=int,
        default=os.environ.get("SLURM_ARRAY_TASK_ID"),
        metavar="INDEX",
        help="run only the trial (a row and a seed) with this index from 0, and the trials that "
        "it depends on (default: $SLURM_ARRAY_TASK_ID if it is set, and otherwise all trials)",
    )
    mode_group.add_argument(
        "--list",
        action="store_true",
        help="validate the sweep and print each trial's index and status, without training",
    )
    mode_group.add_argument(
        "--table", action="store_true", help="tabulate the finished trials, without training"
    )
    add_rerun_arguments(parser, "retrain the runs whose config or code has changed")
    parser.set_defaults(unparsed_arguments=[])


def parse_seeds(text: str) -> list[int]:
    """Returns the integers in `text`, which commas or spaces separate."""
    return [int(word) for word in text.replace(",", " ").split()]


def run_command(args: argparse.Namespace) -> None:
    """Lists, trains or tabulates the sweep that `args` describes."""
    sweep = _build_sweep(args)
    if args.list:
        _list_trials(sweep, args)
    else:
        _run_and_tabulate(sweep, args)


def _build_sweep(args: argparse.Namespace) -> Sweep:
    """Returns the sweep with the seeds and the config overrides of the command line."""
    from vidsift.sweep import load_sweep

    overrides = parse_config_overrides(args.unparsed_arguments)
    if "seed" in overrides:
        raise UserError("a sweep takes its seeds from --seeds, not from --config.seed")
    data_values = list(args.data)
    if "data" in overrides:  # `--config.data` is accepted, as in `vidsift train`.
        data_values.append(f"data={overrides.pop('data')}")
    datasets = parse_named_values("--data", data_values, lambda _: "data")
    if args.vary:
        sweep = _build_grid_sweep(args, datasets, overrides)
    else:
        sweep = load_sweep(args.config, _parse_extra_configs(args.rows), **datasets)
    seeds = list(itertools.chain.from_iterable(args.seeds)) if args.seeds else sweep.seeds
    return dataclasses.replace(sweep, seeds=seeds, overrides={**sweep.overrides, **overrides})


def _parse_extra_configs(values: Sequence[str]) -> dict[str, str]:
    """Returns the config in each of the `values` of `--row`, by row name."""
    from vidsift.sweep.grid import derive_row_name

    configs_by_name: dict[str, str] = {}
    for text in values:
        # An equals sign after a colon is part of the config's options.
        match = re.fullmatch(r"([^=:]+)=(.+)", text)
        is_path = os.path.exists(text.partition(":")[0])
        name, config = match.groups() if match and not is_path else (derive_row_name(text), text)
        if name in configs_by_name:
            raise UserError(f"--row has two rows called {name!r}. Name each with NAME=CONFIG.")
        configs_by_name[name] = config
    return configs_by_name


def _build_grid_sweep(
    args: argparse.Namespace, datasets: Mapping[str, str], overrides: Mapping[str, str]
) -> Sweep:
    """Returns the sweep over every combination of the values in `--vary`."""
    from vidsift.sweep import varying

    flags = [CONFIG_FLAG_PREFIX + text.removeprefix("config.") for text in args.vary]
    varied_fields = parse_config_overrides(flags)
    if list(datasets) != ["data"] or varied_fields.keys() & overrides.keys():
        raise UserError("--vary takes one --data DIR, and fields that no --config.FIELD sets")
    values_by_field = {
        name: [value.strip() for value in text.split(",")] for name, text in varied_fields.items()
    }
    return varying(args.config, datasets["data"], values_by_field)


def _list_trials(sweep: Sweep, args: argparse.Namespace) -> None:
    from vidsift.runs.directory import to_absolute_path
    from vidsift.sweep import staleness, trial_config

    directory = Path(to_absolute_path(args.workdir))
    trial_config.validate_sweep(sweep, directory)
    if not args.fresh:
        staleness.require_up_to_date_runs(sweep, directory, True, args.allow_code_change)
    for index, trial in enumerate(sweep.trials):
        print(f"{index:<4} {trial.get_status(directory):<9} {trial}")


def _run_and_tabulate(sweep: Sweep, args: argparse.Namespace) -> None:
    """Trains the selected trials, unless `--table` is set, and prints the table of results."""
    from vidsift.sweep import format_markdown, runner, staleness

    trials = sweep.trials
    is_single_trial = args.trial_index is not None and not args.table
    if is_single_trial:
        if not 0 <= args.trial_index < len(trials):
            raise UserError(
                f"there is no trial {args.trial_index}: this sweep has 0 to {len(trials) - 1}"
            )
        trials = [trials[args.trial_index]]

    directory = runner.prepare_sweep_directory(sweep, args.workdir)
    if not args.table:
        from core_jax.distributed.initialization import enable_compilation_cache

        enable_compilation_cache()
        runner.run_trials(sweep, trials, directory, args.fresh, args.allow_code_change)
    # In a job array, the task that finishes last writes the table.
    if not is_single_trial or not staleness.has_pending_trials(sweep, directory, args.fresh):
        results = runner.write_sweep_results(sweep, directory, args.allow_code_change)
        print(format_markdown(results), end="")
    failed_trials = [trial for trial in trials if trial.get_status(directory) == "failed"]
    if failed_trials:
        raise UserError(
            f"{len(failed_trials)} of {len(trials)} trials failed; see "
            f"{failed_trials[0].get_failure_path(directory)}. The same command tries them again."
        )
