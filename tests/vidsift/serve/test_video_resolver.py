"""Tests that the server sends only the videos in the directories that it was started with."""

from urllib.parse import urlencode

import pytest

from tests.helpers.serving import run_test_server, send_request, write_brightness_ramp_video

PRIVATE_TEXT = "not for the browser"


@pytest.fixture(scope="module")
def server_root(server_root):
    """Adds symbolic links, files that are not videos, and videos outside `videos/`."""
    video_directory = server_root / "videos"
    outside_path = write_brightness_ramp_video(server_root / "private/outside.mp4", 1)
    write_brightness_ramp_video(server_root / "album/inner.mp4", 1)
    (video_directory / "linked.mp4").symlink_to(outside_path)
    (video_directory / "album").symlink_to(server_root / "album")
    (video_directory / "same.mp4").symlink_to(video_directory / "a0.mp4")
    for name in "notes.txt", "text.mp4":
        (video_directory / name).write_text(PRIVATE_TEXT)
    return server_root


def test_media_routes_send_only_videos_in_the_directory(server_root, server_url):
    outside_ids = [
        "../private/outside",
        str(server_root / "private/outside.mp4"),
        "linked",
        "inner",
    ]
    for video in [*outside_ids, "notes.txt", "text", "", "\0"]:
        query = urlencode({"video": video, "number": 0})
        expected_status = 400 if video == "text" else 404
        for path in "/media/file", "/media/piece", "/media/frame":
            response = send_request(server_url, f"{path}?{query}")
            assert response.status == expected_status, (path, video)
            assert PRIVATE_TEXT not in response.text
        response = send_request(server_url, "/media/clip", {"video": video, "window": [0, 1]})
        assert response.status in (400, 404)


def test_resolver_follows_a_link_within_the_directory(server_url):
    response = send_request(server_url, "/media/file?video=same", headers={"Range": "bytes=4-7"})
    assert response.text == "ftyp"


def test_resolver_follows_an_outside_link_only_with_follow_links(server_root, server_url):
    assert "--follow-links" in send_request(server_url, "/media/file?video=linked").text
    with run_test_server(server_root / "videos", follow_links=True) as following_url:
        assert send_request(following_url, "/media/file?video=linked").status == 200
