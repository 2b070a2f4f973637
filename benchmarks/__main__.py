"""Times vidsift's steps against PyTorch: `make bench`, or `python -m benchmarks [CASE ...]`.

The speedups are written to benchmarks/out/ratios.json, and the measurements to details.json.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.common.cases import TORCH_REFERENCE_MODELS, BenchmarkCase, StepRunner
from benchmarks.common.shapes import PAPER_SIZES, InputSizes
from benchmarks.common.timing import BenchmarkLock, Timing, time_interleaved
from benchmarks.speed import extraction, refinement
from benchmarks.torch_baselines.precision import select_torch_precisions
from core_jax.allocator import keep_freed_memory
from core_jax.io import files
from core_jax.kernels.precision import resolve_precision, use_matmul_precision
from core_jax.products import matmul
from vidsift.runs.provenance import collect_provenance

OUTPUT_DIRECTORY = Path(__file__).parent / "out"
PRECISIONS = ("float32", "bfloat16")
# The model name and step type of each case that times a model.
MODEL_CASES = {
    **{name: (name, "train") for name in TORCH_REFERENCE_MODELS},
    "ratio_test": ("e_ss", "ratio_test"),
    "simbase_inference": ("simbase", "infer"),
    "e_ss_inference": ("e_ss", "infer"),
}
# `--check` fails if a speedup is below its target.
TARGET_SPEEDUPS = {
    "simbase": 2.3,
    "span": 2,
    "attend": 2,
    "detr": 2,
    "e_vqa": 2,
    "e_sa": 1,
    "e_mn": 4,
    "e_ss": 4,
    "ratio_test": 4,
}


class CaseResult(NamedTuple):
    """A case's speedups over PyTorch by name, and the measurements that they are computed from."""

    speedups: dict[str, float]
    details: dict[str, Any]


def benchmark_model(
    case_name: str, sizes: InputSizes, include_variants: bool, lock: BenchmarkLock
) -> CaseResult:
    """Times one step of a model in vidsift and in the fastest PyTorch configuration.

    Args:
        case_name: A key of `MODEL_CASES`.
        sizes: The sizes of the inputs.
        include_variants: Whether to also time vidsift in float32 and with one label for each
            video, and to measure scratch memory and GFLOP/s.
        lock: Held exclusively during the timed rounds.
    """
    model_name, step_type = MODEL_CASES[case_name]
    case = BenchmarkCase(model_name, sizes=sizes)
    jax_runners = {case_name: case.make_jax_runner(step_type)}
    if include_variants and resolve_precision() != "float32":
        jax_runners[f"{case_name}_float32"] = case.make_jax_runner(step_type, "float32")
    if include_variants and step_type == "train":
        unshared_case = BenchmarkCase(model_name, labels_per_video=1, sizes=sizes)
        jax_runners[f"{case_name}_one_per_video"] = unshared_case.make_jax_runner(step_type)
    fastest_precision, torch_precisions = _probe_torch_precisions(case, step_type)
    torch_runners = _make_torch_runners(case, step_type, torch_precisions)

    call_timings = time_interleaved({**jax_runners, **torch_runners}, lock=lock)
    timings = {
        name: timing._replace(seconds=timing.seconds / case.steps_per_call)
        for name, timing in call_timings.items()
    }
    jax_seconds = timings[case_name].seconds
    details: dict[str, Any] = {name: timing.to_dict() for name, timing in timings.items()}
    if include_variants:
        details["scratch MiB"] = {
            "vidsift": jax_runners[case_name].measure_scratch_bytes() >> 20,
            "pytorch": torch_runners[f"pytorch {fastest_precision}"].measure_scratch_bytes() >> 20,
        }
        details["vidsift GFLOP/s"] = case.count_flops(step_type) / jax_seconds / 1e9
    details["precision"] = resolve_precision()

    torch_seconds = _get_min_seconds(timings, "pytorch")
    speedups = {name: torch_seconds / timings[name].seconds for name in jax_runners}
    if case.torch_device == "cuda":
        seconds_without_graphs = min(
            _get_min_seconds(timings, f"pytorch {precision}") for precision in torch_precisions
        )
        speedups[f"{case_name}_without_graphs"] = seconds_without_graphs / jax_seconds
    return CaseResult(speedups, details)


def _probe_torch_precisions(case: BenchmarkCase, step_type: str) -> tuple[str, list[str]]:
    """Returns PyTorch's fastest precision without `torch.compile`, and the precisions to time.

    Compilation takes minutes, so float32 is timed in full only if it is the fastest here.
    """
    precisions = select_torch_precisions(case.torch_device)
    fastest_precision = precisions[0]
    if len(precisions) > 1:
        is_cuda = case.torch_device == "cuda"
        runners = {
            precision: case.make_torch_runner(step_type, precision, use_cuda_graph=is_cuda)
            for precision in precisions
        }
        timings = time_interleaved(runners, round_count=5 if is_cuda else 1)
        fastest_precision = min(timings, key=timings.__getitem__)
    selected = [name for name in precisions if name in (fastest_precision, "bfloat16")]
    return fastest_precision, selected


