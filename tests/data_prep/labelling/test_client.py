"""Tests of which credentials a client gets. The clients are only constructed: nothing is sent."""

import sys

import pytest

from core_jax.errors import UserError
from data_prep.labelling.client import create_client, is_local_host, read_api_key

OPENAI_URL = "https://api.openai.com/v1"


@pytest.fixture
def openai_variables(monkeypatch):
    """Sets every `OPENAI_*` credential to a value that contains "secret"."""
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"secret-{name}")
    headers = "X-Gateway: secret\nAuthorization: Bearer secret\nUser-Agent: secret"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", headers)


def test_read_api_key_defaults_to_openai_api_key(openai_variables):
    assert read_api_key(OPENAI_URL, None) == "secret-API_KEY"


@pytest.mark.parametrize(
    ("url", "is_openai"),
    [
        (OPENAI_URL, True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://notapi.openai.com/v1", False),
    ],
)
def test_create_client_uses_openai_variables_only_for_openai(openai_variables, url, is_openai):
    client, api_key = create_client(url, None)
    assert (api_key == "secret-API_KEY") == is_openai
    assert ("secret" in str(client.default_headers)) == is_openai


def test_create_client_withholds_gateway_variables_from_openai(openai_variables, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/v1")
    monkeypatch.setenv("STUB_KEY", "sk-made-up-for-this-test")
    with pytest.raises(UserError, match="OPENAI_BASE_URL names another server"):
        create_client(OPENAI_URL, None)
    client, _ = create_client(OPENAI_URL, "STUB_KEY")
    assert "secret" not in str(client.default_headers)


def test_create_client_reports_invalid_proxy(monkeypatch):
    monkeypatch.setenv("https_proxy", "gopher://proxy.example")
    with pytest.raises(UserError, match="HTTPS_PROXY"):
        create_client("https://model.example/v1", None)


def test_create_client_without_openai_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(UserError, match="pip install openai"):
        create_client("", None)


def test_is_local_host_recognizes_loopback_names():
    assert all(map(is_local_host, ["localhost", "a.localhost", "127.0.1.1", "::1", "0.0.0.0"]))
    assert not any(map(is_local_host, ["notlocalhost", "192.0.2.1"]))
