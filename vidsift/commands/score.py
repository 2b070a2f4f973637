"""`vidsift score`: scores a predictions file from any system against an annotation file."""

import argparse
import json

from vidsift.commands.arguments.common import add_column_argument, parse_columns
from vidsift.task_registry import TASK_REGISTRY


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "task", choices=list(TASK_REGISTRY), help="the task that the labels are for"
    )
    parser.add_argument(
        "truth", metavar="TRUTH", help="an annotation file, in any layout that `prepare` reads"
    )
    parser.add_argument(
        "predictions", metavar="PREDICTIONS", help="a file with a prediction for each qid"
    )
    add_column_argument(parser)
    parser.add_argument(
        "--durations",
        metavar="CSV",
        help="a table of video ids and durations in seconds; a ground-truth window that ends "
        "after its video is clipped",
    )
    parser.add_argument(
        "--split",
        metavar="NAME",
        help="score only the rows with this value in the split column of TRUTH (default: all rows)",
    )
    parser.add_argument(
        "--no-wups", action="store_true", help="for qa, omit the WUPS metrics, which load WordNet"
    )
    parser.add_argument(
        "--per-label", metavar="CSV", help="write each label's score to this file, lowest first"
    )
    parser.add_argument(
        "--details",
        action="store_true",
        help="for moments, add the remaining metrics of the official QVHighlights scorer",
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as one JSON object")


def run_command(args: argparse.Namespace) -> None:
    """Prints the metrics of `args.predictions` against `args.truth`."""
    from vidsift.scoring import format_metrics, score_files

    reader = TASK_REGISTRY[args.task].annotation_reader
    columns = parse_columns(args.column, (*reader.annotation_roles, *reader.prediction_roles))
    include_wups = not args.no_wups
    metrics = score_files(
        args.task,
        args.truth,
        args.predictions,
        args.durations,
        args.split,
        include_wups,
        args.per_label,
        args.details,
        columns,
    )
    print(json.dumps(metrics) if args.json else format_metrics(metrics))
