"""Compares results on the default device with the CPU's results in float32.

    python -m benchmarks.accuracy.agreement [NAME ...]

The relative error is ||actual - expected|| / ||expected||. The exit status is 1 if any error
reaches its tolerance.
"""

import argparse
import functools
import sys
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.common.shapes import InputSizes
from benchmarks.common.steps import MOMENT_MODEL_NAMES, QA_MODEL_NAMES, ModelSteps
from core_jax.kernels.precision import use_matmul_precision
from core_jax.mesh import Devices
from core_jax.task import get_prediction
from data_prep.encoders.image_towers import SiglipImageTower
from data_prep.encoders.transformer import TransformerConfig
from data_prep.encoders.weights import apply_tower

TOLERANCES = {"float32": 0.02, "bfloat16": 0.1}
# Rounding changes which of SimBase's ReLUs are active, and which clips E-MN's attention selects.
TOLERANCE_OVERRIDES = {("simbase", "bfloat16"): 0.6, ("e_mn", "bfloat16"): 0.6}
CASE_NAMES = (*MOMENT_MODEL_NAMES, *QA_MODEL_NAMES, "tower")


def compute_model_results(model_name: str, device: Any, precision: str) -> dict[str, Any]:
    """Returns the logits, loss and weight update of `model_name` on `device` in `precision`."""
    steps = _build_model_steps(model_name)
    devices = Devices(available_devices=[device])
    # Perturb the weights, since a zero-initialized layer would mask errors in earlier layers.
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda leaf: leaf + 0.02 * rng.standard_normal(leaf.shape, np.float32),
        steps.variables["params"],
    )
    train_step, create_state = steps.build_step("train", devices, precision)

    def compute_logits(variables: Any, batch: Any) -> Any:
        with use_matmul_precision(precision, device):
            outputs = get_prediction(steps.model.apply(variables, batch))
        return getattr(outputs, "logits", outputs)

    variables = steps.variables | {"params": params}
    batch = devices.shard_arrays(steps.batch)
    initial_state = devices.replicate_arrays(create_state(variables))
    state, metrics = jax.device_get(train_step(initial_state, batch))
    return {
        "logits": devices.compile(compute_logits)(devices.replicate_arrays(variables), batch),
        "loss": metrics["loss"],
        "update": jax.tree.map(np.subtract, state.variables["params"], params),
    }


def compute_tower_results(device: Any, precision: str) -> dict[str, Any]:
    """Returns the features of a small random SigLIP image tower on `device` in `precision`."""
    tower = SiglipImageTower(TransformerConfig(128, 512, 2, 4, "gelu_pytorch_tanh", 1e-6), 16, 128)
    images = np.random.default_rng(0).standard_normal((4, 64, 64, 3), np.float32)
    weights = jax.device_put(jax.jit(tower.init)(jax.random.key(0), images), device)
    if precision == "bfloat16":
        weights = jax.tree.map_with_path(
            lambda path, leaf: leaf.astype(precision) if path[-1].key == "kernel" else leaf, weights
        )
    encode_images = jax.jit(functools.partial(apply_tower, tower, device=device))
    return {"features": encode_images(weights, images)}


@functools.cache
def _build_model_steps(model_name: str) -> ModelSteps:
    """Returns the model's steps for a batch of 20 labels, with SGD as the optimizer."""
    steps = ModelSteps(model_name, sizes=InputSizes(label_count=20))
    # Adam would normalize the rounding error of an exactly zero gradient to a full-size update.
    steps.config["optimizer"] |= {"name": "sgd", "learning_rate": 1.0, "weight_decay": 0.0}
    return steps


def compute_relative_error(actual: Any, expected: Any) -> float:
    """Returns ||`actual` - `expected`|| / ||`expected`||, over all leaves of the two pytrees."""
    actual_values = np.asarray(ravel_pytree(jax.device_get(actual))[0])
    expected_values = np.asarray(ravel_pytree(jax.device_get(expected))[0])
    return float(np.linalg.norm(actual_values - expected_values) / np.linalg.norm(expected_values))


def check_agreement(case_name: str) -> bool:
    """Prints the errors of `case_name` in each precision, and returns whether all pass."""
    compute_results = (
        compute_tower_results
        if case_name == "tower"
        else functools.partial(compute_model_results, case_name)
    )
    expected = compute_results(jax.devices("cpu")[0], "float32")
    all_passed = True
    for precision, default_tolerance in TOLERANCES.items():
        tolerance = TOLERANCE_OVERRIDES.get((case_name, precision), default_tolerance)
        actual = compute_results(jax.devices()[0], precision)
        errors = {key: compute_relative_error(actual[key], expected[key]) for key in expected}
        passed = all(error < tolerance for error in errors.values())
        all_passed &= passed
        columns = [f"{key} {error:.1e}" for key, error in errors.items()]
        print("ok" if passed else "FAILED", case_name, precision, *columns, sep="  ", flush=True)
    return all_passed


def main() -> None:
    """Checks every requested case, even after one fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(CASE_NAMES)}")
    case_names = parser.parse_args().names or CASE_NAMES
    if unknown_names := set(case_names) - set(CASE_NAMES):
        parser.error(f"unknown name: {', '.join(sorted(unknown_names))}")
    results = [check_agreement(name) for name in case_names]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
