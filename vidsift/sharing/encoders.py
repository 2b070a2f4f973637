"""Names an encoder that was a local directory, without its path. It does not import JAX.

An export records the encoder at `/models/my-clip` as `./my-clip`. That name is found in the working
directory, and it matches any other encoder directory that is called `my-clip`.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping

from core_jax.errors import UserError
from core_jax.schema import DatasetMetadata


def list_encoder_names(metadata: DatasetMetadata) -> list[str]:
    """Returns the distinct names of the video encoders and the text encoder in `metadata`."""
    names = [*(stream.encoder for stream in metadata.streams), metadata.text_encoder]
    return list(dict.fromkeys(filter(None, names)))


def remove_encoder_paths(metadata: DatasetMetadata) -> DatasetMetadata:
    """Returns `metadata` with each local encoder's path replaced by `./NAME`.

    Raises:
        UserError: If two encoder directories have the same name.
    """
    new_names = {name: _to_portable_name(name) for name in list_encoder_names(metadata)}
    if len(set(new_names.values())) < len(new_names):
        raise UserError(
            "an export identifies a local encoder by its directory's name, which is not unique "
            f"among {', '.join(new_names)}"
        )
    return _rename_encoders(metadata, new_names)


def locate_encoders(metadata: DatasetMetadata, candidates: Iterable[str]) -> DatasetMetadata:
    """Returns `metadata` with each `./NAME` replaced by the path in `candidates` of that name."""
    return _rename_encoders(metadata, {_to_portable_name(name): name for name in candidates})


def _to_portable_name(name: str) -> str:
    """Returns `./NAME` for the path of a local encoder, and any other `name` unchanged."""
    parts = name.split("+")  # Several video encoders may be joined, as in `vgg16+c3d`.
    if not any(part.startswith(("/", "~", ".")) for part in parts):
        return name
    return "./" + "+".join(os.path.basename(part.rstrip("/")) for part in parts)


def _rename_encoders(metadata: DatasetMetadata, new_names: Mapping[str, str]) -> DatasetMetadata:
    streams = tuple(
        dataclasses.replace(stream, encoder=new_names.get(stream.encoder or "", stream.encoder))
        for stream in metadata.streams
    )
    text_encoder = new_names.get(metadata.text_encoder, metadata.text_encoder)
    return dataclasses.replace(metadata, streams=streams, text_encoder=text_encoder)
