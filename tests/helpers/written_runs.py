"""Tiny random datasets, and finished run directories that are written without training."""

import numpy as np

from core_jax.audit import write_audit
from core_jax.dataset import Dataset
from core_jax.io import files
from core_jax.io.tables import write_table
from core_jax.schema import (
    FORMAT_VERSION,
    LEARNED_WORDS_ENCODER,
    DatasetMetadata,
    Moment,
    Pair,
    StreamMetadata,
)
from data_prep.dataset import builder
from morp_jax import metrics as moment_metrics
from vidsift.runs.directory import RunDirectory
from vidsift.runs.manifest import build_manifest
from vqa_jax import metrics as qa_metrics

VIDEO_DURATION_SECONDS = 20.0
VIDEO_COUNT = 5


def make_moment_labels(video_prefix, text="a door opens"):
    """Returns two moments, of 0-4 s and of 8-20 s, on each of 5 videos."""
    return [
        Moment(f"{video_prefix}{video}.{index}", f"{video_prefix}{video}", text, (window,))
        for video in range(VIDEO_COUNT)
        for index, window in enumerate([(0.0, 4.0), (8.0, 20.0)])
    ]


def make_qa_labels(video_prefix):
    """Returns three questions with the answer "yes" and one with "A Dog", on each of 5 videos."""
    questions = [("Is it day?", "yes", "time")] * 3 + [("What is it?", "A Dog", "object")]
    return [
        Pair(f"{video_prefix}{video}.{index}", f"{video_prefix}{video}", *question)
        for video in range(VIDEO_COUNT)
        for index, question in enumerate(questions)
    ]


def write_random_dataset(path, video_directory=None, **labels_by_split):
    """Writes a dataset with the labels of each split and random features. Returns `str(path)`."""
    rng = np.random.default_rng(0)

    def generate_examples(labels):
        for video_id in dict.fromkeys(label.video for label in labels):
            indices = [index for index, label in enumerate(labels) if label.video == video_id]
            features = rng.normal(size=(8, 4)).astype(np.float16)
            video_labels = [labels[index] for index in indices]
            sentence_vectors = np.zeros((len(indices), 0), np.float16)
            yield builder.VideoExample(
                video_id,
                VIDEO_DURATION_SECONDS,
                [features],
                video_labels,
                indices,
                sentence_vectors,
            )

    first_labels = next(iter(labels_by_split.values()))
    task = "qa" if isinstance(first_labels[0], Pair) else "moments"
    metadata = DatasetMetadata(task, (StreamMetadata("video", 4),), LEARNED_WORDS_ENCODER, 0)
    examples = {name: generate_examples(labels) for name, labels in labels_by_split.items()}
    field_spec = builder.LabelFieldSpec.from_labels(first_labels)
    with builder.stage_output_directory(path) as staging_directory:
        builder.write_dataset(staging_directory, metadata, examples, field_spec, video_directory)
    return str(path)


def write_finished_run(config, path, predict_label, audit_rows=None, noise_key=None):
    """Writes the files of a finished run, and returns its `RunDirectory`.

    Args:
        config: The run's config.
        path: The run directory, which is overwritten.
        predict_label: Returns the predicted window or answer for a label.
        audit_rows: The rows of the audit, if the run has one.
        noise_key: For each qid, 1 if the label is mismatched and 0 if not. It becomes `key.csv`.
    """
    run = RunDirectory(path)
    dataset = Dataset(config.data)
    manifest = build_manifest(config.to_dict(), dataset, FORMAT_VERSION)
    with run.acquire_lock(manifest, overwrite=True):
        metrics = {
            name: _write_predictions(run, dataset.split(name), config.task, predict_label)
            for name in dataset.split_names
            if name != "train"
        }
        log_rows = [
            {"stage": "train", "epoch": epoch, "loss": 1 / epoch, "val": 10.0 * epoch}
            for epoch in (1, 2, 3)
        ]
        files.write_jsonl(run.path / "log.jsonl", log_rows)
        if audit_rows:
            write_audit(run.audit_csv_path, run.audit_jsonl_path, audit_rows)
        if noise_key:
            write_table(run.noise_key_path, ["qid", "mismatched"], noise_key.items())
        files.write_text(run.weights_path, repr(metrics))
        files.write_json(run.metrics_path, metrics)
    return run


def make_predictor_with_iou(iou):
    """Returns a `predict_label` that predicts the first `iou` fraction of each label's window."""

    def predict_label(label):
        [(start, end)] = label.windows
        return start, start + iou * (end - start)

    return predict_label


def make_moment_audit_rows(labels):
    """Returns rows with rising noise scores. The last 3 are dropped, the rest moved to 5-10 s."""
    return [
        {
            "qid": label.qid,
            "suspicion": index,
            "action": "dropped" if index >= len(labels) - 3 else "moved",
            "video": label.video,
            "query": label.text,
            "start": label.windows[0][0],
            "end": label.windows[0][1],
            "new_start": 5.0,
            "new_end": 10.0,
        }
        for index, label in enumerate(labels)
    ]


def make_noise_key(labels):
    """Returns a key that marks labels 6 and 9 as mismatched.

    With 10 labels, `make_moment_audit_rows` ranks label 9 above all 8 clean labels and label 6
    above 6 of them, so the AUROC is 14 / 16.
    """
    return {label.qid: int(index in (6, 9)) for index, label in enumerate(labels)}


def _write_predictions(run, split, task, predict_label):
    """Writes the predictions for `split`, and returns their metrics."""
    if task == "qa":
        column = "answer"
        predictions = {label.qid: predict_label(label) for label in split.labels}
        metrics = qa_metrics.score(split.labels, predictions, wups=False)
    else:
        column = "pred_relevant_windows"
        predictions = {label.qid: [[*predict_label(label), 1.0]] for label in split.labels}
        metrics = moment_metrics.score(split.labels, predictions)
    rows = [{"qid": qid, column: prediction} for qid, prediction in predictions.items()]
    files.write_jsonl(run.get_predictions_path(split.name), rows)
    return metrics
