"""Defines `Task`, the interface between a prediction problem and the shared trainer.

A task reads the labels of `vidsift prepare moments` or `vidsift prepare qa`. It says what a model
learns from them, how model outputs become predictions, and how predictions are scored.
"""

import abc
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Float

from core_jax.audit import Audit
from core_jax.batch import Batch
from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.evaluator import Evaluator, PredictionsByQid
from core_jax.schema import DatasetMetadata
from core_jax.splits.question_clips import crop_to_clips

DEFAULT_CLIP_COUNT = 50


@runtime_checkable
class Untrained(Protocol):
    """A training-free model. It has no weights, and reads a split directly instead of batches."""

    def equip(
        self, task: Any, metadata: DatasetMetadata, background: Callable[[], np.ndarray]
    ) -> Any:
        """Returns a copy of `task` that holds whatever `decode` needs. The run stores it.

        Args:
            task: The result of `Task.from_config`.
            metadata: How the dataset's features were computed.
            background: Returns the `[texts, text_width]` embeddings of a varied set of reference
                texts, against which the model can calibrate similarities.
        """

    def decode(self, task: Any, split: Split) -> Any:
        """Returns predictions for the labels of `split`, in the form that `task.ranked` takes."""


class Task(Evaluator, abc.ABC):
    """The base class of a task. Set `config.task` to a subclass to use it.

    A subclass must set `name` and define `targets` and `per_label`. The other methods have
    defaults. This task treats each answer as a number:

    ```python
    class Counting(Task):
        name = "qa"
        headline = "within_half"

        def targets(self, split):
            return {"count": np.float32([label.answer for label in split.labels])}

        @classmethod
        def per_label(cls, labels, predictions):
            errors = [predictions[label.qid] - float(label.answer) for label in labels]
            return 100.0 * (np.abs(errors) < 0.5)
    ```

    A run calls the methods in this order:

    1. Setup: `fit` creates the task from the training labels.
    2. Training: `for_training` and `targets` produce the examples. `learn` then fits anything that
       is not part of the model.
    3. Prediction: `for_prediction` produces the inputs. `decode` runs on the devices after the
       model, and `ranked` converts its results on the host.
    4. Output: `build_prediction_record` makes each line of a predictions file, and the methods of
       `Evaluator` score it.

    To keep state, such as an answer vocabulary, make the task a dataclass. Its fields are stored
    with the run: a field named `arrays` with the weights, and every other field as JSON.

    Attributes:
        name: The `vidsift prepare` task whose labels this task reads, "moments" or "qa".
        models: The Flax modules that `config.model.name` can select by a string.
        losses: The loss functions that `config.loss.name` can select by a string.
        methods: The training methods that `config.method.name` can select, besides "plain".
        resample_to_fixed_length: Whether every video is resampled to the same number of clips. If
            False, a video with fewer feature rows is padded.
        output_contract: What a model must return. The error for an invalid output ends with it.
        stored_keys: Maps a dataclass field to its key in the run's `inputs.json`, so that a field
            can be renamed without changing the file. A field that is not listed is stored under
            its own name.
    """

    name: ClassVar[str]
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    losses: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    methods: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    resample_to_fixed_length: ClassVar[bool] = False
    output_contract: ClassVar[str] = (
        "A model returns its prediction, a tuple that starts with it, or a dict that has it as "
        "`prediction`. The prediction's first axis has one row for each label."
    )
    stored_keys: ClassVar[Mapping[str, str]] = {}

    # Setup.

    @classmethod
    def fit(cls, train: Split, config: Any) -> Task:
        """Returns the task with its fields computed from the training data.

        Args:
            train: The training split.
            config: The run's config, as nested mappings.
        """
        return cls()

    @classmethod
    def from_config(cls, config: Any) -> Task:
        """Returns the task for an `Untrained` model, which has a `config` but no training split."""
        return cls()

    def merge_pretrained_task(self, pretrained: Task) -> Task:
        """Returns the task for fine-tuning weights that were trained with the task `pretrained`.

        Override this if the weights depend on the task's fields, such as the order of the answers.
        """
        return self

    def select_clip_count(self, train: Split) -> int:
        """Returns the number of clips for each video of `train`, if `config.clips` is 0."""
        return DEFAULT_CLIP_COUNT

    def get_model_sizes(self) -> dict[str, int]:
        """Returns sizes, such as `answers`, that are passed to model fields of the same names."""
        return {}

    # Training.

    def for_training(self, train: Split, rng: np.random.Generator) -> Split:
        """Returns the split that the model trains on. By default, questions get only their clips.

        If the result has other labels than `train`, its `origin` must map them back.

        Args:
            train: The training split.
            rng: The source of any randomness, seeded from `config.seed`.
        """
        return crop_to_clips(train)

    @abc.abstractmethod
    def targets(self, split: Split) -> dict[str, Any]:
        """Returns the arrays that the loss reads from `batch.target`.

        Args:
            split: The result of `for_training`.

        Returns:
            NumPy arrays or `Ragged` tables by name, each with one row for each label. The optional
            target `weight` scales each label's loss, and a label of weight 0 is not trained on.
        """

    def compute_class_probabilities(self, outputs: Any) -> Float[Array, "*members labels classes"]:
        """Returns the distribution that `mean_teacher` and `elr` compare between predictions.

        A class must mean the same in every prediction for a label. By default, the result is the
        softmax of the prediction in `outputs`. It runs inside the train step.

        Raises:
            UserError: If the prediction is not an array of logits.
        """
        logits = get_prediction(outputs)
        if getattr(logits, "ndim", 0) < 2:
            raise UserError(
                "this method needs logits of shape [labels, classes]. For another prediction, "
                f"define {type(self).__name__}.compute_class_probabilities."
            )
        return jax.nn.softmax(logits)

    def learn(
        self, train: Split | None, preprocessor: Preprocessor, metadata: DatasetMetadata
    ) -> Task:
        """Returns the task with anything that it fits besides the model, in its field `arrays`.

        Args:
            train: The labels that were trained on together with their videos, or None if there are
                none, as in a run without visual input.
            preprocessor: The run's input transformations.
            metadata: How the dataset's features were computed.
        """
        return self

    # Prediction.

    def partition_split(self, split: Split) -> list[Split]:
        """Returns `split` in parts of consecutive labels, which are predicted one at a time.

        Override this to bound the size of what `for_prediction` returns.
        """
        return [split]

    def for_prediction(self, split: Split, preprocessor: Preprocessor) -> Split:
        """Returns the split that the model is run on. By default, questions get only their clips.

        If the result has other labels than `split`, such as one for each chunk of a long video,
        `ranked` must merge them into one result for each label of its `origin`.

        Args:
            split: The labels to predict.
            preprocessor: The run's input transformations.
        """
        return crop_to_clips(split)

    def decode(self, outputs: Any) -> Any:
        """Returns a pytree of arrays, with one row for each label, from the model's `outputs`.

        It runs inside the compiled inference step, so it must be traceable by JAX.
        """
        return get_prediction(outputs)

    def validate_outputs(self, outputs: Any, batch: Batch) -> None:
        """Raises `ValueError` if a user's model has `outputs` that do not suit `batch`.

        It is traced once before training, for the mistakes that `decode` cannot detect.
        """

    def ranked(self, decoded: Any, split: Split) -> list[Any]:
        """Returns each label's prediction as a JSON value. A list of candidates is best first.

        Args:
            decoded: The results of `decode` for all labels of `split`, as NumPy arrays.
            split: The result of `for_prediction`.
        """
        return decoded.tolist()

    # Output files and metrics. `Evaluator` has the scoring methods.

    def build_prediction_record(self, label: Any, ranked: Any) -> dict[str, Any]:
        """Returns the line of a predictions file for `label` and its entry of `ranked`.

        `extract_prediction` must be able to read the prediction back from it.
        """
        return {
            "qid": label.qid,
            "video": label.video,
            label.TEXT_COLUMN: label.text,
            self.prediction_key: ranked,
        }

    def collect_predictions(self, labels: Sequence[Any], ranked: Sequence[Any]) -> PredictionsByQid:
        """Returns the `ranked` results of `labels` by qid, as if read from a predictions file."""
        return {
            label.qid: self.extract_prediction(self.build_prediction_record(label, prediction))
            for label, prediction in zip(labels, ranked)
        }

    def build_submissions(self, labels: Sequence[Any], ranked: Sequence[Any]) -> dict[str, Any]:
        """Returns the content of additional JSON files for leaderboards, by file name suffix.

        Args:
            labels: The labels of a split.
            ranked: Their predictions, as the method `ranked` returns them.
        """
        return {}

    def compute_score_limits(self, labels: Sequence[Any]) -> dict[str, float]:
        """Returns upper bounds on the scores that any model of this run can reach on `labels`.

        They are reported beside the metrics. An example is the answer vocabulary's coverage.
        """
        return {}

    def evaluate_retrieval(
        self,
        split: Split,
        preprocessor: Preprocessor,
        metadata: DatasetMetadata,
        predict_split: Callable[[Split], list],
    ) -> dict[str, float]:
        """Returns the metrics of corpus retrieval, in which each text searches all videos.

        Args:
            split: The queries and the videos.
            preprocessor: The run's input transformations.
            metadata: How the dataset's features were computed.
            predict_split: Runs the model on a split, and returns the result of `ranked`.

        Raises:
            UserError: If the task does not support retrieval, which is the default.
        """
        raise UserError("--retrieval is for runs of moments")

    # Label noise.

    def build_audit_columns(self, split: Split, audit: Audit) -> list[dict[str, Any]]:
        """Returns each label's task-specific cells of `audit.csv`, which follow its text.

        Args:
            split: The training split.
            audit: The method's noise scores and actions for the labels of `split`.
        """
        return [{} for _ in split.labels]

    @staticmethod
    def spoil(split: Split, rate: float, rng: np.random.Generator) -> tuple[Split, np.ndarray]:
        """Injects synthetic label noise that imitates an automatic labeler.

        Args:
            split: The split to corrupt.
            rate: The noise rate, from `config.labels.spoil`.
            rng: The source of randomness.

        Returns:
            The corrupted split, and a mask of the labels that no longer match their videos.

        Raises:
            UserError: If the task defines no noise model, which is the default.
        """
        raise UserError("config.labels.spoil needs a task that defines `spoil`")


