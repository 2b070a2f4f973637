"""Command-line arguments that several commands have, and parsers for their values."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from core_jax.errors import UserError


def parse_named_values(
    flag: str, values: Sequence[str], get_default_name: Callable[[str], str]
) -> dict[str, str]:
    """Parses the values of a repeatable flag of the form `--flag [NAME=]VALUE`.

    Args:
        flag: The flag, for error messages.
        values: The text of each occurrence. An existing path is never split at "=".
        get_default_name: Returns the name for a value that has none.

    Returns:
        The values by name, with a leading "~" expanded.

    Raises:
        UserError: If two values have the same name.
    """
    values_by_name: dict[str, str] = {}
    for text in values:
        match = re.fullmatch(r"([\w.-]+)=(.+)", text)
        if match and not os.path.exists(text):
            name, value = match.groups()
        else:
            name = get_default_name(text)
            value = text
        if name in values_by_name:
            raise UserError(
                f"{flag} is given twice, as {values_by_name[name]} and as {value}. "
                f"Give each a distinct name: {flag} NAME=VALUE."
            )
        values_by_name[name] = os.path.expanduser(value)
    return values_by_name


def add_column_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--column` to `parser`. `parse_columns` parses its values."""
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="ROLE=NAME",
        help="read ROLE from the column or JSON key NAME, as in answer=label; an empty NAME means "
        "that no column has the role; repeatable (default: detected from the column names)",
    )


def parse_columns(values: Sequence[str], roles: Sequence[str]) -> dict[str, list[str]]:
    """Returns the column names by role. An empty name means that no column has the role.

    Args:
        values: The text of each `--column ROLE=NAME`.
        roles: The roles that the command accepts.

    Raises:
        UserError: If a value has no "=", or its role is not in `roles`.
    """
    names_by_role: dict[str, list[str]] = {}
    for value in values:
        role, separator, name = value.partition("=")
        if not separator or role not in roles:
            raise UserError(f"--column {value}: expected ROLE=NAME. The roles: {', '.join(roles)}")
        names_by_role.setdefault(role, []).append(name.strip())
    return names_by_role


def add_cache_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--cache` to `parser`."""
    parser.add_argument(
        "--cache",
        type=Path,
        metavar="DIR",
        help="the directory that caches encoded videos (default: vidsift/features under "
        "$XDG_CACHE_HOME or ~/.cache)",
    )


def add_encoder_weights_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--encoder-weights` to `parser`."""
    parser.add_argument(
        "--encoder-weights",
        type=Path,
        metavar="FILE",
        help="the safetensors weights of the c3d encoder; other encoders download their weights",
    )


def add_trust_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--trust-code` to `parser`."""
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="allow a run with a custom model or task to import the Python code stored in it",
    )


def add_rerun_arguments(parser: argparse.ArgumentParser, fresh_help: str) -> None:
    """Adds `--fresh`, described by `fresh_help`, and `--allow-code-change` to `parser`."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--fresh",
        action="store_true",
        help=f"{fresh_help}; verdicts and files that you added or edited are kept",
    )
    group.add_argument(
        "--allow-code-change",
        action="store_true",
        help="reuse or resume a run although its source code has changed since it was started",
    )


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that describe a multi-host job to `parser`."""
    group = parser.add_argument_group("multi-host jobs (detected under Slurm and on TPU pods)")
    group.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="the address on which process 0 coordinates training; `prepare` does not need it",
    )
    group.add_argument("--hosts", type=int, metavar="N", help="the number of processes in the job")
    group.add_argument(
        "--host", type=int, metavar="INDEX", help="the index of this process, from 0 to N - 1"
    )
