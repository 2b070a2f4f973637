"""Finds and reads precomputed features in `.npy`, `.npz` and HDF5 files.

A file holds one video, or many videos under their ids as keys, or, in HDF5, many videos in one
array with a parallel array of ids.
"""

import contextlib
import math
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from jaxtyping import Float

from core_jax.errors import UserError
from core_jax.io.video_ids import strip_video_extension
from core_jax.schema import StreamMetadata
from data_prep.dataset.alignment import VideoFeatures, parse_timestamps
from data_prep.video.id_aliases import look_up_videos

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
FEATURE_FILE_SUFFIXES = (".npy", ".npz", *HDF5_SUFFIXES)
DEFAULT_FEATURE_KEYS = ("features", "feature", "feats", "feat")
# Keys of an array of video ids that is parallel to the features. NExT-GQA uses `vid`.
VIDEO_ID_KEYS = ("ids", "video_ids", "vids", "vid")
# Keys of the rows' timestamps, each with its units per second.
TIMESTAMP_KEYS = dict.fromkeys(("times", "time", "timestamps", "seconds", "frame_times"), 1.0)
TIMESTAMP_KEYS |= dict.fromkeys(("timestamps_ms", "times_ms"), 1000.0)
# Keys of token embeddings. transformers and QVHighlights use the first, and UMT's TVSum the second.
TOKEN_KEYS = ("last_hidden_state", "token")
SENTENCE_KEY = "pooler_output"
# Normalization discards a row's magnitude. That is a nuisance factor in an embedding, but it is the
# signal in a narrow stream of measurements, such as loudness or a bounding box.
MIN_NORMALIZED_WIDTH = 8
MAX_EXAMPLE_NAMES = 5  # In an error message.
MAX_VALUES_PER_VIDEO = 1 << 28  # 72 hours at 1,024 values per second.


class FeatureLocation(NamedTuple):
    """The location of one video's or one text's features.

    Attributes:
        path: The file.
        key: The key within a file that holds many videos.
        array_index: The index along the first axis of an array that holds many videos.
    """

    path: Path
    key: str | None = None
    array_index: int | None = None

    def __str__(self) -> str:
        if self.array_index is not None:
            return f"{self.path}, {self.key}[{self.array_index}]"
        return str(self.path) if self.key is None else f"{self.path}, key {self.key}"


def read_stream(
    location: FeatureLocation, fps: float | None = None, stream: StreamMetadata | None = None
) -> VideoFeatures:
    """Returns one video's rows in float16, not yet aligned, with their timestamps if it has any.

    Args:
        location: The array to read.
        fps: The stated rate of the rows.
        stream: For inference, the stream that the run was trained on. It determines whether rows
            are normalized, and whether a 1-D array is one row or one column. Without it, rows are
            normalized according to `should_normalize_rows`, and a 1-D array is one row unless it
            has a timestamp for each value.

    Raises:
        UserError: If the file cannot be read, or does not hold valid features.
    """
    path, key, array_index = location
    origin = str(location)
    with _open_feature_file(path) as file:
        content = file if key is None else file[key]
        array = _read_video_array(content, array_index, origin)
        # In a file of one video's streams, top-level timestamps apply to all of them.
        parent = file if stream and not isinstance(content, Mapping) else content
        timestamps = _read_timestamps(parent) if isinstance(parent, Mapping) else None
        is_vector = array.ndim not in (0, 2) and array.size == len(array) > 1
        has_time_per_value = is_vector and timestamps is not None and len(timestamps) == len(array)
        is_column = stream.width == 1 if stream else has_time_per_value
        if is_vector and is_column:
            array = array.reshape(-1, 1)
        rows = _convert_to_matrix(array, origin)
    should_normalize = stream.unit_length if stream else should_normalize_rows(rows.shape[1])
    rows = _normalize_rows(rows) if should_normalize else _convert_to_float16(rows, origin)
    intervals = None if timestamps is None else parse_timestamps(timestamps, len(rows), origin)
    is_ambiguous_vector = is_vector and len(rows) == 1 and not stream
    return VideoFeatures(rows, origin, fps, row_intervals=intervals, is_vector=is_ambiguous_vector)


