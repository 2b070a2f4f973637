"""Builds a dataset from annotation files and sources of video features.

`prepare_dataset` is the implementation of `vidsift prepare`. Its steps are in `data_prep.dataset`.
"""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from tqdm import tqdm

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.io.files import is_bucket_path
from core_jax.io.tables import write_table
from core_jax.label_noise.audit_edits import require_no_overwritten_cells
from core_jax.schema import (
    PRECOMPUTED_TEXT_ENCODER,
    DatasetMetadata,
    Label,
    StreamMetadata,
    VerdictsByQid,
)
from data_prep.annotations.annotation_set import REJECTED_ROW_KEY_MAP, AnnotationSet
from data_prep.annotations.durations import read_durations
from data_prep.dataset import builder
from data_prep.dataset.alignment import VideoFeatures
from data_prep.dataset.examples import build_examples, read_split_videos
from data_prep.dataset.sources import FeatureSource, VideoFileSource
from data_prep.dataset.splits import (
    apply_reviews,
    collect_video_ids,
    read_splits,
    reject_unusable_labels,
    select_validation_videos,
    warn_about_leaks,
)
from data_prep.dataset.stream_statistics import StreamStatistics
from data_prep.dataset.text_features import (
    TextFeatureSource,
    encode_label_texts,
    load_text_features,
)
from data_prep.encoders.registry import select_default_text_encoder
from data_prep.features.cache import compute_weights_hash
from data_prep.features.readers import should_normalize_rows
from data_prep.label_readers import AnnotationReader

REJECTED_ROWS_FILENAME = "rejected.csv"

logger = logging.getLogger(__name__)


def prepare_dataset(
    reader: AnnotationReader,
    annotation_paths: Mapping[str, str | Path],
    sources: Mapping[str, FeatureSource],
    output_directory: str | Path,
    *,
    duration_paths: Sequence[str | Path] | str | Path | None = None,
    text_encoder: str | None = None,
    text_features_path: Path | None = None,
    store_token_vectors: bool = True,
    val_fraction: float = 0.0,
    review_paths: Sequence[str | Path] = (),
) -> Dataset:
    """Builds a dataset. A label that cannot be used is listed in its `rejected.csv`.

    Args:
        reader: The reader for the task's annotation files.
        annotation_paths: The annotation file of each split, by split name.
        sources: The source of each feature stream, by stream name.
        output_directory: A new or empty local directory. It appears only if the build succeeds.
        duration_paths: Tables of video ids and durations in seconds. They override the durations
            in the annotation files.
        text_encoder: The name of the text encoder, or "words" for learned word embeddings. The
            default depends on the video encoders.
        text_features_path: Precomputed text features by qid, to use instead of encoding the texts.
        store_token_vectors: Whether to store token embeddings in addition to sentence embeddings.
        val_fraction: The fraction of the train videos to hold out as the `val` split.
        review_paths: Files of verdicts to apply to the train split, oldest first.

    Returns:
        The new dataset.

    Raises:
        UserError: If an argument or an input file is invalid, or a split has no usable label.
    """
    _validate_arguments(annotation_paths, output_directory, val_fraction, review_paths)
    sources = dict(sorted(sources.items()))  # So that their order does not affect the dataset.
    with builder.stage_output_directory(Path(output_directory)) as staged_directory:
        splits = read_splits(reader, annotation_paths)
        _apply_duration_tables(splits, duration_paths)
        video_ids = collect_video_ids(splits)
        located_ids = {name: source.locate_videos(video_ids) for name, source in sources.items()}

        # The validation videos are selected before the review, so that verdicts cannot change them.
        validation_ids: set[str] = set()
        if val_fraction:
            usable_ids = video_ids.intersection(*located_ids.values())
            validation_ids = select_validation_videos(
                splits["train"], usable_ids, val_fraction, list(sources.values())
            )
        verdicts = VerdictsByQid()
        rewritten_labels: list[Label] = []
        if review_paths:
            verdicts, rewritten_labels = apply_reviews(splits["train"], review_paths)
        if validation_ids:
            splits["val"] = splits["train"].split_off_videos(validation_ids)
        for name, annotations in splits.items():
            reject_unusable_labels(name, annotations, sources, located_ids, reader.needs_duration)

        if text_features_path:
            text_encoder = text_encoder or PRECOMPUTED_TEXT_ENCODER
            text_source = load_text_features(
                text_features_path, list(splits.values()), text_encoder, rewritten_labels
            )
        else:
            video_encoders = [source.encoder for source in sources.values()]
            text_encoder = text_encoder or select_default_text_encoder(*video_encoders)
            text_source = encode_label_texts(text_encoder, list(splits.values()))

        statistics = _write_splits(
            staged_directory,
            reader,
            splits,
            sources,
            text_source,
            text_encoder=text_encoder,
            store_token_vectors=store_token_vectors,
            verdicts=verdicts,
        )
        # An audit shows labels clipped to their video, so it can be compared with them only now.
        for review_path in review_paths:
            require_no_overwritten_cells(review_path, splits["train"].labels, verdicts)
        rejected_count = _write_rejected_rows(staged_directory / REJECTED_ROWS_FILENAME, splits)

    logger.info("\n".join(statistics.format_summary_lines()))
    if rejected_count:
        rejected_path = Path(output_directory) / REJECTED_ROWS_FILENAME
        logger.warning("Every rejected row is listed in %s", rejected_path)
    dataset = Dataset(output_directory)
    warn_about_leaks(dataset)
    return dataset


