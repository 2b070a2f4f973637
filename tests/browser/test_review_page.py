"""The review page in Chromium: each input is saved exactly once, or reported as unsaved."""

import subprocess

import pytest
from playwright.sync_api import expect

from core_jax.schema import Moment, Pair
from tests.helpers.browsing import (
    click_button,
    drag_pointer,
    draw_window,
    expect_status,
    get_element_point,
    press_keys,
    send_second_click,
    wait_for_frame,
    wait_for_label,
)
from tests.helpers.serving import (
    HTML_INJECTION_TEXT,
    raise_disk_full,
    read_csv_by_qid,
    replace_audit,
    run_test_server,
    write_moment_run,
    write_qa_run,
)
from vidsift.serve.reviewing import Review

pytestmark = pytest.mark.usefixtures("private_caches")


def read_verdict_row(run, qid):
    return read_csv_by_qid(run / "verdicts.csv")[qid]


def read_verdicts(run):
    return {qid: row["verdict"] for qid, row in read_csv_by_qid(run / "verdicts.csv").items()}


def test_review_page_saves_keyboard_and_pointer_input(open_page, video_directory, tmp_path):
    run = write_moment_run(tmp_path, video_directory, HTML_INJECTION_TEXT)
    with run_test_server(runs=[run]) as server_url:  # The dataset records the video directory.
        page = open_page(server_url, "")
        wait_for_label(page, "a0.0")
        assert "token" not in page.url
        expect(page.locator(".rows .row").first).to_contain_text(HTML_INJECTION_TEXT)
        expect(page.locator("main img")).to_have_count(0)
        page.evaluate("document.querySelector('video').playbackRate = 4")
        for window in (3, 4), (0, 1), (3, 4):  # The window plays in a loop.
            wait_for_frame(page, *window)

        press_keys(page, "a", "Saved as corrected")
        row = read_verdict_row(run, "a0.0")
        assert (row["corrected_start"], row["query"]) == ("1.0", HTML_INJECTION_TEXT)
        wait_for_label(page, "a0.1")
        expect(page.get_by_role("button", name="Accept proposal")).to_be_disabled()
        press_keys(page, "x", "Saved as irrelevant")
        assert read_verdicts(run)["a0.1"] == "irrelevant"
        wait_for_label(page, "a1.0")
        page.reload()
        wait_for_label(page, "a1.0")
        press_keys(page, "u", "Undone")
        wait_for_label(page, "a0.1")
        assert list(read_verdicts(run)) == ["a0.0"]
        press_keys(page, "c", "Saved as correct:")

        wait_for_label(page, "a1.0")
        end_handle_point = get_element_point(page, ".handle.end", 0)
        drag_pointer(page, end_handle_point, get_element_point(page, ".editable", 0.5))
        wait_for_frame(page, 9, 10)
        press_keys(page, "w w Shift+W q c", "Saved as corrected")
        row = read_verdict_row(run, "a1.0")
        assert row["corrected_start"] == "1.1"
        assert float(row["corrected_end"]) == pytest.approx(10, abs=0.1)

        wait_for_label(page, "a1.1")
        draw_window(page, 0.7, 0.6)  # The drag starts on the window, so it moves the window.
        page.keyboard.press("t")
        page.keyboard.type("a cat exits")  # These letters must not act as shortcuts.
        press_keys(page, "Enter", "Saved as corrected: a cat exits")
        row = read_verdict_row(run, "a1.1")
        window = [float(row["corrected_start"]), float(row["corrected_end"])]
        assert window == pytest.approx([6, 18], abs=0.1)

        wait_for_label(page, "a2.0")
        press_keys(page, "x", "Saved as irrelevant")
        expect(page.locator(".progress")).to_contain_text("5 of 10 reviewed")
        review_flag = f"--config.labels.review={run / 'verdicts.csv'}"
        expect(page.locator(".command")).to_contain_text(review_flag)
        page.get_by_role("button", name="Done").click()
        expect(page.locator(".rows .row")).to_have_count(5)


