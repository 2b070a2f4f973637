"""`vidsift moments`: generates moment labels from descriptions of whole videos."""

import argparse
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from core_jax.errors import UserError
from vidsift.commands.arguments.common import add_cache_argument
from vidsift.commands.arguments.descriptions import (
    add_description_arguments,
    read_input_descriptions,
)

if TYPE_CHECKING:
    from data_prep.dataset.sources import FeatureSource

CHECKSUM_MARKER_DIRECTORY_NAME = ".moments"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    add_description_arguments(parser, "the JSON Lines file of moment labels to write")
    input_group = parser.add_mutually_exclusive_group(required=True)
    input_group.add_argument(
        "--features",
        type=Path,
        metavar="DIR",
        help="a directory of feature files, named by video id, that --encoder computed",
    )
    input_group.add_argument(
        "--videos", type=Path, metavar="DIR", help="a directory of videos, named by video id"
    )
    parser.add_argument(
        "--encoder",
        metavar="NAME",
        help="the Hugging Face name or directory of a CLIP or SigLIP model; required with "
        "--features (default with --videos: google/siglip-base-patch16-224)",
    )
    parser.add_argument(
        "--fps",
        type=float,
        help="feature rows per second: the rate of --features, or the rate at which to encode "
        "--videos (default with --videos: 2)",
    )
    parser.add_argument(
        "--durations",
        action="append",
        default=[],
        metavar="CSV",
        help="a table of video ids and durations in seconds, for --features; repeatable",
    )
    add_cache_argument(parser)
    parser.add_argument(
        "--min-match",
        type=float,
        metavar="P",
        help="omit an event if the probability that it occurs in the video is below P "
        "(default: 0.25)",
    )


def run_command(args: argparse.Namespace) -> None:
    """Aligns the events of `args.descriptions` with their videos, and writes `args.out`."""
    from core_jax.distributed.initialization import enable_compilation_cache
    from core_jax.io.files import write_jsonl
    from data_prep.annotations.durations import read_durations
    from data_prep.jobs.output_guard import replace_output
    from morp_jax.pseudo_labels import MIN_PRESENCE_PROBABILITY
    from vidsift.pseudo_labels import generate_moment_labels

    min_match = MIN_PRESENCE_PROBABILITY if args.min_match is None else args.min_match
    if not 0 <= min_match < 1:
        raise UserError(f"--min-match is a probability below 1, not {min_match}")
    if args.fps is not None and not 0 < args.fps < math.inf:
        raise UserError(f"--fps must be a positive number, not {args.fps}")
    descriptions = read_input_descriptions(args)
    durations = read_durations(*args.durations)
    video_ids = {description.video for description in descriptions}
    source = _create_source(args, video_ids, durations)
    enable_compilation_cache()
    records = generate_moment_labels(descriptions, source, durations, min_match)
    if not records:
        raise UserError(
            f"{args.descriptions}: no event could be aligned with its video. Descriptions must be "
            "English sentences that say what someone or something does in these videos."
        )
    marker_directory = args.out.parent / CHECKSUM_MARKER_DIRECTORY_NAME
    with replace_output(args.out, marker_directory, back_up_edits=True) as temporary_path:
        write_jsonl(temporary_path, records)
    labeled_ids = {record["vid"] for record in records}
    print(f"{args.out}: {len(records)} labels for {len(labeled_ids)} of {len(video_ids)} videos")


def _create_source(
    args: argparse.Namespace, video_ids: set[str], durations: Mapping[str, float]
) -> FeatureSource:
    """Returns the source for `--videos` or `--features`. Raises if durations are unknown."""
    from data_prep.dataset.sources import FeatureFileSource, VideoFileSource
    from data_prep.encoders.names import DEFAULT_VIDEO_ENCODER

    if args.videos:
        encoder = args.encoder or DEFAULT_VIDEO_ENCODER
        return VideoFileSource(args.videos, encoder, args.fps, cache_directory=args.cache)
    source = FeatureFileSource(args.features, args.encoder, args.fps)
    if not durations and source.locate_videos(video_ids) and not source.has_durations():
        raise UserError("the feature files do not record their duration: give --durations or --fps")
    return source