def get_prediction(outputs: Any) -> Any:
    """Returns the prediction among a model's `outputs`.

    It is the entry or attribute named `prediction`, the first element of a plain tuple or list, or
    else `outputs` itself.

    Raises:
        UserError: If `outputs` is a mapping without the key "prediction".
    """
    if isinstance(outputs, Mapping):
        if "prediction" not in outputs:
            raise UserError(f"the model returns {', '.join(outputs)}: call its answer `prediction`")
        return outputs["prediction"]
    if type(outputs) in (tuple, list):  # A named tuple, such as `Candidates`, is not unpacked.
        return outputs[0]
    return getattr(outputs, "prediction", outputs)


def resolve_component(
    section: str, settings: Mapping[str, Any], registry: Mapping[str, Callable[..., Any]]
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Returns the model, loss or method that a config section selects, and its arguments.

    Args:
        section: The name of the section, such as "model", for error messages.
        settings: The section. Its `name` is a key of `registry` or the user's own callable, and
            its other fields are keyword arguments.
        registry: The built-in components by name.

    Raises:
        UserError: If the name is unknown, or the component does not accept the arguments.
    """
    arguments = dict(settings)
    name = arguments.pop("name")
    if not callable(name) and name not in registry:
        raise UserError(
            f"config.{section}.name: no {section} called {name!r}; use {', '.join(registry)}"
        )
    component = name if callable(name) else registry[name]
    try:
        inspect.signature(component).bind_partial(**arguments)
    except TypeError as error:
        raise UserError(
            f"config.{section} does not suit {getattr(name, '__name__', name)}: {error}"
        ) from None
    return component, arguments
