"""Classifies a failed request: whether to retry it, whether it ends the run, and how to fix it."""

import contextlib
import email.utils
import json
import random
import re
import time
from collections.abc import Mapping

MAX_RETRY_DELAY_SECONDS = 120  # A request is not retried if the server asks for a longer delay.
# Pseudo status codes for requests that got no HTTP response.
STATUS_UNREACHABLE = 0
STATUS_CONNECTION_LOST = 1

API_KEY_HINT = "Check the key, and name the variable that holds it with --key-variable."
BILLING_HINT = (
    "The account has no credit or quota left: see its billing page. Waiting will not help."
)
RATE_LIMIT_HINT = "Run again later, or lower --per-minute."
ENDPOINT_HINT = "Check --endpoint, which usually ends in /v1, and --model."
REQUEST_SIZE_HINT = "Lower --frames or --max-tokens, or give the model a longer context."

# Servers use different status codes for these errors, so the message takes precedence over the
# status code. The first pattern that matches is used.
_HINT_BY_MESSAGE_PATTERN = {
    r"insufficient[_ ](quota|credit|balance|funds)|credit balance|billing_hard_limit": BILLING_HINT,
    r"(invalid|incorrect|valid|missing|expired)[_ ]api[_ ]?key": API_KEY_HINT,
    r"api[_ ]?key[_ ](is )?(not valid|invalid|expired)": API_KEY_HINT,
    r"context[_ ](length|size|window)": REQUEST_SIZE_HINT,
    r"(image|payload|entity).{0,40}(too large|exceeds)": REQUEST_SIZE_HINT,
    r"response_format|json_schema|response_schema": "Add --no-schema.",
    r"max_(completion_)?tokens": "Change --max-tokens.",
    r"(invalid|unknown|not a valid)[_ ]model": ENDPOINT_HINT,
    r"model.{0,80}(not[_ ]found|does not exist)": ENDPOINT_HINT,
    r"multi-?modal|not support (image|vision)|image_url is only": (
        "Choose a --model that accepts images."
    ),
}
_HINT_BY_STATUS = {
    STATUS_UNREACHABLE: "Check --endpoint, and that the server is running.",
    200: ENDPOINT_HINT,
    401: API_KEY_HINT,
    402: BILLING_HINT,
    403: "Check that the key (--key-variable) may use this --model.",
    413: REQUEST_SIZE_HINT,
    429: RATE_LIMIT_HINT,
}
_DESCRIPTION_BY_STATUS = {
    STATUS_UNREACHABLE: "no connection",
    STATUS_CONNECTION_LOST: "no response",
    200: "not a chat completion",
}
# One image can cause these, and 5xx. Some servers return 403 for an image that moderation flags.
_VIDEO_SPECIFIC_STATUSES = (STATUS_CONNECTION_LOST, 200, 400, 403, 408, 409, 413, 415, 422, 451)
# A retry can succeed after these, and after 5xx.
_TRANSIENT_STATUSES = (STATUS_UNREACHABLE, STATUS_CONNECTION_LOST, 408, 409, 429)
_UNSUPPORTED_PATTERN = r"unsupported|not supported|unrecogni[sz]ed|unknown|unexpected|not permitted"
# Fields of Google's `RetryInfo` and `QuotaFailure`, with escaped quotes if a gateway quotes the
# body. An exhausted daily quota also has a delay of under a minute, but waiting does not help.
_RETRY_DELAY_PATTERN = re.compile(r'retryDelay\\*":\s*\\*"(\d+(?:\.\d+)?)s')
_DAILY_QUOTA_PATTERN = re.compile(r'quotaId\\*":\s*\\*"[\w-]*PerDay')


