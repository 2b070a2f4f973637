"""Tests how the routes respond to invalid requests."""

import pytest

from tests.helpers.serving import build_rejection_request, send_request
from vidsift.serve import playback


@pytest.mark.parametrize("path", ["/static/../app.py", "/static/%2e%2e/app.py"])
def test_static_route_stays_within_its_directory(server_url, path):
    assert send_request(server_url, path).status == 404


def test_routes_reject_a_path_as_a_run_or_split_name(server_root, server_url):
    assert send_request(server_url, f"/api/review?run={server_root / 'moments'}").status == 400
    assert send_request(server_url, "/api/errors?run=moments&split=../x").status == 400


def test_export_clip_limits_the_duration(server_url, monkeypatch):
    monkeypatch.setattr(playback, "MAX_CLIP_SECONDS", 10)
    response = send_request(server_url, "/media/clip", {"video": "a0", "window": [0, 11]})
    assert "at most 10 s" in response.text


def test_get_video_segment_rejects_a_segment_after_the_end(server_url):
    assert "ends before" in send_request(server_url, "/media/piece?video=a0&number=2").text


@pytest.mark.parametrize(
    ("name", "value"), [("top", 61), ("query", "a" * 20_001)], ids=["top", "query"]
)
def test_search_moments_names_a_field_over_its_limit(server_url, name, value):
    response = send_request(server_url, "/api/search", {"model": "", "query": "a", name: value})
    assert response.status == 400
    assert response.text.startswith(f"`{name}` must")


def test_add_label_requires_the_window_of_a_moment(server_url):
    response = send_request(server_url, "/api/labels/add", {"video": "a0", "query": "a wall"})
    assert (response.status, response.text) == (400, "`window` is required for a moment")


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"window": [0, float("nan")]},
        {"window": [1]},
        {"window": [[], {}]},
        {"text": 3},
        {"qid": "z"},
    ],
)
def test_save_verdict_rejects_an_invalid_field(server_url, invalid_fields):
    body = build_rejection_request(server_url, 5) | {"action": "correct"} | invalid_fields
    assert send_request(server_url, "/api/verdict", body).status == 400
    assert build_rejection_request(server_url, 5)["version"] == body["version"]


@pytest.mark.parametrize("body", ["[" * 5000, "[]", b"\xff"], ids=["nested", "list", "binary"])
def test_save_verdict_rejects_a_body_that_is_not_a_json_object(server_url, body):
    version = build_rejection_request(server_url, 5)["version"]
    assert send_request(server_url, "/api/verdict", body).status == 400
    assert build_rejection_request(server_url, 5)["version"] == version
