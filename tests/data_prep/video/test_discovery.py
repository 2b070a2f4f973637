"""Tests the listing of a directory's videos, and the matching of video ids to files."""

import pytest

from core_jax.errors import UserError
from core_jax.io.video_ids import strip_video_extension
from data_prep.video.discovery import find_videos, list_videos


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_list_videos_rejects_an_empty_directory(tmp_path):
    with pytest.raises(UserError, match="contains no video"):
        list_videos(tmp_path)


def test_list_videos_uses_the_shortest_unique_id(tmp_path):
    names_by_id = {
        "00607": "00607.MP4",
        "a.b": "a.b.webm",
        "c": "c.mkv",
        "day1/00000": "day1/00000.MTS",
        "day2/00000": "day2/00000.MTS",
        "day2/d.mov": "day2/d.mov",
        "day2/d.mp4": "day2/d.mp4",
        "more/c": "more/c.gif",
        "e": "more/e.gif",
    }
    create_files(tmp_path, *names_by_id.values(), "._00607.mp4", ".trash/e.mp4", "notes.txt")
    expected = {video_id: tmp_path / name for video_id, name in names_by_id.items()}
    assert list_videos(tmp_path) == find_videos(tmp_path, names_by_id) == expected


def test_find_videos_matches_the_last_path_components(tmp_path):
    create_files(tmp_path, "may/day1/00000.MTS", "may/day2/00000.MTS")
    expected_path = tmp_path / "may/day1/00000.MTS"
    video_ids = ["day1/00000.MTS", "may\\day1\\00000", "./day1/00000.mp4", str(expected_path)]
    paths = find_videos(tmp_path, [*video_ids, "day3/00000", ""])
    assert paths == dict.fromkeys(video_ids, expected_path)


def test_find_videos_normalizes_the_spelling_of_ids(tmp_path):
    create_files(tmp_path, "v_x.mp4", "cafe\u0301/y.mp4")
    assert len(find_videos(tmp_path, ["x", "caf\u00e9/y"])) == 2


def test_find_videos_rejects_an_ambiguous_id(tmp_path):
    create_files(tmp_path, "may/day1/00000.MTS", "may/day2/00000.MTS")
    message = r"00000 matches 2 files.*day1/00000.MTS and .*day2/00000.MTS"
    with pytest.raises(UserError, match=message):
        find_videos(tmp_path, ["00000"])


@pytest.mark.parametrize("suffix", ["mxf", "VOB", "MTS", "m2ts", "3gp", "dv", "mod", "h264"])
def test_list_videos_accepts_the_suffixes_that_ids_drop(tmp_path, suffix):
    create_files(tmp_path, f"a.{suffix}")
    assert list(list_videos(tmp_path)) == [strip_video_extension(f"a.{suffix}")] == ["a"]


def test_list_videos_warns_of_unrecognized_files(tmp_path, caplog):
    create_files(tmp_path, "a.mp4", "a.srt", "b.braw", "c.mp4.part")
    assert list(list_videos(tmp_path)) == ["a"]
    assert "skipped 2 file(s)" in caplog.text
    assert "b.braw, c.mp4.part" in caplog.text


def test_list_videos_reads_a_symlinked_directory_once(tmp_path):
    create_files(tmp_path, "videos/day/a.mp4", "disk/b.mp4")
    directory = tmp_path / "videos"
    link_targets = {"all": "", "best": "videos/day", "disk": "disk", "same": "disk"}
    for name, target in link_targets.items():
        (directory / name).symlink_to(tmp_path / target)
    assert list_videos(directory) == {"a": directory / "day/a.mp4", "b": directory / "disk/b.mp4"}
