"""Parses the options of the built-in sweeps: models, methods and the user's config files."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from core_jax.errors import UserError
from vidsift.config import load_config
from vidsift.runs.user_code import load_config_file
from vidsift.sweep.grid import derive_row_name, is_config_file

# The row name of each method, by its config option.
METHOD_ROW_NAMES = {
    "plain": "Plain",
    "recorrect": "ReCorrect",
    "self_paced": "Self-paced",
    "sift": "Sift",
    "mean_teacher": "Mean teacher",
    "co_teaching": "Co-teaching",
    "elr": "ELR",
}
PAPER_METHOD_BY_TASK = {"moments": "recorrect", "qa": "self_paced"}
GENERAL_METHODS = ("sift", "mean_teacher", "co_teaching", "elr")  # For either task.
ALL_METHODS_OPTION = "all"


class BaseConfig(NamedTuple):
    """The config that a sweep varies: that of a task, or that of a user's file.

    Attributes:
        task: The task's name.
        name: `task`, or the path of the file.
        options: The options that every row passes to `get_config`.
    """

    task: str
    name: str
    options: tuple[str, ...]

    @classmethod
    def from_options(cls, task: str, options: Sequence[str]) -> BaseConfig:
        """Returns the config of the file among `options`, or else that of `task`.

        Raises:
            UserError: If `options` has several files.
        """
        file_specs = [option for option in options if is_config_file(option)]
        if len(file_specs) > 1:
            raise UserError(
                f"this sweep varies one config, not {' and '.join(file_specs)}. Add others with "
                "--row."
            )
        name, _, file_options = (file_specs or [task])[0].partition(":")
        presets = [option for option in options if option not in file_specs]
        return cls(task, name, (*split_options(file_options), *presets))

    @property
    def model_name(self) -> str:
        """The name of the built-in model, or of the file."""
        spec = self.format_spec()
        return derive_row_name(spec) if is_config_file(spec) else load_config(spec).model.name

    def format_spec(self, preset: str = "") -> str:
        """Returns the `--config` value of a row, with the method or setting `preset` if given.

        Raises:
            UserError: If the user's file does not apply `preset`.
        """
        options = ",".join(filter(None, (*self.options, preset)))
        spec = f"{self.name}:{options}" if options else self.name
        if preset and is_config_file(spec):
            self._require_applied_preset(spec, preset)
        return spec

    def _require_applied_preset(self, spec: str, preset: str) -> None:
        """Checks that the file's config `spec` has the method that `preset` selects."""
        get_config = getattr(load_config_file(Path(self.name)), "get_config", None)
        takes_options = get_config is None or inspect.signature(get_config).parameters
        expected_method = load_config(f"{self.task}:{preset}").method.name
        if not takes_options or load_config(spec).method.name != expected_method:
            raise UserError(
                f"this sweep selects each row's method with an option, such as {preset!r}, which "
                f"{self.name} does not apply. Define get_config(options=''), start from "
                f"{self.task}.get_config(options), and keep its config.method. To add the file "
                f"unchanged, use --row {self.name}."
            )


def split_options(options: str) -> list[str]:
    """Returns the comma-separated `options`. Names are lowercased, and file paths are unchanged."""
    names = []
    for option in map(str.strip, options.split(",")):
        names += [option] if is_config_file(option) else option.lower().split()
    return names


def parse_moment_options(options: str) -> BaseConfig:
    """Returns the config that `options` selects for a sweep of moment retrieval."""
    return BaseConfig.from_options("moments", split_options(options))


def parse_method_options(task: str, options: str) -> tuple[BaseConfig, dict[str, str]]:
    """Parses the options of a sweep that compares methods.

    Args:
        task: The task's name.
        options: Options of the task's config or a user's file, and any number of methods or "all".

    Returns:
        The config without a method, and the `--config` value of each method by its row name. The
        first is plain training. Unless `options` names methods, the paper's and `sift` follow.
    """
    names = split_options(options)
    methods = [name for name in names if name in METHOD_ROW_NAMES]
    if ALL_METHODS_OPTION in names:
        methods += [PAPER_METHOD_BY_TASK[task], *GENERAL_METHODS]
    other_names = [name for name in names if name not in (*methods, ALL_METHODS_OPTION)]
    base_config = BaseConfig.from_options(task, other_names)
    methods = ["plain", *(methods or [PAPER_METHOD_BY_TASK[task], "sift"])]
    return base_config, {METHOD_ROW_NAMES[name]: base_config.format_spec(name) for name in methods}
