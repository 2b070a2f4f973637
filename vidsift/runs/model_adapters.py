"""One interface for running a model on a split, whether it has weights or is training-free.

A Flax model runs on batches, on the devices. A `core_jax.task.Untrained` model reads the stored
split directly. No other module in `vidsift` distinguishes the two by their type.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, Protocol

import jax

from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Split
from core_jax.schema import DatasetMetadata
from core_jax.splits.subsets import pad_split
from core_jax.step import Variables
from core_jax.task import Untrained, resolve_component
from core_jax.training.predictor import Predictor
from data_prep.dataset.query_encoding import QueryEncoder
from vidsift.task_registry import get_task_class

# With `pad_shapes`, ragged inputs such as a text's words are padded to at least this length.
MIN_PADDED_SEQUENCE_LENGTH = 32


class ModelAdapter(Protocol):
    """Runs a model on all labels of a split."""

    def decode_split(self, split: Split, pad_shapes: bool = False) -> tuple[Any, Split]:
        """Returns the two arguments of the task's `ranked` for `split`.

        Args:
            split: The labels to predict, with their features.
            pad_shapes: Whether to round array shapes up, so that small splits of different sizes
                share a compilation. It is meant for interactive queries.

        Returns:
            The model's decoded outputs, and the split that it was run on, which may consist of
            chunks of the videos in `split`.
        """


class FlaxModelAdapter:
    """The `ModelAdapter` that applies the Flax model of `predictor` with `variables`."""

    def __init__(self, predictor: Predictor, variables: Variables) -> None:
        self._predictor = predictor
        self._variables = variables

    def decode_split(self, split: Split, pad_shapes: bool = False) -> tuple[Any, Split]:
        """Implements `ModelAdapter.decode_split`. The label count is padded to a power of 4."""
        predictor = self._predictor
        model_split = predictor.task.for_prediction(split, predictor.preprocessor)
        label_count = len(model_split.labels)
        if pad_shapes:
            padded_count = 4 ** math.ceil(math.log2(label_count) / 2)
            examples = predictor.build_examples(pad_split(model_split, padded_count))
            examples = examples.pad_ragged_columns(MIN_PADDED_SEQUENCE_LENGTH)
        else:
            examples = predictor.build_examples(model_split)
        decoded = predictor.per_label(predictor.predict_batch, self._device_variables, examples)
        return jax.tree.map(lambda leaf: leaf[:label_count], decoded), model_split

    @functools.cached_property
    def _device_variables(self) -> Variables:
        return self._predictor.devices.replicate_arrays(self._variables)


class UntrainedModelAdapter:
    """The `ModelAdapter` for a `predictor` whose model follows `core_jax.task.Untrained`."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def decode_split(self, split: Split, pad_shapes: bool = False) -> tuple[Any, Split]:
        """Implements `ModelAdapter.decode_split`. Nothing is compiled, so nothing is padded."""
        return self._predictor.model.decode(self._predictor.task, split), split


def create_model_adapter(predictor: Predictor, variables: Variables) -> ModelAdapter:
    """Returns the adapter for the model of `predictor`. Only a Flax model uses `variables`."""
    if _is_untrained(predictor.model):
        return UntrainedModelAdapter(predictor)
    return FlaxModelAdapter(predictor, variables)


def is_training_free(config: Mapping[str, Any]) -> bool:
    """Returns whether the model that `config` names follows `core_jax.task.Untrained`.

    Raises:
        UserError: If `config.model` names no model, or has a field that the model does not take.
    """
    task_class = get_task_class(config["task"])
    model_class, _ = resolve_component("model", config["model"], task_class.models)
    return _is_untrained(model_class)


def create_untrained_predictor(config: Mapping[str, Any], metadata: DatasetMetadata) -> Predictor:
    """Returns the predictor of a training-free model, with the task that its `equip` returns.

    Args:
        config: A validated config for which `is_training_free` is true.
        metadata: The metadata of the dataset that the model will run on.
    """
    preprocessor = Preprocessor.create_identity(metadata)
    task = get_task_class(config["task"]).from_config(config)
    model = Predictor(config, task, preprocessor, metadata).model
    query_encoder = QueryEncoder.from_metadata(metadata)
    equipped_task = model.equip(task, metadata, query_encoder.load_reference_embeddings)
    return Predictor(config, equipped_task, preprocessor, metadata)


def _is_untrained(model: object) -> bool:
    """Returns whether `model`, a class or an instance, has the methods of `Untrained`."""
    return isinstance(model, Untrained)
