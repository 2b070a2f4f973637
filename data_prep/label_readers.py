"""The annotation reader and the prediction reader of each task.

This module joins `data_prep.annotations` and `data_prep.predictions`. It does not import JAX, so
`vidsift score` starts quickly.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from core_jax.schema import Label, Moment, Pair, Qid
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.annotations.columns import ColumnOverrides
from data_prep.annotations.moments import MOMENT_ROLES, read_moment_annotations
from data_prep.annotations.options import OPTION_COLUMN_ROLE
from data_prep.annotations.qa import QA_ROLES, read_qa_annotations
from data_prep.predictions.matching import PREDICTION_QID_ROLE, PREDICTION_VIDEO_ROLE
from data_prep.predictions.moments import MOMENT_PREDICTION_ROLES, read_moment_predictions
from data_prep.predictions.qa import QA_PREDICTION_ROLES, read_qa_predictions


class AnnotationReader(NamedTuple):
    """The functions that read one task's annotation files and prediction files.

    Attributes:
        task_name: "moments" or "qa".
        label_type: The class of the task's labels.
        read_annotations: A function `(path, split, allow_unlabeled, overrides)` that returns the
            labels in file order, and the rejected rows. See `read_moment_annotations`.
        needs_duration: Whether a label requires the duration of its video.
        read_predictions: A function `(path, truth, normalize_answer, overrides)` that returns each
            label's prediction by qid, in the form that the task's evaluator scores.
        annotation_roles: The roles that `--column` can assign in an annotation file.
        prediction_roles: The roles that `--column` can assign in a prediction file.
    """

    task_name: str
    label_type: type[Label]
    read_annotations: Callable[..., AnnotationSet]
    needs_duration: bool
    read_predictions: Callable[..., dict[Qid, Any]]
    annotation_roles: tuple[str, ...] = ()
    prediction_roles: tuple[str, ...] = ()

    def bind_columns(self, overrides: ColumnOverrides) -> AnnotationReader:
        """Returns a reader that applies `overrides`, the `--column` options, to every file."""
        return self._replace(
            read_annotations=functools.partial(self.read_annotations, overrides=overrides),
            read_predictions=functools.partial(self.read_predictions, overrides=overrides),
        )


MOMENT_READER = AnnotationReader(
    task_name="moments",
    label_type=Moment,
    read_annotations=read_moment_annotations,
    needs_duration=True,
    read_predictions=read_moment_predictions,
    annotation_roles=tuple(MOMENT_ROLES),
    prediction_roles=(PREDICTION_QID_ROLE, PREDICTION_VIDEO_ROLE, *MOMENT_PREDICTION_ROLES),
)
QA_READER = AnnotationReader(
    task_name="qa",
    label_type=Pair,
    read_annotations=read_qa_annotations,
    needs_duration=False,
    read_predictions=read_qa_predictions,
    annotation_roles=(*QA_ROLES, OPTION_COLUMN_ROLE),
    prediction_roles=(PREDICTION_QID_ROLE, PREDICTION_VIDEO_ROLE, *QA_PREDICTION_ROLES),
)
