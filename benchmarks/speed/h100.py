"""Compiles the steps for an H100 without a GPU, and writes benchmarks/out/h100.json.

    scripts/h100.sh [STEP ...] [--precision PRECISION]

`make h100` runs the same script. It uses XLA's GPU compiler with autotuning disabled, which gives
each step's kernels and memory but no measured time. `least_us` is an estimated lower bound on the
time, from the GPU's peak rates.
"""

import argparse
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import topologies

from benchmarks.common.shapes import count_flops_by_precision
from benchmarks.common.steps import MOMENT_MODEL_NAMES, QA_MODEL_NAMES, ModelSteps
from core_jax.io import files
from core_jax.kernels.precision import AUTO_PRECISION
from core_jax.mesh import Devices, is_shardable
from data_prep.encoders.image_towers import SiglipImageTower
from data_prep.encoders.text_towers import BertTower, SiglipTextTower
from data_prep.encoders.transformer import TransformerConfig
from data_prep.encoders.video import CPU_FRAME_BATCH_SIZE
from data_prep.encoders.weights import apply_tower, get_kernel_dtype
from morp_jax.task import Moments
from vqa_jax.task import QA

OUTPUT_PATH = Path(__file__).parents[1] / "out" / "h100.json"
H100_TARGET_CONFIG = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84942979072
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA"  dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
FLOPS_PER_SECOND = {"bfloat16": 8e14, "tensorfloat32": 4e14, "float32": 6e13}
MEMORY_BYTES_PER_SECOND = 3e12
KERNEL_LAUNCH_SECONDS = 3e-6  # An assumption, not a measurement.
COLLECTIVE_OPCODES = ("all-reduce", "all-gather", "reduce-scatter")
MINILM_CONFIG = TransformerConfig(384, 1536, 6, 12, "gelu", 1e-12)
SIGLIP_CONFIG = TransformerConfig(768, 3072, 12, 12, "gelu_pytorch_tanh", 1e-6)

AbstractStep = tuple[Any, tuple[Any, ...]]  # A jitted function, and the shapes of its arguments.


@functools.cache
def get_h100_devices(device_count: int) -> Devices:
    """Returns a mesh of `device_count` compile-only H100 devices."""
    jax.devices()  # This loads the CUDA plugin.
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=H100_TARGET_CONFIG, topology=f"1x1x{device_count}"
    )
    return Devices(available_devices=topology.devices)


def build_model_step(
    model_name: str, step_type: str, device_count: int, precision: str
) -> AbstractStep:
    """Returns a model's step with the config's largest batch on each GPU.

    Args:
        model_name: The name of a built-in model.
        step_type: "train", "infer" or "ratio_test".
        device_count: The number of GPUs.
        precision: The precision of the matrix products.
    """
    steps = ModelSteps(model_name)
    devices = get_h100_devices(device_count)
    step, create_state = steps.build_step(step_type, devices, precision)
    state = jax.eval_shape(lambda: create_state(steps.model.init(jax.random.key(0), steps.batch)))
    batch = jax.tree.map(lambda array: np.concatenate([array] * device_count), steps.batch)
    return step, (
        _make_abstract_arrays(state, devices.replicated_sharding),
        _make_abstract_arrays(batch, devices.batch_sharding),
    )


def build_tower_step(tower: nn.Module, precision: str, *inputs: np.ndarray) -> AbstractStep:
    """Returns `tower` applied to `inputs`, with its kernels stored as for `precision`."""
    devices = get_h100_devices(1)
    [device] = devices.mesh.devices
    kernel_dtype = get_kernel_dtype(precision, device)

    def cast_kernel(path: Any, leaf: Any) -> Any:
        return leaf.update(dtype=kernel_dtype) if path[-1].key == "kernel" else leaf

    weights = jax.eval_shape(tower.init, jax.random.key(0), *inputs)
    weights = jax.tree.map_with_path(cast_kernel, weights)
    step = jax.jit(functools.partial(apply_tower, tower, device=device))
    return step, _make_abstract_arrays((weights, *inputs), devices.replicated_sharding)


def make_step_builders(precision: str = AUTO_PRECISION) -> dict[str, Callable[[], AbstractStep]]:
    """Returns, by step name, a function that builds the step in `precision`."""
    builders: dict[str, Callable[[], AbstractStep]] = {}
    for model_name in (*MOMENT_MODEL_NAMES, *QA_MODEL_NAMES):
        variants = [("", "train", 1), ("_on_8", "train", 8), ("_inference", "infer", 1)]
        if not is_shardable({**Moments.models, **QA.models}[model_name]):
            del variants[1]  # A run would not divide this model's batch into shards.
        if model_name in QA_MODEL_NAMES:
            variants.append(("_ratio_test", "ratio_test", 1))
        for suffix, step_type, device_count in variants:
            builders[model_name + suffix] = functools.partial(
                build_model_step, model_name, step_type, device_count, precision
            )
    images = np.zeros((CPU_FRAME_BATCH_SIZE, 224, 224, 3), np.float32)
    tokens = np.zeros((16, 64), np.int32)
    towers: dict[str, Any] = {
        "siglip_image": (SiglipImageTower(SIGLIP_CONFIG, 16, 768), images),
        "siglip_text": (SiglipTextTower(SIGLIP_CONFIG, 32000, 64, 768), tokens, tokens > 0),
        "minilm_text": (BertTower(MINILM_CONFIG, 30522, 512, 384), tokens, tokens > 0),
    }
    for name, (tower, *inputs) in towers.items():
        builders[name] = functools.partial(build_tower_step, tower, precision, *inputs)
    return builders


