"""`vidsift prepare`: builds a TFDS dataset from annotation files and videos or features."""

import argparse
import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from core_jax.distributed.cluster import get_process_rank_and_count, may_have_accelerators
from core_jax.errors import UserError
from core_jax.schema import DEFAULT_STREAM_NAME
from vidsift.commands.arguments.common import (
    add_cache_argument,
    add_column_argument,
    add_encoder_weights_argument,
    add_host_arguments,
    parse_columns,
    parse_named_values,
)
from vidsift.task_registry import TASK_REGISTRY

if TYPE_CHECKING:
    from data_prep.dataset.sources import FeatureSource

_ALL_STREAMS = ""  # The name under which an `--fps` without a stream name is parsed.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "task", choices=list(TASK_REGISTRY), help="the task that the labels are for"
    )
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="a new or empty local directory for the dataset"
    )
    _add_label_arguments(parser)
    _add_video_arguments(parser)
    _add_text_arguments(parser)
    add_host_arguments(parser)


def _add_label_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--split",
        action="extend",
        nargs="+",
        required=True,
        metavar="NAME=FILE",
        help="a split and its annotation file; `train` is for training, `val` for model selection, "
        "and any other name is a test split; repeatable",
    )
    add_column_argument(parser)
    parser.add_argument(
        "--val-fraction",
        type=float,
        default=0.0,
        metavar="FRACTION",
        help="hold out this fraction of the train videos as the val split, selected by a hash of "
        "their ids (default: 0)",
    )
    parser.add_argument(
        "--review",
        action="append",
        default=[],
        metavar="CSV",
        help="apply the verdicts in a run's audit.csv or verdicts.csv to the train split; "
        "repeatable, oldest first",
    )


def _add_video_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--features",
        action="append",
        default=[],
        metavar="[NAME=]DIR",
        help="precomputed video features (.npy, .npz or HDF5), named by video id; repeat it to "
        "add feature streams",
    )
    parser.add_argument(
        "--videos", type=Path, metavar="DIR", help="a directory of videos, named by video id"
    )
    parser.add_argument(
        "--encoder",
        action="append",
        default=[],
        metavar="[NAME=]MODEL",
        help="the encoder to run on --videos, or the one that computed a stream of --features: "
        "pixels, vgg16, c3d, or the Hugging Face name or directory of a CLIP or SigLIP model; "
        "repeatable (default with --videos: google/siglip-base-patch16-224)",
    )
    add_encoder_weights_argument(parser)
    parser.add_argument(
        "--fps",
        action="append",
        default=[],
        metavar="[NAME=]N",
        help="feature rows per second, for all streams or for the stream NAME; with --features, "
        "row i starts at i / N seconds; repeatable (default: 2 with --videos; with --features, "
        "the rows' timestamps, or else rows evenly spaced over the video)",
    )
    parser.add_argument(
        "--durations",
        action="append",
        default=[],
        metavar="CSV",
        help="a table of video ids and durations in seconds, which overrides the durations in the "
        "annotation files; repeatable",
    )
    add_cache_argument(parser)


def _add_text_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text-encoder",
        metavar="NAME",
        help="the Hugging Face name or directory of a BERT, CLIP or SigLIP model, or `words` to "
        "learn word embeddings in training (default: the video encoder's text tower if it has "
        "one, `words` for pixels, and otherwise sentence-transformers/all-MiniLM-L6-v2)",
    )
    parser.add_argument(
        "--text-features",
        type=Path,
        metavar="DIR",
        help="precomputed text features, named QID or qidQID, to use instead of encoding the texts",
    )
    parser.add_argument(
        "--no-tokens",
        action="store_true",
        help="store only sentence embeddings and omit token embeddings, to save space; models "
        "that read token embeddings, such as detr, cannot train on the dataset",
    )


