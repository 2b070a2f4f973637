"""The demo: renders videos, prepares datasets, trains a sweep on both tasks, and writes a report.

It uses the same functions as the commands do on real data. Each step is skipped if its output
exists, so an interrupted demo resumes.
"""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from core_jax.errors import UserError
from core_jax.io.files import write_jsonl
from core_jax.io.tables import write_table
from core_jax.schema import DEFAULT_STREAM_NAME, LEARNED_WORDS_ENCODER
from data_prep.dataset.sources import VideoFileSource
from data_prep.encoders.names import PIXEL_ENCODER_NAME
from data_prep.prepare import prepare_dataset
from data_prep.questions.generate import generate_qa_pairs, read_descriptions, write_generated_pairs
from data_prep.questions.parser import load_spacy_pipeline
from vidsift.demo import synthetic_videos
from vidsift.pseudo_labels import generate_moment_labels
from vidsift.report import report
from vidsift.sweep import Results, Row, Sweep, run_sweep
from vidsift.task_registry import TASK_REGISTRY

TRAIN_VIDEO_COUNT = 200
TEST_VIDEO_COUNT = 80
MARKER_FILENAME = ".demo"  # Marks a directory that the demo may write to again.
REPORT_FILENAME = "report.html"

# The videos are simple, so a small model with no ensemble and little dropout is enough.
SMALL_MODEL_OVERRIDES = {
    "model.members": 1,
    "model.width": 48,
    "model.input_dropout": 0.1,
    "model.text_dropout": 0.0,
    "model.dropout": 0.1,
    "epochs": 30,
    "min_steps_per_epoch": 16,
}
# The events have exact boundaries, so spans are ranked by probability, as in the paper, and not by
# expected IoU.
MOMENT_OVERRIDES = {**SMALL_MODEL_OVERRIDES, "decode.ranking": "probability"}
QA_OVERRIDES = {**SMALL_MODEL_OVERRIDES, "model.width": 96, "model.input_dropout": 0.3}
NOISY_QA_OVERRIDES = {**QA_OVERRIDES, "labels.spoil": 0.15}

logger = logging.getLogger(__name__)


class DemoDatasets(NamedTuple):
    """The directories of the datasets with annotated labels. Their test labels are all correct."""

    true_moments: Path
    noisy_moments: Path
    questions: Path


def run_demo(output_directory: Path) -> Results:
    """Runs the demo, or resumes it.

    Args:
        output_directory: The directory for the videos, labels, datasets, runs and report. It must
            be new, empty, or from an earlier demo.

    Returns:
        The results of the sweep.

    Raises:
        UserError: If `output_directory` holds other files, or a run fails.
    """
    datasets = make_datasets(output_directory)
    rows = [
        *build_moment_rows(datasets),
        *build_qa_rows(datasets),
        *build_description_rows(output_directory),
    ]
    sweep = Sweep("Learning from noisy labels, on rendered videos", rows)
    sweep_directory = output_directory / "sweep"
    results = run_sweep(sweep, sweep_directory, fresh=True)
    if results.failures:
        raise UserError(f"the demo failed; see the .failed.txt files under {sweep_directory}")
    report(sweep_directory, output_directory / REPORT_FILENAME)
    return results


def make_datasets(output_directory: Path) -> DemoDatasets:
    """Renders the videos under `output_directory`, and prepares the datasets of their labels."""
    marker_path = output_directory / MARKER_FILENAME
    if output_directory.exists() and any(output_directory.iterdir()) and not marker_path.exists():
        raise UserError(f"{output_directory} is not empty and holds no demo. Choose another --out.")
    (output_directory / "videos").mkdir(parents=True, exist_ok=True)
    marker_path.touch()
    if not (output_directory / "labels" / "descriptions.csv").exists():  # It is written last.
        _write_videos_and_labels(output_directory)
    return DemoDatasets(
        true_moments=_prepare_dataset(
            output_directory, "moments", "moments", "moments_train.csv", "moments_test.csv"
        ),
        noisy_moments=_prepare_dataset(
            output_directory, "moments", "moments_noisy", "moments_noisy.csv", "moments_test.csv"
        ),
        questions=_prepare_dataset(output_directory, "qa", "qa", "qa_train.csv", "qa_test.csv"),
    )


def build_moment_rows(datasets: DemoDatasets) -> list[Row]:
    """Returns the rows for moments on `datasets`: true labels, and each method on noisy ones."""
    baseline = "Moments, noisy: plain"
    settings = [
        ("Moments, true labels", "moments", datasets.true_moments),
        (baseline, "moments", datasets.noisy_moments),
        ("Moments, noisy: ReCorrect", "moments:recorrect", datasets.noisy_moments),
        ("Moments, noisy: sift", "moments:sift", datasets.noisy_moments),
    ]
    return [
        Row(name, config, data, MOMENT_OVERRIDES, baseline=baseline)
        for name, config, data in settings
    ]


def build_qa_rows(datasets: DemoDatasets) -> list[Row]:
    """Returns the rows for QA on `datasets`: true labels, and each method on noisy ones."""
    baseline = "QA, noisy: plain"
    settings = [
        ("QA, true labels", "qa", QA_OVERRIDES),
        (baseline, "qa", NOISY_QA_OVERRIDES),
        ("QA, noisy: self-paced", "qa:self_paced", NOISY_QA_OVERRIDES),
        ("QA, noisy: sift", "qa:sift", NOISY_QA_OVERRIDES),
    ]
    return [
        Row(name, config, datasets.questions, overrides, baseline=baseline)
        for name, config, overrides in settings
    ]