def test_review_page_reports_a_conflict_between_tabs(open_page, tmp_path):
    run = write_qa_run(tmp_path)
    with run_test_server(runs=[run]) as server_url:
        first_page = open_page(server_url, "review")
        second_page = open_page(server_url, "review")
        for page in first_page, second_page:
            expect(page.locator(".overlay")).to_contain_text("vidsift serve VIDEOS --run RUN")
        first_page.get_by_label("Answer").fill("no")
        press_keys(first_page, "Enter", "Saved as corrected")
        press_keys(second_page, "x", "was marked corrected elsewhere")
        expect(second_page.get_by_label("Answer")).to_have_value("no")
        assert read_verdict_row(run, "a0.0")["corrected_answer"] == "no"

        expect(first_page.get_by_role("button", name="Accept proposal")).to_be_disabled()
        expect(first_page.locator(".stage .tags")).to_contain_text("qid a0.1")
        press_keys(first_page, "c", "Saved as correct:")
        expect(first_page.locator(".stage .tags")).to_contain_text("proposed answer: no")
        press_keys(first_page, "a", "Saved as corrected")
        assert read_verdict_row(run, "a0.2")["corrected_answer"] == "no"


def test_review_page_reports_a_stopped_server(open_page, tmp_path):
    moment_run = write_moment_run(tmp_path)
    with run_test_server(runs=[write_qa_run(tmp_path), moment_run]) as server_url:
        page = open_page(server_url, "review")
        page.get_by_label("Run").select_option("moments")
        wait_for_label(page, "a0.0")  # Without a video file, the dataset provides the duration.
        press_keys(page, "r c", "Saved as corrected")
        assert read_verdict_row(moment_run, "a0.0")["corrected_end"] == "4.1"
        wait_for_label(page, "a0.1")
    press_keys(
        page, "x", "Not confirmed: a door opens (0:08.0 – 0:20.0)The server does not respond"
    )
    wait_for_label(page, "a0.1")


def test_review_page_applies_each_input_to_the_displayed_label(open_page, disk_ready, tmp_path):
    run = write_moment_run(tmp_path)
    with run_test_server(runs=[run]) as server_url:
        page = open_page(server_url, "review")
        wait_for_label(page, "a0.0")
        click_button(page, "Irrelevant")
        wait_for_label(page, "a0.1")
        send_second_click(page)  # It arrives after the page has advanced.
        expect_status(page, "Ignored: the second click")

        disk_ready.clear()
        press_keys(page, "c", "Saving: a door opens (0:08.0 – 0:20.0)")
        press_keys(page, "x r", "Ignored: a key or click while the last action was being saved")
        assert "Saved" not in page.locator(".message").text_content()
        disk_ready.set()
        wait_for_label(page, "a1.0")
        assert read_verdicts(run) == {"a0.0": "irrelevant", "a0.1": "correct"}

        disk_ready.clear()
        press_keys(page, "x u", "Saving: undo")
        disk_ready.set()
        expect_status(page, "Undone")
        wait_for_label(page, "a1.0")
        assert read_verdicts(run) == {"a0.0": "irrelevant", "a0.1": "correct"}

        disk_ready.clear()
        press_keys(page, "x j j", "Saving")
        disk_ready.set()
        expect_status(page, "Saved as irrelevant")
        wait_for_label(page, "a2.0")
        assert list(read_verdicts(run)) == ["a0.0", "a0.1", "a1.0"]


