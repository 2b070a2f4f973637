"""Tests of `vidsift harvest`, with yt-dlp and a mock web site on the loopback interface."""

import errno
import io
import os
import shutil
import threading
from pathlib import Path

import pytest
import yt_dlp

from core_jax.io.records import read_records
from data_prep.harvest import download
from data_prep.harvest.state import DESCRIPTION_TABLE_COLUMNS
from data_prep.harvest.url_lists import HarvestSource, read_keyword_sources
from data_prep.questions.generate import read_descriptions
from data_prep.video.decoding import read_video_duration, read_video_frames
from data_prep.video.discovery import list_videos
from tests.helpers.gray_videos import write_gray_video
from tests.helpers.mock_server import MockServerPool
from vidsift.cli import main

# Relative to each test's own current directory.
OUTPUT_DIRECTORY = Path("out")
VIDEO_DIRECTORY = OUTPUT_DIRECTORY / "videos"
TABLE_PATH = OUTPUT_DIRECTORY / "descriptions.csv"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def servers():
    with MockServerPool() as pool:
        yield pool


@pytest.fixture
def site_content(tmp_path):
    """The body that the site serves at each path."""
    dog_video = write_gray_video(tmp_path / "dog.mp4", [10, 10]).read_bytes()
    cat_video = write_gray_video(tmp_path / "cat.mp4", [200, 200]).read_bytes()
    return {
        "/dog.mp4": dog_video,
        "/cat.mp4": cat_video,
        "/long.mp4": write_gray_video(tmp_path / "long.mp4", [90] * 9).read_bytes(),
        "/copy.mp4": dog_video,
        "/other/dog.mp4": cat_video,
        "/broken.mp4": b"\0" * 999,
        "/dog.html": make_video_page("A dog runs, and barks.", "/dog.mp4"),
        "/cat.html": make_video_page("=A cat naps.", "/cat.mp4"),
    }


@pytest.fixture
def site(servers, site_content):
    def handle_request(request):
        if request.path not in site_content:
            return 404, {}, b""
        content_type = "video/mp4" if request.path.endswith(".mp4") else "text/html"
        return 200, {"Content-Type": content_type}, site_content[request.path]

    return servers.start_server(handle_request)


@pytest.fixture
def extractors(monkeypatch):
    """Mock extractors: `extractors[name](client)` returns the metadata of the URL path `/name`."""
    extractors_by_name = {}
    original_extract_info = yt_dlp.YoutubeDL.extract_info

    def extract_info(client, url, **options):
        extractor = extractors_by_name.get(url.rpartition("/")[2])
        return extractor(client) if extractor else original_extract_info(client, url, **options)

    monkeypatch.setattr(yt_dlp.YoutubeDL, "extract_info", extract_info)
    return extractors_by_name


@pytest.fixture
def clip_links(site, site_content, extractors, tmp_path):
    """Links to two sections of a 9-second video, as YouTube's extractor represents them."""
    video_path = write_gray_video(tmp_path / "ramp.mp4", range(0, 180, 20))
    site_content["/ramp.mp4"] = video_path.read_bytes()
    for name, start, end in [("opening", 0, 2), ("middle", 4, 7)]:
        link = {"_type": "url_transparent", "url": f"{site.url}/ramp.mp4", "id": name}
        link |= {"section_start": start, "section_end": end}
        extractors[name] = lambda _, link=link: link


class FullDiskFile(io.BytesIO):
    def write(self, _):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def make_video_page(description, video_url):
    return f"""<html><head><title>A clip</title>
        <meta property="og:description" content="{description}"></head>
        <body><video src="{video_url}"></video></body></html>""".encode()


def make_video_link(site, name):
    return {"_type": "url", "url": f"{site.url}/{name}.mp4"}


def run_harvest(site, *paths, max_seconds=5, worker_count=4, flags=()):
    """Harvests `paths` of `site`, and returns the exit code."""
    Path("urls.txt").write_text("".join(f"{site.url}/{path}\n" for path in paths))
    arguments = ["--urls=urls.txt", f"--out={OUTPUT_DIRECTORY}", f"--workers={worker_count}"]
    return main(["harvest", *arguments, f"--max-seconds={max_seconds}", *flags])


def read_table_rows():
    columns = dict.fromkeys(DESCRIPTION_TABLE_COLUMNS, ())
    return [record.fields for record in read_records(TABLE_PATH, columns)]


def get_requested_paths(site):
    return {request.path for request in site.requests}


def test_harvest_writes_table_that_questions_can_read(site, site_content):
    assert run_harvest(site, "dog.html", "cat.html") == 0
    video_paths = list_videos(VIDEO_DIRECTORY)
    descriptions = read_descriptions(TABLE_PATH)
    assert {row.text: video_paths[row.video].read_bytes() for row in descriptions} == {
        "A dog runs, and barks.": site_content["/dog.mp4"],
        "=A cat naps.": site_content["/cat.mp4"],
    }
    assert "'=A cat" in TABLE_PATH.read_text()