@dataclasses.dataclass(frozen=True)
class HloProgram:
    """The text of an optimized HLO module, or of one computation in it."""

    text: str

    def count_instructions(self, *opcodes: str) -> int:
        """Returns the number of instructions in the text that have one of `opcodes`."""
        return len(re.findall(rf" (?:{'|'.join(opcodes)})\(", self.text))

    def list_all_reduce_kib(self) -> list[int]:
        """Returns the size of each all-reduce in KiB.

        The small ones carry batch normalization statistics, and block the next layer.
        """
        sizes_kib = []
        for result_type in re.findall(r" = (.*) all-reduce(?:-start)?\(", self.text):
            bit_count = 0
            # An array type is written like "f32[256,128]".
            for element_bits, shape in re.findall(r"\w(\d\d)\[([\d,]*)\]", result_type):
                bit_count += int(element_bits) * math.prod(map(int, re.findall(r"\d+", shape)))
            sizes_kib.append(bit_count // (8 * 1024))
        return sizes_kib

    def count_launches(self, computation_name: str = "") -> int:
        """Returns the kernels and copies that `computation_name` (default: the entry) executes.

        The body of a loop is counted once for each iteration.
        """
        header = rf"^%?{re.escape(computation_name)} \(" if computation_name else "^ENTRY "
        [body] = re.findall(rf"{header}.*?^}}", self.text, re.M | re.S)
        launch_count = HloProgram(body).count_instructions("fusion", "custom-call", "copy")
        for line in re.findall(r"^.* (?:while|call)\(.*$", body, re.M):
            [callee_name] = re.findall(r"(?:body|to_apply)=%?([\w.-]+)", line)
            trip_count_match = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            trip_count = int(trip_count_match[1]) if trip_count_match else 1
            launch_count += trip_count * self.count_launches(callee_name)
        return launch_count


def analyze_step(step: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """Compiles the jitted `step` for the abstract `arguments`, and returns its h100.json entry."""
    traced = step.trace(*arguments)
    lowered = traced.lower()
    flops = count_flops_by_precision(traced.jaxpr.jaxpr)
    try:
        compiled = lowered.compile()
        gemm_backend = "triton"
    except jax.errors.JaxRuntimeError:  # Without autotuning, Triton tries only its default tiling.
        compiled = lowered.compile({"xla_gpu_enable_triton_gemm": False})
        gemm_backend = "cublas"
    program = HloProgram(compiled.as_text())
    memory = compiled.memory_analysis()
    # Scratch memory is written and read at least once.
    transferred_bytes = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes + 2 * memory.temp_size_in_bytes
    )
    launch_count = program.count_launches()
    lower_bounds = {  # In seconds.
        "arithmetic": sum(count / FLOPS_PER_SECOND[name] for name, count in flops.items()),
        "bytes": transferred_bytes / MEMORY_BYTES_PER_SECOND,
        "launches": launch_count * KERNEL_LAUNCH_SECONDS,
    }
    return {
        "kernels": program.count_instructions("fusion", "custom-call"),
        "launches": launch_count,
        "scratch_mib": memory.temp_size_in_bytes >> 20,
        "bfloat16_share": round(flops["bfloat16"] / flops.total(), 3),
        "collectives": {
            opcode: program.count_instructions(opcode, f"{opcode}-start")
            for opcode in COLLECTIVE_OPCODES
        },
        "all_reduce_kib": program.list_all_reduce_kib(),
        "products": gemm_backend,
        "least_us": round(1e6 * max(lower_bounds.values())),
        "bound_by": max(lower_bounds, key=lower_bounds.__getitem__),
    }


def _make_abstract_arrays(tree: Any, sharding: Any) -> Any:
    """Replaces each leaf of `tree` with a `ShapeDtypeStruct` that has `sharding`."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree
    )


def main() -> None:
    """Analyzes the requested steps, and rewrites the output file after each."""
    step_names = list(make_step_builders())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"default: all of {', '.join(step_names)}")
    parser.add_argument("--precision", default=AUTO_PRECISION)
    args = parser.parse_args()
    if unknown_names := set(args.steps) - set(step_names):
        parser.error(f"unknown step: {', '.join(sorted(unknown_names))}")
    builders = make_step_builders(args.precision)
    results = {}
    for name in args.steps or step_names:
        results[name] = analyze_step(*builders[name]())
        files.write_json(OUTPUT_PATH, results)
        print(name, results[name], flush=True)


if __name__ == "__main__":
    main()
