"""Names and reads the files that training writes in a run directory. It does not import JAX."""

import json
from typing import Any, NamedTuple

from etils import epath

from core_jax.io import files

STAGE_WEIGHTS_FILENAME = "weights.msgpack"
STAGE_FINAL_STATE_FILENAME = "end.msgpack"
STAGE_CHECKPOINTS_DIRNAME = "checkpoints"
EPOCH_LOG_FILENAME = "log.jsonl"
STEP_LOG_FILENAME = "steps.jsonl"
COST_FILENAME = "cost.json"
TENSORBOARD_DIRNAME = "tensorboard"
EVENT_FILE_SUFFIX = ".vidsift"  # Distinguishes the run's event files from the user's own.

LOG_RECOVERY_HINT = "Delete it; only the curves are lost"


class RunCost(NamedTuple):
    """The size of a run's model and the time that it trained. An unrecorded value is None.

    Attributes:
        parameter_count: The number of values in the "params" collection.
        flops_per_label: The FLOPs of the forward pass for one label and its video.
        training_seconds: The duration of all stages' steps, without compilation and validation.
    """

    parameter_count: int | None = None
    flops_per_label: int | None = None
    training_seconds: float | None = None


def read_epoch_log(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the rows of the `log.jsonl` at `path`, or an empty list if it does not exist."""
    with files.report_corruption(path, LOG_RECOVERY_HINT):
        return files.read_jsonl(path) if path.exists() else []


def read_step_log(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the rows of the `steps.jsonl` at `path`, or an empty list if it does not exist.

    A last line without a newline is skipped. It is still being written, or its process was killed.
    """
    with files.report_corruption(path, LOG_RECOVERY_HINT):
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]


def read_run_cost(workdir: epath.Path) -> RunCost:
    """Returns the cost of the run in `workdir`. Its time is None unless every stage was timed."""
    stored = _read_cost_file(workdir)
    stage_seconds = stored.get("stage_seconds", {})
    stage_names = {row["stage"] for row in read_epoch_log(workdir / EPOCH_LOG_FILENAME)}
    is_timed = stage_seconds and stage_names <= stage_seconds.keys()
    training_seconds = sum(stage_seconds.values()) if is_timed else None
    return RunCost(stored.get("parameters"), stored.get("flops_per_label"), training_seconds)


def record_stage_seconds(workdir: epath.Path, stage_name: str, seconds: float) -> None:
    """Stores in the run at `workdir` that the steps of the stage `stage_name` took `seconds`."""
    stored = _read_cost_file(workdir)
    stored.setdefault("stage_seconds", {})[stage_name] = seconds
    files.write_json(workdir / COST_FILENAME, stored)


def record_model_size(
    workdir: epath.Path, parameter_count: int, flops_per_label: int | None
) -> None:
    """Stores `parameter_count` and `flops_per_label`, as in `RunCost`, in the run at `workdir`."""
    sizes = {"parameters": parameter_count, "flops_per_label": flops_per_label}
    files.write_json(workdir / COST_FILENAME, _read_cost_file(workdir) | sizes)


def _read_cost_file(workdir: epath.Path) -> dict[str, Any]:
    path = workdir / COST_FILENAME
    with files.report_corruption(path, "Delete it; only the model's size and time are lost"):
        return dict(files.read_json(path)) if path.exists() else {}
