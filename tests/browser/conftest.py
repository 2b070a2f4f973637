"""Chromium, videos and a blockable disk, for the tests of the app's pages."""

import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers.serving import write_brightness_ramp_video
from vidsift.serve import csv_store

TIMEOUT_MILLISECONDS = 60_000

expect.set_options(timeout=TIMEOUT_MILLISECONDS)


# Playwright runs an event loop in the main thread, which must not outlive a test module.
@pytest.fixture(scope="module")
def browser_context():
    chromium_path = shutil.which("chromium")
    if chromium_path is None:
        pytest.skip("requires Chromium: apt-get install chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path, args=["--disable-gpu"])
        yield browser.new_context(viewport={"width": 920, "height": 620}, reduced_motion="reduce")


@pytest.fixture
def open_page(browser_context):
    """A function that opens a tab. A script error or a request to another origin fails the test."""
    pages = []
    violations = []

    def open_page(server_url, fragment):
        origin = server_url.partition("/?")[0]

        def check_request(request):
            if not request.url.startswith((origin, f"blob:{origin}")):
                violations.append(request.url)

        page = browser_context.new_page()
        pages.append(page)
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        page.on("pageerror", lambda error: violations.append(error))
        page.on("request", check_request)
        page.goto(f"{server_url}#{fragment}")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not violations


@pytest.fixture(scope="session")
def video_directory(tmp_path_factory):
    """Four brightness ramp videos of 20 s. `a1.avi` has to be transcoded."""
    directory = tmp_path_factory.mktemp("videos")
    for name in "a0.mp4", "a1.avi", "a2.mp4", "b0.mp4":
        write_brightness_ramp_video(directory / name)
    return directory


@pytest.fixture
def disk_ready(monkeypatch):
    """An event that is initially set. While it is cleared, every save of a CSV file blocks."""
    event = threading.Event()
    event.set()
    write_file = csv_store._write_file_durably

    def write_when_ready(path, content):
        assert event.wait(120)
        write_file(path, content)

    monkeypatch.setattr(csv_store, "_write_file_durably", write_when_ready)
    return event
