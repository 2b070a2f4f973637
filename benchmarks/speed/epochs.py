"""Measures each model's size and time per epoch: `python -m benchmarks.speed.epochs DATA CONFIG...`

The time is that of the config's train step on its first batch, times the steps in an epoch.
"""

import argparse
from typing import Any

import jax

from benchmarks.common.timing import time_interleaved
from core_jax.allocator import keep_freed_memory
from core_jax.modeling.model_cost import count_parameters
from vidsift.config import load_config
from vidsift.training import build_trainer


def measure_epoch(config_name: str, dataset: str) -> tuple[int, float]:
    """Returns the parameter count and the seconds per epoch of `config_name` on `dataset`."""
    trainer = build_trainer(load_config(config_name, {"data": dataset, "devices": 1}), learn=False)
    state = trainer.create_state()
    batch = trainer.get_batch()
    step = trainer.compile_step(trainer.make_step(), donate=True)

    def run_step() -> Any:
        nonlocal state
        state, _ = step(state, batch)
        return jax.block_until_ready(state)

    step_seconds = time_interleaved({"step": run_step})["step"].seconds
    return count_parameters(state.variables), step_seconds * int(state.steps_per_epoch)


def main() -> None:
    """Prints a line for each config."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="a directory from `vidsift prepare`")
    parser.add_argument("configs", nargs="+", help="such as moments:tan2d")
    args = parser.parse_args()
    keep_freed_memory()
    for config_name in args.configs:
        parameter_count, seconds = measure_epoch(config_name, args.dataset)
        print(f"{config_name}: {parameter_count:,} parameters, {seconds:.3g} s/epoch", flush=True)


if __name__ == "__main__":
    main()
