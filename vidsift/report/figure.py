"""Selects the labels of a qualitative figure, and reads each run's predictions for them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.io import files
from core_jax.schema import Label, Pair, Qid, WindowSeconds
from core_jax.splits.subsets import find_label_indices
from vidsift.metric_headings import format_metric_heading
from vidsift.report import charts
from vidsift.report.charts import ReportExample, TimelineTrack
from vidsift.report.figure_drawing import FIGURE_CREATOR, render_figure
from vidsift.report.thumbnails import read_thumbnail_strips
from vidsift.runs import outputs
from vidsift.runs.directory import RunDirectory, to_absolute_path
from vidsift.sharing.directory import require_not_export
from vidsift.sweep.aggregation import get_label_key
from vidsift.task_registry import TASK_REGISTRY, get_report_module

DEFAULT_LABEL_COUNT = 3
DEFAULT_WIDTH_INCHES = 3.25  # One column in the templates of CVPR, ICCV and ICML.
MIN_WIDTH_INCHES = 2
MAX_WIDTH_INCHES = 20
STRIP_HEIGHT_PIXELS = 240
TRUTH_TRACK_NAME = "Ground truth"
# If all windows of a label lie within this fraction of its video, the timeline shows only them.
MAX_ZOOMED_FRACTION = 0.1


class WrittenFigure(NamedTuple):
    """The result of `write_figure`.

    Attributes:
        path: The figure's file.
        qids: The ids of the labels that it shows, from top to bottom.
        description: A sentence that names these labels, and the rule that selected them.
    """

    path: epath.Path
    qids: list[Qid]
    description: str


class _RunPredictions(NamedTuple):
    """A run's `name` in the figure, its `predictions` by qid, and its per-label `scores`."""

    name: str
    predictions: dict[Qid, Any]
    scores: np.ndarray


def write_figure(
    runs: Sequence[epath.PathLike],
    out: epath.PathLike,
    *,
    names: Sequence[str] = (),
    split: str = "",
    qids: Sequence[Qid] = (),
    count: int = DEFAULT_LABEL_COUNT,
    width_inches: float = DEFAULT_WIDTH_INCHES,
    videos: epath.PathLike | None = None,
) -> WrittenFigure:
    """Draws the ground truth of some labels above the stored predictions of several runs.

    Args:
        runs: The directories of finished runs that were scored on the same labels.
        out: The `.pdf` or `.svg` file to write.
        names: A name for each run. The default is that of its directory, or of its row in a sweep.
        split: The split's name. The default is the first run's first test split, or else `val`.
        qids: The ids of the labels to draw, in this order.
        count: Without `qids`, the number of labels to draw. They are at evenly spaced ranks of the
            runs' mean score, from best to worst.
        width_inches: The figure's width. Its height follows from its content.
        videos: A directory of videos for the frames. The default is the directory from which the
            first run's dataset was prepared.

    Raises:
        UserError: If a run is unfinished or has other labels, `split` or a qid is unknown, or `out`
            has another suffix or is an existing file that this function did not write.
    """
    output_path = epath.Path(to_absolute_path(out))
    _validate_output_path(output_path)
    _validate_sizes(len(runs), len(names), count, width_inches)
    for path in runs:
        require_not_export(path, "a figure")
    directories = [RunDirectory(path) for path in runs]
    shared_split = _load_shared_split(directories, split)
    dataset = outputs.open_run_dataset(directories[0])
    task = dataset.metadata.task
    evaluator_class = TASK_REGISTRY[task].evaluator_class.select_evaluator(shared_split.labels)
    run_predictions = []
    for run, name in zip(directories, names or _derive_run_names(directories)):
        predictions = outputs.read_predictions(run, shared_split, evaluator_class)
        scores = evaluator_class.per_label(shared_split.labels, predictions)
        run_predictions.append(_RunPredictions(name, predictions, scores))

    if qids:
        indices = find_label_indices(shared_split, qids)
        selection_rule = "as requested"
    else:
        mean_scores = np.mean([run.scores for run in run_predictions], axis=0)
        indices = charts.select_evenly_spaced(np.argsort(-mean_scores, kind="stable"), count)
        heading = format_metric_heading(evaluator_class.headline)
        selection_rule = f"at evenly spaced ranks of {heading} averaged over the runs, best first"
    examples = [_build_example(task, shared_split, index, run_predictions) for index in indices]
    strips = read_thumbnail_strips(examples, dataset, videos, STRIP_HEIGHT_PIXELS)
    is_pdf = output_path.suffix.lower() == ".pdf"
    content = render_figure(examples, strips, width_inches, "pdf" if is_pdf else "svg")
    files.write_bytes(output_path, content)

    shown_qids = [shared_split.labels[index].qid for index in indices]
    description = (
        f"It shows {len(indices)} of the {len(shared_split.labels):,} labels of "
        f"{shared_split.name}, {selection_rule}: {', '.join(map(str, shown_qids))}"
    )
    return WrittenFigure(output_path, shown_qids, description)


