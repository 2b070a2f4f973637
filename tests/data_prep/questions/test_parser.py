"""Tests the errors for a missing spaCy installation."""

import sys

import pytest

from core_jax.errors import UserError
from data_prep.questions import parser


def test_load_spacy_pipeline_gives_the_download_command_for_a_missing_model(monkeypatch):
    monkeypatch.setattr(parser, "SPACY_MODEL_NAME", "no_such_model")
    with pytest.raises(UserError, match="python -m spacy download no_such_model"):
        parser.load_spacy_pipeline.__wrapped__()


def test_load_spacy_pipeline_gives_the_install_command_without_spacy(monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(UserError, match="pip install spacy"):
        parser.load_spacy_pipeline.__wrapped__()
