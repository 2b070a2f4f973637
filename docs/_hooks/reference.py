"""MkDocs hook that generates the command and config references from the code.

A page marks the position of a generated section with the comment `<!-- generated: NAME. ... -->`.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

import griffe
from vidsift.configs.common import COMMON_FIELDS

from vidsift.cli import COMMAND_SUMMARIES

MARKER_PATTERN = re.compile(r"<!-- generated: (\w+)\..*?-->", re.DOTALL)
HELP_WIDTH = 100
# Each built-in config, with its heading and the module that documents its hyperparameters.
TASKS = {
    "moments": ("Moment retrieval", "morp_jax.defaults"),
    "qa": ("Question answering", "vqa_jax.defaults"),
}


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Returns the `markdown` of a page with each marker replaced by its generated section."""
    generators = {"commands": format_commands, "config": format_config_fields}
    return MARKER_PATTERN.sub(lambda match: generators[match[1]](), markdown)


def format_commands() -> str:
    """Returns a section for each command, with the output of its `--help`."""
    sections = []
    for name, summary in COMMAND_SUMMARIES.items():
        parser = argparse.ArgumentParser(
            prog=f"vidsift {name}",
            description=summary,
            formatter_class=lambda prog: argparse.HelpFormatter(prog, width=HELP_WIDTH),
            add_help=False,
            color=False,
        )
        importlib.import_module(f"vidsift.commands.{name}").add_arguments(parser)
        sections.append(f"## `{name}`\n\n```text\n{parser.format_help()}```")
    return "\n\n".join(sections)


def format_config_fields() -> str:
    """Returns the tables of the common fields, and of each task's presets and hyperparameters."""
    rows = [
        (f"`{name}`", f"`{field.default!r}`", field.description)
        for name, field in COMMON_FIELDS.items()
    ]
    sections = ["## Common fields", _format_table(("field", "default", "description"), rows)]
    for config_name, (heading, module_name) in TASKS.items():
        sections += [f"## {heading}", _format_model_presets(config_name)]
        sections += _format_module_hyperparameters(module_name)
    sections.append("## Methods for both tasks")
    sections += _format_module_hyperparameters("core_jax.methods.defaults")
    return "\n\n".join(sections)


def _format_module_hyperparameters(module_name: str) -> list[str]:
    """Returns a section for each dataclass that the module `module_name` defines."""
    return [
        _format_hyperparameters(value)
        for value in vars(importlib.import_module(module_name)).values()
        if inspect.isclass(value) and value.__module__ == module_name
    ]


def _format_model_presets(config_name: str) -> str:
    """Returns a table of the common fields whose default depends on the model."""
    module = importlib.import_module(f"vidsift.configs.{config_name}")
    configs = {model: module.get_config(model) for model in module.MODEL_PRESETS}
    rows = []
    for name, field in COMMON_FIELDS.items():
        values = [config[name] for config in configs.values()]
        if any(value != field.default for value in values):
            rows.append((f"`{name}`", *(f"`{value!r}`" for value in values)))
    header = ("field", *(f"`{config_name}:{model}`" for model in configs))
    return f"Each model replaces these common defaults:\n\n{_format_table(header, rows)}"


def _format_hyperparameters(hyperparameter_class: type) -> str:
    """Returns the text of a dataclass's docstring, and a table of the fields that it declares.

    Raises:
        KeyError: If the docstring's `Attributes` section omits a field.
    """
    docstring = griffe.Docstring(inspect.getdoc(hyperparameter_class) or "")
    text, attributes = docstring.parse("google", warnings=False)
    descriptions = {attribute.name: attribute.description for attribute in attributes.value}
    rows = [
        (f"`{field.name}`", f"`{field.default!r}`", descriptions[field.name])
        for field in dataclasses.fields(hyperparameter_class)
        if field.name in inspect.get_annotations(hyperparameter_class)
    ]
    heading = hyperparameter_class.__name__.removesuffix("Hyperparameters")
    table = _format_table(("field", "default", "description"), rows)
    return f"### {heading}\n\n{text.value}\n\n{table}"


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a Markdown table. Line breaks within a cell become spaces."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |".replace("\n", " ") for cells in lines)
