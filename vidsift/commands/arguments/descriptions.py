"""The arguments of `questions` and `moments`, which generate labels from video descriptions."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from core_jax.errors import UserError

if TYPE_CHECKING:
    from data_prep.questions.generate import VideoDescription


def add_description_arguments(parser: argparse.ArgumentParser, output_help: str) -> None:
    """Adds the input table, `--out` (described by `output_help`) and `--overwrite` to `parser`."""
    parser.add_argument(
        "descriptions",
        type=Path,
        metavar="DESCRIPTIONS",
        help="a table with the columns video and description, and optionally split",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=output_help)
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an existing --out; if that file was edited, a numbered backup is kept",
    )


def read_input_descriptions(args: argparse.Namespace) -> list[VideoDescription]:
    """Returns the rows of the table `args.descriptions`.

    Raises:
        UserError: If the table cannot be read, or `args.out` must not be overwritten.
    """
    from data_prep.questions.generate import read_descriptions

    descriptions = read_descriptions(args.descriptions)
    if args.out.exists():
        if args.out.is_dir() or args.out.samefile(args.descriptions):
            raise UserError(f"{args.out}: --out must name a file, and not the input")
        if not args.overwrite:
            raise UserError(f"{args.out} exists: choose another name, or pass --overwrite")
    return descriptions
