"""`vidsift harvest`: downloads videos and their descriptions, from URLs or search keywords."""

import argparse
from pathlib import Path

from core_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    input_group = parser.add_mutually_exclusive_group(required=True)
    input_group.add_argument(
        "--urls",
        type=Path,
        metavar="FILE",
        help="a text file with one URL per line: a video, page, playlist or feed that yt-dlp reads",
    )
    input_group.add_argument(
        "--keywords", type=Path, metavar="FILE", help="a text file with one search query per line"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the output directory for videos/ and descriptions.csv",
    )
    parser.add_argument(
        "--max-seconds",
        type=float,
        default=300,
        metavar="SECONDS",
        help="skip videos that are longer than this (default: %(default)s)",
    )
    parser.add_argument(
        "--per-keyword",
        type=int,
        default=20,
        metavar="N",
        help="the number of search results to consider for each query, including those that are "
        "skipped (default: %(default)s)",
    )
    parser.add_argument(
        "--workers",
        type=int,
        default=4,
        metavar="N",
        help="the number of URLs or queries to process concurrently (default: %(default)s)",
    )
    parser.add_argument(
        "--search",
        default="ytsearch",
        metavar="PREFIX_OR_URL",
        help="how to search for --keywords: a yt-dlp search prefix, or a URL with {} for the "
        "query (default: %(default)s)",
    )
    parser.add_argument(
        "--js-runtimes",
        action="append",
        default=[],
        metavar="RUNTIME[:PATH]",
        help="a JavaScript runtime that yt-dlp may use besides Deno, such as node; repeatable",
    )


def run_command(args: argparse.Namespace) -> None:
    """Downloads to `args.out`, and prints how many videos had each outcome."""
    from data_prep.harvest.download import harvest_videos
    from data_prep.harvest.url_lists import read_keyword_sources, read_url_sources

    if not (args.max_seconds > 0 and args.per_keyword > 0 and args.workers > 0):
        raise UserError("--max-seconds, --per-keyword and --workers must be above 0")
    if args.urls:
        sources = read_url_sources(args.urls)
    else:
        sources = read_keyword_sources(args.keywords, args.search, args.per_keyword)
    outcome_counts = harvest_videos(
        sources, args.out, args.max_seconds, args.js_runtimes, args.workers
    )
    for outcome, count in outcome_counts.most_common():
        print(f"{outcome}: {count}")
    if set(outcome_counts) == {"failed"}:
        raise UserError("every download failed")
