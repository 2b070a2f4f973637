"""The config fields that every task has, and the assembly of a config from named presets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

from core_jax.errors import UserError

ConfigValues = dict[str, Any]
REQUIRED_PLACEHOLDER = "(required)"  # The value of a field that the user must set.


class ConfigField(NamedTuple):
    """A field's default, which a task or preset may replace, and its description in Markdown."""

    default: Any
    description: str


# By dotted name, in the order in which `run.json` stores them.
COMMON_FIELDS = {
    "data": ConfigField("", "The dataset directory, from `vidsift prepare`."),
    "seed": ConfigField(0, "The seed of all random numbers in the run."),
    "seeds_of": ConfigField(
        "",
        "The name of a stage, such as `round3`, whose initial weights and shuffling the `train` "
        "stage reproduces. A sweep's control uses it to match its treatment.",
    ),
    "init_from": ConfigField(
        "", "The model to fine-tune: a finished run, an exported directory or `hf://OWNER/NAME`."
    ),
    "freeze": ConfigField(
        "",
        "Comma-separated glob patterns, such as `*/video/*`. Training does not change the "
        "parameters whose paths match.",
    ),
    "allow_new_inputs": ConfigField(
        False,
        "Whether `init_from` may have been trained on other features or another text encoder. "
        "Their standardization is fitted again, and parameters whose shapes change are initialized "
        "anew.",
    ),
    "labels.fraction": ConfigField(
        1.0, "The fraction of the training videos to use, with all of their labels."
    ),
    "labels.drop": ConfigField(0.0, "The fraction of the training labels to drop at random."),
    "labels.blank": ConfigField(
        0.0, "The fraction of the training labels, at random, that get the all-zero dummy video."
    ),
    "labels.spoil": ConfigField(
        0.0,
        "The rate of synthetic label noise to inject. The run's `key.csv` lists the labels that "
        "became mismatched.",
    ),
    "labels.spoil_val": ConfigField(
        True,
        "Whether `labels.spoil` also applies to `val`. If False, clean labels select the epoch, "
        "which is not possible with naturally noisy data.",
    ),
    "labels.review": ConfigField(
        "", "An `audit.csv` or `verdicts.csv` whose verdicts are applied to the training labels."
    ),
    "visual": ConfigField(
        True, "If False, every label gets the all-zero dummy video, in training and in inference."
    ),
    "tokenizer": ConfigField(
        "words", "`words`, or `one_number`, which maps all numbers to a single token."
    ),
    "clips": ConfigField(
        0, "The number of clips into which a video is averaged. 0 lets the task select it."
    ),
    "epochs": ConfigField(15, "The number of epochs in each training stage."),
    "metric": ConfigField(
        "", "The metric on `val` that selects the epoch. Empty means mIoU or accuracy."
    ),
    "patience": ConfigField(
        0, "Stop after this many epochs with no improvement in `metric`. 0 never stops early."
    ),
    "batch_size": ConfigField(
        0,
        "The number of labels in a step, over all devices. 0 means `max_batch_size`, reduced if "
        "necessary to give an epoch `min_steps_per_epoch` steps.",
    ),
    "max_batch_size": ConfigField(256, "The largest batch size to use when `batch_size` is 0."),
    "min_steps_per_epoch": ConfigField(
        32, "The number of steps that an epoch should have at least, when `batch_size` is 0."
    ),
    "accumulation_steps": ConfigField(
        1,
        "The number of micro-batches whose gradients make one update. Each has `batch_size` "
        "labels. If `batch_size` is 0, they divide the automatic size among them.",
    ),
    "drop_remainder": ConfigField(
        True,
        "Whether to skip each epoch's incomplete batch, which has different labels every time. At "
        "a constant learning rate, a final step on a few labels can undo much of the training.",
    ),
    "group_size": ConfigField(
        4,
        "The maximum number of one video's labels that are shuffled as a unit. They use one "
        "computation of the video's features.",
    ),
    "optimizer.name": ConfigField(
        "adam",
        "The name of an Optax optimizer, or a function. Additional fields in `optimizer` are "
        "passed to it as arguments.",
    ),
    "optimizer.learning_rate": ConfigField(1e-3, "The peak learning rate of the schedule."),
    "optimizer.weight_decay": ConfigField(
        0.0, "The optimizer's own weight decay if it has one, and otherwise decoupled weight decay."
    ),
    "optimizer.clip_norm": ConfigField(
        0.0, "The maximum global norm of the gradient. 0 disables clipping."
    ),
    "optimizer.summed_loss": ConfigField(
        False, "Whether to sum the loss over the batch instead of averaging it."
    ),
    "schedule.name": ConfigField(
        "constant",
        "The learning rate schedule: `constant`, `cosine`, `halving`, or the name of an Optax "
        "schedule. Additional fields in `schedule` are passed to it as arguments.",
    ),
    "ema_decay": ConfigField(
        0.0,
        "The decay rate, per update, of an exponential moving average of the weights. Validation "
        "and predictions use the average. 0 disables it.",
    ),
    "augment_batch": ConfigField(
        None,
        "A pure function `(key, batch) -> batch` that transforms each training batch, including "
        "its targets.",
    ),
    "precision": ConfigField(
        "auto",
        "The precision of matrix products: `bfloat16`, `tensorfloat32` or `float32`. `auto` is "
        "`bfloat16` if the hardware supports it, and otherwise `float32`. A run records the "
        "resolved value and keeps it on any machine.",
    ),
    # The remaining fields do not affect the results, so they may differ when a run resumes.
    "devices": ConfigField(0, "The number of devices to use. 0 uses all of them."),
    "eval_batch_size": ConfigField(256, "The number of labels in an evaluation batch."),
    "resident_gb": ConfigField(
        -1.0,
        "The size in GB up to which features stay on the device. Larger ones are streamed. -1 "
        "derives it from the device's memory.",
    ),
    "checkpoint_seconds": ConfigField(30.0, "The interval between checkpoints, in seconds."),
    "log_every_steps": ConfigField(
        50, "The interval between the rows of `steps.jsonl`, in updates. 0 writes none."
    ),
    "trackers": ConfigField(
        (), "Additional destinations of the metrics: `wandb`, or classes of your own."
    ),
    "profile_steps": ConfigField(
        0, "The number of updates to record with the JAX profiler, in the first stage that trains."
    ),
}


