"""Renders the `README.md` of an export, as a model card of the Hugging Face Hub."""

import logging
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from huggingface_hub import ModelCardData

from core_jax.errors import UserError
from core_jax.schema import LEARNED_WORDS_ENCODER, PRECOMPUTED_TEXT_ENCODER, DatasetMetadata
from vidsift.metric_headings import format_metric_heading
from vidsift.runs.directory import RunDirectory, RunManifest
from vidsift.runs.outputs import open_run_dataset, select_reported_splits
from vidsift.sharing.baselines import fit_constant_baseline
from vidsift.sharing.directory import LIBRARY_NAME, HubReference
from vidsift.task_registry import TASK_REGISTRY, get_evaluator_class

HUB_TAGS = {"moments": "moment-retrieval", "qa": "video-question-answering"}
EXAMPLE_TEXTS = {"find": "a person opens a door", "ask": "what is the person holding?"}

logger = logging.getLogger(__name__)


class SplitScores(NamedTuple):
    """One table of a model card.

    Attributes:
        split_name: The split on which the run was evaluated.
        metrics: The model's scores that the table shows, by metric name.
        label_count: The number of labels, if the task reports it.
        leaked_percent: The percentage of labels whose video was trained on.
        baseline_description: What the constant baseline predicts, or "" if there is none.
        baseline_metrics: The baseline's scores.
    """

    split_name: str
    metrics: dict[str, float]
    label_count: int | None
    leaked_percent: float
    baseline_description: str
    baseline_metrics: dict[str, Any]


