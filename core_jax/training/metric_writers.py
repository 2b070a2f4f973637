"""Writes a stage's curves to `log.jsonl`, `steps.jsonl`, TensorBoard and the run's trackers."""

import contextlib
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etils import epath

from core_jax.io import files
from core_jax.training import stage_files
from core_jax.training.trackers import Tracker

MetricRow = dict[str, Any]

TENSORBOARD_STEP_PREFIX = "steps/"  # Separates the tags of step rows from those of epoch rows.


class StageMetricWriter:
    """Writes the rows of one stage. Only the primary host may create one, and it must be closed.

    A bucket cannot append to a file. In that case `steps.jsonl` and the TensorBoard files grow in a
    temporary directory, and `flush_files` uploads them.

    Args:
        workdir: The run directory.
        stage_name: The name of the stage.
        start_step: The step at which the stage starts or resumes. Rows that an earlier attempt
            wrote after it are superseded, so a resumed run shows no step twice.
        tracker: Also receives each row.

    Attributes:
        events_directory: The local directory of the stage's TensorBoard files.
    """

    def __init__(
        self, workdir: epath.Path, stage_name: str, start_step: int, tracker: Tracker
    ) -> None:
        # Unlike tensorboardX, this writer raises its thread's errors and does not import PyTorch.
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._workdir = workdir
        self._stage_name = stage_name
        self._tracker = tracker
        self._uploaded_sizes: dict[Path, int] = {}
        self._temporary_directory = None
        self._local_directory = workdir
        if files.is_bucket_path(workdir):
            self._temporary_directory = tempfile.TemporaryDirectory()
            self._local_directory = epath.Path(self._temporary_directory.name)

        epoch_rows = stage_files.read_epoch_log(workdir / stage_files.EPOCH_LOG_FILENAME)
        self._other_epoch_rows = [row for row in epoch_rows if row["stage"] != stage_name]
        self._step_log_path = self._local_directory / stage_files.STEP_LOG_FILENAME
        self._restore_step_log(start_step)

        self.events_directory = self._local_directory / stage_files.TENSORBOARD_DIRNAME / stage_name
        with files.add_path_to_os_errors(self.events_directory):
            self._event_writer = EventFileWriter(
                str(self.events_directory), filename_suffix=stage_files.EVENT_FILE_SUFFIX
            )
        self._add_event(step=start_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write_steps(self, rows: Sequence[MetricRow]) -> None:
        """Appends `rows`, each of which has a `step` and an `epoch`, to the step log."""
        stage_rows = [{"stage": self._stage_name, **row} for row in rows]
        with (
            files.add_path_to_os_errors(self._step_log_path),
            open(self._step_log_path, "a", encoding="utf-8") as file,
        ):
            file.write(files.format_jsonl(map(_replace_non_finite_values, stage_rows)))
        for row in stage_rows:
            self._add_scalars(row, TENSORBOARD_STEP_PREFIX)
            self._tracker.log_step(row)

    def write_epochs(self, history: Sequence[MetricRow]) -> None:
        """Writes `history`, the rows of all the stage's epochs, of which only the last is new."""
        stage_rows = [{"stage": self._stage_name, **row} for row in history]
        log_path = self._workdir / stage_files.EPOCH_LOG_FILENAME
        files.write_jsonl(log_path, self._other_epoch_rows + stage_rows)
        self._add_scalars(stage_rows[-1])
        self.flush_files()
        self._tracker.log_epoch(stage_rows[-1])

    def flush_files(self) -> None:
        """Returns when all rows so far are in the run directory."""
        with files.add_path_to_os_errors(self.events_directory):
            self._event_writer.flush()
        if self._temporary_directory is None:
            return
        for path in filter(Path.is_file, Path(self._local_directory).rglob("*")):
            if self._uploaded_sizes.get(path) != path.stat().st_size:
                content = path.read_bytes()
                files.write_bytes(self._workdir / path.relative_to(self._local_directory), content)
                self._uploaded_sizes[path] = len(content)

    def close(self) -> None:
        """Flushes the files, and stops TensorBoard's thread."""
        with (
            self._temporary_directory or contextlib.nullcontext(),
            contextlib.closing(self._event_writer),
        ):
            self.flush_files()

    def _restore_step_log(self, start_step: int) -> None:
        """Starts the local step log with the stored rows, less this stage's after `start_step`."""
        stored_path = self._workdir / stage_files.STEP_LOG_FILENAME
        if stored_path.exists():
            rows = [
                row
                for row in stage_files.read_step_log(stored_path)
                if row["stage"] != self._stage_name or row["step"] <= start_step
            ]
            files.write_jsonl(self._step_log_path, rows)

    def _add_scalars(self, row: Mapping[str, Any], tag_prefix: str = "") -> None:
        """Adds the values of `row` to TensorBoard, as one event."""
        names = sorted(row.keys() - {"stage", "step"})
        values = [{"tag": tag_prefix + name, "simple_value": row[name]} for name in names]
        self._add_event(step=row["step"], summary={"value": values})

    def _add_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        with files.add_path_to_os_errors(self.events_directory):
            self._event_writer.add_event(Event(wall_time=time.time(), **fields))


def _replace_non_finite_values(row: MetricRow) -> MetricRow:
    """Returns `row` with None for each NaN or infinity, which JSON cannot represent."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }
