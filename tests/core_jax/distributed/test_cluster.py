"""Tests the detection of accelerators without initializing JAX."""

import pytest

from core_jax.distributed import cluster


@pytest.mark.parametrize(
    ("installed_modules", "jax_platforms", "expected"),
    [([], None, False), (["jax_plugins"], None, True), (["jax_plugins"], "cpu", False)],
)
def test_may_have_accelerators_requires_gpu_that_jax_can_use(
    installed_modules, jax_platforms, expected, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    if jax_platforms:
        monkeypatch.setenv("JAX_PLATFORMS", jax_platforms)
    monkeypatch.setattr(cluster, "find_spec", lambda name: name in installed_modules)
    assert cluster.may_have_accelerators() is expected