def collect_scores(run: RunDirectory) -> list[SplitScores]:
    """Returns the scores of `run` on its test splits, or else on `val`.

    They have a constant baseline if the task is built in, and the run's dataset is still there.
    """
    config = run.read_manifest().config
    task_name = config["task"]
    metrics_by_split = run.read_metrics() if run.is_finished else {}
    split_names = select_reported_splits(list(metrics_by_split))
    dataset = None
    if split_names and task_name in TASK_REGISTRY:
        try:
            dataset = open_run_dataset(run)
        except UserError as error:
            logger.warning("The model card has no constant baseline: %s", error)
    baseline = None
    if dataset and "train" in dataset.split_names:
        baseline = fit_constant_baseline(dataset.split("train"))

    scores = []
    for split_name in split_names:
        metrics = {
            name: value
            for name, value in metrics_by_split[split_name].items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        metric_names = _select_metric_names(task_name, metrics)
        baseline_metrics = {}
        if dataset and baseline:
            split = dataset.split(split_name)
            evaluator = get_evaluator_class(task_name).select_evaluator(split.labels)
            metric_names = evaluator.get_table_metrics(split.labels)
            baseline_metrics = baseline.score_split(task_name, split)
        scores.append(
            SplitScores(
                split_name=split_name,
                metrics={name: metrics[name] for name in metric_names if name in metrics},
                label_count=int(metrics["count"]) if "count" in metrics else None,
                leaked_percent=metrics.get("seen_in_training", 0),
                baseline_description=baseline.description if baseline else "",
                baseline_metrics=baseline_metrics,
            )
        )
    return scores


def render_model_card(
    manifest: RunManifest,
    scores: Sequence[SplitScores],
    needs_trust: bool,
    parameter_count: int | None,
) -> str:
    """Returns the Markdown of a model card, with the Hub's YAML metadata.

    Args:
        manifest: The manifest of the export, which has no local path.
        scores: The result of `collect_scores`.
        needs_trust: Whether loading the model imports its author's code.
        parameter_count: The number of trainable scalars, if the run recorded it.
    """
    config = manifest.config
    metadata = manifest.dataset_metadata
    base_model = HubReference.parse(config["init_from"])
    card_data = ModelCardData(
        library_name=LIBRARY_NAME,
        tags=["video", HUB_TAGS[metadata.task], "jax", "flax"],
        base_model=base_model.repository if base_model else None,
    )
    model_name = _escape_markdown(config["model"]["name"].rpartition(":")[2])
    method_name = _escape_markdown(config["method"]["name"].rpartition(":")[2])
    version = _escape_markdown(manifest.provenance["versions"].get("vidsift", ""))
    size = f", with {parameter_count:,} parameters" if parameter_count else ""
    blocks = [
        f"---\n{card_data.to_yaml()}\n---",
        f"# {TASK_REGISTRY[metadata.task].title}: {model_name}",
        f"This is the model {model_name}{size}. It was trained with the method {method_name} in "
        f"vidsift {version}. `config.json` has every setting.",
        "## Usage",
        *_render_usage(metadata, needs_trust),
        "## Inputs",
        _render_inputs(metadata),
    ]
    if scores:
        blocks.append("## Scores")
    for split_scores in scores:
        blocks += _render_scores(split_scores)
    return "\n\n".join(blocks) + "\n"


def _select_metric_names(task_name: str, metrics: Mapping[str, Any]) -> Sequence[str]:
    """Returns the names in `metrics` to show, for a run whose labels cannot be read."""
    if task_name in TASK_REGISTRY:
        evaluator = get_evaluator_class(task_name)
        if evaluator.headline in metrics:
            return (*evaluator.table_metrics, evaluator.headline)
    counts = ("count", "missing", "seen_in_training")
    return [name for name, value in metrics.items() if type(value) is float and name not in counts]


def _render_usage(metadata: DatasetMetadata, needs_trust: bool) -> list[str]:
    command = TASK_REGISTRY[metadata.task].query_command
    text = EXAMPLE_TEXTS[command]
    has_encoders = all(stream.encoder for stream in metadata.streams)
    filename = "video.mp4" if has_encoders else "features.npz"
    needs_duration = command == "find" and not (has_encoders or metadata.streams[0].fps)
    encode_arguments = f'"{filename}", duration=30.0' if needs_duration else f'"{filename}"'
    load_arguments = '"hf://OWNER/NAME", trust_code=True' if needs_trust else '"hf://OWNER/NAME"'
    evaluate_command = ["vidsift", "evaluate", "hf://OWNER/NAME", "--data", "DATASET"]
    if needs_trust:
        evaluate_command.append("--trust-code")
    blocks = [
        "Replace `hf://OWNER/NAME` by this repository, or by the path of this directory.",
        f"```python\nimport vidsift\n\nmodel = vidsift.load({load_arguments})\n"
        f'video = model.encode({encode_arguments})\nprint(model.{command}(video, "{text}"))\n```',
        f"```sh\n{shlex.join(evaluate_command)}\n```",
    ]
    if needs_trust:
        blocks.append("**Loading this model runs its author's Python code.** Read it first.")
    return blocks


def _render_inputs(metadata: DatasetMetadata) -> str:
    text_encoder = {
        LEARNED_WORDS_ENCODER: "learned word embeddings",
        PRECOMPUTED_TEXT_ENCODER: "precomputed features",
    }.get(metadata.text_encoder, metadata.text_encoder)
    rows = [
        [stream.name, stream.encoder or "precomputed features", stream.width, stream.fps or ""]
        for stream in metadata.streams
    ]
    rows.append(["text", text_encoder, metadata.text_width or "", ""])
    return _render_table(["input", "encoder", "width", "rows per second"], rows)


def _render_scores(scores: SplitScores) -> list[str]:
    caption = f"Split {_escape_markdown(scores.split_name)} of the run's dataset"
    if scores.label_count:
        caption += f", with {scores.label_count:,} labels"
    caption += "."
    if scores.split_name == "val":
        caption += " It selected the epoch, so the scores are biased upward."
    if scores.leaked_percent:
        caption += f" The videos of {scores.leaked_percent:g}% of its labels were trained on."
    rows = [["this model", *(f"{value:.1f}" for value in scores.metrics.values())]]
    if scores.baseline_description:
        values = map(scores.baseline_metrics.get, scores.metrics)
        cells = ["" if value is None else f"{value:.1f}" for value in values]
        rows.append([f"constant: {scores.baseline_description}", *cells])
    return [caption, _render_table(["", *map(format_metric_heading, scores.metrics)], rows)]


def _render_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = ["| " + " | ".join(map(_escape_markdown, row)) + " |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def _escape_markdown(value: Any) -> str:
    """Returns `value` on one line, with a backslash before each character that could be markup."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(str(value).split()))
