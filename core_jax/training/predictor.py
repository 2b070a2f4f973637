"""Runs a model over the labels of a split, in batches and on all of a run's devices."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from core_jax.batch import Batch
from core_jax.data.clip_features import ClipLoader
from core_jax.data.examples import Examples
from core_jax.data.preprocessing import Preprocessor
from core_jax.data.ragged import Ragged, pad_to_shape
from core_jax.data.sampler import PADDING_LABEL_ID, build_batch_indices
from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.kernels.canonical_convolution import canonicalize_convolutions
from core_jax.kernels.precision import use_matmul_precision
from core_jax.mesh import AXIS, Devices, is_shardable
from core_jax.modeling.model_builder import create_model, select_data_derived_fields
from core_jax.modeling.modes import apply_model
from core_jax.schema import DatasetMetadata
from core_jax.step import Variables
from core_jax.task import Task, resolve_component

PerLabelFunction = Callable[[Variables, Batch], Any]


class Predictor:
    """Builds the configured model, and evaluates functions of its weights for each label.

    Args:
        config: The run's config, as nested mappings.
        task: The run's task.
        preprocessor: The run's input transformations.
        metadata: How the training dataset's features were computed.
        whole_batch: Whether to give the model whole batches even if it is `mesh.shardable`.

    Attributes:
        devices: The devices that `config.devices` selects.
        model_class: The Linen or NNX class that `config.model` names.
        model: A Linen module, with any mode field set to evaluation. It adapts an NNX class.
        data_derived_fields: The model's arguments that are set from the data and not by the
            config, such as `vocabulary` and `answers`.
        needs_tokens: Whether batches include the text encoder's token embeddings.
        has_whole_batches: Whether the model sees whole batches, instead of one shard of each.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        task: Task,
        preprocessor: Preprocessor,
        metadata: DatasetMetadata,
        whole_batch: bool = False,
    ) -> None:
        self.config = config
        self.task = task
        self.preprocessor = preprocessor
        self.metadata = metadata

        self.model_class: Any
        self.model_class, model_settings = resolve_component("model", config["model"], task.models)
        self.data_derived_fields = select_data_derived_fields(
            self.model_class, model_settings, task, preprocessor, metadata
        )
        self.model = create_model(self.model_class, self.data_derived_fields | model_settings)
        needs_tokens = getattr(self.model, "needs_tokens", None)
        if needs_tokens is None:  # An adapter does not have the attributes of its NNX class.
            needs_tokens = getattr(self.model_class, "needs_tokens", False)
        self.needs_tokens = needs_tokens and bool(metadata.text_width)
        self.has_whole_batches = whole_batch or not is_shardable(self.model_class)
        self.devices = Devices(config["devices"], whole_batch=self.has_whole_batches)
        self._compiled_functions: dict[PerLabelFunction, Any] = {}

    def build_examples(
        self, split: Split, target: dict[str, Any] | None = None, use_disk_cache: bool = False
    ) -> Examples:
        """Returns the labels of a split, encoded as inputs of the model.

        Args:
            split: The labels and their videos.
            target: Targets by name, each with one row for each label.
            use_disk_cache: Whether streamed clips are cached, for a split that is read many times.

        Raises:
            UserError: If the model needs token embeddings that the dataset does not have.
        """
        is_visual = self.config["visual"]
        # A non-visual run streams, which reads nothing since every label has the dummy video.
        resident_gb = self.config["resident_gb"] if is_visual else 0
        loader = ClipLoader(split, self.preprocessor, self.devices, resident_gb, use_disk_cache)
        tokens = self._load_token_embeddings(split) if self.needs_tokens else None
        return Examples.from_clip_loader(loader, target or {}, tokens).mask_video(not is_visual)

    def build_prediction_examples(self, split: Split, use_disk_cache: bool = False) -> Examples:
        """Returns `build_examples` of `Task.for_prediction(split)`, passing `use_disk_cache` on."""
        prediction_split = self.task.for_prediction(split, self.preprocessor)
        return self.build_examples(prediction_split, use_disk_cache=use_disk_cache)

    def compile_step(self, function: Callable[..., Any], donate: bool = False) -> Any:
        """Returns `Devices.compile(function, donate=donate)`, traced in the run's precision."""
        function = canonicalize_convolutions(self.bind_precision(function))
        return self.devices.compile(function, donate=donate)

    def bind_precision(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `function` with its matrix products traced in `config.precision`."""

        @functools.wraps(function, ("__name__",))
        def run_in_precision(*arguments: Any, **keywords: Any) -> Any:
            with use_matmul_precision(self.config["precision"], self.devices.mesh.devices.flat[0]):
                return function(*arguments, **keywords)

        return run_in_precision

    def per_label(
        self,
        function: PerLabelFunction,
        weights: Variables,
        examples: Examples,
        only: np.ndarray | None = None,
    ) -> Any:
        """Evaluates a function for each label, in batches on the devices.

        Args:
            function: Called as `function(weights, batch)` under `jit`. It returns a pytree of
                arrays with one row for each label. Pass the same function object again to reuse
                its compilation.
            weights: The first argument of `function`, usually the model's variables.
            examples: The labels.
            only: A boolean mask that selects some of the labels. By default, all are evaluated.

        Returns:
            The pytree as NumPy arrays, with the selected labels in their order in `examples`.
        """
        if function not in self._compiled_functions:
            self._compiled_functions[function] = self.compile_step(
                lambda *arguments: jax.lax.all_gather(function(*arguments), AXIS, tiled=True)
            )
        compiled_function = self._compiled_functions[function]

        label_indices = np.arange(len(examples)) if only is None else np.flatnonzero(only)
        order = label_indices[np.argsort(examples.video_indices[label_indices], kind="stable")]
        # Sizes are rounded up so that different splits and calls share compilations.
        batch_size = min(self.config["eval_batch_size"], _round_up_to_power_of_two(len(order)))
        batch_indices = build_batch_indices(
            order, examples.video_indices, batch_size, self.devices.shard_count
        )
        video_count = _round_up_to_power_of_two(batch_indices.video_ids.shape[-1])
        batch_indices = batch_indices.pad_to_video_count(video_count)

        weights = self.devices.replicate_arrays(weights)
        results: list[Any] = []
        for batch in examples.iterate_batches(batch_indices):
            results.append(compiled_function(weights, batch))
            if len(results) > 1:  # Fetching the previous result keeps the devices busy.
                results[-2] = jax.device_get(results[-2])
        label_ids = batch_indices.label_ids.ravel()
        padding_count = np.count_nonzero(label_ids == PADDING_LABEL_ID)
        rows = np.argsort(label_ids)[padding_count:]  # The padding id sorts first.
        return jax.tree.map(lambda *arrays: _concatenate_padded(arrays)[rows], *results)

    def predict_examples(self, weights: Variables, examples: Examples) -> list[Any]:
        """Returns `Task.ranked` for `examples` under `weights`: one entry for each source label."""
        decoded = self.per_label(self.predict_batch, weights, examples)
        return self.task.ranked(decoded, examples.clip_loader.split)

    def apply(self, weights: Variables, batch: Batch, **options: Any) -> Any:
        """Returns the outputs of the model with `weights` for `batch`, in the run's precision.

        The mode is evaluation by default. `options` are those of `modes.apply_model`, such as
        `mutable="intermediates"`, or `training=True` with a `key`.
        """
        return self.bind_precision(apply_model)(self.model, weights, batch, **options)

    def predict_batch(self, weights: Variables, batch: Batch) -> Any:
        """Returns `Task.decode` of `apply(weights, batch)`. This is the inference step."""
        return self.task.decode(self.apply(weights, batch))

    def _load_token_embeddings(self, split: Split) -> Ragged:
        """Returns the token embeddings of `split`, which must have the width of training."""
        tokens = split.load_token_embeddings() if split.load_token_embeddings else None
        if tokens is None or tokens.values.shape[1] != self.metadata.token_width:
            raise UserError(
                "the model needs token embeddings, and the dataset has none, or their width is not "
                "that of training. Prepare it again, without --no-tokens."
            )
        return tokens


def _concatenate_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenates batch results along axis 0, after padding other axes, such as words, alike."""
    max_shape = np.max([array.shape for array in arrays], axis=0)
    return np.concatenate([pad_to_shape(array, (len(array), *max_shape[1:])) for array in arrays])


def _round_up_to_power_of_two(value: int) -> int:
    """Returns the smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()