def test_review_page_saves_or_reports_each_edit(open_page, tmp_path):
    run = write_moment_run(tmp_path)
    with run_test_server(runs=[run]) as server_url:
        page = open_page(server_url, "review")
        start_input = page.get_by_label("Start (s)")
        end_input = page.get_by_label("End (s)")
        wait_for_label(page, "a0.0")
        end_input.fill("0:06,5")
        click_button(page, "Save changes")
        wait_for_label(page, "a0.1")
        for start, end, expected_error in [
            ("9", "3", "End (3 s) must be after Start (9 s)"),
            ("1:02", "1:05", "Start (62 s) must be before the end of the video (20.0 s)"),
            ("9", "25", "End (25 s) must not be after the end of the video"),
            ("", "12", "Start must be a time"),
        ]:
            start_input.fill(start)
            end_input.fill(end)
            press_keys(page, "Enter", f"Not saved: {expected_error}")
        start_input.fill("9")
        press_keys(page, "Enter", "Saved as corrected: a door opens (0:09.0 – 0:12.0)")

        wait_for_label(page, "a1.0")
        press_keys(page, "r j", "Unsaved changes: label 3")
        wait_for_label(page, "a1.1")
        expect(page.locator(".message > div")).to_have_class(["unsaved"])
        page.keyboard.press("k")
        wait_for_label(page, "a1.0")
        press_keys(page, "c", "Saved as corrected: a door opens (0:00.0 – 0:04.1)")
        wait_for_label(page, "a1.1")
        press_keys(page, "w", "Unsaved changes: label 4")
        click_button(page, "Discard")
        expect(start_input).to_have_value("8")
    windows = [item.window for item in Review(run).items(0, 4)]
    assert windows == [(0, 6.5), (9, 12), (0, 4.1), (8, 20)]


def test_review_page_reports_a_failed_save_after_navigation(
    open_page, disk_ready, tmp_path, monkeypatch
):
    with run_test_server(runs=[write_moment_run(tmp_path)]) as server_url:
        page = open_page(server_url, "review")
        wait_for_label(page, "a0.0")
        monkeypatch.setattr("os.fsync", raise_disk_full)
        disk_ready.clear()
        press_keys(page, "r c", "Saving")
        page.get_by_role("link", name="Search").click()
        expect(page.locator("main")).to_contain_text("No directory to search")
        disk_ready.set()
        expect(page.locator(".message .failed")).to_contain_text("No space left")
        click_button(page, "Open")
        expect(page.get_by_label("End (s)")).to_have_value("4.1")


def test_review_page_lists_every_reviewed_label(open_page, tmp_path):
    run = write_moment_run(tmp_path)
    replace_audit(run, [Moment(index, "a0", f"event {index}", ((1, 2),)) for index in range(70)])
    rows = "".join(f"{index},correct\n" for index in range(65))
    (run / "verdicts.csv").write_text(f"qid,verdict\n{rows}")
    with run_test_server(runs=[run]) as server_url:
        page = open_page(server_url, "review")
        page.get_by_role("button", name="Done").click()
        for remaining_count in range(53, 0, -12):
            page.get_by_role("button", name=f"{remaining_count} more", exact=True).click()
        expect(page.locator(".rows .row")).to_have_count(65)
        page.locator(".rows .row").last.click()
        wait_for_label(page, "0")
        press_keys(page, "x", "Saved as irrelevant: event 0")
        expect(page.locator(".rows .row").first).to_contain_text("event 0irrelevant")
        expect(page.locator(".rows .row")).to_have_count(65)


def test_retrain_card_selection_is_a_valid_shell_command(open_page, tmp_path):
    run = write_moment_run(tmp_path / "it's here")
    Review(run).reject("a0.0")
    with run_test_server(runs=[run]) as server_url:
        page = open_page(server_url, "review")
        page.locator(".command code").select_text()
        selection = page.evaluate("getSelection().toString()")
    output = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {selection}"], text=True)
    arguments = output.splitlines()
    assert arguments[:2] == ["vidsift", "train"]
    assert arguments[-1] == f"--workdir={run}-reviewed"


def test_review_page_plays_the_clip_of_a_question(open_page, video_directory, tmp_path):
    run = write_qa_run(tmp_path)
    columns = {"answer": "yes", "clip_start": 12.0, "clip_end": 14.0}
    replace_audit(run, [Pair(0, "a0", "Is it day?", "yes")], lambda _: columns)
    with run_test_server(video_directory, [run]) as server_url:
        page = open_page(server_url, "review")
        expect(page.locator(".stage .tags")).to_contain_text("clip 0:12.0 – 0:14.0")
        wait_for_frame(page, 12, 14)
        expect(page.locator(".timeline > small")).to_have_text(["clip"])
