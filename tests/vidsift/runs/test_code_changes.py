"""Tests which of vidsift's files a run records, and how changes are described."""

import pytest

import vidsift.training  # noqa: F401  # The root of the recorded imports.
from vidsift.runs.code_changes import compute_builtin_code_digests, format_changed_files
from vidsift.task_registry import get_task_class


@pytest.mark.parametrize(
    ("task_name", "model_name", "expected_files", "unused_files"),
    [
        (
            "moments",
            "detr",
            ["morp_jax/models/detr.py", "morp_jax/models/__init__.py", "morp_jax/task.py"],
            ["morp_jax/models/simbase.py", "morp_jax/methods/sift.py", "vqa_jax/task.py"],
        ),
        (
            "qa",
            "e_mn",
            ["vqa_jax/models/e_mn.py", "vqa_jax/models/__init__.py", "vqa_jax/task.py"],
            ["vqa_jax/models/e_ss.py", "vqa_jax/methods/self_paced.py", "morp_jax/task.py"],
        ),
    ],
)
def test_builtin_code_digests_cover_only_used_components(
    task_name, model_name, expected_files, unused_files
):
    task_class = get_task_class(task_name)
    task = object.__new__(task_class)  # Only the class and its registries are read.
    digests = compute_builtin_code_digests(task, task_class.models[model_name])
    assert digests.keys() >= {*expected_files, "core_jax/training/loop.py", "vidsift/training.py"}
    assert digests.keys().isdisjoint([*unused_files, "vidsift/__init__.py"])
    unrelated_packages = ("vidsift/inference/", "vidsift/serve/", "vidsift/sweep/")
    assert not [name for name in digests if name.startswith(unrelated_packages)]


def test_format_changed_files_lists_user_files_first():
    changed_files = dict.fromkeys(["core_jax/step.py", "code/nets/mean.py"], "")
    assert format_changed_files(changed_files) == "nets/mean.py, core_jax/step.py"


def test_format_changed_files_summarizes_another_layout():
    changed_files = dict.fromkeys(["core_jax/step.py", "core_jax/loop.py", "code/net.py"], "")
    assert format_changed_files(changed_files) == "net.py, vidsift itself (another version)"
