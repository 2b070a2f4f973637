"""`vidsift report`: writes an HTML report on a run, a sweep or a dataset."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "directory", metavar="DIR", help="the directory of a run, a sweep or a dataset"
    )
    parser.add_argument(
        "--out", metavar="FILE", help="the HTML file to write (default: DIR/report.html)"
    )
    parser.add_argument(
        "--videos",
        metavar="VIDEOS",
        help="the directory of videos to take thumbnails from (default: the one that the dataset "
        "was prepared from)",
    )


def run_command(args: argparse.Namespace) -> None:
    """Writes the report on `args.directory`, and prints its path."""
    from vidsift.report import report

    print(report(args.directory, args.out, args.videos))
