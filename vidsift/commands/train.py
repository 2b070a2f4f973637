"""`vidsift train`: trains a model from a config, or resumes an unfinished run."""

import argparse
import json
from collections.abc import Sequence

from core_jax.errors import UserError
from vidsift.commands.arguments.common import add_host_arguments, add_rerun_arguments

CONFIG_FLAG_PREFIX = "--config."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.epilog = (
        "--config.FIELD=VALUE overrides any config field, as in --config.data=DIR or "
        "--config.seed=1."
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME[:OPTIONS]",
        help="the config: moments, qa or a .py file, with comma-separated options after a colon, "
        "as in qa:e_ss,self_paced",
    )
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="the run directory, required except with --show; repeating the command resumes the "
        "run",
    )
    parser.add_argument(
        "--show", action="store_true", help="print all config fields as JSON, without training"
    )
    add_rerun_arguments(parser, "replace the run in --workdir and train from the start")
    add_host_arguments(parser)
    parser.set_defaults(unparsed_arguments=[])


def run_command(args: argparse.Namespace) -> None:
    """Trains the run in `args.workdir`, and prints its metrics as JSON."""
    from vidsift.config import load_config
    from vidsift.label_defaults import apply_label_defaults
    from vidsift.runs.user_code import serialize_config

    config = load_config(args.config, parse_config_overrides(args.unparsed_arguments))
    if args.show:
        values = apply_label_defaults(config).to_dict()
        fields = serialize_config(values) | {"trackers": values["trackers"]}
        print(json.dumps(fields, indent=2, default=repr))
        return
    if not args.workdir:
        raise UserError("name the run directory with --workdir=DIR")

    from core_jax.distributed import initialization

    # The distributed runtime must start before anything initializes a JAX backend.
    initialization.initialize_distributed(args.coordinator, args.hosts, args.host)
    initialization.enable_compilation_cache()

    from vidsift.training import train_and_evaluate

    metrics = train_and_evaluate(
        config, args.workdir, fresh=args.fresh, allow_code_change=args.allow_code_change
    )
    if initialization.is_primary_host():
        print(json.dumps(metrics, indent=2))


def parse_config_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Parses flags of the form `--config.FIELD=VALUE` or `--config.FIELD VALUE`.

    Args:
        arguments: The command-line arguments that argparse did not recognize.

    Returns:
        The text of each value, by dotted field name.

    Raises:
        UserError: If an argument is not such a flag, has no value, or repeats a field with a
            different value.
    """
    overrides: dict[str, str] = {}
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        flag, separator, value = argument.partition("=")
        if not flag.startswith(CONFIG_FLAG_PREFIX):
            raise UserError(
                f"unknown argument {argument!r}; a field is set with "
                f"{CONFIG_FLAG_PREFIX}FIELD=VALUE"
            )
        if not separator:
            next_argument = next(remaining_arguments, None)
            if next_argument is None or next_argument.startswith("--"):
                raise UserError(f"{flag} needs a value: {flag}=VALUE")
            value = next_argument
        first_value = overrides.setdefault(flag.removeprefix(CONFIG_FLAG_PREFIX), value)
        if first_value != value:
            raise UserError(f"{flag} is given twice, as {first_value} and as {value}")
    return overrides
