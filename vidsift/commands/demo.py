"""`vidsift demo`: trains both tasks on synthetic videos, and writes a report."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/demo"),
        metavar="DIR",
        help="the directory for the videos, datasets, runs and report; an earlier demo in it is "
        "resumed (default: %(default)s)",
    )


def run_command(args: argparse.Namespace) -> None:
    """Runs the demo in `args.out`, and prints its table of results."""
    from core_jax.distributed.initialization import enable_compilation_cache
    from vidsift.demo.pipeline import REPORT_FILENAME, run_demo
    from vidsift.sweep import format_markdown

    enable_compilation_cache()
    print(format_markdown(run_demo(args.out)))
    print(f"The report is {args.out / REPORT_FILENAME}")
