"""The arguments with which `label` and `ask` call a multimodal model, and their error summary."""

import argparse
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from core_jax.errors import UserError

if TYPE_CHECKING:
    from data_prep.labelling.endpoint import ChatEndpoint
    from data_prep.labelling.responses import LabelingError


def add_endpoint_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    """Adds the endpoint flags to `parser`. `required` applies to `--endpoint` and `--model`."""
    group = parser.add_argument_group("multimodal model")
    group.add_argument(
        "--endpoint",
        required=required,
        metavar="URL",
        help="the OpenAI-compatible server that receives the video frames, such as "
        "http://localhost:11434/v1",
    )
    group.add_argument(
        "--model", required=required, metavar="NAME", help="the model's name at --endpoint"
    )
    group.add_argument(
        "--key-variable",
        metavar="NAME",
        help="the environment variable that holds the API key (default: OPENAI_API_KEY for "
        "OpenAI's own hosts, and no key for any other)",
    )
    group.add_argument(
        "--frames",
        type=int,
        default=16,
        metavar="N",
        help="the number of frames in the image grid that is sent for a video, from 2 to 64 "
        "(default: %(default)s)",
    )
    group.add_argument(
        "--instructions",
        metavar="TEXT",
        help="replace the prompt's task instructions; its description of the image grid and of "
        "the response format stays",
    )
    group.add_argument(
        "--max-tokens",
        type=int,
        default=1024,
        metavar="N",
        help="the maximum number of tokens in a response, including reasoning tokens "
        "(default: %(default)s)",
    )
    group.add_argument(
        "--no-schema",
        action="store_true",
        help="send no JSON schema, for a server that does not support structured output",
    )
    group.add_argument(
        "--workers",
        type=int,
        default=4,
        metavar="N",
        help="the number of concurrent requests (default: %(default)s)",
    )
    group.add_argument(
        "--per-minute",
        type=float,
        metavar="N",
        help="the maximum number of requests per minute, including retries (default: no limit)",
    )
    group.add_argument(
        "--retries",
        type=int,
        default=5,
        metavar="N",
        help="the maximum number of retries of a failed request (default: %(default)s)",
    )


def create_endpoint(args: argparse.Namespace, cache_directory: Path) -> ChatEndpoint:
    """Returns the endpoint that `args` describes, which caches responses in `cache_directory`.

    Raises:
        UserError: If the value of an endpoint flag is out of range.
    """
    from data_prep.labelling.endpoint import ChatEndpoint
    from data_prep.labelling.frame_grid import validate_frame_count

    validate_frame_count(args.frames)
    positive_values = {
        "--max-tokens": args.max_tokens,
        "--workers": args.workers,
        "--per-minute": args.per_minute,
    }
    for flag, value in positive_values.items():
        if value is not None and not value > 0:
            raise UserError(f"{flag} must be above 0, not {value}")
    if args.retries < 0:
        raise UserError(f"--retries cannot be negative, but is {args.retries}")
    return ChatEndpoint(
        args.endpoint,
        args.model,
        cache_directory,
        key_variable=args.key_variable,
        max_tokens=args.max_tokens,
        requests_per_minute=args.per_minute,
        max_retries=args.retries,
    )


def report_error_counts(errors: Iterable[LabelingError], item_name: str) -> None:
    """Prints the number of errors in each category.

    Args:
        errors: The errors of one command.
        item_name: The plural name of what was requested, such as "videos".

    Raises:
        UserError: If any request failed. An invalid response is counted, but does not raise.
    """
    from data_prep.labelling.endpoint import REQUEST_FAILED_CATEGORY

    counts = Counter(error.category for error in errors)
    for category, count in counts.most_common():
        print(f"{category}: {count}")
    if failed_count := counts[REQUEST_FAILED_CATEGORY]:
        raise UserError(
            f"requests failed for {failed_count} {item_name}, as listed above. "
            "Run again to retry only those."
        )
