"""Renders a run's report in Chromium."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from tests.helpers.mock_sweeps import write_audited_run, write_dataset_with_videos
from vidsift.report import report

CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--window-size=700,700",
    "--hide-scrollbars",
    "--dump-dom",
)
TRAINING_LABEL_COLOR = (234, 88, 12)

pytestmark = pytest.mark.skipif(
    not shutil.which("chromium"), reason="needs a browser: apt-get install chromium"
)


@pytest.fixture(scope="module")
def rendered_report(tmp_path_factory):
    """The report's DOM as text, and its screenshot as an array of shape `[height, width, 3]`."""
    directory = tmp_path_factory.mktemp("report")
    run = write_audited_run(write_dataset_with_videos(directory), directory / "run")
    screenshot_path = directory / "page.png"
    command = ["chromium", *CHROMIUM_FLAGS, f"--user-data-dir={directory}/profile"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += [f"--screenshot={screenshot_path}", f"file://{report(run.path)}"]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return dom, np.array(Image.open(screenshot_path).convert("RGB"), int)


def find_column_range(pixels, color):
    """Returns the first and last columns in which more than 6 pixels have `color`."""
    color_mask = np.abs(pixels - color).max(axis=2) < 8
    columns = np.flatnonzero(color_mask.sum(axis=0) > 6)
    return columns.min(), columns.max()


def test_report_escapes_markup_in_labels(rendered_report):
    dom, _ = rendered_report
    assert '&lt;img src=x onerror="alert(1)"&gt; &amp; {{ 7 * 7 }} café' in dom
    assert "<script" not in dom


def test_report_loads_no_external_resources(rendered_report):
    dom, _ = rendered_report
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="([^"]*)', dom))


def test_report_aligns_windows_with_thumbnails(rendered_report):
    # The first label lasts from 8 to 20 s. The thumbnails above it turn from red to blue at 10 s.
    _, pixels = rendered_report
    strip_left, red_right = find_column_range(pixels, (255, 0, 0))
    _, strip_right = find_column_range(pixels, (0, 0, 255))
    columns = np.array([red_right, *find_column_range(pixels, TRAINING_LABEL_COLOR)])
    seconds = 20 * (columns - strip_left) / (strip_right - strip_left)
    assert seconds == pytest.approx([10, 8, 20], abs=0.3)
