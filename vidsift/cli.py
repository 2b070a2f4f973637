"""The entry point of the `vidsift` command.

Only the module of the requested command is imported, so a command does not pay for the imports of
the others.
"""

import argparse
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from core_jax.allocator import keep_freed_memory
from core_jax.errors import UserError

# The commands in the order of `--help`. Each has a module of the same name in `vidsift.commands`.
COMMAND_SUMMARIES = {
    "demo": "train both tasks on synthetic videos and write a report, offline",
    "harvest": "download videos and their descriptions",
    "label": "generate moment labels or descriptions for videos with a multimodal model",
    "questions": "generate question-answer pairs from video descriptions",
    "moments": "generate moment labels by aligning described events with their videos",
    "prepare": "build a dataset from annotations and videos or features",
    "train": "train a model from a config, or resume training",
    "evaluate": "score a trained run on a dataset",
    "export": "write a trained run as safetensors, a config and a model card, to share",
    "score": "score a file of predictions against an annotation file",
    "find": "find the moments of a video that match a text query",
    "ask": "answer a question about a video",
    "serve": "search, play, review and label videos in a browser",
    "sweep": "train a grid of configs and seeds, and tabulate the results",
    "report": "write an HTML report on a run, a sweep or a dataset",
    "figure": "draw the ground truth beside several runs' predictions, as PDF or SVG",
}
LOGGED_PACKAGES = ("core_jax", "data_prep", "morp_jax", "vidsift", "vqa_jax")


class StoreOnceAction(argparse.Action):
    """Stores a value, and rejects a flag that is repeated with a different value.

    The default action would silently keep the last value. This one also records each value that
    was passed in the dict `args.explicit_values`, by destination.
    """

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        explicit_values = vars(args).setdefault("explicit_values", {})
        first_value = explicit_values.setdefault(self.dest, value)
        if first_value is not value and first_value != value:  # NaN is unequal to itself.
            parser.error(f"{flag} is given twice, as {first_value} and as {value}")
        setattr(args, self.dest, value)


class PrintVersionAction(argparse.Action):
    """Prints the version. Unlike the `version` action, it reads package metadata only if used."""

    def __call__(self, parser: Any, *_: Any) -> None:  # type: ignore[override]
        from importlib import metadata

        print("vidsift", metadata.version("vidsift"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command. Results go to stdout, and progress and errors to stderr.

    Args:
        argv: The arguments after the program name. If None, those of `sys.argv`.

    Returns:
        The exit status: 0 on success, 1 after a `UserError` or `OSError`, 130 after Ctrl-C, and
        141 if stdout was closed.
    """
    args = _parse_arguments(sys.argv[1:] if argv is None else list(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Print the original bytes of a file name that is not valid UTF-8.
        sys.stdout.reconfigure(errors="surrogateescape")
    keep_freed_memory()
    logging.basicConfig(format="%(message)s")
    for package in LOGGED_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        args.run_command(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Python flushes stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (UserError, OSError) as error:
        print(f"vidsift: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("vidsift: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parses `argv`, importing only the module of the command that it names."""
    parser = argparse.ArgumentParser(
        prog="vidsift", description="Video QA and moment retrieval from noisy labels."
    )
    parser.add_argument(
        "--version", action=PrintVersionAction, nargs=0, help="print the version and exit"
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMAND_SUMMARIES.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        if argv[:1] == [name]:
            subparser.register("action", None, StoreOnceAction)
            module = importlib.import_module(f"vidsift.commands.{name}")
            module.add_arguments(subparser)
            subparser.set_defaults(run_command=module.run_command)
    args, unparsed_arguments = parser.parse_known_args(argv)
    # A command that takes `--config.FIELD` flags opts in by giving this attribute a default.
    if unparsed_arguments and "unparsed_arguments" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unparsed_arguments)}")
    args.unparsed_arguments = unparsed_arguments
    return args
