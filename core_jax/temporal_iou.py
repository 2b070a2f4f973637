"""Overlap measures of time spans, for NumPy and JAX arrays alike. It does not import JAX."""

from typing import Any


def compute_intersection(a: Any, b: Any) -> Any:
    """Returns the overlap length of the `[..., 2]` spans `a` and `b`, negative if disjoint."""
    xp = _get_namespace(a, b)
    return xp.minimum(a[..., 1], b[..., 1]) - xp.maximum(a[..., 0], b[..., 0])


def compute_iou(a: Any, b: Any, slack: float = 0.0) -> Any:
    """Returns the intersection over union of `[..., 2]` spans, or 0 where the union is empty.

    Args:
        a: Spans as (start, end), in any unit.
        b: Spans in the same unit, which broadcast with `a`.
        slack: Added to the intersection and to the union, as if spans included their last unit.
    """
    xp = _get_namespace(a, b)
    intersection = compute_intersection(a, b) + slack
    # The hull equals the union if the spans overlap. Otherwise the result is 0 in any case.
    hull = xp.maximum(a[..., 1], b[..., 1]) - xp.minimum(a[..., 0], b[..., 0]) + slack
    return xp.maximum(intersection, 0) / xp.where(hull > 0, hull, 1)


def compute_weighted_iou(spans: Any, weights: Any) -> Any:
    """Returns each span's weighted sum of IoUs with all spans.

    If `weights` is the probability that each span is the true one, this is the expected IoU.

    Args:
        spans: `[spans, 2]` candidates as (start, end), in any unit.
        weights: `[..., spans]` weights, such as one distribution for each label.
    """
    return weights @ compute_iou(spans[:, None], spans)


def compute_iop(predicted: Any, ground_truth: Any) -> Any:
    """Returns the intersection over prediction (IoP): the overlap divided by the predicted length.

    As in NExT-GQA's scorer, a zero-length prediction has an IoP of 1 inside the true span.

    Args:
        predicted: `[..., 2]` spans as (start, end), in any unit.
        ground_truth: Spans in the same unit, which broadcast with `predicted`.
    """
    intersection = compute_intersection(predicted, ground_truth)
    xp = intersection.__array_namespace__()
    length = predicted[..., 1] - predicted[..., 0]
    iop = xp.maximum(intersection, 0) / xp.where(length > 0, length, 1)
    return xp.where(length == 0, intersection == 0, iop)


def _get_namespace(a: Any, b: Any) -> Any:
    """Returns JAX's namespace if either array is JAX's, since NumPy cannot take a traced array."""
    xp = a.__array_namespace__()
    return b.__array_namespace__() if xp.__name__ == "numpy" else xp