def run_command(args: argparse.Namespace) -> None:
    """Builds the dataset and prints its path. In a multi-host job, only process 0 builds it."""
    split_paths = _parse_splits(args.split)  # Fails before the slow imports.

    from data_prep.dataset.sources import VideoFileSource
    from data_prep.prepare import encode_host_shard, prepare_dataset

    reader = TASK_REGISTRY[args.task].annotation_reader
    reader = reader.bind_columns(parse_columns(args.column, reader.annotation_roles))
    sources = _create_sources(args)
    host_index, host_count = get_process_rank_and_count(args.host, args.hosts)
    if may_have_accelerators():
        from core_jax.distributed.initialization import initialize_independent_worker

        host_index, host_count = initialize_independent_worker(args.hosts, args.host)
    for source in sources.values():
        if host_count > 1 and isinstance(source, VideoFileSource):
            encode_host_shard(reader, split_paths, source, host_index, host_count)
    if host_index != 0:
        return
    dataset = prepare_dataset(
        reader,
        split_paths,
        sources,
        args.out,
        duration_paths=args.durations,
        text_encoder=args.text_encoder,
        text_features_path=args.text_features,
        store_token_vectors=not args.no_tokens,
        val_fraction=args.val_fraction,
        review_paths=args.review,
    )
    print(dataset.path)


def _parse_splits(values: Sequence[str]) -> dict[str, str]:
    """Returns the annotation path by split name, from the values of `--split NAME=FILE`."""
    split_paths: dict[str, str] = {}
    for value in values:
        name, _, path = value.partition("=")
        if not path:
            raise UserError(f"--split takes NAME=FILE, such as train={value.rstrip('=')}")
        if name in split_paths:
            raise UserError(f"--split {name} is given twice")
        # `Path` would collapse the "//" of a bucket URL, so it is used only to expand "~".
        split_paths[name] = str(Path(path).expanduser()) if path.startswith("~") else path
    return split_paths


def _create_sources(args: argparse.Namespace) -> dict[str, FeatureSource]:
    """Returns the source of each stream, by stream name.

    Each `--features` is a stream. With `--videos`, so is each `--encoder` that does not name one
    of those, or else the default encoder.
    """
    from data_prep.dataset.sources import FeatureFileSource, VideoFileSource
    from data_prep.encoders.names import C3D_ENCODER_NAME, DEFAULT_VIDEO_ENCODER
    from data_prep.encoders.registry import split_encoder_names

    if not (args.features or args.videos):
        raise UserError("give --features DIR, --videos DIR or both")
    if not args.videos and (args.encoder_weights or args.cache):
        raise UserError("--encoder-weights and --cache go with --videos, not --features")
    if len(args.features) == 1 and not args.videos:
        feature_paths = parse_named_values(
            "--features", args.features, lambda _: DEFAULT_STREAM_NAME
        )
        [default_stream] = feature_paths
    else:
        feature_paths = parse_named_values(
            "--features", args.features, lambda path: Path(path).stem
        )
        default_stream = DEFAULT_STREAM_NAME
    encoders = parse_named_values("--encoder", args.encoder, lambda _: default_stream)
    rates = parse_named_values("--fps", args.fps, lambda _: _ALL_STREAMS)

    video_streams = []
    if args.videos:
        video_streams = [name for name in encoders if name not in feature_paths]
        video_streams = video_streams or [DEFAULT_STREAM_NAME]
    stream_names = [*feature_paths, *video_streams]
    has_duplicate_names = len(set(stream_names)) < len(stream_names)
    unknown_names = {*encoders, *rates} - {*stream_names, _ALL_STREAMS}
    if has_duplicate_names or unknown_names:
        raise UserError(
            f"the streams are {', '.join(stream_names)}. Say which one each --encoder and --fps is "
            "for, as NAME=VALUE, and give each stream a distinct name."
        )

    sources: dict[str, FeatureSource] = {}
    for name, path in feature_paths.items():
        sources[name] = FeatureFileSource(Path(path), encoders.get(name), _parse_fps(rates, name))
    for name in video_streams:
        encoder = encoders.get(name, DEFAULT_VIDEO_ENCODER)
        # A single stream always gets the weights, so that an encoder with no use for them raises.
        takes_weights = len(video_streams) == 1 or C3D_ENCODER_NAME in split_encoder_names(encoder)
        weights_path = args.encoder_weights if takes_weights else None
        fps = _parse_fps(rates, name)
        sources[name] = VideoFileSource(args.videos, encoder, fps, weights_path, args.cache)
    return sources


def _parse_fps(rates: Mapping[str, str], stream_name: str) -> float | None:
    """Returns the `--fps` of the stream, or else the one for all streams, or else None."""
    text = rates.get(stream_name, rates.get(_ALL_STREAMS))
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UserError(f"--fps must be a positive number, not {text}")
