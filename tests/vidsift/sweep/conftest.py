"""Datasets and a mock of training, for the tests of sweeps."""

import pytest

from tests.helpers.mock_sweeps import mock_training, write_moment_dataset
from tests.helpers.written_runs import make_qa_labels, write_random_dataset


@pytest.fixture(scope="session")
def moment_data(tmp_path_factory):
    return write_moment_dataset(tmp_path_factory.mktemp("data") / "moments")


@pytest.fixture(scope="session")
def qa_data(tmp_path_factory):
    return write_random_dataset(
        tmp_path_factory.mktemp("data") / "qa",
        train=make_qa_labels("a"),
        val=make_qa_labels("c"),
        test=make_qa_labels("b"),
    )


@pytest.fixture
def trained_configs(monkeypatch):
    return mock_training(monkeypatch)
