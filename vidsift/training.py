"""The training entry point, which turns a config into a finished run directory.

`train_and_evaluate` resolves the config, checks it against any existing run, transforms the labels,
builds the trainer, and only then locks the directory, trains and evaluates. `build_trainer` stops
at the trainer, and needs no run directory.
"""

import contextlib
import dataclasses
import itertools
import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from core_jax.allocator import keep_freed_memory
from core_jax.audit import MISMATCHED_COLUMN, Audit, build_audit_rows, write_audit
from core_jax.data.extra_fields import infer_field_specs
from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Dataset, Split
from core_jax.distributed.initialization import is_primary_host, sync_hosts
from core_jax.errors import UserError
from core_jax.io.tables import write_table
from core_jax.modeling.model_cost import record_model_cost
from core_jax.splits.subsets import filter_split
from core_jax.step import Variables
from core_jax.task import Task
from core_jax.trainer import Trainer
from core_jax.training.predictor import Predictor
from vidsift.config_resolution import resolve_config
from vidsift.finetuning import PretrainedRun
from vidsift.label_transforms import TransformedLabels, transform_labels
from vidsift.runs import code_changes, migrations, user_code
from vidsift.runs.directory import NOISY_VAL_KEY, RunDirectory
from vidsift.runs.loading import TrainedRun
from vidsift.runs.manifest import build_manifest, require_same_task
from vidsift.runs.migrations import FormatFeatures
from vidsift.runs.model_adapters import create_untrained_predictor, is_training_free
from vidsift.runs.provenance import collect_provenance
from vidsift.runs.review_snapshot import freeze_review
from vidsift.task_registry import get_task_class
from vidsift.tracking import create_tracker, track_run

logger = logging.getLogger(__name__)


class _RunPlan(NamedTuple):
    """A run that has passed every check and is ready to train.

    Attributes:
        predictor: The trainer, or the predictor of a training-free model.
        components: The model class, loss and method, whose code the run records.
        train: Trains the model and returns its variables.
        training_video_ids: The videos that those variables will have been trained on.
        training_video_digests: The content digests of the same videos.
        split_names: The dataset's splits to evaluate. Empty means all except `train`.
        extra_splits: Splits to evaluate that are not in the dataset.
        provenance: Entries to add to the provenance in the run's manifest.
    """

    predictor: Predictor
    components: Sequence[Any]
    train: Callable[[], Variables]
    training_video_ids: frozenset[str] = frozenset()
    training_video_digests: frozenset[str] = frozenset()
    split_names: Sequence[str] = ()
    extra_splits: Sequence[Split] = ()
    provenance: Mapping[str, Any] = {}


def train_and_evaluate(
    config: ConfigDict,
    workdir: epath.PathLike,
    *,
    fresh: bool = False,
    allow_code_change: bool = False,
) -> dict[str, dict[str, Any]]:
    """Trains a run, or resumes it, and evaluates it on every split except `train`.

    If `workdir` already holds the finished run, its stored metrics are returned. If it holds the
    same run with fewer epochs, training continues from there.

    Args:
        config: A config from `vidsift.config.load_config` or from a `get_config` function.
        workdir: The run directory, local or in a bucket.
        fresh: Whether to replace the run in `workdir`. Files that the user added or edited stay.
        allow_code_change: Whether to reuse or resume a run whose source code has changed.

    Returns:
        The metrics, by split name and then by metric name.

    Raises:
        UserError: If `config` is invalid or does not suit the dataset, if `workdir` holds a
            different run, or if the code has changed and `allow_code_change` is False.
    """
    keep_freed_memory()
    user_code.require_no_import_in_progress()
    values, format_version, stored_manifest = resolve_config(config, workdir, fresh=fresh)
    user_code.warn_about_unsaved_code(values)
    dataset = Dataset(values["data"])
    run = RunDirectory(workdir)
    with freeze_review(values["labels"]["review"], run, stored_manifest) as review:
        manifest = build_manifest(values, dataset, format_version, review.path)
        if stored_manifest:
            is_extension = run.can_extend_to(manifest)
            if not is_extension:
                run.check_compatibility(manifest)
            code_changes.require_same_code(run, values, allow_code_change)
            if run.is_finished and not is_extension:
                logger.info("%s is finished already", run.path)
                return run.read_metrics()
        elif not run.has_manifest:
            run.check_compatibility(manifest)

        # Planning raises every error that can be found before the directory is written to.
        tracker = create_tracker(values["trackers"])
        if is_training_free(values):
            plan = _plan_training_free_run(values, dataset)
        else:
            label_config = values["labels"] | {"review": review.path}
            labels = transform_labels(dataset, values | {"labels": label_config})
            features = migrations.get_format_features(format_version)
            plan = _plan_training(values, dataset, run, labels, features)

    if isinstance(plan.predictor, Trainer):
        plan.predictor.monitor.tracker = tracker
    task = plan.predictor.task
    code_digests = manifest.code | code_changes.compute_builtin_code_digests(task, *plan.components)
    provenance = {**collect_provenance(), **plan.provenance}
    manifest = dataclasses.replace(manifest, provenance=provenance, code=code_digests)
    sync_hosts("checked")
    with run.acquire_lock(manifest, fresh) if is_primary_host() else contextlib.nullcontext():
        if is_primary_host():
            code_changes.record_code(run, manifest, values)
            review.save_snapshot()
        sync_hosts("locked")
        with track_run(tracker, run):
            trained_run = TrainedRun(
                plan.predictor,
                plan.train(),
                plan.training_video_ids,
                training_video_digests=plan.training_video_digests,
            )
            if is_primary_host():
                trained_run.save_model(run)
                run.delete_earlier_stage_states()
            return trained_run.evaluate_dataset(dataset, plan.split_names, run, plan.extra_splits)