class RequestError(Exception):
    """A request that returned no chat completion. Its message quotes the server's.

    Args:
        status_code: The HTTP status code, `STATUS_UNREACHABLE` or `STATUS_CONNECTION_LOST`. It is
            200 if the request succeeded, but the body is not a chat completion.
        body: The response body, or the message of the connection error.
        headers: The response headers, if there was a response.
    """

    def __init__(
        self, status_code: int, body: str, headers: Mapping[str, str] | None = None
    ) -> None:
        self.status_code = status_code
        self.headers = headers or {}
        self.server_message = _extract_error_message(body)
        self._body = body
        description = _DESCRIPTION_BY_STATUS.get(status_code, f"HTTP {status_code}")
        super().__init__(f"{description}: {self.server_message:.250}".rstrip(":. "))

    @property
    def recovery_hint(self) -> str:
        """A sentence that tells the user what to change, or "" if the cause is unknown."""
        message_hint = self._find_message_hint()
        if self.status_code == 429 and message_hint != BILLING_HINT:
            return RATE_LIMIT_HINT
        if message_hint:
            return message_hint
        default_hint = "" if self._may_be_video_specific else ENDPOINT_HINT
        return _HINT_BY_STATUS.get(self.status_code, default_hint)

    @property
    def is_fatal(self) -> bool:
        """Whether the error would certainly affect the request for every other video."""
        return self._is_account_error or not self._may_be_video_specific

    @property
    def is_likely_config_error(self) -> bool:
        """Whether the error suggests a wrong option, although one video could also cause it."""
        return self.status_code != 200 and self.recovery_hint not in ("", REQUEST_SIZE_HINT)

    def is_parameter_rejected(self, parameter: str) -> bool:
        """Returns whether the server does not support the request `parameter`, with any value."""
        is_mentioned = self._matches_message(rf"\b{parameter}\b")
        return is_mentioned and self._matches_message(_UNSUPPORTED_PATTERN)

    def compute_retry_delay(self, retry_count: int) -> float | None:
        """Returns the seconds to wait before a retry, or None if a retry cannot help.

        A delay that the server requests is used as it is. Otherwise the delay is
        0.5 * 2^`retry_count` seconds, at most 8, times a random factor from 0.75 to 1.

        Args:
            retry_count: The number of retries of this request so far.
        """
        is_transient = self.status_code in _TRANSIENT_STATUSES or self.status_code >= 500
        if not is_transient or self._is_account_error or _DAILY_QUOTA_PATTERN.search(self._body):
            return None
        requested_seconds = max(_parse_retry_after(self.headers), _parse_retry_delay(self._body))
        if requested_seconds > 0:
            return requested_seconds if requested_seconds <= MAX_RETRY_DELAY_SECONDS else None
        # The jitter keeps workers from retrying at the same time.
        return 0.5 * 2 ** min(retry_count, 4) * random.uniform(0.75, 1)

    @property
    def _is_account_error(self) -> bool:
        return self.recovery_hint in (API_KEY_HINT, BILLING_HINT)

    @property
    def _may_be_video_specific(self) -> bool:
        return self.status_code in _VIDEO_SPECIFIC_STATUSES or self.status_code >= 500

    def _find_message_hint(self) -> str | None:
        for pattern, hint in _HINT_BY_MESSAGE_PATTERN.items():
            if self._matches_message(pattern):
                return hint
        return None

    def _matches_message(self, pattern: str) -> bool:
        return re.search(pattern, self.server_message, re.IGNORECASE) is not None


def _extract_error_message(body: str) -> str:
    """Returns the message and code in a JSON error `body`, or else all of `body`, on one line."""
    message = body
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        payload = json.loads(body)
        if isinstance(payload, list):  # Gemini wraps the error in a list.
            payload = payload[0]
        error = payload.get("error", payload)
        if isinstance(error, str):
            message = str(payload.get("message", error))
        elif isinstance(error.get("code"), str):
            message = f"{error['message']} ({error['code']})"
        else:
            message = str(error["message"])
    return " ".join(message.split())


def _parse_retry_delay(body: str) -> float:
    """Returns the seconds of the `retryDelay` in `body`, or 0 if it has none."""
    match = _RETRY_DELAY_PATTERN.search(body)
    return float(match[1]) if match else 0.0


def _parse_retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds that `Retry-After` requests, as a number or as a date, or else 0."""
    value = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return float(value)
    with contextlib.suppress(ValueError, OverflowError):
        return email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0