def test_harvest_rerun_requests_only_new_urls(site):
    run_harvest(site, "dog.html", "long.mp4", "copy.mp4")
    site.requests.clear()
    assert run_harvest(site, "dog.html", "long.mp4", "copy.mp4", "cat.mp4") == 0
    assert get_requested_paths(site) == {"/cat.mp4"}
    assert len(read_table_rows()) == 2


def test_harvest_detects_duplicates_by_content(site, capsys):
    assert run_harvest(site, "dog.mp4", "copy.mp4", "other/dog.mp4") == 0
    assert capsys.readouterr().out == "downloaded: 2\nduplicate: 1\n"
    assert len(list_videos(VIDEO_DIRECTORY)) == 2


def test_harvest_skips_long_video_until_limit_is_raised(site):
    run_harvest(site, "long.mp4")
    assert read_table_rows() == []
    assert not list(OUTPUT_DIRECTORY.rglob("*.mp4"))
    run_harvest(site, "long.mp4", max_seconds=10)
    assert [row["duration"] for row in read_table_rows()] == ["9.0"]


def test_harvest_rerun_retries_logged_failures(site, site_content, caplog):
    assert run_harvest(site, "late.mp4", "broken.mp4", "dog.mp4") == 0
    assert "late.mp4: " in caplog.text
    assert "broken.mp4: the downloaded file is not a readable video" in caplog.text
    site_content["/late.mp4"] = site_content["/cat.mp4"]
    assert run_harvest(site, "late.mp4") == 0
    assert len(read_table_rows()) == 2
    assert run_harvest(site, "broken.mp4") == 1


def test_harvest_aborts_oversized_download(site, monkeypatch, caplog):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 100)
    assert run_harvest(site, "dog.mp4") == 1
    assert "larger than the limit" in caplog.text


def test_harvest_takes_first_results_of_keyword_search(site, site_content):
    items = "".join(
        f"<item><title>{name}</title><description>A {name} plays.</description>"
        f"<link>{site.url}/{name}.mp4</link></item>"
        for name in ("dog", "cat", "long")
    )
    site_content["/?q=cats%20%26%20dogs"] = f"<rss><channel>{items}</channel></rss>".encode()
    Path("keywords.txt").write_text("# Pets\r\ncats & dogs \r\n\r\n")
    sources = read_keyword_sources(Path("keywords.txt"), site.url + "/?q={}", 2)
    assert download.harvest_videos(sources, OUTPUT_DIRECTORY, 60) == {"downloaded": 2}
    assert [(row["description"], row["keyword"]) for row in read_table_rows()] == [
        ("A cat plays.", "cats & dogs"),
        ("A dog plays.", "cats & dogs"),
    ]


def test_harvest_reports_line_of_invalid_url(capsys):
    Path("urls.txt").write_text("\nmaking tea\n")
    assert main(["harvest", "--urls=urls.txt", "--out=out"]) == 1
    assert "urls.txt, line 2" in capsys.readouterr().err


def test_harvest_does_not_restore_deleted_video(site):
    run_harvest(site, "dog.html")
    next(VIDEO_DIRECTORY.iterdir()).unlink()
    run_harvest(site, "dog.html", "cat.html")
    assert [row["description"] for row in read_table_rows()] == ["=A cat naps."]


def test_harvest_preserves_edited_table(site):
    run_harvest(site, "dog.html")
    TABLE_PATH.write_text("my corrections")
    assert run_harvest(site, "dog.html") == 1
    assert TABLE_PATH.read_text() == "my corrections"


