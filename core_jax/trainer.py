"""Defines `Trainer`, with which a training method fits the model and inspects the labels.

A method is a function `(trainer, **settings) -> Outcome`, which `config.method.name` selects. This
one trains twice, the second time without the labels that had the highest loss:

```python
def drop_high_losses(trainer, drop=0.1):
    train = trainer.train
    first = trainer.fit("first", train)
    losses = trainer.per_label(trainer.compute_label_losses, first.weights, train)
    keep = losses <= np.quantile(losses, 1 - drop)
    final = trainer.fit("final", train.with_target(weight=train.target["weight"] * keep))
    return Outcome(final.weights, Audit(losses, np.where(keep, "kept", "dropped")))
```
"""

import collections
import functools
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from etils import epath
from flax.core import DenyList
from jaxtyping import Array, Float

from core_jax.audit import Audit
from core_jax.batch import Batch
from core_jax.data.collation import (
    ChunkIndices,
    DeviceDataset,
    StepChunk,
    collate_batch,
    make_multi_step,
)
from core_jax.data.examples import Examples
from core_jax.data.preprocessing import Preprocessor
from core_jax.data.sampler import (
    PaddingBuckets,
    build_batch_indices,
)
from core_jax.data.stage_batches import StageBatches, select_batch_size
from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.evaluator import score_labels
from core_jax.mesh import is_shardable, shardable
from core_jax.modeling.model_checks import check_evaluation_outputs
from core_jax.modeling.modes import (
    INSPECTION_COLLECTIONS,
    combine_networks,
    initialize_model,
    select_network,
)
from core_jax.schema import DatasetMetadata
from core_jax.step import (
    LossFunction,
    Objective,
    Recipe,
    StepContext,
    TrainState,
    TrainStep,
    Variables,
    initial_state,
    make_step,
    supervised,
)
from core_jax.task import Task, resolve_component
from core_jax.training.loop import StageResult, TrainingStage, train_stage
from core_jax.training.monitoring import RunMonitor
from core_jax.training.optimizers import (
    EPOCH_SCHEDULES,
    RateSchedule,
    ScheduledOptimizer,
    build_frozen_mask,
    make_scheduled_optimizer,
)
from core_jax.training.predictor import Predictor

_compiled_initial_state = jax.jit(initial_state, static_argnames=("optimizer", "has_average"))


class Outcome(NamedTuple):
    """The result of a training method.

    Attributes:
        weights: The variables that the run stores and evaluates.
        audit: A noise score and an action for each training label, which become `audit.csv`.
    """

    weights: Variables
    audit: Audit | None = None


@shardable
def train_on_all_labels(trainer: Trainer) -> Outcome:
    """Trains one stage on all labels of `trainer.train`. This is the method "plain"."""
    return Outcome(trainer.fit("train", trainer.train).weights)


