"""The standard results table of a public benchmark: `benchmark:NAME[,MODEL,...]`.

docs/guides/benchmarks.md shows how to prepare each benchmark from its publisher's files.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vidsift.configs.sweeps._common import DEFAULT_SEEDS
from vidsift.configs.sweeps._options import split_options

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from vidsift.config import load_config
from vidsift.runs.directory import to_absolute_path
from vidsift.sweep import Row, Sweep
from vidsift.sweep.grid import derive_row_name, is_config_file

NO_VIDEO_ROW_NAME = "No video"
TRAINING_FREE_MODEL = "search"
RECALL_METRICS = ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")
SINGLE_MODEL_NOTE = "One model serves all domains, whereas most papers train one for each."
LAST_EPOCH_NOTE = "Without a val split, scores are those of the last epoch, not of the best one."


class BenchmarkSpec(NamedTuple):
    """The rows and columns of one benchmark's table.

    Attributes:
        title: The benchmark's name.
        task: "moments" or "qa".
        models: The models to train by default.
        metrics: The columns. The default depends on the labels.
        primary_metric: The metric that is compared. The default is the task's.
        notes: Sentences to print under the table.
        options: Further config options for every built-in model that has their fields.
        overrides: Config values for every row.
    """

    title: str
    task: str
    models: Sequence[str]
    metrics: Sequence[str] = ()
    primary_metric: str = ""
    notes: Sequence[str] = ()
    options: str = ""
    overrides: Mapping[str, int] = {}


BENCHMARK_SPECS = {
    "charades_sta": BenchmarkSpec(
        "Charades-STA", "moments", ("span", "detr", "simbase"), RECALL_METRICS
    ),
    "activitynet": BenchmarkSpec(
        "ActivityNet Captions", "moments", ("span", "detr", "simbase"), RECALL_METRICS
    ),
    "tacos": BenchmarkSpec("TACoS", "moments", ("span", "detr"), RECALL_METRICS),
    "qvhighlights": BenchmarkSpec(
        "QVHighlights", "moments", ("span", "detr"), primary_metric="mAP"
    ),
    "youtube": BenchmarkSpec(
        "YouTube Highlights",
        "moments",
        ("span", "detr"),
        notes=[SINGLE_MODEL_NOTE],
        options="highlights",
    ),
    "tvsum": BenchmarkSpec(
        "TVSum",
        "moments",
        ("span", "detr"),
        notes=[SINGLE_MODEL_NOTE],
        options="highlights",
        # TVSum has a sixth of YouTube Highlights' videos. This gives it about as many steps.
        overrides={"epochs": 40},
    ),
    "msvd_qa": BenchmarkSpec("MSVD-QA", "qa", ("attend", "e_vqa", "e_sa", "e_mn"), ("accuracy",)),
    "msrvtt_qa": BenchmarkSpec(
        "MSRVTT-QA", "qa", ("attend", "e_vqa", "e_sa", "e_mn"), ("accuracy",)
    ),
    "next_qa": BenchmarkSpec("NExT-QA", "qa", ("attend", "e_vqa")),
    "next_gqa": BenchmarkSpec("NExT-GQA", "qa", ("attend",), primary_metric="Acc@GQA"),
}


def get_sweep(data: str, options: str = "") -> Sweep:
    """Returns a row for each model, after a baseline: the first trained model without the video.

    Args:
        data: The prepared benchmark.
        options: A key of `BENCHMARK_SPECS`, optionally followed by model names or config files,
            separated by commas. The default models include `search` if the moment dataset's text
            and video features are in the same embedding space.

    Raises:
        UserError: If `options` does not start with a benchmark's name.
    """
    names = split_options(options) or [""]
    benchmark_name, *models = (
        name if is_config_file(name) else name.replace("-", "_") for name in names
    )
    if benchmark_name not in BENCHMARK_SPECS:
        raise UserError(f"name one of {', '.join(BENCHMARK_SPECS)}, as in benchmark:charades_sta")
    spec = BENCHMARK_SPECS[benchmark_name]
    if not models:
        models = list(spec.models)
        if spec.task == "moments" and Dataset(to_absolute_path(data)).metadata.aligned_columns:
            models.append(TRAINING_FREE_MODEL)

    rows = [
        Row(derive_row_name(model), _format_config(spec, model), data)
        for model in dict.fromkeys(models)
    ]
    trained_rows = [row for row in rows if row.name != TRAINING_FREE_MODEL]
    if trained_rows:
        baseline_name = f"{NO_VIDEO_ROW_NAME} ({trained_rows[0].name})"
        rows.insert(0, Row(baseline_name, trained_rows[0].config, data, {"visual": False}))
    return Sweep(
        spec.title,
        rows,
        DEFAULT_SEEDS,
        overrides=dict(spec.overrides),
        metrics=spec.metrics,
        headline=spec.primary_metric,
        notes=[*spec.notes, LAST_EPOCH_NOTE],
    )


def _format_config(spec: BenchmarkSpec, model: str) -> str:
    """Returns the `--config` value that runs `model` on the benchmark `spec`."""
    if is_config_file(model):
        return model
    config = f"{spec.task}:{model}"
    if not spec.options:
        return config
    config_with_options = f"{config},{spec.options}"
    # The options tune fields that only some models have.
    has_same_fields = set(load_config(config_with_options).model) == set(load_config(config).model)
    return config_with_options if has_same_fields else config