def encode_host_shard(
    reader: AnnotationReader,
    annotation_paths: Mapping[str, str | Path],
    source: VideoFileSource,
    host_index: int,
    host_count: int,
) -> None:
    """Encodes one host's shard of the videos into the shared feature cache.

    No barrier is needed afterward. The host that builds the dataset waits on the cache lock of a
    video that is being encoded, and encodes any video that no host has started.

    Args:
        reader: The reader for the task's annotation files.
        annotation_paths: The annotation file of each split, by split name.
        source: The videos and their encoder.
        host_index: This process's index, from 0.
        host_count: The number of processes.
    """
    video_ids = collect_video_ids(read_splits(reader, annotation_paths))
    shard = sorted(source.locate_videos(video_ids))[host_index::host_count]
    results = source.read_features(shard)
    for _ in tqdm(results, f"host {host_index}", len(shard), unit="video", disable=None):
        pass  # An error occurs again when the dataset is built, and is reported then.


def _validate_arguments(
    annotation_paths: Mapping[str, str | Path],
    output_directory: str | Path,
    val_fraction: float,
    review_paths: Sequence[str | Path],
) -> None:
    if is_bucket_path(output_directory):
        raise UserError(
            f"{output_directory}: build in a local directory, then copy that to the bucket"
        )
    if not annotation_paths:
        raise UserError("Give at least one --split NAME=FILE")
    for name in annotation_paths:
        # TFDS reserves the name "all".
        if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII) or name.lower() == "all":
            raise UserError(f"A split cannot be called {name!r}. Use letters, digits, _ and -.")
    if not 0 <= val_fraction < 1:
        raise UserError(f"--val-fraction must be at least 0 and below 1, not {val_fraction}")
    if val_fraction and "val" in annotation_paths:
        raise UserError("Give either --val-fraction or --split val=FILE, not both")
    if (val_fraction or review_paths) and "train" not in annotation_paths:
        raise UserError("--val-fraction and --review work on a split called train; there is none")


def _apply_duration_tables(
    splits: Mapping[str, AnnotationSet], paths: Sequence[str | Path] | str | Path | None
) -> None:
    """Updates the durations of every split from the tables at `paths`."""
    if isinstance(paths, str | PathLike):
        paths = [paths]
    durations = read_durations(*(paths or ()))
    for annotations in splits.values():
        annotations.update_durations(durations)


