"""Saves and loads the model of a finished run or an export, and evaluates it on datasets.

`read_stored_run` reads a run's files without importing any user code. `load_run` also builds the
task and the model, and returns a `TrainedRun` that can predict.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Dataset, Split
from core_jax.distributed.initialization import is_primary_host
from core_jax.errors import UserError
from core_jax.evaluator import score_labels
from core_jax.io import files
from core_jax.schema import DatasetMetadata, require_same_inputs
from core_jax.splits.leaks import find_leaked_videos
from core_jax.step import Variables
from core_jax.task import Task
from core_jax.training.checkpoints import load_weights, save_weights
from core_jax.training.predictor import Predictor
from vidsift.runs.code_changes import find_changed_files, format_changed_files
from vidsift.runs.directory import RUN_RECOVERY_HINT, RunDirectory
from vidsift.runs.migrations import get_unrecorded_inherited_fields, migrate_inputs
from vidsift.runs.model_adapters import ModelAdapter, create_model_adapter
from vidsift.runs.source_digests import compute_source_digest
from vidsift.runs.user_code import StoredUserCode
from vidsift.scoring import write_per_label_scores
from vidsift.sharing.directory import EXPORT_RECOVERY_HINT, ExportDirectory, open_model_directory
from vidsift.sharing.encoders import list_encoder_names, locate_encoders
from vidsift.sharing.weights import load_safetensors
from vidsift.task_registry import get_task_class

TASK_ARRAYS_KEY = "task"  # The key of the task's `arrays` in the weights file.

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A model with its weights, and a record of the videos that it was trained on.

    Attributes:
        predictor: The model with its task, preprocessor and devices.
        variables: The model's weights. Empty for a training-free model.
        training_video_ids: The videos that this run, or a run that it started from, trained on.
        user_code_context: Returns a context in which the run's stored user code can be imported.
            User code may import lazily, so the model and the task are called inside it.
        training_video_digests: The content digests of the videos in `training_video_ids`.
    """

    predictor: Predictor
    variables: Variables
    training_video_ids: frozenset[str]
    user_code_context: Callable[[], contextlib.AbstractContextManager[None]] = (
        contextlib.nullcontext
    )
    training_video_digests: frozenset[str] = frozenset()

    @property
    def metadata(self) -> DatasetMetadata:
        """The metadata of the dataset that the run was trained on."""
        return self.predictor.metadata

    @functools.cached_property
    def model_adapter(self) -> ModelAdapter:
        """The adapter through which every prediction of the run is computed."""
        return create_model_adapter(self.predictor, self.variables)

    @functools.cached_property
    def uses_word_embeddings(self) -> bool:
        """Whether the model has learned word embeddings, or the dataset has no text embeddings."""
        if not self.metadata.text_width:
            return True
        leaves = jax.tree.leaves_with_path(self.variables)
        return any("['words']" in jax.tree_util.keystr(path) for path, _ in leaves)

    def with_task(self, task: Task) -> TrainedRun:
        """Returns a run with the same weights that predicts through `task`. It compiles again."""
        original = self.predictor
        predictor = Predictor(original.config, task, original.preprocessor, original.metadata)
        return dataclasses.replace(self, predictor=predictor)

    def rank_predictions(self, split: Split, pad_shapes: bool = False) -> list[Any]:
        """Returns the ranked predictions for each label of `split`, as the task's `ranked` does.

        Args:
            split: The labels to predict, with their features.
            pad_shapes: Whether to round array shapes up, so that queries share a compilation.
        """
        task = self.predictor.task
        ranked_predictions = []
        with self.user_code_context():
            for partition in task.partition_split(split):
                decoded, model_split = self.model_adapter.decode_split(partition, pad_shapes)
                ranked_predictions.extend(task.ranked(decoded, model_split))
        return ranked_predictions

    def evaluate_dataset(
        self,
        dataset: Dataset,
        splits: Sequence[str] = (),
        output_run: RunDirectory | None = None,
        extra_splits: Sequence[Split] = (),
        include_retrieval: bool = False,
    ) -> dict[str, dict[str, Any]]:
        """Predicts and scores splits of `dataset`.

        Args:
            dataset: A dataset that was prepared in the same way as the run's own.
            splits: The names of the splits to evaluate. If empty, all except `train`.
            output_run: The directory to which the primary host writes the predictions, the
                per-label scores and the metrics. If None, nothing is written.
            extra_splits: Further splits to evaluate, which are not stored in `dataset`.
            include_retrieval: Whether to add the metrics of searching all videos of a split for
                each of its texts.

        Returns:
            The metrics by split name. A split without ground truth is predicted but has no entry.

        Raises:
            UserError: If `dataset` has other encoders or features than the run was trained on.
        """
        run_metadata = locate_encoders(self.metadata, list_encoder_names(dataset.metadata))
        require_same_inputs(run_metadata, dataset.metadata, f"cannot evaluate on {dataset.path}")
        if not is_primary_host():
            output_run = None
        split_names = splits or [name for name in dataset.split_names if name != "train"]
        metrics = {}
        for split in itertools.chain(map(dataset.split, split_names), extra_splits):
            self._warn_about_unknown_words(split)
            _warn_about_rejected_labels(split)
            with self.user_code_context():
                ranked = self.rank_predictions(split)
                if output_run:
                    self._write_predictions(output_run, split, ranked)
                if not split.has_ground_truth:
                    logger.info("%s has no labels, so no metrics", split.name)
                    continue
                metrics[split.name] = self._score_split(
                    split, ranked, output_run, include_retrieval
                )
        if output_run:
            files.write_json(output_run.metrics_path, metrics)
        return metrics

    def save_model(self, run: RunDirectory) -> None:
        """Writes `inputs.json` and the weights file to `run`. `read_stored_run` reads them."""
        task_fields = _serialize_task(self.predictor.task)
        weights = dict(self.variables)
        if task_fields.get("arrays"):
            weights[TASK_ARRAYS_KEY] = task_fields.pop("arrays")
        inputs = {
            "task": task_fields,
            "preprocessor": self.predictor.preprocessor.to_json(),
            "videos": sorted(self.training_video_ids),
            "digests": sorted(self.training_video_digests - {""}),
        }
        run.write_inputs(inputs)
        save_weights(run.weights_path, weights)

    def _score_split(
        self,
        split: Split,
        ranked: Sequence[Any],
        output_run: RunDirectory | None,
        include_retrieval: bool,
    ) -> dict[str, Any]:
        """Returns the metrics of `ranked`, and writes each label's scores to `output_run`."""
        task = self.predictor.task
        predictions = task.collect_predictions(split.labels, ranked)
        metrics = score_labels(task, split.scored_labels, predictions)
        metrics |= task.compute_score_limits(split.labels)
        if include_retrieval:
            metrics |= task.evaluate_retrieval(
                split, self.predictor.preprocessor, self.metadata, self.rank_predictions
            )
        if self.variables and not (self.training_video_ids or self.training_video_digests):
            logger.warning("%s: the model has no record of the videos it trained on", split.name)
        else:
            metrics["seen_in_training"] = self._measure_leakage(split)
        if output_run:
            scores_path = output_run.get_scores_path(split.name)
            with output_run.output_files.replace_file(scores_path) as path:
                write_per_label_scores(path, type(task), split.scored_labels, predictions)
        return metrics

    def _write_predictions(self, run: RunDirectory, split: Split, ranked: Sequence[Any]) -> None:
        """Writes `ranked` as JSON Lines, and in the formats of the task's official scorers."""
        task = self.predictor.task
        path = run.get_predictions_path(split.name)
        with run.output_files.replace_file(path):
            files.write_jsonl(path, map(task.build_prediction_record, split.labels, ranked))
        for suffix, content in task.build_submissions(split.scored_labels, ranked).items():
            with run.output_files.replace_file(path.with_suffix(suffix)) as submission_path:
                files.write_json(submission_path, content)

    def _measure_leakage(self, split: Split) -> float:
        """Returns the percentage of labels whose video, or a copy of it, was trained on."""
        leaked_videos = find_leaked_videos(
            split.get_digests(), self.training_video_ids, self.training_video_digests
        )
        if leaked_videos:
            logger.warning(
                "%s: %d of its %d videos (such as %s) were trained on, by this run or the one it "
                "started from, so its scores are too high",
                split.name,
                len(leaked_videos),
                len(split.video_ids),
                min(leaked_videos),
            )
        is_leaked = [label.video in leaked_videos for label in split.labels]
        return round(100 * float(np.mean(is_leaked)), 2)

    def _warn_about_unknown_words(self, split: Split) -> None:
        """Logs a warning if a text of `split` has no content word in the run's vocabulary."""
        if not self.uses_word_embeddings:
            return
        unknown_texts = []
        for text in {label.text for label in split.labels}:
            _, has_known_word = self.predictor.preprocessor.find_unknown_words(text)
            if not has_known_word:
                unknown_texts.append(text)
        if unknown_texts:
            logger.warning(
                "%s: the run knows none of the words of %d texts, such as %r",
                split.name,
                len(unknown_texts),
                min(unknown_texts)[:80],
            )


