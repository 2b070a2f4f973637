"""Reads a split's TFDS examples, one for each video, and builds the index files from them."""

import collections
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float

from core_jax.data.ragged import Ragged
from core_jax.data.resampling import concatenate_streams
from core_jax.io import files
from core_jax.schema import DatasetMetadata, canonicalize_options
from core_jax.splits.leaks import compute_content_digest

INDEX_FILENAME_TEMPLATE = "{split}.index.json"
SENTENCES_FILENAME_TEMPLATE = "{split}.sentences.npy"
# One embedding for each distinct answer option, in the sorted order of their texts.
OPTIONS_FILENAME_TEMPLATE = "{split}.options.npy"
SHARD_FILENAME_TEMPLATE = "vidsift-{split}.array_record-00000-of-00001"
DATASET_RECOVERY_HINT = "Copy the dataset again, or make it again with `vidsift prepare`"


def get_stream_keys(metadata: DatasetMetadata) -> list[str]:
    """Returns the key of each stream of `metadata` in a TFDS example."""
    if len(metadata.streams) > 1:
        return [f"features/{stream.name}" for stream in metadata.streams]
    return ["features"]


class RecordReader:
    """Reads the examples of one split. It is thread-safe, and can be pickled for another process.

    Its methods raise `UserError` if a file of the dataset is damaged.

    Args:
        path: The dataset directory.
        split_name: The name of the split.
        metadata: The dataset's metadata.
    """

    def __init__(self, path: epath.Path, split_name: str, metadata: DatasetMetadata) -> None:
        self._path = path
        self._split_name = split_name
        self._metadata = metadata
        self._shard_path = path / SHARD_FILENAME_TEMPLATE.format(split=split_name)
        self._data_source: Any = None

    def read_frames(self, video_index: int) -> Float[np.ndarray, "rows video_width"]:
        """Returns the float16 features of the video at `video_index`, with streams concatenated."""
        return concatenate_streams(self._parse_streams(self._read_example(video_index)))

    def build_index_files(self) -> dict[str, bytes]:
        """Returns the content of the split's index files, by file name.

        They hold everything except the video features and the token embeddings, with the labels in
        the order of the annotation file.
        """
        index: dict[str, list[Any]] = {"videos": [], "durations": [], "lengths": [], "labels": []}
        text_width = self._metadata.text_width
        sentence_embeddings = []
        option_embeddings: dict[str, np.ndarray] = {}
        for example in self._iterate_examples():
            streams = self._parse_streams(example)
            labels = _parse_labels(example)
            index["videos"] += map(bytes.decode, example["video"].bytes_list.value)
            index["durations"].append(example["duration_ms"].int64_list.value[0] / 1000)
            index["lengths"].append(max(map(len, streams)))
            index["labels"] += labels
            if self._metadata.format_version >= 4:  # An older index must match its stored checksum.
                index.setdefault("digests", []).append(compute_content_digest(streams))
            if "options" in example:
                texts = [
                    text for label in labels for text in canonicalize_options(label["options"])
                ]
                embeddings = _parse_matrix(example["options"], text_width).copy()
                option_embeddings.update(zip(texts, embeddings))
            if text_width:
                sentence_embeddings.append(_parse_matrix(example["sentences"], text_width))
            else:
                sentence_embeddings.append(np.zeros((len(labels), 0), np.float16))

        order = np.argsort([label.pop("position") for label in index["labels"]])
        index["labels"] = [index["labels"][position] for position in order]
        contents = {
            INDEX_FILENAME_TEMPLATE: json.dumps(index).encode(),
            SENTENCES_FILENAME_TEMPLATE: _encode_npy(np.concatenate(sentence_embeddings)[order]),
        }
        if option_embeddings:
            rows = [option_embeddings[text] for text in sorted(option_embeddings)]
            contents[OPTIONS_FILENAME_TEMPLATE] = _encode_npy(np.stack(rows))
        return {
            template.format(split=self._split_name): content
            for template, content in contents.items()
        }

    def compute_digests(self) -> list[str]:
        """Returns each video's content digest. It reads all features."""
        return [
            compute_content_digest(self._parse_streams(example))
            for example in self._iterate_examples()
        ]

    def read_token_embeddings(self) -> Ragged:
        """Returns each label's token embeddings. Labels with equal embeddings share their storage.

        Every process of a job must call this. Each reads one shard of the videos.
        """
        # Imported here, since it imports JAX and only models need token embeddings.
        from core_jax.distributed.multihost import all_gather_object, get_local_shard

        token_width = self._metadata.token_width
        # The positions of the labels that have each sequence of embeddings, keyed by its bytes.
        local_positions: dict[bytes, list[int]] = collections.defaultdict(list)
        for example in map(self._read_example, get_local_shard(len(self._open_data_source()))):
            token_stops = np.cumsum(example["annotations/tokens"].int64_list.value)
            sequences = np.split(_parse_matrix(example["tokens"], token_width), token_stops[:-1])
            for label, sequence in zip(_parse_json_values(example["annotations/exact"]), sequences):
                local_positions[sequence.tobytes()].append(label["position"])

        row_by_content: dict[bytes, int] = {}
        row_by_position: dict[int, int] = {}
        for process_positions in all_gather_object(local_positions):
            for content, positions in process_positions.items():
                row = row_by_content.setdefault(content, len(row_by_content))
                row_by_position.update(dict.fromkeys(positions, row))
        distinct_sequences = [
            np.frombuffer(content, np.float16).reshape(-1, token_width)
            for content in row_by_content
        ]
        label_rows = np.array([row_by_position[position] for position in sorted(row_by_position)])
        table = Ragged.from_rows(distinct_sequences, np.float16, (token_width,))
        return table.select_rows(label_rows)

    def _parse_streams(self, example: Any) -> Sequence[np.ndarray]:
        """Returns the feature matrix of each stream of `example`."""
        keys = get_stream_keys(self._metadata)
        return [
            _parse_matrix(example[key], stream.width)
            for key, stream in zip(keys, self._metadata.streams)
        ]

    def _iterate_examples(self) -> Iterator[Any]:
        """Returns the examples of all videos, in order."""
        return map(self._read_example, range(len(self._open_data_source())))

    def _read_example(self, video_index: int) -> Any:
        """Returns the feature map of a video's `tf.train.Example`."""
        from tensorflow_datasets.proto import tf_example_pb2

        data_source = self._open_data_source()
        with files.report_corruption(self._shard_path, DATASET_RECOVERY_HINT):
            return tf_example_pb2.Example.FromString(data_source[video_index]).features.feature

    def _open_data_source(self) -> Any:
        """Returns the TFDS data source, which is opened on the first call."""
        if self._data_source is None:  # Threads that race here open equivalent sources.
            import tensorflow_datasets as tfds  # The import is slow, and labels do not need it.

            for filename in ("features.json", "dataset_info.json"):
                with files.report_corruption(self._path / filename, DATASET_RECOVERY_HINT):
                    files.read_json(self._path / filename)
            with files.report_corruption(self._shard_path, DATASET_RECOVERY_HINT):
                # TFDS's own decoding would also decode every annotation of the video.
                self._data_source = tfds.builder_from_directory(self._path).as_data_source(
                    self._split_name, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
                )
        return self._data_source

    def __reduce__(self) -> tuple[type, tuple[epath.Path, str, DatasetMetadata]]:
        return RecordReader, (self._path, self._split_name, self._metadata)


def _parse_labels(example: Any) -> list[dict[str, Any]]:
    """Returns the JSON form of each label of `example`, including its extra fields."""
    labels = _parse_json_values(example["annotations/exact"])
    for key in sorted(key for key in example if key.startswith("fields/")):
        for label, value in zip(labels, _parse_json_values(example[key])):
            if value is not None:
                label.setdefault("fields", {})[key.removeprefix("fields/")] = value
    return labels


def _parse_matrix(feature: Any, width: int) -> np.ndarray:
    """Returns the float16 matrix of `width` columns that a bytes feature holds."""
    return np.frombuffer(feature.bytes_list.value[0], np.float16).reshape(-1, width)


def _parse_json_values(feature: Any) -> list[Any]:
    """Returns the parsed value of each JSON string of a bytes feature."""
    return json.loads(b"[" + b",".join(feature.bytes_list.value) + b"]")


def _encode_npy(array: np.ndarray) -> bytes:
    """Returns the content of a `.npy` file of `array`."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
