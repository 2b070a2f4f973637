"""Compares Fourier and direct convolution on a CPU: `python -m benchmarks.speed.convolution`.

For each of SimBase's three convolutions over the full sequence, it prints the direct time divided
by the Fourier time, including the gradients.
"""

import argparse
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.common.timing import TimedFunction, time_interleaved
from core_jax.allocator import keep_freed_memory
from core_jax.convolution import convolve_sequence
from core_jax.kernels import fourier_convolution
from core_jax.kernels.precision import AUTO_PRECISION, use_matmul_precision

DEFAULT_CLIP_COUNTS = (16, 32, 48, 64, 128, 256, 384, 500)
LABEL_COUNT = 64
LABELS_PER_VIDEO = 4
VIDEO_COUNT = LABEL_COUNT // LABELS_PER_VIDEO
# The batch size, kernel size, input width and output width of each layer.
LAYER_SHAPES = {
    "video": (VIDEO_COUNT, 3, 768, 768),
    "fuse": (VIDEO_COUNT, 5, 768, 128),
    "stem": (LABEL_COUNT, 5, 128, 128),
}


def compile_gradient(layer_name: str, clip_count: int, use_fourier: bool) -> TimedFunction:
    """Compiles the gradient of a layer, and returns a function that runs it.

    Args:
        layer_name: A key of `LAYER_SHAPES`.
        clip_count: The sequence length.
        use_fourier: Whether to force the Fourier convolution or the direct one.
    """
    batch_size, kernel_size, input_width, output_width = LAYER_SHAPES[layer_name]
    shapes = (
        (kernel_size, input_width, output_width),
        (batch_size, clip_count, input_width),
        (LABEL_COUNT, input_width),
    )
    arrays = [jax.device_put(np.ones(shape, np.float32)) for shape in shapes]
    video_indices = np.arange(LABEL_COUNT) // LABELS_PER_VIDEO

    def compute_loss(kernel: Any, inputs: Any, gate_values: Any) -> Any:
        gate: Any = (video_indices, gate_values) if layer_name == "fuse" else None
        return (convolve_sequence(inputs, kernel, gate=gate) ** 2).sum()

    # The inputs of the first layer are data, so only its kernel needs a gradient.
    compute_gradient = jax.jit(jax.grad(compute_loss, 0 if layer_name == "video" else (0, 1, 2)))
    with (
        mock.patch.object(fourier_convolution, "should_use_fourier", return_value=use_fourier),
        use_matmul_precision(AUTO_PRECISION),
    ):
        compiled = compute_gradient.lower(*arrays).compile()
    return lambda: jax.block_until_ready(compiled(*arrays))


def measure_speedup(layer_name: str, clip_count: int) -> float:
    """Returns the direct time over the Fourier time, for `layer_name` at `clip_count` clips."""
    implementations = {
        "direct": compile_gradient(layer_name, clip_count, use_fourier=False),
        "fourier": compile_gradient(layer_name, clip_count, use_fourier=True),
    }
    timings = time_interleaved(implementations, round_count=1)
    return timings["direct"].seconds / timings["fourier"].seconds


def main() -> None:
    """Prints a table of speedups, with a row for each layer and a column for each length."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--clips", type=int, nargs="+", default=DEFAULT_CLIP_COUNTS, help="the sequence lengths"
    )
    clip_counts = parser.parse_args().clips
    keep_freed_memory()
    print("clips", *(f"{clip_count:5}" for clip_count in clip_counts))
    for layer_name in LAYER_SHAPES:
        speedups = [measure_speedup(layer_name, clip_count) for clip_count in clip_counts]
        print(f"{layer_name:5}", *(f"{speedup:5.2f}" for speedup in speedups), flush=True)


if __name__ == "__main__":
    main()
