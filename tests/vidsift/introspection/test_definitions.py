"""Tests the digest of definitions that have no source file."""

import subprocess
import sys

import pytest

from vidsift.introspection.definitions import summarize_definition

CELL_SOURCE = """
import functools, types
import flax.linen as nn
import jax
import numpy as np
from flax import nnx

GAIN = 2
settings = types.SimpleNamespace(rate=0.25)
table = np.arange(3)
activation = nn.relu
shift = functools.partial(np.add, 5)

@jax.jit
def scale(x, power=3):
    return GAIN * x**power if "a" in {"a", "b", "c"} else x

class Inner(nnx.Module):
    def __call__(self, x):
        return x + 11

class Net(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, batch):
        x = activation(nn.Dense(self.width)(batch.clips))
        if self.width:
            x = shift(x)
        x = scale(x)
        return Inner()(x) * settings.rate + table
"""


def compute_digest(source):
    namespace = {"__name__": "cell"}
    exec(source, namespace)
    return summarize_definition(namespace["Net"]).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("nn.Dense", "nn.Conv"),
        ("int = 8", "int = 9"),
        ("GAIN = 2", "GAIN = 3"),
        ("rate=0.25", "rate=0.5"),
        ("arange(3)", "arange(1, 4)"),
        ("nn.relu", "nn.gelu"),
        ("np.add", "np.subtract"),
        ("power=3", "power=2"),
        ("x + 11", "x - 11"),
        ("        x = scale(x)", "            x = scale(x)"),
    ],
)
def test_digest_changes_with_behavior(old, new):
    assert compute_digest(CELL_SOURCE.replace(old, new)) != compute_digest(CELL_SOURCE)


def test_digest_ignores_comments_docstrings_and_other_variables():
    source = CELL_SOURCE.replace("(nn.Module):", '(nn.Module):\n    """A docstring."""')
    source = source.replace("batch):", 'batch):\n        """Another."""  # A comment.')
    source += "width = clips = batch = 1"
    assert compute_digest("\n\n" + source) == compute_digest(CELL_SOURCE)


def test_digest_is_equal_in_another_process():
    source = "def Net(x):\n    return x in {'a', 'b', 'c'} or x in NAMES\nNAMES = {'d', 'e', 'f'}\n"
    program = (
        f"{source}from vidsift.introspection.definitions import summarize_definition\n"
        "print(summarize_definition(Net).digest)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.strip() == compute_digest(source)