def _write_splits(
    directory: Path,
    reader: AnnotationReader,
    splits: Mapping[str, AnnotationSet],
    sources: Mapping[str, FeatureSource],
    text_source: TextFeatureSource,
    *,
    text_encoder: str,
    store_token_vectors: bool,
    verdicts: VerdictsByQid,
) -> StreamStatistics:
    """Reads the videos and writes the dataset to `directory`. Returns the streams' statistics."""
    videos_by_split = {
        name: read_split_videos(name, annotations, sources, reader.needs_duration)
        for name, annotations in splits.items()
    }
    # TFDS needs the feature widths before it reads any example, so peek at the first video.
    first_split_name = next(iter(splits))
    first_video = next(videos_by_split[first_split_name])
    videos_by_split[first_split_name] = itertools.chain(
        [first_video], videos_by_split[first_split_name]
    )
    _, reference_streams = first_video

    labels = [label for annotations in splits.values() for label in annotations.labels]
    sentence_vector, token_vectors = text_source.get_label_vectors(labels[0])
    video_sources = [source for source in sources.values() if isinstance(source, VideoFileSource)]
    differs_from_legacy = text_source.differs_from_legacy or any(
        source.differs_from_legacy() for source in video_sources
    )
    metadata = DatasetMetadata(
        task=reader.task_name,
        streams=tuple(map(_describe_stream, sources.keys(), sources.values(), reference_streams)),
        text_encoder=_resolve_encoder_name(text_encoder),
        text_width=len(sentence_vector),
        token_width=token_vectors.shape[1] if store_token_vectors else 0,
        lower_case=text_source.is_lowercased,
        differs_from_legacy=differs_from_legacy,
    )
    _require_aligned_widths(metadata, reference_streams)

    statistics = StreamStatistics(metadata.streams)
    examples_by_split = {}
    for name, annotations in splits.items():
        examples = build_examples(
            name, annotations, videos_by_split[name], text_source, metadata, reference_streams
        )
        examples_by_split[name] = statistics.track_examples(examples)

    def get_rejected_labels(split_name: str) -> Sequence[Label]:
        return () if split_name == "train" else splits[split_name].rejected_labels

    has_option_vectors = text_source.get_option_vector is not None
    builder.write_dataset(
        directory,
        metadata,
        examples_by_split,
        field_spec=builder.LabelFieldSpec.from_labels(labels, has_option_vectors),
        video_directory=video_sources[0].root if video_sources else None,
        verdicts=verdicts,
        get_rejected_labels=get_rejected_labels,
    )
    return statistics


def _write_rejected_rows(path: Path, splits: Mapping[str, AnnotationSet]) -> int:
    """Writes the rejected rows of all splits to `path`, if there are any. Returns their count."""
    rows = [
        (split_name, *REJECTED_ROW_KEY_MAP.to_dict(row).values())
        for split_name, annotations in splits.items()
        for row in annotations.rejected_rows
    ]
    if rows:
        write_table(path, ["split", *REJECTED_ROW_KEY_MAP.stored_keys], rows)
    return len(rows)


def _describe_stream(name: str, source: FeatureSource, sample: VideoFeatures) -> StreamMetadata:
    """Returns the metadata of the stream from `source`, given one video's features."""
    width = sample.features.shape[1]
    if isinstance(source, VideoFileSource):
        weights_hash = compute_weights_hash(source.weights_path, source.cache_directory)
        has_unit_rows = True
    else:
        weights_hash = None
        has_unit_rows = should_normalize_rows(width)
    encoder = _resolve_encoder_name(source.encoder) if source.encoder else source.encoder
    return StreamMetadata(name, width, encoder, sample.fps, weights_hash, has_unit_rows)


def _resolve_encoder_name(name: str) -> str:
    """Returns a model directory as an absolute path, and any other encoder name unchanged."""
    return str(Path(name).resolve()) if Path(name, "config.json").is_file() else name


def _require_aligned_widths(metadata: DatasetMetadata, samples: Sequence[VideoFeatures]) -> None:
    """Raises `UserError` if a stream names the text encoder but has another width than it."""
    for stream, sample in zip(metadata.streams, samples):
        if stream.encoder == metadata.text_encoder and stream.width != metadata.text_width:
            raise UserError(
                f"{sample.source_location} has features of width {stream.width}, and "
                f"{stream.encoder} makes vectors of width {metadata.text_width}. Name the "
                "--encoder that made the features, or none."
            )
