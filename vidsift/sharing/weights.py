"""Stores a tree of variables as one safetensors file.

Each array is a tensor, named by its `/`-joined path. The rest of the tree, such as empty
collections and Python numbers, is JSON in the file's metadata, beside a checksum.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from core_jax.io import files
from core_jax.io.checksums import verify_checksum
from core_jax.step import Variables

HEADER_LENGTH_BYTES = 8
# safetensors orders several metadata entries randomly, so one entry holds everything.
METADATA_KEY = "vidsift"


def save_safetensors(path: epath.Path, variables: Variables) -> None:
    """Writes `variables` to `path`. The same variables give the same bytes."""
    tensors = {}

    def extract_tensor(key_path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic):
            return leaf
        tensors[_format_tensor_name(key_path)] = np.asarray(leaf, order="C")
        return "scalar" if isinstance(leaf, np.generic) else "array"

    tree = jax.tree.map_with_path(extract_tensor, variables)
    metadata = json.dumps({"tree": tree, "checksum": _compute_checksum(tensors, tree)})
    files.write_bytes(path, safetensors.numpy.save(tensors, {METADATA_KEY: metadata}))


def load_safetensors(path: epath.Path, recovery_hint: str) -> Variables:
    """Returns the variables that `save_safetensors` wrote to `path`.

    Raises:
        UserError: If the file is missing or damaged. The message ends with `recovery_hint`.
    """
    with files.report_corruption(path, recovery_hint):
        # `safe_open` cannot read from a bucket, and `safetensors.numpy.load` lacks bfloat16.
        content = path.read_bytes()
        tensors = {
            name: np.frombuffer(view["data"], _parse_dtype(view["dtype"])).reshape(view["shape"])
            for name, view in safetensors.deserialize(content)
        }
        header_end = HEADER_LENGTH_BYTES + int.from_bytes(content[:HEADER_LENGTH_BYTES], "little")
        header = json.loads(content[HEADER_LENGTH_BYTES:header_end])
        metadata = json.loads(header["__metadata__"][METADATA_KEY])
        verify_checksum(metadata["checksum"], _compute_checksum(tensors, metadata["tree"]))

    def insert_tensor(key_path: Any, leaf: Any) -> Any:
        tensor = tensors.get(_format_tensor_name(key_path))
        if tensor is None:
            return leaf
        return tensor[()] if leaf == "scalar" else tensor

    return jax.tree.map_with_path(insert_tensor, metadata["tree"])


def _format_tensor_name(key_path: Any) -> str:
    """Returns the keys of `key_path` joined by `/`, which is escaped inside a key."""
    return "/".join(quote(jax.tree_util.keystr((key,), simple=True), safe="") for key in key_path)


def _parse_dtype(code: str) -> np.dtype:
    """Returns the dtype for a safetensors `code` such as `F32`, `BF16` or `BOOL`."""
    prefixes = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
    letters = code.rstrip("0123456789")
    return np.dtype(prefixes.get(letters, letters.lower()) + code.removeprefix(letters))


def _compute_checksum(tensors: Mapping[str, np.ndarray], tree: Any) -> int:
    checksum = zlib.crc32(json.dumps(tree).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return checksum
