"""Writes a dataset through TFDS, with one example for each video. `core_jax.dataset` reads it.

Examples are streamed to disk, so memory use does not grow with the size of the features.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath
from jaxtyping import Float
from tensorflow_datasets.core import writer

from core_jax.data.record_reader import RecordReader
from core_jax.dataset import DATASET_MANIFEST_FILENAME, REJECTED_LABELS_FILENAME_TEMPLATE
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.schema import DatasetMetadata, Label, VerdictsByQid

# These keys of a label are stored only in its JSON, and only if some label has a value for them.
JSON_ONLY_KEYS = ("options", "evidence", "own_qid", "clip")
# TFDS stores this in `dataset_info.json`.
DATASET_DESCRIPTION = (
    "Videos' features, each with its queries and moments, or its questions and answers."
)


class VideoExample(NamedTuple):
    """One video with all of its labels in a split.

    Attributes:
        video_id: The video's id.
        duration_seconds: The video's duration, or 0 if it is unknown.
        stream_features: The float16 features of each stream, `[rows, width]`.
        labels: The labels, which are all `Moment` or all `Pair`.
        label_positions: A sort key for each label, which restores the annotation file's order.
        sentence_vectors: The labels' sentence embeddings, `[labels, text_width]`.
        token_vectors: Each label's token embeddings, `[tokens, token_width]`, if they are stored.
        option_vectors: The embeddings of each label's `canonical_options` in turn, if any.
    """

    video_id: str
    duration_seconds: float
    stream_features: Sequence[Float[np.ndarray, "rows width"]]
    labels: Sequence[Any]
    label_positions: Sequence[int]
    sentence_vectors: Float[np.ndarray, "labels text_width"]
    token_vectors: Sequence[Float[np.ndarray, "tokens token_width"]] = ()
    option_vectors: Sequence[Float[np.ndarray, " text_width"]] = ()


class LabelFieldSpec(NamedTuple):
    """The fields that a dataset's labels have. TFDS needs them before the first example.

    Attributes:
        standard_keys: The keys of `Label.to_json` that are stored, other than "fields".
        extra_fields: The names in any label's `fields`, sorted.
        has_option_vectors: Whether the examples have `option_vectors`.
    """

    standard_keys: list[str]
    extra_fields: list[str]
    has_option_vectors: bool = False

    @classmethod
    def from_labels(
        cls, labels: Sequence[Label], has_option_vectors: bool = False
    ) -> LabelFieldSpec:
        """Returns the spec for a dataset.

        Args:
            labels: The labels of all splits.
            has_option_vectors: Whether the text source encodes answer options.
        """
        standard_keys = [key for key in labels[0].to_json() if key != "fields"]
        unused_keys = set(JSON_ONLY_KEYS).intersection(standard_keys)
        for label in labels:
            if not unused_keys:
                break
            stored_label = label.to_json()
            unused_keys = {key for key in unused_keys if not stored_label[key]}
        standard_keys = [key for key in standard_keys if key not in unused_keys]
        extra_fields = sorted({name for label in labels for name in label.fields})
        return cls(standard_keys, extra_fields, has_option_vectors and "options" in standard_keys)

    @property
    def text_keys(self) -> list[str]:
        """The standard keys that are also stored as TFDS text features."""
        non_text_keys = ("video", "windows", *JSON_ONLY_KEYS)
        return [key for key in self.standard_keys if key not in non_text_keys]


@contextlib.contextmanager
def stage_output_directory(output_directory: Path) -> Iterator[Path]:
    """Yields a temporary path, which is atomically renamed to `output_directory` on success.

    Args:
        output_directory: The final directory, which must not exist or be empty.

    Yields:
        The path at which to create the directory. Its parent is scratch space, and is deleted.

    Raises:
        UserError: If `output_directory` is not empty, cannot be replaced by a rename, or is being
            built by another process.
    """
    output_directory = output_directory.resolve()
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise UserError(
            f"{output_directory} already exists. Choose another --out, or remove it first."
        )
    if output_directory == Path.cwd() or os.path.ismount(output_directory):
        raise UserError(
            f"{output_directory} is the working directory or a mount point, so it cannot be "
            "replaced in one step. Name a new directory inside it."
        )
    staging_directory = output_directory.with_name(f".{output_directory.name}.partial")
    staging_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(staging_directory / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another `vidsift prepare` is building {output_directory}") from None
    scratch_directory = staging_directory / "work"
    with lock:
        shutil.rmtree(scratch_directory, ignore_errors=True)  # Left by a build that was killed.
        try:
            yield scratch_directory / "dataset"
            (scratch_directory / "dataset").replace(output_directory)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def write_dataset(
    directory: Path,
    metadata: DatasetMetadata,
    splits: Mapping[str, Iterable[VideoExample]],
    field_spec: LabelFieldSpec,
    video_directory: Path | None = None,
    verdicts: VerdictsByQid | None = None,
    get_rejected_labels: Callable[[str], Sequence[Label]] = lambda split_name: (),
) -> None:
    """Writes the examples, the index files and the manifest of a dataset.

    Args:
        directory: The path from `stage_output_directory`. Its parent is used as scratch space.
        metadata: How the features were computed.
        splits: The examples by split name. Each iterable is consumed once, in order.
        field_spec: The fields of the labels.
        video_directory: The directory of the source videos, which reports and the app read.
        verdicts: The review verdicts that were applied to the train split.
        get_rejected_labels: Maps a split name to its labels that are scored as missing. It is
            called after the examples are consumed, since reading a video can reject its labels.

    Raises:
        UserError: If the examples cannot be written, such as on a full disk.
    """
    builder = Vidsift(metadata, splits, field_spec, data_dir=directory.parent / "tfds")
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS announces a download, but there is none.
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    Path(builder.data_dir).rename(directory)

    checksums = {}
    for split_name in splits:
        contents = RecordReader(epath.Path(directory), split_name, metadata).build_index_files()
        if rejected_labels := get_rejected_labels(split_name):
            filename = REJECTED_LABELS_FILENAME_TEMPLATE.format(split=split_name)
            contents[filename] = json.dumps([label.to_json() for label in rejected_labels]).encode()
        for filename, content in contents.items():
            files.write_bytes(directory / filename, content)
            checksums[filename] = zlib.crc32(content)
            builder.split_digests[split_name].update(content)

    settings = {"card": metadata.to_json(), "verdicts": verdicts or {}}
    digests = {name: digest.hexdigest() for name, digest in builder.split_digests.items()}
    fingerprint = hashlib.sha256(json.dumps([settings, digests], sort_keys=True).encode())
    manifest = {
        **settings,
        "fingerprint": fingerprint.hexdigest(),
        "splits": list(splits),
        "index": checksums,
        "video_folder": str(video_directory.resolve()) if video_directory else None,
    }
    files.write_json(directory / DATASET_MANIFEST_FILENAME, manifest)


class Vidsift(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """The TFDS builder, with one shard for each split. TFDS names the shards after this class.

    Args:
        metadata: How the features were computed.
        splits: The examples by split name.
        field_spec: The fields of the labels.
        data_dir: The directory under which TFDS writes the dataset.

    Attributes:
        split_digests: For each split, a running hash of its features and token vectors. The
            dataset's fingerprint also covers the index files, which hold everything else.
    """

    VERSION = tfds.core.Version("2.0.0")

    def __init__(
        self,
        metadata: DatasetMetadata,
        splits: Mapping[str, Iterable[VideoExample]],
        field_spec: LabelFieldSpec,
        data_dir: Path,
    ) -> None:
        self._dataset_metadata = metadata
        self._examples_by_split = splits
        self._field_spec = field_spec
        self.split_digests = {name: hashlib.sha256() for name in splits}
        super().__init__(data_dir=data_dir, file_format="array_record")

    # TFDS defines the names of the next three methods.

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=DATASET_DESCRIPTION,
            features=self._build_feature_spec(),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        return {
            name: [functools.partial(self._iterate_records, name)]
            for name in self._examples_by_split
        }

    def _example_writer(self) -> _UncompressedWriter:
        return _UncompressedWriter(self.info.file_format)

    def _build_feature_spec(self) -> tfds.features.FeaturesDict:
        """Returns the TFDS features of the records that `_build_record` returns."""
        metadata = self._dataset_metadata
        field_spec = self._field_spec
        text_feature = tfds.features.Text()
        stream_features = [_make_matrix_feature(stream.width) for stream in metadata.streams]
        features = {
            "video": text_feature,
            "duration_ms": np.int64,
            "features": self._key_by_stream(stream_features),
        }
        annotation: dict[str, Any] = dict.fromkeys([*field_spec.text_keys, "exact"], text_feature)
        if metadata.text_width:
            features["sentences"] = _make_matrix_feature(metadata.text_width)
        if metadata.token_width:
            features["tokens"] = _make_matrix_feature(metadata.token_width)
            annotation["tokens"] = np.int32
        if field_spec.has_option_vectors:
            features["options"] = _make_matrix_feature(metadata.text_width)
        if field_spec.extra_fields:
            extra_features = dict.fromkeys(field_spec.extra_fields, text_feature)
            features["fields"] = tfds.features.Sequence(extra_features)
        if "windows" in field_spec.standard_keys:
            # One flat list for all labels, since TFDS needs TensorFlow for nested sequences.
            window = {"annotation": np.int32, "start": np.float32, "end": np.float32}
            features["windows"] = tfds.features.Sequence(window)
        features["annotations"] = tfds.features.Sequence(annotation)
        return tfds.features.FeaturesDict(features)

    def _iterate_records(self, split_name: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields the split's keyed records, and updates its digest."""
        for key, example in enumerate(self._examples_by_split[split_name]):
            for array in (*example.stream_features, *example.token_vectors):
                self.split_digests[split_name].update(array.tobytes())
            record = self._build_record(example)
            yield key, record
            # TFDS keeps a shard's records only to count them. Clearing one frees its arrays.
            record.clear()

    def _build_record(self, example: VideoExample) -> dict[str, Any]:
        field_spec = self._field_spec
        annotations = self._build_annotations(example)
        record = {
            "video": example.video_id,
            "duration_ms": round(1000 * example.duration_seconds),
            "features": self._key_by_stream(example.stream_features),
            "annotations": annotations,
        }
        if self._dataset_metadata.text_width:
            record["sentences"] = example.sentence_vectors
        if self._dataset_metadata.token_width:
            record["tokens"] = np.concatenate(example.token_vectors)
            annotations["tokens"] = [len(vectors) for vectors in example.token_vectors]
        if field_spec.has_option_vectors:
            record["options"] = np.stack(example.option_vectors)
        if field_spec.extra_fields:
            record["fields"] = {
                name: [json.dumps(label.fields.get(name)) for label in example.labels]
                for name in field_spec.extra_fields
            }
        if "windows" in field_spec.standard_keys:
            record["windows"] = [
                {"annotation": label_index, "start": start, "end": end}
                for label_index, label in enumerate(example.labels)
                for start, end in label.windows
            ]
        return record

    def _build_annotations(self, example: VideoExample) -> dict[str, list[Any]]:
        """Returns the labels as columns: their text features, and their JSON under "exact".

        The JSON is lossless. TFDS rounds floats, and has no type for a qid that may be a number.
        """
        stored_labels = [label.to_json() for label in example.labels]
        annotations = {
            key: [str(stored_label[key]) for stored_label in stored_labels]
            for key in self._field_spec.text_keys
        }
        annotations["exact"] = []
        for stored_label, position in zip(stored_labels, example.label_positions):
            values = {key: stored_label[key] for key in self._field_spec.standard_keys}
            annotations["exact"].append(json.dumps(values | {"position": position}))
        return annotations

    def _key_by_stream(self, values: Sequence[Any]) -> Any:
        """Returns `values` as a dict by stream name, or the only value if there is one stream."""
        if len(values) == 1:
            return values[0]
        stream_names = [stream.name for stream in self._dataset_metadata.streams]
        return dict(zip(stream_names, values))


class _UncompressedWriter(writer.ExampleWriter):
    """Writes without compression, which saves little on features and would dominate read time."""

    def write(self, path: Path, examples: Iterable[tuple[int, bytes]]) -> None:
        with _report_write_failure():
            record_writer = ArrayRecordWriter(os.fspath(path), "group_size:1,uncompressed")
        try:
            # The iteration also runs the encoders, whose errors are not write failures.
            for _, example in examples:
                with _report_write_failure():
                    record_writer.write(example)
        finally:
            with _report_write_failure():
                record_writer.close()


def _make_matrix_feature(width: int) -> tfds.features.Tensor:
    """Returns the TFDS feature for a float16 matrix with any number of rows."""
    return tfds.features.Tensor(shape=(None, width), dtype=np.float16, encoding="bytes")


@contextlib.contextmanager
def _report_write_failure() -> Iterator[None]:
    """Converts ArrayRecord's `RuntimeError` for an I/O failure to a `UserError`."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition(";")[0]  # The rest names the temporary file.
        raise UserError(
            f"cannot write the dataset ({cause}). Free some disk space, or choose another --out."
        ) from None
