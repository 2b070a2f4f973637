"""`vidsift label`: generates moment labels or descriptions of videos with a multimodal model."""

import argparse
from pathlib import Path

from core_jax.errors import UserError
from vidsift.commands.arguments.endpoint import (
    add_endpoint_arguments,
    create_endpoint,
    report_error_counts,
)

RESPONSE_CACHE_DIRECTORY_NAME = "label-replies"
OUTPUT_SUFFIX_BY_LABEL_TYPE = {"moments": ".jsonl", "descriptions": ".csv"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("videos", type=Path, metavar="VIDEOS", help="a directory of videos")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="the file to write: .jsonl for moments, .csv for descriptions; responses are cached "
        f"in {RESPONSE_CACHE_DIRECTORY_NAME}/ next to it",
    )
    parser.add_argument(
        "--kind",
        dest="label_type",
        choices=list(OUTPUT_SUFFIX_BY_LABEL_TYPE),
        default="moments",
        help="generate moments, which are queries with time windows, or descriptions of whole "
        "videos (default: %(default)s)",
    )
    parser.add_argument(
        "--max-events",
        type=int,
        default=8,
        metavar="N",
        help="the maximum number of events per video that the response schema allows "
        "(default: %(default)s)",
    )
    add_endpoint_arguments(parser, required=True)


def run_command(args: argparse.Namespace) -> None:
    """Labels every video in `args.videos`, and writes the labels to `args.out`."""
    from data_prep.jobs.output_guard import replace_output, require_replaceable_output
    from data_prep.jobs.state import acquire_exclusive_lock
    from data_prep.labelling.labeller import VideoLabeler, write_descriptions, write_moments
    from data_prep.video.discovery import list_videos

    _validate_arguments(args)
    cache_directory = args.out.parent / RESPONSE_CACHE_DIRECTORY_NAME
    endpoint = create_endpoint(args, cache_directory)
    videos = list_videos(args.videos)
    use_schema = not args.no_schema
    labeler = VideoLabeler(
        endpoint, args.label_type, args.frames, args.instructions, use_schema, args.max_events
    )
    write_labels = write_moments if args.label_type == "moments" else write_descriptions
    lock_path = cache_directory / f"{args.out.name}.lock"
    with acquire_exclusive_lock(lock_path, f"{args.out}: another label is writing it"):
        require_replaceable_output(args.out, cache_directory)  # Fails before any paid request.
        results = labeler.label_videos(videos, args.workers)
        label_counts = [len(result.windows_by_text) for result in results if result.windows_by_text]
        if label_counts:
            with replace_output(args.out, cache_directory) as temporary_path:
                write_labels(temporary_path, results)

    if label_counts:
        print(
            f"{args.out}: {sum(label_counts)} {args.label_type} for {len(label_counts)} of "
            f"{len(videos)} videos"
        )
    report_error_counts((error for result in results for error in result.errors), "videos")
    if not label_counts:
        raise UserError(f"no video got a label, so {args.out} was not written")


def _validate_arguments(args: argparse.Namespace) -> None:
    expected_suffix = OUTPUT_SUFFIX_BY_LABEL_TYPE[args.label_type]
    if args.out.suffix.lower() != expected_suffix:
        raise UserError(f"{args.out}: --kind {args.label_type} writes a {expected_suffix} file")
    if args.max_events < 1:
        raise UserError(f"--max-events must be above 0, not {args.max_events}")
