"""The arguments with which `find` and `ask` select and load a model."""

import argparse
import atexit
import gc
from typing import TYPE_CHECKING

from core_jax.errors import UserError
from vidsift.commands.arguments.common import (
    add_cache_argument,
    add_encoder_weights_argument,
    add_trust_argument,
)

if TYPE_CHECKING:
    from vidsift.inference.model import Model

# Allocations between garbage collections. Most of a query's time is spent on imports, which
# allocate many objects and leave little garbage.
GC_THRESHOLD = 200_000


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `load_model` reads, and those that format results, to `parser`."""
    parser.add_argument(
        "--run",
        metavar="DIR",
        help="a trained run, an export, or hf://OWNER/NAME; without it, `find` uses the "
        "training-free search",
    )
    add_encoder_arguments(parser)
    parser.add_argument(
        "--duration",
        type=float,
        metavar="SECONDS",
        help="the duration of the video that a feature file covers (default: from the file's "
        "timestamps, or its row count and the feature rate)",
    )
    parser.add_argument(
        "--top",
        type=int,
        default=5,
        metavar="N",
        help="the maximum number of results for each query; a video has at most 10 windows, and "
        "a question 5 answers (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON Lines")
    add_trust_argument(parser)


def add_encoder_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say how a loaded model encodes videos to `parser`."""
    parser.add_argument(
        "--encoder",
        metavar="NAME",
        help="the Hugging Face name or directory of the CLIP or SigLIP model for the training-free "
        "search; a run uses its own encoder, and this locates an export's local one "
        "(default: google/siglip-base-patch16-224)",
    )
    add_encoder_weights_argument(parser)
    parser.add_argument(
        "--fps",
        type=float,
        help="feature rows per second of video; a run uses its own rate (default: 2)",
    )
    add_cache_argument(parser)


def load_model(args: argparse.Namespace, command: str, texts: list[str]) -> Model:
    """Validates the arguments and loads the model, so that errors occur before video encoding.

    Args:
        args: The parsed flags of `add_model_arguments`, and the positional `video`.
        command: The command that the model must support, "find" or "ask".
        texts: The queries or questions.

    Raises:
        UserError: If an argument is invalid, or the model does not support `command`.
    """
    if args.top < 1:
        raise UserError(f"--top must be at least 1, not {args.top}")
    if not all(text.strip() for text in texts):
        raise UserError("a query is empty")
    if not args.video.exists():
        raise UserError(f"{args.video}: no such file or directory")

    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # Skips the collection at exit.

    from core_jax.distributed.initialization import enable_compilation_cache
    from vidsift.inference.model import load

    enable_compilation_cache()
    model = load(
        args.run,
        encoder=args.encoder,
        fps=args.fps,
        weights=args.encoder_weights,
        cache=args.cache,
        trust_code=args.trust_code,
    )
    model.require_command(command)
    return model
