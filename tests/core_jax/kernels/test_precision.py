"""Tests the choice of matmul precision on mock devices."""

from types import SimpleNamespace

import jax
import pytest

from core_jax.kernels import precision

# The platform, its CPU flag or compute capability, the resolved precision, and JAX's name for it.
DEVICE_CASES = [
    ("cpu", "avx2", "float32", "float32"),
    ("cpu", "avx512_bf16", "bfloat16", "bfloat16"),
    ("gpu", "7.5", "float32", "float32"),
    ("gpu", "9.0", "bfloat16", "BF16_BF16_F32"),
    ("gpu", "10.0", "bfloat16", "BF16_BF16_F32"),
    ("tpu", "", "bfloat16", "bfloat16"),
]


def make_mock_device(platform, capability, monkeypatch):
    monkeypatch.setattr(precision, "_read_cpu_flags", lambda: {capability})
    return SimpleNamespace(platform=platform, compute_capability=capability)


@pytest.mark.parametrize(("platform", "capability", "expected", "expected_jax_name"), DEVICE_CASES)
def test_auto_precision_is_bfloat16_if_supported(
    platform, capability, expected, expected_jax_name, monkeypatch
):
    device = make_mock_device(platform, capability, monkeypatch)
    with jax.default_matmul_precision(None):
        assert precision.resolve_precision("auto", device) == expected
        with precision.use_matmul_precision("auto", device):
            assert jax.config.jax_default_matmul_precision == expected_jax_name


@pytest.mark.parametrize(("platform", "capability"), [case[:2] for case in DEVICE_CASES])
def test_jax_default_precision_overrides_only_auto(platform, capability, monkeypatch):
    device = make_mock_device(platform, capability, monkeypatch)
    with jax.default_matmul_precision("highest"):
        assert precision.resolve_precision("auto", device) == "float32"
        assert precision.resolve_precision("bfloat16", device) == "bfloat16"


def test_use_matmul_precision_avoids_bfloat16_algorithm_on_older_gpu(monkeypatch):
    with precision.use_matmul_precision("bfloat16", make_mock_device("gpu", "7.0", monkeypatch)):
        assert jax.config.jax_default_matmul_precision == "bfloat16"
