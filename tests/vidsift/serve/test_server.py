"""Tests the server's listening address, token and connection limit."""

import contextlib
import socket
from urllib.parse import urlsplit

from tests.helpers.serving import run_test_server, send_request
from vidsift.serve.server import AppServer
from vidsift.serve.workspace import Workspace


def test_server_listens_only_on_loopback(tmp_path):
    with AppServer(Workspace(tmp_path), port=0).socket as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_server_generates_a_new_token(tmp_path):
    tokens = set()
    for _ in range(2):
        server = AppServer(Workspace(tmp_path), port=0)
        server.socket.close()
        tokens.add(urlsplit(server.url).query.removeprefix("token="))
    assert [len(token) for token in tokens] == [32, 32]


def test_server_limits_concurrent_connections(tmp_path, monkeypatch):
    monkeypatch.setattr("vidsift.serve.server.MAX_CONNECTIONS", 4)
    with run_test_server(tmp_path) as server_url, contextlib.ExitStack() as idle_connections:
        assert send_request(server_url, "/").status == 200
        address = ("127.0.0.1", urlsplit(server_url).port)
        for _ in range(4):
            idle_connections.enter_context(socket.create_connection(address))
        assert send_request(server_url, "/").status == 503
