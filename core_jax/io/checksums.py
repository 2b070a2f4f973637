"""Checksums that detect corruption of stored files."""

import json
import zlib
from typing import Any

CHECKSUM_KEY = "checksum"  # In a stored JSON object, the key of the CRC-32 of its other entries.


def compute_json_checksum(value: Any) -> int:
    """Returns a CRC-32 of `value` that is the same after a round trip through JSON."""
    return zlib.crc32(json.dumps(value).encode())


def verify_checksum(stored: Any, computed: Any) -> None:
    """Raises `ValueError` if the `stored` checksum differs from the `computed` one.

    Files from before format 4 have no checksum. For them, `stored` is None and nothing is checked.
    """
    if stored is not None and stored != computed:
        raise ValueError("its checksum does not match its content")
