"""Tests the definitions of the commands."""

import argparse
import importlib

import pytest

from data_prep.encoders.names import DEFAULT_FPS, DEFAULT_TEXT_ENCODER, DEFAULT_VIDEO_ENCODER
from morp_jax.pseudo_labels import MIN_PRESENCE_PROBABILITY
from vidsift.cli import COMMAND_SUMMARIES


def get_help_texts(command):
    """Returns the help of each argument of `command`, by destination."""
    parser = argparse.ArgumentParser()
    importlib.import_module(f"vidsift.commands.{command}").add_arguments(parser)
    parser.format_help()  # Raises for an invalid placeholder.
    return {action.dest: action.help for action in parser._actions}


@pytest.mark.parametrize("command", COMMAND_SUMMARIES)
def test_every_argument_has_help(command):
    assert [name for name, text in get_help_texts(command).items() if not text] == []


# These defaults are resolved after parsing, so the help repeats them as text.
@pytest.mark.parametrize(
    ("command", "argument", "default"),
    [
        ("find", "encoder", DEFAULT_VIDEO_ENCODER),
        ("find", "fps", f"{DEFAULT_FPS:g}"),
        ("moments", "encoder", DEFAULT_VIDEO_ENCODER),
        ("moments", "fps", f"{DEFAULT_FPS:g}"),
        ("moments", "min_match", MIN_PRESENCE_PROBABILITY),
        ("prepare", "encoder", DEFAULT_VIDEO_ENCODER),
        ("prepare", "text_encoder", DEFAULT_TEXT_ENCODER),
    ],
)
def test_help_states_the_actual_default(command, argument, default):
    assert get_help_texts(command)[argument].endswith(f" {default})")
