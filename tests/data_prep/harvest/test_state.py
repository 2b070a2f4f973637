"""Tests that the stored form of a harvest record matches the released version's."""

from data_prep.harvest.state import DownloadRecord, HarvestDirectory

RECORD_KEY = "Generic dog"
RECORD = DownloadRecord(
    url="https://videos.example/dog",
    duration_seconds=2.0,
    video_id="dog-0123456789",
    description="A dog runs.",
    title="Dog",
    keyword="dogs",
    checksum="0123456789abcdef",
)
RELEASED_RECORD_PATH = ".harvest/92ca51c7925f4fc38c0e92e0979529d0.json"
RELEASED_RECORD_FILE = """\
{
  "url": "https://videos.example/dog",
  "duration": 2.0,
  "video": "dog-0123456789",
  "description": "A dog runs.",
  "title": "Dog",
  "keyword": "dogs",
  "checksum": "0123456789abcdef"
}
"""


def test_read_record_opens_released_format(tmp_path):
    directory = HarvestDirectory(tmp_path)
    (tmp_path / RELEASED_RECORD_PATH).write_text(RELEASED_RECORD_FILE)
    assert directory.read_record(RECORD_KEY) == RECORD


def test_write_record_writes_released_format(tmp_path):
    HarvestDirectory(tmp_path).write_record(RECORD_KEY, RECORD)
    assert (tmp_path / RELEASED_RECORD_PATH).read_text() == RELEASED_RECORD_FILE
