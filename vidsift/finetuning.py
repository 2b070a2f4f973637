"""Starts a run from the preprocessor, the task and the weights of `config.init_from`."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Dataset, Split
from core_jax.errors import UserError
from core_jax.schema import find_changed_inputs, require_same_inputs
from core_jax.task import Task
from core_jax.trainer import Trainer
from core_jax.training.finetuning import MergedVariables, merge_variables
from core_jax.training.optimizers import is_frozen
from vidsift.runs import code_changes, user_code
from vidsift.runs.loading import read_stored_run
from vidsift.sharing.directory import open_model_directory
from vidsift.sharing.encoders import list_encoder_names, locate_encoders

MAX_REPORTED_PATHS = 12
# The fields of `Preprocessor` that are fitted to each input.
STANDARDIZER_FIELDS = {
    "video": ("video_standardizer",),
    "text": ("text_standardizer", "option_standardizer"),
}
QUESTION_TYPES = {False: "open questions", True: "multiple-choice questions"}

logger = logging.getLogger(__name__)


class PretrainedRun:
    """The model that `config.init_from` names, read without running any of its code.

    Args:
        config: The resolved config of the new run.
        dataset: The dataset of the new run.

    Attributes:
        stored: The pretrained run's files.
        has_same_task: Whether both runs have the same `config.task`.
        summary: What `load_variables` did, for the new run's manifest.

    Raises:
        UserError: If the model cannot be read, or was trained on other inputs than those of
            `dataset` and `config.allow_new_inputs` is False.
    """

    def __init__(self, config: Mapping[str, Any], dataset: Dataset) -> None:
        self._config = config
        self._dataset = dataset
        self._name = config["init_from"]
        self._error_prefix = f"cannot start from {self._name}"
        run = open_model_directory(self._name)
        changed_files = code_changes.find_effective_changes(run.read_manifest(), run, config)
        self.stored = read_stored_run(run.path, changed_files)
        task_name = user_code.serialize_config(config["task"])
        self.has_same_task = self.stored.config["task"] == task_name
        self.summary: dict[str, Any] = {}
        self._previous_sizes = {"vocabulary": len(self.stored.preprocessor.vocabulary)}

        metadata = locate_encoders(self.stored.metadata, list_encoder_names(dataset.metadata))
        if metadata.task != dataset.metadata.task:
            raise UserError(
                f"{self._error_prefix}: the run's task is {metadata.task}, and the dataset's is "
                f"{dataset.metadata.task}"
            )
        if not config["allow_new_inputs"]:
            hint = "Prepare both in the same way, or add --config.allow_new_inputs=True"
            require_same_inputs(metadata, dataset.metadata, self._error_prefix, hint)
        self._changed_inputs = find_changed_inputs(metadata, dataset.metadata)

    def adapt_preprocessor(self, train: Split, extend_vocabulary: bool) -> Preprocessor:
        """Returns the pretrained preprocessor, with the standardizers of changed inputs refitted.

        Args:
            train: The split that the model trains on.
            extend_vocabulary: Whether to append the new words of `train`.

        Raises:
            UserError: If `config.clips` or the type of the questions differs from pretraining.
        """
        preprocessor = self.stored.preprocessor
        clip_count = preprocessor.clip_count
        if self._config["clips"] not in (0, self.stored.config["clips"], clip_count):
            raise UserError(f"config.clips must be {clip_count}, as in {self._name}")
        had_options = preprocessor.option_standardizer is not None
        has_options = any(label.canonical_options for label in train.labels)
        if had_options != has_options:
            raise UserError(
                f"{self._error_prefix}: it was trained on {QUESTION_TYPES[had_options]}, and "
                f"{self._dataset.path} has {QUESTION_TYPES[has_options]}, which need other layers. "
                "Train without config.init_from."
            )
        if self._changed_inputs:
            logger.warning(
                "%s was trained on other %s features. Their standardization is fitted again. A "
                "layer that reads them keeps its pretrained weights if its shape is the same.",
                self._name,
                " and ".join(self._changed_inputs),
            )
            fitted = Preprocessor.fit(train, clip_count, preprocessor.resample_to_fixed_length)
            standardizers = {
                field: getattr(fitted, field)
                for input_name in self._changed_inputs
                for field in STANDARDIZER_FIELDS[input_name]
            }
            preprocessor = dataclasses.replace(preprocessor, **standardizers)
        return preprocessor.extend_vocabulary(train) if extend_vocabulary else preprocessor

    def merge_task(self, task: Task) -> Task:
        """Returns the newly fitted `task`, merged with the pretrained one if it has that class."""
        if not self.has_same_task:
            return task
        stored = self.stored
        if self._changed_inputs and "arrays" in stored.task_arguments:
            # `Task.learn` fitted these, such as the retriever of moments, to the previous features.
            stored = stored._replace(task_arguments=stored.task_arguments | {"arrays": {}})
        pretrained_task = stored.create_task(type(task))
        self._previous_sizes |= pretrained_task.get_model_sizes()
        return task.merge_pretrained_task(pretrained_task)

    def load_variables(self, trainer: Trainer) -> None:
        """Sets `trainer.pretrained_variables` to the weights that fit, and logs the others.

        Raises:
            UserError: If no weight fits, or `config.freeze` matches one that does not.
        """
        if not self.stored.variables:
            return  # A training-free model has only a task.
        size_changes = [
            (size, trainer.data_derived_fields[name])
            for name, size in self._previous_sizes.items()
            if name in trainer.data_derived_fields
        ]
        key = trainer.rng("new weights").integers(2**32, size=2, dtype=np.uint32)
        initial_variables = trainer.initialize_variables(key)
        merged = merge_variables(self.stored.variables, initial_variables, size_changes)
        if not merged.loaded and not merged.extended:
            raise UserError(
                f"the weights of {self._name} do not fit this model: no parameter has the same "
                f"path and shape. It was trained with the model "
                f"{self.stored.config['model']['name']}. Use that model, with the same sizes."
            )
        self._validate_frozen_parameters(merged)
        self._log_merge(merged)
        trainer.pretrained_variables = merged.variables
        self.summary = {
            "loaded_fraction": merged.loaded_fraction,
            "extended": merged.extended,
            "initialized": merged.initialized,
            "unused": merged.unused,
        }

    def _validate_frozen_parameters(self, merged: MergedVariables) -> None:
        """Refuses to freeze a parameter at its random values, and warns if only some are random."""

        def is_frozen_parameter(path: str) -> bool:
            collection, _, parameter_path = path.partition("/")
            return collection == "params" and is_frozen(parameter_path, self._config["freeze"])

        if paths := list(filter(is_frozen_parameter, merged.initialized)):
            raise UserError(
                f"config.freeze matches parameters that {self._name} has no fitting weights for, "
                f"and that would never be trained: {_format_paths(paths)}. Narrow the patterns."
            )
        if paths := list(filter(is_frozen_parameter, merged.extended)):
            logger.warning(
                "config.freeze matches %s, so the new words or answers in them are not trained",
                _format_paths(paths),
            )

    def _log_merge(self, merged: MergedVariables) -> None:
        level = logging.WARNING if merged.initialized or merged.unused else logging.INFO
        lines = [f"{merged.loaded_fraction:.1%} of the weights are loaded from {self._name}"]
        path_groups = {
            "extended for new words or answers": merged.extended,
            "initialized anew": merged.initialized,
            "pretrained but unused": merged.unused,
        }
        for description, paths in path_groups.items():
            if paths:
                lines.append(f"  {description}: {_format_paths(paths)}")
        logger.log(level, "%s", "\n".join(lines))


def _format_paths(paths: Sequence[str]) -> str:
    text = ", ".join(paths[:MAX_REPORTED_PATHS])
    omitted_count = len(paths) - MAX_REPORTED_PATHS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
