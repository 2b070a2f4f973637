"""`vidsift find`: finds the moments that match a query, in a video or a directory of videos."""

import argparse
import functools
import json
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from core_jax.errors import UserError
from vidsift.commands.arguments.model import add_model_arguments, load_model

if TYPE_CHECKING:
    from morp_jax.predictions import Window
    from vidsift.inference.library import Hit
    from vidsift.inference.model import Model
    from vidsift.inference.video_encoding import Video

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")
MAX_PANELS = 50  # The timeline image has one panel for each query.
MAX_FILE_STEM_LENGTH = 50

logger = logging.getLogger(__name__)


class _SearchTarget(NamedTuple):
    """The video or the directory that the command searches."""

    search: Callable[[str], list[Hit]]  # Maps a query to its hits, best video first.
    encode_video: Callable[[str], Video]  # Maps a video id to its features.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "video",
        type=Path,
        metavar="VIDEO",
        help="a video file, a feature file (with --run), or a directory of either",
    )
    parser.add_argument(
        "queries",
        nargs="+",
        metavar="QUERY",
        help="one or more descriptions of the event to find, each in quotes",
    )
    add_model_arguments(parser)
    parser.add_argument(
        "--durations",
        metavar="CSV",
        help="a table of video ids and durations in seconds, for a directory of feature files",
    )
    parser.add_argument(
        "--highlights",
        action="store_true",
        help="also list the most salient 2-second clips of the best video, and plot the saliency "
        "in --picture; with --json, print the score of every clip",
    )
    parser.add_argument(
        "--clips",
        type=Path,
        metavar="DIR",
        help="save each window as an MP4 file in this new or empty directory",
    )
    parser.add_argument(
        "--picture",
        type=Path,
        metavar="FILE",
        help="save a timeline with thumbnails of each query's best video, as a new PNG, JPEG, SVG "
        f"or PDF file; at most {MAX_PANELS} queries",
    )


def run_command(args: argparse.Namespace) -> None:
    """Prints the windows for each of `args.queries`, and saves the requested clips and timeline."""
    if args.picture:
        _validate_image_path(args.picture, len(args.queries))
    if args.clips and args.clips.exists() and any(args.clips.iterdir()):
        raise UserError(f"{args.clips} is not empty. Choose another --clips.")
    model = load_model(args, "find", args.queries)
    target = _open_search_target(model, args)
    print_hits = _print_json if args.json else _print_text
    best_hits = []
    for query_number, query in enumerate(args.queries, start=1):
        hits = target.search(query)
        if args.highlights and not hits[0].result.clips:
            raise UserError("--highlights needs a model that gives saliency, such as span or detr")
        print_hits(query, hits, args)
        if args.clips:
            _save_clips(args.clips / _to_file_stem(f"{query_number} {query}"), hits, args.top)
        best_hits.append(hits[0])
    if args.picture:
        _save_timeline(model, target, best_hits, args)


def _open_search_target(model: Model, args: argparse.Namespace) -> _SearchTarget:
    """Encodes the video or indexes the directory that `args.video` names."""
    from tqdm import tqdm

    from data_prep.annotations.durations import read_durations
    from data_prep.video.id_aliases import look_up_videos
    from vidsift.inference.library import Hit
    from vidsift.inference.video_encoding import require_duration

    durations = read_durations(args.durations) if args.durations else {}
    if args.video.is_dir():
        library = model.library(args.video, durations or args.duration)
        library.update(functools.partial(tqdm, unit="video", delay=2, disable=None))
        search_library = functools.partial(library.search, top=args.top, update=False)
        return _SearchTarget(search_library, library.encode_video)

    video_id = args.video.stem
    duration = look_up_videos(durations, [video_id]).get(video_id, args.duration)
    video = model.encode(args.video, duration)

    def search_video(query: str) -> list[Hit]:
        [result] = model.search([video], query, args.top)
        return [Hit(video_id, args.video, require_duration(video), result)]

    return _SearchTarget(search_video, lambda _: video)