def build_description_rows(output_directory: Path) -> list[Row]:
    """Generates labels for both tasks from the descriptions, and returns rows that train on them.

    The test moments are the true ones. There are no rows if the spaCy parser is not installed.

    Args:
        output_directory: A directory in which `make_datasets` has run.
    """
    try:
        load_spacy_pipeline()
    except UserError as error:
        logger.warning("The demo leaves out its rows on descriptions, since %s", error)
        return []
    if not (output_directory / "labels" / "described_test.csv").exists():  # It is written last.
        _write_description_labels(output_directory)
    moments = _prepare_dataset(
        output_directory, "moments", "moments_described", "described.jsonl", "moments_test.csv"
    )
    questions = _prepare_dataset(
        output_directory, "qa", "qa_described", "described_train.csv", "described_test.csv"
    )
    plain_name = "Moments, from descriptions: plain"
    sift_name = "Moments, from descriptions: sift"
    blind_name = "QA, from descriptions: no video"
    return [
        Row(plain_name, "moments", moments, MOMENT_OVERRIDES, baseline=plain_name),
        Row(sift_name, "moments:sift", moments, MOMENT_OVERRIDES, baseline=plain_name),
        Row(blind_name, "qa:non_visual", questions, QA_OVERRIDES, baseline=blind_name),
        Row("QA, from descriptions", "qa", questions, QA_OVERRIDES, baseline=blind_name),
    ]


def _write_description_labels(output_directory: Path) -> None:
    """Writes the moment labels and the question-answer pairs that the descriptions give."""
    label_directory = output_directory / "labels"
    descriptions = read_descriptions(label_directory / "descriptions.csv")
    train_descriptions = [
        description for description in descriptions if description.split == "train"
    ]
    moments = generate_moment_labels(train_descriptions, _create_source(output_directory), {})
    write_jsonl(label_directory / "described.jsonl", moments)
    pairs = generate_qa_pairs(descriptions)
    for split_name in ("train", "test"):
        split_pairs = [pair for pair in pairs if pair.split == split_name]
        write_generated_pairs(label_directory / f"described_{split_name}.csv", split_pairs)


def _prepare_dataset(
    output_directory: Path, task: str, name: str, train_filename: str, test_filename: str
) -> Path:
    """Returns the directory of the dataset `name`, and prepares it if it does not exist."""
    dataset_directory = output_directory / "datasets" / name
    if not dataset_directory.exists():
        label_directory = output_directory / "labels"
        prepare_dataset(
            TASK_REGISTRY[task].annotation_reader,
            {"train": label_directory / train_filename, "test": label_directory / test_filename},
            {DEFAULT_STREAM_NAME: _create_source(output_directory)},
            dataset_directory,
            text_encoder=LEARNED_WORDS_ENCODER,
        )
    return dataset_directory


def _create_source(output_directory: Path) -> VideoFileSource:
    return VideoFileSource(
        output_directory / "videos",
        PIXEL_ENCODER_NAME,
        synthetic_videos.VIDEO_FPS,
        cache_directory=output_directory / "cache",
    )


def _write_videos_and_labels(output_directory: Path) -> None:
    """Renders all videos, and writes their moments, questions and descriptions."""
    logger.info("Rendering %d videos", TRAIN_VIDEO_COUNT + TEST_VIDEO_COUNT)
    label_directory = output_directory / "labels"
    rng = np.random.default_rng(0)
    description_rng = np.random.default_rng(1)
    description_rows = []
    for split_name, video_count in (("train", TRAIN_VIDEO_COUNT), ("test", TEST_VIDEO_COUNT)):
        is_train = split_name == "train"
        moment_rows = []
        noisy_moment_rows = []
        qa_rows = []
        for index in range(video_count):
            video_id = f"{split_name}{index:03}"
            is_empty = is_train and rng.random() < synthetic_videos.EMPTY_VIDEO_FRACTION
            events = [] if is_empty else synthetic_videos.sample_scene(rng)
            video_path = output_directory / "videos" / f"{video_id}.mp4"
            synthetic_videos.render_video(events, video_path, rng)
            moment_rows += synthetic_videos.make_moment_rows(video_id, events, rng)
            noisy_events = synthetic_videos.simulate_noisy_annotations(events, rng)
            noisy_moment_rows += synthetic_videos.make_moment_rows(video_id, noisy_events, rng)
            if events:
                qa_rows += synthetic_videos.make_qa_rows(video_id, events, rng)
                description = synthetic_videos.make_description(events, description_rng)
                description_rows.append((video_id, description, split_name))
        moment_columns = synthetic_videos.MOMENT_COLUMNS
        if is_train:
            write_table(label_directory / "moments_noisy.csv", moment_columns, noisy_moment_rows)
        write_table(label_directory / f"moments_{split_name}.csv", moment_columns, moment_rows)
        write_table(label_directory / f"qa_{split_name}.csv", synthetic_videos.QA_COLUMNS, qa_rows)
    write_table(
        label_directory / "descriptions.csv", synthetic_videos.DESCRIPTION_COLUMNS, description_rows
    )
