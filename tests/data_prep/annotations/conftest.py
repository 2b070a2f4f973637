"""Fixtures that write an annotation file and read it."""

import logging

import pytest

from data_prep.annotations.moments import read_moment_annotations
from data_prep.annotations.qa import read_qa_annotations
from tests.helpers.input_files import write_input_file


@pytest.fixture(autouse=True)
def info_logging(caplog):
    caplog.set_level(logging.INFO)


@pytest.fixture
def moment_reader(tmp_path):
    """A function that writes its `content` to a file, and returns the moments in it."""

    def read_moments(content, filename="labels.csv", **arguments):
        return read_moment_annotations(write_input_file(tmp_path / filename, content), **arguments)

    return read_moments


@pytest.fixture
def qa_reader(tmp_path):
    """A function that writes its `content` to a file, and returns the questions in it."""

    def read_questions(content, filename="labels.csv", **arguments):
        return read_qa_annotations(write_input_file(tmp_path / filename, content), **arguments)

    return read_questions
