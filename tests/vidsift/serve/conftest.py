"""Runs and a server that the tests of `vidsift.serve` share."""

import shutil

import pytest

from core_jax.dataset import Dataset
from tests.helpers.serving import (
    run_test_server,
    write_brightness_ramp_video,
    write_moment_run,
    write_qa_run,
)


@pytest.fixture(scope="session")
def run_templates(tmp_path_factory):
    """A directory with the runs `moments` and `qa` and their datasets, which no test modifies."""
    directory = tmp_path_factory.mktemp("runs")
    write_moment_run(directory)
    write_qa_run(directory)
    return directory


@pytest.fixture
def moment_run(run_templates, tmp_path):
    """A private copy of the run of `write_moment_run`."""
    return shutil.copytree(run_templates / "moments", tmp_path / "moments")


@pytest.fixture
def qa_run(run_templates, tmp_path):
    """A private copy of the run of `write_qa_run`."""
    return shutil.copytree(run_templates / "qa", tmp_path / "qa")


@pytest.fixture(scope="session")
def moment_labels(run_templates):
    """The training labels of `moment_run`."""
    return Dataset(run_templates / "moment-data").split("train").labels


@pytest.fixture(scope="module")
def server_root(run_templates, tmp_path_factory):
    """A directory with the run `moments` and the video `videos/a0.mp4`."""
    directory = tmp_path_factory.mktemp("server")
    write_brightness_ramp_video(directory / "videos/a0.mp4")
    shutil.copytree(run_templates / "moments", directory / "moments")
    return directory


@pytest.fixture(scope="module")
def server_url(server_root):
    """The URL, with the token, of a server on `server_root`."""
    runs = [server_root / "moments"]
    with run_test_server(server_root / "videos", runs, server_root / "labels") as url:
        yield url
