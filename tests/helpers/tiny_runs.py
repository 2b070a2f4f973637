"""Tiny learnable datasets, models and batches, for the tests that train."""

import csv
import json

import jax
import numpy as np

from core_jax.batch import Batch
from core_jax.dataset import Dataset
from core_jax.io.tables import write_table
from data_prep.dataset.sources import FeatureFileSource
from data_prep.prepare import prepare_dataset
from morp_jax.task import Moments
from vidsift.cli import main
from vidsift.config import load_config
from vidsift.task_registry import TASK_REGISTRY
from vidsift.training import train_and_evaluate
from vqa_jax.task import QA

OBJECT_NAMES = ["cat", "dog", "owl", "fox"]
TINY_DETR_OPTIONS = {"width": 16, "heads": 2, "queries": 4, "decoder_layers": 1}
TINY_DETR_BASELINE_OPTIONS = TINY_DETR_OPTIONS | {"feed_forward_width": 16, "encoder_layers": 1}
TINY_MODEL_OPTIONS = {
    "span": {"members": 2, "width": 8},
    "simbase": {"fusion_width": 24, "width": 8, "levels": 2},
    "detr": TINY_DETR_OPTIONS,
    "moment_detr": TINY_DETR_BASELINE_OPTIONS,
    "qd_detr": TINY_DETR_BASELINE_OPTIONS | {"fusion_layers": 1},
    "tan2d": {"fusion_width": 8, "width": 8, "layers": 1, "kernel_size": 3},
    "vslnet": {"width": 8, "heads": 2, "layers": 1, "kernel_size": 3},
    "attend": {"members": 2, "width": 16},
    "e_mn": {"width": 8, "hops": 2, "memories": 20},
    "e_vqa": {"word_width": 6, "width": 8, "joint_width": 10},
    "e_sa": {"word_width": 6, "width": 8, "attention_width": 5},
    "e_ss": {"input_width": 6, "width": 8},
    "retrieval": {},
}


def write_learnable_dataset(directory, task, seed=0, val_fraction=0.0, encoder=None, fps=None):
    """Prepares a dataset of 24 training and 9 test videos in `directory`, and returns its path.

    Each video has 6 to 12 frames at 1 fps, shows one object and then another, and has two labels.
    The source files stay beside the dataset: `train.csv`, `test.csv`, `durations.csv`, `features/`.
    """
    rng = np.random.default_rng(seed)
    features_directory = directory / "features"
    features_directory.mkdir(parents=True)
    columns = ("start", "end", "query") if task == "moments" else ("question", "answer")
    split_paths = {}
    durations = []
    for split_name, video_count in (("train", 24), ("test", 9)):
        rows = []
        for index in range(video_count):
            video_id = f"{split_name}{seed}-{index}"
            frame_count = int(rng.integers(6, 13))
            boundary = int(rng.integers(2, frame_count - 1))
            first_class, last_class = rng.permutation(4)[:2]
            frame_classes = np.where(np.arange(frame_count) < boundary, first_class, last_class)
            features = np.eye(8)[frame_classes] + 0.05 * rng.normal(size=(frame_count, 8))
            np.save(features_directory / video_id, features)
            durations.append((video_id, frame_count))
            first_name = OBJECT_NAMES[first_class]
            last_name = OBJECT_NAMES[last_class]
            if task == "moments":
                rows.append((video_id, 0, boundary, f"a {first_name}"))
                rows.append((video_id, boundary, frame_count, f"there is a {last_name}"))
            else:
                rows.append((video_id, "what comes first", first_name))
                rows.append((video_id, "and what at the end", last_name))
        split_paths[split_name] = directory / f"{split_name}.csv"
        write_table(split_paths[split_name], ("video", *columns), rows)
    write_table(directory / "durations.csv", ("video", "duration"), durations)
    return prepare_dataset(
        TASK_REGISTRY[task].annotation_reader,
        split_paths,
        {"video": FeatureFileSource(features_directory, encoder, fps)},
        directory / "data",
        duration_paths=directory / "durations.csv",
        text_encoder="words",
        val_fraction=val_fraction,
    ).path


