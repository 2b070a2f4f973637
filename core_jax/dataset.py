"""Opens a prepared dataset, which is a TFDS directory with one example for each video.

Index files beside the examples hold the labels and the sentence embeddings, so that opening a split
reads no video features. This module does not import JAX.
"""

import contextlib
import functools
import io
import json
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float, Int

from core_jax.data import migrations
from core_jax.data.ragged import Ragged
from core_jax.data.record_reader import (
    DATASET_RECOVERY_HINT,
    INDEX_FILENAME_TEMPLATE,
    OPTIONS_FILENAME_TEMPLATE,
    SENTENCES_FILENAME_TEMPLATE,
    RecordReader,
)
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.schema import Label, VerdictsByQid, parse_label

logger = logging.getLogger(__name__)

DATASET_MANIFEST_FILENAME = "vidsift.json"
REJECTED_LABELS_FILENAME_TEMPLATE = "{split}.rejected.json"


@dataclass(frozen=True)
class Split:
    """The videos and labels of one split. Features are read on demand.

    Attributes:
        name: The name of the split, such as "train".
        video_ids: The id of each video.
        duration_seconds: The duration of each video, or 0 if a QA dataset does not state it.
        row_counts: The number of feature rows of each video, evenly spaced over its duration.
        labels: All `Moment` or all `Pair`, in the order of the annotation file.
        video_index: For each label, the index of its video in `video_ids`.
        sentence_embeddings: The embedding of each label's text. It has no columns if the dataset
            has no text encoder.
        frames: Returns the float16 features of the video at an index, with all streams
            concatenated.
        load_token_embeddings: Reads each label's token embeddings. None if none are stored.
        option_embeddings: The embedding of each answer option, by its text. It is empty if the
            dataset has no text encoder.
        rejected_labels: The labels of a test split that `vidsift prepare` rejected. They have no
            features and no predictions, and are scored as missing.
        load_digests: Reads the content digests by video id. For a split of a dataset, they cover
            at least `video_ids`.
    """

    name: str
    video_ids: list[str]
    duration_seconds: Float[np.ndarray, " videos"]
    row_counts: Int[np.ndarray, " videos"]
    labels: list[Any]
    video_index: Int[np.ndarray, " labels"]
    sentence_embeddings: Float[np.ndarray, "labels text_width"]
    frames: Callable[[int], Float[np.ndarray, "rows video_width"]]
    load_token_embeddings: Callable[[], Ragged] | None = None
    option_embeddings: Mapping[str, np.ndarray] = field(default_factory=dict)
    rejected_labels: Sequence[Any] = ()
    load_digests: Callable[[], Mapping[str, str]] = dict

    def get_digests(self) -> dict[str, str]:
        """Returns the content digest of each video by id, or "" for a video that has none."""
        digests = self.load_digests()
        return {video_id: digests.get(video_id, "") for video_id in self.video_ids}

    def compute_label_bounds(self) -> Float[np.ndarray, "labels 2"]:
        """Returns the (start, end) seconds of the video or chunk that each label is run on."""
        bounds = np.column_stack([np.zeros(len(self.video_ids)), self.duration_seconds])
        return bounds[self.video_index]

    @property
    def scored_labels(self) -> list[Any]:
        """The labels that every metric is computed over: `labels`, then `rejected_labels`."""
        return [*self.labels, *self.rejected_labels]

    @property
    def has_ground_truth(self) -> bool:
        """Whether the labels have windows or answers to score against."""
        return bool(self.labels[0].ground_truth)

    @property
    def origin(self) -> tuple[Split, Int[np.ndarray, " labels"]]:
        """The split from which a task derived this one, and each label's index in that split.

        For a split that is not derived, this is the split itself and `0, 1, 2, ...`.
        """
        return self, np.arange(len(self.labels))


