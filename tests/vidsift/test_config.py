"""Tests loading and validating configs."""

import dataclasses
import itertools

import pytest
from vidsift.configs import moments, qa
from vidsift.configs.common import COMMON_FIELDS

from core_jax.errors import UserError
from core_jax.task import resolve_component
from core_jax.trainer import train_on_all_labels
from vidsift.config import FIELD_RANGES, load_config, validate_config
from vidsift.runs.directory import flatten_config
from vidsift.task_registry import get_task_class

CONFIG_MODULES = {"moments": moments, "qa": qa}
# Model fields that Flax or the predictor sets.
DERIVED_MODEL_FIELDS = {"parent", "name", "vocabulary", "answers", "unscaled", "learns_evidence"}


@pytest.mark.parametrize("task_name", CONFIG_MODULES)
def test_builtin_options_resolve_to_components(task_name):
    module = CONFIG_MODULES[task_name]
    task_class = get_task_class(task_name)
    methods = {"plain": train_on_all_labels, **task_class.methods}
    model_names = module.MODEL_PRESETS.keys() - {"retrieval"}
    for model_name, method_name in itertools.product(model_names, module.METHOD_PRESETS):
        spec = f"{task_name}:{method_name},{model_name}"
        config = load_config(spec, {"data": "data", "init_from": "run"}).to_dict()
        validate_config(config)
        model, _ = resolve_component("model", config["model"], task_class.models)
        method, _ = resolve_component("method", config["method"], methods)
        assert model is task_class.models[model_name]
        assert method in methods.values()


@pytest.mark.parametrize("task_name", CONFIG_MODULES)
def test_model_presets_have_every_configurable_field(task_name):
    for name, model_class in get_task_class(task_name).models.items():
        field_names = {field.name for field in dataclasses.fields(model_class)}
        preset = CONFIG_MODULES[task_name].MODEL_PRESETS[name]["model"]
        assert field_names - DERIVED_MODEL_FIELDS == preset.keys() - {"name"}


def test_field_ranges_name_existing_fields():
    field_names = set(COMMON_FIELDS)
    for module in CONFIG_MODULES.values():
        presets = [*module.MODEL_PRESETS.values(), *module.METHOD_PRESETS.values()]
        for values in (module.TASK_DEFAULTS, *presets):
            field_names.update(flatten_config(values))
    assert FIELD_RANGES.keys() <= field_names


def test_validate_config_rejects_missing_common_field():
    config = load_config("qa", {"data": "data"})
    config.optimizer = {"name": "lion", "learning_rate": 1e-4}
    with pytest.raises(UserError, match=r"config\.optimizer\.clip_norm is missing"):
        validate_config(config.to_dict())


def test_validate_config_skips_ranges_of_user_component():
    config = load_config("qa", {"data": "data"})
    config.model = {"name": dict, "width": -1}
    validate_config(config.to_dict())


def test_detr_rejects_width_not_divisible_by_heads():
    with pytest.raises(UserError, match=r"width is 30, and must be a multiple of .*heads"):
        get_task_class("moments").models["detr"](vocabulary=5, width=30)
