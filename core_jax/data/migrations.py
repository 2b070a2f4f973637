"""Reads the dataset metadata of every stored format version."""

from collections.abc import Mapping
from typing import Any

from etils import epath

from core_jax.errors import UserError
from core_jax.schema import (
    DATASET_METADATA_KEYS,
    DEFAULT_STREAM_NAME,
    FORMAT_VERSION,
    STREAM_METADATA_KEYS,
    DatasetMetadata,
)


def require_supported_version(version: Any, path: epath.PathLike) -> None:
    """Raises `UserError` unless the format `version` of the dataset or run at `path` is known."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}, and this vidsift reads versions up to "
            f"{FORMAT_VERSION}. Install a newer one."
        )


def parse_dataset_metadata(stored: Mapping[str, Any]) -> DatasetMetadata:
    """Returns the metadata whose JSON form is `stored`, in any format version."""
    fields = dict(stored)
    if "streams" not in fields:
        # The oldest format describes its only stream with top-level keys.
        only_stream = {
            "name": DEFAULT_STREAM_NAME,
            "width": fields.pop("video_width"),
            "encoder": fields.pop("video_encoder"),
            "fps": fields.pop("fps"),
            "weights": fields.pop("video_weights"),
        }
        fields["streams"] = [only_stream]
    fields["streams"] = tuple(map(STREAM_METADATA_KEYS.from_dict, fields["streams"]))
    return DATASET_METADATA_KEYS.from_dict(fields)