class Dataset:
    """A dataset directory that `vidsift prepare` wrote.

    Args:
        path: The directory, which may be in a bucket.

    Attributes:
        path: The directory.
        metadata: How the features were computed.
        fingerprint: A hash of the metadata, the verdicts and the content of all splits.
        split_names: The names that `split` accepts.
        video_directory: The directory of the video files, or None if features were supplied.
        verdicts: The reviewers' verdicts that were applied to the training split.

    Raises:
        UserError: If `path` is not a dataset, is damaged, or has a newer format version.
    """

    def __init__(self, path: epath.PathLike) -> None:
        self.path = epath.Path(path)
        manifest_path = self.path / DATASET_MANIFEST_FILENAME
        if not manifest_path.exists():
            cause = f"it has no {manifest_path.name}" if self.path.exists() else "no such directory"
            raise UserError(f"{path} is not a dataset ({cause}). Make one with `vidsift prepare`.")
        with files.report_corruption(manifest_path, DATASET_RECOVERY_HINT):
            manifest = files.read_json(manifest_path)
            version = manifest["card"]["format_version"]
        migrations.require_supported_version(version, path)
        with files.report_corruption(manifest_path, DATASET_RECOVERY_HINT):
            self.metadata = migrations.parse_dataset_metadata(manifest["card"])
            self.fingerprint: str = manifest["fingerprint"]
            self.split_names: list[str] = manifest["splits"]
            self.video_directory: str | None = manifest["video_folder"]
            self.verdicts: VerdictsByQid = manifest.get("verdicts", {})
            self._checksums: dict[str, int] = manifest.get("index", {})
        if version == 1 and self.video_directory:
            _warn_about_format_1_timestamps(str(path))

    def split(self, name: str) -> Split:
        """Returns the split called `name`. It reads the index files, and no video features.

        Raises:
            UserError: If the dataset has no such split, or one of its index files is damaged.
        """
        if name not in self.split_names:
            raise UserError(
                f"{self.path} has no split {name!r}, only {', '.join(self.split_names)}"
            )
        reader = RecordReader(self.path, name, self.metadata)
        rebuild_index = functools.cache(reader.build_index_files)
        open_index_file = functools.partial(self._open_index_file, rebuild_index=rebuild_index)

        with open_index_file(INDEX_FILENAME_TEMPLATE.format(split=name)) as content:
            index = json.loads(content)
            labels = [parse_label(stored) for stored in index["labels"]]
        with open_index_file(SENTENCES_FILENAME_TEMPLATE.format(split=name)) as content:
            sentence_embeddings = np.load(io.BytesIO(content))
        option_embeddings: dict[str, np.ndarray] = {}
        options_filename = OPTIONS_FILENAME_TEMPLATE.format(split=name)
        if options_filename in self._checksums:
            texts = sorted({text for label in labels for text in label.canonical_options})
            with open_index_file(options_filename) as content:
                option_embeddings = dict(zip(texts, np.load(io.BytesIO(content)), strict=True))

        index_by_id = {video_id: position for position, video_id in enumerate(index["videos"])}
        stored_digests = index.get("digests")  # Formats 1 to 3 have none.
        has_tokens = bool(self.metadata.token_width)
        return Split(
            name=name,
            video_ids=index["videos"],
            duration_seconds=np.array(index["durations"], np.float64),
            row_counts=np.array(index["lengths"], np.int32),
            labels=labels,
            video_index=np.array([index_by_id[label.video] for label in labels], np.int32),
            sentence_embeddings=sentence_embeddings,
            frames=reader.read_frames,
            load_token_embeddings=reader.read_token_embeddings if has_tokens else None,
            option_embeddings=option_embeddings,
            rejected_labels=self._read_rejected_labels(name),
            load_digests=lambda: dict(zip(index_by_id, stored_digests or reader.compute_digests())),
        )

    def _read_rejected_labels(self, split_name: str) -> list[Label]:
        """Returns the rejected labels of a split, after verifying their checksum."""
        filename = REJECTED_LABELS_FILENAME_TEMPLATE.format(split=split_name)
        if filename not in self._checksums:
            return []
        with files.report_corruption(self.path / filename, DATASET_RECOVERY_HINT):
            content = (self.path / filename).read_bytes()
            if zlib.crc32(content) != self._checksums[filename]:
                raise ValueError(
                    f"its checksum differs from the one in {DATASET_MANIFEST_FILENAME}"
                )
            return [parse_label(stored) for stored in json.loads(content)]

    @contextlib.contextmanager
    def _open_index_file(
        self, filename: str, rebuild_index: Callable[[], dict[str, bytes]]
    ) -> Iterator[bytes]:
        """Yields an index file's content, and reports the caller's parse errors as corruption.

        A missing file is rebuilt from the examples. That is not possible in format 1, which has no
        checksums and whose examples lack some label fields.
        """
        path = self.path / filename
        checksum = self._checksums.get(filename)
        if checksum is not None and not path.exists():
            with contextlib.suppress(OSError):  # The dataset may be read-only.
                files.write_bytes(path, rebuild_index()[filename])
            yield rebuild_index()[filename]
            return
        hint = DATASET_RECOVERY_HINT if checksum is None else "Delete it, and it is made again"
        with files.report_corruption(path, hint):
            content = path.read_bytes()
            if checksum not in (None, zlib.crc32(content)):
                raise ValueError("it is not the index of this dataset")
            yield content


@functools.cache
def _warn_about_format_1_timestamps(path: str) -> None:
    """Logs the known decoding errors of format 1, once for each `path`."""
    logger.warning(
        "Warning: %s is of format 1, which misread videos that are concatenated from several, are "
        "mirrored, or whose video stream starts late. If it has any, prepare it again.",
        path,
    )
