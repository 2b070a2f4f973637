"""The train, inference and ratio-test steps of a built-in model, on random inputs."""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks.common.shapes import PAPER_SIZES, InputSizes, make_random_batch
from core_jax.data.preprocessing import Preprocessor, Standardizer
from core_jax.mesh import Devices
from core_jax.schema import DEFAULT_STREAM_NAME, DatasetMetadata, StreamMetadata
from core_jax.step import LossFunction, Variables, initial_state, make_step, supervised
from core_jax.task import resolve_component
from core_jax.training.optimizers import make_optimizer
from core_jax.training.predictor import Predictor
from morp_jax.task import Moments
from vidsift.config import load_config
from vqa_jax.ratio_test import ratio_test
from vqa_jax.task import QA

MOMENT_MODEL_NAMES = tuple(name for name in Moments.models if name != "search")
QA_MODEL_NAMES = ("attend", "e_mn", "e_vqa", "e_sa", "e_ss")


class ModelSteps:
    """Builds a model's steps as a run with the default config does.

    Args:
        model_name: One of `MOMENT_MODEL_NAMES` or `QA_MODEL_NAMES`.
        labels_per_video: The labels of each video. 0 selects 4 moments or 10 questions.
        sizes: The sizes of the inputs.
        **model_overrides: Values that replace those of `config.model`.

    Attributes:
        is_moment_model: True for moment retrieval, and False for QA.
        config: The run's config, as a dictionary.
        task: The `Moments` or `QA` task.
        loss: The config's loss function.
        batch: One random batch.
        model: The Flax module.
    """

    def __init__(
        self,
        model_name: str,
        labels_per_video: float = 0,
        sizes: InputSizes = PAPER_SIZES,
        **model_overrides: Any,
    ) -> None:
        self.is_moment_model = model_name in MOMENT_MODEL_NAMES
        task_name = "moments" if self.is_moment_model else "qa"
        self.config = load_config(f"{task_name}:{model_name}").to_dict()
        self.config["model"].update(model_overrides)
        self.task = (
            Moments(**self.config["decode"])
            if self.is_moment_model
            else QA([""] * sizes.answer_count)
        )
        loss, loss_options = resolve_component("loss", self.config["loss"], self.task.losses)
        self.loss = LossFunction(loss, **loss_options)

        clip_count = self.config["clips"] or (32 if self.is_moment_model else 50)
        label_count = sizes.label_count or self.config["max_batch_size"]
        labels_per_video = labels_per_video or (4 if self.is_moment_model else 10)
        self.batch = make_random_batch(sizes, label_count, labels_per_video, clip_count)

        width = sizes.feature_width
        standardizer = Standardizer(np.zeros(width, np.float32), np.ones(width, np.float32))
        vocabulary = ("",) * sizes.vocabulary_size
        self._preprocessor = Preprocessor(clip_count, True, vocabulary, standardizer, standardizer)
        streams = (StreamMetadata(DEFAULT_STREAM_NAME, width),)
        self._metadata = DatasetMetadata(self.task.name, streams, "texts", width)
        self.model = self._create_predictor(None).model

    @functools.cached_property
    def variables(self) -> Variables:
        """The model's initial variables, on the host."""
        return jax.device_get(jax.jit(self.model.init)(jax.random.key(0), self.batch))

    def build_step(
        self, step_type: str, devices: Devices, precision: str | None = None
    ) -> tuple[Any, Any]:
        """Returns a jitted `step(state, batch)`, and a function from variables to its state.

        Args:
            step_type: "train", "infer" or "ratio_test". The train step donates its state.
            devices: The devices to compile for.
            precision: The precision of the matrix products. The default is the config's.
        """
        predictor = self._create_predictor(precision)
        predictor.devices = devices
        if step_type == "infer":
            return predictor.compile_step(predictor.predict_batch), lambda variables: variables
        if step_type == "ratio_test":
            compute_ratios = functools.partial(ratio_test, self.model)
            return predictor.compile_step(compute_ratios), lambda variables: variables
        global_batch_size = devices.device_count * len(self.batch.mask)
        optimizer = make_optimizer(self.config["optimizer"], global_batch_size)
        step = make_step(self.model, supervised(self.loss), optimizer)
        create_state = functools.partial(
            initial_state, optimizer=optimizer, key=jax.random.PRNGKey(0)
        )
        return predictor.compile_step(step, donate=True), jax.jit(create_state)

    def _create_predictor(self, precision: str | None) -> Predictor:
        """Returns a predictor that uses `precision`, or the config's if that is None."""
        config = self.config | {"precision": precision or self.config["precision"]}
        return Predictor(config, self.task, self._preprocessor, self._metadata)
