"""ReCorrect's label refinement in vidsift and in vectorized PyTorch, from given similarities."""

import jax
import numpy as np
import torch
from torch import Tensor

from benchmarks.common.timing import TimedFunction
from morp_jax.methods.window_updates import refine_windows

FRAME_COUNT = 256
STEP_FRAMES = 5
# A boundary moves inward while the step inside it has less than this fraction of the span's mean
# similarity.
SHRINK_THRESHOLD = 0.22
# Otherwise it moves outward while the step outside it has more than this fraction.
EXPAND_THRESHOLD = 0.92


def make_refinement_inputs(label_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns noisy similarity curves with one event each, and the events' jittered spans.

    The curves are `[label_count, FRAME_COUNT]`, and the spans `[label_count, 2]`, in frames.
    """
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 160, (label_count, 1))
    ends = starts + rng.integers(30, 96, (label_count, 1))
    frame_indices = np.arange(FRAME_COUNT)
    is_inside = (starts <= frame_indices) & (frame_indices < ends)
    similarity = is_inside + 0.1 * rng.standard_normal(is_inside.shape, np.float32)
    spans = np.hstack([starts, ends]) + rng.integers(-14, 15, (label_count, 2))
    return similarity, spans.clip(0, FRAME_COUNT)


def refine_spans_with_torch(similarity: Tensor, spans: Tensor) -> tuple[Tensor, Tensor]:
    """Computes `refine_windows` in PyTorch.

    Args:
        similarity: `[labels, FRAME_COUNT]`.
        spans: `[labels, 2]`, in frames.

    Returns:
        Each span's ratio of mean similarity inside to outside, and the adjusted spans in frames.
    """
    minimum, maximum = similarity.aminmax(dim=1, keepdim=True)
    normalized = (similarity - minimum) / (maximum - minimum)
    prefix_sums = torch.nn.functional.pad(normalized.cumsum(1), (1, 0))

    def compute_mean(start: Tensor, end: Tensor) -> Tensor:
        total = prefix_sums.gather(1, end.clamp(0, FRAME_COUNT)) - prefix_sums.gather(1, start)
        return total / (end - start)

    def adjust_boundary(initial_boundary: Tensor, opposite: Tensor, inward_step: int) -> Tensor:
        boundary = initial_boundary
        while True:
            step_mean = compute_mean(boundary, boundary + inward_step)
            is_dissimilar = step_mean < SHRINK_THRESHOLD * compute_mean(boundary, opposite)
            should_shrink = is_dissimilar & ((opposite - boundary).abs() > STEP_FRAMES)
            if not should_shrink.any():
                break
            boundary = boundary + inward_step * should_shrink
        can_expand = boundary == initial_boundary
        while True:
            expanded = (boundary - inward_step).clamp(0, FRAME_COUNT)
            step_mean = compute_mean(boundary, expanded)
            is_similar = step_mean > EXPAND_THRESHOLD * compute_mean(boundary, opposite)
            should_expand = can_expand & is_similar
            if not should_expand.any():
                return boundary
            boundary = torch.where(should_expand, expanded, boundary)

    start, end = spans.split(1, dim=1)
    inside_mean = compute_mean(start, end)
    outside_mean = (prefix_sums[:, -1:] - inside_mean * (end - start)) / (FRAME_COUNT - end + start)
    start = adjust_boundary(start, end, STEP_FRAMES)
    end = adjust_boundary(end, start, -STEP_FRAMES)
    return (inside_mean / outside_mean)[:, 0], torch.cat([start, end], dim=1)


def make_implementations(label_count: int = 200_000) -> dict[str, TimedFunction]:
    """Returns both implementations, bound to `label_count` labels (default: Vid-Morp's scale)."""
    similarity, spans = make_refinement_inputs(label_count)
    jax_inputs = jax.device_put((similarity, spans[:, None] / FRAME_COUNT))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch_inputs = [torch.tensor(array, device=device) for array in (similarity, spans)]
    return {
        "vidsift float32": lambda: jax.block_until_ready(refine_windows(*jax_inputs)),
        "pytorch float32": lambda: refine_spans_with_torch(*torch_inputs),
    }