def _make_torch_runners(
    case: BenchmarkCase, step_type: str, precisions: list[str]
) -> dict[str, StepRunner]:
    """Returns every PyTorch configuration, under a name like "pytorch graph bfloat16 compiled"."""
    graph_options = (False, True) if case.torch_device == "cuda" else (False,)
    runners = {}
    for precision in precisions:
        for use_cuda_graph in graph_options:
            prefix = "pytorch graph" if use_cuda_graph else "pytorch"
            for suffix, use_compile in (("", False), (" compiled", True)):
                runners[f"{prefix} {precision}{suffix}"] = case.make_torch_runner(
                    step_type, precision, use_compile=use_compile, use_cuda_graph=use_cuda_graph
                )
    return runners


def benchmark_refinement() -> CaseResult:
    """Times ReCorrect's refinement of 200,000 labels."""
    timings = time_interleaved(refinement.make_implementations(), round_count=3)
    speedup = _get_min_seconds(timings, "pytorch") / _get_min_seconds(timings, "vidsift")
    details = {name: timing.to_dict() for name, timing in timings.items()}
    return CaseResult({"refinement": speedup}, details)


def benchmark_extraction() -> CaseResult:
    """Times the extraction of SigLIP features from a video file."""
    frame_rates = extraction.measure_frame_rates()
    max_torch_rate = max(rate for name, rate in frame_rates.items() if name != "vidsift")
    speedups = {
        "extraction": frame_rates["vidsift"] / max_torch_rate,
        "extraction_over_float32": frame_rates["vidsift"] / frame_rates["pytorch_float32"],
    }
    return CaseResult(speedups, {"frames a second": frame_rates})


def benchmark_matmul(size: int = 2048) -> CaseResult:
    """Measures the GFLOP/s of a `size` × `size` matrix product, as a reference for the steps'."""
    matrix = jax.device_put(np.random.default_rng(0).standard_normal((size, size), np.float32))

    def multiply_matrices(precision: str) -> None:
        with use_matmul_precision(precision):
            jax.jit(matmul)(matrix, matrix).block_until_ready()

    timings = time_interleaved(
        {precision: functools.partial(multiply_matrices, precision) for precision in PRECISIONS}
    )
    gflops = {name: 2 * size**3 / timing.seconds / 1e9 for name, timing in timings.items()}
    return CaseResult({}, {"GFLOP/s": gflops})


def _get_min_seconds(timings: dict[str, Timing], prefix: str) -> float:
    """Returns the shortest time among the implementations whose name starts with `prefix`."""
    return min(timing.seconds for name, timing in timings.items() if name.startswith(prefix))


OTHER_CASES: dict[str, Callable[[], CaseResult]] = {
    "machine": benchmark_matmul,
    "refinement": benchmark_refinement,
    "extraction": benchmark_extraction,
}


def parse_arguments() -> argparse.Namespace:
    """Returns the command-line arguments, with the default for `cases` filled in."""
    case_names = [*MODEL_CASES, *OTHER_CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(case_names)}")
    parser.add_argument(
        "--check",
        action="store_true",
        help="time only the cases that have a target speedup, and fail if one is below it",
    )
    parser.add_argument("--out", type=Path, default=OUTPUT_DIRECTORY, help="the output directory")
    parser.add_argument(
        "--labels",
        type=int,
        default=PAPER_SIZES.label_count,
        help="labels in a model's batch (default: the config's max_batch_size)",
    )
    args = parser.parse_args()
    if unknown_names := set(args.cases) - set(case_names):
        parser.error(f"unknown case: {', '.join(sorted(unknown_names))}")
    args.cases = args.cases or list(TARGET_SPEEDUPS if args.check else case_names)
    return args


def main() -> None:
    """Runs the requested cases, and rewrites the output files after each."""
    args = parse_arguments()
    lock = BenchmarkLock(OUTPUT_DIRECTORY / "benchmark.lock")
    sizes = InputSizes(label_count=args.labels)
    keep_freed_memory()  # This applies to PyTorch too.
    speedups: dict[str, float] = {}
    details = {"provenance": collect_provenance()}
    for case_name in args.cases:
        if case_name in MODEL_CASES:
            result = benchmark_model(case_name, sizes, include_variants=not args.check, lock=lock)
        else:
            result = OTHER_CASES[case_name]()
        details[case_name] = result.details
        speedups |= {name: round(speedup, 2) for name, speedup in result.speedups.items()}
        files.write_json(args.out / "ratios.json", speedups)
        files.write_json(args.out / "details.json", details)
        for name in result.speedups:
            suffix = f"  (target {TARGET_SPEEDUPS[name]})" if name in TARGET_SPEEDUPS else ""
            print(f"{name:28}{speedups[name]:6.2f}{suffix}", flush=True)
    failed_names = [name for name in speedups if speedups[name] < TARGET_SPEEDUPS.get(name, 0)]
    if args.check and failed_names:
        sys.exit(f"speedup below target: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