class Trainer(Predictor):
    """Trains the run's model on any modified copy of the training examples.

    A method calls `fit` once for each stage. A finished stage is read from the run directory
    instead of being trained again. A method that takes all its randomness from `rng` therefore
    resumes after an interruption without any code of its own.

    `Predictor` provides `model`, `apply` and `per_label`, which run the model over the labels.

    Args:
        config: The run's config, as nested mappings.
        task: The task, after `Task.fit`.
        preprocessor: The run's input transformations.
        metadata: How the dataset's features were computed.
        train_split: The result of `Task.for_training`.
        val_split: The split that selects each stage's best epoch, or None to use the last epoch.
        workdir: The run directory, which holds the stages and the logs.
        dropped_mask: True for labels that no stage trains on, whatever weight a method sets.
        dummy_video_mask: True for labels that are trained with the dummy video.
        trusted_mask: True for labels that a reviewer has verified.
        whole_batch: Whether to train on whole batches even if every component is shardable.

    Attributes:
        train: The training examples. Their targets are the task's, `weight` and `trusted`.
        trusted: `trusted_mask` for each label. A method should not drop or modify these labels.
        loss: The configured loss, called as `loss(outputs, batch.target)`.
        objective: The default objective of `fit`, which minimizes `loss`.
        method: The configured method, with its settings bound.
        batch_size: The number of labels in an update, over all devices and micro-batches.
        pretrained_variables: The variables from which every stage starts, or None for new ones.
        monitor: Receives the metrics and the durations of every stage.

    Raises:
        UserError: If the config or the model is invalid.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        task: Task,
        preprocessor: Preprocessor,
        *,
        metadata: DatasetMetadata,
        train_split: Split,
        val_split: Split | None,
        workdir: epath.Path,
        dropped_mask: np.ndarray | bool = False,
        dummy_video_mask: np.ndarray | bool = False,
        trusted_mask: np.ndarray | bool = False,
        whole_batch: bool = False,
    ) -> None:
        loss, loss_settings = resolve_component("loss", config["loss"], task.losses)
        methods = {"plain": train_on_all_labels, **task.methods}
        method, method_settings = resolve_component("method", config["method"], methods)
        components = filter(None, (loss, method, config["augment_batch"]))
        whole_batch = whole_batch or not all(map(is_shardable, components))
        super().__init__(config, task, preprocessor, metadata, whole_batch)
        self.loss = LossFunction(loss, **loss_settings)
        self.objective = supervised(self.loss)
        self.method = functools.partial(method, **method_settings)
        self.train_split = train_split
        self.val_split = val_split
        self.workdir = workdir
        self.monitor = RunMonitor(config["log_every_steps"], config["profile_steps"])
        self._dropped_mask = dropped_mask

        label_count = len(train_split.labels)
        self.trusted = np.broadcast_to(trusted_mask, label_count)
        targets = {"weight": np.ones(label_count, np.float32), **task.targets(train_split)}
        targets["trusted"] = self.trusted
        targets["weight"] = np.where(dropped_mask, 0, targets["weight"])
        examples = self.build_examples(train_split, targets, use_disk_cache=True)
        self.train = examples.mask_video(dummy_video_mask)

        self._val_parts = task.partition_split(val_split) if val_split else []
        # Several parts do not fit in memory together, so they are rebuilt for each validation.
        self._val_examples: list[Examples] = []
        if len(self._val_parts) == 1:
            self._val_examples = [
                self.build_prediction_examples(self._val_parts[0], use_disk_cache=True)
            ]

        self.batch_size = select_batch_size(config, label_count)
        self._stage_name_counts: collections.Counter[str] = collections.Counter()
        self._compiled_steps: dict[tuple[Objective, int, float], Any] = {}
        self._padding_buckets = PaddingBuckets(self.devices.is_cpu)
        self._example_chunk = self._build_example_chunk()
        self._initializer = self.devices.compile(self._initialize_on_chunk)
        self._training_target_names = set(targets)
        self._validate_config()
        self.pretrained_variables: Variables | None = None

    def rng(self, purpose: str, index: int = 0) -> np.random.Generator:
        """Returns a generator that is seeded only by `config.seed` and the arguments.

        Args:
            purpose: Names the random stream. Different names give independent streams.
            index: Distinguishes repeated uses, such as epochs or rounds.
        """
        return np.random.default_rng([self.config["seed"], zlib.crc32(purpose.encode()), index])

    def fit(
        self,
        name: str,
        examples: Examples,
        *,
        objective: Objective | None = None,
        memory: Any = None,
        epochs: int | None = None,
        validate: bool = True,
        weights: Variables | None = None,
        ema_decay: float | None = None,
        network_count: int = 1,
    ) -> StageResult:
        """Trains one stage from new or pretrained weights, or reads its result if it is finished.

        Args:
            name: The name of the stage, which also seeds its initialization and its batch order.
                A repeated name gets the suffix `#2`, `#3` and so on.
            examples: `train`, or a modified copy. Only labels with a positive `weight` are used,
                and their weights are normalized to a mean of 1.
            objective: Replaces the default objective.
            memory: The initial auxiliary state of `objective`, as any pytree of arrays.
            epochs: Replaces `config.epochs`.
            validate: Whether to select the best epoch on the validation split, if there is one.
            weights: The variables to start from, such as an earlier stage's. The default is those
                of `config.init_from`, or else new ones. The optimizer's state is always new.
            ema_decay: Replaces `config.ema_decay`.
            network_count: If it is above 1, this many networks train side by side, each from its
                own initialization. The objective's `outputs` is then a tuple with an entry for
                each. Validation and the result use the first.

        Returns:
            The weights of the best or else the last epoch, and the memory after the last step. With
            an `ema_decay`, they are the averaged weights.

        Raises:
            UserError: If no label has a positive weight, or training diverges.
        """
        name = self._make_unique_stage_name(name)
        ema_decay = self.config["ema_decay"] if ema_decay is None else ema_decay
        if not 0 <= ema_decay < 1:
            raise UserError(f"{name}: ema_decay is {ema_decay}, and must be from 0 to below 1")
        batches = self._plan_batches(name, examples, epochs, self.config["accumulation_steps"])
        optimizer, run_steps = self._get_compiled_step(
            objective or self.objective, batches.step_count, ema_decay
        )
        # This also runs for a finished stage, so that a resumed run pads later stages identically.
        video_count = self._padding_buckets.select_video_count(
            batches.max_video_count, batches.step_count, has_later_stages=name != "train"
        )

        def create_state() -> TrainState:
            return self._create_stage_state(
                name, batches, optimizer, ema_decay, memory, weights, network_count
            )

        def get_variables(state: TrainState) -> Variables:
            variables = state.averaged_variables or state.variables
            return select_network(variables, 0) if network_count > 1 else variables

        has_validation = validate and self.val_split is not None
        stage = TrainingStage(
            name=name,
            run_steps=run_steps,
            create_state=create_state,
            iterate_step_chunks=functools.partial(batches.iterate_step_chunks, video_count),
            compute_validation_score=self._compute_validation_score if has_validation else None,
            initial_memory=memory,
            early_stopping_epochs=self.config["patience"],
            get_variables=get_variables,
        )
        checkpoint_seconds = self.config["checkpoint_seconds"]
        return train_stage(stage, self.devices, self.workdir, checkpoint_seconds, self.monitor)

    def compute_label_losses(self, weights: Variables, batch: Batch) -> Float[Array, " labels"]:
        """Returns each label's `loss` under `weights`, in evaluation mode. It suits `per_label`."""
        mutable = DenyList((*weights, *INSPECTION_COLLECTIONS))
        outputs, sown = self.apply(weights, batch, mutable=mutable)
        context = StepContext.for_evaluation(weights, batch, sown)
        losses = self.loss(outputs, batch.target, context=context)
        return jax.numpy.broadcast_to(losses, batch.mask.shape)

    def get_batch(self, step: int = 0) -> Batch:
        """Returns the whole batch of `step` in the stage "train", before any augmentation."""
        return self._default_batches.get_batch(step)

    def create_state(self) -> TrainState:
        """Returns the state from which the stage "train" starts, for the step of `make_step`."""
        batches = self._default_batches
        optimizer, _ = self._make_optimizer(batches.step_count)
        state = self._create_stage_state("train", batches, optimizer, self.config["ema_decay"])
        return self.devices.replicate_arrays(state)

    def make_step(self, objective: Objective | None = None) -> TrainStep:
        """Returns the configured train step for `jax.jit`, with `objective` or the default one.

        It takes a result of `get_batch`, which it does not divide into micro-batches.
        """
        optimizer, schedule = self._make_optimizer(self._default_batches.step_count)
        recipe = self._build_recipe(schedule, self.config["ema_decay"])
        recipe = recipe._replace(accumulation_steps=1)
        return self.bind_precision(
            make_step(self.model, objective or self.objective, optimizer, recipe)
        )

    def initialize_variables(self, key: Any) -> Variables:
        """Returns newly initialized variables of the model, for the PRNG `key`."""
        return self._initializer(key, *self._example_chunk[:2])

    def check_model(self) -> None:
        """Raises `UserError` if a user's model would fail in evaluation, after its training."""
        if self.model_class not in self.task.models.values():
            check_evaluation_outputs(
                self,
                self._infer_variable_shapes(),
                self._example_chunk,
                self._training_target_names,
            )

    def assign_folds(self, fold_count: int, group_by_video: bool) -> np.ndarray:
        """Returns a random cross-validation fold for each training label.

        The copies of a label that `Task.for_training` made are always in the same fold.

        Args:
            fold_count: The number of folds.
            group_by_video: Whether all labels of a video are in the same fold.

        Raises:
            UserError: If `fold_count` is below 2 or exceeds the number of labels or videos.
        """
        if fold_count < 2:
            raise UserError("config.method.folds must be at least 2")
        source_split, source_indices = self.train_split.origin
        group_keys = source_split.video_index[source_indices] if group_by_video else source_indices
        unique_keys, group_indices = np.unique(group_keys, return_inverse=True)
        if len(unique_keys) < fold_count:
            unit = "videos" if group_by_video else "labels"
            raise UserError(
                f"this method needs at least {fold_count} training {unit}, for its folds"
            )
        return self.rng("folds").permutation(len(unique_keys))[group_indices] % fold_count

    def fit_fold_model(
        self, fold_index: int, fold_ids: np.ndarray, examples: Examples, epoch_fraction: float
    ) -> Variables:
        """Returns the weights of a model that is trained without one fold, and without validation.

        Args:
            fold_index: The held-out fold.
            fold_ids: The fold of each label, from `assign_folds`.
            examples: The examples of all folds.
            epoch_fraction: The length of the stage, as a fraction of `config.epochs`.
        """
        examples = examples.with_target(weight=examples.target["weight"] * (fold_ids != fold_index))
        epochs = math.ceil(epoch_fraction * self.config["epochs"])
        return self.fit(f"fold{fold_index + 1}", examples, epochs=epochs, validate=False).weights

    def _validate_config(self) -> None:
        """Raises `UserError` for an invalid optimizer, metric or `freeze`, before any training."""
        self._make_optimizer(step_count=2**30)
        if self.config["freeze"]:
            build_frozen_mask(self._infer_variable_shapes()["params"], self.config["freeze"])
        if (self.config["metric"] or self.config["patience"]) and not self.val_split:
            raise UserError(
                "config.metric and config.patience need a val split: see --val-fraction"
            )
        if self.config["metric"]:
            self._compute_validation_score(self.initialize_variables(_draw_key(self.rng(""))))

    def _infer_variable_shapes(self) -> Variables:
        """Returns the shapes of the model's variables, without computing them."""
        return jax.eval_shape(self.initialize_variables, _draw_key(self.rng("")))

    def _make_unique_stage_name(self, name: str) -> str:
        """Numbers a repeated `name`, which would otherwise read the earlier stage's result."""
        self._stage_name_counts[name.casefold()] += 1
        count = self._stage_name_counts[name.casefold()]
        return name if count == 1 else f"{name}#{count}"

    def _create_stage_rng(
        self, stage_name: str, purpose: str, index: int = 0
    ) -> np.random.Generator:
        """Returns `rng` for a `purpose` within a stage, with `config.seeds_of` applied."""
        if stage_name == "train":
            stage_name = self.config["seeds_of"] or stage_name
        return self.rng(f"{stage_name}/{purpose}", index)

    @functools.cached_property
    def _default_batches(self) -> StageBatches:
        """The batches of the method "plain", not divided into micro-batches."""
        return self._plan_batches("train", self.train, None, 1)

    def _plan_batches(
        self, stage_name: str, examples: Examples, epochs: int | None, micro_batch_count: int
    ) -> StageBatches:
        """Returns a stage's batches, without dropped labels and with weights of mean 1."""
        weights = np.where(self._dropped_mask, 0, examples.target["weight"]).astype(np.float32)
        if not (weights > 0).any():
            raise UserError(f"{stage_name}: no label is left to train on")
        return StageBatches(
            examples=examples.with_target(weight=weights / weights[weights > 0].mean()),
            create_rng=functools.partial(self._create_stage_rng, stage_name, "order"),
            epoch_count=epochs or self.config["epochs"],
            batch_size=self.batch_size,
            micro_batch_count=micro_batch_count,
            group_size=self.config["group_size"],
            drop_remainder=self.config["drop_remainder"],
            fills_padding=self.has_whole_batches,
        )

    def _create_stage_state(
        self,
        stage_name: str,
        batches: StageBatches,
        optimizer: optax.GradientTransformation,
        ema_decay: float,
        memory: Any = None,
        weights: Variables | None = None,
        network_count: int = 1,
    ) -> TrainState:
        """Returns the state before the first step of a stage. `fit` describes the arguments."""
        rng = self._create_stage_rng(stage_name, "keys")
        weights = weights or self.pretrained_variables
        networks = [
            weights or self.initialize_variables(_draw_key(rng)) for _ in range(network_count)
        ]
        return _compiled_initial_state(
            combine_networks(networks) if network_count > 1 else networks[0],
            optimizer,
            _draw_key(rng),
            epochs=batches.epoch_count,
            steps_per_epoch=batches.steps_per_epoch,
            memory=memory,
            has_average=ema_decay > 0,
        )

    def _get_compiled_step(
        self, objective: Objective, step_count: int, ema_decay: float
    ) -> tuple[optax.GradientTransformation, Any]:
        """Returns the optimizer and the compiled multi-step function, cached across stages."""
        if self.config["schedule"]["name"] in EPOCH_SCHEDULES:
            step_count = 0  # Such a schedule reads the stage's length from the state.
        cache_key = (objective, step_count, ema_decay)
        if cache_key not in self._compiled_steps:
            optimizer, schedule = self._make_optimizer(step_count)
            recipe = self._build_recipe(schedule, ema_decay)
            step = make_step(self.model, objective, optimizer, recipe)
            run_steps = self.compile_step(make_multi_step(step), donate=True)
            self._compiled_steps[cache_key] = (optimizer, run_steps)
        return self._compiled_steps[cache_key]

    def _make_optimizer(self, step_count: int) -> ScheduledOptimizer:
        """Returns the configured optimizer and schedule for a stage of `step_count` steps."""
        return make_scheduled_optimizer(self.config, self.batch_size, step_count)

    def _build_recipe(self, schedule: RateSchedule, ema_decay: float) -> Recipe:
        """Returns the config's recipe, with `schedule` and `ema_decay`."""
        return Recipe(
            schedule=schedule,
            augment_batch=self.config["augment_batch"],
            ema_decay=ema_decay,
            accumulation_steps=self.config["accumulation_steps"],
            freeze=self.config["freeze"],
            shares_loss_key=is_shardable(self.loss.function),
        )

    def _build_example_chunk(self) -> StepChunk:
        """Returns one step of training labels, on which the model is initialized and checked."""
        # The labels are evenly spaced in the split, so that they have several videos.
        label_indices = np.unique(np.linspace(0, len(self.train) - 1, self.batch_size, dtype=int))
        batch_indices = build_batch_indices(
            label_indices, self.train.video_indices, self.batch_size, self.devices.shard_count
        )
        return next(self.train.iterate_step_chunks(batch_indices, max_steps=1))

    def _initialize_on_chunk(
        self, key: Any, indices: ChunkIndices, device_dataset: DeviceDataset
    ) -> Variables:
        """Returns the initial variables for `key`. Only a data-dependent one reads the batch."""
        return initialize_model(self.model, key, collate_batch(device_dataset, indices))

    def _compute_validation_score(self, weights: Variables) -> float:
        """Returns `config.metric`, or else the task's primary metric, on the validation split."""
        assert self.val_split
        ranked = []
        for examples in self._val_examples or map(self.build_prediction_examples, self._val_parts):
            ranked += self.predict_examples(weights, examples)
        predictions = self.task.collect_predictions(self.val_split.labels, ranked)
        labels = self.val_split.scored_labels
        metric = self.config["metric"]
        if not metric:
            evaluator = self.task.select_evaluator(labels)
            label_scores, group_masks = evaluator.compute_grouped_scores(
                evaluator.headline, labels, predictions
            )
            return float(np.mean([label_scores[mask].mean() for mask in group_masks]))
        scores = score_labels(self.task, labels, predictions, quick=True)
        if metric not in scores:
            scores = score_labels(self.task, labels, predictions)
        if metric not in scores:
            raise UserError(f"config.metric must be one of {', '.join(scores)}, not {metric!r}")
        return scores[metric]


def _draw_key(rng: np.random.Generator) -> np.ndarray:
    """Returns a raw JAX PRNG key drawn from `rng`."""
    return rng.integers(2**32, size=2, dtype=np.uint32)