class StoredRun(NamedTuple):
    """The contents of a run directory that can be read without running any of its code.

    Attributes:
        config: The config in `run.json`, in which user components are still names.
        metadata: The metadata of the dataset that the run was trained on.
        task_arguments: The task's fields under their stored keys. `create_task` takes them.
        preprocessor: The fitted preprocessing of the model's inputs.
        variables: The model's weights.
        training_video_ids: The videos that this run, or a run that it started from, trained on.
            An export has none.
        training_video_digests: Their content digests. Empty in a run of formats 1 to 3.
    """

    config: dict[str, Any]
    metadata: DatasetMetadata
    task_arguments: dict[str, Any]
    preprocessor: Preprocessor
    variables: Variables
    training_video_ids: frozenset[str]
    training_video_digests: frozenset[str]

    def create_task(self, task_class: type[Task]) -> Task:
        """Returns the run's task, which must have been an instance of `task_class`."""
        field_names = {key: name for name, key in _get_stored_keys(task_class).items()}
        arguments = {field_names.get(key, key): value for key, value in self.task_arguments.items()}
        return task_class(**arguments)


def read_stored_run(path: epath.PathLike, user_code_digests: Mapping[str, str]) -> StoredRun:
    """Reads a finished run, and logs a warning if its code has changed since it was trained.

    Args:
        path: A run directory, an export, or `hf://OWNER/NAME[@REVISION]`.
        user_code_digests: The current digest of each of the user's source files, by its name in
            the run's manifest.

    Raises:
        UserError: If `path` is not a run, has not finished training, or has a corrupt file.
    """
    run = open_model_directory(path)
    manifest = run.read_manifest()
    if not run.weights_path.exists() and not run.is_finished:
        raise UserError(
            f"{path} has not finished training. Its `vidsift train` command resumes it."
        )
    if changed_files := find_changed_files(manifest, user_code_digests):
        logger.warning(
            "Warning: code has changed since %s was trained: %s",
            path,
            format_changed_files(changed_files),
        )
    is_export = isinstance(run, ExportDirectory)
    recovery_hint = EXPORT_RECOVERY_HINT if is_export else RUN_RECOVERY_HINT
    variables = (load_safetensors if is_export else load_weights)(run.weights_path, recovery_hint)
    stored_inputs = run.read_inputs()
    with files.report_corruption(run.inputs_path, recovery_hint):
        inputs = migrate_inputs(stored_inputs, manifest.format_version)
        task_arguments = {**inputs["task"]}
        if TASK_ARRAYS_KEY in variables:
            task_arguments["arrays"] = variables.pop(TASK_ARRAYS_KEY)
        return StoredRun(
            config=manifest.config,
            metadata=manifest.dataset_metadata,
            task_arguments=task_arguments,
            preprocessor=Preprocessor.from_json(inputs["preprocessor"]),
            variables=variables,
            training_video_ids=frozenset(inputs["videos"]),
            training_video_digests=frozenset(inputs.get("digests", ())),
        )


