"""`vidsift serve`: runs the local web app for searching, playing, reviewing and labeling."""

import argparse
import importlib.util
import logging
import signal
from pathlib import Path

from core_jax.errors import UserError
from vidsift.commands.arguments.common import add_trust_argument
from vidsift.commands.arguments.model import add_encoder_arguments

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        metavar="VIDEOS",
        help="a directory of videos to search, play and label (default: the videos that a run's "
        "dataset was prepared from)",
    )
    parser.add_argument(
        "--run",
        action="extend",
        nargs="+",
        default=[],
        metavar="DIR",
        help="one or more local run directories to query, review and inspect; an export or "
        "hf://OWNER/NAME can only be queried",
    )
    parser.add_argument(
        "--port",
        type=int,
        metavar="N",
        help="the TCP port on localhost; 0 selects any free port (default: 8765, or any free port "
        "if that one is in use)",
    )
    parser.add_argument(
        "--labels",
        default="labels",
        metavar="DIR",
        help="the directory to which new labels are written (default: %(default)s)",
    )
    add_encoder_arguments(parser)
    parser.add_argument(
        "--durations",
        metavar="CSV",
        help="a table of video ids and durations in seconds, for a directory of feature files",
    )
    parser.add_argument(
        "--follow-links",
        action="store_true",
        help="also serve videos whose symbolic links point outside the video directories",
    )
    add_trust_argument(parser)


def run_command(args: argparse.Namespace) -> None:
    """Prints the app's URL, and serves requests until the process is interrupted."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise UserError("serve needs its extra: pip install 'vidsift[serve]'")

    from data_prep.annotations.durations import read_durations
    from vidsift.serve.server import AppServer
    from vidsift.serve.workspace import Workspace

    workspace = Workspace(
        args.directory,
        args.run,
        args.labels,
        durations=read_durations(args.durations) if args.durations else None,
        follow_links=args.follow_links,
        encoder=args.encoder,
        fps=args.fps,
        weights=args.encoder_weights,
        cache=args.cache,
        trust_code=args.trust_code,
    )
    server = AppServer(workspace, args.port)
    print(server.url, flush=True)
    for directory in workspace.video_directories:
        logger.info("Showing the videos in %s", directory)
    logger.info("Open that address in a browser. Ctrl-C stops the server.")
    # A normal interpreter exit would wait for a running transcode, or abort inside an encoder.
    # Every verdict is already on disk, so SIGINT may end the process once the server has stopped.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    server.serve_requests()
