"""The output directory of a harvest.

It holds `videos/`, `descriptions.csv` and `.harvest/`. The last has a JSON record for each video
and link that was processed. A later run resumes from the records, and rebuilds the table from them.
"""

import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from core_jax.io import files, tables
from data_prep.jobs import output_guard
from data_prep.jobs.state import read_saved_record, serialize_record

# Each column is also a stored key of `DownloadRecord`.
DESCRIPTION_TABLE_COLUMNS = ("video", "description", "title", "keyword", "url", "duration")
FREE_SPACE_PROBE_BYTES = 1 << 18


@dataclass(frozen=True)
class DownloadRecord:
    """The result of processing one video. Each alias is the field's key in the stored file.

    Attributes:
        url: The video's page, without credentials or a fragment.
        duration_seconds: The duration of the file, or the site's value if it was not downloaded.
        video_id: The stem of the file in `videos/`, or "" if the video was too long or a duplicate.
        description: The site's description.
        title: The site's title.
        keyword: The search keyword that found the video, if any.
        checksum: The SHA-256 digest of the file, or "" if the video was too long.
    """

    url: Annotated[str, Field(alias="url")]
    duration_seconds: Annotated[float, Field(alias="duration")]
    video_id: Annotated[str, Field(alias="video")] = ""
    description: Annotated[str, Field(alias="description")] = ""
    title: Annotated[str, Field(alias="title")] = ""
    keyword: Annotated[str, Field(alias="keyword")] = ""
    checksum: Annotated[str, Field(alias="checksum")] = ""


class HarvestDirectory:
    """Reads and writes the files of a harvest. A record's key identifies a video or a link.

    Args:
        output_directory: The harvest's directory, which is created if necessary.

    Raises:
        UserError: If `descriptions.csv` exists and was edited, or was not written by a harvest.
    """

    def __init__(self, output_directory: Path) -> None:
        self.video_directory = output_directory / "videos"
        self.descriptions_path = output_directory / "descriptions.csv"
        self.state_directory = output_directory / ".harvest"
        output_guard.require_replaceable_output(self.descriptions_path, self.state_directory)
        self.video_directory.mkdir(parents=True, exist_ok=True)
        self.state_directory.mkdir(exist_ok=True)

    def get_staging_directory(self, key: str) -> Path:
        """Returns the directory for the unfinished download of `key`."""
        return self.state_directory / hashlib.sha256(key.encode()).hexdigest()[:32]

    def read_record(self, key: str) -> DownloadRecord | None:
        """Returns the record saved under `key`, or None if there is no valid one."""
        return read_saved_record(self._get_record_path(key), DownloadRecord)

    def write_record(self, key: str, record: DownloadRecord) -> None:
        """Saves `record` under `key`."""
        files.write_json(self._get_record_path(key), serialize_record(record))

    def read_records_by_checksum(self) -> dict[str, DownloadRecord]:
        """Returns the record of every video that was added to `videos/`, even if since deleted."""
        paths = self.state_directory.glob("*.json")
        records = (read_saved_record(path, DownloadRecord) for path in paths)
        return {record.checksum: record for record in records if record and record.video_id}

    def check_free_space(self) -> None:
        """Writes a temporary file, so that a full or read-only disk raises its `OSError`."""
        with tempfile.TemporaryFile(dir=self.state_directory) as file:
            # Random bytes, because zeros use no space on a compressing file system.
            file.write(os.urandom(FREE_SPACE_PROBE_BYTES))

    def write_descriptions(self) -> None:
        """Writes `descriptions.csv`, omitting the videos that the user has deleted."""
        existing_video_ids = {path.stem for path in self.video_directory.iterdir()}
        rows = []
        for record in self.read_records_by_checksum().values():
            if record.video_id in existing_video_ids:
                fields = serialize_record(record)
                rows.append([fields[column] for column in DESCRIPTION_TABLE_COLUMNS])
        with output_guard.replace_output(
            self.descriptions_path, self.state_directory
        ) as temporary_path:
            tables.write_table(temporary_path, DESCRIPTION_TABLE_COLUMNS, sorted(rows))

    def _get_record_path(self, key: str) -> Path:
        return self.get_staging_directory(key).with_suffix(".json")