def load_run(path: epath.PathLike, trust_code: bool = False, **config_overrides: Any) -> TrainedRun:
    """Loads a finished run, to predict on all devices of this machine.

    Args:
        path: A run directory, an export, or `hf://OWNER/NAME[@REVISION]`.
        trust_code: Whether to allow importing the user code that is stored in the run.
        **config_overrides: Config fields that only affect execution, such as `eval_batch_size`,
            `devices` and `resident_gb`.

    Raises:
        UserError: If the run cannot be read, or needs user code that is not trusted.
    """
    run = open_model_directory(path)
    user_code = StoredUserCode(run, trust_code)
    user_code_digests = {
        name: compute_source_digest((run.path / name).read_bytes())
        for name in run.list_user_code_files()
    }
    stored = read_stored_run(run.path, user_code_digests)
    model_fields = user_code.load_fields(stored.config["model"])
    model_config = get_unrecorded_inherited_fields(model_fields["name"]) | model_fields
    execution_defaults = {"devices": 0, "resident_gb": -1}  # All devices, and an automatic budget.
    config: dict[str, Any] = {
        **stored.config,
        "model": model_config,
        **execution_defaults,
        **config_overrides,
    }
    task = stored.create_task(get_task_class(user_code.load_component(config["task"])))
    return TrainedRun(
        predictor=Predictor(config, task, stored.preprocessor, stored.metadata),
        variables=stored.variables,
        training_video_ids=stored.training_video_ids,
        user_code_context=user_code.activate_modules,
        training_video_digests=stored.training_video_digests,
    )


def _serialize_task(task: Task) -> dict[str, Any]:
    """Returns the fields of `task` under their stored keys, or {} if it is not a dataclass."""
    if not dataclasses.is_dataclass(task):
        return {}
    stored_keys = _get_stored_keys(type(task))
    return {stored_keys.get(name, name): value for name, value in dataclasses.asdict(task).items()}


def _get_stored_keys(task_class: Any) -> Mapping[str, str]:
    """Returns `task_class.stored_keys`, after checking that it names only the class's fields."""
    stored_keys = task_class.stored_keys
    if stored_keys:
        field_names = {field.name for field in dataclasses.fields(task_class)}
        if unknown_names := stored_keys.keys() - field_names:
            raise TypeError(
                f"{task_class.__name__}.stored_keys has names that are not fields of the class: "
                f"{', '.join(sorted(unknown_names))}"
            )
    return stored_keys


def _warn_about_rejected_labels(split: Split) -> None:
    if split.rejected_labels:
        logger.warning(
            "%s: %d of its %d labels were rejected by `prepare`, and count as missing",
            split.name,
            len(split.rejected_labels),
            len(split.scored_labels),
        )
