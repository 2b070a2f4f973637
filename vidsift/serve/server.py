"""Runs the application with Uvicorn on a loopback port."""

import logging
import secrets
import socket

import uvicorn

from core_jax.errors import UserError
from vidsift.serve.app import create_app
from vidsift.serve.workspace import Workspace

LOOPBACK_HOST = "127.0.0.1"
DEFAULT_PORT = 8765
MAX_CONNECTIONS = 256


class AppServer:
    """An HTTP server that listens from its construction, so `url` can be opened immediately.

    Args:
        workspace: The videos, runs and labels to serve.
        port: The TCP port, or 0 for any free port. The default is `DEFAULT_PORT` if it is free, and
            any free port otherwise.

    Attributes:
        socket: The listening socket.
        url: The URL of the app, with a newly generated token.

    Raises:
        UserError: If `port` is in use or invalid.
    """

    def __init__(self, workspace: Workspace, port: int | None = None) -> None:
        self.socket = _create_listening_socket(port)
        token = secrets.token_urlsafe(24)
        self.url = f"http://{LOOPBACK_HOST}:{self.socket.getsockname()[1]}/?token={token}"
        config = uvicorn.Config(
            create_app(workspace, token),
            log_config=None,
            access_log=False,  # The log would contain the token.
            proxy_headers=False,
            server_header=False,
            ws="none",
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=2,  # A paused player keeps its connection open.
        )
        self._server = uvicorn.Server(config)

    def serve_requests(self) -> None:
        """Blocks until the process receives a signal or another thread calls `request_shutdown`."""
        uvicorn_logger = logging.getLogger("uvicorn.error")
        uvicorn_logger.addFilter(self._should_log_record)
        try:
            with self.socket:
                self._server.run([self.socket])
        finally:
            uvicorn_logger.removeFilter(self._should_log_record)

    def request_shutdown(self) -> None:
        """Makes `serve_requests` return, without waiting for it."""
        self._server.should_exit = True

    def _should_log_record(self, _: logging.LogRecord) -> bool:
        """Returns False during shutdown, to suppress errors for interrupted video responses."""
        return not self._server.should_exit


def _create_listening_socket(port: int | None) -> socket.socket:
    try:
        listener = socket.create_server((LOOPBACK_HOST, DEFAULT_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _create_listening_socket(0)
        raise UserError(f"cannot listen on port {port}: {error}. Choose another --port.") from None
    # Nagle's algorithm would delay each response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener
