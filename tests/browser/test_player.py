"""The player in Chromium: a transcoded video has the same timestamps as its source."""

import pytest

from tests.helpers.browsing import DISPLAYED_TIME_SCRIPT, get_element_point, wait_for_frame
from tests.helpers.serving import run_test_server, write_brightness_ramp_video

pytestmark = pytest.mark.usefixtures("private_caches")


def assert_plays_transcoded_window(page, video_id):
    """Opens 40-41 s of `video_id` on the label page, and checks that it plays from a segment."""
    base_url = page.url.partition("#")[0]
    page.goto(f"{base_url}#label?video={video_id}&start=40&end=41")
    wait_for_frame(page, 40, 41)
    assert "/media/piece" in page.locator("video").get_attribute("src")


def test_player_seeks_across_the_segments_of_an_avi(open_page, tmp_path):
    write_brightness_ramp_video(tmp_path / "long.avi", 50)
    with run_test_server(tmp_path) as server_url:
        page = open_page(server_url, "errors")
        assert_plays_transcoded_window(page, "long")
        page.mouse.click(*get_element_point(page, ".track.given", 0.2))
        wait_for_frame(page, 10, 11)
        page.mouse.click(*get_element_point(page, ".track.given", 0.59))
        wait_for_frame(page, 31.5, 33)  # The first segment ends at 30 s.
        page.keyboard.press("Space")
        frame_time = page.evaluate(DISPLAYED_TIME_SCRIPT)
        displayed_seconds = float(page.locator(".time-display").text_content()[2:6])
        assert displayed_seconds == pytest.approx(frame_time, abs=1)


def test_player_transcodes_a_video_stream_that_starts_after_the_audio(open_page, tmp_path):
    write_brightness_ramp_video(tmp_path / "late.mp4", 45, start=5, audio_interval=(0, 50))
    with run_test_server(tmp_path) as server_url:
        assert_plays_transcoded_window(open_page(server_url, "errors"), "late")


def test_player_transcodes_a_file_that_the_browser_fails_to_play(open_page, tmp_path):
    write_brightness_ramp_video(tmp_path / "unplayable.mp4", 50)
    with run_test_server(tmp_path) as server_url:
        page = open_page(server_url, "errors")
        page.route("**/media/file*", lambda route: route.fulfill(body="no video"))
        assert_plays_transcoded_window(page, "unplayable")
