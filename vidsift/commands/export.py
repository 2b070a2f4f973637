"""`vidsift export`: writes a finished run as a model to share."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="the directory of a finished run")
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="the directory for model.safetensors, config.json, README.md and any code that the "
        "model needs; no existing file is replaced",
    )


def run_command(args: argparse.Namespace) -> None:
    """Exports `args.run`, and prints the path of the export."""
    from vidsift.sharing.export import export_run

    print(export_run(args.run, args.out))