def test_harvest_stops_on_full_disk(site, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(
            "yt_dlp.downloader.common.sanitize_open", lambda name, _: (FullDiskFile(), name)
        )
        assert run_harvest(site, "dog.mp4", "cat.mp4", worker_count=1) == 1
    assert get_requested_paths(site) == {"/dog.mp4"}
    assert "No space left on device. Free disk space" in capsys.readouterr().err
    assert run_harvest(site, "dog.mp4", "cat.mp4") == 0
    assert len(read_table_rows()) == 2


def test_harvest_detects_full_disk_after_unrelated_error(site, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: FullDiskFile())
    assert run_harvest(site, "broken.mp4", "cat.mp4", worker_count=1) == 1
    assert get_requested_paths(site) == {"/broken.mp4"}


def test_harvest_continues_after_connection_reset(site, extractors):
    def reset_connection(_):
        raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")

    extractors["reset"] = reset_connection
    assert run_harvest(site, "reset", "dog.mp4") == 0
    assert len(read_table_rows()) == 1


def test_harvest_downloads_video_once_for_concurrent_sources(site, extractors, capsys):
    barrier = threading.Barrier(4, timeout=60)

    def make_extractor(video_name):
        def extract_link(_):
            barrier.wait()
            return make_video_link(site, video_name)

        return extract_link

    extractors.update(zip("abcd", map(make_extractor, ("dog", "dog", "copy", "cat"))))
    assert run_harvest(site, *"abcd") == 0
    output_lines = sorted(capsys.readouterr().out.splitlines())
    assert output_lines == ["downloaded: 2", "duplicate: 1", "fetched before: 1"]
    assert len(read_table_rows()) == len(list(VIDEO_DIRECTORY.iterdir())) == 2


def test_harvest_writes_table_when_interrupted_in_playlist(site, extractors):
    first_video_saved = threading.Event()

    def generate_endless_entries():
        yield make_video_link(site, "dog")
        first_video_saved.set()
        while True:
            yield make_video_link(site, "dog")

    def raise_interrupt(_):
        first_video_saved.wait(60)
        raise KeyboardInterrupt

    extractors["endless"] = lambda _: {"_type": "playlist", "entries": generate_endless_entries()}
    extractors["stop"] = raise_interrupt
    sources = [HarvestSource(f"{site.url}/{name}") for name in ("endless", "stop")]
    with pytest.raises(KeyboardInterrupt):
        download.harvest_videos(sources, OUTPUT_DIRECTORY, 60)
    assert len(read_table_rows()) == 1


def test_harvest_logs_each_yt_dlp_warning_once(site, extractors, caplog):
    def extract_with_warning(client):
        client.report_warning("No supported JavaScript runtime could be found", only_once=True)
        return make_video_link(site, "dog")

    extractors["a"] = extractors["b"] = extract_with_warning
    assert run_harvest(site, "a", "b") == 0
    assert caplog.text.count("No supported JavaScript runtime") == 1


def test_harvest_passes_js_runtimes_to_yt_dlp(site, extractors):
    runtimes = {}

    def record_runtimes(client):
        runtimes.update(client.params["js_runtimes"])
        return make_video_link(site, "dog")

    extractors["a"] = record_runtimes
    assert run_harvest(site, "a", flags=["--js-runtimes=node:bin/node", "--js-runtimes=bun"]) == 0
    assert runtimes == {"deno": {"path": None}, "node": {"path": "bin/node"}, "bun": {"path": None}}


def test_harvest_never_substitutes_whole_video_for_clip(site, clip_links, monkeypatch, caplog):
    monkeypatch.setattr("yt_dlp.downloader.external.FFmpegFD.available", lambda *_: False)
    assert run_harvest(site, "middle", max_seconds=10) == 1
    assert "ffmpeg" in caplog.text
    assert read_table_rows() == []
    assert run_harvest(site, "ramp.mp4", max_seconds=10) == 0
    assert run_harvest(site, "middle", max_seconds=10) == 1


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs: apt-get install ffmpeg")
def test_harvest_downloads_section_of_clip_link(site, clip_links, capsys):
    assert run_harvest(site, "ramp.mp4", "opening", "middle") == 0
    assert capsys.readouterr().out == "downloaded: 2\ntoo long: 1\n"
    middle_path, opening_path = list_videos(VIDEO_DIRECTORY).values()
    assert [read_video_duration(opening_path), read_video_duration(middle_path)] == [2, 3]
    assert next(read_video_frames(middle_path, [0])).mean() == pytest.approx(80, abs=5)


def test_harvest_does_not_leak_url_password(site, servers, extractors, caplog):
    redirecting_site = servers.serve_responses((302, {"Location": f"{site.url}/dog.mp4"}, b""))
    private_url = redirecting_site.url.replace("://", "://me:secret@")

    def reject_url(client):
        client.report_warning(f"Retrying {private_url}/unsupported")
        raise yt_dlp.utils.UnsupportedError(f"{private_url}/unsupported")

    extractors["unsupported"] = reject_url
    sources = [HarvestSource(f"{private_url}/{path}") for path in ("dog.mp4", "unsupported")]
    assert download.harvest_videos(sources, OUTPUT_DIRECTORY, 60) == {"downloaded": 1, "failed": 1}
    assert "Authorization" in redirecting_site.requests[0].headers
    assert not any("Authorization" in request.headers for request in site.requests)
    assert "secret" not in caplog.text + TABLE_PATH.read_text()


@pytest.mark.parametrize("content", ['{"url": "ht', "[]", '{"url": "", "duration": "long"}'])
def test_harvest_rebuilds_corrupt_records(site, caplog, content):
    run_harvest(site, "dog.html")
    expected_rows = read_table_rows()
    [video_path] = VIDEO_DIRECTORY.iterdir()
    video_path.write_text("edited video")
    record_paths = list(OUTPUT_DIRECTORY.glob(".harvest/*.json"))
    for record_path in record_paths:
        record_path.write_text(content)
    assert run_harvest(site, "dog.html") == 0
    assert f"{record_paths[0]} is damaged" in caplog.text
    assert read_table_rows() == expected_rows
    assert video_path.read_text() == "edited video"


def test_harvest_rejects_concurrent_run_in_same_directory(site, extractors, capsys):
    exit_codes = []

    def run_second_harvest(_):
        exit_codes.append(run_harvest(site, "cat.mp4"))
        return make_video_link(site, "dog")

    extractors["a"] = run_second_harvest
    assert run_harvest(site, "a") == 0
    assert exit_codes == [1]
    assert get_requested_paths(site) == {"/dog.mp4"}
    assert "another harvest is writing here. Wait for it" in capsys.readouterr().err
