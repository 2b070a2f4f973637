"""An OpenAI-compatible chat endpoint with a response cache, a rate limit and retries."""

import base64
import contextlib
import hashlib
import json
import threading
import time
from pathlib import Path
from typing import Any

import filelock

from core_jax.errors import UserError
from core_jax.io import files
from data_prep.jobs.state import read_saved_record, serialize_record
from data_prep.jobs.worker_pool import WorkerStoppedError
from data_prep.labelling import client
from data_prep.labelling.errors import STATUS_CONNECTION_LOST, STATUS_UNREACHABLE, RequestError
from data_prep.labelling.frame_grid import make_blank_jpeg
from data_prep.labelling.responses import ChatResponse, LabelingError

REQUEST_FAILED_CATEGORY = "request failed"
# After this many failures in a row, a probe request tests whether the server is the cause.
MAX_CONSECUTIVE_FAILURES = 3
# OpenAI's newer models accept only the second name, on any host. Ollama silently ignores it.
TOKEN_LIMIT_PARAMETERS = ("max_tokens", "max_completion_tokens")
# A shorter key is a placeholder, and may be an ordinary word that must not be redacted.
MIN_REDACTED_KEY_LENGTH = 8

ChatRequest = dict[str, Any]


class RateLimiter:
    """Spaces requests evenly in time. It is thread-safe.

    Args:
        requests_per_minute: The maximum rate, or None for no limit.
    """

    def __init__(self, requests_per_minute: float | None) -> None:
        self._interval_seconds = 60 / requests_per_minute if requests_per_minute else 0.0
        self._lock = threading.Lock()
        self._next_slot_time = 0.0

    def reserve_slot(self) -> float:
        """Reserves the next free time slot, and returns the seconds to wait until it starts."""
        with self._lock:
            now = time.monotonic()
            slot_time = max(now, self._next_slot_time)
            self._next_slot_time = slot_time + self._interval_seconds
            return slot_time - now