def build_trainer(config: ConfigDict, *, learn: bool = True) -> Trainer:
    """Returns the trainer of a new run of `config`, without creating a run directory.

    Stages that it fits are written to a temporary directory, which is deleted with the trainer.
    It trains on whole batches, because the caller's objectives may not be shardable.

    Args:
        config: A config from `vidsift.config.load_config` or from a `get_config` function.
        learn: Whether to call `Task.learn`, which fits what the task needs besides the model, such
            as the retriever of moments. Batches, the model and the train step do not depend on it.

    Raises:
        UserError: If `config` is invalid, does not suit the dataset, or has a training-free model.
    """
    values, format_version, _ = resolve_config(config, None)
    if is_training_free(values):
        raise UserError(f"{values['model']['name']} is not trained, so it has no trainer")
    dataset = Dataset(values["data"])
    require_same_task(values, dataset)
    labels = transform_labels(dataset, values)
    pretrained = PretrainedRun(values, dataset) if values["init_from"] else None
    features = migrations.get_format_features(format_version)
    with contextlib.ExitStack() as cleanup:
        workdir = tempfile.mkdtemp(prefix="vidsift-")
        cleanup.callback(shutil.rmtree, workdir, ignore_errors=True)
        trainer = _assemble_trainer(
            values,
            dataset,
            labels,
            epath.Path(workdir),
            pretrained,
            features,
            learn=learn,
            whole_batch=True,
        )
        weakref.finalize(trainer, cleanup.pop_all().close)
    return trainer


def _plan_training_free_run(config: Mapping[str, Any], dataset: Dataset) -> _RunPlan:
    """Returns the plan for a model with no variables, which is only evaluated."""
    if config["method"]["name"] != "plain" or config["init_from"] or not config["visual"]:
        raise UserError(
            f"{config['model']['name']} is not trained, so it takes no method, init_from or "
            "visual=False"
        )
    predictor = create_untrained_predictor(config, dataset.metadata)
    split_names = ["train"] if dataset.split_names == ["train"] else []
    return _RunPlan(predictor, [type(predictor.model)], train=dict, split_names=split_names)


def _plan_training(
    config: Mapping[str, Any],
    dataset: Dataset,
    run: RunDirectory,
    labels: TransformedLabels,
    features: FormatFeatures,
) -> _RunPlan:
    """Returns the plan that trains on `labels` with the config's method."""
    pretrained = PretrainedRun(config, dataset) if config["init_from"] else None
    trainer = _assemble_trainer(config, dataset, labels, run.path, pretrained, features)
    trainer.check_model()

    def run_method() -> Variables:
        logger.info(
            "%d labels of %d videos, in batches of %d on %d device(s)",
            np.sum(~labels.is_dropped),
            len(labels.train_split.video_ids),
            trainer.batch_size,
            trainer.devices.device_count,
        )
        variables, audit = trainer.method(trainer)
        record_model_cost(trainer, variables)
        if is_primary_host():
            _write_noise_key(run, labels)
            if audit:
                _write_run_audit(run, trainer, labels, audit)
        return variables

    video_ids = frozenset(labels.train_split.video_ids)
    video_digests = frozenset(labels.train_split.get_digests().values())
    if pretrained:
        video_ids |= pretrained.stored.training_video_ids
        video_digests |= pretrained.stored.training_video_digests
    extra_splits = []
    if labels.val_split and labels.val_split.name == NOISY_VAL_KEY:
        extra_splits.append(labels.val_split)
    return _RunPlan(
        predictor=trainer,
        components=[trainer.model_class, trainer.loss.function, trainer.method.func],
        train=run_method,
        training_video_ids=video_ids,
        training_video_digests=video_digests,
        extra_splits=extra_splits,
        provenance={"finetuning": pretrained.summary} if pretrained else {},
    )


