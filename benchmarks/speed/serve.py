"""Times the app in Chromium, on an audit of 200,000 labels and a library of 2,000 videos.

    python -m benchmarks.speed.serve DIRECTORY [--videos N]

The library is that of `benchmarks.speed.library`. The run is written without training, and 1% of
its labels already have a verdict. Its videos are hard links to one file, which the page plays.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from playwright.sync_api import Page, sync_playwright

from benchmarks.common.sample_video import write_sample_video
from benchmarks.common.timing import measure_seconds
from benchmarks.speed import library
from core_jax.audit import Audit, build_audit_rows, write_audit
from core_jax.dataset import Dataset
from core_jax.io.tables import write_table
from core_jax.schema import (
    DEFAULT_STREAM_NAME,
    FORMAT_VERSION,
    LEARNED_WORDS_ENCODER,
    DatasetMetadata,
    Moment,
    StreamMetadata,
)
from data_prep.dataset import builder
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.runs.manifest import build_manifest

LABELS_PER_VIDEO = 100
VIDEO_SECONDS = 30.0
FEATURE_WIDTH = 4
KEY_PRESS_COUNT = 20
VERDICT_KEYS = "cax"
WAIT_TIMEOUT_MS = 120_000
VIEWING_DELAY_MS = 500  # A reviewer watches the video before pressing a key.


def write_run(directory: Path, video_count: int, verdict_count: int) -> Path:
    """Writes an audited run unless it exists, resets its verdicts, and returns its path.

    Args:
        directory: The parent directory of the run, its dataset and its videos.
        video_count: The number of videos.
        verdict_count: The number of labels that already have a verdict.
    """
    run = RunDirectory(directory / "run")
    label_count = video_count * LABELS_PER_VIDEO
    starts = np.random.default_rng(0).uniform(0, VIDEO_SECONDS - 8, label_count).round(2).tolist()
    labels = []
    for qid, start in enumerate(starts):
        query = f"a person opens door number {qid}"
        labels.append(Moment(qid, f"{qid % video_count:04}", query, ((start, start + 6),)))
    if not run.audit_jsonl_path.exists():
        dataset_path = _write_dataset(directory, labels, video_count)
        config = load_config("moments:recorrect", {"data": str(dataset_path)})
        run.write_manifest(build_manifest(config.to_dict(), Dataset(config.data), FORMAT_VERSION))
        audit = Audit(-np.arange(label_count) / label_count, ["moved"] * label_count)
        columns = [
            {"start": start, "end": start + 6, "new_start": start + 1, "new_end": start + 7}
            for start in starts
        ]
        audit_rows = build_audit_rows(audit, labels, columns, np.ones(label_count, bool), {})
        write_audit(run.audit_csv_path, run.audit_jsonl_path, audit_rows)
    run_path = Path(run.path)
    for verdicts_path in run_path.glob("verdicts*.csv"):
        verdicts_path.unlink()
    verdicts = [(label.qid, label.video, label.text, "correct") for label in labels[:verdict_count]]
    write_table(run.verdicts_path, ("qid", "video", "query", "verdict"), verdicts)
    return run_path


def _write_dataset(directory: Path, labels: list[Moment], video_count: int) -> Path:
    """Writes a dataset of `labels` with zero features and playable videos, and returns its path."""
    video_directory = directory / "dataset_videos"
    video_directory.mkdir(parents=True)
    source_path = write_sample_video(directory / "source.mp4", VIDEO_SECONDS, height=216, width=384)

    def generate_examples() -> Iterator[builder.VideoExample]:
        for video_index in range(video_count):
            label_indices = list(range(video_index, len(labels), video_count))
            video_labels = [labels[index] for index in label_indices]
            video_id = video_labels[0].video
            os.link(source_path, video_directory / f"{video_id}.mp4")
            features = np.zeros((8, FEATURE_WIDTH), np.float16)
            sentences = np.zeros((len(video_labels), 0), np.float16)
            yield builder.VideoExample(
                video_id, VIDEO_SECONDS, [features], video_labels, label_indices, sentences
            )

    streams = (StreamMetadata(DEFAULT_STREAM_NAME, FEATURE_WIDTH),)
    metadata = DatasetMetadata("moments", streams, LEARNED_WORDS_ENCODER, 0)
    field_spec = builder.LabelFieldSpec.from_labels(labels)
    with builder.stage_output_directory(directory / "data") as staging_directory:
        builder.write_dataset(
            staging_directory, metadata, {"train": generate_examples()}, field_spec, video_directory
        )
    return directory / "data"


@contextlib.contextmanager
def run_server(*arguments: object) -> Iterator[str]:
    """Runs `vidsift serve` with `arguments` on a free port, and yields its URL."""
    command = [sys.executable, "-m", "vidsift", "serve", "--port=0", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip() if server.stdout else ""
        finally:
            server.terminate()


def wait_for_element(page: Page, selector: str, text: str = "") -> None:
    """Returns at the first animation frame in which `selector` on `page` contains `text`.

    Raises:
        playwright.sync_api.Error: If that takes longer than `WAIT_TIMEOUT_MS`.
    """
    script = """([selector, text, timeoutMs]) => new Promise((resolve, reject) => {
      const message = `timeout while waiting for "${text}" in ${selector}`;
      setTimeout(() => reject(new Error(message)), timeoutMs);
      const pollElement = () => document.querySelector(selector)?.textContent.includes(text)
        ? resolve() : requestAnimationFrame(pollElement);
      pollElement();
    })"""
    page.evaluate(script, [selector, text, WAIT_TIMEOUT_MS])


def open_page(page: Page, url: str, selector: str) -> None:
    """Navigates `page` to `url`, and waits for an element that matches `selector`."""
    page.goto(url)
    wait_for_element(page, selector)


def time_review(page: Page, run_path: Path, verdict_count: int) -> dict[str, float]:
    """Returns the seconds to start a server, load its first page and advance to the next label.

    Args:
        page: The browser tab.
        run_path: The run to review.
        verdict_count: The number of labels that already have a verdict.
    """

    def submit_verdict(index: int) -> None:
        page.keyboard.press(VERDICT_KEYS[index % len(VERDICT_KEYS)])
        wait_for_element(page, ".progress", f"{verdict_count + index + 1:,} of")

    start_time = time.perf_counter()
    with run_server("--run", run_path) as url:
        startup_seconds = time.perf_counter() - start_time
        first_page_seconds = measure_seconds(open_page, page, url, ".rows .row")
        verdict_seconds = []
        for index in range(KEY_PRESS_COUNT):
            page.wait_for_timeout(VIEWING_DELAY_MS)
            verdict_seconds.append(measure_seconds(submit_verdict, index))
    return {
        "start": startup_seconds,
        "first_review_page": first_page_seconds,
        "next_label": statistics.median(verdict_seconds),
        "slowest_next_label": max(verdict_seconds),
    }


def time_search(
    page: Page, video_directory: Path, cache_directory: Path, video_count: int
) -> dict[str, float]:
    """Returns the seconds for a new server's first page, library loading and searches.

    Args:
        page: The browser tab.
        video_directory: The library's videos.
        cache_directory: The library's feature cache.
        video_count: The number of videos in the library.
    """

    def submit_query(query: str) -> None:
        page.get_by_label("Query").fill(query)
        page.keyboard.press("Enter")
        wait_for_element(page, ".side .about small")

    results = {}
    with run_server(video_directory, "--cache", cache_directory) as url:
        results["first_search_page"] = measure_seconds(open_page, page, url, ".side .result")
        results["library_loaded"] = measure_seconds(
            wait_for_element, page, ".status > span:only-child", f"{video_count:,}"
        )
        results["first_search"] = measure_seconds(submit_query, "a query that loads the encoder")
        search_seconds = []
        for query in library.QUERIES:
            if not page.locator(".results.matching").count():  # Only a match opens automatically.
                page.locator(".side .result").first.click()
            wait_for_element(page, ".timeline", "similarity")  # The previous search has rendered.
            search_seconds.append(measure_seconds(submit_query, query))
    return results | {"warm_search": statistics.median(search_seconds)}


def main() -> None:
    """Prints the times in seconds, as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="keeps the inputs for later runs of one size")
    parser.add_argument(
        "--videos",
        type=int,
        default=library.DEFAULT_VIDEO_COUNT,
        help=f"the number of videos, with {LABELS_PER_VIDEO} labels each",
    )
    args = parser.parse_args()
    directory = args.directory.absolute()
    verdict_count = args.videos * LABELS_PER_VIDEO // 100
    video_directory, cache_directory = library.write_library(directory, args.videos)
    run_path = write_run(directory, args.videos, verdict_count)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        results = time_review(page, run_path, verdict_count)
        results |= time_search(page, video_directory, cache_directory, args.videos)
    print(json.dumps({name: round(seconds, 3) for name, seconds in results.items()}))


if __name__ == "__main__":
    main()