class ChatEndpoint:
    """A multimodal model served by an OpenAI-compatible API. It is thread-safe.

    Args:
        url: The base URL of the API, such as `http://localhost:11434/v1`.
        model_name: The model's name at that endpoint.
        cache_directory: The directory in which each response is saved as soon as it arrives.
        key_variable: The environment variable that holds the API key.
        max_tokens: The token limit of each response.
        requests_per_minute: The maximum request rate, including retries, or None for no limit.
        max_retries: The maximum number of retries of a request after transient errors.

    Attributes:
        stop_event: While it is set, no request is sent.
    """

    def __init__(
        self,
        url: str,
        model_name: str,
        cache_directory: Path,
        *,
        key_variable: str | None = None,
        max_tokens: int = 1024,
        requests_per_minute: float | None = None,
        max_retries: int = 5,
    ) -> None:
        self.url = url.rstrip("/")
        self.model_name = model_name
        self.cache_directory = cache_directory
        self.max_tokens = max_tokens
        self.max_retries = max_retries
        self.stop_event = threading.Event()
        self._client, self._api_key = client.create_client(self.url, key_variable)
        # The names of the token limit, in the order in which they are tried.
        self._limit_parameters = TOKEN_LIMIT_PARAMETERS
        if client.is_openai_url(self.url):
            self._limit_parameters = TOKEN_LIMIT_PARAMETERS[::-1]
        self._rate_limiter = RateLimiter(requests_per_minute)
        self._diagnosis_lock = threading.RLock()
        self._consecutive_failure_count = 0
        # A probe request uses the size of this image, which the server is known to accept.
        self._last_accepted_jpeg: bytes | None = None

    def fetch_response(
        self, prompt: str, jpeg: bytes, schema: dict[str, Any] | None
    ) -> ChatResponse:
        """Returns the model's response to a prompt and an image, from the cache if possible.

        The cache key covers the URL, model, prompt, image and schema. A cached response is
        requested again only if it was truncated at a limit below the current `max_tokens`.

        Args:
            prompt: The text of the request.
            jpeg: The image, as the bytes of a JPEG file.
            schema: The JSON schema of the response, or None to request no structured output.

        Raises:
            LabelingError: If the request failed for a reason specific to this image.
            UserError: If the failure would affect every request. `stop_event` is then set.
            WorkerStoppedError: If `stop_event` was set before the request was sent.
        """
        request = self._build_request(prompt, jpeg, schema)
        cache_key = hashlib.sha256(json.dumps([self.url, request]).encode()).hexdigest()
        cache_path = self.cache_directory / f"{cache_key}.json"
        lock_path = self.cache_directory / f"{cache_key}.lock"
        self.cache_directory.mkdir(parents=True, exist_ok=True)
        # A duplicate video, or another command with the same cache, may make the same request.
        with filelock.FileLock(lock_path):
            response = read_saved_record(cache_path, ChatResponse)
            if response is None or self._is_truncated_at_lower_limit(response):
                try:
                    response = self._send_with_retries(request)
                except RequestError as error:
                    blank_jpeg = make_blank_jpeg(self._last_accepted_jpeg or jpeg)
                    probe_request = self._build_request(prompt, blank_jpeg, schema)
                    raise self._diagnose_failure(error, probe_request) from None
                files.write_json(cache_path, serialize_record(response))
        with contextlib.suppress(OSError):
            lock_path.unlink()  # Later callers find the cached response, so they need no lock.
        self._last_accepted_jpeg = jpeg
        return response

    def _is_truncated_at_lower_limit(self, response: ChatResponse) -> bool:
        return response.finish_reason == "length" and response.max_tokens < self.max_tokens

    def _build_request(
        self, prompt: str, jpeg: bytes, schema: dict[str, Any] | None
    ) -> ChatRequest:
        """Returns the request body. Any change to it, even of key order, changes the cache key."""
        image = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"}
        content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": prompt}]
        request: ChatRequest = {
            "model": self.model_name,
            "messages": [{"role": "user", "content": content}],
        }
        if schema is not None:
            json_schema = {"name": "labels", "strict": True, "schema": schema}
            request["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return request

    def _diagnose_failure(self, error: RequestError, probe_request: ChatRequest) -> Exception:
        """Returns a `LabelingError` if `error` is specific to one video, or else a `UserError`.

        If the cause is unclear, `probe_request` is sent. Its image is blank, so if it fails too,
        the video is not the cause.
        """
        with self._diagnosis_lock:
            self._consecutive_failure_count += 1
            needs_probe = (
                error.is_likely_config_error
                or self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES
            )
            if not error.is_fatal:
                try:
                    if needs_probe:
                        self._send_with_retries(probe_request)
                    detail = f"{error}. {error.recovery_hint}".strip()
                    return LabelingError(REQUEST_FAILED_CATEGORY, detail)
                except RequestError as probe_error:
                    error = probe_error
            self.stop_event.set()
        hint = error.recovery_hint or "A blank image fails too, so check the server and --model."
        return UserError(f"{self.url}: {error}. {hint} Cached responses are not requested again.")

    def _send_with_retries(self, request: ChatRequest) -> ChatResponse:
        """Sends `request`, and retries after a transient error or a rejected token limit name."""
        limit_parameters = self._limit_parameters
        has_switched_parameter = False
        retry_count = 0
        while True:
            self._sleep_unless_stopped(self._rate_limiter.reserve_slot())
            with self._diagnosis_lock:  # Send nothing while another thread diagnoses a failure.
                self._sleep_unless_stopped(0)
            try:
                response = self._post_request({**request, limit_parameters[0]: self.max_tokens})
            except RequestError as error:
                if error.is_parameter_rejected(limit_parameters[0]) and not has_switched_parameter:
                    limit_parameters = limit_parameters[::-1]
                    has_switched_parameter = True
                    continue
                delay_seconds = error.compute_retry_delay(retry_count)
                if delay_seconds is None or retry_count >= self.max_retries:
                    raise
                self._sleep_unless_stopped(delay_seconds)
                retry_count += 1
            else:
                self._limit_parameters = limit_parameters
                self._consecutive_failure_count = 0
                return response

    def _sleep_unless_stopped(self, seconds: float) -> None:
        """Sleeps for `seconds`, and raises `WorkerStoppedError` as soon as `stop_event` is set."""
        if self.stop_event.wait(seconds):
            raise WorkerStoppedError

    def _post_request(self, request: ChatRequest) -> ChatResponse:
        """Sends `request` once. Raises `RequestError` unless the result is a chat completion."""
        import openai

        try:
            raw_response = self._client.chat.completions.with_raw_response.create(**request)
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            # Match the class by name, because versions of `openai` use different HTTP libraries.
            is_unreachable = type(cause).__name__.startswith(("Connect", "Proxy"))
            status_code = STATUS_UNREACHABLE if is_unreachable else STATUS_CONNECTION_LOST
            raise RequestError(status_code, self._redact_key(cause)) from None
        except openai.APIStatusError as error:
            body = self._redact_key(error.response.text)
            raise RequestError(error.response.status_code, body, error.response.headers) from None
        return self._parse_completion(raw_response.http_response)

    def _parse_completion(self, http_response: Any) -> ChatResponse:
        """Returns the first choice in the body of `http_response`."""
        try:
            choice = http_response.json()["choices"][0]
            finish_reason = str(choice.get("finish_reason") or "")
            # Gemini omits the message of a completion that it blocked.
            message = (choice.get("message") or {}) if finish_reason else choice["message"]
            text = self._redact_key(_join_text_parts(message.get("content") or ""))
            refusal = self._redact_key(message.get("refusal") or "")
        except AttributeError, LookupError, TypeError, ValueError:
            raise RequestError(200, self._redact_key(http_response.text)) from None
        return ChatResponse(text, refusal, finish_reason, self.max_tokens)

    def _redact_key(self, value: object) -> str:
        """Returns `value` as text without the API key, which some servers echo."""
        if len(self._api_key) < MIN_REDACTED_KEY_LENGTH:
            return str(value)
        escaped_key = self._api_key.replace("/", r"\/")  # Some servers escape slashes in JSON.
        return str(value).replace(self._api_key, "[key]").replace(escaped_key, "[key]")


def _join_text_parts(content: str | list[dict[str, Any]]) -> str:
    """Returns the text of a message's `content`. Mistral sends a list of text and reasoning."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content
