"""The search page in Chromium: results during indexing, playback, clip export and questions."""

import shlex
import shutil
import threading

import pytest
from playwright.sync_api import expect

import vidsift
from data_prep.video.decoding import VideoReader
from tests.helpers.browsing import wait_for_frame
from tests.helpers.serving import GRAY_LEVELS_PER_SECOND, INITIAL_GRAY_LEVEL, run_test_server
from tests.helpers.tiny_media import save_contrastive_model
from tests.helpers.tiny_runs import train_tiny_run
from vidsift.cli import main
from vidsift.inference.library import Library
from vidsift.serve.labelling import Labels

pytestmark = pytest.mark.usefixtures("private_caches")

# A random encoder's probabilities are arbitrary, so the tests set the threshold above or below all.
PRESENCE_THRESHOLD_NAME = "morp_jax.predictions.PRESENCE_THRESHOLD"


@pytest.fixture
def clip_encoder(tmp_path):
    """The directory of a tiny CLIP model with random weights."""
    directory = tmp_path / "clip"
    directory.mkdir()
    save_contrastive_model(directory, "clip")
    return str(directory)


@pytest.fixture
def indexing_resumed(monkeypatch):
    """An event that is initially cleared. Until it is set, indexing blocks after the video a0."""
    event = threading.Event()
    index_video = Library._index_video

    def index_video_when_resumed(library, video_id, signature):
        assert video_id == "a0" or event.wait(120)
        return index_video(library, video_id, signature)

    monkeypatch.setattr(Library, "_index_video", index_video_when_resumed)
    return event


def test_search_page_shows_playable_results_during_indexing(
    open_page, video_directory, clip_encoder, indexing_resumed, tmp_path, monkeypatch
):
    directory = shutil.copytree(video_directory, tmp_path / "videos")
    (directory / "broken.mp4").write_text("no video")
    monkeypatch.setattr(PRESENCE_THRESHOLD_NAME, 1.1)
    with run_test_server(directory, encoder=clip_encoder) as server_url:
        page = open_page(server_url, "search?query=a+gray+wall")
        title = page.locator(".side h3").first
        expect(page.locator(".status")).to_contain_text("Encoding 2 of 5: a1")
        expect(page.locator(".result b").first).to_have_text("a0")
        expect(title).to_have_text("Nothing matches so far “a gray wall” in the first video")
        monkeypatch.setattr(PRESENCE_THRESHOLD_NAME, 0.0)
        indexing_resumed.set()
        expect(page.locator(".status")).to_contain_text("1 cannot be read, such as broken")
        expect(title).to_have_text("Best moments “a gray wall” in 4 videos")

        expected = vidsift.load(encoder=clip_encoder).library(directory).find("a gray wall", 12)
        expect(page.locator(".result b")).to_have_text([hit.video_id for hit, _ in expected])
        scores = [window.score for _, window in expected]
        match_count = sum(score >= scores[0] / 2 for score in scores)
        expect(page.locator(".matching .result")).to_have_count(match_count)
        expect(page.locator(".weak .tag.good")).to_have_count(0)

        _, (start, end, score) = expected[1]
        second_card = page.locator(".result").nth(1)
        expect(second_card).to_contain_text(f"score {score:.2f}")
        expect(second_card.locator("img")).to_have_js_property("naturalWidth", 48)
        second_card.click()
        track_names = page.locator(".timeline > small")
        expect(track_names).to_have_text(["moment", "similarity", "highlights"])
        page.evaluate("document.querySelector('video').playbackRate = 3")
        expect(page.locator("video")).to_have_js_property("paused", False)
        expect(page.locator("video")).to_have_js_property("paused", True)
        wait_for_frame(page, end - 0.25, end)

        with page.expect_download() as download:
            page.get_by_role("button", name="Save the clip").click()
        clip_reader = VideoReader(download.value.path())
        assert clip_reader.duration_seconds == pytest.approx(end - start, abs=0.1)
        gray_level = next(clip_reader.read_frames([0])).mean()
        first_frame_time = (gray_level - INITIAL_GRAY_LEVEL) / GRAY_LEVELS_PER_SECOND
        assert first_frame_time == pytest.approx(start, abs=1)

        monkeypatch.setattr(PRESENCE_THRESHOLD_NAME, 1.1)
        page.get_by_label("Query").press("Enter")
        expect(page.locator(".side")).to_contain_text("Nothing matches")


def test_question_panel_works_when_search_is_unavailable(open_page, video_directory, tmp_path):
    labels = Labels(tmp_path)
    for video in "a0", "a1", "a2":
        for question, answer in ("how dark", "very"), ("how bright", "a little"):
            labels.add_question(video, question, answer, evidence=(1, 5))
    prepare_command = shlex.split(labels.question_file.format_prepare_command(video_directory))
    assert main([*prepare_command[1:], "--encoder=pixels"]) == 0
    run = tmp_path / "qa"
    train_tiny_run("qa", tmp_path / "new_questions", run, epochs=1, model__members=1)
    model = vidsift.load(run)
    expected_answers = model.ask(model.encode(video_directory / "b0.mp4"), "how dark")
    evidence_start, evidence_end = expected_answers[0].evidence[:2]

    with run_test_server(video_directory, [run], encoder="pixels") as server_url:
        page = open_page(server_url, "search")
        expect(page.locator(".status")).to_contain_text("cannot compare a text with a frame")
        page.get_by_role("button", name="b0").click()
        page.get_by_label("Question").fill("how dark")
        page.keyboard.press("Enter")
        expected_texts = [answer.answer for answer in expected_answers]
        expect(page.locator(".answer b")).to_have_text(expected_texts)
        expect(page.locator(".timeline > small").last).to_have_text("evidence")
        wait_for_frame(page, evidence_start, evidence_end)
        expected_title = f"0:{evidence_start:04.1f} – 0:{evidence_end:04.1f}"
        expect(page.locator(".track.truth i")).to_have_attribute("title", expected_title)
        page.get_by_label("Question").fill("zebra")
        page.keyboard.press("Enter")
        expect(page.locator(".answers")).to_contain_text("knows none of the words")
