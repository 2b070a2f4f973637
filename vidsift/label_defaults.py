"""Config defaults that depend on the type of the training labels. It does not import JAX.

A moment retrieval dataset that has clip ratings but no windows is a highlight detection dataset,
and trains better with other defaults. These apply only to fields that the user has not assigned.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from core_jax.dataset import Dataset
from core_jax.schema import FORMAT_VERSION
from morp_jax.metrics import has_only_ratings
from vidsift.runs import migrations
from vidsift.runs.directory import flatten_config, to_absolute_path
from vidsift.sharing.directory import open_model_directory

# These fields change the meaning of the weights, so fine-tuning takes the pretrained run's value.
INHERITED_FIELDS = ("model.relative",)


class _LabelDefault(FieldReference):
    """A config field that records whether it was assigned to, even with its default value."""

    def __init__(self, default: Any, ratings_default: Any) -> None:
        super().__init__(default)
        self.ratings_default = ratings_default
        self.is_assigned = False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_assigned = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores all attributes of a copy. The base class restores only its own."""
        self.__dict__.update(state)


def declare_ratings_defaults(config: ConfigDict, ratings_defaults: Mapping[str, Any]) -> None:
    """Gives fields of `config` a second default, for labels with ratings and no windows.

    Args:
        config: Changed in place. Its fields keep their values until `apply_label_defaults`.
        ratings_defaults: The second defaults, nested as in `config`.
    """
    for name, value in ratings_defaults.items():
        if isinstance(value, Mapping):
            declare_ratings_defaults(config[name], value)
        else:
            field = _LabelDefault(config[name], value)
            del config[name]
            config[name] = field


def apply_label_defaults(config: ConfigDict, format_version: int = FORMAT_VERSION) -> ConfigDict:
    """Returns a copy of `config` whose unassigned fields suit the labels of `config.data`.

    Args:
        config: Any config. Only fields from `declare_ratings_defaults` can change.
        format_version: The format of the run that `config` starts or resumes.
    """
    # A tracker may hold a file or a connection, so the copy shares the trackers.
    trackers = config.get("trackers")
    config = copy.deepcopy(config, memo={id(trackers): trackers})
    fields = _find_unassigned_fields(config)
    uses_label_defaults = migrations.get_format_features(format_version).uses_label_defaults
    if not fields or not config.get("data") or not uses_label_defaults:
        return config
    data_path = to_absolute_path(config.data)
    if _has_only_ratings(data_path, Dataset(data_path).fingerprint):
        for field in fields.values():
            field.set(field.ratings_default)
    pretrained_run = open_model_directory(config.init_from) if config.get("init_from") else None
    if pretrained_run and pretrained_run.has_manifest:
        pretrained_values = flatten_config(pretrained_run.read_manifest().config)
        for name in INHERITED_FIELDS:
            if name in fields and name in pretrained_values:
                fields[name].set(pretrained_values[name])
    return config


def _find_unassigned_fields(config: ConfigDict, prefix: str = "") -> dict[str, _LabelDefault]:
    """Returns the fields that have a second default and were not assigned to, by dotted name."""
    fields: dict[str, _LabelDefault] = {}
    for name, value in config.items(preserve_field_references=True):
        if isinstance(value, ConfigDict):
            fields |= _find_unassigned_fields(value, f"{prefix}{name}.")
        elif isinstance(value, _LabelDefault) and not value.is_assigned:
            fields[f"{prefix}{name}"] = value
    return fields


@functools.cache
def _has_only_ratings(data_path: str, fingerprint: str) -> bool:
    """Returns whether the training labels at `data_path` have ratings and no windows.

    The result is cached by `fingerprint`, because a sweep resolves the config of each of its runs.
    """
    dataset = Dataset(data_path)
    has_moment_labels = dataset.metadata.task == "moments" and "train" in dataset.split_names
    return has_moment_labels and has_only_ratings(dataset.split("train").labels)
