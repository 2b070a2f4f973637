"""Tests which edits to the user's files count as changes to a run's code."""

import pytest

from vidsift.runs.source_usage import normalize_reachable_code

SOURCE = """
import flax.linen as nn
import plugin

GAIN = 1

def scale(x):
    return GAIN * x

class Base(nn.Module):
    width: int = 8

class Net(Base):
    def __call__(self, batch):
        return scale(batch)

class Unused(nn.Module):
    depth: int = 2

def get_config():
    config = make_config()
    config.model = {"name": Net}
    return config
"""
UNUSED_CLASS = """
class Other(nn.Module):
    init: object = nn.initializers.normal()

    def setup(self):
        self.layer = nn.Dense(OTHER_WIDTH * jnp.ones(()))
"""


def is_changed(before, after, root_names=("Net",), **other_files):
    other_sources = {name: text.encode() for name, text in other_files.items()}
    trees = [
        normalize_reachable_code(
            {"config.py": text.encode(), **other_sources}, root_names, {"nets"}
        )
        for text in (before, after)
    ]
    return repr(trees[0]) != repr(trees[1])


@pytest.mark.parametrize(
    "edited_source",
    [
        "import jax.numpy as jnp\nOTHER_WIDTH = 4\n" + SOURCE + UNUSED_CLASS,
        SOURCE + "def other_loss(outputs, target):\n    return scale(Unused())",
        SOURCE.replace("depth: int = 2", "depth: int = 3"),
    ],
)
def test_normalize_reachable_code_ignores_unused_definitions(edited_source):
    assert not is_changed(SOURCE, edited_source)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("GAIN = 1", "GAIN = 1.0"),
        ("GAIN * x", "GAIN + x"),
        ("width: int = 8", "width: int = 9"),
        ("flax.linen as", "flax.nnx as"),
        ("import plugin", ""),
        ("class Unused", "def scale(x): return x\nclass Unused"),
        ("class Unused", "@register\nclass Unused"),
        ("class Unused", "from nets import Big\ndef unused(): return Big\nclass Unused"),
        ("class Unused", "_ = set_precision()\nclass Unused"),
        ("class Unused", "def set_gain():\n    global GAIN\n    GAIN = 2\nclass Unused"),
        ("class Unused", "def set_width():\n    Net.width = 2\nclass Unused"),
        ("depth: int = 2", "Net.width = 2"),
        ("depth: int = 2", "depth: int = scale(2)"),
        ("    return config", "    Net.width = 2\n    return config"),
    ],
)
def test_normalize_reachable_code_detects_effective_change(old, new):
    assert is_changed(SOURCE, SOURCE.replace(old, new))


@pytest.mark.parametrize(
    "references",
    [
        {"root_names": ("Net", "Unused")},
        {"module": "from nets import Unused as Alias"},
        {"module": "part = globals()['Unu' + 'sed']"},
        {"module": "parts = Base.__subclasses__()"},
    ],
)
def test_normalize_reachable_code_keeps_indirectly_used_class(references):
    assert is_changed(SOURCE, SOURCE.replace("depth: int = 2", "depth: int = 3"), **references)