def build_common_defaults() -> ConfigValues:
    """Returns the defaults of `COMMON_FIELDS` as a nested dict, in the same order."""
    defaults: ConfigValues = {}
    for dotted_name, field in COMMON_FIELDS.items():
        group, _, name = dotted_name.rpartition(".")
        parent = defaults.setdefault(group, {}) if group else defaults
        parent[name] = field.default
    return defaults


def build_config(
    task_defaults: ConfigValues, options: str, **preset_groups: Mapping[str, ConfigValues]
) -> ConfigDict:
    """Returns the common defaults, updated by the task's and then by one preset of each group.

    Args:
        task_defaults: The values for every config of the task, including `task` itself.
        options: Comma-separated preset names, in any order and letter case.
        **preset_groups: The presets of each group, such as `models`, by name. If `options` names
            none of a group, its first preset applies.

    Raises:
        UserError: If an option is unknown, or two options belong to the same group.
    """
    option_names = [option.strip().lower() for option in options.split(",") if option.strip()]
    for option in option_names:
        if not any(option in presets for presets in preset_groups.values()):
            available = "; ".join(
                f"{group}: {', '.join(presets)}" for group, presets in preset_groups.items()
            )
            raise UserError(
                f"the {task_defaults['task']} config has no option {option!r}. It has {available}"
            )
    config = ConfigDict(build_common_defaults())
    config.update(ConfigDict(task_defaults))
    for group, presets in preset_groups.items():
        selected_names = [name for name in presets if name in option_names]
        if len(selected_names) > 1:
            raise UserError(f"choose one of the {group}, not {' and '.join(selected_names)}")
        preset_name = selected_names[0] if selected_names else next(iter(presets))
        config.update(ConfigDict(presets[preset_name]))

    # These fields hold either a built-in name or the user's class or function.
    for name in ("task", "augment_batch", "trackers"):
        _disable_type_check(config, name)
    for component in ("model", "loss", "method", "optimizer", "schedule"):
        _disable_type_check(config[component], "name")
    return config


def _disable_type_check(config: ConfigDict, name: str) -> None:
    """Lets the field `name` of `config` take a value of any type."""
    value = config[name]
    del config[name]
    config[name] = FieldReference(value, object)