def _validate_output_path(path: epath.Path) -> None:
    """Checks that `path` is a PDF or SVG name, and would overwrite at most an earlier figure."""
    if path.suffix.lower() not in (".pdf", ".svg"):
        raise UserError(f"--out {path}: the name of a figure must end in .pdf or .svg")
    content = path.read_bytes() if path.exists() and not path.is_dir() else b""
    if content and FIGURE_CREATOR.encode() not in content:
        raise UserError(f"{path} exists and is not from `vidsift figure`. Choose another --out.")


def _validate_sizes(run_count: int, name_count: int, label_count: int, width_inches: float) -> None:
    if not run_count:
        raise UserError("a figure needs at least one run")
    if name_count not in (0, run_count):
        raise UserError(f"--names has {name_count} name(s) for {run_count} run(s)")
    if label_count < 1:
        raise UserError(f"--count is {label_count}, and must be at least 1")
    if not MIN_WIDTH_INCHES <= width_inches <= MAX_WIDTH_INCHES:
        raise UserError(
            f"--width is {width_inches:g}, and must be from {MIN_WIDTH_INCHES} to "
            f"{MAX_WIDTH_INCHES} inches"
        )


def _load_shared_split(runs: Sequence[RunDirectory], split_name: str) -> Split:
    """Returns the split `split_name` or the default one, if all `runs` have the same labels in it.

    The runs may have different datasets, such as one with clean and one with noisy training labels.
    """
    splits = []
    for run in runs:
        if run.read_manifest().config["task"] not in TASK_REGISTRY:
            raise UserError(f"{run.path} has a user-defined task, which a figure cannot draw")
        scored_names = outputs.list_scored_splits(run)
        split_name = split_name or scored_names[0]
        if split_name not in scored_names:
            raise UserError(
                f"{run.path} was not scored on {split_name!r}, only on {', '.join(scored_names)}"
            )
        splits.append(outputs.open_run_dataset(run).split(split_name))
        if get_label_key(splits[-1]) != get_label_key(splits[0]):
            raise UserError(f"{run.path} and {runs[0].path} have different labels in {split_name}")
    return splits[0]


def _derive_run_names(runs: Sequence[RunDirectory]) -> list[str]:
    """Returns the directory name of each run or of its sweep row, or longer names if two match."""
    paths = [run.path for run in runs]
    names = [
        path.parent.name if re.fullmatch(r"seed\d+", path.name) else path.name for path in paths
    ]
    if len(set(names)) == len(names):
        return names
    return [f"{path.parent.name}/{path.name}" for path in paths]


def _build_example(
    task: str, split: Split, index: int, runs: Sequence[_RunPredictions]
) -> ReportExample:
    """Returns label `index` of `split`, with a track and a tag for the truth and for each run."""
    label = split.labels[index]
    report_module = get_report_module(task, split.labels)
    truth_track = report_module.build_ground_truth_track(label, TRUTH_TRACK_NAME)
    tracks = [truth_track]
    tags = [("", "")]
    for run in runs:
        prediction = run.predictions[label.qid]
        track, tag = report_module.build_prediction_track(prediction, run.scores[index])
        # A predicted saliency curve is drawn only if there are ratings to compare it with.
        intensities = track.intensities if truth_track.intensities else ()
        tracks.append(track._replace(name=run.name, intensities=intensities))
        tags.append((tag, ""))
    duration_seconds = float(split.duration_seconds[split.video_index[index]])
    time_range = _select_time_range(label, tracks, duration_seconds)
    return ReportExample(label.video, label.text, duration_seconds, tracks, tags, time_range)


def _select_time_range(
    label: Label, tracks: Sequence[TimelineTrack], duration_seconds: float
) -> WindowSeconds | None:
    """Returns the part of the video to draw, or None for all of it.

    That is a question's clip, or the surroundings of windows that are too short to see otherwise.
    """
    if isinstance(label, Pair) and label.clip:
        return label.clip
    times = [time for track in tracks for window in track.timeline_windows for time in window]
    if not times or tracks[0].intensities:
        return None
    extent = max(times) - min(times)
    if not duration_seconds:  # A QA dataset may have evidence and no durations.
        return 0.0, max(times)
    if not 0 < extent < MAX_ZOOMED_FRACTION * duration_seconds:
        return None
    return max(min(times) - extent, 0.0), min(max(times) + extent, duration_seconds)