def prepare_modified_dataset(dataset_path, directory, get_cell_updates, *flags):
    """Prepares a dataset of `write_learnable_dataset` again, and returns the new path.

    Args:
        dataset_path: The original dataset.
        directory: Receives the modified annotation files and the new dataset.
        get_cell_updates: Returns the cells to add to or replace in an annotation row.
        *flags: Further flags of `vidsift prepare`. They replace default flags of the same name.
    """
    source_directory = dataset_path.parent
    arguments = [f"--durations={source_directory}/durations.csv", f"--out={directory}/data"]
    for split_name in ("train", "test"):
        with (source_directory / f"{split_name}.csv").open() as file:
            rows = [row | get_cell_updates(row) for row in csv.DictReader(file)]
        split_path = directory / f"{split_name}.csv"
        write_table(split_path, list(rows[0]), [row.values() for row in rows])
        arguments.append(f"--split={split_name}={split_path}")
    default_flags = {"--features": source_directory / "features", "--text-encoder": "words"}
    flag_names = {flag.partition("=")[0] for flag in flags}
    arguments += [
        f"{name}={value}" for name, value in default_flags.items() if name not in flag_names
    ]
    assert main(["prepare", Dataset(dataset_path).metadata.task, *arguments, *flags]) == 0
    return directory / "data"


def make_tiny_overrides(spec, dataset_path, **overrides):
    """Returns overrides that make the built-in config `spec` tiny. `a__b` stands for `a.b`."""
    model_options = TINY_MODEL_OPTIONS[load_config(spec).model.name]
    return {
        "data": str(dataset_path),
        "epochs": 2,
        "clips": 8,
        "batch_size": 16,
        "devices": 1,
        **{f"model.{name}": value for name, value in model_options.items()},
        **{name.replace("__", "."): value for name, value in overrides.items()},
    }


def train_tiny_run(spec, dataset_path, workdir, **overrides):
    """Trains the config `spec` with `make_tiny_overrides`, and returns its metrics by split."""
    config = load_config(spec, make_tiny_overrides(spec, dataset_path, **overrides))
    return train_and_evaluate(config, workdir)


def read_test_predictions(workdir):
    """Returns the records of a run's predictions for the test split."""
    lines = (workdir / "predictions/test.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def make_random_batch(video_slots, mask=None, clip_count=8, word_count=4, seed=0):
    """Returns a batch with one label for each of `video_slots`, and padded videos and texts."""
    rng = np.random.default_rng(seed)
    label_count = len(video_slots)
    video_count = max(video_slots) + 1
    clip_mask = np.arange(clip_count) < rng.integers(2, clip_count + 1, (video_count, 1))
    word_mask = np.arange(word_count) < rng.integers(1, word_count + 1, (label_count, 1))
    token_rng = np.random.default_rng(seed)
    return Batch(
        clips=rng.standard_normal((video_count, clip_count, 6), np.float32) * clip_mask[..., None],
        clip_mask=clip_mask,
        seconds=np.full(video_count, 20, np.float32),
        video_id=np.arange(video_count, dtype=np.int32),
        video=np.array(video_slots, np.int32),
        label_id=np.arange(label_count, dtype=np.int32),
        mask=np.ones(label_count, bool) if mask is None else np.array(mask, bool),
        words=rng.integers(1, 10, (label_count, word_count), np.int32) * word_mask,
        sentence=rng.standard_normal((label_count, 5), np.float32),
        tokens=token_rng.standard_normal((label_count, word_count, 5), np.float32),
        token_mask=word_mask,
        target={
            "windows": np.sort(rng.random((label_count, 1, 2), np.float32)),
            "answer": rng.integers(3, size=label_count, dtype=np.int32),
        },
    )


def make_tiny_model(name):
    """Returns the built-in model `name` at its tiny size, for 10 words and, in QA, 3 answers."""
    if name in Moments.models:
        return Moments.models[name](10, **TINY_MODEL_OPTIONS[name])
    return QA.models[name](10, 3, **TINY_MODEL_OPTIONS[name])


def make_random_variables(model, batch):
    """Returns variables without zeros, which could hide a layer that is connected incorrectly."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch)
    variables = jax.tree.map(lambda x: 0.4 * rng.standard_normal(x.shape, np.float32), shapes)
    if "stats" in variables:  # A variance must be positive.
        variables["stats"] = jax.tree.map(np.abs, variables["stats"])
    return variables


def assert_close(actual, expected, tolerance=1e-5):
    """Compares two pytrees, with `tolerance` as both the relative and the absolute tolerance."""
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), actual, expected
    )
