"""The registry of built-in tasks, which lets other modules avoid branching on a task's name.

A task's class and report module are imported on demand, so importing this module loads no JAX.
"""

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from core_jax.evaluator import Evaluator
from core_jax.schema import Label
from data_prep.label_readers import MOMENT_READER, QA_READER, AnnotationReader
from morp_jax.highlights.metrics import HighlightEvaluator
from morp_jax.metrics import MomentEvaluator
from vqa_jax.metrics import QAEvaluator

if TYPE_CHECKING:
    from core_jax.task import Task


class TaskSpec(NamedTuple):
    """A built-in task.

    Attributes:
        title: The task's name in reports.
        plural_label_name: The noun for its labels in messages, such as `queries`.
        query_command: The `vidsift` command that queries one of its runs.
        annotation_reader: The reader of its annotation and prediction files.
        evaluator_class: The class that scores its predictions and selects a sweep's columns.
        task_class_path: The `module:Class` of the `Task` that trains it.
        report_module_name: The module that renders its labels in a report.
    """

    title: str
    plural_label_name: str
    query_command: str
    annotation_reader: AnnotationReader
    evaluator_class: type[Evaluator]
    task_class_path: str
    report_module_name: str


TASK_REGISTRY = {
    "moments": TaskSpec(
        title="Moment retrieval",
        plural_label_name="queries",
        query_command="find",
        annotation_reader=MOMENT_READER,
        evaluator_class=MomentEvaluator,
        task_class_path="morp_jax.task:Moments",
        report_module_name="vidsift.report.moments",
    ),
    "qa": TaskSpec(
        title="Video-QA",
        plural_label_name="questions",
        query_command="ask",
        annotation_reader=QA_READER,
        evaluator_class=QAEvaluator,
        task_class_path="vqa_jax.task:QA",
        report_module_name="vidsift.report.qa",
    ),
}
# The report module for labels that select another evaluator than their task's.
REPORT_MODULE_OVERRIDES: dict[type[Evaluator], str] = {
    HighlightEvaluator: "vidsift.report.highlights"
}


def get_task_name(task: Any) -> str:
    """Returns the registry key for `task`, which is such a key or the user's `Task` subclass.

    The `name` of a subclass is the built-in task whose labels it reads. Without one, it is "".
    """
    return task if isinstance(task, str) else getattr(task, "name", "")


def get_task_class(task: Any) -> type[Task]:
    """Returns the `Task` subclass for `task`, which is a registry key or such a subclass."""
    if isinstance(task, str):
        return pkgutil.resolve_name(TASK_REGISTRY[task].task_class_path)
    return task


def get_evaluator_class(task: Any) -> type[Evaluator]:
    """Returns the evaluator for the registry key `task`. A `Task` subclass is its own evaluator."""
    return TASK_REGISTRY[task].evaluator_class if isinstance(task, str) else task


def get_report_module(task: str, labels: Sequence[Label] = ()) -> Any:
    """Returns the module that renders `labels` of the built-in `task` in a report."""
    task_spec = TASK_REGISTRY[task]
    evaluator_class = task_spec.evaluator_class.select_evaluator(labels)
    module_name = REPORT_MODULE_OVERRIDES.get(evaluator_class, task_spec.report_module_name)
    return pkgutil.resolve_name(module_name)


def get_task_title(task: str) -> str:
    """Returns the title of a built-in `task`, or the class name of one stored as `module:Class`."""
    return TASK_REGISTRY[task].title if task in TASK_REGISTRY else task.rpartition(":")[2]