def _assemble_trainer(
    config: Mapping[str, Any],
    dataset: Dataset,
    labels: TransformedLabels,
    workdir: epath.Path,
    pretrained: PretrainedRun | None,
    features: FormatFeatures,
    learn: bool = True,
    whole_batch: bool = False,
) -> Trainer:
    """Returns a trainer with a newly fitted task and preprocessor, or those of `pretrained`."""
    label_split = labels.train_split
    has_pretrained_task = pretrained is not None and pretrained.has_same_task
    task = _fit_task(config, label_split, features, has_pretrained_task)
    # This is what the model trains on. It may have several examples for a label, such as chunks.
    example_split = task.for_training(label_split, np.random.default_rng(config["seed"]))

    if pretrained:
        preprocessor = pretrained.adapt_preprocessor(example_split, features.extends_vocabulary)
        task = pretrained.merge_task(task)
    else:
        preprocessor = Preprocessor.fit(
            example_split,
            config["clips"] or task.select_clip_count(example_split),
            task.resample_to_fixed_length,
            config["tokenizer"],
            distinguish_options=features.extends_vocabulary,
        )
    field_specs = infer_field_specs(label_split.labels) | preprocessor.field_specs
    preprocessor = dataclasses.replace(preprocessor, field_specs=field_specs)

    if learn:
        uses_video = ~labels.is_dropped & ~labels.is_video_masked & config["visual"]
        visual_split = filter_split(label_split, uses_video) if uses_video.any() else None
        task = task.learn(visual_split, preprocessor, dataset.metadata)
    _, label_indices = example_split.origin
    trusted_mask = np.array([str(label.qid) in labels.verdicts for label in example_split.labels])
    trainer = Trainer(
        config,
        task,
        preprocessor,
        metadata=dataset.metadata,
        train_split=example_split,
        val_split=labels.val_split,
        workdir=workdir,
        dropped_mask=labels.is_dropped[label_indices],
        dummy_video_mask=labels.is_video_masked[label_indices],
        trusted_mask=trusted_mask,
        whole_batch=whole_batch,
    )
    if pretrained:
        pretrained.load_variables(trainer)
    return trainer


def _fit_task(
    config: Mapping[str, Any], split: Split, features: FormatFeatures, has_pretrained_task: bool
) -> Task:
    """Returns the task for the training `split`, as a run with `features` defines it."""
    task_class = get_task_class(config["task"])
    is_qa = issubclass(task_class, get_task_class("qa"))
    if is_qa and has_pretrained_task and not features.extends_vocabulary:
        config = {**config, "answers": 0}  # The model has only the pretrained run's answers.
    task: Any = task_class.fit(split, config)
    if is_qa and not features.chunks_qa_videos:
        task = dataclasses.replace(task, chunk_seconds=0.0)
    return task


def _write_noise_key(run: RunDirectory, labels: TransformedLabels) -> None:
    """Writes which labels `labels.spoil` made mismatched, omitting randomly dropped labels."""
    if labels.is_mismatched is None:
        return
    rows = [
        (label.qid, int(is_mismatched))
        for label, is_mismatched in zip(labels.train_split.labels, labels.is_mismatched)
    ]
    with run.output_files.replace_file(run.noise_key_path) as path:
        undropped_rows = list(itertools.compress(rows, ~labels.is_dropped))
        write_table(path, ["qid", MISMATCHED_COLUMN], undropped_rows)


def _write_run_audit(
    run: RunDirectory, trainer: Trainer, labels: TransformedLabels, audit: Audit
) -> None:
    """Writes the method's `audit` with one row per label, omitting randomly dropped labels."""
    # A label that has several training examples is represented by its first.
    _, label_indices = trainer.train_split.origin
    _, first_examples = np.unique(label_indices, return_index=True)
    example_columns = trainer.task.build_audit_columns(trainer.train_split, audit)
    task_columns = [example_columns[index] for index in first_examples]
    if labels.is_mismatched is not None:
        for columns, is_mismatched in zip(task_columns, labels.is_mismatched.tolist()):
            columns[MISMATCHED_COLUMN] = is_mismatched
    label_audit = Audit(audit.suspicion[first_examples], np.asarray(audit.action)[first_examples])
    trained_mask = trainer.train.target["weight"][first_examples] > 0
    training_labels = labels.train_split.labels
    rows = build_audit_rows(
        label_audit, training_labels, task_columns, trained_mask, labels.verdicts
    )
    dropped_qids = {label.qid for label in itertools.compress(training_labels, labels.is_dropped)}
    rows = [row for row in rows if row["qid"] not in dropped_qids]
    write_audit(run.audit_csv_path, run.audit_jsonl_path, rows)
