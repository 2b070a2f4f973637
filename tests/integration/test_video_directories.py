"""Runs `prepare`, `find` and the report's thumbnails on directories from a camera.

Such directories repeat file names, and may contain truncated files.
"""

import json
import os
from pathlib import Path

import av
import numpy as np
import pytest

from core_jax.dataset import Dataset
from tests.helpers.tiny_media import save_contrastive_model, write_video
from vidsift.cli import main
from vidsift.report.charts import ReportExample
from vidsift.report.thumbnails import add_thumbnail_strips

DURATION_BY_VIDEO_ID = {"day1/00000.MTS": 2, "day2/00000.MTS": 3}


def write_noise_video(path, duration, **options):
    """Writes `duration` seconds of one random frame at 10 fps."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frame = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    return write_video(path, np.arange(10 * duration) / 10, 10, lambda _: frame, **options)


@pytest.fixture(autouse=True)
def video_directory(tmp_path, monkeypatch):
    """The directory `videos` in the working directory, with two files of the same name."""
    monkeypatch.chdir(tmp_path)
    for video_id, duration in DURATION_BY_VIDEO_ID.items():
        write_noise_video(tmp_path / "videos" / video_id, duration)
    return tmp_path / "videos"


def prepare_moments(*rows):
    """Returns the dataset whose test split has the CSV `rows`."""
    Path("labels.csv").write_text("\n".join(["video,start,end,query", *rows]))
    flags = "--split=test=labels.csv --videos=videos --encoder=pixels --cache=cache --out=data"
    assert main(["prepare", "moments", *flags.split()]) == 0
    return Dataset("data")


def list_videos_with_thumbnails(dataset):
    examples = [
        ReportExample(video_id, "", float(duration), [])
        for video_id, duration in DURATION_BY_VIDEO_ID.items()
    ]
    add_thumbnail_strips(examples, dataset, None)
    return [example.video_id for example in examples if example.thumbnail_uri]


def test_prepare_distinguishes_videos_with_the_same_file_name():
    dataset = prepare_moments("day1/00000.MTS,0,1,a dog", "day2/00000.MTS,0,1,a cat")
    assert list(dataset.split("test").duration_seconds) == [2, 3]
    assert list_videos_with_thumbnails(dataset) == list(DURATION_BY_VIDEO_ID)


def test_thumbnails_skip_a_video_whose_duration_changed(video_directory, caplog):
    dataset = prepare_moments("day1/00000.MTS,0,1,a dog", "day2/00000.MTS,0,1,a cat")
    write_noise_video(video_directory / "day2/00000.MTS", 3, audio_interval=(0, 5))
    assert list_videos_with_thumbnails(dataset) == ["day1/00000.MTS"]
    assert "3.0 s in the dataset" in caplog.text


def test_prepare_rejects_a_label_past_the_end_of_a_truncated_file(video_directory, caplog):
    path = video_directory / "cut.avi"
    write_noise_video(path, 12, codec="mjpeg", pixel_format="yuvj420p")
    with av.open(str(path)) as container:
        packet_offset = list(container.demux())[107].pos
    os.truncate(path, packet_offset + 50)
    dataset = prepare_moments("cut,6,8,a dog", "cut,11,12,a cat")
    assert "cut.avi is cut short at 10.7 s" in caplog.text
    assert [label.text for label in dataset.split("test").labels] == ["a dog"]


def test_find_gives_distinct_ids_to_videos_with_the_same_file_name(tmp_path, capsys):
    save_contrastive_model(tmp_path / "clip", "clip")
    assert main(["find", "videos", "a dog", "--encoder=clip", "--cache=cache", "--json"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {json.loads(line)["vid"] for line in lines} == {"day1/00000", "day2/00000"}