def read_streams(path: Path, streams: Sequence[StreamMetadata]) -> list[VideoFeatures]:
    """Returns each of a run's streams from one video's feature file.

    Args:
        path: The file. For several streams, it must have an array under each stream's name.
        streams: The streams that the run was trained on.

    Raises:
        UserError: If a stream is missing or invalid.
    """
    if len(streams) == 1:
        return [read_stream(FeatureLocation(path), streams[0].fps, streams[0])]
    names = [stream.name for stream in streams]
    if path.suffix.lower() == ".npy" or not set(names) <= set(_list_keys(path)):
        raise UserError(f"{path}: expected a .npz or HDF5 file with the arrays {', '.join(names)}")
    return [
        read_stream(FeatureLocation(path, stream.name), stream.fps, stream) for stream in streams
    ]


def should_normalize_rows(width: int) -> bool:
    """Returns whether `prepare` scales the rows of a feature file of `width` to unit length."""
    return width >= MIN_NORMALIZED_WIDTH


def read_text_vectors(
    path: Path, key: str | None = None, array_index: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Reads the precomputed embeddings of one text.

    Args:
        path: The file.
        key: The key within a file that holds many texts.
        array_index: The index along the first axis of an array that holds many texts.

    Returns:
        The sentence embedding, of shape `(width,)`, and the token embeddings, of shape
        `(tokens, width)`. All have unit length. If the file has no `SENTENCE_KEY`, the sentence
        embedding is the normalized mean of the tokens.

    Raises:
        UserError: If the file cannot be read, or does not hold valid features.
    """
    origin = str(FeatureLocation(path, key, array_index))
    with _open_feature_file(path) as content:
        if key is not None:
            content = content[key]
        if array_index is not None:
            content = content[array_index]
        arrays = content if isinstance(content, Mapping) else {}
        token_key = next((name for name in TOKEN_KEYS if name in arrays), None)
        tokens = arrays[token_key] if token_key else _select_feature_array(content, origin)
        tokens = validate_and_normalize_rows(np.asarray(tokens), origin)
        sentence = np.asarray(arrays.get(SENTENCE_KEY, tokens.mean(axis=0, dtype=np.float32)))
        return validate_and_normalize_rows(sentence, origin)[0], tokens


def validate_and_normalize_rows(array: np.ndarray, origin: str) -> Float[np.ndarray, "rows width"]:
    """Returns the rows of `array` in float16, scaled to unit length. Zero rows stay zero.

    Args:
        array: A matrix or one row. It can have extra axes of length 1.
        origin: The source of `array`, for an error message.

    Raises:
        UserError: If `array` is empty, has another shape, or holds anything but finite numbers.
    """
    return _normalize_rows(_convert_to_matrix(array, origin))


def find_features(root: Path, video_ids: Collection[str]) -> dict[str, FeatureLocation]:
    """Returns the location of the features of each of `video_ids` that has any.

    Ids are looked up in a listing and never joined to a path, so none can lead outside `root`.

    Args:
        root: A feature file, or a directory of them. Subdirectories are searched only if an id
            contains a slash.
        video_ids: The videos to look up.

    Raises:
        UserError: If `root` has no feature file, or a video has two different sets of features.
    """
    is_recursive = any("/" in video_id for video_id in video_ids)
    paths = _list_feature_files(root, is_recursive)
    file_entries = [(_get_file_id(path, root), FeatureLocation(path)) for path in paths]
    if locations := _match_video_ids(video_ids, file_entries):
        return locations
    # No file is named after a video, so the ids must be inside the files.
    archive_entries = [entry for path in paths for entry in _list_archive_entries(path)]
    return _match_video_ids(video_ids, archive_entries)


def list_example_feature_names(root: Path) -> list[str]:
    """Returns the names of the first few files under `root`, each with its first few entries."""
    examples = []
    for path in _list_feature_files(root, is_recursive=True)[:MAX_EXAMPLE_NAMES]:
        names = [name for name, _ in _list_archive_entries(path)[:MAX_EXAMPLE_NAMES]]
        examples.append(f"{path.name} (with {', '.join(names)})" if names else path.name)
    return examples


def _read_video_array(content: Any, array_index: int | None, origin: str) -> np.ndarray:
    """Reads one video's features from `content`, after checking their size."""
    array = _select_feature_array(content, origin)
    video_shape = array.shape if array_index is None else array.shape[1:]
    if math.prod(video_shape) > MAX_VALUES_PER_VIDEO:
        raise UserError(f"{origin}: exceeds the limit of {MAX_VALUES_PER_VIDEO:,} values per video")
    if array_index is not None:
        # Flatten the axes of clips and of frames within a clip, which are both in temporal order.
        array = array[array_index].reshape(-1, array.shape[-1])
    return np.asarray(array)


def _read_timestamps(content: Mapping[str, Any]) -> np.ndarray | None:
    """Returns the timestamps in `content` in seconds, or None if it has none."""
    for key, units_per_second in TIMESTAMP_KEYS.items():
        times: Any = content.get(key)
        if getattr(times, "ndim", 0) and times.dtype.kind in "fiu":
            return np.asarray(times) / units_per_second
    return None


def _convert_to_matrix(array: np.ndarray, origin: str) -> Float[np.ndarray, "rows width"]:
    """Validates `array`, and returns a floating-point copy of it with two axes."""
    if array.dtype.kind not in "fiu":
        raise UserError(f"{origin}: holds {array.dtype}, not numbers")
    if array.size == 0:
        raise UserError(f"{origin}: the features are empty, of shape {array.shape}")
    rows = np.atleast_2d(array if array.ndim <= 2 else array.squeeze())
    if rows.ndim != 2 or array.ndim == 0:
        raise UserError(f"{origin}: expected rows × width, found shape {array.shape}")
    invalid_indices = np.flatnonzero(~np.isfinite(rows).all(axis=1))
    if invalid_indices.size:
        raise UserError(
            f"{origin}: NaN or infinity in {invalid_indices.size} rows, "
            f"the first at index {invalid_indices[0]}"
        )
    return rows.astype(np.result_type(rows.dtype, np.float32))


def _normalize_rows(rows: Float[np.ndarray, "rows width"]) -> Float[np.ndarray, "rows width"]:
    """Scales `rows` to unit length in place, and returns them in float16."""
    max_magnitudes = np.abs(rows).max(axis=1, keepdims=True)
    rows /= np.where(max_magnitudes > 0, max_magnitudes, 1)  # So that squaring cannot overflow.
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
    return rows.astype(np.float16, order="C")


def _convert_to_float16(rows: np.ndarray, origin: str) -> Float[np.ndarray, "rows width"]:
    """Returns `rows` in float16, or raises `UserError` if a value would overflow."""
    max_magnitude = float(np.abs(rows).max())
    limit = float(np.finfo(np.float16).max)
    if max_magnitude > limit:
        raise UserError(
            f"{origin}: the value {max_magnitude:g} exceeds {limit:g}, the limit of float16, in "
            f"which a stream narrower than {MIN_NORMALIZED_WIDTH} is stored unscaled. Rescale the "
            "stream."
        )
    return rows.astype(np.float16, order="C")


def _list_feature_files(root: Path, is_recursive: bool) -> list[Path]:
    """Returns the sorted feature files at `root`, except macOS's `._` metadata files."""
    if not root.exists():
        raise UserError(f"{root}: no such file or directory")
    paths = [root]
    if root.is_dir():
        paths = sorted(root.rglob("*") if is_recursive else root.iterdir())
    feature_paths = [
        path
        for path in paths
        if path.suffix.lower() in FEATURE_FILE_SUFFIXES and not path.name.startswith("._")
    ]
    if not feature_paths:
        raise UserError(f"{root}: no feature files ({', '.join(FEATURE_FILE_SUFFIXES)}) found")
    return feature_paths


def _list_archive_entries(path: Path) -> list[tuple[str, FeatureLocation]]:
    """Returns the id and location of each video in a file, from its keys or its array of ids."""
    if path.suffix.lower() == ".npy":
        return []
    with _open_feature_file(path) as content:
        id_array = next((content[key] for key in VIDEO_ID_KEYS if key in content), None)
        if not isinstance(id_array, h5py.Dataset):
            return [(key, FeatureLocation(path, key)) for key in content]
        key = _select_feature_key(content, str(path), excluded_keys=VIDEO_ID_KEYS)
        video_ids = [_format_video_id(value) for value in np.ravel(id_array).tolist()]
        if content[key].ndim < 2 or len(content[key]) != len(video_ids):
            raise UserError(
                f"{path}: {len(video_ids)} ids do not match `{key}` of shape {content[key].shape}"
            )
        return [
            (video_id, FeatureLocation(path, key, index))
            for index, video_id in enumerate(video_ids)
        ]


def _format_video_id(value: bytes | str | float) -> str:
    """Returns an element of an array of ids as text, such as "7" for 7.0."""
    if isinstance(value, bytes):
        return value.decode().strip()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def _get_file_id(path: Path, root: Path) -> str:
    """Returns the id that the name of `path` gives: its path under `root`, without the suffix."""
    return path.stem if path == root else path.relative_to(root).with_suffix("").as_posix()


def _match_video_ids(
    video_ids: Collection[str], entries: list[tuple[str, FeatureLocation]]
) -> dict[str, FeatureLocation]:
    """Returns the location in `entries` of each of `video_ids`, and rejects conflicting ones."""
    locations_by_name = defaultdict(list)
    locations_by_stem = defaultdict(list)
    for name, location in entries:
        normalized_name = unicodedata.normalize("NFC", name)
        locations_by_name[normalized_name].append(location)
        locations_by_stem[strip_video_extension(normalized_name)].append(location)
    matches = look_up_videos({**locations_by_stem, **locations_by_name}, video_ids)
    for video_id, (first_location, *other_locations) in matches.items():
        for location in other_locations:
            if not _is_duplicate(first_location, location):
                raise UserError(f"Video {video_id} has both {first_location} and {location}")
    return {video_id: locations[0] for video_id, locations in matches.items()}


def _is_duplicate(first: FeatureLocation, second: FeatureLocation) -> bool:
    """Returns whether two array rows hold the same features, as in the files of two splits."""
    if first.array_index is None or second.array_index is None:
        return False
    first_rows = read_stream(first).features
    second_rows = read_stream(second).features
    if first_rows.shape != second_rows.shape:
        return False
    return np.allclose(first_rows, second_rows, atol=1e-2 / first_rows.shape[1] ** 0.5)


def _list_keys(path: Path) -> list[str]:
    """Returns the top-level keys of a `.npz` or HDF5 file."""
    with _open_feature_file(path) as content:
        return list(content)


@contextlib.contextmanager
def _open_feature_file(path: Path) -> Iterator[Any]:
    """Yields a lazily read array or mapping of arrays. Pickles, which can run code, are refused."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    try:
        if path.suffix.lower() in HDF5_SUFFIXES:
            content = h5py.File(path, "r")
        else:
            content = np.load(path, mmap_mode="r", allow_pickle=False)
        with contextlib.nullcontext() if isinstance(content, np.ndarray) else content:
            yield content
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error)
        if "pickle" in cause or "Python objects" in cause:
            cause = "it is not an array of numbers, and pickles are not loaded"
        raise UserError(f"{path}: cannot be read as features: {cause}") from None


def _select_feature_array(content: Any, origin: str) -> Any:
    """Returns `content` if it is an array, or else its array of features."""
    if isinstance(content, Mapping):
        return content[_select_feature_key(content, origin)]
    return content


def _select_feature_key(
    content: Mapping[str, Any], origin: str, excluded_keys: Collection[str] = TIMESTAMP_KEYS
) -> str:
    """Returns a default feature key, or the only key, or the only key of a matrix."""
    default_keys = [key for key in DEFAULT_FEATURE_KEYS if key in content]
    keys = default_keys[:1] or list(content)
    if len(keys) > 1:  # The file can also hold timestamps or a frame rate.
        keys = [
            key
            for key in keys
            if key not in excluded_keys and getattr(content[key], "ndim", 0) >= 2
        ]
    if len(keys) != 1 or isinstance(content[keys[0]], Mapping):
        raise UserError(
            f"{origin}: cannot tell which of {list(content)[:MAX_EXAMPLE_NAMES]} holds the "
            "features. Keep one array, or name it `features`."
        )
    return keys[0]
