"""Tests the checks of a request's token, host, origin and size, against a loopback server."""

from urllib.parse import urlsplit

import pytest

from tests.helpers.serving import build_rejection_request, send_request
from vidsift.serve.app import ROUTES
from vidsift.serve.security import MAX_REQUEST_BODY_BYTES, MAX_URL_BYTES


@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong%C3%A9"])
def test_middleware_rejects_every_route_without_the_token(server_url, query):
    api_routes = [(route.method, route.path) for route in ROUTES]
    for method, path in [("GET", "/"), ("GET", "/static/main.js"), *api_routes]:
        body = {} if method == "POST" else None
        response = send_request(server_url, path + query, body, include_token=False)
        assert (response.status, response.headers["Set-Cookie"]) == (403, None), path


def test_middleware_stores_the_token_in_an_http_only_cookie(server_url):
    def get_status(cookie):
        headers = {"Cookie": cookie}
        return send_request(
            server_url, "/api/overview", include_token=False, headers=headers
        ).status

    cookie, *attributes = send_request(server_url, "/").headers["Set-Cookie"].split("; ")
    assert {"HttpOnly", "SameSite=Lax"} <= set(attributes)
    assert get_status(cookie) == 200
    assert get_status(cookie[:-1]) == 403


@pytest.mark.parametrize(
    ("host", "expected_status"),
    [
        ("localhost:9000", 200),  # The local end of an SSH tunnel.
        ("[::1]:9000", 200),
        ("videos.example", 403),
        ("localhost.example:80", 403),
        ("", 403),
    ],
)
def test_middleware_requires_a_loopback_host_header(server_url, host, expected_status):
    response = send_request(server_url, "/api/overview", headers={"Host": host})
    assert response.status == expected_status


def test_middleware_rejects_a_cross_origin_write(server_root, server_url):
    body = build_rejection_request(server_url, 0)

    def get_status(origin):
        return send_request(server_url, "/api/verdict", body, headers={"Origin": origin}).status

    for origin in "http://videos.example", "http://127.0.0.1:1", "null":
        assert get_status(origin) == 403
    assert not (server_root / "moments/verdicts.csv").exists()
    assert get_status(f"http://{urlsplit(server_url).netloc}") == 200


@pytest.mark.parametrize("site", ["same-site", "cross-site"])
def test_middleware_rejects_a_cross_origin_read(server_url, site):
    # A <video> element sends Sec-Fetch-Site but no Origin.
    response = send_request(server_url, "/media/file?video=a0", headers={"Sec-Fetch-Site": site})
    assert response.status == 403


def test_middleware_allows_a_link_to_the_index_page(server_url):
    assert send_request(server_url, "/", headers={"Sec-Fetch-Site": "cross-site"}).status == 200


def test_middleware_sets_a_content_security_policy(server_url):
    policy = send_request(server_url, "/").headers["Content-Security-Policy"]
    for directive in "default-src 'self'", "frame-ancestors 'none'", "require-trusted-types-for":
        assert directive in policy


def test_error_response_that_quotes_the_request_is_plain_text(server_url):
    response = send_request(server_url, "/media/file?video=%3Cscript%3E")
    assert "<script>" in response.text
    assert response.headers["Content-Type"].startswith("text/plain")
    assert response.headers["X-Content-Type-Options"] == "nosniff"


def test_middleware_limits_the_url_length(server_url):
    assert send_request(server_url, f"/api/overview?x={'a' * MAX_URL_BYTES}").status == 414


def test_middleware_limits_the_body_length(server_url):
    body = {"run": "moments", "padding": "a" * MAX_REQUEST_BODY_BYTES}
    assert send_request(server_url, "/api/retrain", body).status == 413


def test_middleware_rejects_a_chunked_body(server_url):
    headers = {"Transfer-Encoding": "chunked"}
    assert send_request(server_url, "/api/retrain", "0\r\n\r\n", headers=headers).status == 411
