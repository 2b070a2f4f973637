"""The errors page in Chromium: its order, filters and selection, and its parser of typed times."""

import pytest
from playwright.sync_api import expect

from core_jax.io.timestamps import parse_seconds
from tests.helpers.browsing import wait_for_frame
from tests.helpers.serving import (
    HTML_INJECTION_TEXT,
    run_test_server,
    write_moment_run,
    write_qa_run,
)

pytestmark = pytest.mark.usefixtures("private_caches")


def test_errors_page_filters_predictions_sorted_by_score(open_page, video_directory, tmp_path):
    runs = [write_moment_run(tmp_path, text=HTML_INJECTION_TEXT), write_qa_run(tmp_path)]
    with run_test_server(video_directory, runs) as server_url:
        page = open_page(server_url, "errors")
        summary = page.locator(".side h3").first
        grades = page.locator(".prediction .tag:first-child")
        expect(grades).to_have_text(["IoU 0.00"] * 5 + ["IoU 1.00"] * 5)
        expect(page.locator(".stage h3").first).to_have_text(HTML_INJECTION_TEXT)
        wait_for_frame(page, 8, 20)
        page.get_by_label("To (seconds)").fill("5")
        expect(summary).to_have_text("5 predictions on test mIoU 100.0, worst first")
        page.get_by_label("Text").fill("IMG b3")
        expect(grades).to_have_count(1)
        page.get_by_label("Text").fill("a yak")
        expect(page.locator("main")).to_contain_text("No prediction matches")

        page.get_by_label("Run").select_option("qa")
        expect(summary).to_contain_text("20 predictions on test accuracy 75.0")
        page.get_by_role("button", name="8 more").click()
        expect(grades).to_have_text(["wrong"] * 5 + ["right"] * 15)
        page.get_by_label("Type").select_option("object")
        expect(page.locator(".prediction .words")).to_have_text(["A Dog", "yes"] * 5)


def test_errors_page_is_usable_after_an_invalid_filter(open_page, tmp_path):
    with run_test_server(runs=[write_qa_run(tmp_path)]) as server_url:
        page = open_page(server_url, "errors?shortest=-1&type=unknown")
        cards = page.locator(".prediction")
        expect(page.locator(".side .warning")).to_contain_text("From must be a number of words")
        page.get_by_label("From (words)").press("Escape")
        expect(cards).to_have_count(12)
        expect(cards.first).to_have_attribute("aria-current", "true")
        for _ in range(14):  # The selection moves past the first page of 12.
            page.keyboard.press("j")
        expect(cards.nth(14)).to_have_attribute("aria-current", "true")
        expect(cards.nth(14)).to_be_in_viewport()

        page.get_by_label("Text").fill("b3")
        expect(cards).to_have_count(4)
        page.keyboard.press("Escape")
        expect(cards).to_have_count(12)
        expect(page.get_by_label("Text")).to_have_value("")
        assert "b3" not in page.url


def test_parse_seconds_agrees_with_the_python_parser(open_page, tmp_path):
    decimal_texts = ["62", " 62.5 ", "62,5", ".5", "7 s", "６２"]
    clock_texts = ["1:02", "1:2", "75:02.5", "1:01:02,25"]
    valid_texts = decimal_texts + clock_texts
    invalid_texts = ["", "-1", "1:60", "1:", ":5", "1:75:00", "1,234", "1.2.3", "1 2", "NaN"]
    script = """async (texts) => {
      const { parseSeconds } = await import("/static/text.js");
      return texts.map((text) => { try { return parseSeconds(text); } catch { return null; } });
    }"""
    expected_seconds = [parse_seconds(text) for text in valid_texts]
    with run_test_server(tmp_path) as server_url:
        page = open_page(server_url, "errors")
        assert page.evaluate(script, valid_texts) == pytest.approx(expected_seconds)
        assert page.evaluate(script, invalid_texts) == [None] * len(invalid_texts)
