"""An HTTP server on the loopback interface, for tests of the commands that use the network."""

import base64
import contextlib
import io
import json
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

JSON_HEADERS = {"Content-Type": "application/json"}


@dataclass(frozen=True)
class RecordedRequest:
    path: str
    headers: Message
    body: bytes


@dataclass(frozen=True)
class MockServer:
    url: str
    requests: list[RecordedRequest]


@contextlib.contextmanager
def run_mock_server(handle_request):
    """Yields a running `MockServer`. `handle_request(request)` returns (status, headers, body)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = RecordedRequest(self.path, self.headers, request_body)
            requests.append(request)
            status_code, headers, body = handle_request(request)
            self.send_response(status_code)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_POST = do_CONNECT = do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # Clients may disconnect before the end of the body.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield MockServer(f"http://127.0.0.1:{server.server_port}", requests)
        finally:
            server.shutdown()


class MockServerPool(contextlib.ExitStack):
    """Starts mock servers on demand, and stops them all when its context exits."""

    def start_server(self, handle_request):
        """Returns a server that calls `handle_request`. See `run_mock_server`."""
        return self.enter_context(run_mock_server(handle_request))

    def serve_responses(self, *responses):
        """Returns a server that sends `responses` in order, and then repeats the last one."""
        pending = list(responses)
        return self.start_server(lambda _: pending.pop(0) if len(pending) > 1 else pending[0])


def make_json_response(status_code, payload, headers=None):
    """Returns the (status, headers, body) of a response with a JSON body."""
    return status_code, JSON_HEADERS | (headers or {}), json.dumps(payload).encode()


def make_completion(content, finish_reason="stop", refusal=None):
    """Returns a response of the chat completions API with one choice."""
    choice = {"finish_reason": finish_reason, "message": {"content": content, "refusal": refusal}}
    return make_json_response(200, {"choices": [choice]})


def parse_chat_request(request):
    """Returns the image, in grayscale, and the prompt of a chat completions request."""
    image_part, text_part = json.loads(request.body)["messages"][0]["content"]
    jpeg = base64.b64decode(image_part["image_url"]["url"].partition(",")[2])
    return Image.open(io.BytesIO(jpeg)).convert("L"), text_part["text"]
