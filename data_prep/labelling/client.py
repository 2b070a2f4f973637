"""Creates the OpenAI client for a URL, without leaking one host's credentials to another."""

import contextlib
import ipaddress
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from core_jax.errors import UserError

OPENAI_HOST = "api.openai.com"


def create_client(url: str, key_variable: str | None) -> tuple[Any, str]:
    """Creates a client that neither retries requests nor follows redirects.

    The `OPENAI_*` environment variables apply only if `url` is OpenAI's. Proxy settings apply only
    if `url` is not on this machine. Frames therefore reach no host that the user did not choose.

    Args:
        url: The base URL of an OpenAI-compatible API.
        key_variable: The environment variable that holds the API key. See `read_api_key`.

    Returns:
        An `openai.OpenAI`, and its API key, which is "" if there is none.

    Raises:
        UserError: If `openai` is not installed, or the URL, key or proxy settings are invalid.
    """
    try:
        import openai
    except ImportError as error:
        raise UserError("labeling needs the openai client: pip install openai") from error
    host = _parse_endpoint_host(url)
    api_key = read_api_key(url, key_variable)
    try:
        http_client = openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=not is_local_host(host)
        )
    except Exception as error:  # Omit the error's message, which may contain a proxy password.
        raise UserError(
            f"the proxy or certificate settings cannot be used ({type(error).__name__}). "
            "Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY, NO_PROXY and SSL_CERT_FILE."
        ) from None
    with contextlib.nullcontext() if _may_use_openai_variables(url) else _hide_openai_variables():
        client = openai.OpenAI(
            base_url=url, api_key=api_key or "none", max_retries=0, http_client=http_client
        )
    return client, api_key


def read_api_key(url: str, key_variable: str | None) -> str:
    """Returns the API key for an endpoint, or "" if none is to be sent.

    Args:
        url: The base URL of the endpoint.
        key_variable: The environment variable that holds the key. If None, OpenAI's hosts get
            `OPENAI_API_KEY` and other hosts get no key.

    Raises:
        UserError: If the variable is unset or malformed, or if `OPENAI_API_KEY` would be used while
            `OPENAI_BASE_URL` names another server.
    """
    if key_variable is None and not is_openai_url(url):
        return ""
    if key_variable is None and not _may_use_openai_variables(url):
        raise UserError(
            "OPENAI_BASE_URL names another server, so OPENAI_API_KEY may be that server's key. "
            "Pass the variable that holds the OpenAI key as --key-variable."
        )
    api_key = os.environ.get(key_variable or "OPENAI_API_KEY", "").strip()
    # Messages omit the value of `key_variable`, in case the user passed the key itself.
    variable_description = (
        "the environment variable that --key-variable names" if key_variable else "OPENAI_API_KEY"
    )
    if not api_key:
        raise UserError(f"{variable_description} is not set")
    if not (api_key.isascii() and api_key.isprintable()):
        raise UserError(f"{variable_description} contains non-ASCII or unprintable characters")
    return api_key


def is_openai_url(url: str) -> bool:
    """Returns whether `url` is an HTTPS URL of api.openai.com or of one of its regional hosts."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme == "https" and f".{parts.hostname}".endswith(f".{OPENAI_HOST}")


def is_local_host(host: str) -> bool:
    """Returns whether the host name or IP address `host` refers to this machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(".localhost")
    return address.is_loopback or address.is_unspecified  # vLLM prints its address as 0.0.0.0.


def _may_use_openai_variables(url: str) -> bool:
    """Returns whether `url` is OpenAI's, and `OPENAI_*` do not hold a gateway's credentials."""
    return is_openai_url(url) and is_openai_url(os.environ.get("OPENAI_BASE_URL") or url)


@contextlib.contextmanager
def _hide_openai_variables() -> Iterator[None]:
    """Unsets `OPENAI_*` temporarily. The client's constructor has no option to ignore them all."""
    names = [name for name in os.environ if name.startswith("OPENAI_")]
    saved_values = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(saved_values)


def _parse_endpoint_host(url: str) -> str:
    """Returns the host of `url`, which must be an HTTP(S) URL without credentials or a query."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        is_http_url = parts.scheme in ("http", "https") and parts.port != 0 and url.isprintable()
        may_contain_secrets = bool(parts.query) or "@" in parts.netloc
        if is_http_url and parts.hostname and not may_contain_secrets:
            return parts.hostname
    raise UserError(
        "--endpoint must be a URL such as http://localhost:11434/v1, without a password or a "
        "query string. For a key, use --key-variable."
    )
