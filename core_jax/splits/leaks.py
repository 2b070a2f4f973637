"""Detects videos that occur in two sets, under the same id or with identical features."""

import hashlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from core_jax.io.video_ids import find_shared_videos


def compute_content_digest(streams: Sequence[Float[np.ndarray, "rows width"]]) -> str:
    """Returns a hash of a video's stored `streams`, or "" if they do not identify a video.

    Placeholder features, such as zeros or those of a black video, are equal for unrelated videos.
    So at least one stream must vary over time or, if it has a single row, within that row.
    """
    if all(map(_is_constant, streams)):
        return ""
    digest = hashlib.sha256(repr([rows.shape for rows in streams]).encode())
    for rows in streams:
        digest.update(rows.tobytes())
    return digest.hexdigest()[:16]


def find_leaked_videos(
    digests: Mapping[str, str], other_videos: Collection[str], other_digests: Collection[str]
) -> set[str]:
    """Returns the videos of one set that also occur in another, by id or by content.

    Args:
        digests: The content digest of each video of the first set, by id.
        other_videos: The ids of the other set.
        other_digests: The content digests of the other set.
    """
    known_digests = set(other_digests) - {""}
    copies = {video_id for video_id, digest in digests.items() if digest in known_digests}
    return copies | find_shared_videos(digests, other_videos)


def _is_constant(rows: Float[np.ndarray, "rows width"]) -> bool:
    """Returns whether all rows are equal or, for a single row, whether all its entries are."""
    reference = rows[0] if len(rows) > 1 else rows[0, 0]
    return bool((rows == reference).all())
