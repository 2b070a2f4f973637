"""L2 normalization of NumPy and JAX arrays. It does not import JAX."""

from typing import Any

EPSILON = 1e-12  # Added to the squared norm, so a zero vector stays zero and has a finite gradient.


def normalize_l2(vectors: Any) -> Any:
    """Returns `vectors` scaled to unit length along the last axis, as the same array type."""
    squared_norms = (vectors * vectors).sum(axis=-1, keepdims=True)
    return vectors / vectors.__array_namespace__().sqrt(squared_norms + EPSILON)
