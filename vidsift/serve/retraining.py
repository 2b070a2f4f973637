"""Builds the shell command that retrains a run with a file of verdicts."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from core_jax.errors import UserError
from core_jax.label_noise.review import IRRELEVANT_VERDICT, iterate_verdict_rows
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory, flatten_config
from vidsift.runs.outputs import find_pretrained_run, open_run_dataset
from vidsift.runs.user_code import serialize_config
from vidsift.sharing.directory import HubReference
from vidsift.task_registry import TASK_REGISTRY

REVIEW_CONFIG_KEY = "labels.review"


class RetrainingPlan(NamedTuple):
    """How to retrain a run.

    Attributes:
        command: A shell command line.
        is_complete_command: False if no built-in config reproduces the run, as with user code.
            `command` then has only the flags to change in the run's original command.
        workdir: The directory of the new run.
    """

    command: str
    is_complete_command: bool
    workdir: Path


def retraining(run: str | Path, verdicts_path: Path) -> RetrainingPlan:
    """Returns the command that trains the config of `run` again, with only the review changed.

    Args:
        run: The run's directory. The new run is `NAME-reviewed` beside it, or `NAME-reviewed-N` if
            that exists.
        verdicts_path: The file of verdicts, such as the result of `Review.file`.

    Raises:
        UserError: If the command would fail: the run used `labels.spoil`, its dataset or its
            `init_from` run is missing or has changed, or its dataset lacks a restored label.
    """
    run_directory = RunDirectory(run)
    config = run_directory.read_manifest().config
    if config["labels"]["spoil"]:
        raise UserError(
            "This run was trained with synthetic label noise (labels.spoil), so verdicts on its "
            "labels do not apply to its dataset."
        )
    _validate_dataset(run_directory, verdicts_path)
    if config["init_from"] and not HubReference.parse(config["init_from"]):
        config = config | {"init_from": str(_require_pretrained_run(run_directory).path)}
    workdir = _find_unused_workdir(Path(run_directory.path))
    review_flags = [
        f"--config.{REVIEW_CONFIG_KEY}={Path(verdicts_path).absolute()}",
        f"--workdir={workdir}",
    ]
    config_flags = _find_shortest_config_flags(config)
    if config_flags is None:
        return RetrainingPlan(format_shell_command(review_flags), False, workdir)
    command = format_shell_command(["vidsift", "train", *config_flags, *review_flags])
    return RetrainingPlan(command, True, workdir)


def format_shell_command(arguments: Iterable[str]) -> str:
    r"""Returns `arguments` as one quoted command line. Non-UTF-8 bytes become `$'\xNN'`."""
    return " ".join(map(_quote_argument, arguments))


def _quote_argument(argument: str) -> str:
    escaped = argument.replace("\\", "\\\\").replace("'", "\\'")
    decoded = os.fsencode(escaped).decode(errors="backslashreplace")
    is_utf8 = decoded == escaped
    return shlex.quote(argument) if is_utf8 else f"$'{decoded}'"


def _validate_dataset(run: RunDirectory, verdicts_path: Path) -> None:
    """Raises `UserError` unless the dataset of `run` has every label that the verdicts keep."""
    try:
        dataset = open_run_dataset(run)
    except UserError as error:
        raise UserError(
            f"The run's dataset is missing or has changed: {str(error).rstrip('.')}. To retrain, "
            f"add --config.data=DATASET --config.{REVIEW_CONFIG_KEY}={verdicts_path} to the run's "
            "command, with a new --workdir."
        ) from None
    removed_qids = {
        qid for qid, cells in dataset.verdicts.items() if cells["verdict"] == IRRELEVANT_VERDICT
    }
    if not removed_qids:
        return
    label_type = TASK_REGISTRY[dataset.metadata.task].annotation_reader.label_type
    for qid, cells, _ in iterate_verdict_rows(verdicts_path, label_type):
        if qid in removed_qids and cells["verdict"] != IRRELEVANT_VERDICT:
            raise UserError(
                f"The restored label with qid {qid} is not in {dataset.path}, because `prepare "
                f"--review` removed it. Run `vidsift prepare` again with --review={verdicts_path}, "
                "and train on that dataset."
            )


def _require_pretrained_run(run: RunDirectory) -> RunDirectory:
    """Returns the `init_from` run of `run`, or raises `UserError` if its weights are not found."""
    pretrained_run = find_pretrained_run(run)
    if pretrained_run is None:
        raise UserError(
            f"The run started from the weights in {run.read_manifest().config['init_from']}, which "
            "are missing or have changed. To retrain, add --config.init_from=RUN and "
            f"--config.{REVIEW_CONFIG_KEY} to the run's command, with a new --workdir."
        )
    return pretrained_run


def _find_unused_workdir(run_path: Path) -> Path:
    """Returns the first of `NAME-reviewed`, `NAME-reviewed-2`, ... that does not exist."""
    stem = re.sub(r"-reviewed(-\d+)?$", "", run_path.name) + "-reviewed"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for path in map(run_path.with_name, names) if not path.exists())


def _find_shortest_config_flags(config: Mapping[str, Any]) -> list[str] | None:
    """Returns the fewest flags that reproduce `config` from a built-in config, or None if none do.

    Each subset of the run's model, method and loss names is tried as the built-in config's options.
    """
    if config["task"] not in TASK_REGISTRY:
        return None
    target_fields = flatten_config(config)
    target_fields.pop(REVIEW_CONFIG_KEY, None)
    component_names = [config[key]["name"] for key in ("model", "method", "loss") if key in config]
    candidates = []
    for option_count in range(len(component_names) + 1):
        for options in itertools.combinations(component_names, option_count):
            config_spec = f"{config['task']}:{','.join(options)}".rstrip(":")
            with contextlib.suppress(UserError):  # Not every subset is a valid list of options.
                candidates.append(_build_config_flags(config_spec, target_fields))
    return min(filter(None, candidates), key=len, default=None)


def _build_config_flags(config_spec: str, target_fields: Mapping[str, Any]) -> list[str] | None:
    """Returns the flags that give `config_spec` the `target_fields`, or None if flags cannot."""
    default_fields = _load_config_fields(config_spec, {})
    overrides = {
        name: str(value)
        for name, value in target_fields.items()
        if default_fields.get(name) != value
    }
    resulting_fields = _load_config_fields(config_spec, overrides)
    # A component's name has the form `module:name` if it refers to user code.
    has_user_code = any(":" in value for name, value in overrides.items() if name.endswith(".name"))
    if has_user_code or not target_fields.items() <= resulting_fields.items():
        return None
    override_flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    return [f"--config={config_spec}", *override_flags]


def _load_config_fields(config_spec: str, overrides: Mapping[str, str]) -> dict[str, Any]:
    """Returns a config's fields by dotted name, in the form in which a run stores them."""
    return flatten_config(serialize_config(load_config(config_spec, overrides).to_dict()))
