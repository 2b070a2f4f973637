"""The label page in Chromium, from the form to the files that `vidsift prepare` reads."""

import os
import shlex
import subprocess

import pytest
from playwright.sync_api import expect

from core_jax.dataset import Dataset
from data_prep.label_readers import MOMENT_READER
from data_prep.video.discovery import find_videos
from tests.helpers.browsing import (
    click_button,
    draw_window,
    expect_status,
    press_keys,
    send_second_click,
    wait_for_frame,
)
from tests.helpers.serving import (
    HTML_INJECTION_TEXT,
    read_csv_by_qid,
    run_test_server,
    write_brightness_ramp_video,
)
from tests.helpers.tiny_media import run_ffmpeg
from vidsift.cli import main
from vidsift.serve.labelling import Labels

pytestmark = pytest.mark.usefixtures("private_caches")


def read_queries(label_directory):
    return [row["query"] for row in read_csv_by_qid(label_directory / "new_moments.csv").values()]


def test_label_page_command_prepares_the_saved_labels(open_page, video_directory, tmp_path):
    with run_test_server(video_directory, label_directory=tmp_path) as server_url:
        page = open_page(server_url, "label")
        page.get_by_label("Filter by name").fill("A1")
        expect(page.locator(".result")).to_have_count(1)
        page.locator(".result").click()
        wait_for_frame(page, 0, 5)
        draw_window(page, 0.75, 0.5)
        for query in "a mistake", HTML_INJECTION_TEXT:
            page.get_by_label("Query").fill(query)
            press_keys(page, "Enter", f"Saved: {query}")
        expect(page.locator(".file .row")).to_have_count(2)
        page.get_by_role("button", name="Remove", exact=True).last.click()
        expect(page.locator(".file .row")).to_have_count(1)
        command = shlex.split(page.locator(".command code").text_content())

        page.get_by_role("button", name="Question").click()
        for caption, text in ("Question", "How bright?"), ("Answer", "dim"), ("Start (s)", "16"):
            page.get_by_label(caption, exact=True).fill(text)
        page.get_by_label("End (s)").fill("0:20")
        page.get_by_label("Wrong answers").fill("white | black")
        press_keys(page, "Enter", "Saved: How bright?")
    [row] = read_csv_by_qid(tmp_path / "new_choices.csv").values()
    assert row["options"] == '["black", "dim", "white"]'
    assert (row["start"], row["end"]) == ("16.0", "20.0")
    assert main([*command[1:], "--encoder=pixels"]) == 0
    [label] = Dataset(tmp_path / "new_moments").split("train").labels
    assert (label.video, label.text) == ("a1.avi", HTML_INJECTION_TEXT)
    assert label.windows[0] == pytest.approx((10, 15), abs=0.1)


def test_label_page_applies_each_action_once(open_page, video_directory, disk_ready, tmp_path):
    (tmp_path / "new_questions.csv").write_text("my notes\n")
    with run_test_server(video_directory, label_directory=tmp_path) as server_url:
        page = open_page(server_url, "label?video=a0")
        query_input = page.get_by_label("Query")
        query_input.fill("first")
        disk_ready.clear()
        press_keys(page, "Enter", "Saving: first")
        page.keyboard.type("second")
        press_keys(page, "Enter", "Saving: second")
        page.keyboard.type("first")
        disk_ready.set()
        expect(page.locator(".message .saved")).to_contain_text(["Saved: first", "Saved: second"])
        expect(query_input).to_have_value("first")
        expect(page.locator(".file .warning")).to_contain_text("new_questions.csv: no header")
        press_keys(page, "Enter", "has this label already")
        expect(query_input).to_have_value("first")
        query_input.fill("third")
        click_button(page, "Add the label", click_count=2)
        expect(page.locator(".file .row")).to_have_count(3)
        assert read_queries(tmp_path) == ["first", "second", "third"]

        page.get_by_role("button", name="Remove").nth(1).click()
        expect(page.locator(".file .row")).to_have_count(2)
        send_second_click(page)  # The next row is now under the pointer.
        expect_status(page, "Ignored: the second click")
        assert read_queries(tmp_path) == ["first", "third"]
        press_keys(page, "u", "Restored: second")
        assert read_queries(tmp_path) == ["first", "second", "third"]


def test_label_page_keeps_labels_with_their_video_when_files_are_added(open_page, tmp_path):
    directory = tmp_path / "videos"
    original_path = write_brightness_ramp_video(directory / "day1/clip.mp4", 2)
    label_path = Labels(tmp_path).moment_file.path
    # The existing rows have the short ID, which becomes ambiguous below.
    rows = "".join(f"q{index},clip,event {index},0,1,2\n" for index in range(61))
    label_path.write_text(f"qid,video,query,start,end,duration\n{rows}")
    with run_test_server(directory, label_directory=tmp_path) as server_url:
        page = open_page(server_url, "label?video=clip")
        expect(page.locator(".stage h3")).to_have_text("day1/clip.mp4")
        page.get_by_label("Query").fill("new event")
        press_keys(page, "Enter", "Saved: new event")
        for name in "clip.mp4", "day2/clip.mp4", "day1/clip.avi":
            write_brightness_ramp_video(directory / name, 1)
        page.reload()
        expect(page.locator(".result")).to_have_count(4)
        for remaining_count in range(50, 0, -12):
            page.get_by_role("button", name=f"{remaining_count} more", exact=True).click()
        expect(page.locator(".file .row")).to_have_count(62)
    video_ids = {label.video for label in MOMENT_READER.read_annotations(label_path).labels}
    assert list(find_videos(directory, video_ids).values()) == [original_path]
    assert video_ids == {"day1/clip.mp4"}


def test_label_page_handles_a_trimmed_mp4_with_a_non_utf8_name(open_page, tmp_path):
    directory = tmp_path / os.fsdecode(b"vid\xe9os")
    directory.mkdir()
    source_path = write_brightness_ramp_video(tmp_path / "source.mp4", 30)
    trimmed_path = directory / os.fsdecode(b"caf\xe9.mp4")
    run_ffmpeg("-ss", 13.3, "-i", source_path, "-t", 8, "-c", "copy", trimmed_path)
    with run_test_server(directory, label_directory=tmp_path) as server_url:
        page = open_page(server_url, "label")
        page.get_by_role("button", name="caf%E9").click()
        wait_for_frame(page, 13.3, 21.3)
        page.get_by_label("Query").fill("a wall")
        press_keys(page, "Enter", "Saved: a wall")
        command = page.locator(".command code").text_content()
    arguments = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {command}"]).splitlines()
    assert b"--videos=" + os.fsencode(directory) in arguments
    assert [row["video"] for row in Labels(tmp_path).moment_file.read_rows()] == ["caf%E9.mp4"]
