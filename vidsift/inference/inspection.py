"""Builds a batch of selected labels, and runs a trained model on it to expose its activations."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util
from jaxtyping import Float, Int

from core_jax.batch import DUMMY_VIDEO_ID, Batch
from core_jax.data.sampler import BatchIndices
from core_jax.dataset import Dataset, Split
from core_jax.errors import UserError
from core_jax.modeling.nnx_adapter import NnxAdapter
from core_jax.schema import require_same_inputs
from core_jax.splits.subsets import filter_split, find_label_indices
from core_jax.step import Variables
from core_jax.task import Untrained
from core_jax.training.predictor import Predictor
from vidsift.runs.loading import TrainedRun

DEFAULT_LABEL_COUNT = 8
# The names under which the built-in models and Flax's attention layers sow their weights.
ATTENTION_NAMES = ("attention", "attention_weights")


class LabeledBatch(NamedTuple):
    """A batch without padding labels, and what each of its rows is.

    Attributes:
        batch: The model's input, as in evaluation. `label_id` and `video_id` index the split.
        labels: The label of each row, with its `qid`, `video`, `text` and ground truth. A label of
            a long video has one row for each chunk that the model is run on.
        bounds: The (start, end) seconds in the video of the part that each row sees.
    """

    batch: Batch
    labels: list[Any]
    bounds: Float[np.ndarray, "labels 2"]


class Activations(NamedTuple):
    """What a model computes for a batch in evaluation mode, as NumPy arrays.

    Attributes:
        outputs: The model's return value, before the task decodes it.
        intermediates: What the model has sown in the collection "intermediates", by `/`-joined
            path. A value that was sown once is an array, and several are a tuple.
    """

    outputs: Any
    intermediates: dict[str, Any]

    @property
    def attention(self) -> dict[str, Any]:
        """The entries of `intermediates` that were sown as "attention" or "attention_weights"."""
        return {
            path: value
            for path, value in self.intermediates.items()
            if path.rpartition("/")[2] in ATTENTION_NAMES
        }


class RunInspector:
    """Gives access to the model of `run` on one device, where a batch is not divided into shards.

    Raises:
        UserError: If the run's model is training-free.
    """

    def __init__(self, run: TrainedRun) -> None:
        original = run.predictor
        if isinstance(original.model, Untrained):
            raise UserError("the run's model is training-free, so it has no weights or batches")
        self._run = run
        config = {**original.config, "devices": 1}
        self._predictor = Predictor(config, original.task, original.preprocessor, original.metadata)

    @property
    def weights(self) -> Variables:
        """A copy of the containers of the run's variables, which shares their arrays."""
        return jax.tree.map(lambda array: array, self._run.variables)

    def build_module(self) -> Any:
        """Returns the Linen module, or an instance of the NNX class that holds the weights."""
        model = self._predictor.model
        if not isinstance(model, NnxAdapter):
            return model
        with self._run.user_code_context():
            return model.build_module(self._run.variables)

    def build_batch(
        self,
        dataset: Dataset,
        split_name: str,
        qids: Sequence[str | int] | None,
        indices: Sequence[int] | None,
    ) -> LabeledBatch:
        """Implements `Model.get_batch` for a split of `dataset`."""
        predictor = self._predictor
        require_same_inputs(predictor.metadata, dataset.metadata, f"cannot read {dataset.path}")
        split = dataset.split(split_name)
        requested_indices = _resolve_label_indices(split, qids, indices)
        subset_indices = np.unique(requested_indices)
        subset = filter_split(split, np.isin(np.arange(len(split.labels)), subset_indices))
        with self._run.user_code_context():
            examples = predictor.build_prediction_examples(subset)

        model_split = examples.clip_loader.split
        source_indices = subset_indices[model_split.origin[1]]
        rows = np.concatenate([np.flatnonzero(source_indices == i) for i in requested_indices])
        video_ids, video_slots = np.unique(examples.video_indices[rows], return_inverse=True)
        step_indices = (x.astype(np.int32)[None, None] for x in (rows, video_slots, video_ids))
        batch = next(examples.iterate_batches(BatchIndices(*step_indices)))

        # The ids refer to `model_split` so far.
        label_ids = source_indices[rows].astype(np.int32)
        source_video_ids = np.empty(len(video_ids), np.int32)
        source_video_ids[video_slots] = split.video_index[label_ids]
        source_video_ids[video_ids == DUMMY_VIDEO_ID] = DUMMY_VIDEO_ID
        batch = jax.device_get(batch)._replace(label_id=label_ids, video_id=source_video_ids)
        return LabeledBatch(
            batch=jax.device_put(batch),
            labels=[split.labels[index] for index in label_ids],
            bounds=model_split.compute_label_bounds()[rows],
        )

    def compute_activations(self, batch: Batch) -> Activations:
        """Implements `Model.compute_activations`."""
        if not isinstance(batch, Batch):
            raise UserError(
                f"`batch` is a {type(batch).__name__}, not a Batch. Pass the field `batch` of the "
                "result of `get_batch`."
            )
        with self._run.user_code_context():
            results = self._compiled_apply(self._run.variables, jax.device_get(batch))
        outputs, collections = jax.device_get(results)
        sown_values = traverse_util.flatten_dict(collections.get("intermediates", {}), sep="/")
        intermediates = {
            path: values[0] if type(values) is tuple and len(values) == 1 else values
            for path, values in sown_values.items()
        }
        return Activations(outputs, intermediates)

    @functools.cached_property
    def _compiled_apply(self) -> Any:
        def apply_model(weights: Variables, batch: Batch) -> Any:
            return self._predictor.apply(weights, batch, mutable="intermediates")

        return self._predictor.compile_step(apply_model)


def _resolve_label_indices(
    split: Split, qids: Sequence[str | int] | None, indices: Sequence[int] | None
) -> Int[np.ndarray, " selected"]:
    """Returns the indices in `split` of the labels that `qids` or `indices` selects."""
    label_count = len(split.labels)
    if qids is not None and indices is not None:
        raise UserError("select labels by `qids` or by `indices`, not both")
    if qids is not None:
        indices = find_label_indices(split, np.atleast_1d(qids))
    elif indices is None:
        indices = range(min(DEFAULT_LABEL_COUNT, label_count))
    try:
        selected_indices = np.arange(label_count)[np.atleast_1d(indices).tolist()]
    except IndexError as error:
        raise UserError(f"`indices` does not suit the split {split.name}: {error}") from None
    if not len(selected_indices):
        raise UserError("no label is selected")
    return selected_indices
