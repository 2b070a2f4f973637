"""Tests how `vidsift serve` starts, stops and reports invalid arguments."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.helpers.serving import (
    build_rejection_request,
    read_csv_by_qid,
    send_request,
    write_moment_run,
)
from vidsift.cli import main


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_serve_keeps_a_saved_verdict_after_a_signal(tmp_path, stop_signal):
    run = write_moment_run(tmp_path)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "vidsift", "serve", "--port=0", f"--run={run}"],
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            server_url = process.stdout.readline().strip()
            body = build_rejection_request(server_url, 0)
            assert send_request(server_url, "/api/verdict", body).status == 200
        finally:
            process.send_signal(stop_signal)
        assert "Traceback" not in process.stdout.read()
    assert read_csv_by_qid(run / "verdicts.csv")["a0.0"]["verdict"] == "irrelevant"
    if stop_signal == signal.SIGINT:
        assert not list(temporary_directory.iterdir())


def test_serve_reports_an_invalid_argument(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        used_port = listener.getsockname()[1]
        for arguments, expected_message in [
            ([], "specify a directory of videos, a --run, or both"),
            ([tmp_path / "missing"], "is not a directory"),
            (["--run", tmp_path], "is not a run"),
            ([tmp_path, "--port", used_port], "Choose another --port"),
        ]:
            assert main(["serve", *map(str, arguments)]) == 1
            assert expected_message in capsys.readouterr().err
