"""`vidsift figure`: draws the ground truth beside the predictions of several runs."""

import argparse

from vidsift.report.figure import DEFAULT_LABEL_COUNT, DEFAULT_WIDTH_INCHES, write_figure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="finished runs that were scored on the same labels"
    )
    parser.add_argument("--out", required=True, metavar="FILE", help="the .pdf or .svg to write")
    parser.add_argument(
        "--names",
        nargs="+",
        default=(),
        metavar="NAME",
        help="a name for each run (default: the name of its directory, or of its row in a sweep)",
    )
    parser.add_argument(
        "--split",
        default="",
        metavar="NAME",
        help="the split (default: the first run's first test split, or else val)",
    )
    selection_group = parser.add_mutually_exclusive_group()
    selection_group.add_argument(
        "--qid",
        dest="qids",
        action="extend",
        nargs="+",
        default=[],
        metavar="QID",
        help="the ids of the labels to draw, in this order",
    )
    selection_group.add_argument(
        "--count",
        type=int,
        default=DEFAULT_LABEL_COUNT,
        metavar="N",
        help="without --qid, the number of labels to draw, at evenly spaced ranks of the runs' "
        "mean score (default: %(default)s)",
    )
    parser.add_argument(
        "--width",
        type=float,
        default=DEFAULT_WIDTH_INCHES,
        metavar="INCHES",
        help="the figure's width (default: %(default)s, one column of a two-column paper)",
    )
    parser.add_argument(
        "--videos",
        metavar="VIDEOS",
        help="the directory of videos to take frames from (default: the one that the dataset was "
        "prepared from)",
    )


def run_command(args: argparse.Namespace) -> None:
    """Writes the figure, and prints its path and a description of its labels."""
    figure = write_figure(
        args.runs,
        args.out,
        names=args.names,
        split=args.split,
        qids=args.qids,
        count=args.count,
        width_inches=args.width,
        videos=args.videos,
    )
    print(figure.path)
    print(figure.description)
