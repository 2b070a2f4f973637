"""Tests how a run stores the fields of its task."""

import dataclasses
from types import SimpleNamespace
from typing import ClassVar

import pytest

from core_jax.data.preprocessing import Preprocessor
from core_jax.schema import DatasetMetadata, StreamMetadata
from morp_jax.task import Moments
from vidsift.runs.directory import RunDirectory
from vidsift.runs.loading import StoredRun, TrainedRun
from vqa_jax.task import QA

METADATA = DatasetMetadata("qa", (StreamMetadata("video", 2),), "words", 0)


@dataclasses.dataclass(frozen=True)
class ExtendedQA(QA):
    """A user's subclass, with a field that has no entry in `stored_keys`."""

    temperature: float = 1.0


@dataclasses.dataclass(frozen=True)
class RenamedFieldQA(QA):
    temperature: float = 1.0

    stored_keys: ClassVar = {**QA.stored_keys, "temperature": "tau"}


@dataclasses.dataclass(frozen=True)
class StaleKeyQA(QA):
    stored_keys: ClassVar = {**QA.stored_keys, "temperature": "tau"}


def save_task(task, directory):
    """Saves a run of `task` without weights, and returns the task's part of `inputs.json`."""
    predictor = SimpleNamespace(task=task, preprocessor=Preprocessor.create_identity(METADATA))
    run = RunDirectory(directory)
    TrainedRun(predictor, {}, frozenset()).save_model(run)
    return run.read_inputs()["task"]


def load_task(task_class, stored_fields):
    stored_run = StoredRun({}, METADATA, stored_fields, None, {}, frozenset(), frozenset())
    return stored_run.create_task(task_class)


@pytest.mark.parametrize(
    ("task", "expected_keys"),
    [
        (
            Moments(),
            "ranking windows overlap timed rated clip_seconds view whole clips_per_moment arrays",
        ),
        (
            QA(["cat"]),
            "answers grounds learns_evidence chunk_seconds max_unchunked_seconds allowed_classes",
        ),
    ],
)
def test_save_model_keeps_the_stored_keys_of_builtin_tasks(task, expected_keys, tmp_path):
    assert list(save_task(task, tmp_path)) == expected_keys.split()


@pytest.mark.parametrize(
    ("task_class", "expected_key"), [(ExtendedQA, "temperature"), (RenamedFieldQA, "tau")]
)
def test_task_field_round_trips_under_its_stored_key(task_class, expected_key, tmp_path):
    stored_fields = save_task(task_class(["cat"], temperature=0.5), tmp_path)
    assert stored_fields[expected_key] == 0.5
    assert load_task(task_class, stored_fields).temperature == 0.5


def test_save_model_rejects_a_stored_key_without_a_field(tmp_path):
    with pytest.raises(TypeError, match="not fields of the class: temperature"):
        save_task(StaleKeyQA(["cat"]), tmp_path)
