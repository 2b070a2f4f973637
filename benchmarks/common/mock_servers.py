"""A local mock of a web site and of a multimodal chat API, with simulated network latency."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

LATENCY_SECONDS = 0.1
EVENTS = {"events": [{"sentence": "A dog runs.", "first_frame": 2, "last_frame": 5}]}
CHAT_RESPONSE = {"choices": [{"finish_reason": "stop", "message": {"content": json.dumps(EVENTS)}}]}


@contextlib.contextmanager
def run_mock_server(directory: Path) -> Iterator[str]:
    """Yields the URL of a server that serves `directory` and answers POST with `CHAT_RESPONSE`."""

    class RequestHandler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments: Any) -> None:
            # yt-dlp closes the connection as soon as it has identified a file.
            with contextlib.suppress(ConnectionError):
                super().__init__(*arguments, directory=str(directory))

        def parse_request(self) -> bool:
            time.sleep(LATENCY_SECONDS)
            return super().parse_request()

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(CHAT_RESPONSE).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
