"""The marker for tests that need spaCy's English parser."""

import importlib.util

import pytest

from data_prep.questions.parser import SPACY_MODEL_NAME

needs_parser = pytest.mark.skipif(
    not importlib.util.find_spec(SPACY_MODEL_NAME), reason="needs spaCy's parser: make resources"
)