def _print_json(query: str, hits: list[Hit], args: argparse.Namespace) -> None:
    """Prints one line for each hit, with the keys of QVHighlights' prediction files."""
    for hit in hits:
        record: dict[str, object] = {}
        if args.video.is_dir():
            record["vid"] = hit.video_id
            record["path"] = str(hit.path)
        record["query"] = query
        record["pred_relevant_windows"] = hit.result.windows
        record["match"] = hit.result.match
        if args.highlights and hit.result.clips:
            record["pred_saliency_scores"] = [clip.score for clip in hit.result.clips]
        print(json.dumps(record))


def _print_text(query: str, hits: list[Hit], args: argparse.Namespace) -> None:
    """Prints the best windows across `hits`, and the highlights of the first hit."""
    from vidsift.inference.library import select_top_windows

    is_directory = args.video.is_dir()
    best_result = hits[0].result
    if best_result.is_absent:
        print(f"{query}\n  nothing matches (match {best_result.match:.2f}); the closest:")
    elif best_result.match is None or is_directory:
        print(query)
    else:
        print(f"{query}  (match {best_result.match:.2f})")
    for hit, window in select_top_windows(hits, args.top):
        print(_format_window(hit, window, include_video=is_directory))
    if args.highlights:
        print("  highlights:")
        for clip in best_result.highlights(args.top):
            print(_format_window(hits[0], clip, include_video=is_directory))


def _format_window(hit: Hit, window: Window, include_video: bool) -> str:
    line = f"  {_format_time(window.start)} - {_format_time(window.end)}  {window.score:6.3f}"
    if not include_video:
        return line
    if hit.result.match is not None:
        line += f"  match {hit.result.match:.2f}"
    return f"{line}  {hit.path}"


def _format_time(seconds: float) -> str:
    """Returns `seconds` as MM:SS.S, or as H:MM:SS.S from one hour on."""
    total_minutes, tenths = divmod(round(seconds * 10), 600)
    hours, minutes = divmod(total_minutes, 60)
    text = f"{minutes:02}:{tenths / 10:04.1f}"
    return f"{hours}:{text}" if hours else text


def _save_clips(output_directory: Path, hits: list[Hit], top: int) -> None:
    """Saves the `top` best windows of `hits` as MP4 files."""
    from data_prep.cutting import save_clip
    from vidsift.inference.library import select_top_windows
    from vidsift.inference.video_encoding import is_feature_file

    for rank, (hit, (start, end, _)) in enumerate(select_top_windows(hits, top), start=1):
        if is_feature_file(hit.path):
            raise UserError(f"{hit.path}: --clips needs the video, and not its features")
        stem = _to_file_stem(f"{rank} {hit.video_id}")
        clip_path = output_directory / f"{stem}_{start:.1f}-{end:.1f}.mp4"
        saved_path = save_clip(hit.path, start, end, clip_path)
        logger.info("Saved %s", saved_path)


def _save_timeline(
    model: Model, target: _SearchTarget, best_hits: Sequence[Hit], args: argparse.Namespace
) -> None:
    """Writes `args.picture`, with a panel for each query's best hit."""
    from vidsift.inference.timeline_plot import TimelinePanel, save_timeline

    root = args.video if args.video.is_dir() else args.video.parent
    panels = [
        TimelinePanel(
            query=query,
            video_name=str(hit.path.relative_to(root)),
            video=target.encode_video(hit.video_id),
            windows=hit.result.windows,
            saliency_clips=hit.result.clips if args.highlights else (),
        )
        for query, hit in zip(args.queries, best_hits)
    ]
    save_timeline(args.picture, model, panels)


def _to_file_stem(text: str) -> str:
    """Returns `text` shortened, with an underscore for each run of non-word characters."""
    return re.sub(r"\W+", "_", text)[:MAX_FILE_STEM_LENGTH].rstrip("_")


def _validate_image_path(path: Path, query_count: int) -> None:
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise UserError(f"{path}: --picture must end in one of {' '.join(IMAGE_SUFFIXES)}")
    if path.exists():
        raise UserError(f"{path} exists. Remove it, or choose another --picture.")
    if query_count > MAX_PANELS:
        raise UserError(f"--picture draws at most {MAX_PANELS} queries, not {query_count}")
